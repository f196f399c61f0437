package tracker

import (
	"slices"
	"sync/atomic"

	"github.com/residency/residency/region"
	"github.com/residency/residency/tracker/internal/gate"
	"github.com/residency/residency/tracker/internal/queue"
)

// A grant caches one decision: these bytes, on this memory, are in that replica.
// Every lease counts in the gate of one grant, so the grants are also the buffer's
// range locks.
//
// Its gate is open for reads only while its bytes are valid in the replica, and for
// writes only while they are valid nowhere else.
type grant struct {
	gate gate.Gate

	// Immutable.
	grantKey
	view    *view
	replica *replica // nil for the grants of empty leases
	shape   region.Shape
	offset  int64    // of the lowest byte, in the replica's Mem
	packing *packing // nil unless it is of a view in a packed replica
	serial  uint64

	// links are the overlapping grants of the same replica that may be open along
	// with this one although one of the two writes. A hit on either looks at the
	// other. Copied on write under st.mu.
	links atomic.Pointer[[]*grant]

	nextCounted *grant // in Memory.counted; owned by whoever pushed it, then by the collector

	// Guarded by st.mu.
	slot   int32 // in replica.grants; -1 once removed
	listed bool  // in the table, and so allowed to open
	writer bool  // has served a write, and so is in st.writers

	overwriting bool // see noteOverwriteLocked; until that lease takes effect
}

// A grantKey is what a hit looks a grant up by.
type grantKey struct {
	at     elements
	mem    *Memory
	layout flags
}

const (
	maxIdleGrants = 8192 // for one buffer
	maxLinks      = 32
)

// Place implements box.Item.
func (g *grant) Place() (region.Shape, uint64) { return g.shape, g.serial }

// shut stops every hit, and reports whether g is leased.
func (g *grant) shut() bool { return g.gate.Shut(gate.Write) }

// leased reports whether g has a lease. Unless g is shut, that can change at any moment.
func (g *grant) leased() bool { return g.gate.Blocks(gate.Write, 0) }

// hasWriter is like leased, for write leases.
func (g *grant) hasWriter() bool { return g.gate.Blocks(gate.Read, 0) }

// leasesEnd returns the subject that fires when g has no lease left that blocks one of
// the given mode.
func (g *grant) leasesEnd(mode gate.Mode) any {
	if mode == gate.Write {
		return g
	}
	return &g.gate
}

// leaseEndedLocked wakes whoever waits for a lease of g that has ended or settled.
func (st *state) leaseEndedLocked(g *grant) {
	st.selfCheckLocked()
	st.wakeUnblockedLocked(g)
	g.replica.changedLocked(nil)
	if g.replica == &st.home && st.awaited > 0 { // the lease may have kept them from being written back
		for _, r := range st.replicasOnLocked(nil, g.shape) {
			r.changedLocked(nil)
		}
	}
}

func (st *state) wakeUnblockedLocked(g *grant) {
	for _, mode := range [...]gate.Mode{gate.Read, gate.Write} {
		if !g.gate.Blocks(mode, 0) {
			st.changes.Fire(g.leasesEnd(mode))
		}
	}
}

// grantForLocked returns the grant for p in its replica, making it if need be.
func (st *state) grantForLocked(p *part) *grant {
	assertLocked(&st.mu)
	r := p.group.replica
	g := st.findGrantLocked(p)
	if g != nil && g.replica != r {
		st.unlistLocked(g)
		g = nil
	}
	if g == nil {
		g = &grant{
			grantKey: p.grantKey, view: p.src.view, replica: r, shape: p.shape,
			offset: r.offsetOfLocked(p.shape.Bounds().Lo), serial: st.nextSerialLocked(), listed: true, slot: int32(len(r.grants)),
		}
		g.shut()
		g.setPacking()
		r.grants = append(r.grants, g)
		st.grants.Add(g)
		st.listLocked(g)
	}
	if p.writes() && !g.writer {
		g.writer = true
		st.writers.Add(g)
	}
	if p.src.last.Load() != g {
		p.src.last.Store(g)
	}
	return g
}

// A buffer needs no table for its first grant, if that is of a plain range: a hit finds it
// as the buffer's latest. With a table, every listed grant is in it.

