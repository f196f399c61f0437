package task

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/hook"
	"github.com/residency/residency/internal/recycle"
	"github.com/residency/residency/region"
	"github.com/residency/residency/tracker"
)

// This file is a runner's part in a flight, up to its launch.

// A heldLease is one of the leases of a flight.
type heldLease struct {
	flight *flight
	lease  int
}

// prepareLaunchLocked notes what n, which r has just taken, is to be launched behind.
//
// One runner at a time has the turn to launch, so that tasks and their uploads reach the
// device in order. A task that will keep its runner waiting or copying goes without.
func (r *runner) prepareLaunchLocked(n *node, at instant) {
	w := r.worker
	r.follows, r.hasCompany, r.mayMiss = n.predecessors > 0, w.flights > 0, n.misses || w.hintingLocked()
	r.written = append(r.written[:0], make([]bool, len(n.operands))...)
	r.enterWindowLocked(n, r.followLocked(n), at)
	if !n.hasPrivate && !n.alone {
		w.launching, r.hasTurn = true, true
	}
	r.gatherSeriesLocked(n)
	for i := 1; i < len(r.series.nodes); i++ {
		r.followLocked(r.series.nodes[i])
	}
}

// followLocked notes the events and the leases of the launched tasks that n follows. It
// returns a queue that ends with one of them, or nil.
func (r *runner) followLocked(n *node) (q *queue) {
	var previous *flight
	for _, p := range n.launchedBeforeLocked() {
		f := p.flight
		if r.after = append(r.after, p.event); f == nil || f == previous { // nil once it has landed
			continue
		}
		if previous = f; f.queue.last == f {
			q = f.queue
		}
		for i := range f.sets {
			set := &f.sets[i]
			r.noteIfInTheWay(n, heldLease{f, i}, &operand{buffer: set.buffer, shape: region.Contiguous(set.bytes), writes: set.writes})
		}
		for i := 0; f.sets == nil && i < len(p.operands); i++ {
			r.noteIfInTheWay(n, heldLease{f, i}, &p.operands[i])
		}
	}
	return q
}

// noteIfInTheWay notes a lease, which is for held, if it conflicts with n.
func (r *runner) noteIfInTheWay(n *node, lease heldLease, held *operand) {
	const few = 64 // with more, ending a lease early is cheaper than comparing it
	conflicts := len(n.operands) > few
	for i := 0; len(n.operands) <= few && i < len(n.operands); i++ {
		if op := &n.operands[i]; op.buffer == held.buffer && (op.writes || held.writes) && op.shape.Overlaps(held.shape) {
			if conflicts = true; len(r.series.nodes) == 0 && held.writes && held.shape.Covers(op.shape) {
				r.written[i] = true
			}
		}
	}
	if conflicts && held.buffer != plainSlices {
		r.inTheWay, lease.flight.followed = append(r.inTheWay, lease), true
	}
}

// enterWindowLocked makes a flight for n on q, or if that is nil on the emptiest queue.
func (r *runner) enterWindowLocked(n *node, q *queue, at instant) {
	w := r.worker
	if q == nil {
		q = w.emptiestQueueLocked()
	}
	if w.flights++; w.flights == 1 {
		w.busySince = at
	}
	q.flights++
	r.flight = q.newFlightLocked(n, at)
	n.setStageLocked(activeStage)
}

// leaveWindowLocked gives up r's turn and its flight, which was not launched.
func (r *runner) leaveWindowLocked() {
	if r.flight != nil {
		r.flight.leaveWindowLocked()
	}
	r.endTurnLocked()
}

func (r *runner) endTurnLocked() {
	if r.hasTurn {
		r.worker.launching = false
	}
	if r.seriesPause > 0 {
		r.worker.noSeriesUntil = r.flight.nodes[0].seq + r.seriesPause
	}
	r.series.cut(0)
	r.flight, r.hasTurn, r.follows, r.seriesPause = nil, false, false, 0
	r.after, r.inTheWay, r.lacking = recycle.Emptied(r.after), recycle.Emptied(r.inTheWay), r.lacking[:0]
}

// tryLaunch launches n, or returns why it would have to wait. Unless n runs alone, the
// device does the waiting for its bytes.
func (r *runner) tryLaunch(n *node) error {
	for _, held := range r.inTheWay {
		held.flight.releaseEarly(held.lease)
	}
	if len(r.series.nodes) > 1 {
		if leases := r.acquireSeries(); leases != nil {
			r.launch(n, leases, nil)
			return nil
		}
	}
	r.series.cut(0)
	var leases tracker.Leases
	err := r.listAccesses(n)
	if err == nil && len(r.accesses) > 0 {
		if !n.alone {
			r.noteLacking(n)
		}
		leases, err = r.tryAcquireForFlight(!n.alone)
	}
	switch {
	case err != nil && r.hasCompany && errors.Is(err, tracker.ErrOutOfMemory) && !driverRefused(err):
		err = errNoRoom // as long as it stays ready it can be moved or overtaken
	case err != nil && r.follows && mayPass(err):
		err = errAgain // while it waited, it could be in the way of a predecessor's second try
	case err != nil && mustWait(err):
		return err
	}
	r.launch(n, leases, err)
	return nil
}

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

// launch launches n and the tasks that can share its leases, unless taking those failed
// with err.
func (r *runner) launch(n *node, leases tracker.Leases, err error) {
	if n.alone {
		err = awaitBytes(leases, err)
	}
	if err == nil {
		err = r.startFlight(n, leases)
	}
	if err == nil {
		if r.worker.rt.debugging {
			r.flight.nameLeases(leases)
		}
		err = r.enqueueFlight(leases)
	}
	if r.result = err; err != nil {
		leases.Cancel()
	} else {
		r.flight.leases, r.flight.private, r.private = leases, r.private, nil
		r.worker.leasing.Add(1)
	}
	r.dropAccesses()
}

