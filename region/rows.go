package region

import (
	"slices"

	"github.com/residency/residency/internal/box/private"
)

// This file has the shapes of rows that are listed by index, as tracker.Buffer.Rows makes them.

func init() { private.ShapeOfRows, private.ShapeRows = ofRows, Shape.rows }

// ofRows is box.ShapeOfRows.
func ofRows(width int64, rows []int32, repeated bool) Shape {
	if len(rows) == 0 {
		return Shape{}
	}
	bounds := Range{int64(rows[0]) * width, (int64(rows[len(rows)-1]) + 1) * width}
	p := &pattern{width: width, size: int64(len(rows)) * width, rows: rows, aliased: repeated, nested: true}
	if p.size < bounds.Len() {
		p.ndims, p.nested = 1, false
	}
	return Shape{bounds, p}
}

// rows is box.RowsOf.
func (s Shape) rows() (width int64, rows []int32) {
	if s.p == nil || s.p.rows == nil || s.bounds.Lo != int64(s.p.rows[0])*s.p.width { // a shift ends their numbering
		return 0, nil
	}
	return s.p.width, s.p.rows
}

// startOf returns where the ith listed row starts.
func (p *pattern) startOf(i int) int64 { return int64(p.rows[i]-p.rows[0]) * p.width }

// rowAfter returns the index of the first listed row that ends above off, which is within bounds.
func (p *pattern) rowAfter(off int64) int {
	i, _ := slices.BinarySearch(p.rows, p.rows[0]+int32(off/p.width))
	return i
}

func (p *pattern) walkRows(base int64, yield func(Range) bool) {
	for i := 0; i < len(p.rows); {
		lo := base + p.startOf(i)
		for i++; i < len(p.rows) && p.rows[i] == p.rows[i-1]+1; {
			i++
		}
		if !yield(Range{lo, base + p.startOf(i-1) + p.width}) {
			return
		}
	}
}

// rowsOfBoth returns the rows of s and t, if both are lists of one width.
func rowsOfBoth(s, t Shape) (a, b []int32, ok bool) {
	w, a := s.rows()
	v, b := t.rows()
	return a, b, w == v && w > 0
}

// skipBelow drops the rows below row. It takes time in the logarithm of their number.
func skipBelow(rows []int32, row int32) []int32 {
	n := 1
	for n < len(rows) && rows[n-1] < row {
		rows, n = rows[n:], 2*n
	}
	i, _ := slices.BinarySearch(rows[:min(n, len(rows))], row)
	return rows[i:]
}

func shareARow(a, b []int32) bool {
	for len(a) > 0 && len(b) > 0 {
		if a[0] == b[0] {
			return true
		}
		if a[0] > b[0] {
			a, b = b, a
		}
		a = skipBelow(a[1:], b[0])
	}
	return false
}

func hasAllRows(a, b []int32) bool {
	for _, row := range b {
		if a = skipBelow(a, row); len(a) == 0 || a[0] != row {
			return false
		}
	}
	return true
}
