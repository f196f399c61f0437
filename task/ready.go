package task

import (
	"time"
)

// This file decides which ready task a worker starts, and when.

// A device always takes a flight for each of its queues, and at least two. The window
// bounds how far launches run ahead beyond that. What is launched can no longer be
// cancelled, moved or overtaken, and its bytes cannot be evicted.
const (
	windowTime    = 4 * time.Millisecond // of expected work
	windowFlights = 64
	windowTasks   = 1024
	windowShare   = 64 // of the room, for a task that may have to evict
)

// makeReadyLocked queues n for w's runners. See Runtime.advanceLocked for self.
func (w *worker) makeReadyLocked(n *node, at instant, self *worker) {
	w.rt.assertLocked()
	n.phase, n.readyIn = ready, &w.free
	if n.predecessors > 0 {
		n.readyIn = &w.following
	}
	if n.err == nil {
		n.setStateLocked(Ready, at)
	}
	if n.readyIn.add(n); w != self {
		w.wakeRunnerLocked()
	}
	if w.calls.lendsTo(n.seq) {
		w.rt.goroutines.Go((&runner{worker: w}).serveBorrowers)
	}
}

// unreadyLocked undoes makeReadyLocked. The caller sets n's phase.
func (w *worker) unreadyLocked(n *node) {
	w.rt.assertLocked()
	n.readyIn.remove(n)
	n.readyIn = nil
}

// firstReadyLocked returns the ready task that should go first, or nil.
func (w *worker) firstReadyLocked() *node {
	if a, b := w.free.entries, w.following.entries; len(a) == 0 || len(b) > 0 && b[0].goesBefore(&a[0]) {
		return w.following.first()
	}
	return w.free.first()
}

// mayHaveWorkLocked is false only if pickLocked would do nothing.
func (w *worker) mayHaveWorkLocked() bool {
	n := w.firstReadyLocked()
	switch {
	case n == nil:
		return false
	case !n.launches || n.err != nil:
		return true
	}
	return !w.launching && (n.movable || !w.full && (w.admitsLocked(n) || w.free.first() != nil && w.hasIdleQueueLocked()))
}

// pickLocked returns the ready task to start now, or nil.
func (w *worker) pickLocked(at instant) *node {
	n := w.firstReadyLocked()
	if n != nil && n.movable && !w.launching {
		if w.rebalanceLocked(at) {
			return nil
		}
		n = w.firstReadyLocked()
	}
	switch {
	case n == nil || !n.launches || n.err != nil:
		return n
	case w.launching || w.full:
		return nil
	case !w.admitsLocked(n) || !w.mayEvictForLocked(n):
		if n = w.free.first(); n == nil || !w.hasIdleQueueLocked() { // a long chain must hold up no other task
			return nil
		}
	}
	if n.launches && n.err == nil && w.fetchesTooMuchLocked(n) {
		return w.residentTaskLocked(n.priority)
	}
	return n
}

// fetchesTooMuchLocked reports whether n and the flights would fetch more than a quarter of
// the room. That would evict what later tasks could have used in place.
func (w *worker) fetchesTooMuchLocked(n *node) bool {
	most := n.room/4 - w.fetching
	return w.flights >= 2 && w.fetching > 0 && n.need > most && n.missingOn(w) > max(most, 0)
}

// residentTaskLocked returns one of the first few free tasks that has a priority and needs
// no copy, or nil.
func (w *worker) residentTaskLocked(priority int) *node {
	const few = 64
	for _, e := range w.free.entries[:min(len(w.free.entries), few)] {
		if e.priority == priority && w.hasIdleQueueLocked() && e.node.missingOn(w) == 0 {
			return e.node
		}
	}
	return nil
}

func (w *worker) leastFlights() int { return max(len(w.queues), 2) }

// admitsLocked reports whether the window has a place for n. A task that could have shared
// a flight waits while a few are ahead of it, so that its chain gathers into few flights.
func (w *worker) admitsLocked(n *node) bool {
	if len(n.behind) == 1 && n.timing.measuredLocked(w) {
		if f := n.behind[0].flight; f != nil && f.shareable && n.sharesLeasesWith(n.behind[0]) &&
			(f.queue.flights >= w.leastFlights() || f.queue.flights >= 2 && len(f.nodes) > 1) {
			return false
		}
	}
	active := &w.loads[activeStage]
	return w.flights < w.leastFlights() || w.flights < windowFlights && active.tasks < windowTasks && active.time < windowTime
}

// mayEvictForLocked is false if n needs room while the launched tasks keep much of it.
// Eviction would have to pass over their bytes, which are often the best to evict.
func (w *worker) mayEvictForLocked(n *node) bool {
	if w.flights < w.leastFlights() || w.loads[activeStage].need+n.need <= n.room/windowShare {
		return true
	}
	return !n.hasPrivate && (!w.hintingLocked() || n.missingOn(w) == 0)
}

// missingOn returns how many bytes of n's buffers w lacks.
func (n *node) missingOn(w *worker) (bytes int64) {
	for i := range n.operands {
		if op := &n.operands[i]; op.buffer != plainSlices {
			bytes += op.missingOn(w)
		}
	}
	return bytes
}

func (op *operand) missingOn(w *worker) int64 {
	d, err := w.memory.Describe(op.Task.args[op.arg].access)
	if err != nil {
		return 0 // the acquire will report it
	}
	return op.shape.Size() - d.Resident
}

func (w *worker) hasIdleQueueLocked() bool { return w.emptiestQueueLocked().flights == 0 }
