package deps

import (
	"math"

	"github.com/residency/residency/internal/box/treap"
	"github.com/residency/residency/region"
)

// A thousand readers of a whole buffer that follow a thousand writers of its parts would take a
// million edges (TestEdgesDoNotGrowWithTheCrowd). So a task that conflicts with all the writers or
// readers of a subtree follows one join of them. A join is built from those of the subtrees
// below, and serves until its subtree changes.

// FewTasks is the most tasks that get an edge each, with no join. Kernels with a join between
// them cannot share a batch (TestAChainThatSharesAnInputCanShareOneFlight).
const FewTasks = 8

var (
	everything          = region.Contiguous(region.Range{Hi: math.MaxInt64})
	everythingFootprint = footprintOf(everything)
)

// A search looks for the uses, in one role, of the sets that overlap a shape.
type search[T, N any] struct {
	graph     Graph[T, N]
	shape     region.Shape
	footprint *footprint
	role      role

	follower    T     // follows each task that is found
	needsResult bool  // of those tasks
	after       int64 // writers up to this Seq are left out

	latest *Use[T, N] // the newest writer that was found
	covers bool       // the shape may cover another set that was found
}

// Follow makes the task of u, which has been entered, follow the tasks that u conflicts with.
// With needsResult it fails if one of the writers does. Follow returns the newest of those, or nil.
func (t *Table[T, N]) Follow(u *Use[T, N], writes, needsResult bool) (producer *Use[T, N]) {
	s := u.Set
	q := search[T, N]{graph: t.graph, shape: s.shape, footprint: &s.footprint, follower: u.Task, needsResult: needsResult}
	q.followSet(s)
	if s.writer != nil {
		q.after = s.writer.Seq // an older write is already ordered before that task
	}
	if !s.isApart() {
		q.followTree(s.tree.root)
	}
	if !writes {
		return q.latest
	}
	q.role, q.needsResult = reading, false
	if s.isApart() {
		q.followSet(s)
	} else {
		q.followTree(s.tree.root)
	}
	u.coversOthers = q.covers
	return q.latest
}

// FollowBuffer makes a task follow every task that uses a buffer, and need the result of none.
func (t *Table[T, N]) FollowBuffer(task T, buffer uint64) {
	tree := t.trees[buffer]
	if tree == nil {
		return
	}
	for _, r := range [...]role{writing, reading} {
		q := search[T, N]{graph: t.graph, shape: everything, footprint: &everythingFootprint, role: r, follower: task}
		q.followTree(tree.root)
	}
}

func (q *search[T, N]) followTree(n *treap.Node[Set[T, N]]) {
	m := summaryOf(n, q.role)
	if m == nil || q.role == writing && m.latest.Seq <= q.after || !m.footprint.mayOverlap(q.footprint) {
		return
	}
	if m.count > FewTasks && (q.role == reading || m.oldest > q.after) && m.footprint.allOverlap(q.footprint) {
		q.graph.Follow(q.follower, q.joinOf(n), q.needsResult)
		q.covers, q.latest = true, newer(q.latest, m.latest)
		return
	}
	if s := &n.Value; s.shape.Overlaps(q.shape) {
		q.followSet(s)
		q.covers = q.covers || q.footprint != &s.footprint && q.shape.Covers(s.shape)
	}
	q.followTree(n.Left)
	q.followTree(n.Right)
}

// followSet is followTree for s alone, which is known to overlap.
func (q *search[T, N]) followSet(s *Set[T, N]) {
	switch {
	case q.role == reading:
		q.followReaders(q.follower, s)
	case s.writer != nil && s.writer.Seq > q.after:
		q.graph.Follow(q.follower, s.writer.Task, q.needsResult)
		q.latest = newer(q.latest, s.writer)
	}
}

// newer returns the later of two uses, either of which may be nil.
func newer[T, N any](a, b *Use[T, N]) *Use[T, N] {
	if a == nil || b != nil && b.Seq > a.Seq {
		return b
	}
	return a
}

// joinOf returns the join of the tasks in q's role in the tree at n, which has some.
// A join of writers fails if one of them does.
func (q *search[T, N]) joinOf(n *treap.Node[Set[T, N]]) T {
	m := summaryOf(n, q.role)
	if m.join == nil {
		m.join = q.graph.NewJoin()
		q.joinTree(m.join.Task, n)
	}
	return m.join.Task
}

func (q *search[T, N]) joinTree(join T, n *treap.Node[Set[T, N]]) {
	if s := &n.Value; q.role == reading {
		q.followReaders(join, s)
	} else if s.writer != nil {
		q.graph.Follow(join, s.writer.Task, true)
	}
	for _, child := range [...]*treap.Node[Set[T, N]]{n.Left, n.Right} {
		switch m := summaryOf(child, q.role); {
		case m == nil:
		case m.count > FewTasks:
			q.graph.Follow(join, q.joinOf(child), q.role == writing)
		default:
			q.joinTree(join, child)
		}
	}
}

// followReaders makes a task follow the readers of s. If they are many, a join first takes their
// place, so that the next writer of a part of s takes one edge. The summaries above s stay
// usable, since the join ends just when the last of those readers does.
func (q *search[T, N]) followReaders(task T, s *Set[T, N]) {
	if len(s.readers) > FewTasks {
		join := q.graph.NewJoin()
		for _, r := range s.readers {
			q.graph.Follow(join.Task, r.Task, false)
		}
		s.forgetReaders()
		s.readers, join.Set, join.reader = append(s.readers, join), s, 1
		s.uses++
	}
	for _, r := range s.readers {
		q.graph.Follow(task, r.Task, false)
	}
}

// Producer returns the latest recorded use that writes any of some bytes, or nil.
func (t *Table[T, N]) Producer(buffer uint64, shape region.Shape) *Use[T, N] {
	tree := t.trees[buffer]
	if tree == nil || shape.Empty() {
		return nil
	}
	switch s := t.Find(buffer, shape); {
	case s == nil:
		f := footprintOf(shape)
		return latestWriter(tree.root, shape, &f, nil)
	case s.isApart():
		return s.writer
	default:
		return latestWriter(tree.root, shape, &s.footprint, nil)
	}
}

// latestWriter is Producer for the tree at n. It returns best unless it finds a later writer.
func latestWriter[T, N any](n *treap.Node[Set[T, N]], shape region.Shape, f *footprint, best *Use[T, N]) *Use[T, N] {
	switch m := summaryOf(n, writing); {
	case m == nil || newer(best, m.latest) == best || !m.footprint.mayOverlap(f):
		return best
	case m.footprint.allOverlap(f):
		return m.latest
	case newer(best, n.Value.writer) != best && n.Value.shape.Overlaps(shape):
		best = n.Value.writer
	}
	return latestWriter(n.Left, shape, f, latestWriter(n.Right, shape, f, best))
}

// forgetCovered forgets the uses of the sets that s covers, in the tree at n. It skips the
// subtrees that have no use in one role.
func (s *Set[T, N]) forgetCovered(n *treap.Node[Set[T, N]], r role) {
	if m := summaryOf(n, r); m == nil || !m.footprint.mayLieIn(&s.footprint) {
		return
	}
	s.forgetCovered(n.Left, r)
	s.forgetCovered(n.Right, r)
	if o := &n.Value; (o.writer != nil || len(o.readers) > 0) && s.shape.Covers(o.shape) {
		o.forgetUses()
	}
}
