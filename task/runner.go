package task

import (
	"context"
	"errors"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/recycle"
	"github.com/residency/residency/tracker"
)

// A runner is a goroutine that takes a worker's ready tasks and their leases. It launches
// a kernel or a copy without waiting for it, and sees any other task to its end.
type runner struct {
	worker *worker

	// The work in hand, which belongs to the goroutine.
	accesses []tracker.Access
	tried    []tracker.Access
	private  privateBuffers
	result   error
	ran      bool // a function has been called

	// Likewise, for a launch.
	flight      *flight // nil until it is in the worker's window
	hasTurn     bool    // it has set worker.launching
	follows     bool    // the task had predecessors when it was taken
	hasCompany  bool    // the worker had other flights then
	mayYield    bool    // it goes back among the ready tasks if the window is full when it gets its leases
	mayMiss     bool    // it may have to fetch bytes
	after       []device.Event
	inTheWay    []heldLease
	written     []bool // by operand: a predecessor writes it
	lacking     []bool // by operand: it is being fetched
	series      series
	seriesPause int64 // set if the series could not be launched
	launches    []device.Launch
	args        []device.Arg // of those
}

// serve starts the worker's ready tasks until the runtime is closed.
func (r *runner) serve() {
	w := r.worker
	w.rt.mu.Lock()
	defer w.rt.mu.Unlock()
	for at := w.rt.now(); ; {
		var n *node
		if n, at = w.nextTaskLocked(at); n == nil {
			return
		}
		at = r.startLocked(n, at)
	}
}

// startLocked works on n, which r has taken, and returns the time. It unlocks Runtime.mu meanwhile.
func (r *runner) startLocked(n *node, at instant) instant {
	w := r.worker
	r.prepareLocked(n, at)
	w.rt.mu.Unlock()
	kept := r.tryAndRun(n)
	w.rt.mu.Lock()
	if at = w.rt.now(); kept {
		r.finishLocked(n, at, w)
	}
	return at
}

func (r *runner) prepareLocked(n *node, at instant) {
	switch {
	case n.launches:
		r.prepareLaunchLocked(n, at)
	case n.call != nil || n.overwritesOnHost():
		n.startLocked(at)
	}
	if !n.onlyFetches() || n.hasLast || n.misses { // otherwise this runner is back sooner than another wakes
		r.worker.wakeRunnerLocked()
	}
}

// tryAndRun runs or launches n, or hands it off if it has to wait. It reports whether r kept it.
func (r *runner) tryAndRun(n *node) (kept bool) {
	if n.call != nil {
		r.callElsewhere(n)
		return false
	}
	r.worker.leasing.Add(1)
	var err error
	if n.launches {
		err = r.tryLaunch(n)
	} else {
		err = r.tryRun(n)
	}
	r.worker.leasing.Add(-1)
	switch {
	case err != nil:
		r.waitElsewhere(n, err)
	case r.evictsNext(n):
		r.evictElsewhere(n)
	default:
		return true
	}
	return false
}

// tryRun runs n, which launches nothing, or returns why it would have to wait.
func (r *runner) tryRun(n *node) error {
	var leases tracker.Leases
	err := r.listAccesses(n)
	switch {
	case err != nil || len(r.accesses) == 0:
	case len(r.accesses) == 1 && n.host == nil:
		// A set costs an allocation. One lease stays on the stack, so long as no field
		// points to it.
		lease, err := r.worker.memory.Acquire(context.Background(), r.accesses[0].Try())
		if err != nil && mustWait(err) {
			return err
		}
		if err != nil {
			r.fetch(n, nil, err)
		} else {
			r.fetch(n, tracker.Leases{lease}, nil)
		}
		return nil
	default:
		leases, err = r.tryAcquireAll(false)
	}
	if err != nil && mustWait(err) {
		return err
	}
	r.run(n, leases, err)
	return nil
}

