package coherence

import (
	"slices"
	"sync/atomic"

	"github.com/residency/residency/internal/engine/gate"
	"github.com/residency/residency/region"
)

// A Grant caches one decision: these bytes, on this memory, are in that replica.
// Every lease counts in the gate of one grant, so the grants are also the buffer's
// range locks. A grant is in one of these states:
//
//	shut      it takes no hits, and a release takes the lock and wakes the waiters; it starts so
//	readable  its bytes are valid in its replica, and no write of them is pending (openLocked)
//	writable  they are also valid nowhere else, and have no move or pending read (openLocked)
//	unlisted  it is shut for good, and lasts as long as its leases (unlistLocked)
//	removed   it had no lease, and is forgotten (removeGrantLocked)
//
// Whatever could make an open grant wrong shuts it first, through excludeLocked or shutLocked.
type Grant struct {
	gate gate.Gate

	// Immutable.
	grantKey
	view    *view
	replica *Replica // nil for the grants of empty leases
	shape   region.Shape
	offset  int64    // of the lowest byte or of slot zero, in the replica's Mem
	packing *packing // nil unless it is of a view in a packed replica, or of rows
	serial  uint64

	// links are the overlapping grants of the same replica that may be open along
	// with this one although one of the two writes. A hit on either looks at the
	// other. Copied on write under st.mu.
	links atomic.Pointer[[]*Grant]

	nextCounted *Grant // in Memory.counted; owned by whoever pushed it, then by the collector

	// Guarded by st.mu.
	slot        int32 // in replica.grants; -1 once removed
	listed      bool  // in the table, and so allowed to open
	writer      bool  // has served a write, and so is in st.writers
	overwriting bool  // see noteOverwriteLocked; until that lease takes effect
}

// A grantKey is what a hit looks a grant up by.
type grantKey struct {
	at     elements
	mem    *Memory
	layout Flags
}

const (
	// With no limit on its idle grants, a buffer would grow with each range that was ever
	// acquired: TestIdleGrantsAreBounded.
	maxIdleGrants = 8192
	// A hit looks at each link of its grant, so with no limit it would not be quick.
	maxLinks = 32
)

// Replica returns where g's bytes lie.
func (g *Grant) Replica() *Replica { return g.replica }

// Shape returns g's bytes.
func (g *Grant) Shape() region.Shape { return g.shape }

// Place implements box.Item.
func (g *Grant) Place() (region.Shape, uint64) { return g.shape, g.serial }

// shut stops every hit, and reports whether g is leased.
func (g *Grant) shut() bool { return g.gate.Shut(gate.Write) }

// leased reports whether g has a lease. Unless g is shut, that can change at any moment.
func (g *Grant) leased() bool { return g.gate.Blocks(gate.Write, 0) }

// hasWriter is like leased, for write leases.
func (g *Grant) hasWriter() bool { return g.gate.Blocks(gate.Read, 0) }

// leasesEnd returns the subject that fires when g has no lease left that blocks one of
// the given mode.
func (g *Grant) leasesEnd(mode gate.Mode) any {
	if mode == gate.Write {
		return g
	}
	return &g.gate
}

// leaseEndedLocked wakes whoever waits for a lease of g that has ended or settled.
func (st *State) leaseEndedLocked(g *Grant) {
	st.selfCheckLocked()
	st.wakeUnblockedLocked(g)
	st.forgetIfUnusedLocked(g)
	g.replica.changedLocked(nil)
	if g.replica == &st.home && st.awaited > 0 { // the lease may have kept them from being written back
		for _, r := range st.replicasOnLocked(nil, g.shape) {
			r.changedLocked(nil)
		}
	}
}

// forgetIfUnusedLocked removes g if it can have no lease any more.
func (st *State) forgetIfUnusedLocked(g *Grant) {
	if !g.listed && g.serial != 0 && g.slot >= 0 && !g.leased() { // the grant of a promise has no serial
		st.removeGrantLocked(g)
	}
}

