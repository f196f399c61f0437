package task

import (
	"errors"
	"fmt"
)

// This file takes a node from one phase to the next.

// advanceLocked takes n as far as its predecessors allow, and so on with the nodes that
// this frees. The caller, if it is a runner about to look for work, passes its worker as
// self to spare a wake-up.
func (rt *Runtime) advanceLocked(n *node, at instant, self *worker) {
	rt.assertLocked()
	if !rt.stepLocked(n, at, self) {
		return
	}
	for todo := []*node{n}; len(todo) > 0; {
		n, todo = todo[len(todo)-1], todo[:len(todo)-1]
		if n.result != nil {
			rt.failWithResultLocked(n)
		}
		for _, e := range n.successors {
			if e.to.predecessors--; n.open {
				e.to.dropBehindLocked(n)
			}
		}
		for _, e := range n.successors {
			if rt.stepLocked(e.to, at, self) {
				todo = append(todo, e.to)
			}
		}
		rt.removeLocked(n, at)
	}
}

// stepLocked looks at n after a change to it or to its predecessors. It reports, once,
// that n is to leave the graph.
func (rt *Runtime) stepLocked(n *node, at instant, self *worker) (leaves bool) {
	free := n.predecessors == 0
	switch {
	case n.phase == ready && free && n.readyIn == &n.worker.following:
		n.worker.unreadyLocked(n)
		n.worker.makeReadyLocked(n, n.handle.entered[Ready], self)
	case n.phase != waiting && n.phase != landed:
	case n.phase == landed || n.err != nil || n.isJoin():
		if free {
			n.phase = leaving
		} else if n.isJoin() && n.err == nil && !n.open && n.allLaunched() {
			n.describeJoinLocked()
			rt.openLocked(n, at, self)
		}
		return free
	case n.allLaunched():
		rt.settleLocked(n, at)
		if n.err != nil { // the policy is at fault
			return rt.stepLocked(n, at, self)
		}
		if free || n.canFollowLocked() {
			n.worker.makeReadyLocked(n, at, self)
		}
	}
	return false
}

// These are the results of a task that has not run, and is to be tried again.
var (
	errAgain  = errors.New("task: try again alone")
	errNoRoom = errors.New("task: try again when a flight has landed")
)

// landLocked gives n, which a runner or a queue has had, back to the graph with its result.
func (rt *Runtime) landLocked(n *node, result error, at instant, self *worker) {
	rt.assertLocked()
	if result != errAgain && result != errNoRoom { //nolint:errorlint // they are never wrapped
		n.setStageLocked(noStage)
		n.phase, n.result = landed, result
		rt.advanceLocked(n, at, self)
		return
	}
	n.closeLocked()
	n.setStageLocked(placedStage)
	n.phase, n.flight, n.event = waiting, nil, nil
	if errors.Is(result, errAgain) {
		n.alone, n.movable = true, false
	} else {
		n.worker.full = n.worker.flights > 0
	}
	if n.handle.State() < Done {
		n.handle.state.Store(uint32(Waiting))
	}
	if n.err != nil {
		n.endFailedLocked(at)
	} else if n.group != nil && n.group.canceled {
		rt.failLocked(n, ErrCanceled)
	}
	rt.advanceLocked(n, at, self)
}

func (rt *Runtime) failWithResultLocked(n *node) {
	switch partner, ok := n.result.(partnerError); { //nolint:errorlint // it is never wrapped
	case ok:
		rt.failLocked(n, partner.error)
	case n.kernel.program != nil:
		rt.blameLocked(n, &kernelError{n.kernel.name, n.worker.memory.String(), n.worker.info.Name, n.result})
	default:
		rt.blameLocked(n, fmt.Errorf("task: %v: %w", n, n.result))
	}
}

// blameLocked is failLocked for an error that starts at n.
func (rt *Runtime) blameLocked(n *node, err error) {
	if n.err == nil {
		rt.failLocked(n, rt.failures.add(err, n.group))
	}
}

// failLocked gives err to n, and ErrDependency to all that depend on it. Their handles
// end now, but the nodes leave the graph only in their turn.
func (rt *Runtime) failLocked(n *node, err error) {
	rt.assertLocked()
	if n.err != nil {
		return
	}
	n.err = err
	at, passed := rt.now(), dependencyError(err)
	for todo := []*node{n}; len(todo) > 0; {
		n, todo = todo[len(todo)-1], todo[:len(todo)-1]
		if p := n.failsWithLocked(); p != nil {
			p.err, todo = n.err, append(todo, p)
		}
		if !n.isJoin() {
			rt.reportLocked(n)
			n.endFailedLocked(at)
		}
		if n.interrupt != nil {
			n.interrupt()
		}
		if n.phase == ready && n.readyIn.first() == n {
			n.worker.wakeRunnerLocked()
		}
		for _, e := range n.successors {
			if e.passesFailure && e.to.err == nil {
				e.to.err = passed
				todo = append(todo, e.to)
			}
		}
	}
}

// reportLocked keeps n's error for the Wait that it concerns, unless that has one
// that stems from a failure.
func (rt *Runtime) reportLocked(n *node) {
	first := &rt.firstErr
	if n.group != nil {
		first = &n.group.firstErr
	}
	if *first == nil {
		*first = n.err
	} else if causeOf(*first) == nil && causeOf(n.err) != nil { // or a mere cancellation would hide it
		*first = errors.Join(*first, n.err)
	}
}

// endFailedLocked ends the handle of n, which has failed, unless its bytes may still be
// in use. A runner may be copying the plain slices of a task that it has taken, and
// ending the handle would let the user change them meanwhile.
func (n *node) endFailedLocked(at instant) {
	inUse := func(n *node) bool { return n != nil && (n.phase >= started || n.phase == taken && n.hasPrivate) }
	if !inUse(n) && !inUse(n.partner) {
		n.worker.rt.unlistLocked(n)
		n.endHandleLocked(n.err, at)
	}
}

// removeLocked drops every reference to n, ends its handle and recycles it.
func (rt *Runtime) removeLocked(n *node, at instant) {
	rt.assertLocked()
	if !n.isJoin() {
		rt.endTaskLocked(n, at)
	}
	for i := range n.operands {
		rt.byteSets.Remove(&n.operands[i].use)
	}
	n.recycle()
}

func (rt *Runtime) endTaskLocked(n *node, at instant) {
	n.setStageLocked(noStage)
	n.leaveUpcomingLocked(true)
	n.stopRetainingLocked()
	n.worker.queued--
	n.worker.need -= n.need
	rt.tasks--
	rt.unlistLocked(n)
	if n.partner != nil {
		n.leavePartnerLocked(at)
	} else {
		n.handle.node = nil
		n.endHandleLocked(n.err, at)
	}
	for _, b := range rt.graphWaits {
		if n.seq <= b.seq {
			if b.left--; b.left == 0 {
				close(b.done)
			}
		}
	}
	rt.maySubmit.Fire()
}

// stopRetainingLocked lets eviction purge the purgeable bytes that n reads.
func (n *node) stopRetainingLocked() {
	n.worker.rt.assertLocked()
	for i := range n.operands {
		if op := &n.operands[i]; op.stopRetaining != nil {
			op.stopRetaining()
			op.stopRetaining = nil
		}
	}
}
