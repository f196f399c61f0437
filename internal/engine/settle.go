package engine

import (
	"cmp"
	"context"
	"errors"
	"math"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/engine/coherence"
	"github.com/residency/residency/internal/engine/event"
	"github.com/residency/residency/region"
)

// A pending lease settles when some call finds that its events have ended. This file looks at the
// events. coherence/settle.go has the other half.

// poll returns how u's events ended, if they have.
func poll(u *coherence.Record) (o coherence.Outcome, finished bool) {
	if u.Done != nil {
		if finished, o.Done = u.Done.Poll(); !finished {
			return o, false
		}
	}
	for _, ev := range u.Ready {
		finished, err := ev.Poll()
		if !finished {
			return o, false
		}
		o.Ready = cmp.Or(o.Ready, err)
	}
	return o, true
}

// waitFor returns how u's events ended, or the error of ctx.
func waitFor(ctx context.Context, u *coherence.Record) (o coherence.Outcome, err error) {
	if u.Done != nil {
		if o.Done, err = event.Await(ctx, u.Done); err != nil {
			return o, err
		}
	}
	for _, ev := range u.Ready {
		failure, err := event.Await(ctx, ev)
		if err != nil {
			return o, err
		}
		o.Ready = cmp.Or(o.Ready, failure)
	}
	return o, nil
}

// A PartialWrite is an event whose failure loses only some bytes of a lease.
type PartialWrite interface {
	// Spoiled returns those bytes, once the event has been seen to fail. It calls no driver.
	Spoiled() []region.Range
}

// explain adds to o why u's command was skipped, or which bytes its failure has spoiled.
func explain(u *coherence.Record, o coherence.Outcome) coherence.Outcome {
	for i := 0; i < len(u.Blamed) && o.Ready == nil && errors.Is(o.Done, device.ErrSkipped); i++ {
		_, o.Ready = u.Blamed[i].Poll()
	}
	if o.Done != nil && o.Ready == nil && u.Blamed != nil {
		if partial, ok := u.Done.(PartialWrite); ok {
			o.Spoiled = partial.Spoiled()
		}
	}
	return o
}

// apply settles u, whose events have ended.
func apply(st *coherence.State, u *coherence.Record, o coherence.Outcome) {
	if g := u.Grant(); g != nil {
		g.Replica().Memory().CheckLost()
		o = explain(u, o)
	}
	st.Settle(u, o)
}

// trySettle settles u, which is due, if its events have ended. It reports whether they have.
func trySettle(st *coherence.State, u *coherence.Record) bool {
	o, finished := poll(u)
	if finished {
		apply(st, u, o)
	}
	return finished
}

// settle waits for leases, and settles them and all that they came after, in order.
func settle(ctx context.Context, st *coherence.State, leases []*coherence.Record) error {
	// Waiting for these first keeps each of many waiters from walking all that is pending.
	for _, u := range leases {
		if len(st.Earlier(u)) > 0 {
			if _, err := waitFor(ctx, u); err != nil {
				return eventError(st, u, err)
			}
		}
	}
	for _, u := range st.Ancestry(leases) {
		if !st.Due(u) {
			continue
		}
		o, err := waitFor(ctx, u)
		if err != nil {
			return eventError(st, u, err)
		}
		apply(st, u, o)
	}
	return nil
}

func eventError(st *coherence.State, u *coherence.Record, err error) error {
	if g := u.Grant(); g != nil {
		return st.WaitError("an event on bytes "+g.Shape().String(), err)
	}
	return st.WaitError("the events of earlier leases", err)
}

// awaitLeases is settle that notes in s whether it had to wait.
func awaitLeases(ctx context.Context, st *coherence.State, leases []*coherence.Record, s *event.Stall) error {
	settleFinished(st, leases)
	if !st.AnyPending(leases) {
		return nil
	}
	s.BeginEvents()
	defer s.EndEvents()
	return settle(ctx, st, leases)
}

// maxRunning is how many unfinished leases a look passes before it stops. Events mostly end in order,
// and polling them all at each acquire would make a chain quadratic: bench/growth's TestPatterns.
const maxRunning = 4

// settleFinished is settle for the newest of leases, if their events have ended.
func settleFinished(st *coherence.State, leases []*coherence.Record) {
	if !st.AnyPending(leases) {
		return
	}
	var finished []*coherence.Record
	for i, running := len(leases)-1, 0; i >= 0 && running < maxRunning; i-- {
		if _, ok := poll(leases[i]); ok {
			finished = append(finished, leases[i])
		} else {
			running++
		}
	}
	if finished != nil {
		for _, u := range st.Ancestry(finished) {
			if st.Due(u) {
				trySettle(st, u)
			}
		}
	}
}

// settleReplica settles r's pending leases, if they have all finished.
func settleReplica(r *coherence.Replica) {
	for before := 0; ; {
		newest, pending := r.Newest()
		if pending == 0 || pending == before {
			return
		}
		before = pending
		settleFinished(r.State(), newest)
	}
}

// sweep settles st's pending leases, oldest first, until it has passed some number that have not
// ended. It reports whether it settled any.
func sweep(st *coherence.State, mayPass int) (some bool) {
	s := coherence.Sweep{State: st}
	for u, due := s.Next(); u != nil && mayPass > 0; u, due = s.Next() {
		if due && trySettle(st, u) {
			some = true
		} else {
			mayPass--
		}
	}
	return some
}

func doChores(st *coherence.State, c coherence.Chores) {
	if c.Watch.State != nil {
		trackerOf(st.Buffer()).settler.watch(c.Watch)
	}
	if c.Sweep {
		sweep(st, math.MaxInt)
		st.Swept()
	}
}
