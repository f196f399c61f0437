package task

import (
	"slices"
	"time"

	"github.com/residency/residency/task/internal/estimate"
)

// This file lets a Rebalancer place a task again.

// A balance is a worker's part in moving ready tasks to others. Runtime.mu guards it.
type balance struct {
	wishedSince instant // zero unless the policy wishes to move a task away
	lastHelper  *worker // the last that a ready task moved to
}

// placeLateLocked gives n, whose predecessors have all been launched, the placement that suits its
// bytes now, if its first was tentative.
func (rt *Runtime) placeLateLocked(n *node, at instant) {
	if n.mobility != tentative {
		return
	}
	if n.mobility = movable; n.runsAnywhere() {
		n.mobility = pinned
	}
	if among := rt.describeAgainLocked(n, anyPlacement); len(among) > 0 {
		o, err := rt.chooseLocked(n, among, false, at)
		if err != nil {
			rt.blameLocked(n, err)
			return
		}
		if o.worker == n.worker || n.runsAnywhere() || n.canRunOnLocked(o.worker) {
			n.moveLocked(o)
		}
	}
	n.relistLocked()
}

// dueTasksLocked counts the tasks of w that are due, ready or launched.
func (w *worker) dueTasksLocked() int { return w.load.Load(estimate.Near).Tasks }

// shortOfWorkLocked reports whether w has nothing to follow its current task, or less to do
// than busy has launched already.
func (w *worker) shortOfWorkLocked(busy *worker, at instant) bool {
	return w.dueTasksLocked() < 2 || w.load.Backlog(estimate.Near, at) < busy.load.Backlog(estimate.Active, at)
}

// askForWorkLocked makes the other devices consider whether w should have a task of theirs.
func (w *worker) askForWorkLocked(at instant) {
	if w.rt.rebalancer == nil {
		return
	}
	for _, o := range w.rt.devices() {
		if n := o.ready.first(); o != w && n != nil && n.mobility != pinned && w.shortOfWorkLocked(o, at) {
			o.wakeRunnerLocked()
		}
	}
}

// rebalanceLocked moves ready tasks of w to devices that are short of work, as far as the
// policy wishes. It reports whether w should launch nothing for now: a task that it has
// launched cannot move.
func (w *worker) rebalanceLocked(at instant) (hold bool) {
	for {
		first := w.ready.first()
		to := w.betterPlaceLocked(first, at)
		if to == nil {
			w.balance.wishedSince = 0
			return false
		}
		if w.balance.wishedSince == 0 {
			w.balance.wishedSince = at
		}
		// The other device's own tasks may be about to become ready. Moving at once leaves the
		// devices unevenly loaded (TestConjugateGradientsMoveLittleMoreThanTheirDirection).
		patience := min(max(first.load.Timing.On(w.load)/16, estimate.CopyLatency), time.Millisecond)
		if left := patience - (at - w.balance.wishedSince); left > 0 {
			w.wakeAfterLocked(left)
			return w.window.flights > 0 || w.dueTasksLocked() == 1
		}
		n := w.cheapestToMoveLocked(first, to, at)
		w.balance.lastHelper = to
		n.mobility = pinned
		n.setPhaseLocked(due, at)
		n.moveLocked(n.placementOn(to))
		w.rt.advanceLocked(n, n.handle.entered[Ready], w)
	}
}

// betterPlaceLocked returns the device with the least to do among those that n, which is
// ready on w or is nil, should move to. It returns nil if there is none. The device that
// took the last task comes first until it has its share, so that it gets neighbours. Without
// that, TestHaloExchangeKeepsNeighboursTogether copies a quarter more on three devices.
func (w *worker) betterPlaceLocked(n *node, at instant) (best *worker) {
	if n == nil || n.mobility == pinned || n.err != nil {
		return nil
	}
	if o := w.balance.lastHelper; o != nil && len(n.placements) > 2 && n.placementOn(o) != nil && o.shortOfWorkLocked(w, at) && o.lacksShareLocked(n) {
		if _, ok := w.shouldMoveLocked(n, o, at); ok {
			return o
		}
	}
	for i := range n.placements {
		o := n.placements[i].worker
		if o == w || !o.shortOfWorkLocked(w, at) || best != nil && o.load.Backlog(estimate.Near, at) >= best.load.Backlog(estimate.Near, at) {
			continue
		}
		if _, ok := w.shouldMoveLocked(n, o, at); ok {
			best = o
		}
	}
	return best
}

// lacksShareLocked reports whether w, with one more task, would have no more than the mean
// of the devices that can run n.
func (w *worker) lacksShareLocked(n *node) bool {
	total := 0
	for i := range n.placements {
		total += n.placements[i].worker.dueTasksLocked()
	}
	return (w.dueTasksLocked()+1)*len(n.placements) <= total
}

// shouldMoveLocked asks the policy whether n, which is ready on w, should go to another
// device. It also returns the transfer which that adds.
func (w *worker) shouldMoveLocked(n *node, to *worker, at instant) (added time.Duration, ok bool) {
	rt := w.rt
	if to.avoidedLocked() {
		return 0, false
	}
	among := rt.describeAgainLocked(n, func(o *placement) bool { return o.worker == w || o.worker == to })
	if len(among) < 2 {
		return 0, false
	}
	if among[0].worker != w {
		slices.Reverse(among)
	}
	c := rt.choiceLocked(n, among, false, at)
	added = c.Candidates[1].CopyTime - c.Candidates[0].CopyTime
	return added, rt.rebalancer.Move(c) && n.canRunOnLocked(to)
}

// cheapestToMoveLocked returns first, which should move, or one of a few other ready tasks
// that should too and adds no more transfer. Among equals it takes the newest, so that
// each device keeps neighbours in the order of submission. Always moving first would copy a third
// more in TestCholeskyUsesEveryDevice.
func (w *worker) cheapestToMoveLocked(first *node, to *worker, at instant) *node {
	const few = 16 // asking about them all would take time in the length of the queue
	best := first
	least, _ := w.shouldMoveLocked(first, to, at)
	for _, h := range [...]*readyHeap{&w.ready.free, &w.ready.following} {
		for _, e := range h.entries[max(0, len(h.entries)-few):] {
			n := e.node
			if n == first || n.mobility == pinned || n.err != nil || n.priority < first.priority {
				continue
			}
			if added, ok := w.shouldMoveLocked(n, to, at); ok && (added < least || added == least && n.seq > best.seq) {
				best, least = n, added
			}
		}
	}
	return best
}
