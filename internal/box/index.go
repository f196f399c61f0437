package box

import (
	"cmp"
	"iter"
	"math"

	"github.com/residency/residency/internal/box/treap"
	"github.com/residency/residency/region"
)

// An Item is something that lies on some bytes.
type Item interface {
	comparable
	// Place returns the bytes, which are not empty, and a positive number that no
	// other item of its Index has. Neither changes while the item is in an Index.
	Place() (s region.Shape, order uint64)
}

// An Index finds the items that overlap a shape. Among views of one pitch it tells
// columns apart as well as rows. The zero Index is empty, and allocates nothing for one
// item. It is not safe for concurrent use.
type Index[T Item] struct {
	only T // unless root is set
	root *node[T]
}

// A node's ID is its item's order.
type node[T Item] = treap.Node[entry[T]]

// An entry is an item in the tree, which is sorted by lowest byte. It also describes its
// subtree, so that a search can skip that.
type entry[T Item] struct {
	minOrder, maxOrder uint64
	all                extent // contains every item's
	own                extent
	core               region.Range // from the highest start to the lowest end of their solid bytes; it may be inside out

	item  T
	count int
	note  any // see Group.Note
}

// Compare implements treap.Value.
func (e *entry[T]) Compare(o *entry[T]) int { return cmp.Compare(e.own.bounds.Lo, o.own.bounds.Lo) }

// Update implements treap.Value.
func (e *entry[T]) Update(order uint64, left, right *treap.Node[entry[T]]) {
	bounds, strided := e.own.bounds, e.own.pitch != 0
	least, most, count, core := order, order, 1, e.own.solid()
	if left != nil {
		o := &left.Value
		bounds.Lo, bounds.Hi, strided = o.all.bounds.Lo, max(bounds.Hi, o.all.bounds.Hi), strided && o.all.pitch == e.own.pitch
		least, most, count = min(least, o.minOrder), max(most, o.maxOrder), count+o.count
		core = region.Range{Lo: max(core.Lo, o.core.Lo), Hi: min(core.Hi, o.core.Hi)}
	}
	if right != nil {
		o := &right.Value
		bounds.Hi, strided = max(bounds.Hi, o.all.bounds.Hi), strided && o.all.pitch == e.own.pitch
		least, most, count = min(least, o.minOrder), max(most, o.maxOrder), count+o.count
		core = region.Range{Lo: max(core.Lo, o.core.Lo), Hi: min(core.Hi, o.core.Hi)}
	}
	e.core, e.note = core, nil
	e.all.bounds, e.all.pitch, e.minOrder, e.maxOrder, e.count = bounds, 0, least, most, count
	if !strided {
		return
	}
	e.all.pitch, e.all.columns = e.own.pitch, e.own.columns
	for _, child := range [...]*treap.Node[entry[T]]{left, right} {
		if child != nil {
			e.all.columns = e.all.columns.Hull(child.Value.all.columns)
		}
	}
}

// An extent contains some bytes: they lie within bounds and, unless pitch is zero, their
// offsets modulo pitch lie in columns, which may wrap past it.
type extent struct {
	bounds, columns region.Range
	pitch           int64
	gaps            bool // it is of one shape, which is not contiguous
}

func extentOf(s region.Shape) extent {
	e := extent{bounds: s.Bounds(), gaps: !s.IsContiguous()}
	if _, dims := Dims(s); len(dims) > 0 {
		outer := dims[len(dims)-1]
		e.pitch = outer.Stride
		lo := e.bounds.Lo % e.pitch
		e.columns = region.Range{Lo: lo, Hi: lo + e.bounds.Len() - (outer.Count-1)*e.pitch}
	}
	return e
}

// solid returns some bytes with no gap that are in the shape whose extent is e.
func (e *extent) solid() region.Range {
	if !e.gaps {
		return e.bounds
	}
	return region.Range{Lo: e.bounds.Lo, Hi: e.bounds.Lo + 1}
}

func (e *extent) mayOverlap(q *extent) bool {
	if !e.bounds.Overlaps(q.bounds) {
		return false
	}
	if e.pitch == 0 {
		return true
	}
	width := q.bounds.Len()
	if q.pitch != 0 && q.pitch%e.pitch == 0 {
		width = q.columns.Len()
	}
	// How far q's first column lies past the end of e's, going round.
	past := ((q.bounds.Lo-e.columns.Hi)%e.pitch + e.pitch) % e.pitch
	return width > e.pitch-e.columns.Len()-past
}

