package coherence

import (
	"github.com/residency/residency/internal/engine/gate"
	"github.com/residency/residency/internal/engine/ledger"
	"github.com/residency/residency/internal/engine/room"
)

// This file is the lock-free path. A hit finds its grant, as the handle's latest or in the table,
// and enters the gate by one compare-and-swap that also sees it open. That is safe because:
//
//   - The slow path shuts a gate in that same word before it looks at the leases. Either the hit
//     sees the gate shut, or the slow path sees the hit.
//   - A stale pointer is harmless: a removed grant stays shut, and the garbage collector keeps it.
//   - Linked grants can be open together, so that alternating reads and writes stay hits. Each hit
//     enters its own gate and then looks at the others, so at least one of two racers backs out.
//   - A grant does not reopen past a conflicting waiter, nor on an awaited replica.
//
// A hit calls no driver, so it cannot be the first to notice a lost device.

// Latest returns the latest grant of a's handle, if that is the one for a on m.
func (a Access) Latest(m *Memory) *Grant {
	if a.src == nil {
		return nil
	}
	if g := a.src.last.Load(); g != nil && g.at == a.at && g.mem == m && g.layout == a.flags&^(modeBits|Async|Try|Scheduled) {
		return g
	}
	return nil
}

// Hit makes l a lease of g for a, in the commonest case. If it reports false, Enter may still succeed.
func (l *Lease) Hit(g *Grant, a Access) bool {
	r := &rules[a.flags&modeBits]
	if !g.gate.Hit(r) {
		return false
	}
	l.g, l.mode = g, r.Mode
	return true
}

// Enter makes l a lease for a on m, if that is a hit. The leases in own, which are of the same set,
// do not stand in its way.
func (l *Lease) Enter(m *Memory, a Access, own []Lease) bool {
	g := a.lookup(m)
	if g == nil {
		return false
	}
	if l.Hit(g, a) {
		return true
	}
	mode := a.flags.mode()
	entered, linked := g.gate.Enter(mode, g.ownLeases(mode, own))
	if !entered {
		return false
	}
	// Linked grants each enter and then look, so at least one sees the other. The last
	// look catches a lease that shut g, and ended, in between.
	if linked && (g.linkedLeased(mode, own) || !g.gate.OpenFor(mode)) {
		g.leave(mode)
		return false
	}
	g.countAcquire()
	l.g, l.mode = g, mode
	return true
}

// BackOut ends the hits of a set, one of whose accesses is no hit.
func BackOut(hits []Lease) {
	for i := range hits {
		if l := &hits[i]; l.HasBytes() {
			l.g.replica.count.Add(ledger.Undone, 1)
			l.g.leave(l.mode)
			l.g = nil
		}
	}
}

// lookup returns the grant for a on m, or nil.
func (a Access) lookup(m *Memory) *Grant {
	if a.src == nil {
		return nil
	}
	k := grantKey{a.at, m, a.flags & layoutBits}
	if g := a.src.last.Load(); g != nil && g.grantKey == k {
		return g
	}
	if b := a.src.buf; b != nil {
		if st := b.st.Load(); st != nil {
			return st.table.Load().find(k, a.src.view)
		}
	}
	return nil
}

// ownLeases adds up those of own that are leases of g, if they could matter to mode.
func (g *Grant) ownLeases(mode gate.Mode, own []Lease) (sum gate.Mode) {
	const lookBack = 64 // beyond that, the slow path is quicker
	for i := len(own) - 1; i >= max(0, len(own)-lookBack) && g.gate.Blocks(mode, sum); i-- {
		if own[i].g == g {
			sum += own[i].mode
		}
	}
	return sum
}

func (g *Grant) linkedLeased(mode gate.Mode, own []Lease) bool {
	for _, o := range g.linked() {
		if o.gate.Blocks(mode, o.ownLeases(mode, own)) {
			return true
		}
	}
	return false
}

// leave takes a lease off g.
func (g *Grant) leave(mode gate.Mode) {
	if g.gate.Leave(mode) {
		g.leftWatched()
	}
}

// leftWatched follows the end of a lease on a grant that the slow path has shut. It
// reopens the grant if it can, and wakes the waiters.
func (g *Grant) leftWatched() {
	st := g.replica.st
	st.mu.Lock()
	defer st.mu.Unlock()
	st.reopenLocked(g)
	st.leaseEndedLocked(g)
}

// countAcquire counts an acquire of g. The first since the last collection puts g on
// the memory's stack, which is how the eviction policy and Stats learn of hits.
func (g *Grant) countAcquire() {
	first, overflow := g.gate.Count()
	if overflow > 0 {
		g.replica.count.Add(ledger.Acquires, overflow)
	}
	for m, pushed := g.mem, !first; !pushed; {
		g.nextCounted = m.counted.Load()
		pushed = m.counted.CompareAndSwap(g.nextCounted, g)
	}
}

// Collect moves the acquires that m's grants have counted to the statistics and to the policy, in
// the order of each grant's first. It is the Hits of m's room.
func (m *Memory) Collect(uses room.Uses) {
	if m.counted.Load() == nil {
		return
	}
	var oldest *Grant
	for g := m.counted.Swap(nil); g != nil; {
		g.nextCounted, oldest, g = oldest, g, g.nextCounted
	}
	for oldest != nil {
		g := oldest
		oldest, g.nextCounted = g.nextCounted, nil // before Collect, after which g can be pushed again
		n := g.gate.Collect()
		g.replica.count.Add(ledger.Acquires, int64(n))
		if g.replica.storage != nil {
			uses.Add(g.replica, n)
		}
	}
}
