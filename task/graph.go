package task

import (
	"github.com/residency/residency/internal/engine"
)

// The graph has a node for each unfinished task, and an edge to it from each task
// that it must follow. Where those are many, the edges pass through joins.
//
// A node stays in the graph until all that it follows have left, even if it has
// failed and its handle says so. Later tasks may be ordered through it.

// addLocked adds n, which has been placed, to the graph. It follows the tasks in after
// and those that it conflicts with. The caller goes on with startLocked.
func (rt *Runtime) addLocked(n *node, after []*Handle) {
	rt.assertLocked()
	rt.seq++
	rt.tasks++
	n.seq = rt.seq
	w := n.worker
	w.queued++
	w.need += n.need
	n.setStageLocked(placedStage)
	rt.listLocked(n)

	for _, h := range after {
		if h.node != nil {
			n.followLocked(h.node, true)
		}
		if n.inherited == nil {
			n.inherited = h.err
		}
	}
	for i := range n.operands {
		rt.findConflictsLocked(&n.operands[i])
	}
	if len(rt.turns) > 0 {
		rt.followTurnsLocked(n)
	}
	if rt.unwritten.anyLocked() {
		rt.unwritten.inheritLocked(n)
	}
	if n.misses {
		n.expectMissLocked()
	}
	n.settled = n.predecessors == 0 // then the policy has just seen all that there is to see
	for i := range n.operands {
		rt.recordLocked(&n.operands[i])
	}
}

// startLocked sets n, which has just been added, on its way. It may leave the graph at once.
func (rt *Runtime) startLocked(n *node) {
	rt.assertLocked()
	if n.inherited != nil {
		rt.failLocked(n, dependencyError(n.inherited))
	}
	rt.advanceLocked(n, n.handle.entered[Waiting], nil)
}

// followLocked makes n wait for p. A repeated edge is nearly always p's last, and one
// that is not does no harm.
func (n *node) followLocked(p *node, passesFailure bool) {
	if passesFailure && n.inherited == nil {
		if n.inherited = p.err; n.isJoin() {
			n.err = p.err // nothing follows a new join yet, so there is nobody to tell
		}
	}
	if last := len(p.successors) - 1; last >= 0 && p.successors[last].to == n {
		p.successors[last].passesFailure = p.successors[last].passesFailure || passesFailure
		return
	}
	if p.isJoin() && len(p.successors) == 0 && !p.open && p.allLaunched() { // it has just been made
		p.describeJoinLocked()
		p.open = true
	}
	p.successors = append(p.successors, edge{n, passesFailure})
	if n.predecessors++; p.open {
		n.behind = append(n.behind, p)
	}
}

// findConflictsLocked gives op its byte set, and makes its task follow those that op
// conflicts with. A Last conflicts with every task on its buffer.
func (rt *Runtime) findConflictsLocked(op *operand) {
	rt.assertLocked()
	n := op.node
	if n.args[op.arg].last {
		for _, r := range [...]role{writing, reading} {
			q := search{shape: engine.Whole, footprint: &wholeBuffer, role: r, follower: n}
			q.followLocked(rt.byteSets.trees[op.buffer])
		}
	}
	if op.shape.Empty() {
		if op.buffer != plainSlices {
			op.bytes = rt.byteSets.addLocked(&operand{buffer: op.buffer, shape: engine.NoBytes}, len(rt.workers)+1)
		}
		return
	}
	own := rt.byteSets.addLocked(op, len(rt.workers)+1)
	// Only a task that just writes can do without the results of earlier writers.
	q := search{shape: own.shape, footprint: &own.footprint, role: writing, follower: n, passesFailure: op.reads || n.onlyFetches()}
	if q.followOwnLocked(own); own.writer != nil {
		q.after = own.writer.seq // an older write is already ordered before that task
	}
	var others *byteSet
	if !own.aloneLocked() {
		others = rt.byteSets.trees[op.buffer]
		q.followLocked(others)
	}
	op.bytes, op.version = own, q.latest
	n.misses = n.misses || q.elsewhere
	if !op.writes {
		return
	}
	if q.role, q.passesFailure = reading, false; others != nil {
		q.followLocked(others)
	} else {
		q.followOwnLocked(own)
	}
	// The task's other operands are not in the tree yet, and one that stays there does no harm.
	op.coversOthers = q.covers
}

// recordLocked enters op in its byte set, for later tasks to follow. It also tells the
// tracker that the bytes will be needed: it must not purge them, and should evict them
// late.
func (rt *Runtime) recordLocked(op *operand) {
	rt.assertLocked()
	n, s := op.node, op.bytes
	if s == nil {
		return
	}
	switch {
	case op.changesBytes():
		if op.coversOthers {
			root := rt.byteSets.trees[op.buffer]
			root.forgetCoveredLocked(s, writing)
			root.forgetCoveredLocked(s, reading)
		}
		s.forgetOperandsLocked()
		s.writer = n
	default:
		s.addReaderLocked(op)
	}
	if op.buffer == plainSlices || op.noLease || op.shape.Empty() {
		return
	}
	if op.reads && !s.notPurgeable {
		op.stopRetaining = engineOf(rt.tracker).Retain(uint64(op.buffer), op.shape)
		s.notPurgeable = op.stopRetaining == nil
	}
	if n.worker.device == nil {
		return
	}
	// A task that starts at once would only undo its own hint.
	if op.joinUpcomingLocked(); op.prev == nil && rt.tasks > rt.config.Queues {
		op.updateHintsLocked()
	}
}
