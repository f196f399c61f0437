package tracker

import (
	"cmp"
	"slices"

	"github.com/residency/residency/internal/box"
)

// An Extent is a run of elements that are valid in the same memories.
type Extent struct {
	Lo, Hi int
	// Valid has the host first, then the disk, then devices as they were attached. It is empty
	// for elements that are lost, and for zeros that no memory has needed yet.
	Valid []*Memory
	Lost  bool
}

// Where tells where elements lo up to hi are valid. It moves nothing and waits for
// nothing. A write shows once its lease, and the event of that, have ended.
// In debug mode and on a
// shared buffer it can show a moment later, and what other processes wrote shows
// only after an acquire.
func (b *Buffer[T]) Where(lo, hi int) ([]Extent, error) {
	if b == nil || b.buf == nil {
		return nil, fail(ErrInvalid, "nil buffer")
	}
	return b.buf.where(b.Read(lo, hi))
}

func (b *buffer) where(a Access) ([]Extent, error) {
	var p part
	if err := b.t.resolveAccess(b.t.host, a, &p); err != nil {
		return nil, err
	}
	for _, m := range b.t.Memories() {
		m.checkLost()
	}
	st := p.st
	st.mu.Lock()
	defer st.mu.Unlock()
	st.sweepPendingLocked()
	var runs []Extent
	st.valid.Each(p.shape, func(at box.Box, c validSet) bool {
		var valid []*Memory
		for r := range c.All {
			valid = append(valid, r.memory)
		}
		slices.SortFunc(valid, bySerial)
		valid = slices.Compact(valid)
		for run := range at.Runs {
			runs = append(runs, Extent{int(run.Lo / b.elem), int(run.Hi / b.elem), slices.Clone(valid), c.Loss() != nil})
		}
		return true
	})
	slices.SortFunc(runs, func(a, b Extent) int { return cmp.Compare(a.Lo, b.Lo) })
	var all []Extent
	for _, e := range runs {
		if n := len(all); n > 0 && all[n-1].Lost == e.Lost && slices.Equal(all[n-1].Valid, e.Valid) {
			all[n-1].Hi = e.Hi
		} else {
			all = append(all, e)
		}
	}
	return all, nil
}
