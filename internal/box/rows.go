package box

import (
	"math/bits"
	"slices"
	"sync"

	"github.com/residency/residency/internal/box/private"
	"github.com/residency/residency/region"
)

// Row i of a width is the bytes from i×width up to (i+1)×width. A list of rows ascends, has no
// repeats, and is never changed. It costs four bytes a row, where a box for each would cost ten times that.

var (
	shapeOfRows = private.ShapeOfRows.(func(int64, []int32, bool) region.Shape)
	shapeRows   = private.ShapeRows.(func(region.Shape) (int64, []int32))
)

// ShapeOfRows returns the bytes of a list of rows. repeated is for Shape.Aliased.
func ShapeOfRows(width int64, rows []int32, repeated bool) region.Shape {
	return shapeOfRows(width, rows, repeated)
}

// RowsOf undoes ShapeOfRows. For any other shape it returns zeros.
func RowsOf(s region.Shape) (width int64, rows []int32) { return shapeRows(s) }

// OfRows returns the box of a list of rows that is not empty.
func OfRows(width int64, rows []int32) Box {
	return Box{Lo: int64(rows[0]) * width, Width: width, Rows: int64(len(rows)), Pitch: width, list: &rows}
}

// List returns the rows of a box from OfRows, and otherwise nil.
func (b Box) List() []int32 {
	if b.list == nil {
		return nil
	}
	return *b.list
}

// Listed returns the list of some indexes, none of which is negative. That may be the slice itself.
func Listed(indexes []int32) []int32 {
	ascends, highest := true, int32(0)
	for i, row := range indexes {
		ascends, highest = ascends && (i == 0 || row > highest), max(highest, row)
	}
	const few = 200 // below this, comparing is quicker than counting
	switch words := int(highest)/64 + 1; {
	case ascends:
		return indexes
	case words <= len(indexes)/2:
		return listedByBits(indexes, words)
	case len(indexes) < few:
		return slices.Compact(slices.Sorted(slices.Values(indexes)))
	}
	return slices.Compact(sortedByDigits(indexes, highest))
}

func listedByBits(indexes []int32, words int) []int32 {
	set, rows := make([]uint64, words), make([]int32, 0, len(indexes))
	for _, row := range indexes {
		set[row>>6] |= 1 << (row & 63)
	}
	for i, word := range set {
		for ; word != 0; word &= word - 1 {
			rows = append(rows, int32(i<<6|bits.TrailingZeros64(word)))
		}
	}
	return rows
}

var spareRows = sync.Pool{New: func() any { return new([]int32) }}

// sortedByDigits is a radix sort. slices.Sort would take longer than all the rest of an acquire.
func sortedByDigits(indexes []int32, highest int32) []int32 {
	const digit, mask = 11, 1<<11 - 1
	var starts [3][1 << digit]int32
	for _, row := range indexes {
		starts[0][row&mask]++
		starts[1][row>>digit&mask]++
	}
	for i := 0; highest>>(2*digit) > 0 && i < len(indexes); i++ { // or else all would wait for one counter
		starts[2][indexes[i]>>(2*digit)&mask]++
	}
	spare := spareRows.Get().(*[]int32)
	defer spareRows.Put(spare)
	*spare = slices.Grow((*spare)[:0], len(indexes))[:len(indexes)]
	// The passes take turns between these, and the last ends in the first.
	from, ends := indexes, [2][]int32{make([]int32, len(indexes)), *spare}
	passes := (bits.Len32(uint32(highest)|1) + digit - 1) / digit
	for pass := range passes {
		next, to, shift, sum := &starts[pass], ends[(passes-1-pass)%2], pass*digit, int32(0)
		for i, n := range next {
			next[i], sum = sum, sum+n
		}
		for _, row := range from {
			at := &next[row>>(shift&31)&mask]
			to[*at] = row
			*at++
		}
		from = to
	}
	return from
}
