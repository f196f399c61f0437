package coherence

import (
	"cmp"
	"math"
	"slices"

	"github.com/residency/residency/internal/box"
	"github.com/residency/residency/region"
)

// This file answers questions, and changes nothing.

// A Description is tracker.Description.
type Description struct {
	Buffer         uint64
	Bytes          region.Shape
	Reads, Writes  bool
	Need, Resident int64
}

// DescribeHit describes a with no lock, if it would be a hit on m that lies in no held range.
func (a Access) DescribeHit(m *Memory) (d Description, ok bool) {
	g := a.Latest(m)
	if g == nil || !g.gate.OpenFor(a.flags.mode()) || m.Room.HasHolds() {
		return d, false
	}
	d = m.describe(a.src, g.shape, a.flags)
	d.Resident = g.shape.Size()
	return d, true
}

// Describe describes t.
func (t *Target) Describe() Description {
	st := t.State
	d := t.mem.describe(t.src, t.Shape, t.flags)
	if t.Shape.Empty() {
		return d
	}
	st.mu.Lock()
	defer st.mu.Unlock()
	d.Resident = st.residentLocked(t)
	if t.atHome() || t.heldLocked() {
		d.Need = 0
	}
	return d
}

// describe fills in what does not depend on the buffer's state.
func (m *Memory) describe(h *Handle, s region.Shape, f Flags) Description {
	d := Description{Buffer: h.buf.ID, Bytes: s, Reads: f&Reads != 0, Writes: f&Writes != 0}
	switch {
	case m.IsHost():
	case f&packed != 0 && s.Nested() || h.list() != nil:
		d.Need = m.Room.Aligned(s.Size())
	default:
		d.Need = m.Room.Aligned(s.Bounds().Len())
	}
	return d
}

// residentLocked counts the bytes of t that are valid in its memory. If one pending write, one move
// or one promised replica covers them, it goes by what that will leave.
func (st *State) residentLocked(t *Target) int64 {
	s, m := t.Shape, t.mem
	if st.pending != nil {
		if last := st.pending.writes.Latest(s, math.MaxUint64); last != nil && last.g.shape.Covers(s) {
			if last.g.mem == m {
				return s.Size()
			}
			return 0
		}
	}
	for f := range st.moves.Overlapping(s) {
		if !f.writeBack && f.to == m && f.shape.Covers(s) && f.concerns(s) {
			return s.Size()
		}
	}
	for _, p := range st.promises {
		if r := p.heir; r.memory == m && r.phase == live && r.shape.Covers(s) {
			return s.Size()
		}
	}
	for _, r := range st.tables {
		if l := t.src.list(); l != nil && r.memory == m && r.table.width == l.width && st.allValidInLocked(r) && r.table.Recall(l.indexes, &l.seated) != nil {
			return s.Size()
		}
	}
	return st.validOnLocked(s, m)
}

// validOnLocked counts the bytes of s that are valid in m.
func (st *State) validOnLocked(s region.Shape, m *Memory) int64 {
	all := m == st.home.memory && st.allValidInLocked(&st.home)
	for r := range st.onLocked(m).replicas.Overlapping(byteAt(s.Bounds().Lo)) {
		all = all || r.shape.Covers(s) && st.validInLocked(s, r)
	}
	if all {
		return s.Size()
	}
	return st.valid.Count(s, func(c validSet) bool { return validOn(c, m) })
}

// InPlace reports whether a lease of some bytes on m would move nothing: they are all valid, and
// aligned, in one replica.
func (st *State) InPlace(m *Memory, bytes region.Range) bool {
	s := region.Contiguous(bytes)
	st.mu.Lock()
	defer st.mu.Unlock()
	for r := range st.onLocked(m).replicas.Overlapping(byteAt(bytes.Lo)) {
		if r.phase == live && r.shape.Covers(s) && r.offsetOfLocked(bytes.Lo)&(m.Info.Align-1) == 0 && st.validInLocked(s, r) {
			return true
		}
	}
	return false
}

// An Extent is a run of bytes that are valid in the same memories.
type Extent struct {
	Bytes region.Range
	Valid []*Memory // by serial
	Lost  bool
}

// Where tells where the bytes of s are valid, lowest first.
func (st *State) Where(s region.Shape) (all []Extent) {
	st.mu.Lock()
	defer st.mu.Unlock()
	var runs []Extent
	st.valid.Each(s, func(at box.Box, c validSet) bool {
		var valid []*Memory
		for r := range c.All {
			valid = append(valid, r.memory)
		}
		slices.SortFunc(valid, BySerial)
		valid = slices.Compact(valid)
		for run := range at.Runs {
			runs = append(runs, Extent{run, valid, c.Loss() != nil})
		}
		return true
	})
	slices.SortFunc(runs, func(a, b Extent) int { return cmp.Compare(a.Bytes.Lo, b.Bytes.Lo) })
	for _, e := range runs {
		if n := len(all); n > 0 && all[n-1].Lost == e.Lost && slices.Equal(all[n-1].Valid, e.Valid) {
			all[n-1].Bytes.Hi = e.Bytes.Hi
		} else {
			all = append(all, e)
		}
	}
	return all
}

// Use returns what r is charged to the budget, whether it is held, and whether it has a lease or a
// command still running.
func (r *Replica) Use() (cost int64, held, leased bool) {
	r.st.mu.Lock()
	defer r.st.mu.Unlock()
	return r.cost(), r.holds != nil, r.leasedLocked() || r.pending != nil
}

// Census counts the accesses that wait for a buffer, its grants, and the pending leases that it
// remembers. st may be nil.
func (st *State) Census() (waiters, grants, pending int) {
	if st == nil {
		return 0, 0, 0
	}
	st.mu.Lock()
	defer st.mu.Unlock()
	if st.pending != nil {
		pending = len(st.pending.all.records)
	}
	return st.waiters.Len(), st.grants.Len(), pending
}
