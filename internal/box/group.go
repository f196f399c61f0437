package box

import "github.com/residency/residency/region"

// A Group is some items that are neighbours in an Index. It lasts until the Index is edited.
type Group[T Item] struct{ n *node[T] }

// Len returns the number of items.
func (g Group[T]) Len() int { return g.n.Value.count }

// Note returns a place for what the owner has worked out about g's items. A later Group of the same
// items may find it there. It is set to nil when they change.
func (g Group[T]) Note() *any { return &g.n.Value.note }

// Split gives one of g's items to one, and the rest to many, in at most two groups.
func (g Group[T]) Split(one func(T), many func(Group[T])) {
	one(g.n.Value.item)
	for _, child := range [...]*node[T]{g.n.Left, g.n.Right} {
		if child != nil {
			many(Group[T]{child})
		}
	}
}

// Groups finds the same items as Since, in no order, and gives each to one or, in a group, to many.
// If s is contiguous, and the items that start later also end later or all end earlier, the number of
// calls is logarithmic. The functions must not edit the Index.
func (x *Index[T]) Groups(s region.Shape, after uint64, one func(T), many func(Group[T])) {
	if x.root != nil && s.IsContiguous() {
		q := extentOf(s)
		groups(x.root, s, &q, after, one, many)
		return
	}
	for item := range x.Since(s, after) {
		one(item)
	}
}

// groups is Groups for the tree at n.
func groups[T Item](n *node[T], s region.Shape, q *extent, after uint64, one func(T), many func(Group[T])) {
	for ; n != nil && n.Value.maxOrder > after && n.Value.all.mayOverlap(q); n = n.Right {
		e := &n.Value
		if e.minOrder > after && e.core.Lo < q.bounds.Hi && e.core.Hi > q.bounds.Lo {
			many(Group[T]{n})
			return
		}
		groups(n.Left, s, q, after, one, many)
		if n.ID > after && e.overlaps(s, q) {
			one(e.item)
		}
	}
}
