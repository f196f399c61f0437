package task

import "github.com/residency/residency/tracker"

// A chain of short tasks on the same bytes shares one flight, and so one set of leases. The
// bounds keep other users of those bytes, and whoever waits for its first task, from starving.
const (
	maxChain     = windowTasks / 2
	maxChainTime = windowTime / 2
)

// shareable reports whether later tasks may run under n's leases. These must suit any
// access to the same bytes in the same mode, whatever its options.
func (r *runner) shareable(n *node, leases tracker.Leases) bool {
	if n.copies || n.hasPrivate || n.hasLast {
		return false
	}
	for i, lease := range leases {
		if !n.operands[i].shape.IsContiguous() || lease.Offset()&(r.worker.info.Align-1) != 0 {
			return false
		}
	}
	return true
}

// addChainLocked starts the tasks that can follow the first of f under its leases, and
// returns the last.
func (f *flight) addChainLocked(at instant) *node {
	n, w := f.nodes[0], f.queue.worker
	w.rt.assertLocked()
	rival := w.firstReadyLocked()
	for left := maxChainTime - n.timing.runLocked(w); len(f.nodes) < maxChain && n.timing.measuredLocked(w); {
		next := n.nextInChainLocked()
		if next == nil || !next.timing.measuredLocked(w) || rival != nil && rival.priority > next.priority {
			break
		}
		if left -= next.timing.runLocked(w); left < 0 || !next.joinsChainLocked(w) {
			break
		}
		n.leaveUpcomingLocked(false)
		n = next
		f.addLocked(n, at)
	}
	return n
}

// addLocked starts n, which was waiting, as the next task of f.
func (f *flight) addLocked(n *node, at instant) {
	n.handle.entered[Ready], n.handle.entered[Fetching] = at, at
	n.setStageLocked(activeStage)
	n.startLocked(at)
	f.nodes = append(f.nodes, n)
}

// joinsChainLocked reports whether n is on w. If a Rebalancer may still move it, it goes there.
func (n *node) joinsChainLocked(w *worker) bool {
	if n.worker == w {
		return true
	}
	o := n.placementOn(w)
	if !n.movable || o == nil {
		return false
	}
	e := w.builtLocked(n)
	if e != nil {
		n.settled, o.transfer = true, 0
		n.moveLocked(o, e)
	}
	return e != nil
}

// nextInChainLocked returns a task that can run straight after n under the same
// leases, or nil. It must be one that would fail with n, since a failure aborts the
// leases of the whole flight.
func (n *node) nextInChainLocked() *node {
	n.worker.rt.assertLocked()
	if len(n.successors) != 1 || !n.successors[0].passesFailure {
		return nil
	}
	h := n.successors[0].to
	if h.predecessors != 1 || h.err != nil || h.phase != waiting || h.alone || !h.sharesLeasesWith(n) {
		return nil
	}
	return h
}

// sharesLeasesWith reports whether n is a kernel that the leases of p would serve.
func (n *node) sharesLeasesWith(p *node) bool {
	if !n.launches || n.copies || n.hasPrivate || n.hasLast || n.hasLayout || n.global != p.global || len(n.operands) != len(p.operands) {
		return false
	}
	for i := range n.operands {
		if a, b := &n.operands[i], &p.operands[i]; a.Set != b.Set || a.reads != b.reads || a.writes != b.writes {
			return false
		}
	}
	return true
}
