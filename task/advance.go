package task

import (
	"errors"
)

// This file moves nodes on as their predecessors are launched and end, and takes them out of the graph.

// advanceLocked takes n as far as its predecessors allow, and so on with the nodes that
// this frees. The caller, if it is a runner about to look for work, passes its worker as
// self to spare a wake-up.
func (rt *Runtime) advanceLocked(n *node, at instant, self *worker) {
	if !rt.stepLocked(n, at, self) {
		return
	}
	for todo := []*node{n}; len(todo) > 0; {
		n, todo = todo[len(todo)-1], todo[:len(todo)-1]
		if n.result != nil {
			rt.failWithResultLocked(n)
		}
		for _, e := range n.successors {
			e.to.predecessors--
			e.to.follows[e.index] = nil
			if n.open {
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
	if n.phase == waiting && n.err == nil && n.kind != joinKind && !n.undecided && n.allLaunched() {
		rt.placeLateLocked(n, at) // a faulty policy fails n
		n.setPhaseLocked(due, at)
	}
	free := n.predecessors == 0
	switch {
	case n.phase == ready && free && n.readyIn == &n.worker.ready.following:
		n.makeReadyLocked(n.handle.entered[Ready], self)
	case n.phase > due && n.phase != landed: // it is not the graph's
	case n.phase == landed || n.err != nil || n.kind == joinKind:
		if free && !n.gathered {
			n.setPhaseLocked(leaving, at)
			return true
		}
		if n.kind == joinKind && n.err == nil && n.mayOpenAsJoin() {
			n.describeJoinLocked()
			rt.openLocked(n, at, self)
		}
	case n.phase == due && (free || n.canFollowLocked(n.worker)):
		n.makeReadyLocked(at, self)
	}
	return false
}

// makeReadyLocked gives n to its worker's runners. See advanceLocked for self.
func (n *node) makeReadyLocked(at instant, self *worker) {
	n.setPhaseLocked(ready, at)
	w := n.worker
	if w != self {
		w.wakeRunnerLocked()
	}
	if w.functions.lendsTo(n.seq) {
		w.startBorrowerLocked()
	}
}

// These are the results of a task that has not run, and is to be tried again.
var (
	errAgain  = errors.New("task: try again alone")
	errNoRoom = errors.New("task: try again when a flight has landed")
)

// landLocked gives n, which a runner or a queue has had, back to the graph with its result.
func (rt *Runtime) landLocked(n *node, result error, at instant, self *worker) {
	n.heldUp = notHeldUp
	if result == nil {
		n.worker.health = health{}
	} else if result != errAgain && result != errNoRoom && !n.ran && n.refuseLocked(refusedForGood, result) { //nolint:errorlint // they are never wrapped
		result = errAgain
	}
	if result != errAgain && result != errNoRoom { //nolint:errorlint // they are never wrapped
		n.result = result
		n.setPhaseLocked(landed, at)
		rt.advanceLocked(n, at, self)
		return
	}
	n.closeLocked()
	n.flight, n.event = nil, nil
	n.setPhaseLocked(waiting, at)
	if errors.Is(result, errAgain) {
		n.alone, n.mobility = true, pinned
	} else {
		n.worker.window.full, n.worker.window.fullAt = n.worker.window.flights > 0, n.priority
	}
	if n.err != nil {
		n.endFailedLocked(at)
	} else if n.group != nil && n.group.canceled {
		rt.failLocked(n, ErrCanceled)
	}
	rt.advanceLocked(n, at, self)
}

// removeLocked drops every reference to n, ends its handle and recycles it.
func (rt *Runtime) removeLocked(n *node, at instant) {
	if n.kind != joinKind {
		rt.endTaskLocked(n, at)
	} else if n.barrierOf != nil {
		n.barrierOf.dropOldestLocked()
	}
	for i := range n.operands {
		rt.byteSets.Remove(&n.operands[i].use)
	}
	n.recycle()
}

func (rt *Runtime) endTaskLocked(n *node, at instant) {
	n.leaveUpcomingLocked(true)
	n.unmarkLocked(false)
	n.countOnWorkerLocked(-1)
	rt.tasks, rt.ended = rt.tasks-1, rt.ended+1
	rt.unlistLocked(n)
	if n.partner != nil {
		n.leavePartnerLocked(at)
	} else {
		n.handle.node = nil
		n.endHandleLocked(n.err, at)
	}
	for _, wait := range rt.waits {
		if n.seq <= wait.seq {
			wait.left--
			if wait.left == 0 {
				close(wait.done)
			}
		}
	}
	rt.wakeSubmittersLocked()
	rt.priorities.earnStepsLocked()
}
