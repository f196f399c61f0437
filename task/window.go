package task

import (
	"time"

	"github.com/residency/residency/task/internal/estimate"
)

// The window is how far a device's launches run ahead. What is launched can no longer be cancelled,
// moved or overtaken, and its bytes cannot be evicted. So:
//
// A device may always have two flights, and as many tasks as queues. Beyond that it launches only
// while what it has is short (windowTime, windowTasks, windowFlights). Once it has a flight for each
// queue, a task that needs room also waits until the flights take little of it (windowShare). A task
// that follows no other may still take an idle queue, and an urgent one the express queue. A task that is less
// urgent than one there gets only the two flights. Beyond two flights,
// the bytes on their way stay within fetchShare, and beyond one for each queue also within windowTime on
// the link. Meanwhile tasks whose bytes are in place go first.
const (
	// Without this, an urgent task waits for all that is queued (TestLaunchesRunAheadOnlySoFar,
	// TestTasksThatWaitedForALeaseAreLaunchedInTheirTurn).
	windowTime = 4 * time.Millisecond
	// Without this, nothing bounds kernels whose time is too short to measure
	// (TestKernelsThatTakeNoTimeRunAheadOnlySoFar).
	windowTasks = 1024
	// Without this, tiny kernels are launched one by one as they are submitted, and never gather
	// into batches (TestTinyKernelsThatArriveOneByOneGatherIntoBatches).
	windowFlights = 64
	// One part in so many of the room. Without this, eviction has to pass over the bytes of launched
	// tasks, which are often the best to evict (TestALoopOverMoreThanFitsUploadsLittle, and TestSim
	// in bench/outofcore). With one part in 64, the link idles while resident tasks run, and
	// examples/generate is a tenth slower on a GPU.
	windowShare = 24
	// One part in so many of the room. Without this, uploads evict what later tasks could have used in place
	// (TestResidentTasksRunBeforeTheirBytesAreEvicted).
	fetchShare = 4
)

// A window is the launches of one worker. Runtime.mu guards it.
type window struct {
	flights      int   // those launched, and those that runners are preparing
	fetching     int64 // the bytes that were missing for those launched, and for the tasks that are prefetched
	fetchers     int   // how many of those lacked any
	launching    bool  // a runner is launching, and the others wait; see prepareLaunchLocked
	full         bool  // a task found no room beside the flights, and none has landed since
	fullAt       int   // that task's priority; one that is more urgent may still try
	noBatchUntil int64 // the seq of the first task that may start a batch
}

// countFetch adds the missing bytes of a flight or a task, or with a sign of -1 takes them off.
func (w *window) countFetch(bytes int64, sign int) {
	if bytes > 0 {
		w.fetching, w.fetchers = w.fetching+int64(sign)*bytes, w.fetchers+sign
	}
}

func (w *window) isFullFor(n *node) bool { return w.full && n.priority <= w.fullAt }

// mayHaveWorkLocked is false only if pickLocked would do nothing.
func (w *worker) mayHaveWorkLocked() bool {
	n := w.ready.first()
	switch {
	case n == nil:
		return false
	case !n.launches() || n.err != nil:
		return true
	case w.window.launching:
		return false
	}
	free := w.ready.free.first()
	return n.mobility != pinned || !w.window.isFullFor(n) && (w.flightsAreShortLocked() || free != nil && w.idleQueueLocked(free) != nil)
}

// pickLocked returns the ready task to start now, or nil.
func (w *worker) pickLocked(at instant) *node {
	n := w.ready.first()
	if n != nil && n.mobility != pinned && !w.window.launching {
		if w.rebalanceLocked(at) {
			return nil
		}
		n = w.ready.first()
	}
	switch {
	case n == nil || !n.launches() || n.err != nil:
		return n
	case w.window.launching || w.window.isFullFor(n) || w.window.flights >= 2 && w.yieldsToExpressLocked(n):
		return nil
	case !w.flightsAreShortLocked() || !w.mayEvictForLocked(n):
		priority := n.priority
		n = w.ready.free.first() // or a long run of dependent tasks would hold up all others
		if n == nil || n.priority < priority || w.idleQueueLocked(n) == nil {
			return nil
		}
	}
	if n.launches() && n.err == nil && w.fetchesTooMuchLocked(n) && !w.isUrgentLocked(n) {
		return w.residentTaskLocked(n.priority)
	}
	return n
}

func (w *worker) flightsAreShortLocked() bool {
	active := w.load.Load(estimate.Active)
	return w.window.flights < 2 || active.Tasks < w.rt.config.Queues ||
		w.window.flights < windowFlights && active.Tasks < windowTasks && active.Time < windowTime
}

// mayEvictForLocked is false if n needs room while the launched tasks keep much of it.
func (w *worker) mayEvictForLocked(n *node) bool {
	if w.window.flights < max(w.rt.config.Queues, 2) || w.load.Load(estimate.Active).Need+n.placed.need <= n.placed.room/windowShare {
		return true
	}
	return !n.has(privateArg) && (!w.hintingLocked() || n.missingOn(w) == 0)
}

func (w *worker) fetchesTooMuchLocked(n *node) bool {
	most := n.placed.room/fetchShare - w.window.fetching
	if w.window.flights >= w.rt.config.Queues && w.rt.estimates.CopyTime(w.window.fetching) >= windowTime {
		most = 0
	}
	return w.window.flights >= 2 && w.window.fetching > 0 && n.placed.need > most && n.missingOn(w) > max(most, 0)
}

// residentTaskLocked returns a free task that has a priority and needs no copy, or nil. Without it the
// device would idle until an upload ends (TestATaskWhoseBytesAreInPlacePassesOneThatWaitsToFetch).
func (w *worker) residentTaskLocked(priority int) *node {
	const few = 64 // asking the tracker about them all would take time in the length of the queue
	free := w.ready.free.entries
	for _, e := range free[:min(len(free), few)] {
		if e.priority == priority && w.idleQueueLocked(e.node) != nil && e.node.missingOn(w) == 0 {
			return e.node
		}
	}
	return nil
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
	d, err := w.memory.Describe(*op.access())
	if err != nil {
		return 0 // the acquire will report it
	}
	return op.shape.Size() - d.Resident
}
