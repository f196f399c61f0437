// Package deps finds the earlier tasks that a new one conflicts with: those that write what it
// uses, and those that read what it writes.
//
// Programs name the same bytes again and again, so a Table records tasks by Set: one range or
// view, with its latest writer and the readers since. An interval map of last writers would
// instead cost a step for each row of each strided access.
//
// A Use is entered, which gives it its Set; recorded, from when later tasks follow it; and
// removed, once its task has ended. A recorded use is forgotten early if a write covers it,
// since later tasks then follow it through that write.
//
// The package is plain data with no lock of its own: the runtime calls it under Runtime.mu.
// It keeps no edges, but tells a Graph of them. T is the graph's task, and N is whatever the
// runtime notes about a Set.
package deps

import (
	"github.com/residency/residency/internal/box"
	"github.com/residency/residency/internal/box/treap"
	"github.com/residency/residency/region"
)

// A Graph is told which tasks follow which.
type Graph[T, N any] interface {
	// Follow makes later wait for earlier. With needsResult, later also fails if earlier does.
	Follow(later, earlier T, needsResult bool)
	// NewJoin returns the use of a new join: a task that does nothing, and ends once all that it
	// follows have. The use has to be removed then, like any other.
	NewJoin() *Use[T, N]
}

// A Use is one task's access to one Set. It must not move while it is in a Table.
type Use[T, N any] struct {
	Task T
	Seq  int64      // the task's place in the order of submission; set by Enter
	Set  *Set[T, N] // set by Enter

	reader       int32 // one more than its index in Set.readers, or zero
	coversOthers bool  // it writes, and may cover another set that has a task
}

// A Set is one range or view of a buffer, with the unfinished tasks that name it.
type Set[T, N any] struct {
	Notes N

	shape   region.Shape
	sameKey *Set[T, N]   // the next with the same buffer and bounds
	uses    int          // how many have entered it; with none it is idle
	writer  *Use[T, N]   // the latest, unless a later write covers the set
	readers []*Use[T, N] // those since that write; a join may stand for the older ones

	tree      *tree[T, N]
	parent    *Set[T, N]
	only      bool              // it is the only set of its tree
	fresh     bool              // its summaries are up to date; then so are all below it
	summaries *[2]summary[T, N] // by role; nil until a search needs them
	footprint footprint         // last, since a task on a set that overlaps no other never reads it
}

type key struct {
	buffer uint64
	bounds region.Range
}

// A Table holds the sets that unfinished tasks name, and a bounded number of idle ones.
type Table[T, N any] struct {
	graph       Graph[T, N]
	byKey       map[key]*Set[T, N]
	trees       map[uint64]*tree[T, N] // by buffer
	total, idle int                    // sets, by weight
	lastID      uint64                 // of a node of a tree
}

// SpareSets is how many idle sets may stay beyond the number of others. With none, a loop would
// make its sets again whenever the runtime caught up (BenchmarkTaskEmpty); with no bound, ranges
// that never repeat would fill the heap (TestMemoryStaysFlat).
const SpareSets = 8192

// weight returns how many sets s counts as, going by its memory.
func (s *Set[T, N]) weight() int {
	_, rows := box.RowsOf(s.shape)
	return 1 + len(rows)/16
}

// NewTable returns an empty table.
func NewTable[T, N any](g Graph[T, N]) Table[T, N] {
	return Table[T, N]{graph: g, byKey: map[key]*Set[T, N]{}, trees: map[uint64]*tree[T, N]{}}
}

// Find returns the set that is exactly those bytes, or nil.
func (t *Table[T, N]) Find(buffer uint64, shape region.Shape) *Set[T, N] {
	s := t.byKey[key{buffer, shape.Bounds()}]
	for s != nil && !s.shape.Equal(shape) {
		s = s.sameKey
	}
	return s
}

// All yields every set.
func (t *Table[T, N]) All(yield func(*Set[T, N]) bool) {
	for _, s := range t.byKey {
		for ; s != nil; s = s.sameKey {
			if !yield(s) {
				return
			}
		}
	}
}

// Enter gives u the set of some bytes, which are not empty.
func (t *Table[T, N]) Enter(u *Use[T, N], seq int64, buffer uint64, shape region.Shape) {
	s := t.Find(buffer, shape)
	if s == nil {
		t.lastID++
		n := &treap.Node[Set[T, N]]{ID: t.lastID, Value: Set[T, N]{shape: shape, footprint: footprintOf(shape)}}
		t.insert(buffer, n)
		s = &n.Value
	} else if s.uses == 0 {
		t.idle -= s.weight()
	}
	s.uses++
	u.Seq, u.Set = seq, s
}

func (t *Table[T, N]) insert(buffer uint64, n *treap.Node[Set[T, N]]) {
	if t.trees[buffer] == nil {
		t.trees[buffer] = new(tree[T, N])
	}
	t.trees[buffer].insert(n)
	k := key{buffer, n.Value.shape.Bounds()}
	n.Value.sameKey, t.byKey[k] = t.byKey[k], &n.Value
	t.total += n.Value.weight()
}

// Record makes later tasks follow u. A task's uses are recorded only after Follow has been called
// for all of them, or the task would follow itself.
func (t *Table[T, N]) Record(u *Use[T, N], writes bool) {
	s := u.Set
	if !writes {
		s.readers = append(s.readers, u)
		u.reader = int32(len(s.readers))
		s.changed()
		return
	}
	if u.coversOthers {
		s.forgetCovered(s.tree.root, writing)
		s.forgetCovered(s.tree.root, reading)
	}
	s.forgetUses()
	s.writer = u
}

// Remove takes out u, whose task has ended. It does nothing if u has no set.
func (t *Table[T, N]) Remove(u *Use[T, N]) {
	s := u.Set
	if s == nil {
		return
	}
	if s.writer == u {
		s.writer = nil
		s.changed()
	}
	if u.reader > 0 {
		last := len(s.readers) - 1
		moved := s.readers[last]
		s.readers[u.reader-1], moved.reader = moved, u.reader
		s.readers[last], s.readers = nil, s.readers[:last]
		s.changed()
	}
	s.uses--
	if s.uses == 0 {
		t.idle += s.weight()
	}
	if t.idle > t.total-t.idle+SpareSets {
		t.DropIdle()
	}
}

// DropIdle builds the table again without its idle sets.
func (t *Table[T, N]) DropIdle() {
	old := t.trees
	t.trees, t.total, t.idle = map[uint64]*tree[T, N]{}, 0, 0
	clear(t.byKey)
	for buffer, tree := range old {
		t.insertUnlessIdle(buffer, tree.root)
	}
}

func (t *Table[T, N]) insertUnlessIdle(buffer uint64, n *treap.Node[Set[T, N]]) {
	if n == nil {
		return
	}
	t.insertUnlessIdle(buffer, n.Left)
	t.insertUnlessIdle(buffer, n.Right)
	if n.Value.uses > 0 {
		t.insert(buffer, n)
	}
}

// forgetUses forgets the writer and readers of s, for a write that follows them and covers s.
func (s *Set[T, N]) forgetUses() {
	s.forgetReaders()
	s.writer = nil
	s.changed()
}

func (s *Set[T, N]) forgetReaders() {
	for _, r := range s.readers {
		r.reader = 0
	}
	clear(s.readers)
	s.readers = s.readers[:0]
}
