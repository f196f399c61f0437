package region

import (
	"fmt"
	"iter"
	"slices"
	"strings"

	"github.com/residency/residency/internal/box/private"
)

// A Shape is an immutable set of bytes: one range, the rows of a strided view, or
// rows by index. It is small, and meant to be passed by value. The zero Shape is empty.
// Use Equal, not ==, to compare the bytes of two shapes.
type Shape struct {
	bounds Range
	p      *pattern // nil for a plain range
}

// Contiguous returns the bytes of r.
func Contiguous(r Range) Shape {
	if r.Empty() {
		return Shape{}
	}
	return Shape{bounds: r}
}

// Bounds returns the smallest range that contains s.
func (s Shape) Bounds() Range { return s.bounds }

// Empty reports whether s has no bytes.
func (s Shape) Empty() bool { return s.bounds.Empty() }

// IsContiguous reports whether s has every byte of its bounds. The empty shape
// does.
func (s Shape) IsContiguous() bool { return s.p == nil || s.p.ndims == 0 }

// Size returns the number of distinct bytes in s.
func (s Shape) Size() int64 {
	if s.IsContiguous() {
		return s.bounds.Len()
	}
	return s.p.size
}

// Aliased reports whether the view that s was made from names some byte more
// than once.
func (s Shape) Aliased() bool { return s.p != nil && s.p.aliased }

// Nested reports whether, in the view that s was made from, each dimension
// steps over the whole extent of those with smaller strides. Dimensions of
// stride zero or count one are ignored. Packing the bytes of a nested view in
// ascending order gives a strided view again.
func (s Shape) Nested() bool { return s.p == nil || s.p.nested }

// Runs yields the bytes of s as ascending ranges that never touch.
func (s Shape) Runs() iter.Seq[Range] {
	return func(yield func(Range) bool) { s.runs(yield) }
}

func (s Shape) runs(yield func(Range) bool) {
	switch {
	case !s.IsContiguous():
		s.p.walk(s.bounds.Lo, yield)
	case !s.Empty():
		yield(s.bounds)
	}
}

func init() { private.ShapeDims = Shape.dims }

// dims is box.Dims.
func (s Shape) dims() (width int64, outer []Dim) {
	switch {
	case s.IsContiguous():
		return s.bounds.Len(), nil
	case s.p.list != nil || s.p.rows != nil:
		return 0, nil
	}
	return s.p.width, s.p.dims[:s.p.ndims:s.p.ndims]
}

// Rank returns how many bytes of s lie below off. For a byte of s, that is its
// offset once s is packed.
func (s Shape) Rank(off int64) int64 {
	switch {
	case off <= s.bounds.Lo:
		return 0
	case off >= s.bounds.Hi:
		return s.Size()
	case s.IsContiguous():
		return off - s.bounds.Lo
	}
	return s.p.below(off - s.bounds.Lo)
}

// Shift returns s moved up by delta bytes. If an offset would overflow, it
// returns the empty shape.
func (s Shape) Shift(delta int64) Shape {
	lo, okLo := add(s.bounds.Lo, delta)
	hi, okHi := add(s.bounds.Hi, delta)
	if s.Empty() || !okLo || !okHi {
		return Shape{}
	}
	return Shape{Range{lo, hi}, s.p}
}

// Overlaps reports whether s and t share a byte. It takes a few steps if either
// is contiguous or both are rows of one pitch, and otherwise at most a step for
// each run of the shape with fewer.
func (s Shape) Overlaps(t Shape) bool {
	if s.p == nil && t.p == nil {
		return s.bounds.Overlaps(t.bounds)
	}
	w := window(s, t)
	if a, b, ok := rowsOfBoth(s, t); ok && !w.Empty() {
		return shareARow(a, b)
	}
	for off := w.Lo; off < w.Hi; {
		inS := s.ceil(off)
		if inS >= w.Hi {
			break
		}
		if off = t.ceil(inS); off == inS {
			return true
		}
	}
	return false
}

// Covers reports whether every byte of t is in s.
func (s Shape) Covers(t Shape) bool {
	if !s.bounds.Contains(t.bounds) {
		return false
	}
	if s.IsContiguous() || t.Empty() {
		return true
	}
	if t.Size() > s.Size() {
		return false
	}
	if a, b, ok := rowsOfBoth(s, t); ok {
		return hasAllRows(a, b)
	}
	end := window(s, t).Hi
	for r := range t.Runs() {
		if r.Lo >= end {
			break
		}
		if s.Rank(r.Hi)-s.Rank(r.Lo) != r.Len() {
			return false
		}
	}
	return true
}

// Equal reports whether s and t have the same bytes, however they were
// described.
func (s Shape) Equal(t Shape) bool {
	if s.bounds != t.bounds || s.Size() != t.Size() {
		return false
	}
	if a, b, ok := rowsOfBoth(s, t); ok {
		return slices.Equal(a, b)
	}
	return s.p == t.p || s.IsContiguous() || s.p.sameForm(t.p) || s.Covers(t)
}

// String formats s as its first row, then " x Count@Stride" for each dimension
// that is left after folding. Rows by index give their bounds, count and width.
func (s Shape) String() string {
	if s.IsContiguous() {
		return s.bounds.String()
	}
	if s.p.rows != nil {
		return fmt.Sprintf("%v (%d rows of %d)", s.bounds, len(s.p.rows), s.p.width)
	}
	var b strings.Builder
	b.WriteString(Range{s.bounds.Lo, s.bounds.Lo + s.p.width}.String())
	for _, d := range s.p.dims[:s.p.ndims] {
		fmt.Fprintf(&b, " x %d@%d", d.Count, d.Stride)
	}
	return b.String()
}

// ceil returns the lowest byte of s at or above off, which is within bounds.
func (s Shape) ceil(off int64) int64 {
	if s.IsContiguous() {
		return off
	}
	return s.bounds.Lo + s.p.ceil(off-s.bounds.Lo)
}

// window returns a range that decides how s and t relate where both have
// bounds. If they repeat in step, one period stands for all.
func window(s, t Shape) Range {
	w := s.bounds.Intersect(t.bounds)
	if w.Empty() || s.IsContiguous() || t.IsContiguous() {
		return w
	}
	a, b := s.p.period(), t.p.period()
	if short, long := min(a, b), max(a, b); short > 0 && long%short == 0 && long < w.Len() {
		w.Hi = w.Lo + long
	}
	return w
}
