package fuzz

import (
	"cmp"
	"slices"

	"github.com/residency/residency/tracker"
)

// This file says when the contract promises room.

// room returns the bytes that a set can count on in m, if no lease is open.
func (w *world) room(m *memory) int64 {
	if !m.crowded() {
		return m.Room()
	}
	// Room may not know of the other program yet.
	s, left := m.Stats(), m.ceiling()/m.unit()*m.unit()
	if m.unit() > 1 && s.Held+s.Locked > 0 {
		return 0
	}
	return min(m.Room(), left-s.Held-s.Locked)
}

// checkRoom keeps Room from promising too little, which would excuse any refusal.
func (w *world) checkRoom(m *memory) {
	s, room := m.Stats(), m.Room()
	fixed := s.Held + s.Locked
	exact := !m.crowded() && (m.unit() == 1 || fixed == 0)
	if room > m.budget-fixed || exact && room < m.budget-fixed {
		w.fail("m%d has room for %d B, with %+v", m.index, room, s.Usage)
	}
}

// fits reports whether the contract promises room for the part of as on m.
func (w *world) fits(m *memory, as []*access) bool {
	as = slices.DeleteFunc(slices.Clone(as), func(a *access) bool { return a.m != m || len(a.at) == 0 })
	if len(as) == 0 || m.budget == ample {
		return true
	}
	if w.leased(m) {
		return false
	}
	info, room := m.dev.Info(), w.room(m)
	if size, ok := w.union(as); ok && size <= min(room, info.MaxAlloc) {
		return true
	}
	var total, apart, aliased int64
	for _, a := range as {
		size := roundUp(a.extent(), info.Align)
		if a.width > 0 && !slices.ContainsFunc(as, func(o *access) bool { return o.width != a.width && o.b == a.b }) {
			size = roundUp(int64(len(distinct(a.at))), info.Align)
		}
		total, apart = total+size, apart+m.wholeUnits(size)
		if slices.ContainsFunc(as, func(o *access) bool { return o != a && (a.clashes(o) || a.sharesTable(o)) }) {
			aliased += size
		}
		if max(size, aliased) > info.MaxAlloc {
			return false
		}
	}
	if total > info.MaxAlloc { // it takes several allocations, and each may waste part of a unit
		return apart <= room
	}
	return total <= room
}

// union returns the size of one allocation for all of as, if they are a chain of
// overlapping reads that can share one.
func (w *world) union(as []*access) (size int64, ok bool) {
	as = slices.SortedFunc(slices.Values(as), func(a, b *access) int { return cmp.Compare(a.lo, b.lo) })
	first := as[0]
	align, hi := first.m.dev.Info().Align, first.hi
	for _, a := range as {
		if a.b != first.b || a.writes() || a.isView || a.lo >= hi || !a.unaligned && int64(a.lo)%align != 0 || w.held(a) {
			return 0, false
		}
		hi = max(hi, a.hi)
	}
	return roundUp(int64(hi), align) - int64(first.lo)/align*align, true
}

// mayLack returns the errors allowed to a call that takes size bytes of m's budget.
func (w *world) mayLack(m *memory, size int64) []error {
	if w.fits(m, []*access{{m: m, at: []int{0}, hi: int(size)}}) {
		return nil
	}
	return []error{tracker.ErrOutOfMemory}
}

// leased reports whether an open lease can keep m from making room. A writer on
// the host can, as a write-back would land in its bytes.
func (w *world) leased(m *memory) bool {
	return slices.ContainsFunc(w.open, func(s *set) bool {
		return slices.ContainsFunc(s.as, func(a *access) bool { return a.m == m || a.m.index == 0 && a.writes() })
	})
}

// overlappingReads takes reads whose union fits the room, though their sum seldom does.
func (w *world) overlappingReads() {
	m, b := w.device(), w.buffer()
	align := int(m.dev.Info().Align)
	size := min(b.Len(), max(1, int(w.room(m))/align*align))
	base := w.choose(b.Len()-size+1) / align * align
	as := make([]*access, 2+w.choose(4))
	for i := range as {
		o := options{async: w.choose.oneIn(3), unaligned: w.choose.oneIn(2)}
		lo, hi := base+w.choose(size/2+1), base+size-w.choose((size+1)/2)
		if !o.unaligned {
			lo -= lo % align
		}
		as[i] = plain(m, b, read, lo, hi).with(o)
	}
	w.once(as)
}
