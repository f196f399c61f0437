package task

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/residency/residency/internal/engine"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/recycle"
	"github.com/residency/residency/tracker"
)

// A flight is a task, or a batch of them, on a device's queue under one set of leases. It
// lands when its commands have ended.
//
// It keeps each lease until then, unless a follower needs the bytes. Ending them all at the
// launch, with ReleaseAfter, would be simpler. But then no acquire would be a hit, and an
// upload could be given the room of a kernel that has yet to run, and wait for it.
type flight struct {
	// Set by its runner before it takes off, and then immutable.
	queue *queue
	batch
	events   []device.Event // for a prefix of nodes
	lead     device.Event   // the first command of a task that has several, or nil
	refusal  error          // why the node after those was not launched
	fetches  []device.Event // of its own copies
	follows  []device.Event // of its predecessors, if it has fetches or is observed
	waits    bool           // it waits for some event
	private  privateBuffers
	bytes    int64 // under its leases
	fetched  int64 // of those, the ones that were missing
	taken    instant
	launched instant

	// Guarded by Runtime.mu.
	onLink   int64 // fetched, and what was prefetched for it
	inWindow bool
	followed bool   // a runner has noted one of its leases
	visit    uint64 // the last of graph.walks that saw it

	// mu is held while leases end, so whoever gets it finds each one held or ended.
	mu     sync.Mutex
	leases tracker.Leases
	one    [1]*tracker.Lease // their storage, if there is one

	// Owned by whoever lands it.
	results  []error // for events; nil if they all succeeded
	fetchErr error   // the first among fetches
}

// newFlightLocked puts a flight for n in w's window, for q or if that is nil for the emptiest queue.
func (w *worker) newFlightLocked(n *node, q *queue, at instant) *flight {
	if q == nil {
		q = cmp.Or(w.idleQueueLocked(n), w.emptiestQueueLocked())
	}
	if w.window.flights == 0 {
		w.load.Began(at)
	}
	w.window.flights++
	q.flights, q.priority = q.flights+1, n.priority
	if len(q.spare) == 0 {
		q.spare = append(q.spare, new(flight))
	}
	last := len(q.spare) - 1
	f := q.spare[last]
	q.spare = slices.Delete(q.spare, last, last+1)
	f.queue, f.taken, f.inWindow, f.nodes = q, at, true, append(f.nodes, n)
	return f
}

// recycleLocked keeps f, which has landed, for reuse, unless a follower or the tracker may still
// look at it.
func (f *flight) recycleLocked() {
	if q := f.queue; !f.followed && f.results == nil {
		f.cut(0)
		*f = flight{batch: f.batch, events: recycle.Emptied(f.events)}
		q.spare = append(q.spare, f)
	}
}

// takeOffLocked gives f, which has been launched, to its queue, and lets tasks follow it.
func (f *flight) takeOffLocked(at instant, self *worker) {
	q := f.queue
	q.launched = append(q.launched, f)
	q.wake.Signal()
	f.onLink = f.fetched
	for _, n := range f.nodes {
		f.onLink += n.endPrefetchLocked()
	}
	q.worker.window.countFetch(f.onLink, 1)
	for i, ev := range f.events {
		n := f.nodes[i]
		n.flight, n.event = f, ev
		switch {
		case i < len(f.events)-1 && len(n.successors) == 1 && n.successors[0].to == f.nodes[i+1]:
			n.open = true // its one successor is in f, and has no need to know
		case !n.has(copiedBackArg):
			q.worker.rt.openLocked(n, at, self)
		}
	}
}

func (f *flight) leaveWindowLocked() {
	if f.inWindow {
		f.inWindow = false
		f.queue.flights--
		f.queue.worker.window.flights--
		f.queue.worker.window.full = false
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
	first, last := cmp.Or(f.lead, f.events[0]), f.events[len(f.events)-1]
	if f.sharesLeases() && f.shares[i].writes {
		first = f.endOf(i)
		last = first
	}
	engine.ReleaseAfterAll((*engine.Lease)(leases[i]), first, last)
}

// skipped reports whether a command never ran.
func (f *flight) skipped(i int) bool {
	if f.results == nil || i == 0 && !f.waits {
		return false
	}
	err := f.results[i]
	if f.lead != nil {
		_, err = f.lead.Poll()
	}
	return errors.Is(err, device.ErrSkipped)
}

// endLeases ends the leases that f still has, as its results demand.
func (f *flight) endLeases() {
	f.mu.Lock()
	leases, n := f.leases, f.nodes[0]
	f.leases = nil
	switch {
	case f.skipped(0):
		leases.Cancel()
	case f.results != nil && f.sharesLeases():
		for i := range leases {
			f.releaseAfterEvents(leases, i)
		}
	case f.results != nil:
		failLeases(leases, cmp.Or(f.results...))
	case n.has(copiedBackArg): // nothing follows it, so nothing waits for the lock meanwhile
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
