package tracker

import (
	"context"
	"fmt"
	"slices"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/hook"
	"github.com/residency/residency/tracker/internal/ledger"
)

// A promise gives the block of a victim to a new replica, its heir, before the victim's
// eviction has ended. So an Async lease knows its address at once. A goroutine waits for the
// victim's events and writes it back, and whatever writes to the heir waits for that. An heir
// can be the next victim, so the promises of one block form a chain.
//
// The host has to see the write-back succeed, as no driver skips an upload after a failed
// download. If it fails, the promise and the rest of its chain are broken: their heirs
// never had a valid byte and go, and the victim gets its block back. The heirs' leases still
// have the block's address, so each heir keeps a ref on the victim until those have ended.
type promise struct {
	// Immutable.
	*job
	victim, heir *replica
	size         int64    // of the block, as the victim had it
	oversize     bool     // the heir gives back part of the block, once the victim has left it
	earlier      *promise // the victim's own, if it was promised; cleared by the goroutine

	// The write-back acts as a pending read on the host, so later writers wait for it. It must
	// not wait for them, as they may need the heir.
	read    *record
	written *job      // the event of read
	writes  []*record // the pending writes before it

	broken *promise // the one of its chain whose write-back failed; set before the job ends
}

// promiseLocked returns the promise of which r is the heir, unless that has been kept.
func (r *replica) promiseLocked() *promise {
	if !r.promised {
		return nil
	}
	return r.st.promises[slices.IndexFunc(r.st.promises, func(p *promise) bool { return p.heir == r })]
}

// awaitLocked waits until p is kept or broken. It unlocks the heir's buffer meanwhile.
func (p *promise) awaitLocked(ctx context.Context, s *stall) error {
	st := p.heir.st
	if err := st.unlocked(func() error { return s.follow(ctx, p.job) }); err != nil {
		return st.waitError("the eviction that makes room for a replica", err)
	}
	return nil
}

// awaitPromise waits until r's promise, if it has one, is kept or broken.
func (r *replica) awaitPromise(ctx context.Context) error {
	r.st.mu.Lock()
	defer r.st.mu.Unlock()
	if p := r.promiseLocked(); p != nil {
		return p.awaitLocked(ctx, new(stall))
	}
	return nil
}

// inherit makes the planned replica of q.heir live in the block of victim, if it can.
func (q *request) inherit(victim *replica) bool {
	g := q.heir
	heir, m := g.replica, victim.memory
	budget, size := m.pool.Budget(), heir.size()
	first, second := victim.st, heir.st
	if first.buf.id > second.buf.id {
		first, second = second, first
	}
	m.beginChange()
	defer func() { m.endChange(&q.waiter, !g.planned) }()
	first.mu.Lock()
	defer first.mu.Unlock()
	if second != first {
		second.mu.Lock()
		defer second.mu.Unlock()
	}

	// A teardown that has not announced itself yet will see both replicas.
	p := &promise{victim: victim, heir: heir, size: victim.block.Size(), earlier: victim.promiseLocked()}
	if victim.cost() < m.aligned(size) || first.usable(m) != nil || second.usable(m) != nil || victim.hostMayWriteLocked() {
		return false
	}
	if begun, _ := victim.beginEvictionLocked(noWait, eviction{promise: p}); !begun {
		return false
	}
	if p.oversize = victim.block.Shrinks() && !victim.block.Suits(m.aligned(size)); p.oversize {
		m.beginChange() // so that a request which needs that part waits for it, even a Try
	}
	p.job = newJob(g.first())
	p.Certain = !victim.inDoubtLocked()
	p.orderLocked()
	m.mu.Lock()
	q.installLocked(g, victim.giveUpBlockLocked(true).Pass(size, heir), budget)
	m.mu.Unlock()
	heir.promised = true
	heir.moves++
	rare := heir.st.rareLocked()
	rare.promises = append(rare.promises, p)
	m.promises.Add(1)
	m.t.jobs.Go(p.keep)
	return true
}

// hostMayWriteLocked stops hits that write r's bytes, and reports whether a lease on the host
// writes some. Its end cannot be waited for, so a write-back cannot be ordered after it.
func (r *replica) hostMayWriteLocked() bool {
	r.st.excludeLocked(r.shape, reads.mode())
	return r.st.writerInLocked(&r.st.home, r.shape, nil)
}

// orderLocked gives the write-back its place among the victim's leases.
func (p *promise) orderLocked() {
	st := p.victim.st
	g := &grant{grantKey: grantKey{mem: st.home.memory}, replica: &st.home, shape: p.victim.shape}
	p.writes = st.pendingWritesLocked(g.shape)
	p.written = &job{Flag: p.Flag, ended: make(chan struct{})}
	// With no done event, no lease chains behind it. A Write on the host needs a job, which gives
	// up the bytes that only devices have.
	p.read = &record{g: g, mode: reads, admitted: st.serial, ready: []device.Event{p.written}}
	st.addPendingLocked(p.read)
}

