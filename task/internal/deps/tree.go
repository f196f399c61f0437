package deps

import "github.com/residency/residency/internal/box/treap"

// A tree has the sets of one buffer, in the order of footprint.compare.
//
// Each set keeps a summary of its subtree, so that a search can skip the subtree or take it whole.
// A change only marks the summaries above it as stale, and the next search makes them again.
type tree[T, N any] struct {
	root *treap.Node[Set[T, N]]
	// apart means that no two sets overlap, so that no search is needed. That spares a buffer
	// in equal chunks all its summaries.
	apart bool
}

func (t *tree[T, N]) insert(n *treap.Node[Set[T, N]]) {
	n.Value.only = t.root == nil
	if t.root != nil {
		t.root.Value.only = false
	}
	t.apart = t.root == nil || t.apart && t.hasGapFor(&n.Value.footprint)
	t.root = treap.Insert(t.root, n)
	t.root.Value.parent, n.Value.tree = nil, t
}

// isApart is tree.apart. For the only set of a buffer it spares each task a cache miss.
func (s *Set[T, N]) isApart() bool { return s.only || s.tree.apart }

// hasGapFor reports whether f is known to overlap no set of t, which is apart. It can tell only
// for ranges that are alike, since only those lie in the order of their bytes.
func (t *tree[T, N]) hasGapFor(f *footprint) bool {
	if f.pitch != 0 || f.compareKind(&t.root.Value.footprint) != 0 {
		return false
	}
	for n := t.root; n != nil; { // the path has both neighbours
		switch b := &n.Value.footprint.bounds; {
		case b.maxHi <= f.bounds.minLo:
			n = n.Right
		case b.minLo >= f.bounds.maxHi:
			n = n.Left
		default:
			return false
		}
	}
	return true
}

// Compare implements treap.Value.
func (s *Set[T, N]) Compare(o *Set[T, N]) int { return s.footprint.compare(&o.footprint) }

// Update implements treap.Value.
func (s *Set[T, N]) Update(_ uint64, left, right *treap.Node[Set[T, N]]) {
	s.changed()
	if left != nil {
		left.Value.parent = s
	}
	if right != nil {
		right.Value.parent = s
	}
}

// changed must follow any change to the uses or children of s. It empties the stale summaries,
// since they point to tasks that may be about to be recycled.
func (s *Set[T, N]) changed() {
	for ; s != nil && s.fresh; s = s.parent {
		s.fresh, *s.summaries = false, [2]summary[T, N]{}
	}
}

// A role is how a task uses a set.
type role int

const (
	writing role = iota
	reading
)

// A summary describes the sets of a subtree that have a use in one role.
type summary[T, N any] struct {
	count     int // of those uses; with none, the other fields mean nothing
	footprint footprint
	join      *Use[T, N] // of their tasks, or nil until a task needs it

	// For writers only.
	oldest int64 // the lowest Seq
	latest *Use[T, N]
}

// summaryOf returns the summary of the subtree at n, or nil if that has no use in the role.
func summaryOf[T, N any](n *treap.Node[Set[T, N]], r role) *summary[T, N] {
	if n == nil {
		return nil
	}
	if !n.Value.fresh {
		summarize(n)
	}
	if m := &n.Value.summaries[r]; m.count > 0 {
		return m
	}
	return nil
}

func summarize[T, N any](n *treap.Node[Set[T, N]]) {
	s := &n.Value
	if s.summaries == nil {
		s.summaries = new([2]summary[T, N])
	}
	if w := s.writer; w != nil {
		s.summaries[writing] = summary[T, N]{count: 1, footprint: s.footprint, oldest: w.Seq, latest: w}
	}
	if len(s.readers) > 0 {
		s.summaries[reading] = summary[T, N]{count: len(s.readers), footprint: s.footprint}
	}
	for _, r := range [...]role{writing, reading} {
		s.summaries[r].add(summaryOf(n.Left, r))
		s.summaries[r].add(summaryOf(n.Right, r))
	}
	s.fresh = true
}

func (m *summary[T, N]) add(o *summary[T, N]) {
	switch {
	case o == nil:
	case m.count == 0:
		*m = *o
		m.join = nil
	default:
		m.count += o.count
		m.footprint.add(&o.footprint)
		m.oldest = min(m.oldest, o.oldest)
		if o.latest != nil && o.latest.Seq > m.latest.Seq {
			m.latest = o.latest
		}
	}
}
