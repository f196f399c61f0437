package task

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/residency/residency/internal/engine"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/recycle"
	"github.com/residency/residency/tracker"
)

// A flight is a task, or a chain of them, on a device's queue under one set of leases. It
// lands when its commands have ended.
//
// It keeps each lease until then, unless a follower needs the bytes. Ending them all at the
// launch, with ReleaseAfter, would be simpler. But then no acquire would be a hit, and an
// upload could be given the room of a kernel that has yet to run, and wait for it.
type flight struct {
	// Set by its runner before it takes off, and then immutable.
	queue     *queue
	nodes     []*node
	sets      []seriesSet    // one for each lease, if it is a series
	uses      []seriesUse    // of that series
	events    []device.Event // for a prefix of nodes
	refusal   error          // why the node after those was not launched
	fetches   []device.Event // of its own copies
	follows   []device.Event // of its predecessors, if it has fetches or is observed
	shareable bool           // its leases suit any task on the same bytes
	waits     bool           // it waits for some event
	private   privateBuffers
	bytes     int64 // under its leases
	fetched   int64 // of those, the ones that were missing
	taken     instant
	launched  instant

	// Guarded by Runtime.mu.
	next     *flight // on its queue
	inWindow bool
	followed bool // a runner has noted one of its leases

	// mu is held while leases end, so whoever gets it finds each one held or ended.
	mu     sync.Mutex
	leases tracker.Leases
	one    [1]*tracker.Lease // their storage, if there is one

	// Owned by whoever lands it.
	results  []error // for events; nil if they all succeeded
	fetchErr error   // the first among fetches
}

// newFlightLocked reuses a flight if it can.
func (q *queue) newFlightLocked(n *node, at instant) *flight {
	f := q.spare
	if f == nil {
		f = new(flight)
	} else {
		q.spare, f.next = f.next, nil
	}
	f.queue, f.taken, f.inWindow, f.nodes = q, at, true, append(f.nodes, n)
	return f
}

// recycleLocked keeps f, which has landed, for reuse, unless a follower or the tracker may still
// look at it.
func (f *flight) recycleLocked() {
	if q := f.queue; !f.followed && f.results == nil {
		*f = flight{nodes: recycle.Emptied(f.nodes), events: recycle.Emptied(f.events), next: q.spare}
		q.spare = f
	}
}

// A queue is a device's queue, and the goroutine that lands its flights.
type queue struct {
	// Immutable.
	worker *worker
	native device.Queue

	// Guarded by Runtime.mu.
	first, last *flight // launched, and not yet landed
	flights     int     // those, and the others of the worker's window that were given this queue
	spare       *flight // a list
	wake        sync.Cond

	lastEnd instant // of a flight; owned by the goroutine
}

func (w *worker) emptiestQueueLocked() *queue {
	best := w.queues[0]
	for _, q := range w.queues[1:] {
		if q.flights < best.flights {
			best = q
		}
	}
	return best
}

// takeOffLocked gives f, which has been launched, to its queue, and lets tasks follow it.
func (f *flight) takeOffLocked(at instant, self *worker) {
	q := f.queue
	if q.last == nil {
		q.first = f
		q.wake.Signal()
	} else {
		q.last.next = f
	}
	q.last = f
	q.worker.fetching, q.worker.lastLaunched = q.worker.fetching+f.fetched, f.nodes[len(f.events)-1]
	for i, ev := range f.events {
		n := f.nodes[i]
		switch n.flight, n.event = f, ev; {
		case i < len(f.events)-1 && len(n.successors) == 1:
			n.open = true // its one successor is in f, and has no need to know
		case !n.copiesBack:
			q.worker.rt.openLocked(n, at, self)
		}
	}
}

func (f *flight) leaveWindowLocked() {
	if f.inWindow {
		f.inWindow = false
		f.queue.flights--
		f.queue.worker.flights--
		f.queue.worker.full = false
	}
}

// releaseEarly ends one lease, if f still has it, and leaves the order to the device.
func (f *flight) releaseEarly(lease int) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.leases != nil && f.leases[lease].Size() > 0 {
		f.releaseAfterEvents(f.leases, lease)
	}
}

