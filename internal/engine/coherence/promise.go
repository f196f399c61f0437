package coherence

import (
	"slices"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/alloc"
	"github.com/residency/residency/internal/engine/event"
	"github.com/residency/residency/internal/engine/gate"
)

// A Promise gives the block of a victim to a new replica, its heir, before the victim's
// eviction has ended. So an Async lease knows its address at once. A goroutine runs the eviction,
// and whatever writes to the heir waits for that. An heir can be the next victim, so the
// promises of one block form a chain. A block changes hands whole, so the pool has nothing to undo.
//
// The host has to see the write-back succeed, as no driver skips an upload after a failed
// download. If it fails, the promise and the rest of its chain are broken: their heirs
// never had a valid byte and go, and the victim gets its block back. The heirs' leases still
// have the block's address, so each heir keeps a ref on the victim until those have ended.
type Promise struct {
	// Immutable.
	Job      *event.Job // ends when the promise is kept or broken
	heir     *Replica
	size     int64 // of the block, as the victim had it
	oversize bool  // the heir gives back part of the block, once the victim has left it
	// The write-back acts as a pending read on the host, so later writers wait for it. It must
	// not wait for them, as they may need the heir.
	read    *Record
	written *event.Job // the event of read
	writes  []*Record  // the pending writes before it

	// The promise's goroutine owns these.
	Eviction Eviction
	Earlier  *Promise // the victim's own, if it was promised; cleared by Keep and Break
	broken   *Promise // the one of its chain whose write-back failed; set before Job ends
}

// promiseLocked returns the promise of which r is the heir, unless that has been kept.
func (r *Replica) promiseLocked() *Promise {
	if !r.promised {
		return nil
	}
	return r.st.promises[slices.IndexFunc(r.st.promises, func(p *Promise) bool { return p.heir == r })]
}

// Inherit meets q's demand, which is for an heir, with the block of victim. Unless it returns nil,
// the caller owes the promise its eviction, and then Keep or Break.
func (q *Request) Inherit(victim *Replica) (p *Promise) {
	g, m := q.block[0], victim.memory
	heir, size := g.replica, g.replica.size()
	first, second := victim.st, heir.st
	if first.buf.ID > second.buf.ID {
		first, second = second, first
	}
	m.Room.BeginChange()
	defer func() { m.Room.EndChange(&q.Asker, p != nil) }()
	first.mu.Lock()
	defer first.mu.Unlock()
	if second != first {
		second.mu.Lock()
		defer second.mu.Unlock()
	}
	// A teardown that has not announced itself yet will see both replicas.
	if victim.cost() < m.Room.Aligned(size) || first.usable(m) != nil || second.usable(m) != nil || victim.hostMayWriteLocked() {
		return nil
	}
	block := victim.block()
	p = &Promise{Job: heir.newJob(), heir: heir, size: block.Size(), Earlier: victim.promiseLocked()}
	p.Eviction = Eviction{Replica: victim, Reason: ForHeir, promise: p, Bytes: p.size}
	if !p.Eviction.startLocked() {
		return nil
	}
	p.oversize = block.Shrinks() && !block.Suits(m.Room.Aligned(size))
	if p.oversize {
		m.Room.BeginChange() // so that a demand which needs that part waits for it, even a Try
	}
	p.Job.Certain = !victim.inDoubtLocked()
	p.orderLocked()
	q.installLocked(g, m.Room.GiveUp(victim, true).Pass(size, heir))
	heir.promised = true
	heir.moves++
	rare := heir.st.rareLocked()
	rare.promises = append(rare.promises, p)
	return p
}

// startLocked takes the eviction of a promise to Saving, and reports whether it could.
func (e *Eviction) startLocked() bool {
	_, _ = e.beginLocked() // the stage tells
	if e.Stage != Closing {
		return false
	}
	if _, err := e.closeLocked(); err != nil {
		e.Replica.reviveLocked()
		return false
	}
	e.need.turn = e.promise.Job.Turn
	return true
}

// newJob returns a job for work on r, whose copies go after those of all earlier jobs.
func (r *Replica) newJob() *event.Job {
	j := event.NewJob(true)
	j.Meter, j.Turn = r, r.memory.Domain.turns.Add(1)
	return j
}

