package tracker

import (
	"context"
	"math/bits"
	"slices"

	"github.com/residency/residency/evict"
	"github.com/residency/residency/internal/alloc"
	"github.com/residency/residency/region"
	"github.com/residency/residency/tracker/internal/ledger"
	"github.com/residency/residency/tracker/internal/ranking"
)

// This file tells a memory's ranking, and so its eviction policy, about replicas.

// Entry implements ranking.Replica.
func (r *replica) Entry() *ranking.Entry { return &r.rank }

// listLocked enters r, which has just got its memory. It needs the lock of r's buffer too.
func (m *Memory) listLocked(r *replica, budget int64) {
	m.collectLocked()
	r.count.Grow(r.cost())
	if m.ranking.Add(r); r.holds == nil {
		m.rankLocked(r, budget)
	}
	m.selfCheckLocked()
}

// rankLocked lets the policy evict r. It needs the lock of r's buffer too.
func (m *Memory) rankLocked(r *replica, budget int64) {
	m.collectLocked()
	m.ranking.Rank(&r.rank, r.policyEntryLocked(budget))
	m.countSureLocked(r)
}

// countSureLocked keeps m.sure right. While r is ranked, it needs the lock of r's buffer too.
func (m *Memory) countSureLocked(r *replica) {
	was := r.countsAsSure
	if r.countsAsSure = r.rank.Ranked() && r.sureLocked(); r.countsAsSure && !was {
		m.sure++
	} else if was && !r.countsAsSure {
		m.sure--
	}
}

// addUncertainLocked counts n more of r's pending leases as not certain to settle.
func (r *replica) addUncertainLocked(n int32) {
	was := r.sureLocked()
	if r.pending.uncertain += n; r.storage != nil && r.sureLocked() != was {
		r.memory.mu.Lock()
		defer r.memory.mu.Unlock()
		r.memory.countSureLocked(r)
	}
}

func (r *replica) policyEntryLocked(budget int64) evict.Entry {
	return evict.Entry{Key: evict.Key(r.st.keyOf(r.shape)), Size: r.cost(), Budget: budget, Priority: r.st.priority, Label: r.st.buf.label}
}

// keyOf returns a hash that is the same whenever s of this buffer comes back.
func (st *state) keyOf(s region.Shape) uint64 {
	b := s.Bounds()
	return mix(mix(mix(mix(0, uint64(st.buf.id)), uint64(b.Lo)), uint64(b.Hi)), uint64(s.Size()))
}

// resizeLocked gives r a larger or smaller block. A policy cannot be told of a new size, so
// at each power of two r is ranked afresh. It needs the lock of r's buffer too.
func (m *Memory) resizeLocked(r *replica, block alloc.Block) {
	before := r.cost()
	r.block = block
	r.count.Grow(r.cost() - before)
	if bits.Len64(uint64(r.cost())) != bits.Len64(uint64(before)) {
		m.collectLocked()
		m.ranking.Rerank(&r.rank, r.policyEntryLocked(m.pool.Budget()))
	}
}

// giveUpBlockLocked takes r from the policy, and its block from r. It needs the memory's lock
// too. r stays listed, so that the loss of the device reaches its bytes.
func (r *replica) giveUpBlockLocked(forRoom bool) alloc.Block {
	block := r.block
	r.memory.collectLocked()
	r.memory.ranking.Unrank(&r.rank, forRoom)
	r.memory.countSureLocked(r)
	r.count.Grow(-block.Cost())
	r.block = alloc.Block{}
	return block
}

func (m *Memory) unlist(r *replica, forRoom bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.collectLocked(); m.ranking.Remove(&r.rank, forRoom) {
		r.count.Add(ledger.PrefetchesWasted, 1)
	}
	m.countSureLocked(r)
	r.count.Grow(-r.cost())
	if r.holds != nil && r.holds.adoption != nil {
		m.forgetAdoptedLocked(r.holds.adoption)
	}
}

func (m *Memory) allReplicas() []*replica {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Collect(m.ranking.All)
}

// collectLocked moves the acquires that grants have counted to the statistics and the
// policy, in the order of each grant's first.
func (m *Memory) collectLocked() {
	assertLocked(&m.mu)
	if m.counted.Load() == nil {
		return
	}
	var oldest *grant
	for g := m.counted.Swap(nil); g != nil; {
		g.nextCounted, oldest, g = oldest, g, g.nextCounted
	}
	for oldest != nil {
		g := oldest
		oldest, g.nextCounted = g.nextCounted, nil // before Collect, after which g can be pushed again
		n := g.gate.Collect()
		g.replica.count.Add(ledger.Acquires, int64(n))
		if g.replica.storage != nil && m.ranking.Acquired(&g.replica.rank, n) {
			g.replica.count.Add(ledger.PrefetchesUsed, 1)
		}
	}
}

// notePrefetch follows a prefetch of r. The caller holds the lock of r's buffer.
func (m *Memory) notePrefetch(r *replica, missed bool) {
	if r.storage == nil {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.collectLocked()
	m.ranking.Prefetched(&r.rank, missed)
}

// reportWorthLocked tells the policy if r has become dirty, clean or worthless, or will
// once its pending leases have settled.
func (r *replica) reportWorthLocked() {
	written := r.pending != nil && r.pending.writes > 0
	m, dirty := r.memory, (written || r.totals.Sole > 0) && !r.st.buf.purgedIn(r.memory)
	worthless := r.totals.Valid == 0 && r.pending == nil
	// What an eviction does to r must not change how the policy remembers it.
	if r.storage == nil || r.phase >= evicting || r.rank.HasWorth(dirty, worthless) {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.collectLocked() // earlier acquires must not undo the hint
	m.ranking.SetWorth(&r.rank, dirty, worthless)
}

// Hint tells the eviction policy when the bytes of a are next needed in m: at a
// positive time on any scale that all hints for m share, evict.Never for "done
// with for now", or evict.Unknown to take a hint back. It applies to every
// replica that overlaps a, until that replica's next use.
func (m *Memory) Hint(a Access, next int64) error {
	if err := m.check(context.Background()); err != nil {
		return err
	}
	if next < 0 {
		return fail(ErrInvalid, "next use at %d", next)
	}
	var p part
	if err := m.t.resolveAccess(m, a.reading(), &p); err != nil {
		return err
	}
	p.st.mu.Lock()
	defer p.st.mu.Unlock()
	m.mu.Lock()
	defer m.mu.Unlock()
	m.collectLocked()
	for r := range p.st.onLocked(m).replicas.Overlapping(p.shape) {
		m.ranking.Hint(&r.rank, next)
	}
	return nil
}

// SetPriority changes the buffer's Priority, for the replicas that it has and those to come.
func (b *Buffer[T]) SetPriority(n int) error {
	if b == nil || b.buf == nil {
		return fail(ErrInvalid, "nil buffer")
	}
	st, err := b.buf.t.stateOf(b)
	if err != nil {
		return err
	}
	st.mu.Lock()
	defer st.mu.Unlock()
	if st.priority == n {
		return nil
	}
	st.rareLocked().priority = n
	for _, r := range st.replicasOnLocked(nil, st.home.shape) {
		m, budget := r.memory, r.memory.pool.Budget()
		m.mu.Lock()
		m.collectLocked()
		m.ranking.Rerank(&r.rank, r.policyEntryLocked(budget))
		m.mu.Unlock()
	}
	return nil
}
