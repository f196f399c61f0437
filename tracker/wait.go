package tracker

import (
	"cmp"
	"errors"
	"slices"
	"strconv"
	"time"

	"github.com/residency/residency/tracker/internal/ledger"
	"github.com/residency/residency/tracker/internal/queue"
)

// A waitKind is why a request cannot go on yet.
type waitKind uint8

const (
	tryAgain    waitKind = iota // it has changed its tactics, and need not wait
	waitBytes                   // a lease or an earlier request conflicts with it
	waitReplica                 // a replica that it needs is being allocated or evicted
	waitProcess                 // another process has claimed its bytes
	waitTurn                    // an earlier request waits for room
	waitRoom                    // evictions cannot make enough room yet
)

// A wait is what a request is about to wait for.
type wait struct {
	kind         waitKind
	needsRelease bool // a lease has to end, so a Try fails instead

	// For a wait on a buffer.
	part  *part
	ended chan struct{} // closed when what is in the way has changed

	// For a wait on a memory.
	memory *Memory
	asked  int64
	cause  error // the driver's refusal, if the budget had room
	lacks  int64 // what it needs from other processes, under a shared budget
}

// A noFit is a request that no release could make room for. It takes the place of an
// *OutOfMemoryError, which cannot be put together under a buffer's lock.
type noFit struct {
	memory *Memory
	asked  int64
	cause  error
}

func (*noFit) Error() string { return ErrOutOfMemory.Error() }

// fail ends a step of q with an error.
func (q *request) fail(err error) bool {
	q.err = err
	return false
}

// block ends a step of q with a wait.
func (q *request) block(w wait) bool {
	q.wait, q.err = w, nil
	return false
}

// waitOnBufferLocked is block for a wait that ends when subject fires in the buffer of
// w.part. Meanwhile q has a place in the queues of all its buffers.
func (q *request) waitOnBufferLocked(w wait, subject any) bool {
	if !q.try || !w.needsRelease {
		q.joinBuffersLocked()
		if subject != nil {
			w.ended = w.part.st.changes.Fired(subject)
		}
	}
	return q.block(w)
}

// backOff follows a step that returned false. It waits until another attempt makes
// sense, or returns the error that ends the request. The caller holds no lock.
func (q *request) backOff() error {
	w, m := &q.wait, q.wait.memory
	var never *noFit
	switch {
	case errors.As(q.err, &never):
		if q.mergeReads(never.memory) {
			return nil
		}
		return never.memory.outOfMemory(never.asked, never.cause)
	case q.err != nil || w.kind == tryAgain:
		return q.err
	case q.try && w.needsRelease && q.outlastLatePrefetches():
		return nil
	case q.try && w.needsRelease && m == nil:
		return fail(ErrBusy, "%s", w.part)
	case q.try && w.needsRelease:
		m.member.reportLack(w.lacks) // so that a later Try may find room
		return m.outOfMemory(w.asked, w.cause)
	case len(q.parts) == 1 && q.mayPostpone(q.parts[0].mem):
		return new(postponed)
	case m == nil:
		q.leaveRooms() // its ticket gets those places back
	case !slices.Contains(q.rooms, m):
		q.joinRoom(m) // and look once more from inside, where no wake-up can be missed
		return nil
	}
	defer q.countWait(clock())
	if w.kind == waitProcess {
		return q.awaitClaim(w.part)
	}
	return q.sleep()
}

func (q *request) sleep() error {
	w := &q.wait
	was := q.waiter.NeedsRelease.Swap(w.needsRelease)
	for _, m := range q.rooms {
		if w.needsRelease && (!was || m.queue.Ahead(&q.waiter) == nil) { // it may only just have become first
			m.queue.WakeAlert(&q.waiter) // a Try must not stay there, nor behind those that do
		}
	}
	q.tellProcesses()
	select {
	case <-w.ended:
	case <-q.waiter.Woken():
	case <-q.ctx.Done():
		return w.cutShort(q.t.debug, q.ctx.Err())
	}
	q.exact = q.purpose == forReplica
	return nil
}

func (w *wait) cutShort(d *debugger, err error) error {
	if m := w.memory; m != nil {
		leases := d.held(func(g *grant) bool { return g.mem == m })
		return &WaitError{For: "room: " + m.outOfMemory(w.asked, w.cause).detail(), Leases: leases, Err: err}
	}
	leases := d.held(func(g *grant) bool { return g.replica.st == w.part.st && g.shape.Overlaps(w.part.shape) })
	return &WaitError{For: w.part.String(), Leases: leases, Err: err}
}

// countWait charges a wait to the access that was held up.
func (q *request) countWait(began time.Duration) {
	p := cmp.Or(q.chargedOn(q.wait.memory), q.wait.part)
	if p == nil || q.late {
		return
	}
	account := p.mem.ledger.Of(p.st.buf.label)
	if account.Add(ledger.WaitTime, int64(clock()-began)); !q.counted {
		q.counted = true
		account.Add(ledger.Waits, 1)
	}
}

// chargedOn returns the access to which a wait for room in m is charged, or nil.
func (q *request) chargedOn(m *Memory) *part {
	if i := slices.IndexFunc(q.parts, func(p *part) bool { return p.mem == m }); i >= 0 {
		return q.parts[i]
	}
	return nil
}

func quote(s string) string { return strconv.Quote(s) }

func (q *request) takeTicket() {
	if q.waiter.Woken() == nil {
		// Those in no buffer's queue have no other way to hear of a teardown.
		q.waiter.Alert = q.try || len(q.parts) == 0 || !q.purpose.locksRange() ||
			slices.ContainsFunc(q.parts, func(p *part) bool { return p.mem != q.parts[0].mem })
		q.waiter.TakeTicket(&q.t.tickets)
	}
}

func (q *request) joinBuffersLocked() {
	if q.takeTicket(); q.entries != nil || !q.purpose.locksRange() {
		return
	}
	q.entries = make([]queue.Entry, len(q.parts))
	for i, p := range q.parts {
		if p.st.waiters == nil {
			p.st.rareLocked().waiters = new(queue.Bytes)
		}
		q.entries[i] = queue.Entry{Waiter: &q.waiter, Shape: p.shape, Write: p.writes(), Index: uint16(i)}
		p.st.waiters.Join(&q.entries[i])
	}
}

func (q *request) leaveBuffersLocked() {
	for i := range q.entries {
		st := q.parts[i].st
		if st.waiters.Leave(&q.entries[i]); st.waiters.Len() == 0 {
			st.waiters = nil
		}
		st.changes.Fire(&q.waiter)
	}
	q.entries = nil
}

func (q *request) joinRoom(m *Memory) {
	q.takeTicket()
	q.rooms = append(q.rooms, m)
	m.queue.Join(&q.waiter)
}

func (q *request) leaveRooms() {
	for _, m := range q.rooms {
		m.member.want(q, 0)
		m.queue.Leave(&q.waiter)
	}
	if q.rooms != nil {
		q.rooms = nil
		q.waiter.NeedsRelease.Store(false)
	}
}

func (q *request) leaveQueues() {
	if q.entries != nil {
		q.lock()
		q.leaveBuffersLocked()
		q.unlock()
	}
	q.leaveRooms()
}
