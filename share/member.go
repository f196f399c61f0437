package share

import (
	"context"
	"sync"
	"time"

	"github.com/residency/residency/internal/engine/room"

	"github.com/residency/residency/internal/shm"
)

// busyFor is how long a member that lacked room counts as needing its share.
const busyFor = time.Second

// A member is one memory's side of a shared budget. It implements room.SharedBudget.
//
// Members that wait for room are served in the order of their tickets. Every member
// with a later ticket, or none, owes them what they lack, so the oldest always gets it.
//
// A member runs two goroutines: watch reads the ledger, and serve gives bytes back.
// Giving back may wait for a lease, and watch ends that wait once nobody needs it.
type member struct {
	// Immutable.
	ledger ledger
	path   shm.Path
	total  int64
	due    chan struct{} // tells serve that there may be bytes to give back
	ctx    context.Context
	stop   context.CancelFunc

	workers sync.WaitGroup
	ending  sync.Once

	mu         sync.Mutex // guards the rest, and the changes to this seat's account
	ended      bool
	lacked     time.Time          // when this member last lacked room
	tallied    time.Time          // when it last counted the pledges
	pledged    int64              // as review last saw them
	seen       [shm.Seats]uint64  // each account's evicted, as last read
	asked      int64              // bytes to give back for members that evict their own replicas
	cancelWait context.CancelFunc // ends the GiveBack under way, if that is for a waiter
}

func newMember(l ledger, path shm.Path) *member {
	m := &member{ledger: l, path: path, total: l.Count, due: make(chan struct{}, 1)}
	m.ctx, m.stop = context.WithCancel(context.Background())
	for seat := range m.seen {
		m.seen[seat] = l.account(seat).evicted.Load()
	}
	return m
}

func (m *member) Total() int64 { return m.total }

func (m *member) Name() string { return string(m.path) }

func (m *member) Begin(memory room.Member) {
	m.workers.Go(func() { m.watch(memory) })
	m.workers.Go(func() { m.serve(memory) })
}

func (m *member) End() {
	m.ending.Do(func() {
		m.stop()
		m.workers.Wait()
		m.mu.Lock()
		defer m.mu.Unlock()
		m.ended = true
		_ = m.ledger.Close() // at worst the file stays until it is reclaimed
	})
}

// Take raises the share by exactly n. Taking more in advance would save only a few
// loads, and nobody could use the surplus while this process is stopped.
func (m *member) Take(n int64) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	l := m.ledger
	if m.ended || n <= 0 {
		return false
	}
	if !l.take(n) {
		l.reap()
		if m.pledgedLocked(false); !l.take(n) {
			return false
		}
	}
	// The request keeps its ticket, because the rest of its set may need room too.
	if own := l.own(); own.ticket.Load() != 0 {
		own.want.Store(max(0, own.want.Load()-n))
		l.Ring()
	}
	return true
}

func (m *member) Lack(n int64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.ended || n <= 0 {
		return
	}
	m.lacked = time.Now()
	if m.ledger.Others() != 0 {
		m.ledger.own().evicted.Add(uint64(n))
		m.ledger.Ring()
	}
}

func (m *member) Want(n int64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.ended {
		return
	}
	own := m.ledger.own()
	if n = min(n, m.total); n <= 0 {
		own.want.Store(0)
		own.ticket.Store(0)
		m.ledger.Ring()
		return
	}
	m.lacked = time.Now()
	if own.ticket.Load() == 0 {
		own.ticket.Store(m.ledger.Word(ticketsAt).Add(1))
		m.pledged = 0 // one may have been made since the request looked
	}
	if own.want.Swap(n) != n {
		m.ledger.Ring()
	}
}

// watch reviews the ledger whenever it changes, until End.
func (m *member) watch(memory room.Member) {
	look := func() shm.Verdict {
		verdict, wake := m.review()
		if wake {
			memory.Wake()
		}
		return verdict
	}
	// Only a refused futex call ends the wait early. Others still depend on this
	// member then, so it falls back to polling.
	for m.ledger.Await(m.ctx, look) != nil {
		select {
		case <-m.ctx.Done():
			return
		case <-time.After(100 * time.Millisecond):
		}
	}
}

// review reads the ledger, and starts or cancels giving back as that requires. It
// reports whether this member's own wait for room may be over.
func (m *member) review() (_ shm.Verdict, wake bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	b := m.ledger.balance()
	if b.waiting {
		m.ledger.reap()
		// After a new pledge, a request that waits may never fit.
		before := m.pledged
		m.pledged = m.pledgedLocked(false)
		b, wake = m.ledger.balance(), m.pledged != before
	}
	m.noteEvictionsLocked(b)
	if b.owed() == 0 && m.cancelWait != nil {
		m.cancelWait()
	}
	if b.owed() > 0 || m.asked > 0 {
		select {
		case m.due <- struct{}{}:
		default:
		}
	}
	if !b.waiting {
		return shm.Sleep, false
	}
	own := m.ledger.own()
	return shm.Patrol, own.ticket.Load() != 0 && (wake || b.spare() >= own.want.Load())
}

// noteEvictionsLocked adds to m.asked what other members have newly evicted for lack of
// room. A member that lacks room itself gives only down to an equal share.
func (m *member) noteEvictionsLocked(b balance) {
	assertLocked(&m.mu)
	mine := m.ledger.own().share.Load()
	for seat := range m.ledger.Others().All() {
		a := m.ledger.account(seat)
		now := a.evicted.Load()
		n := int64(min(now-m.seen[seat], uint64(m.total))) - max(b.free, 0)
		m.seen[seat] = now
		if n > 0 && time.Since(m.lacked) < busyFor {
			n = min(n, (mine-a.share.Load())/2-m.asked)
		}
		m.asked = min(m.asked+max(n, 0), mine)
	}
}

// serve gives bytes back whenever review finds some due, until End.
func (m *member) serve(memory room.Member) {
	for {
		select {
		case <-m.ctx.Done():
			return
		case <-m.due:
			m.giveBack(memory)
		}
	}
}

// giveBack lowers the share once. That changes the ledger, so review runs again and
// finds what is still owed. If nothing was freed, the next periodic review does.
func (m *member) giveBack(memory room.Member) {
	ctx, cancel := context.WithCancel(m.ctx)
	defer cancel()

	m.mu.Lock()
	n := m.ledger.balance().owed()
	wait := n > 0
	if wait {
		m.cancelWait = cancel
	} else {
		n = m.asked
	}
	n, m.asked = min(n, m.ledger.own().share.Load()), 0
	m.mu.Unlock()

	if n > 0 {
		n = memory.GiveBack(ctx, n, wait)
	}

	m.mu.Lock()
	defer m.mu.Unlock()
	m.cancelWait = nil
	if n > 0 {
		m.ledger.give(n)
	}
}
