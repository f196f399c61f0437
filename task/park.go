package task

import (
	"context"
	"errors"
	"time"

	"github.com/residency/residency/internal/engine"

	"github.com/residency/residency/tracker"
)

// A user's lease or teardown can hold a task up for as long as the user likes. So
// a task that has to wait for those is parked: it gets a goroutine of its own, and the worker's
// runners go on to other tasks.

// briefWait is how long a runner waits for such a goroutine, in case the next task can use the room
// that it frees. With no bound, a user's lease would hold up every task
// (TestLastUnderReadLeasesHoldsUpNoOtherTask, TestTasksThatWaitForRoomHoldUpNoOtherTask).
const briefWait = 2 * time.Millisecond

// mustWait reports whether a Try that failed with err is worth waiting for.
func mustWait(err error) bool {
	return errors.Is(err, tracker.ErrBusy) || errors.Is(err, tracker.ErrOutOfMemory) || errors.Is(err, tracker.ErrClosed)
}

// handOff gives r's work in hand to a new runner, and calls f with
// that on a new goroutine. The channel is closed when f has returned.
func (r *runner) handOff(f func(*runner)) <-chan struct{} {
	other, done := *r, make(chan struct{})
	*r = runner{worker: r.worker}
	r.worker.rt.goroutines.Go(func() {
		defer close(done)
		f(&other)
	})
	return done
}

// park hands off n, whose Try failed with err.
func (r *runner) park(n *node, err error) {
	ctx, cancel := context.WithCancel(context.Background())
	r.worker.rt.mu.Lock()
	// The end of one lease may free any number of tasks, and the window must hold for them too.
	// A task yields only after its first wait, so it cannot starve.
	r.mayYield = n.interrupt == nil && errors.Is(err, tracker.ErrBusy)
	n.interrupt, n.alone = cancel, true
	if n.err != nil {
		cancel()
	}
	if n.phase == taken { // else it has started already; see overwritesOnHost
		n.setPhaseLocked(parked, 0)
	}
	r.leaveWindowLocked()
	r.worker.wakeRunnerLocked()
	r.worker.rt.mu.Unlock()
	done := r.handOff(func(r *runner) {
		defer cancel()
		r.waitAndRun(ctx, n, err)
	})
	// Room usually comes from the worker's other tasks. Going on while they run would
	// only start every ready task, and make each of them wait too.
	if errors.Is(err, tracker.ErrOutOfMemory) {
		for !endsSoon(done) && r.worker.leasing.Load() > 0 {
			continue
		}
	}
}

// endsSoon reports whether done is closed within briefWait.
func endsSoon(done <-chan struct{}) bool {
	select {
	case <-done:
		return true
	case <-time.After(briefWait):
		return false
	}
}

// waitAndRun takes n, whose Try failed with err, to its end.
func (r *runner) waitAndRun(ctx context.Context, n *node, err error) {
	if errors.Is(err, tracker.ErrOutOfMemory) {
		n.setHoldUp(forRoom)
	} else {
		n.setHoldUp(forLease)
	}
	var leases tracker.Leases
	err = n.outlastTeardowns(ctx, func() (err error) {
		if err := r.listAccesses(n); err != nil {
			return err
		}
		leases, err = r.worker.memory.AcquireAll(ctx, r.accesses...)
		return err
	})
	n.setHoldUp(notHeldUp)
	r.worker.leasing.Add(1)
	if n.launches() {
		r.launch(n, leases, err)
	} else {
		r.run(n, leases, err)
	}
	r.worker.leasing.Add(-1)
	r.finish(n)
}

// outlastTeardowns returns the result of call, which uses n's buffers. A teardown of one of them
// fails the call only if the teardown succeeds.
func (n *node) outlastTeardowns(ctx context.Context, call func() error) error {
	var buffers []uint64
	for i := range n.operands {
		if op := &n.operands[i]; op.buffer != plainSlices && (!op.noLease || n.way() == byCall) {
			buffers = append(buffers, op.buffer)
		}
	}
	return (*engine.Memory)(n.worker.memory).OutlastTeardowns(ctx, buffers, call)
}

// evictsNext reports whether n, which launches nothing, has succeeded under its leases and has a Last.
func (r *runner) evictsNext(n *node) bool { return n.has(lastArg) && !n.launches() && r.result == nil }

// finish does what is left of n and may wait for users' leases, on a goroutine that was handed it.
func (r *runner) finish(n *node) {
	rt, ctx := r.worker.rt, context.Background()
	switch {
	case n.way() == byCall:
		n.setHoldUp(forLease)
		r.result = n.outlastTeardowns(ctx, func() error { return n.call(ctx) })
	case r.evictsNext(n):
		r.ran, r.result = true, n.evictLast()
	}
	rt.mu.Lock()
	defer rt.mu.Unlock()
	r.finishLocked(n, rt.now(), nil)
}
