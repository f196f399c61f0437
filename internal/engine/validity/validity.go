// Package validity records which bytes of a buffer are valid in which replicas. It
// takes no lock and does no I/O.
package validity

import (
	"github.com/residency/residency/internal/box"
	"github.com/residency/residency/region"
)

// A Map has a Set for every byte of one buffer. It is not safe for concurrent use.
type Map[R Replica] struct {
	whole  Set[R] // unless pieces is set
	pieces *pieces[R]
	size   int64
}

// New returns a map of size bytes that all have the same set.
func New[R Replica](size int64, all Set[R]) Map[R] {
	m := Map[R]{whole: all, size: size}
	for r := range all.All {
		r.Totals().add(size, all.IsOnly(r))
	}
	return m
}

// Len returns about how many parts with a set of their own the map is in.
func (m *Map[R]) Len() int {
	if m.pieces == nil {
		return 1
	}
	return m.pieces.byLo.Len() + m.pieces.cells + m.pieces.rows.count
}

// LostBytes returns how many bytes are lost.
func (m *Map[R]) LostBytes() int64 {
	if m.pieces != nil {
		return m.pieces.lost
	}
	return m.whole.lostOf(m.size)
}

// lostOf returns how many of n bytes with this set are lost.
func (s Set[R]) lostOf(n int64) int64 {
	if s.Loss() == nil {
		return 0
	}
	return n
}

// ZeroBytes returns how many bytes are zeros.
func (m *Map[R]) ZeroBytes() int64 {
	if m.pieces != nil {
		return m.pieces.zeros
	}
	return m.whole.zerosOf(m.size)
}

func (s Set[R]) zerosOf(n int64) int64 {
	if s.Zero() {
		return n
	}
	return 0
}

// Each calls visit for each box of s that has one set, in no order, until it returns
// false.
func (m *Map[R]) Each(s region.Shape, visit func(box.Box, Set[R]) bool) {
	box.Each(s, func(b box.Box) bool { return m.each(b, visit) })
}

func (m *Map[R]) each(b box.Box, visit func(box.Box, Set[R]) bool) bool {
	if m.pieces == nil {
		return visit(b, m.whole)
	}
	return m.pieces.each(b, visit)
}

// Update replaces the set of each byte of b by f of it. It appends the replicas whose
// Totals it has changed to changed, some of them more than once.
func (m *Map[R]) Update(b box.Box, f func(Set[R]) Set[R], changed []R) []R {
	if m.pieces == nil && b.Size() == m.size {
		old := m.whole
		m.whole = f(old)
		return account(b, old, m.whole, changed)
	}
	if p := m.pieces; p != nil && b.List() != nil && !p.rows.takes(b) {
		for run := range b.Runs {
			changed = m.Update(box.Row(run), f, changed)
		}
		return changed
	}
	// Editing only the bytes between coded rows would leave a piece under each.
	edits, hides := make([]edit[R], 0, 4), m.pieces != nil && b.List() == nil && m.pieces.rows.hides(b.Bounds())
	if hides {
		m.pieces.uncodeEdges(b)
		edits = append(edits, m.pieces.editsOf(b, f)...)
	}
	lost, zeros := m.LostBytes(), m.ZeroBytes()
	var from, to Set[R] // the last answer, as neighbours are often alike
	m.each(b, func(at box.Box, old Set[R]) bool {
		known := len(changed)
		fresh := old != from
		if fresh {
			from, to = old, f(old)
		}
		if to != old {
			if !hides || at.List() != nil {
				edits = append(edits, edit[R]{at, to})
			}
			lost += to.lostOf(at.Size()) - old.lostOf(at.Size())
			zeros += to.zerosOf(at.Size()) - old.zerosOf(at.Size())
			changed = account(at, old, to, changed)
		}
		if !fresh {
			changed = changed[:known]
		}
		return true
	})
	for _, e := range edits {
		m.put(e)
	}
	if m.pieces != nil {
		m.pieces.lost, m.pieces.zeros = lost, zeros
	}
	return changed
}

// An edit gives a box another set.
type edit[R Replica] struct {
	at box.Box
	to Set[R]
}

// editsOf returns the edits that f makes to what the pieces say of b.
func (p *pieces[R]) editsOf(b box.Box, f func(Set[R]) Set[R]) (edits []edit[R]) {
	p.eachPiece(b, func(at box.Box, old Set[R]) bool {
		if to := f(old); to != old {
			edits = append(edits, edit[R]{at, to})
		}
		return true
	})
	return edits
}

