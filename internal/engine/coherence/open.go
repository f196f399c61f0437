package coherence

import (
	"slices"

	"github.com/residency/residency/internal/engine/gate"
	"github.com/residency/residency/internal/engine/queue"
	"github.com/residency/residency/region"
)

// This file shuts and opens grants.

// conflictingLocked returns the grants whose leases could conflict with a lease of s.
func (st *State) conflictingLocked(all []*Grant, s region.Shape, write bool) []*Grant {
	assertLocked(&st.mu)
	index := &st.writers
	if write {
		index = &st.grants
	}
	for g := range index.Overlapping(s) {
		all = append(all, g)
	}
	return all
}

// excludeLocked shuts every grant that could give a lease in conflict with one of s.
// It returns the newest that has such a lease, or nil.
func (st *State) excludeLocked(s region.Shape, mode gate.Mode) (blocker *Grant) {
	all := st.conflictingLocked(make([]*Grant, 0, 8), s, mode == gate.Write)
	idle := all[:0]
	for _, g := range all {
		switch {
		case g.gate.Shut(mode):
			if blocker == nil || g.serial > blocker.serial {
				blocker = g
			}
		case len(all) > maxLinks+1 && !g.leased() && !g.shut():
			st.unlistLocked(g)
			idle = append(idle, g)
		}
	}
	for _, g := range idle {
		st.removeGrantLocked(g) // so that the next request does not pay for them again
	}
	return blocker
}

// reopenLocked lets hits through g, and through its links, as far as that is safe.
func (st *State) reopenLocked(g *Grant) {
	st.openLocked(g)
	for _, o := range g.linked() {
		st.openLocked(o)
	}
	st.selfCheckLocked()
}

func (st *State) openLocked(g *Grant) {
	r := g.replica
	if !g.listed || st.buf.Supervised() || st.Life.Ending() || !r.servesHitsLocked() || st.awaitsWriteLocked(g.shape) || !st.validInLocked(g.shape, r) {
		return
	}
	// A hit must not overtake a request that waits.
	var hit queue.Waiter
	if st.waiters.Ahead(&hit, g.shape, false) != nil {
		return
	}
	readerWaits, mode := st.waiters.Ahead(&hit, g.shape, true) != nil, gate.Read
	if g.writer && !readerWaits && !st.awaitsReadLocked(g.shape) && !st.movingLocked(g.shape) && st.onlyInLocked(g.shape, r) {
		mode = gate.Write
	}
	if mode = min(mode, st.allowedBesideLocked(g)); mode != 0 {
		g.gate.Open(mode, readerWaits)
	}
}

// allowedBesideLocked returns the strongest mode that the grants which overlap g leave
// to it, or zero. It links those that it can.
func (st *State) allowedBesideLocked(g *Grant) gate.Mode {
	mode := gate.Write
	others := st.conflictingLocked(make([]*Grant, 0, 8), g.shape, g.writer)
	for _, o := range others {
		if o == g {
			continue
		}
		if slices.Contains(g.linked(), o) || len(others) <= maxLinks+1 && linkLocked(g, o) {
			continue
		}
		switch o.gate.Strongest() {
		case gate.Write:
			return 0
		case gate.Read:
			mode = gate.Read
		}
	}
	return mode
}

// linkLocked links g and o if they can be.
func linkLocked(g, o *Grant) bool {
	mine, theirs := g.linked(), o.linked()
	if g.replica != o.replica || len(mine) == maxLinks || len(theirs) == maxLinks {
		return false
	}
	g.setLinksLocked(append(mine, o)) // a hit reads no further than the length that it loaded
	o.setLinksLocked(append(theirs, g))
	return true
}

func (g *Grant) linked() []*Grant {
	if p := g.links.Load(); p != nil {
		return *p
	}
	return nil
}

func (g *Grant) setLinksLocked(links []*Grant) {
	if len(links) > 0 {
		stored := links // so that only this branch allocates
		g.links.Store(&stored)
		g.gate.SetLinked(true)
	} else if g.links.Swap(nil) != nil {
		g.gate.SetLinked(false)
	}
}

// InTheWay returns the grants whose leases conflict with an access to s.
func (st *State) InTheWay(s region.Shape, write bool) []*Grant {
	st.mu.Lock()
	defer st.mu.Unlock()
	return slices.DeleteFunc(st.conflictingLocked(nil, s, write), func(g *Grant) bool { return !g.hasWriter() && (!write || !g.leased()) })
}
