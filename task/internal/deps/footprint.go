package deps

import (
	"cmp"
	"math/bits"

	"github.com/residency/residency/region"
)

// A footprint outlines one or more shapes in a few numbers. That is often enough to tell
// that another shape overlaps all of them, or none, without looking at each.
//
// Besides bounds it has columns, because the bounds of a matrix's columns all overlap
// although the columns share no byte.
type footprint struct {
	bounds  extremes
	columns extremes // of each first row, with Lo taken modulo pitch; unused unless pitch is positive
	pitch   int64    // from one row to the next; zero for plain ranges, and noPitch if they differ
	ragged  bool     // some shape leaves out bytes of its columns, as a view of three dimensions does
	minLen  int64    // of the bounds
	maxGap  int64    // no shape has a longer gap
}

const noPitch = -1

// extremes describe some ranges.
type extremes struct{ minLo, maxLo, minHi, maxHi int64 }

func extremesOf(r region.Range) extremes { return extremes{r.Lo, r.Lo, r.Hi, r.Hi} }

func (e *extremes) add(o *extremes) {
	*e = extremes{min(e.minLo, o.minLo), max(e.maxLo, o.maxLo), min(e.minHi, o.minHi), max(e.maxHi, o.maxHi)}
}

func (e *extremes) allOverlap(lo, hi int64) bool { return e.maxLo < hi && e.minHi > lo }
func (e *extremes) mayOverlap(lo, hi int64) bool { return e.minLo < hi && e.maxHi > lo }

// footprintOf outlines s, which is not empty.
func footprintOf(s region.Shape) footprint {
	b := s.Bounds()
	f := footprint{bounds: extremesOf(b), minLen: b.Len()}
	if s.IsContiguous() {
		return f
	}
	var width int64
	for run := range s.Runs() {
		if width > 0 {
			f.pitch = run.Lo - b.Lo
			break
		}
		width = run.Len()
	}
	f.columns = extremesOf(region.Range{Lo: b.Lo % f.pitch, Hi: b.Lo%f.pitch + width})
	f.ragged, f.maxGap = true, b.Len()-s.Size()
	box, err := region.Strided(b.Lo, width, region.Dim{Count: (b.Len()-width)/f.pitch + 1, Stride: f.pitch})
	switch {
	case err == nil && box.Equal(s):
		f.ragged, f.maxGap = false, f.pitch-width
	case err != nil || !box.Covers(s):
		f.pitch = noPitch
	}
	return f
}

// add widens f to outline the shapes of o too.
func (f *footprint) add(o *footprint) {
	f.bounds.add(&o.bounds)
	f.columns.add(&o.columns)
	if f.pitch != o.pitch {
		f.pitch = noPitch
	}
	f.ragged, f.minLen, f.maxGap = f.ragged || o.ragged, min(f.minLen, o.minLen), max(f.maxGap, o.maxGap)
}

// columnsOf returns the columns of one shape in f's pitch, if it keeps to some.
func (f *footprint) columnsOf(one *footprint) (lo, hi int64, ok bool) {
	switch {
	case f.pitch <= 0:
	case one.pitch == f.pitch:
		return one.columns.minLo, one.columns.maxHi, true
	case one.minLen < f.pitch && one.pitch == 0:
		lo = one.bounds.minLo % f.pitch
		return lo, lo + one.minLen, true
	}
	return 0, 0, false
}

// mayOverlap is false only if none of f's shapes shares a byte with one.
func (f *footprint) mayOverlap(one *footprint) bool {
	if !f.bounds.mayOverlap(one.bounds.minLo, one.bounds.maxHi) {
		return false
	}
	// Columns that pass the pitch go on at the start of the next row.
	lo, hi, ok := f.columnsOf(one)
	return !ok || f.columns.mayOverlap(lo, hi) || f.columns.mayOverlap(lo-f.pitch, hi-f.pitch) || f.columns.mayOverlap(lo+f.pitch, hi+f.pitch)
}

// allOverlap is true only if each of f's shapes shares a byte with one.
func (f *footprint) allOverlap(one *footprint) bool {
	switch {
	case !f.bounds.allOverlap(one.bounds.minLo, one.bounds.maxHi):
		return false
	case one.maxGap == 0 && one.minLen > f.maxGap, f.maxGap == 0 && f.minLen > one.maxGap:
		return true // a plain range is too long to lie in a gap
	}
	lo, hi, ok := f.columnsOf(one)
	return ok && !f.ragged && !one.ragged && f.columns.allOverlap(lo, hi)
}

// mayLieIn is false only if one covers none of f's shapes.
func (f *footprint) mayLieIn(one *footprint) bool {
	if f.bounds.maxLo < one.bounds.minLo || f.bounds.minHi > one.bounds.maxHi || !f.mayOverlap(one) {
		return false
	}
	switch {
	case one.pitch <= 0:
		return true
	case f.pitch == 0:
		return f.minLen <= one.columns.maxHi-one.columns.minLo
	case f.pitch != one.pitch:
		return true
	}
	within := func(shift int64) bool {
		return f.columns.maxLo+shift >= one.columns.minLo && f.columns.minHi+shift <= one.columns.maxHi
	}
	return within(0) || within(f.pitch)
}

// compare orders single shapes so that neighbours are alike, and so have a tight
// footprint together.
func (f *footprint) compare(o *footprint) int {
	return cmp.Or(
		f.compareKind(o),
		cmp.Compare(f.columns.minLo, o.columns.minLo),
		cmp.Compare(f.bounds.minLo, o.bounds.minLo),
		cmp.Compare(f.bounds.maxHi, o.bounds.maxHi),
	)
}

// compareKind is compare by pitch and rough length alone.
func (f *footprint) compareKind(o *footprint) int {
	return cmp.Or(cmp.Compare(f.pitch, o.pitch), cmp.Compare(bits.Len64(uint64(f.minLen)), bits.Len64(uint64(o.minLen))))
}