// startFlight marks n as running, unless it was cancelled or yields. It adds to the flight the
// tasks that can share n's leases.
func (r *runner) startFlight(n *node, leases tracker.Leases) error {
	shares := len(r.series.nodes) == 0 && r.shareable(n, leases)
	rt := r.worker.rt
	at := rt.now()
	rt.mu.Lock()
	defer rt.mu.Unlock()
	if n.err != nil {
		return n.err
	}
	if r.flight == nil { // it was handed off
		if r.mayYield && !r.worker.admitsLocked(n) {
			return errNoRoom
		}
		r.enterWindowLocked(n, nil, at)
	}
	r.flight.launched = at
	r.flight.shareable = shares
	if n.startLocked(at); shares {
		n = r.flight.addChainLocked(at)
	} else if len(r.series.nodes) > 0 {
		n = r.startSeriesLocked(at)
	}
	n.leaveUpcomingLocked(true)
	return nil
}

// enqueueFlight puts the commands of r's flight on its queue. It returns an error only if
// it queued none.
func (r *runner) enqueueFlight(leases tracker.Leases) error {
	f, hooks := r.flight, hook.Open(r.worker.rt.tracker)
	predecessors := len(r.after)
	var previous []device.Event
	for i, lease := range leases {
		if events := lease.Events(); len(events) > 0 {
			if len(previous) != len(events) || &previous[0] != &events[0] { // leases that overlap share theirs
				r.after, previous = hooks.AppendEvents(r.after, lease), events
			}
			if i < len(r.lacking) && r.lacking[i] {
				f.fetches = append(f.fetches, events...)
			}
		}
		f.bytes += lease.Size()
	}
	if len(f.fetches) > 0 || r.worker.rt.observers.Any() {
		f.follows = slices.Clone(r.after[:predecessors])
	}
	for i, ev := range r.after {
		if end, ok := ev.(*seriesEnd); ok {
			r.after[i] = end.last() // which the device can wait for
		}
	}
	after := slices.Compact(r.after)
	f.waits = len(after) > 0
	return r.enqueueAll(leases, after)
}

// enqueueAll is enqueueFlight once the events that the first command follows are known.
func (r *runner) enqueueAll(leases tracker.Leases, after []device.Event) error {
	f := r.flight
	if f.nodes[0].copies {
		ev, err := enqueueCopy(f.queue.native, leases, after)
		if err == nil {
			f.events = append(f.events, ev)
		}
		return err
	}
	defer func() { r.launches, r.args = recycle.Emptied(r.launches), recycle.Emptied(r.args) }()
	if err := r.listLaunches(leases); err != nil {
		return err
	}
	var err error
	r.launches[0].After, f.events = after, slices.Grow(f.events, len(f.nodes))
	if q, ok := f.queue.native.(hook.ChainQueue); ok && len(r.launches) > 1 {
		f.events, err = q.LaunchChain(f.events, r.launches)
	}
	for i := len(f.events); i < len(r.launches) && err == nil; i++ {
		if i > 0 {
			r.launches[i].After = f.events[i-1:] // so that it is skipped if that one fails
		}
		var ev device.Event
		if ev, err = f.queue.native.Launch(r.launches[i]); err == nil {
			f.events = append(f.events, ev)
		}
	}
	if len(f.events) == 0 {
		return err
	}
	f.refusal = err
	return nil
}

// listLaunches describes the launch of each task of r's flight, less its After.
func (r *runner) listLaunches(leases tracker.Leases) error {
	operand := 0
	for _, n := range r.flight.nodes {
		if r.flight.sets == nil {
			operand = 0 // the tasks of a chain have the same ones
		}
		first := len(r.args)
		for i := range n.args {
			var arg device.Arg
			switch a := &n.args[i]; a.kind {
			case emptyArg: // a null pointer
			case valueArg:
				arg.Value, arg.Type = a.host, a.given().Type
			case localArg:
				arg.Local = a.n
			case originArg, strideArg:
				v, err := n.layout(a, leases)
				if err != nil {
					return err
				}
				arg = device.Value(v)
			default:
				arg = r.argFor(operand, leases)
				operand++
			}
			r.args = append(r.args, arg)
		}
		r.launches = append(r.launches, device.Launch{Kernel: n.built.kernel, Global: n.global, Local: n.local, Offset: n.offset, Args: r.args[first:]})
	}
	return nil
}

func (r *runner) argFor(operand int, leases tracker.Leases) device.Arg {
	if r.flight.sets != nil {
		return r.series.arg(operand, leases)
	}
	return leases[operand].Arg()
}

// layout returns the value of a Stride or an Origin of n.
func (n *node) layout(a *Arg, leases tracker.Leases) (int64, error) {
	lease := leases[n.operandOf(a.n)]
	if a.kind == originArg {
		if lease.Mem() == nil { // on the host, the pointer is to the lowest byte
			return lease.Origin(), nil
		}
		return lease.Offset() - lease.Arg().Offset + lease.Origin(), nil
	}
	switch strides := lease.Strides(); {
	case int(a.dim) < len(strides):
		return strides[a.dim], nil
	case strides != nil: // an empty lease has no layout
		return 0, fmt.Errorf("argument %d has no dimension %d: %w", a.n, a.dim, ErrInvalid)
	}
	return 0, nil
}

// finishLaunchLocked gives r's flight to its queue. If the launch of n failed with err, it
// gives its tasks back to the graph instead.
func (r *runner) finishLaunchLocked(n *node, err error, at instant, self *worker) {
	w, f := r.worker, r.flight
	if err == nil {
		r.endTurnLocked()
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