// hostMayWriteLocked stops hits that write r's bytes, and reports whether a lease on the host
// writes some. Its end cannot be waited for, so a write-back cannot be ordered after it.
func (r *Replica) hostMayWriteLocked() bool {
	r.st.excludeLocked(r.shape, gate.Read)
	return r.st.writerInLocked(&r.st.home, r.shape, nil)
}

// orderLocked gives the write-back its place among the victim's leases.
func (p *Promise) orderLocked() {
	victim := p.Eviction.Replica
	st := victim.st
	g := &Grant{grantKey: grantKey{mem: st.home.memory}, replica: &st.home, shape: victim.shape}
	p.writes, p.written = st.pendingWritesLocked(g.shape), event.NewJob(p.Job.Certain)
	// Done stays nil, so later writers wait for the write-back in a job, and not on their device.
	p.read = &Record{g: g, mode: Reads, admitted: st.serial, Ready: []device.Event{p.written}}
	st.addPendingLocked(p.read)
}

// endRead lets later writers of the victim's bytes go on.
func (p *Promise) endRead() {
	p.Earlier = nil
	p.written.End(event.Stall{}, nil)
	p.Eviction.Replica.st.Settle(p.read, Outcome{})
}

// Keep follows the end of p's eviction.
func (p *Promise) Keep() {
	p.endRead()
	heir := p.heir
	heir.st.mu.Lock()
	defer heir.st.mu.Unlock()
	if p.oversize {
		if heir.phase == live { // or else the next promise has the block
			heir.memory.Room.Resize(heir, alloc.Block.Shrink)
		}
		heir.memory.Room.EndChange(nil, true)
	}
	heir.moves--
	p.forgetLocked()
}

// forgetLocked needs the lock of the heir's buffer.
func (p *Promise) forgetLocked() {
	r := p.heir
	r.st.promises = slices.DeleteFunc(r.st.promises, func(o *Promise) bool { return o == p })
	r.promised = false
	r.changedLocked(nil)
}

// Break follows the failure of p's eviction, or of the earlier promise, with err. It ends the use of
// the heir. The last heir of a chain has the block, and gives it back. RemoveHeir has to follow.
func (p *Promise) Break(err error) {
	p.broken, p.Eviction.Err = p, err
	if p.Earlier != nil && p.Earlier.broken != nil {
		p.broken = p.Earlier.broken
	}
	p.endRead()
	heir, victim, in := p.heir, p.broken.Eviction.Replica, p.heir.memory.Room
	if !p.oversize { // which has announced a change already
		in.BeginChange()
	}
	defer in.EndChange(nil, true)
	victim.st.mu.Lock()
	victim.refs++
	victim.st.mu.Unlock()

	heir.st.mu.Lock()
	heir.moves--
	if heir.phase != live { // it is the victim of the next promise
		heir.st.mu.Unlock()
		return
	}
	heir.setPhaseLocked(evicting)
	block := in.GiveUp(heir, false)
	heir.st.mu.Unlock()

	victim.st.mu.Lock()
	defer victim.st.mu.Unlock()
	in.Restore(victim, block.Pass(p.broken.size, victim))
	victim.reviveLocked()
	victim.setUnsavedLocked(p.broken.Eviction.Err)
}

// RemoveHeir forgets the heir of a broken promise, and returns nil, once its leases have ended.
func (p *Promise) RemoveHeir() *Obstacle {
	if o := p.removeHeir(); o != nil {
		return o
	}
	p.heir.memory.Room.Free(p.heir) // it has no block, so this calls no driver
	victim := p.broken.Eviction.Replica
	victim.st.mu.Lock()
	defer victim.st.mu.Unlock()
	victim.unrefLocked()
	return nil
}

func (p *Promise) removeHeir() *Obstacle {
	r := p.heir
	r.st.mu.Lock()
	defer r.st.mu.Unlock()
	switch leased := r.shutLocked(); {
	case r.pending != nil:
		return r.st.behindLocked(r.pending.records)
	case leased:
		return r.st.untilLocked(r, ALease)
	}
	r.memory.Room.Remove(r, false)
	r.st.removeReplicaLocked(r)
	p.forgetLocked()
	return nil
}
