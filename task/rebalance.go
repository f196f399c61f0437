package task

import (
	"slices"
	"time"
)

// This file lets a Rebalancer place a task again.

// settleLocked gives n, whose predecessors have all been launched, the placement that
// suits its bytes now.
func (rt *Runtime) settleLocked(n *node, at instant) {
	rt.assertLocked()
	if !n.settled {
		if n.settled = true; n.movable {
			rt.placeLateLocked(n, at)
		}
	}
	n.setStageLocked(nearStage)
}

func (rt *Runtime) placeLateLocked(n *node, at instant) {
	if among := rt.describeAgainLocked(n, func(*placement) bool { return true }); len(among) > 0 {
		o, err := rt.askPolicyLocked(among, rt.choiceLocked(n, among, false, at))
		if err != nil {
			rt.blameLocked(n, err)
			return
		}
		if o.worker == n.worker {
			n.moveLocked(o, n.built)
			return
		}
		if e := o.worker.builtLocked(n); e != nil {
			n.moveLocked(o, e)
			return
		}
	}
	n.relistLocked()
}

// shortOfWorkLocked reports whether w has nothing to follow its current task, or less to do
// than busy has launched already.
func (w *worker) shortOfWorkLocked(busy *worker, at instant) bool {
	return w.loads[nearStage].tasks < 2 || w.backlogLocked(nearStage, at) < busy.backlogLocked(activeStage, at)
}

// askForWorkLocked makes the other devices consider whether w should have a task of theirs.
func (w *worker) askForWorkLocked() {
	w.rt.assertLocked()
	if w.rt.rebalancer == nil {
		return
	}
	for _, o := range w.rt.devices() {
		if n := o.firstReadyLocked(); o != w && n != nil && n.movable && w.shortOfWorkLocked(o, w.busySince) {
			o.wakeRunnerLocked()
		}
	}
}

// rebalanceLocked moves ready tasks of w to devices that are short of work, as far as the
// policy wishes. It reports whether w should launch nothing for now: a task that it has
// launched cannot move.
func (w *worker) rebalanceLocked(at instant) (hold bool) {
	w.rt.assertLocked()
	for {
		first := w.firstReadyLocked()
		to := w.betterPlaceLocked(first, at)
		if to == nil {
			w.unbalancedSince = 0
			return false
		}
		if w.unbalancedSince == 0 {
			w.unbalancedSince = at
		}
		patience := min(max(first.timing.runLocked(w)/16, copyLatency), time.Millisecond)
		if left := patience - time.Duration(at-w.unbalancedSince); left > 0 {
			w.wakeAfterLocked(left)
			return w.flights > 0 || w.loads[nearStage].tasks == 1
		}
		n := w.cheapestToMoveLocked(first, to, at)
		w.lastHelper = to
		w.unreadyLocked(n)
		n.movable, n.phase = false, waiting
		n.moveLocked(n.placementOn(to), to.builtLocked(n))
		w.rt.advanceLocked(n, n.handle.entered[Ready], w)
	}
}

// betterPlaceLocked returns the device with the least to do among those that n, which is
// ready on w or is nil, should move to. It returns nil if there is none. The device that
// took the last task comes first until it has its share, so that it gets neighbours.
func (w *worker) betterPlaceLocked(n *node, at instant) (best *worker) {
	if n == nil || !n.movable || n.err != nil {
		return nil
	}
	if o := w.lastHelper; o != nil && len(n.placements) > 2 && n.placementOn(o) != nil && o.shortOfWorkLocked(w, at) && o.lacksShareLocked(n) {
		if _, ok := w.shouldMoveLocked(n, o, at); ok {
			return o
		}
	}
	for i := range n.placements {
		o := n.placements[i].worker
		if o == w || !o.shortOfWorkLocked(w, at) || best != nil && o.backlogLocked(nearStage, at) >= best.backlogLocked(nearStage, at) {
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
		total += n.placements[i].worker.loads[nearStage].tasks
	}
	return (w.loads[nearStage].tasks+1)*len(n.placements) <= total
}

// shouldMoveLocked asks the policy whether n, which is ready on w, should go to another
// device. It also returns the transfer which that adds.
func (w *worker) shouldMoveLocked(n *node, to *worker, at instant) (added time.Duration, ok bool) {
	rt := w.rt
	if n.continuesChainLocked() {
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
	return added, rt.rebalancer.Move(c) && to.builtLocked(n) != nil
}

// continuesChainLocked reports whether n follows the only other work of its device, and is
// as fast there as anywhere. Then no other device could finish it sooner.
func (n *node) continuesChainLocked() bool {
	w := n.worker
	if !slices.Contains(n.behind, w.lastLaunched) || w.loads[nearStage].tasks != w.loads[activeStage].tasks+1 {
		return false
	}
	run := n.timing.runLocked(w)
	return !slices.ContainsFunc(n.placements, func(o placement) bool { return n.timing.runLocked(o.worker) < run-copyLatency })
}

// cheapestToMoveLocked returns first, which should move, or one of a few other ready tasks
// that should too and adds no more transfer. Among equals it takes the newest, so that
// each device keeps neighbours in the order of submission.
func (w *worker) cheapestToMoveLocked(first *node, to *worker, at instant) *node {
	const few = 16
	best := first
	least, _ := w.shouldMoveLocked(first, to, at)
	for _, h := range [...]*readyHeap{&w.free, &w.following} {
		for _, e := range h.entries[max(0, len(h.entries)-few):] {
			n := e.node
			if n == first || !n.movable || n.err != nil || n.priority < first.priority {
				continue
			}
			if added, ok := w.shouldMoveLocked(n, to, at); ok && (added < least || added == least && n.seq > best.seq) {
				best, least = n, added
			}
		}
	}
	return best
}
