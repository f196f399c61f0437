package box

import (
	"iter"
	"math"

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

// A node is in a treap: in search order by (bounds.Lo, order), and in heap order by a
// hash of order. It also describes its subtree, so that a search can skip that.
type node[T Item] struct {
	left, right        *node[T]
	minOrder, maxOrder uint64
	all                extent // contains every item's
	own                extent

	order uint64
	item  T
	count int
}

// An extent contains some bytes: they lie within bounds and, unless pitch is zero, their
// offsets modulo pitch lie in columns, which may wrap past it.
type extent struct {
	bounds, columns region.Range
	pitch           int64
}

func extentOf(s region.Shape) extent {
	e := extent{bounds: s.Bounds()}
	if _, dims := Dims(s); len(dims) > 0 {
		outer := dims[len(dims)-1]
		e.pitch = outer.Stride
		lo := e.bounds.Lo % e.pitch
		e.columns = region.Range{Lo: lo, Hi: lo + e.bounds.Len() - (outer.Count-1)*e.pitch}
	}
	return e
}

func (e *extent) add(o *extent) {
	e.bounds = region.Range{Lo: min(e.bounds.Lo, o.bounds.Lo), Hi: max(e.bounds.Hi, o.bounds.Hi)}
	if e.pitch != o.pitch {
		e.pitch = 0
	} else if e.pitch != 0 {
		e.columns = e.columns.Hull(o.columns)
	}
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
		return x.root.count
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
		x.root, x.only = newNode(x.only), none
	}
	x.root = x.root.insert(newNode(item))
}

// Remove undoes Add.
func (x *Index[T]) Remove(item T) {
	var none T
	if x.root == nil {
		x.only = none
		return
	}
	s, order := item.Place()
	x.root = x.root.remove(s.Bounds().Lo, order)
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
	return func(yield func(T) bool) { x.visit(s, after, yield) }
}

func (x *Index[T]) visit(s region.Shape, after uint64, yield func(T) bool) {
	var none T
	if x.root != nil {
		if x.root.all.bounds.Overlaps(s.Bounds()) {
			q := extentOf(s)
			x.root.visit(s, &q, after, yield)
		}
	} else if x.only != none {
		if own, order := x.only.Place(); order > after && own.Overlaps(s) {
			yield(x.only)
		}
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
		if n := x.root.latest(s, &q, before, nil); n != nil {
			return n.item
		}
	} else if x.only != item {
		if own, order := x.only.Place(); order < before && own.Overlaps(s) {
			return x.only
		}
	}
	return item
}

func newNode[T Item](item T) *node[T] {
	s, order := item.Place()
	return (&node[T]{item: item, own: extentOf(s), order: order}).refresh()
}

func (n *node[T]) priority() uint64 {
	h := n.order * 0x9e3779b97f4a7c15
	return (h ^ h>>32) * 0xd6e8feb86659fd93
}

func (n *node[T]) before(lo int64, order uint64) bool {
	return n.own.bounds.Lo < lo || n.own.bounds.Lo == lo && n.order < order
}

// refresh describes n's subtree again after a change of children, and returns n.
func (n *node[T]) refresh() *node[T] {
	n.all, n.minOrder, n.maxOrder, n.count = n.own, n.order, n.order, 1
	n.include(n.left)
	n.include(n.right)
	return n
}

func (n *node[T]) include(o *node[T]) {
	if o != nil {
		n.all.add(&o.all)
		n.minOrder, n.maxOrder, n.count = min(n.minOrder, o.minOrder), max(n.maxOrder, o.maxOrder), n.count+o.count
	}
}

// insert, remove and join return the new root.
func (n *node[T]) insert(fresh *node[T]) *node[T] {
	root, priority := n, fresh.priority()
	link := &root
	for ; n != nil && n.priority() > priority; n = *link {
		if n.include(fresh); n.before(fresh.own.bounds.Lo, fresh.order) {
			link = &n.right
		} else {
			link = &n.left
		}
	}
	fresh.left, fresh.right = n.split(fresh.own.bounds.Lo, fresh.order)
	*link = fresh.refresh()
	return root
}

func (n *node[T]) remove(lo int64, order uint64) *node[T] {
	switch {
	case order == n.order:
		return join(n.left, n.right)
	case n.before(lo, order):
		n.right = n.right.remove(lo, order)
	default:
		n.left = n.left.remove(lo, order)
	}
	return n.refresh()
}

// split parts the nodes before a key from the rest.
func (n *node[T]) split(lo int64, order uint64) (low, high *node[T]) {
	if n == nil {
		return nil, nil
	}
	if n.before(lo, order) {
		n.right, high = n.right.split(lo, order)
		return n.refresh(), high
	}
	low, n.left = n.left.split(lo, order)
	return low, n.refresh()
}

func join[T Item](low, high *node[T]) *node[T] {
	switch {
	case low == nil:
		return high
	case high == nil:
		return low
	case low.priority() > high.priority():
		low.right = join(low.right, high)
		return low.refresh()
	}
	high.left = join(low, high.left)
	return high.refresh()
}

func (n *node[T]) overlaps(s region.Shape, q *extent) bool {
	if !n.own.mayOverlap(q) {
		return false
	}
	own, _ := n.item.Place()
	return own.Overlaps(s)
}

// visit reports whether more items are wanted.
func (n *node[T]) visit(s region.Shape, q *extent, after uint64, yield func(T) bool) bool {
	for n != nil && n.maxOrder > after && n.all.bounds.Hi > q.bounds.Lo && (n.all.pitch == 0 || n.all.mayOverlap(q)) {
		if n.own.bounds.Lo >= q.bounds.Hi {
			n = n.left
			continue
		}
		if l := n.left; l != nil && l.all.bounds.Hi > q.bounds.Lo && !l.visit(s, q, after, yield) {
			return false
		}
		if n.own.bounds.Hi > q.bounds.Lo && n.order > after && n.overlaps(s, q) && !yield(n.item) {
			return false
		}
		n = n.right
	}
	return true
}

func (n *node[T]) latest(s region.Shape, q *extent, before uint64, best *node[T]) *node[T] {
	if n == nil || n.minOrder >= before || best != nil && n.maxOrder < best.order || !n.all.mayOverlap(q) {
		return best
	}
	if n.order < before && (best == nil || n.order > best.order) && n.overlaps(s, q) {
		best = n
	}
	first, second := n.right, n.left
	if first == nil || second != nil && second.maxOrder > first.maxOrder {
		first, second = second, first
	}
	return second.latest(s, q, before, first.latest(s, q, before, best))
}
