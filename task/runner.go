package task

import (
	"context"

	"github.com/residency/residency/internal/recycle"
	"github.com/residency/residency/tracker"
)

// A runner is a goroutine that takes a worker's ready tasks and their leases. It launches
// a kernel or a copy without waiting for it, and sees any other task to its end.
type runner struct {
	worker *worker

	// The work in hand, which belongs to the goroutine.
	accesses []tracker.Access
	tried    []tracker.Access // storage for those with Try
	private  privateBuffers
	result   error
	ran      bool // a function has been called, or a Last has begun to evict
	launchPlan
}

// serve starts the worker's ready tasks until the runtime is closed. A borrower starts only those
// that a place is lent to, and returns when there is none; see limit.go.
func (w *worker) serve(borrower bool) {
	rt, r := w.rt, &runner{worker: w}
	rt.mu.Lock()
	defer rt.mu.Unlock()
	for at := rt.now(); !rt.closed; {
		var n *node
		if borrower {
			n = w.pickBorrowerLocked()
		} else {
			n = w.pickLocked(at)
		}
		if n == nil && !borrower {
			r.accesses = w.pickPrefetchLocked(r.accesses)
		}
		switch {
		case len(r.accesses) > 0:
			rt.mu.Unlock()
			r.prefetch()
			rt.mu.Lock()
			w.window.launching, at = false, rt.now()
		case n == nil && borrower:
			w.wakeRunnerLocked() // for the tasks that r has made ready
			return
		case n == nil:
			w.idle.count++
			w.idle.wake.Wait()
			w.idle.count--
			w.idle.signalled, at = false, rt.now()
		case n.err != nil:
			n.setPhaseLocked(waiting, at)
			rt.advanceLocked(n, at, w)
		case n.divertLocked(at, w):
		default:
			r.takeLocked(n, at)
			rt.mu.Unlock()
			kept := r.tryAndRun(n)
			rt.mu.Lock()
			at = rt.now()
			if kept {
				r.finishLocked(n, at, w)
			}
		}
	}
}

// takeLocked gives n, which is ready, to r.
func (r *runner) takeLocked(n *node, at instant) {
	n.setPhaseLocked(taken, at)
	switch {
	case n.launches():
		r.prepareLaunchLocked(n, at)
	case n.way() == byCall || n.overwritesOnHost():
		n.setPhaseLocked(started, at)
	}
	if n.kind != fetchKind || n.has(lastArg) || n.misses { // otherwise this runner is back sooner than another wakes
		r.worker.wakeRunnerLocked()
	}
}

// tryAndRun runs or launches n, or gives it to another goroutine if it has to wait. It reports
// whether r kept it.
func (r *runner) tryAndRun(n *node) (kept bool) {
	if n.way() == byCall {
		r.handOff(func(r *runner) { r.finish(n) })
		return false
	}
	r.worker.leasing.Add(1)
	var err error
	if n.launches() {
		err = r.tryLaunch(n)
	} else {
		err = r.tryRun(n)
	}
	r.worker.leasing.Add(-1)
	switch {
	case err != nil && n.triesElsewhere(err):
		r.dropAccesses()
		r.result = errAgain
		return true
	case err != nil:
		r.park(n, err)
	case r.evictsNext(n):
		endsSoon(r.handOff(func(r *runner) { r.finish(n) }))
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
	case len(r.accesses) == 1 && n.kind == fetchKind:
		// A set costs an allocation. One lease stays on the stack, so long as no field
		// points to it.
		lease, err := r.worker.memory.Acquire(context.Background(), r.accesses[0].Try())
		if err != nil && mustWait(err) {
			return err
		}
		r.fetch(n, tracker.Leases{lease}, err)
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
	if n.kind == fetchKind {
		r.fetch(n, leases, err)
		return
	}
	r.result = r.start(n, leases, err)
	if r.result == nil {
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

// start ends the time in which n can be cancelled. If n was cancelled, or taking its leases failed
// with err, it cancels the leases instead and returns why.
func (r *runner) start(n *node, leases tracker.Leases, err error) error {
	err = awaitBytes(leases, err)
	if err == nil {
		err = r.startUnlessFailed(n)
	}
	if err != nil {
		leases.Cancel()
	}
	return err
}

func (r *runner) startUnlessFailed(n *node) error {
	rt := r.worker.rt
	rt.mu.Lock()
	defer rt.mu.Unlock()
	switch {
	case n.err != nil:
		return n.err
	case n.phase == started: // see overwritesOnHost
	case n.misses || n.phase == parked:
		n.setPhaseLocked(started, rt.now())
	default: // the leases were hits, and cheaper than reading the clock
		n.setPhaseLocked(started, n.handle.entered[Fetching])
	}
	n.unmarkLocked(true) // before its Last evicts
	n.leaveUpcomingLocked(true)
	return nil
}

// finishLocked gives n to its queue if it was launched, and otherwise back to the graph.
// See Runtime.advanceLocked for self.
func (r *runner) finishLocked(n *node, at instant, self *worker) {
	result := r.result
	n.ran, r.result, r.ran = r.ran, nil, false
	if n.launches() {
		r.finishLaunchLocked(n, result, at, self)
	} else {
		r.worker.rt.landLocked(n, result, at, self)
	}
}
