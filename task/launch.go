package task

import (
	"context"
	"errors"
	"slices"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/recycle"
	"github.com/residency/residency/region"
	"github.com/residency/residency/tracker"
)

// This file is a runner's part in a flight: it notes what the flight follows, and takes its leases.

// A launchPlan is what a runner knows of the flight that it is preparing.
type launchPlan struct {
	flight       *flight // nil until it is in the worker's window
	batch        batch   // the tasks that may share the flight, if any
	batchPause   int64   // set if the batch could not be launched
	exclusive    bool    // the runner has set window.launching
	follows      bool    // the task had predecessors when it was taken
	otherFlights bool    // the worker had other flights then
	mayYield     bool    // the task is parked, and is ready again if the window is full when it gets its leases
	mayMiss      bool    // the task may have to fetch bytes
	after        []device.Event
	inTheWay     []heldLease
	written      []bool // by operand: a predecessor writes it
	lacking      []bool // by operand: it is being fetched
	launches     []device.Launch
	args         []device.Arg // of those
}

// A heldLease is one of the leases of a flight.
type heldLease struct {
	flight *flight
	lease  int
}

// prepareLaunchLocked notes what n, which r has just taken, is to be launched behind.
//
// One runner at a time launches, so that tasks and their uploads reach the device in order. A task
// that will keep its runner waiting or copying does not keep the others out.
func (r *runner) prepareLaunchLocked(n *node, at instant) {
	w := r.worker
	r.follows, r.otherFlights, r.mayMiss = n.predecessors > 0, w.window.flights > 0, n.misses || w.hintingLocked()
	r.written = append(r.written[:0], make([]bool, len(n.operands))...)
	r.batch.gatherLocked(n)
	walk := w.rt.newWalkLocked()
	r.flight = w.newFlightLocked(n, r.followLocked(n, walk), at)
	if !n.has(privateArg) && !n.alone {
		w.window.launching, r.exclusive = true, true
	}
	for i := 1; i < len(r.batch.nodes); i++ {
		r.followLocked(r.batch.nodes[i], walk)
	}
}

// followLocked notes the last event and the leases of each flight that n follows. It returns a queue
// that ends with one of them, or nil.
//
// It marks the tasks and flights that it meets with walk, from newWalkLocked, and skips those that have
// the mark. All the tasks of a batch pass the same value. Otherwise many tasks behind many others would cost
// the product of their numbers (TestTasksBehindManyLaunchedOnes).
func (r *runner) followLocked(n *node, walk uint64) (q *queue) {
	for _, p := range n.launchedInWalkLocked(walk) {
		f := p.flight
		if f == nil { // it has landed
			r.after = append(r.after, p.event)
		}
		if f == nil || f.visit == walk {
			continue
		}
		f.visit, r.after = walk, append(r.after, f.events[len(f.events)-1]) // an earlier failure reaches the last
		if l := f.queue.launched; len(l) > 0 && l[len(l)-1] == f && (f.queue != r.worker.express() || !r.worker.yieldsToExpressLocked(n)) {
			q = f.queue
		}
		r.noteLeasesInTheWayLocked(n, f)
	}
	return q
}

// If a new flight takes more leases than this, all those of the flights that it follows end early. That is
// cheaper than comparing each with each.
const fewLeases = 64

// noteLeasesInTheWayLocked notes the leases of f that conflict with those that r will take for n and its batch.
func (r *runner) noteLeasesInTheWayLocked(n *node, f *flight) {
	note := func(lease int, held *operand) {
		if held.buffer != plainSlices && r.noteConflicts(n, held) {
			r.inTheWay, f.followed = append(r.inTheWay, heldLease{f, lease}), true
		}
	}
	for i := range f.shares {
		s := &f.shares[i]
		note(i, &operand{buffer: s.buffer, shape: region.Contiguous(s.bytes), writes: s.writes})
	}
	for i := 0; !f.sharesLeases() && i < len(f.nodes[0].operands); i++ {
		note(i, &f.nodes[0].operands[i])
	}
}

// noteConflicts reports whether an earlier flight's lease, which is for the bytes of held, may conflict with
// the shares of r's batch, or if it has none with n. If n is in no batch, it also sets r.written for each
// operand that the lease writes in full.
func (r *runner) noteConflicts(n *node, held *operand) (conflicts bool) {
	if shares := r.batch.shares; len(shares) > 0 {
		return len(shares) > fewLeases || slices.ContainsFunc(shares, func(s share) bool {
			return held.conflictsWith(s.buffer, region.Contiguous(s.bytes), s.writes)
		})
	}
	if len(n.operands) > fewLeases {
		return true
	}
	for i := range n.operands {
		if op := &n.operands[i]; held.conflictsWith(op.buffer, op.shape, op.writes) {
			conflicts = true
			r.written[i] = r.written[i] || len(r.batch.nodes) == 0 && held.writes && held.shape.Covers(op.shape)
		}
	}
	return conflicts
}

func (op *operand) conflictsWith(buffer uint64, shape region.Shape, writes bool) bool {
	return op.buffer == buffer && (op.writes || writes) && op.shape.Overlaps(shape)
}