// listAccesses lists the accesses of n, unless it already has.
func (r *runner) listAccesses(n *node) error {
	if len(r.accesses) > 0 {
		return nil
	}
	for i := range n.operands {
		switch a := &n.args[n.operands[i].arg]; {
		case n.operands[i].noLease:
		case !a.kind.private():
			r.accesses = append(r.accesses, a.access)
		default:
			b, err := newPrivateBuffer(r.worker.rt.tracker, a)
			if err != nil {
				r.dropAccesses()
				return err
			}
			r.private, r.accesses = append(r.private, b), append(r.accesses, b.access())
		}
	}
	return nil
}

// tryAcquireAll takes the leases, unless that means waiting for others to end.
func (r *runner) tryAcquireAll(async bool) (tracker.Leases, error) {
	for _, a := range r.accesses {
		if async {
			a = a.Async()
		}
		r.tried = append(r.tried, a.Try())
	}
	leases, err := r.worker.memory.AcquireAll(context.Background(), r.tried...)
	r.tried = recycle.Emptied(r.tried)
	return leases, err
}

// run runs n, which launches nothing, unless taking its leases failed with err.
func (r *runner) run(n *node, leases tracker.Leases, err error) {
	if n.host == nil {
		r.fetch(n, leases, err)
		return
	}
	if r.result = r.start(n, leases, err); r.result == nil {
		r.result = r.runOnHost(n, leases)
	}
	r.dropAccesses()
}

// fetch is run for a task that only brings its bytes to its worker.
func (r *runner) fetch(n *node, leases tracker.Leases, err error) {
	r.result = r.start(n, leases, err)
	for i := 0; r.result == nil && i < len(n.operands); i++ {
		switch op := &n.operands[i]; {
		case op.noLease:
			continue
		case op.reads:
			leases[0].Release()
		default:
			leases[0].Cancel() // nothing filled it
		}
		leases = leases[1:]
	}
	r.dropAccesses()
}

// awaitBytes returns err, or else waits for leases whose accesses the user made Async.
func awaitBytes(leases tracker.Leases, err error) error {
	for i := 0; i < len(leases) && err == nil; i++ {
		err = leases[i].Wait(context.Background())
	}
	return err
}

// start marks n as running. If it was cancelled, or taking its leases failed with err, it
// cancels them instead and returns why.
func (r *runner) start(n *node, leases tracker.Leases, err error) error {
	if err = awaitBytes(leases, err); err == nil {
		rt := r.worker.rt
		rt.mu.Lock()
		if err = n.err; err == nil {
			at := n.handle.entered[Fetching]
			if n.misses || n.interrupt != nil { // otherwise the leases were hits, and cheaper than reading the clock
				at = rt.now()
			}
			n.startLocked(at)
			n.stopRetainingLocked() // before its Last evicts
			n.leaveUpcomingLocked(true)
		}
		rt.mu.Unlock()
	}
	if err != nil {
		leases.Cancel()
	}
	return err
}

// startLocked ends the time in which n can be cancelled.
func (n *node) startLocked(at instant) {
	n.phase = started
	n.setStateLocked(Running, at)
}

// finish is finishLocked for a runner that was handed a task, and looks for no more.
func (r *runner) finish(n *node) {
	rt := r.worker.rt
	rt.mu.Lock()
	defer rt.mu.Unlock()
	r.finishLocked(n, rt.now(), nil)
}

// finishLocked gives n to its queue if it was launched, and otherwise back to the graph.
// See Runtime.advanceLocked for self.
func (r *runner) finishLocked(n *node, at instant, self *worker) {
	rt := r.worker.rt
	rt.assertLocked()
	result := r.result
	n.ran, r.result, r.ran = r.ran, nil, false
	if n.launches {
		r.finishLaunchLocked(n, result, at, self)
	} else {
		rt.landLocked(n, result, at, self)
	}
}

// mayPass reports whether a task that failed to get its bytes with err could get them
// once its predecessors have ended, by waiting or by moving.
func mayPass(err error) bool { return mustWait(err) || errors.Is(err, tracker.ErrLost) }