// releaseAfterEvents ends one of f's leases, whose effect the tracker then takes from f's events.
func (f *flight) releaseAfterEvents(leases tracker.Leases, i int) {
	first, last := f.events[0], f.events[len(f.events)-1]
	if f.sets != nil && f.sets[i].writes {
		first = f.endOf(i)
		last = first
	}
	engine.ReleaseAfterAll((*engine.Lease)(leases[i]), first, last)
}

// serve lands q's flights until the runtime is closed.
func (q *queue) serve() {
	rt := q.worker.rt
	rt.mu.Lock()
	defer rt.mu.Unlock()
	for !rt.closed {
		f := q.first
		if f == nil {
			q.wake.Wait()
			continue
		}
		rt.mu.Unlock()
		times := f.await()
		slow := f.nodes[0].hasPrivate || f.nodes[0].hasLast // then it is alone in its flight
		if !slow {
			f.endLeases()
		}
		rt.mu.Lock()
		if q.first, f.next = f.next, nil; q.first == nil {
			q.last = nil
		}
		q.worker.fetching -= f.fetched
		if f.measureLocked(times); slow {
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
	var waited bool
	if waited, f.fetchErr = outlast(f.fetches); waited {
		t.fetched = rt.now()
	}
	t.began = max(f.launched, q.lastEnd, t.fetched)
	waited, earlier := outlast(f.follows)
	if waited {
		t.began = rt.now()
	}
	if earlier != nil {
		f.fetchErr = nil // it may be that one's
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
	if q.lastEnd = t.ended; engineOf(rt.tracker).Observers().Any() {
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

// skipped reports whether a command never ran.
func (f *flight) skipped(i int) bool {
	return f.results != nil && (i > 0 || f.waits) && errors.Is(f.results[i], device.ErrSkipped)
}

// endLeases ends the leases that f still has, as its results demand.
func (f *flight) endLeases() {
	f.mu.Lock()
	leases, n := f.leases, f.nodes[0]
	switch f.leases = nil; {
	case f.skipped(0):
		leases.Cancel()
	case f.results != nil && f.sets != nil:
		for i := range leases {
			f.releaseAfterEvents(leases, i)
		}
	case f.results != nil:
		failLeases(leases, cmp.Or(f.results...))
	case n.copiesBack: // nothing follows it, so nothing waits for the lock meanwhile
		if err := f.private.releaseAndCopyBack(n, leases); err != nil {
			f.results = []error{fmt.Errorf("copying its outputs back: %w", err)}
			f.waits = false
		}
	default:
		leases.Release()
	}
	f.mu.Unlock()
	f.private.end()
	f.queue.worker.leasing.Add(-1)
}

// landSlowly lands a flight whose end may wait: for downloads, a teardown or a user's lease.
func (f *flight) landSlowly() {
	w, n := f.queue.worker, f.nodes[0]
	rt := w.rt
	if f.endLeases(); n.hasLast && f.results == nil {
		rt.mu.Lock()
		n.stopRetainingLocked()
		rt.mu.Unlock()
		// A short wait lets the next task use the room that n frees.
		timer := time.AfterFunc(briefWait, func() {
			rt.mu.Lock()
			defer rt.mu.Unlock()
			if f.inWindow {
				n.setStageLocked(noStage)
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

// measureLocked updates the estimates. A kernel's time is counted from the landing before
// it, so kernels that share the device share its time.
func (f *flight) measureLocked(t flightTimes) {
	w := f.queue.worker
	if t.fetched > 0 && f.fetched > 0 && f.results == nil {
		w.rt.link.observeLocked(f.fetched, time.Duration(t.fetched-max(f.taken, w.lastFetched)))
		w.lastFetched = max(w.lastFetched, t.fetched)
	}
	each := time.Duration(max(t.ended-max(t.began, w.busySince), 0)) / time.Duration(len(f.events))
	w.busySince = max(w.busySince, t.ended)
	var previous *timing
	for _, n := range f.nodes[:len(f.events)] {
		if n.timing != previous && n.timing != nil && f.results == nil {
			n.timing.observeLocked(w, each)
		}
		previous = n.timing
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
	w.askForWorkLocked()
}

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
	case i == 0 && f.fetchErr != nil && !mayPass(f.fetchErr):
		return f.fetchErr
	}
	return errAgain
}
