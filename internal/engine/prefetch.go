package engine

import (
	"context"
	"slices"
	"sync/atomic"

	"github.com/residency/residency/internal/engine/coherence"
	"github.com/residency/residency/internal/engine/event"
	"github.com/residency/residency/internal/engine/fault"
	"github.com/residency/residency/internal/engine/room"
	"github.com/residency/residency/internal/signal"
)

// A prefetch is an Async Try whose lease is cancelled at once. One that would have to wait becomes
// late: a goroutine waits for its victims' events, and then makes the same request again. It holds
// nothing between attempts, so no other call waits for those events.

// A latePrefetch is the prefetch of an access.
type latePrefetch struct {
	// Immutable.
	m *Memory
	a Access

	// Guarded by Tracker.mu.
	attempting bool
	dropped    bool // it makes no further attempt
}

// latePrefetches are those of a tracker. Tracker.mu guards them.
type latePrefetches struct {
	all          []*latePrefetch
	count        atomic.Int32  // len(all); read with no lock
	attempts     atomic.Uint64 // that have ended; read with no lock
	attemptEnded signal.Signal
}

// maxLateAttempts ends a late prefetch that keeps finding other busy victims, which would keep Close waiting.
const maxLateAttempts = 32

// A postponed is the error that ends one attempt at a prefetch.
type postponed struct{ busy []room.Replica }

func (*postponed) Error() string { return "tracker: the prefetch will start later" }

// Prefetch starts bringing the bytes of a into m.
func (m *Memory) Prefetch(ctx context.Context, a Access) error {
	if err := m.Check(ctx); err != nil {
		return err
	}
	if a.Has(coherence.Reads) {
		a = a.Reading()
	}
	a = a.With(coherence.Try | coherence.Async)
	err := m.prefetch(ctx, a, false)
	why, ok := fault.As[*postponed](err)
	if !ok {
		return err
	}
	t := m.t
	t.mu.Lock() // so that no job starts once Close may be waiting for them
	defer t.mu.Unlock()
	if err := t.domain.Usable(); err != nil {
		return err
	}
	p := &latePrefetch{m: m, a: a}
	t.late.all = append(t.late.all, p)
	t.late.count.Add(1)
	m.promises.Add(1)
	t.jobs.Go(func() { p.run(why) })
	return nil
}

func (m *Memory) prefetch(ctx context.Context, a Access, late bool) error {
	var l [1]Lease
	q := m.t.newRequest(ctx, coherence.ForPrefetch)
	q.late = late
	err := q.miss(m, []Access{a}, l[:])
	EndLease(&l[0], coherence.Cancel, nil)
	return err
}

// postponeFor returns a *postponed if q is a prefetch that must not wait for the victims of c. A late
// one does wait for their write-backs.
func (q *request) postponeFor(m *Memory, c *room.Choice) error {
	if q.late && len(c.Busy) > 0 || c.Slow && q.mayPostpone(m) {
		return &postponed{c.Busy}
	}
	return nil
}

// mayPostpone reports whether q is a prefetch to m that can become a late one.
func (q *request) mayPostpone(m *Memory) bool {
	return q.Purpose == coherence.ForPrefetch && !q.late && m.promises.Load() < maxPromises
}

func (p *latePrefetch) run(why *postponed) {
	t, ctx := p.m.t, context.Background() // it never ends, so no wait fails
	for i, again := 0, true; again && i < maxLateAttempts; i++ {
		for _, busy := range why.busy {
			r := busy.(*coherence.Replica)
			_ = awaitCommitments(ctx, r, new(event.Stall))
			_ = outlast(ctx, r.Copying)
		}
		if !p.setAttempting(true) {
			break
		}
		why, again = fault.As[*postponed](p.m.prefetch(ctx, p.a, true)) // a failure is left to the next acquire
		p.setAttempting(false)
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.late.all = slices.DeleteFunc(t.late.all, func(o *latePrefetch) bool { return o == p })
	t.late.count.Add(-1)
	p.m.promises.Add(-1)
}

// setAttempting begins or ends an attempt, and reports whether one is under way.
func (p *latePrefetch) setAttempting(begin bool) bool {
	t := p.m.t
	t.mu.Lock()
	defer t.mu.Unlock()
	p.attempting = begin && !p.dropped
	if !begin {
		t.late.attempts.Add(1)
		t.late.attemptEnded.Fire()
	}
	return p.attempting
}

// awaitAttempts waits until no late prefetch that matches is making an attempt.
func (t *Tracker) awaitAttempts(ctx context.Context, match func(*latePrefetch) bool) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	for slices.ContainsFunc(t.late.all, func(p *latePrefetch) bool { return p.attempting && match(p) }) {
		if err := t.late.attemptEnded.Wait(ctx, &t.mu); err != nil {
			return &fault.WaitError{For: "an earlier prefetch", Err: err}
		}
	}
	return nil
}

// outlastLatePrefetches reports whether q, a Try that is about to fail, should look again. An
// attempt has a lease for a moment, which its caller cannot know of and so must not meet. m is
// where q lacks room, if it does.
func (q *request) outlastLatePrefetches(m *Memory) bool {
	if q.late {
		return false
	}
	q.LeaveQueues() // or an attempt could be waiting for q
	err := q.t.awaitAttempts(q.ctx, func(p *latePrefetch) bool { return p.m == m || q.Uses(p.a.Buffer()) })
	before := q.lateAttempts
	q.lateAttempts = q.t.late.attempts.Load()
	return err == nil && q.lateAttempts != before
}

// dropLatePrefetches keeps earlier prefetches from bringing b to m after it has been evicted.
func (m *Memory) dropLatePrefetches(ctx context.Context, b *Buffer) error {
	t := m.t
	t.mu.Lock()
	for _, p := range t.late.all {
		p.dropped = p.dropped || p.m == m && p.a.Buffer() == b
	}
	t.mu.Unlock()
	return t.awaitAttempts(ctx, func(p *latePrefetch) bool { return p.dropped && p.m == m && p.a.Buffer() == b })
}

// overtakeLatePrefetches drops those that q, which has been granted, makes needless. By the time that one
// found room, its bytes could have been used and evicted, and it would upload them again for nobody.
func (q *request) overtakeLatePrefetches() {
	t := q.t
	if q.Purpose != coherence.ForLease || t.late.count.Load() == 0 {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, p := range t.late.all {
		p.dropped = p.dropped || q.Covers(&p.m.mem, p.a)
	}
}
