package validity

import (
	"math"
	"slices"
	"sort"
)

// A rowList gives a code to some rows, in five bytes each. It keeps them in order, in leaves that are never empty.
type rowList struct{ leaves []*leaf }

const leafRows = 204 // so that a leaf is one KiB

type leaf struct {
	n     int32
	rows  [leafRows]int32
	codes [leafRows]uint8
}

// A cursor is a place in a rowList. It only goes forward, and only its own edits leave it usable.
type cursor struct {
	list     *rowList
	leaf, at int
}

// seek goes to the first row at or above row, and reports whether that is row itself.
func (c *cursor) seek(row int32) bool {
	leaves := c.list.leaves
	below := func(l *leaf) bool { return l.rows[l.n-1] < row }
	if c.leaf < len(leaves) && below(leaves[c.leaf]) {
		rest := leaves[c.leaf+1:]
		if c.leaf, c.at = c.leaf+1, 0; len(rest) > 0 && below(rest[0]) {
			c.leaf += sort.Search(len(rest), func(i int) bool { return !below(rest[i]) })
		}
	}
	if c.ended() {
		return false
	}
	l := leaves[c.leaf]
	const stride = 16
	for c.at+stride < int(l.n) && l.rows[c.at+stride] < row {
		c.at += stride
	}
	for l.rows[c.at] < row {
		c.at++
	}
	return l.rows[c.at] == row
}

// matching returns how many of rows, from the first, are the rows from c's own on and have its code. It stays
// within one leaf.
func (c *cursor) matching(rows []int32) int {
	l, n := c.list.leaves[c.leaf], 1
	for c.at+n < int(l.n) && n < len(rows) && l.rows[c.at+n] == rows[n] && l.codes[c.at+n] == l.codes[c.at] {
		n++
	}
	return n
}

// before returns how many of rows, the first of which seek has not found, come before c's own and below a limit.
func (c *cursor) before(rows []int32, limit int64) int {
	if !c.ended() {
		limit = min(limit, int64(c.row()))
	}
	if len(rows) == 1 || int64(rows[len(rows)-1]) < limit {
		return len(rows)
	}
	n := 1
	for int64(rows[n]) < limit {
		n++
	}
	return n
}

// seekWide is seek for a row that may be past any that can be listed.
func (c *cursor) seekWide(row int64) {
	if row > math.MaxInt32 {
		c.leaf = len(c.list.leaves)
	} else {
		c.seek(int32(row))
	}
}

func (c *cursor) ended() bool { return c.leaf == len(c.list.leaves) }

func (c *cursor) row() int32 { return c.list.leaves[c.leaf].rows[c.at] }

func (c *cursor) code() *uint8 { return &c.list.leaves[c.leaf].codes[c.at] }

func (c *cursor) next() {
	if c.at++; c.at == int(c.list.leaves[c.leaf].n) {
		c.leaf, c.at = c.leaf+1, 0
	}
}

// insert adds as many of rows as fit in one step, and returns that number. They all come before c's own.
func (c *cursor) insert(rows []int32, code uint8) int {
	list := c.list
	if c.ended() {
		if c.leaf == 0 || list.leaves[c.leaf-1].n == leafRows {
			list.leaves = append(list.leaves, new(leaf))
		}
		c.leaf = len(list.leaves) - 1
		c.at = int(list.leaves[c.leaf].n)
	}
	l := list.leaves[c.leaf]
	if l.n == leafRows {
		const half = leafRows / 2
		upper := new(leaf)
		upper.take(l, half)
		if list.leaves = slices.Insert(list.leaves, c.leaf+1, upper); c.at > half {
			l, c.leaf, c.at = upper, c.leaf+1, c.at-half
		}
	}
	n := min(len(rows), leafRows-int(l.n))
	copy(l.rows[c.at+n:], l.rows[c.at:l.n])
	copy(l.codes[c.at+n:], l.codes[c.at:l.n])
	copy(l.rows[c.at:], rows[:n])
	c.recode(n, code)
	l.n += int32(n)
	return n
}

// recode gives a code to n rows of c's leaf, from its own on, and goes to the last of them.
func (c *cursor) recode(n int, code uint8) {
	codes := c.list.leaves[c.leaf].codes[c.at:][:n]
	for i := range codes {
		codes[i] = code
	}
	c.at += n - 1
}

// take moves the rows of o, from an index on, to the end of l.
func (l *leaf) take(o *leaf, from int32) {
	copy(l.rows[l.n:], o.rows[from:o.n])
	copy(l.codes[l.n:], o.codes[from:o.n])
	l.n, o.n = l.n+o.n-from, from
}

// remove takes out n rows of c's leaf, from its own on. Neighbours merge, or a list that has been long
// would keep its memory.
func (c *cursor) remove(n int) {
	list := c.list
	l := list.leaves[c.leaf]
	copy(l.rows[c.at:], l.rows[c.at+n:l.n])
	copy(l.codes[c.at:], l.codes[c.at+n:l.n])
	l.n -= int32(n)
	if c.leaf > 0 && list.leaves[c.leaf-1].n+l.n <= leafRows*7/8 {
		before := list.leaves[c.leaf-1]
		c.at += int(before.n)
		before.take(l, 0)
		list.leaves, c.leaf, l = slices.Delete(list.leaves, c.leaf, c.leaf+1), c.leaf-1, before
	}
	switch {
	case l.n == 0:
		list.leaves = slices.Delete(list.leaves, c.leaf, c.leaf+1)
	case c.at == int(l.n):
		c.leaf, c.at = c.leaf+1, 0
	}
}
