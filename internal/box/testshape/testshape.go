// Package testshape makes shapes for the tests of package task and package deps.
package testshape

import (
	"math/rand/v2"

	"github.com/residency/residency/internal/box"
	"github.com/residency/residency/region"
)

// Span returns a plain range.
func Span(lo, hi int) region.Shape {
	return region.Contiguous(region.Range{Lo: int64(lo), Hi: int64(hi)})
}

// Strided returns a view, which must be valid.
func Strided(origin, width int, dims ...region.Dim) region.Shape {
	s, err := region.Strided(int64(origin), int64(width), dims...)
	if err != nil {
		panic(err)
	}
	return s
}

// Dim returns a dimension.
func Dim(count, stride int) region.Dim { return region.Dim{Count: int64(count), Stride: int64(stride)} }

// Random returns one of the first few kinds of shape.
func Random(r *rand.Rand, kinds int) region.Shape {
	lo := r.IntN(200)
	switch r.IntN(kinds) {
	case 0:
		return Strided(lo, 1+r.IntN(15), Dim(2+r.IntN(8), 16))
	case 1:
		return Span(lo, lo+1+r.IntN(4))
	case 2:
		return Span(lo/4, lo+1+r.IntN(100))
	case 3:
		return Strided(lo, 1+r.IntN(8), Dim(2, 16), Dim(2+r.IntN(2), 48))
	case 5:
		return box.ShapeOfRows(4, box.Listed([]int32{int32(lo / 4), r.Int32N(60), r.Int32N(60), r.Int32N(60)}), false)
	}
	return Strided(lo, 1+r.IntN(3), Dim(1+r.IntN(4), 1+r.IntN(20)), Dim(1+r.IntN(3), r.IntN(40)))
}
