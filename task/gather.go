package task

import (
	"time"

	"github.com/residency/residency/internal/recycle"
	"github.com/residency/residency/task/internal/deps"
)

// This file chooses the tasks of a batch.

const (
	// A batch takes at most half the window, so that the next is launched while it runs
	// (TestDependentTasksLeaveNoGapOnTheirDevice). With no bound, other users of its bytes would
	// starve (TestLaunchesRunAheadOnlySoFar, TestAnEndlessChainLetsOthersIn).
	maxBatch     = windowTasks / 2
	maxBatchTime = windowTime / 2

	// These bound a batch with shares, which keeps the bytes of all its tasks until the last has
	// run (TestABatchEndsAtItsBounds).
	tinyRun    = 100 * time.Microsecond // of one kernel; a longer one hides the cost of its own leases
	batchShare = 8                      // one part in so many of the room, or uploads would find none

	// A batch looks past so many tasks that cannot join it, or gathering would take time in the length
	// of the queue.
	maxSkipped = 16
)

// gatherLocked lists the tasks that could form a batch with n, which a runner has just taken. It
// lists none, or at least two. They stay in the graph until letGoLocked, but can be cancelled.
func (b *batch) gatherLocked(n *node) {
	w := n.worker
	if n.newer == nil || n.seq < w.window.noBatchUntil || !n.suitsBatchLocked(w) {
		return
	}
	g, rival := gathering{b: b, w: w, walk: w.rt.newWalkLocked(), queued: n.newer}, w.ready.first()
	next := g.afterLocked(n)
	repeating := next != nil && next.repeats(n)
	timeLeft, roomLeft := maxBatchTime, n.placed.room/batchShare
	admit := func(n *node) bool {
		timeLeft, roomLeft = timeLeft-n.load.Timing.On(w.load), roomLeft-n.placed.need
		switch {
		case timeLeft < 0 || len(b.nodes) == maxBatch:
			return false
		case !repeating:
			return roomLeft >= 0 && !n.isSureToFetchLocked(w) && b.add(n, w.info.Align)
		case len(b.nodes) > 0 && !n.repeats(b.nodes[0]):
			return false
		}
		b.nodes = append(b.nodes, n)
		return true
	}
	if next == nil || !admit(n) {
		return
	}
	for next != nil && (rival == nil || rival.priority <= next.priority) && admit(next) {
		next = g.afterLocked(next)
	}
	if len(b.nodes) == 1 {
		b.cut(0)
	}
}

// suitsBatchLocked reports whether n may be in a batch on w. A task that asks for a layout
// may not: its lease could be for another view of the same bytes.
func (n *node) suitsBatchLocked(w *worker) bool {
	if !n.load.Timing.Measured(w.load) || n.alone || n.has(privateArg|lastArg|layoutArg) || n.err != nil {
		return false
	}
	for i := range n.operands {
		if !n.operands[i].shape.IsContiguous() {
			return false
		}
	}
	return true
}

// isSureToFetchLocked reports whether n reads bytes that w lacks, and that no queued task writes. The batch
// would be cut there, after much had been gathered for nothing.
func (n *node) isSureToFetchLocked(w *worker) bool {
	for i := 0; w.hintingLocked() && i < len(n.operands); i++ {
		if op := &n.operands[i]; op.reads && op.version == 0 && op.missingOn(w) > 0 {
			return true
		}
	}
	return false
}

// A gathering looks for the tasks of one batch.
type gathering struct {
	b       *batch
	w       *worker
	walk    uint64 // marks the nodes whose inBatch is of this batch
	queued  *node  // the next to look at, in the order of submission
	skipped int
}

// joined is the inBatch of a task that is in the batch.
const joined = -1

// afterLocked notes that n has joined the batch, and returns a task that may join next, or nil. That is a
// repeat of n, or else the oldest, since neighbours in that order tend to have ranges that touch.
func (g *gathering) afterLocked(n *node) *node {
	var successor *node
	n.visit, n.inBatch = g.walk, joined
	for i := 0; i < len(n.successors) && len(n.successors) <= deps.FewTasks; i++ {
		if s := n.successors[i].to; s.kind == kernelKind {
			g.visit(s)
			if s.inBatch++; successor == nil && g.admitsLocked(s, n) {
				successor = s
			}
		}
	}
	if successor != nil && (successor == n.newer || successor.repeats(n)) {
		return successor
	}
	for ; g.queued != nil && g.skipped < maxSkipped; g.queued = g.queued.newer {
		s := g.queued
		if s.kind == kernelKind {
			g.visit(s)
		}
		switch {
		case s.kind == kernelKind && s.inBatch == joined:
		case s.kind == kernelKind && s.priority == n.priority && !s.repeats(n) && g.admitsLocked(s, n):
			if g.skipped = 0; s.inBatch == 0 {
				s.gathered, g.b.apart = true, append(g.b.apart, s)
			}
			return s
		default:
			g.skipped++
		}
	}
	return successor
}

// letGoLocked lets the tasks leave the graph that b has kept there.
func (b *batch) letGoLocked() {
	for _, n := range b.apart {
		if n.gathered = false; n.err != nil {
			n.worker.rt.advanceLocked(n, n.worker.rt.now(), nil)
		}
	}
	b.apart = recycle.Emptied(b.apart)
}

func (g *gathering) visit(n *node) {
	if n.visit != g.walk {
		n.visit, n.inBatch = g.walk, 0
	}
}

// admitsLocked reports whether n may come after p, and follows only the batch and what is launched.
func (g *gathering) admitsLocked(n, p *node) bool {
	return n.phase <= ready && n.predecessors == n.inBatch+len(n.behind) && n.mayJoinLocked(p, g.w) && n.canFollowLocked(g.w)
}

// mayJoinLocked reports whether n may come after p in a batch on w.
func (n *node) mayJoinLocked(p *node, w *worker) bool {
	switch {
	case !n.suitsBatchLocked(w):
		return false
	case n.repeats(p):
		// If p has moved, the tasks behind it are still placed where it was. They come along, or each
		// would be placed again and launched by itself.
		return n.worker == w || n.mobility != pinned && n.placementOn(w) != nil && n.canRunOnLocked(w)
	}
	return n.worker == w && max(p.load.Timing.On(w.load), n.load.Timing.On(w.load)) <= tinyRun
}

// repeats reports whether n has the grid of p, and uses the same bytes in the same modes.
func (n *node) repeats(p *node) bool {
	if n.global != p.global || len(n.operands) != len(p.operands) {
		return false
	}
	for i := range n.operands {
		if a, b := &n.operands[i], &p.operands[i]; a.Set != b.Set || a.reads != b.reads || a.writes != b.writes {
			return false
		}
	}
	return true
}