func (st *state) findGrantLocked(p *part) *grant {
	if g := st.buf.last.Load(); g != nil && g.grantKey == p.grantKey {
		return g
	}
	return st.table.Load().find(p.grantKey, p.src.view)
}

func (st *state) listLocked(g *grant) {
	t := st.table.Load()
	if first := st.buf.last.Load(); t == nil && first != nil {
		t = t.with(first)
	}
	if t != nil || g.view != nil {
		st.table.Store(t.with(g))
	}
}

// unlistLocked shuts g for good. Its leases still count.
func (st *state) unlistLocked(g *grant) {
	g.shut()
	if g.listed {
		g.listed = false
		if t := st.table.Load(); t != nil {
			st.table.Store(t.without(g))
		}
		st.buf.last.CompareAndSwap(g, nil)
	}
}

// removeGrantLocked forgets a grant that is shut and unused.
func (st *state) removeGrantLocked(g *grant) {
	assertLocked(&st.mu)
	st.unlistLocked(g)
	st.wakeUnblockedLocked(g)
	st.grants.Remove(g)
	if g.writer {
		st.writers.Remove(g)
	}
	for _, o := range g.linked() {
		if o.listed { // otherwise it takes no more hits
			o.setLinksLocked(slices.DeleteFunc(slices.Clone(o.linked()), func(x *grant) bool { return x == g }))
		}
	}
	g.setLinksLocked(nil)
	all := g.replica.grants
	last := len(all) - 1
	all[g.slot], all[last].slot = all[last], g.slot
	all[last] = nil
	g.replica.grants, g.slot = all[:last], -1
	if g.gate.Counted() { // the stack would keep g, and its buffer, alive
		g.mem.mu.Lock()
		g.mem.collectLocked()
		g.mem.mu.Unlock()
	}
}

// removeGrantsLocked forgets every grant of r, which has no lease.
func (st *state) removeGrantsLocked(r *replica) {
	for len(r.grants) > 0 {
		st.removeGrantLocked(r.grants[len(r.grants)-1])
	}
}

// sweepGrantsLocked bounds the idle grants. Those that were hot come back at the cost
// of one slow acquire, which is cheaper than ranking them.
func (st *state) sweepGrantsLocked() {
	if st.grants.Len() < maxIdleGrants+st.busyGrants {
		return
	}
	for _, g := range slices.Collect(st.grants.All()) {
		if !g.leased() && !g.shut() {
			st.removeGrantLocked(g)
		}
	}
	st.rareLocked().busyGrants = 2 * st.grants.Len()
}

func (g *grant) linked() []*grant {
	if p := g.links.Load(); p != nil {
		return *p
	}
	return nil
}

func (g *grant) setLinksLocked(links []*grant) {
	if len(links) > 0 {
		stored := links // so that only this branch allocates
		g.links.Store(&stored)
		g.gate.SetLinked(true)
	} else if g.links.Swap(nil) != nil {
		g.gate.SetLinked(false)
	}
}

// conflictingLocked returns the grants whose leases could conflict with a lease of s.
func (st *state) conflictingLocked(all []*grant, s region.Shape, write bool) []*grant {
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
func (st *state) excludeLocked(s region.Shape, mode gate.Mode) (blocker *grant) {
	all := st.conflictingLocked(make([]*grant, 0, 8), s, mode == gate.Write)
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
func (st *state) reopenLocked(g *grant) {
	st.openLocked(g)
	for _, o := range g.linked() {
		st.openLocked(o)
	}
	st.selfCheckLocked()
}

func (st *state) openLocked(g *grant) {
	r := g.replica
	if !g.listed || st.supervised() || st.life.ending() || !r.servesHitsLocked() || st.awaitsWriteLocked(g.shape) || !st.validInLocked(g.shape, r) {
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
func (st *state) allowedBesideLocked(g *grant) gate.Mode {
	mode := gate.Write
	others := st.conflictingLocked(make([]*grant, 0, 8), g.shape, g.writer)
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
func linkLocked(g, o *grant) bool {
	mine, theirs := g.linked(), o.linked()
	if g.replica != o.replica || len(mine) == maxLinks || len(theirs) == maxLinks {
		return false
	}
	g.setLinksLocked(append(mine, o)) // a hit reads no further than the length that it loaded
	o.setLinksLocked(append(theirs, g))
	return true
}
