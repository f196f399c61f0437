package task

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/engine/fault"
	"github.com/residency/residency/task/internal/estimate"
)

// This file waits for flights, and lands them.

// A queue is a device's queue, and the goroutine that lands its flights.
type queue struct {
	// Immutable.
	worker *worker
	native device.Queue

	// Guarded by Runtime.mu.
	launched []*flight // and not yet landed, oldest first
	flights  int       // those, and the others of the worker's window that were given this queue
	priority int       // of the latest of those
	spare    []*flight // for reuse
	wake     sync.Cond

	lastEnd instant // of a flight; owned by the goroutine
}

// express returns the queue that only urgent tasks take. The others may all be waiting for uploads.
func (w *worker) express() *queue { return w.queues[len(w.queues)-1] }

// idleQueueLocked returns a queue with no flight that n may take, or nil.
func (w *worker) idleQueueLocked(n *node) *queue {
	if q := w.emptiestQueueLocked(); q.flights == 0 {
		return q
	}
	if w.express().flights == 0 && w.isUrgentLocked(n) {
		return w.express()
	}
	return nil
}

// isUrgentLocked reports whether n has a higher priority than some task that w has launched.
func (w *worker) isUrgentLocked(n *node) bool {
	return w.rt.priorities.differ && slices.ContainsFunc(w.queues, func(q *queue) bool { return q.flights > 0 && q.priority < n.priority })
}

// yieldsToExpressLocked reports whether a more urgent task than n is on the express queue. More launches
// would then get in between that one and its successors.
func (w *worker) yieldsToExpressLocked(n *node) bool {
	return w.express().flights > 0 && w.express().priority > n.priority
}

func (w *worker) emptiestQueueLocked() *queue {
	best := w.queues[0]
	for _, q := range w.queues[1:w.rt.config.Queues] {
		if q.flights < best.flights {
			best = q
		}
	}
	return best
}

// serve lands q's flights until the runtime is closed.
func (q *queue) serve() {
	rt := q.worker.rt
	rt.mu.Lock()
	defer rt.mu.Unlock()
	for !rt.closed {
		if len(q.launched) == 0 {
			q.wake.Wait()
			continue
		}
		f := q.launched[0]
		rt.mu.Unlock()
		times := f.await()
		slow := f.nodes[0].has(privateArg | lastArg) // then it is alone in its flight
		if !slow {
			f.endLeases()
		}
		rt.mu.Lock()
		q.launched = slices.Delete(q.launched, 0, 1)
		q.worker.window.countFetch(f.onLink, -1)
		f.measureLocked(times)
		if slow {
			rt.goroutines.Go(f.landSlowly)
		} else {
			f.landLocked(times.ended)
			f.recycleLocked()
		}
	}
}

// flightTimes are when a flight's phases ended, as far as its queue saw.
type flightTimes struct {
	fetched      instant // zero unless the queue had to wait for that
	began, ended instant // of its commands
}

// await waits for f's commands, and sets its results.
func (f *flight) await() (t flightTimes) {
	q, rt := f.queue, f.queue.worker.rt
	waited, fetchErr := outlast(f.fetches)
	if waited {
		t.fetched = rt.now()
	}
	t.began = max(f.launched, q.lastEnd, t.fetched)
	waited, earlier := outlast(f.follows)
	if waited {
		t.began = rt.now()
	}
	if earlier == nil { // else the fetch may have failed only because a predecessor did
		f.fetchErr = fetchErr
	}
	// The queue runs in order, so waiting for the last event first sleeps only once.
	ctx, last := context.Background(), len(f.events)-1
	if err := f.events[last].Wait(ctx); err != nil { // an earlier failure reaches the last
		f.results = make([]error, len(f.events))
		for i, ev := range f.events {
			f.results[i] = ev.Wait(ctx)
		}
	}
	t.ended = rt.now()
	q.lastEnd = t.ended
	if engineOf(rt.tracker).Observers().Any() {
		f.tellObservers(t)
	}
	return t
}

// outlast waits for all of events. It reports whether it had to, and the first error.
func outlast(events []device.Event) (waited bool, first error) {
	for _, ev := range events {
		done, err := ev.Poll()
		if !done {
			waited, err = true, ev.Wait(context.Background())
		}
		first = cmp.Or(first, err)
	}
	return waited, first
}

// landSlowly lands a flight whose end may wait: for downloads, a teardown or a user's lease.
func (f *flight) landSlowly() {
	w, n := f.queue.worker, f.nodes[0]
	rt := w.rt
	f.endLeases()
	if n.has(lastArg) && f.results == nil {
		rt.mu.Lock()
		n.unmarkBackLocked(rt.newWalkLocked())
		rt.mu.Unlock()
		// The flight keeps its place in the window for briefWait, so that the next task can use the
		// room that n frees. After that, a user's lease must hold up no launch.
		timer := time.AfterFunc(briefWait, func() {
			rt.mu.Lock()
			defer rt.mu.Unlock()
			if f.inWindow {
				n.load.SetStage(estimate.Idle)
				f.leaveWindowLocked()
				w.wakeRunnerLocked()
			}
		})
		_ = n.evictLast() // it fails no task that has a kernel
		timer.Stop()
	}
	rt.mu.Lock()
	defer rt.mu.Unlock()
	f.landLocked(rt.now())
}

// measureLocked updates the estimates. The kernels of a batch share its time evenly.
func (f *flight) measureLocked(t flightTimes) {
	load := f.queue.worker.load
	each := load.Ended(t.began, t.ended) / time.Duration(len(f.events))
	if f.results != nil {
		return
	}
	if t.fetched > 0 && f.fetched > 0 {
		load.Fetched(f.fetched, f.taken, t.fetched)
	}
	var previous *estimate.Timing
	for _, n := range f.nodes[:len(f.events)] {
		if timing := n.load.Timing; timing != previous {
			timing.Observe(load, each)
			previous = timing
		}
	}
}

// landLocked gives f's tasks back to the graph.
func (f *flight) landLocked(at instant) {
	w := f.queue.worker
	w.rt.landings.Add(1)
	f.leaveWindowLocked()
	for i, n := range f.nodes {
		n.flight, n.ran = nil, i < len(f.events) && !f.skipped(i)
		w.rt.landLocked(n, f.resultOf(i), at, w)
	}
	w.wakeRunnerLocked()
	w.askForWorkLocked(at)
}

// resultOf returns the result of one task of f, which has landed.
func (f *flight) resultOf(i int) error {
	switch {
	case i == len(f.events):
		return f.refusal
	case i > len(f.events):
		return errAgain
	case f.results == nil:
		return nil
	case !f.skipped(i):
		return f.results[i]
	case i == 0 && f.fetchErr != nil && !mayPass(f.fetchErr) && !errors.Is(f.fetchErr, fault.ErrBrokenPromise):
		return f.fetchErr
	}
	return errAgain
}
