// Package box works with shapes as rectangles, so that a tile or a column costs the
// same whatever its number of rows.
package box

import (
	"github.com/residency/residency/internal/box/private"
	"github.com/residency/residency/region"
)

// A Box is Rows rows of Width bytes, which start at Lo and are Pitch apart. It is not
// empty. Its rows do not overlap, and Pitch means nothing if there is one, or if they are listed.
type Box struct {
	Lo, Width, Rows, Pitch int64

	list *[]int32 // see OfRows
}

// Row returns the box of a range.
func Row(r region.Range) Box { return Box{Lo: r.Lo, Width: r.Len(), Rows: 1} }

// Size returns the number of bytes in b.
func (b Box) Size() int64 { return b.Width * b.Rows }

// Bounds returns the smallest range that contains b.
func (b Box) Bounds() region.Range { return region.Range{Lo: b.Lo, Hi: b.start(b.Rows-1) + b.Width} }

// start returns the lowest byte of b's ith row.
func (b Box) start(i int64) int64 {
	if b.list != nil {
		return int64((*b.list)[i]) * b.Width
	}
	return b.Lo + i*b.Pitch
}

// Shape returns the bytes of b, which has at most region.MaxRuns rows unless they are listed.
func (b Box) Shape() region.Shape {
	if b.list != nil {
		return ShapeOfRows(b.Width, *b.list, false)
	}
	s, _ := region.Strided(b.Lo, b.Width, region.Dim{Count: b.Rows, Stride: b.Pitch}) // it is within every limit
	return s
}

// Runs yields the rows of b.
func (b Box) Runs(yield func(region.Range) bool) {
	for i := range b.Rows {
		if lo := b.start(i); !yield(region.Range{Lo: lo, Hi: lo + b.Width}) {
			return
		}
	}
}

// Overlaps reports whether b and s share a byte.
func (b Box) Overlaps(s region.Shape) bool {
	if !b.Bounds().Overlaps(s.Bounds()) {
		return false
	}
	if b.Rows > region.MaxRuns && b.list == nil {
		low, high := b.Cut(b.Size() / 2)
		return low.Overlaps(s) || high.Overlaps(s)
	}
	return b.Shape().Overlaps(s)
}

// Cut divides b after about n bytes, which is less than its size: between rows, if it
// has several.
func (b Box) Cut(n int64) (low, high Box) {
	low, high = b, b
	switch rows := max(1, n/b.Width); {
	case b.Rows == 1:
		low, high = Box{Lo: b.Lo, Width: n, Rows: 1}, Box{Lo: b.Lo + n, Width: b.Width - n, Rows: 1}
	case b.list != nil:
		low, high = OfRows(b.Width, b.List()[:rows]), OfRows(b.Width, b.List()[rows:])
	default:
		low.Rows, high.Rows, high.Lo = rows, b.Rows-rows, b.Lo+rows*b.Pitch
	}
	return low, high
}

// Append extends b by o, and reports whether it could: o has to continue b's one row,
// or be its next rows, and neither may be listed.
func (b *Box) Append(o Box) bool {
	pitch := b.Pitch
	if b.Rows == 1 {
		pitch = o.Lo - b.Lo
	}
	switch {
	case b.list != nil || o.list != nil:
		return false
	case b.Rows == 1 && o.Rows == 1 && pitch == b.Width:
		b.Width += o.Width
	case o.Width == b.Width && pitch > b.Width && o.Lo == b.Lo+b.Rows*pitch && (o.Rows == 1 || o.Pitch == pitch):
		b.Rows, b.Pitch = b.Rows+o.Rows, pitch
	default:
		return false
	}
	return true
}

var shapeDims = private.ShapeDims.(func(region.Shape) (int64, []region.Dim))

// Dims returns the width of the rows of s, and the dimensions that repeat them, innermost
// first. The width is zero if s is empty, or if it has gaps that no dimensions describe. The slice belongs
// to s, so do not change it.
func Dims(s region.Shape) (width int64, outer []region.Dim) { return shapeDims(s) }

// A layout is a shape as nested repeats: the bytes of one row, then the outer dimensions.
type layout struct {
	dims [region.MaxDims + 1]region.Dim
	n    int
}

func (l *layout) set(s region.Shape) {
	if width, outer := Dims(s); width > 0 {
		l.dims[0] = region.Dim{Count: width, Stride: 1}
		l.n = 1 + copy(l.dims[1:], outer)
	}
}

// Each calls visit for boxes that make up s, until it returns false, and reports
// whether it got to the end. A list of rows, or a view of two dimensions, is one box. One of more has a box
// for each index of all but one of them, and one that interleaves a box for each row.
func Each(s region.Shape, visit func(Box) bool) bool {
	if width, rows := RowsOf(s); rows != nil {
		return visit(OfRows(width, rows))
	}
	if s.IsContiguous() {
		return s.Empty() || visit(Row(s.Bounds()))
	}
	var l layout
	l.set(s)
	if l.n == 0 {
		for run := range s.Runs() {
			if !visit(Row(run)) {
				return false
			}
		}
		return true
	}
	// The outermost dimension is the pitch that views of one array most often share.
	along := l.n - 1
	for k := l.n - 2; k > 0; k-- {
		if l.dims[k].Count > 4*l.dims[along].Count {
			along = k
		}
	}
	b := Box{Lo: s.Bounds().Lo, Width: l.dims[0].Count, Rows: l.dims[along].Count, Pitch: l.dims[along].Stride}
	l.dims[along].Count = 1
	return repeat(b, l.dims[1:l.n], visit)
}

func repeat(b Box, dims []region.Dim, visit func(Box) bool) bool {
	if len(dims) == 0 {
		return visit(b)
	}
	outer := dims[len(dims)-1]
	for range outer.Count {
		if !repeat(b, dims[:len(dims)-1], visit) {
			return false
		}
		b.Lo += outer.Stride
	}
	return true
}

// Affine reports whether the view with the given origin and dims is still a strided
// view of bytes of in, once in is packed. The origin is a byte of in.
func Affine(in region.Shape, origin int64, dims ...region.Dim) bool {
	var l layout
	l.set(in)
	if l.n == 0 {
		return false
	}
	// It is if no step along a dimension carries from one index of in to the next.
	start := l.indices(origin - in.Bounds().Lo)
	lowest, highest := start, start
	for _, d := range dims {
		if d.Count == 1 {
			continue
		}
		next := l.indices(origin + d.Stride - in.Bounds().Lo)
		for k := range l.n {
			reach := (next[k] - start[k]) * (d.Count - 1)
			lowest[k], highest[k] = lowest[k]+min(reach, 0), highest[k]+max(reach, 0)
		}
	}
	for k := range l.n {
		if lowest[k] < 0 || highest[k] >= l.dims[k].Count {
			return false
		}
	}
	return true
}

func (l *layout) indices(off int64) (at [region.MaxDims + 1]int64) {
	for k := l.n - 1; k >= 0; k-- {
		at[k], off = off/l.dims[k].Stride, off%l.dims[k].Stride
	}
	return at
}

// Plane returns s as one box, if it is one.
func Plane(s region.Shape) (b Box, ok bool) {
	var l layout
	l.set(s)
	switch l.n {
	case 1:
		return Row(s.Bounds()), true
	case 2:
		return Box{Lo: s.Bounds().Lo, Width: l.dims[0].Count, Rows: l.dims[1].Count, Pitch: l.dims[1].Stride}, true
	}
	return b, false
}
