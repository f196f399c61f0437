package engine

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/residency/residency/internal/engine/coherence"
	"github.com/residency/residency/internal/engine/event"
	"github.com/residency/residency/internal/engine/fault"
	"github.com/residency/residency/internal/engine/ledger"
	"github.com/residency/residency/internal/engine/room"
	"github.com/residency/residency/internal/observe"
)

// await waits until o may be out of the way.
func await(ctx context.Context, o *coherence.Obstacle) error {
	if o.Pending != nil {
		return settle(ctx, o.State, o.Pending)
	}
	select {
	case <-o.Changed:
		return nil
	case <-ctx.Done():
	}
	err := o.State.WaitError(o.What, ctx.Err())
	if o.What == coherence.ALease {
		err.Leases = trackerOf(o.State.Buffer()).debug.held(func(g *coherence.Grant) bool { return g.Replica().State() == o.State })
	}
	return err
}

// outlast repeats step until nothing is in its way.
func outlast(ctx context.Context, step func() *coherence.Obstacle) error {
	for o := step(); o != nil; o = step() {
		if err := await(ctx, o); err != nil {
			return err
		}
	}
	return nil
}

// awaitPromise waits until the promise of a replica of st is kept or broken.
func awaitPromise(ctx context.Context, st *coherence.State, promise *event.Job, s *event.Stall) (broken, err error) {
	if broken, err = s.Follow(ctx, promise); err != nil {
		return nil, st.WaitError("the eviction that makes room for a replica", err)
	}
	return broken, nil
}

// awaitCommitments waits for r's promise, and for the leases that are pending on it now. It notes in
// s what evicting r takes.
func awaitCommitments(ctx context.Context, r *coherence.Replica, s *event.Stall) error {
	promise, pending, copies := r.Commitments()
	if promise != nil {
		if _, err := awaitPromise(ctx, r.State(), promise, s); err != nil {
			return err
		}
		_, pending, copies = r.Commitments()
	}
	if pending != nil {
		if err := awaitLeases(ctx, r.State(), pending, s); err != nil {
			return err
		}
		_, _, copies = r.Commitments()
	}
	if copies {
		s.BeginCopies()
	}
	return nil
}

// awaitRoom waits until a shortage in m may have ended, or returns the error that ends its call.
func (m *Memory) awaitRoom(ctx context.Context, a *room.Asker, short *room.Shortage, try bool) error {
	switch {
	case short.Never && short.Unsaved != nil:
		return short.Unsaved
	case short.Never || try && short.NeedsRelease:
		short.Abandon()
		return outOfMemory(short)
	case !a.In(short.Room):
		a.JoinFor(short)
		return nil
	}
	if err := a.Sleep(ctx, short); err != nil {
		return &fault.WaitError{For: "room: " + outOfMemory(short).Detail(), Leases: m.Leases(), Err: err}
	}
	return nil
}

// awaitRoom is Memory.awaitRoom for a request, which has some other ways to go on.
func (q *request) awaitRoom(short *room.Shortage) error {
	m := short.Room.Owner.(*Memory)
	givesUp := q.Try && short.NeedsRelease
	switch {
	case short.Never && q.MergeReads(&m.mem), !short.Never && givesUp && q.outlastLatePrefetches(m):
		return nil
	case short.Never || givesUp:
	case q.mayPostpone(m):
		return new(postponed)
	case q.Asker.In(short.Room):
		defer q.endWait(q.On(&m.mem), observe.Now())
	}
	q.Asker.Claim = q.Claim(short.Room)
	return m.awaitRoom(q.ctx, &q.Asker, short, q.Try)
}

// awaitBytes waits until a conflict may have ended, or returns the error that ends the request.
func (q *request) awaitBytes(c *coherence.Conflict) error {
	p := c.Part
	switch {
	case q.Try && c.NeedsRelease && q.outlastLatePrefetches(nil):
		return nil
	case q.Try && c.NeedsRelease:
		return fault.New(fault.ErrBusy, "%s", p)
	case q.mayPostpone(memoryOf(p.Memory())):
		return new(postponed)
	}
	// It would keep others from room that it cannot use yet, perhaps for a process that has stopped.
	q.Asker.Leave()
	defer q.endWait(p, observe.Now())
	if c.Changed == nil {
		return q.awaitClaim(p)
	}
	select {
	case <-c.Changed:
	case <-q.Asker.Woken():
	case <-q.ctx.Done():
		leases := q.t.debug.held(func(g *coherence.Grant) bool { return g.Replica().State() == p.State && g.Shape().Overlaps(p.Shape) })
		return &fault.WaitError{For: p.String(), Leases: leases, Err: q.ctx.Err()}
	}
	return nil
}

// endWait charges a wait to the access that was held up. There may be room to spare by now.
func (q *request) endWait(p *coherence.Part, began time.Duration) {
	q.Exact = q.Purpose == coherence.ForHold
	if q.late {
		return
	}
	account := p.Memory().Ledger.Of(p.State.Buffer().Label)
	account.Add(ledger.WaitTime, int64(observe.Now()-began))
	if !q.counted {
		q.counted = true
		account.Add(ledger.Waits, 1)
	}
}

// awaitClaim waits until another process may have given up its claim on p's bytes.
func (q *request) awaitClaim(p *coherence.Part) error {
	release, err := p.KeepGuard()
	if err != nil {
		return err
	}
	defer release()
	ctx, stop := context.WithCancel(q.ctx)
	var watcher sync.WaitGroup
	defer watcher.Wait() // or the goroutine could consume a wake-up meant for q's next wait
	defer stop()
	watcher.Go(func() {
		select {
		case <-q.Asker.Woken():
			stop()
		case <-ctx.Done():
		}
	})
	switch err := p.State.Buffer().Guard.Wait(ctx, p.Claim()); {
	case q.ctx.Err() != nil:
		return &fault.WaitError{For: p.String() + ", which another process has", Err: q.ctx.Err()}
	case err != nil && ctx.Err() == nil:
		return fmt.Errorf("tracker: waiting for %s: %w", p, err)
	}
	return nil
}