func (m *Map[R]) put(e edit[R]) {
	if e.at.Size() == m.size && (m.pieces == nil || m.pieces.rows.count == 0) {
		m.whole, m.pieces = e.to, nil
		return
	}
	if m.pieces == nil {
		m.whole, m.pieces = Set[R]{}, newPieces(m.size, m.whole)
	}
	if e.at.List() != nil {
		m.pieces.putRows(e.at, e.to)
	} else {
		m.pieces.put(e.at, e.to)
	}
}

// account follows a change of the set of some bytes. It appends the replicas whose Totals change.
func account[R Replica](at box.Box, from, to Set[R], changed []R) []R {
	n := at.Size()
	for i := range from.len() {
		r := from.at(i)
		stays, wasSole := to.Has(r), from.IsOnly(r)
		if stays && wasSole == to.IsOnly(r) {
			continue
		}
		t := r.Totals()
		t.add(-n, wasSole)
		if stays {
			t.add(n, !wasSole)
		} else if t.known != nil {
			t.known.Delete(at.Bounds())
		}
		changed = append(changed, r)
	}
	for i := range to.len() {
		if r := to.at(i); !from.Has(r) {
			r.Totals().add(n, to.IsOnly(r))
			changed = append(changed, r)
		}
	}
	return changed
}

func (t *Totals) add(n int64, sole bool) {
	t.Valid += n
	if sole {
		t.Sole += n
	}
}

// manyBoxes is how many boxes make a range worth remembering as valid in a replica.
const manyBoxes = 32

// EachMissing is Each for the boxes that are not valid in r. Its cost follows what has
// changed since the last call, however many boxes other replicas divide s into.
func (m *Map[R]) EachMissing(s region.Shape, r R, visit func(box.Box, Set[R]) bool) {
	if m.pieces == nil {
		if !m.whole.Has(r) {
			m.Each(s, visit)
		}
		return
	}
	t, boxes, missing := r.Totals(), 0, false
	filter := func(b box.Box, set Set[R]) bool {
		if boxes++; set.Has(r) {
			return true
		}
		missing = true
		return visit(b, set)
	}
	if _, rows := box.RowsOf(s); t.known == nil || !s.IsContiguous() || rows != nil {
		m.Each(s, filter)
	} else {
		for gap := range t.known.Gaps(s.Bounds()) {
			if !m.each(box.Row(gap), filter) {
				break
			}
		}
	}
	if !missing && s.IsContiguous() && (t.known != nil || boxes > manyBoxes) {
		if t.known == nil || t.known.Len() > m.Len() {
			t.known = region.NewMap(func(_, _ struct{}) bool { return true })
		}
		t.known.Set(s.Bounds(), struct{}{})
	}
}

// Has reports whether all of s is valid in r.
func (m *Map[R]) Has(s region.Shape, r R) bool {
	has := true
	m.EachMissing(s, r, func(box.Box, Set[R]) bool {
		has = false
		return false
	})
	return has
}

// Any reports whether the set of any byte of s matches.
func (m *Map[R]) Any(s region.Shape, match func(Set[R]) bool) (found bool) {
	m.Each(s, func(_ box.Box, set Set[R]) bool {
		found = match(set)
		return !found
	})
	return found
}

// AnyIn is Any for a box.
func (m *Map[R]) AnyIn(b box.Box, match func(Set[R]) bool) bool {
	return !m.each(b, func(_ box.Box, set Set[R]) bool { return !match(set) })
}

// First returns the lowest run of bytes of s whose set matches, and that set.
func (m *Map[R]) First(s region.Shape, match func(Set[R]) bool) (at region.Range, set Set[R]) {
	m.Each(s, func(b box.Box, o Set[R]) bool {
		if (at.Empty() || b.Lo < at.Lo) && match(o) {
			at, set = region.Range{Lo: b.Lo, Hi: b.Lo + b.Width}, o
		}
		return true
	})
	return at, set
}

// Count returns how many bytes of s have a set that matches.
func (m *Map[R]) Count(s region.Shape, match func(Set[R]) bool) (n int64) {
	m.Each(s, func(b box.Box, set Set[R]) bool {
		if match(set) {
			n += b.Size()
		}
		return true
	})
	return n
}
