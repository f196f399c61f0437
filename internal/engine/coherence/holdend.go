package coherence

import (
	"github.com/residency/residency/internal/engine/fault"
	"github.com/residency/residency/internal/engine/validity"
	"github.com/residency/residency/region"
)

// This file ends holds. Whatever can fail comes first, so that a hold still stands after
// an error.

var errReleased = fault.New(fault.ErrClosed, "the hold was released already")

// A HoldEnd is what has to be done, with no lock, before a hold can end. The zero HoldEnd is nothing.
type HoldEnd struct {
	// Update is the bytes whose copy on the host has to become valid, by WriteBack or KeepHost. Then
	// Release has to be repeated without those flags.
	Update region.Range
	// Evict says that the replica has to be evicted, for the reason ToUnhold. Evicted has to follow.
	Evict  bool
	counts *holdCounts
	hold   *Hold
}

// Release ends h, and with weakToo every weak hold of its replica, or else returns what has to come first.
func (h *Hold) Release(f HoldFlag, weakToo bool) (HoldEnd, error) {
	switch {
	case h == nil || h.r == nil && !h.empty:
		return HoldEnd{}, fault.New(fault.ErrInvalid, "nil hold")
	case h.empty && h.released.Swap(true):
		return HoldEnd{}, errReleased
	case h.empty:
		return HoldEnd{}, nil
	}
	r, counts, weak := h.r, h.counts, h.flags&Weak != 0
	r.st.mu.Lock()
	defer r.st.mu.Unlock()
	if h.released.Load() {
		return HoldEnd{}, errReleased
	}
	if counts == nil && f&WriteBack != 0 && !r.st.Life.Ended() {
		return HoldEnd{Update: h.bytes}, nil
	}
	if counts == nil || r.holds != counts || weak && h.generation != counts.generation { // it is in a home, or something else has ended it
		h.released.Store(true)
		return HoldEnd{}, nil
	}
	last := counts.firm+counts.weak == 1 || weakToo && (counts.firm == 0 || counts.firm == 1 && !weak)
	switch updates := f&(WriteBack|KeepHost) != 0; {
	case updates && f&Always != 0:
		return HoldEnd{Update: h.bytes}, nil
	case updates && last:
		return HoldEnd{Update: counts.bytes}, nil
	case last && (f&Drop != 0 || counts.adoption != nil):
		counts.ending++
		return HoldEnd{Evict: true, counts: counts, hold: h}, nil
	case weak:
		counts.weak--
	default:
		counts.firm--
	}
	h.released.Store(true)
	if weakToo {
		counts.endWeak()
	}
	r.releaseIfUnheldLocked()
	return HoldEnd{}, nil
}

func (c *holdCounts) endWeak() {
	c.weak = 0
	c.generation++
}

// EndWeakHolds ends r's weak holds, if it has a firm one. If it has only weak ones, it returns the
// eviction that ends them.
func (r *Replica) EndWeakHolds() HoldEnd {
	r.st.mu.Lock()
	defer r.st.mu.Unlock()
	switch counts := r.holds; {
	case counts == nil:
	case counts.firm > 0:
		counts.endWeak()
	default:
		counts.ending++
		return HoldEnd{Evict: true, counts: counts}
	}
	return HoldEnd{}
}

// Evicted follows the eviction of r that e asked for.
func (e HoldEnd) Evicted(r *Replica, succeeded bool) {
	r.st.mu.Lock()
	defer r.st.mu.Unlock()
	e.counts.ending--
	if r.holds == e.counts {
		r.releaseIfUnheldLocked() // in case its other holds have ended meanwhile
	}
	if succeeded && e.hold != nil {
		e.hold.released.Store(true)
	}
}

// releaseIfUnheldLocked makes r an ordinary replica again, if it has no hold left.
func (r *Replica) releaseIfUnheldLocked() {
	if c := r.holds; c.firm+c.weak == 0 && c.adoption == nil && c.ending == 0 {
		r.unholdLocked(true)
	}
}

// KeepHost makes the host's bytes of s the only valid ones, wherever m has newer ones. It copies
// nothing. The caller has locked s for writing.
func (st *State) KeepHost(m *Memory, s region.Shape) {
	st.mu.Lock()
	defer st.mu.Unlock()
	older := validity.Only(&st.home)
	if st.buf.Bytes() == nil {
		older = validity.Zeros[*Replica]()
	}
	st.changeLocked(s, func(c validSet) validSet {
		if c.Zero() || c.Has(&st.home) || !validOn(c, m) {
			return c
		}
		return older
	})
}