// leaveWindowLocked gives up r's flight, which was not launched.
func (r *runner) leaveWindowLocked() {
	if r.flight != nil {
		r.flight.leaveWindowLocked()
	}
	r.endPlanLocked()
}

// endPlanLocked lets the next runner launch, and empties r's plan.
func (r *runner) endPlanLocked() {
	if r.exclusive {
		r.worker.window.launching = false
	}
	if r.batchPause > 0 {
		r.worker.window.noBatchUntil = r.flight.nodes[0].seq + r.batchPause
	}
	r.batch.letGoLocked()
	r.batch.cut(0)
	r.flight, r.exclusive, r.follows, r.batchPause = nil, false, false, 0
	r.after, r.inTheWay, r.lacking = recycle.Emptied(r.after), recycle.Emptied(r.inTheWay), r.lacking[:0]
}

// tryLaunch launches n, or returns why it would have to wait. Unless n runs alone, the
// device does the waiting for its bytes.
func (r *runner) tryLaunch(n *node) error {
	for _, held := range r.inTheWay {
		held.flight.releaseEarly(held.lease)
	}
	if r.batch.sharesLeases() {
		leases, ok := r.acquireShares()
		if ok {
			r.launch(n, leases, nil)
			return nil
		}
	}
	var leases tracker.Leases
	err := r.listAccesses(n)
	if err == nil && len(r.accesses) > 0 {
		if !n.alone {
			r.noteLacking(n)
		}
		leases, err = r.tryAcquireForFlight(!n.alone)
	}
	switch {
	case err == nil && len(r.batch.nodes) > 0:
		r.keepBatchIfAligned(leases)
	case err == nil:
	case r.otherFlights && errors.Is(err, tracker.ErrOutOfMemory) && !driverRefused(err):
		err = errNoRoom // as long as it stays ready it can be moved or overtaken
	case r.follows && mayPass(err):
		err = errAgain // while it waited, it could be in the way of a predecessor's second try
	case mustWait(err):
		return err
	}
	r.launch(n, leases, err)
	return nil
}

// mayPass reports whether a task that failed to get its bytes with err could get them
// once its predecessors have ended, by waiting or by moving.
func mayPass(err error) bool { return mustWait(err) || errors.Is(err, tracker.ErrLost) }

func (r *runner) tryAcquireForFlight(async bool) (tracker.Leases, error) {
	if len(r.accesses) > 1 || !async {
		return r.tryAcquireAll(async)
	}
	lease, err := r.worker.memory.Acquire(context.Background(), r.accesses[0].Async().Try()) // cheaper than a set
	if err != nil {
		return nil, err
	}
	return append(r.flight.one[:0], lease), nil
}

// noteLacking notes which operands of n will be fetched. Only the failure of those copies
// is n's own: the other events of its leases are those of earlier commands.
func (r *runner) noteLacking(n *node) {
	for i := range n.operands {
		op, missing := &n.operands[i], int64(0)
		if op.buffer != plainSlices && r.mayMiss && op.reads && !r.written[i] {
			missing = op.missingOn(r.worker)
		} else if op.buffer == plainSlices && op.reads {
			missing = op.shape.Size()
		}
		r.flight.fetched += missing
		r.lacking = append(r.lacking, missing > 0 || op.buffer == plainSlices)
	}
}

// launch launches n and the rest of its batch, unless taking their leases failed with err.
func (r *runner) launch(n *node, leases tracker.Leases, err error) {
	if n.alone {
		err = awaitBytes(leases, err)
	}
	if err == nil {
		err = n.storeSlots(leases)
	}
	if err == nil {
		err = r.startFlight(n)
	}
	if err == nil {
		err = r.enqueue(leases)
	}
	r.result = err
	if err != nil {
		leases.Cancel()
	} else {
		r.flight.leases, r.flight.private, r.private = leases, r.private, nil
		r.worker.leasing.Add(1)
	}
	r.dropAccesses()
}

// startFlight ends the time in which n and the rest of its batch can be cancelled, unless n has
// been, or yields.
func (r *runner) startFlight(n *node) error {
	w := r.worker
	at := w.rt.now()
	w.rt.mu.Lock()
	defer w.rt.mu.Unlock()
	if n.err != nil {
		return n.err
	}
	if n.phase == parked {
		if r.mayYield && !w.flightsAreShortLocked() {
			return errNoRoom
		}
		r.flight = w.newFlightLocked(n, nil, at)
	}
	r.flight.launched = at
	n.setPhaseLocked(started, at)
	if len(r.batch.nodes) > 0 {
		n = r.flight.startBatchLocked(&r.batch, at)
	}
	n.leaveUpcomingLocked(true)
	return nil
}

// finishLaunchLocked gives r's flight to its queue. If the launch of n failed with err, it
// gives its tasks back to the graph instead.
func (r *runner) finishLaunchLocked(n *node, err error, at instant, self *worker) {
	w, f := r.worker, r.flight
	if err == nil {
		r.endPlanLocked()
		f.takeOffLocked(at, self)
	} else {
		r.leaveWindowLocked()
		w.rt.landLocked(n, err, at, self)
		for i := 1; f != nil && i < len(f.nodes); i++ {
			w.rt.landLocked(f.nodes[i], errAgain, at, self)
		}
	}
	if self == nil {
		w.wakeRunnerLocked()
	}
}