// Len returns the number of items.
func (x *Index[T]) Len() int {
	var none T
	switch {
	case x.root != nil:
		return x.root.Value.count
	case x.only != none:
		return 1
	}
	return 0
}

// Add enters an item.
func (x *Index[T]) Add(item T) {
	var none T
	if x.root == nil && x.only == none {
		x.only = item
		return
	}
	if x.root == nil {
		x.insert(x.only)
		x.only = none
	}
	x.insert(item)
}

// Remove undoes Add.
func (x *Index[T]) Remove(item T) {
	var none T
	if x.root == nil {
		x.only = none
		return
	}
	s, order := item.Place()
	lo := s.Bounds().Lo
	x.root = treap.Remove(x.root, order, func(n *node[T]) bool {
		own := n.Value.own.bounds.Lo
		return own < lo || own == lo && n.ID < order
	})
}

// All yields every item. The loop must not edit the Index.
func (x *Index[T]) All() iter.Seq[T] {
	return x.Overlapping(region.Contiguous(region.Range{Hi: math.MaxInt64}))
}

// Overlapping yields the items that share a byte with s, by their lowest bytes. The
// loop must not edit the Index.
func (x *Index[T]) Overlapping(s region.Shape) iter.Seq[T] { return x.Since(s, 0) }

// Since is Overlapping for the items whose order is above after.
func (x *Index[T]) Since(s region.Shape, after uint64) iter.Seq[T] {
	return func(yield func(T) bool) {
		var none T
		if x.root != nil || x.only != none {
			x.visit(s, after, yield)
		}
	}
}

func (x *Index[T]) visit(s region.Shape, after uint64, yield func(T) bool) {
	if x.root == nil {
		if own, order := x.only.Place(); order > after && own.Overlaps(s) {
			yield(x.only)
		}
	} else if x.root.Value.all.bounds.Overlaps(s.Bounds()) {
		q := extentOf(s)
		visit(x.root, s, &q, after, yield)
	}
}

// Any reports whether an item shares a byte with s.
func (x *Index[T]) Any(s region.Shape) bool {
	for range x.Overlapping(s) {
		return true
	}
	return false
}

// Latest returns the item of the highest order below before that shares a byte with s,
// or the zero T.
func (x *Index[T]) Latest(s region.Shape, before uint64) (item T) {
	if x.root != nil {
		q := extentOf(s)
		if n := latest(x.root, s, &q, before, nil); n != nil {
			return n.Value.item
		}
	} else if x.only != item {
		if own, order := x.only.Place(); order < before && own.Overlaps(s) {
			return x.only
		}
	}
	return item
}

func (x *Index[T]) insert(item T) {
	s, order := item.Place()
	x.root = treap.Insert(x.root, &node[T]{ID: order, Value: entry[T]{item: item, own: extentOf(s)}})
}

func (e *entry[T]) overlaps(s region.Shape, q *extent) bool {
	if !e.own.mayOverlap(q) {
		return false
	}
	own, _ := e.item.Place()
	return own.Overlaps(s)
}

// visit is Since for the tree at n. It reports whether more items are wanted.
func visit[T Item](n *node[T], s region.Shape, q *extent, after uint64, yield func(T) bool) bool {
	for n != nil {
		e := &n.Value
		if e.maxOrder <= after || e.all.bounds.Hi <= q.bounds.Lo || e.all.pitch != 0 && !e.all.mayOverlap(q) {
			break
		}
		if e.own.bounds.Lo >= q.bounds.Hi {
			n = n.Left
			continue
		}
		if l := n.Left; l != nil && l.Value.all.bounds.Hi > q.bounds.Lo && !visit(l, s, q, after, yield) {
			return false
		}
		if e.own.bounds.Hi > q.bounds.Lo && n.ID > after && e.overlaps(s, q) && !yield(e.item) {
			return false
		}
		n = n.Right
	}
	return true
}

// latest is Latest for the tree at n. It returns best unless it finds a later node.
func latest[T Item](n *node[T], s region.Shape, q *extent, before uint64, best *node[T]) *node[T] {
	if n == nil || n.Value.minOrder >= before || best != nil && n.Value.maxOrder < best.ID || !n.Value.all.mayOverlap(q) {
		return best
	}
	if n.ID < before && (best == nil || n.ID > best.ID) && n.Value.overlaps(s, q) {
		best = n
	}
	first, second := n.Right, n.Left
	if first == nil || second != nil && second.Value.maxOrder > first.Value.maxOrder {
		first, second = second, first
	}
	return latest(second, s, q, before, latest(first, s, q, before, best))
}
