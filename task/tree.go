package task

import "math/rand/v2"

// The byte sets of a buffer form a search tree, in the order of footprint.compare. It is
// a treap: random ranks, which fall from parent to child, keep it shallow. Runtime.mu
// guards all of it.
//
// Each byte set keeps a summary of its subtree, so that a search can skip the subtree or
// take it whole. A change only marks the summaries above it as stale, and the next search
// makes them again.

// A branch is a byte set's place in its tree.
type branch struct {
	parent, left, right *byteSet
	rank                uint32
	fresh               bool       // its summaries are up to date; then so are all below it
	apart               bool       // no two byte sets of its tree overlap; the same in all of them
	summaries           *summaries // nil until a search needs them
}

// A role is how a task uses a byte set.
type role int

const (
	writing role = iota
	reading
)

type summaries [2]summary // by role

// A summary describes the byte sets of a subtree that have a task in one role.
type summary struct {
	count     int // of those tasks; with none, the other fields are unused
	footprint footprint
	join      *node // of those tasks, or nil until a task needs it

	// For writers only.
	oldest int64 // the lowest seq
	latest *node
	worker *worker // where they all are, or nil
}

func (m *summary) add(o *summary) {
	switch {
	case o.count == 0:
	case m.count == 0:
		*m = *o
		m.join = nil
	default:
		m.count += o.count
		m.footprint.add(&o.footprint)
		m.oldest = min(m.oldest, o.oldest)
		if o.latest != nil && o.latest.seq > m.latest.seq {
			m.latest = o.latest
		}
		if m.worker != o.worker {
			m.worker = nil
		}
	}
}

var noSummary summary

// summaryLocked returns the summary of the subtree at s, which may be nil.
func (s *byteSet) summaryLocked(r role) *summary {
	if s == nil {
		return &noSummary
	}
	if !s.fresh {
		s.summarizeLocked()
	}
	return &s.summaries[r]
}

func (s *byteSet) summarizeLocked() {
	if s.summaries == nil {
		s.summaries = new(summaries)
	}
	if p := s.writer; p != nil {
		s.summaries[writing] = summary{count: 1, footprint: s.footprint, oldest: p.seq, latest: p, worker: p.worker}
	}
	if len(s.readers) > 0 {
		s.summaries[reading] = summary{count: len(s.readers), footprint: s.footprint}
	}
	for _, r := range [...]role{writing, reading} {
		s.summaries[r].add(s.left.summaryLocked(r))
		s.summaries[r].add(s.right.summaryLocked(r))
	}
	s.fresh = true
}

// changedLocked must follow any change to the tasks or children of s. It empties the
// stale summaries, since they point to nodes that may be about to be recycled.
func (s *byteSet) changedLocked() {
	for ; s != nil && s.fresh; s = s.parent {
		s.fresh, *s.summaries = false, summaries{}
	}
}

// aloneLocked reports whether s is known to overlap no other byte set, so that no search is
// needed. That spares a buffer in equal chunks all its summaries.
func (s *byteSet) aloneLocked() bool {
	return s.apart || s.parent == nil && s.left == nil && s.right == nil
}

// staysApartLocked reports whether the tree at root, which may be nil, is apart with f added.
// It tells only for ranges that are alike, since those lie in the order of their bytes.
func staysApartLocked(root *byteSet, f *footprint) bool {
	if root != nil && (!root.aloneLocked() || f.pitch != 0 || f.compareKind(&root.footprint) != 0) {
		return false
	}
	for s := root; s != nil; { // the path has both neighbours
		switch b := &s.footprint.bounds; {
		case b.maxHi <= f.bounds.minLo:
			s = s.right
		case b.minLo >= f.bounds.maxHi:
			s = s.left
		default:
			return false
		}
	}
	return true
}

// markLocked sets apart throughout the tree at s, which may be nil.
func (s *byteSet) markLocked(apart bool) {
	if s != nil && s.apart != apart {
		s.apart = apart
		s.left.markLocked(apart)
		s.right.markLocked(apart)
	}
}

// linkLocked sets the children of s, and returns s. The caller gives it its parent.
func (s *byteSet) linkLocked(left, right *byteSet) *byteSet {
	s.changedLocked()
	s.parent, s.left, s.right = nil, left, right
	if left != nil {
		left.parent = s
	}
	if right != nil {
		right.parent = s
	}
	return s
}

// insertLocked adds s to the tree at root, which may be nil, and returns the new root.
func insertLocked(root, s *byteSet) *byteSet {
	s.rank, s.apart = rand.Uint32(), staysApartLocked(root, &s.footprint)
	root.markLocked(s.apart)
	below, above := splitLocked(root, &s.footprint)
	return mergeLocked(mergeLocked(below, s), above)
}

// splitLocked divides a tree into the byte sets that come before f and the rest.
func splitLocked(s *byteSet, f *footprint) (below, above *byteSet) {
	switch {
	case s == nil:
		return nil, nil
	case s.footprint.compare(f) < 0:
		below, above = splitLocked(s.right, f)
		return s.linkLocked(s.left, below), above
	}
	below, above = splitLocked(s.left, f)
	return below, s.linkLocked(above, s.right)
}

// mergeLocked makes one tree of two, of which a comes first.
func mergeLocked(a, b *byteSet) *byteSet {
	switch {
	case a == nil:
		return b
	case b == nil:
		return a
	case a.rank > b.rank:
		return a.linkLocked(a.left, mergeLocked(a.right, b))
	}
	return b.linkLocked(mergeLocked(a, b.left), b.right)
}

// withoutIdleLocked returns the tree at s less its idle byte sets.
func withoutIdleLocked(s *byteSet) *byteSet {
	if s == nil {
		return nil
	}
	s.changedLocked()
	left, right := withoutIdleLocked(s.left), withoutIdleLocked(s.right)
	if s.operands == 0 {
		return mergeLocked(left, right)
	}
	return s.linkLocked(left, right)
}