// keep is the goroutine of p.
func (p *promise) keep() {
	m := p.heir.memory
	var s stall
	var err error
	if earlier := p.earlier; earlier != nil {
		p.earlier, err = nil, earlier.await(context.Background())
		p.broken = earlier.broken
	}
	if err == nil {
		if err = p.evictVictim(&s); err != nil {
			p.broken, err = p, fmt.Errorf("tracker: making room on %q: %w", m, err)
		}
	}
	p.endRead()
	if err == nil {
		p.heir.st.mu.Lock()
		if p.oversize && p.heir.phase == live { // or else the next promise has the block
			p.heir.shrinkLocked()
		}
		p.heir.moves--
		p.forgetLocked()
		p.heir.st.mu.Unlock()
	} else {
		p.undo()
	}
	if p.oversize {
		m.endChange(nil, true)
	}
	m.promises.Add(-1)
	if p.end(&s, err); err != nil {
		p.removeHeir()
	}
}

// evictVictim is finishEviction for a victim that has no block left to free.
func (p *promise) evictVictim(s *stall) error {
	ctx, r, began := context.Background(), p.victim, clock()
	_ = r.awaitEvents(ctx, s) // that context never ends
	r.st.mu.Lock()
	err := r.emptyLocked(ctx, eviction{promise: p})
	if err == nil {
		_ = r.st.withdrawLocked(r, purged.Loss()) // only what is purgeable can be lost
		r.count.Add(ledger.Evictions, 1)
		r.memory.unlist(r, true)
		r.st.removeReplicaLocked(r)
	}
	r.st.mu.Unlock()
	if r.memory.t.observers.Any() {
		r.tell(hook.Record{Kind: hook.Eviction, Bytes: p.size, Duration: clock() - began, Err: err}, began)
	}
	return err
}

// shrinkLocked frees the part of r's block that r does not need.
func (r *replica) shrinkLocked() {
	m, budget, before := r.memory, r.memory.pool.Budget(), r.cost()
	m.mu.Lock()
	defer m.mu.Unlock()
	r.block = r.block.Shrink()
	r.count.Grow(r.cost() - before)
	m.collectLocked()
	m.ranking.Rerank(&r.rank, r.policyEntryLocked(budget))
}

// endRead lets later writers of the victim's bytes go on.
func (p *promise) endRead() {
	st := p.victim.st
	close(p.written.ended)
	st.mu.Lock()
	defer st.mu.Unlock()
	if !p.read.settled {
		st.removePendingLocked(p.read, outcome{})
	}
}

// forgetLocked needs the lock of the heir's buffer.
func (p *promise) forgetLocked() {
	r := p.heir
	r.st.promises = slices.DeleteFunc(r.st.promises, func(o *promise) bool { return o == p })
	r.promised = false
	r.changedLocked(nil)
}

// undo ends the use of the heir of p, which is broken. The last heir of a chain has the block,
// and gives it back.
func (p *promise) undo() {
	heir, m, r := p.heir, p.heir.memory, p.broken.victim
	m.beginChange()
	defer m.endChange(nil, true)
	r.st.mu.Lock()
	r.refs++
	r.st.mu.Unlock()
	heir.st.mu.Lock()
	if heir.moves--; heir.phase != live { // it is the victim of the next promise
		heir.st.mu.Unlock()
		return
	}
	heir.setPhaseLocked(evicting)
	m.mu.Lock()
	block := heir.giveUpBlockLocked(false)
	m.mu.Unlock()
	heir.st.mu.Unlock()

	budget := m.pool.Budget()
	r.st.mu.Lock()
	defer r.st.mu.Unlock()
	m.mu.Lock()
	r.block = block.Pass(p.broken.size, r)
	r.count.Grow(r.cost())
	m.rankLocked(r, budget)
	m.mu.Unlock()
	r.abortEvictionLocked()
}

// removeHeir forgets the heir of a broken promise, once its leases have ended.
func (p *promise) removeHeir() {
	ctx, r := context.Background(), p.heir
	r.st.mu.Lock()
	for r.shutLocked() || r.pending != nil { // that context never ends, so neither call fails
		if r.pending != nil {
			_ = r.st.settleLocked(ctx, slices.Clone(r.pending.records))
		} else {
			_ = r.st.waitLocked(ctx, r, aLease)
		}
	}
	r.memory.unlist(r, false)
	r.st.removeReplicaLocked(r)
	p.forgetLocked()
	r.st.mu.Unlock()

	victim := p.broken.victim
	victim.st.mu.Lock()
	defer victim.st.mu.Unlock()
	victim.unrefLocked()
}