func (st *State) wakeUnblockedLocked(g *Grant) {
	for _, mode := range [...]gate.Mode{gate.Read, gate.Write} {
		if !g.gate.Blocks(mode, 0) {
			st.changes.Fire(g.leasesEnd(mode))
		}
	}
}

// grantForLocked returns the grant for p in its replica, making it if need be.
func (st *State) grantForLocked(p *Part) *Grant {
	assertLocked(&st.mu)
	r := p.group.replica
	g := st.findGrantLocked(p)
	if g != nil && g.replica != r {
		st.unlistLocked(g)
		st.forgetIfUnusedLocked(g)
		g = nil
	}
	if g == nil {
		g = &Grant{grantKey: p.grantKey, view: p.src.view, replica: r, shape: p.Shape, serial: st.nextSerialLocked()}
		g.shut()
		if p.src.list() != nil {
			g.seatLocked(p)
		} else {
			g.offset = r.offsetOfLocked(p.Shape.Bounds().Lo)
			g.setPacking()
		}
		g.listed = p.keepsGrantLocked(g)
		g.slot, r.grants = int32(len(r.grants)), append(r.grants, g)
		if st.grants.Add(g); g.listed {
			st.listLocked(g)
		}
	}
	if p.writes() && !g.writer {
		g.writer = true
		st.writers.Add(g)
	}
	if g.listed && p.src.last.Load() != g {
		p.src.last.Store(g)
	}
	return g
}

// A buffer needs no table for its first grant, if that is of a plain range: a hit finds it
// as the buffer's latest. With a table, every listed grant is in it.
func (st *State) findGrantLocked(p *Part) *Grant {
	if g := st.buf.handle.last.Load(); g != nil && g.grantKey == p.grantKey {
		return g
	}
	return st.table.Load().find(p.grantKey, p.src.view)
}

func (st *State) listLocked(g *Grant) {
	t := st.table.Load()
	if first := st.buf.handle.last.Load(); t == nil && first != nil {
		t = t.with(first)
	}
	if t != nil || g.view != nil {
		st.table.Store(t.with(g))
	}
}

// unlistLocked shuts g for good. Its leases still count.
func (st *State) unlistLocked(g *Grant) {
	g.shut()
	if g.listed {
		g.listed = false
		if t := st.table.Load(); t != nil {
			st.table.Store(t.without(g))
		}
		st.buf.handle.last.CompareAndSwap(g, nil)
		if g.seating() != nil {
			st.keptRows = slices.DeleteFunc(st.keptRows, func(o *Grant) bool { return o == g })
		}
	}
}

// removeGrantLocked forgets a grant that is shut and unused.
func (st *State) removeGrantLocked(g *Grant) {
	assertLocked(&st.mu)
	st.unlistLocked(g)
	st.wakeUnblockedLocked(g)
	st.grants.Remove(g)
	if g.writer {
		st.writers.Remove(g)
	}
	for _, o := range g.linked() {
		if o.listed { // otherwise it takes no more hits
			o.setLinksLocked(slices.DeleteFunc(slices.Clone(o.linked()), func(x *Grant) bool { return x == g }))
		}
	}
	g.setLinksLocked(nil)
	g.useSeatsLocked(-1)
	all := g.replica.grants
	last := len(all) - 1
	all[g.slot], all[last].slot = all[last], g.slot
	all[last] = nil
	g.replica.grants, g.slot = all[:last], -1
	if g.gate.Counted() { // the stack would keep g, and its buffer, alive
		g.mem.Room.Collect()
	}
}

// removeGrantsLocked forgets every grant of r, which has no lease.
func (st *State) removeGrantsLocked(r *Replica) {
	for len(r.grants) > 0 {
		st.removeGrantLocked(r.grants[len(r.grants)-1])
	}
}

// sweepGrantsLocked bounds the idle grants. Those that were hot come back at the cost
// of one slow acquire, which is cheaper than ranking them.
func (st *State) sweepGrantsLocked() {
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
