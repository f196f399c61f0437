package task

import (
	"github.com/residency/residency/internal/engine"
	"github.com/residency/residency/task/internal/deps"
)

// The graph has a node for each unfinished task, and an edge to it from each task
// that it must follow. Where those are many, the edges pass through joins.
//
// A node stays in the graph until all that it follows have left, even if it has
// failed and its handle says so. Later tasks may be ordered through it.

// graph is the nodes of a runtime. Runtime.mu guards it.
type graph struct {
	seq      int64 // of the latest task or turn
	tasks    int   // nodes other than joins
	ended    int64 // how many have left
	byteSets deps.Table[*node, setNotes]
	waits    []*graphWait
	walks    uint64  // over nodes, which each marks in links.visit
	launched []*node // storage for launchedBeforeLocked
}

// newWalkLocked returns a mark that nothing has yet. A walk through the graph leaves it on what it
// meets, so that it meets each only once.
func (g *graph) newWalkLocked() uint64 {
	g.walks++
	return g.walks
}

// links are a node's edges.
type links struct {
	predecessors int     // nodes still in the graph that it follows
	follows      []*node // those, with nil for each that has left
	behind       []*node // those of them that are open
	successors   []edge
	open         bool      // it is in the behind of its successors; see follow.go
	visit        uint64    // the last of graph.walks that saw it
	gathered     bool      // a runner may put it in a batch, so it must not leave
	barrierOf    *releases // set for a barrier
	partner      *node     // the other node of a task with a reduction, while both are in the graph
}

// An edge orders two nodes. Not every edge passes a failure on: a task that merely
// overwrites what another used has no need for it to succeed.
type edge struct {
	to            *node
	index         int32 // in to.follows
	passesFailure bool
}

// addLocked adds n, which has been placed, to the graph. It follows the tasks in after
// and those that it conflicts with. The caller goes on with beginLocked.
func (rt *Runtime) addLocked(n *node, after []*Handle) {
	rt.assertLocked()
	rt.seq++
	rt.tasks++
	n.seq = rt.seq
	n.countOnWorkerLocked(1)
	if n.inLoad {
		n.load.SetStage(phases[waiting].stage)
	}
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
	if !rt.turns.Empty() {
		rt.followTurnsLocked(n)
	}
	if rt.unwritten.anyLocked() {
		rt.unwritten.inheritLocked(n)
	}
	if n.misses {
		n.expectMissLocked()
	}
	rt.limitAheadLocked(n)
	rt.notePriorityLocked(n)
	if n.mobility == tentative && n.runsAnywhere() {
		rt.awaitReaderLocked(n)
	} else if n.mobility == tentative && n.predecessors == 0 { // the policy has just seen all that there is to see
		n.mobility = movable
	}
	for i := range n.operands {
		rt.recordLocked(&n.operands[i])
	}
	rt.decideFollowedLocked(n)
}

// beginLocked sets n, which has just been added, on its way. It may leave the graph at once.
func (rt *Runtime) beginLocked(n *node) {
	if n.inherited != nil {
		rt.failLocked(n, dependencyError(n.inherited))
	}
	rt.priorities.earnStepsLocked()
	rt.advanceLocked(n, n.handle.entered[Waiting], nil)
}

// followLocked makes n wait for p. A repeated edge is nearly always p's last, and one
// that is not does no harm.
func (n *node) followLocked(p *node, passesFailure bool) {
	if p.undecided && n.barrierOf == nil {
		d := &p.worker.rt.destinations
		d.followed = append(d.followed, follower{p.handle, passesFailure})
	}
	if passesFailure && n.inherited == nil {
		n.inherited = p.err
		if n.kind == joinKind {
			n.err = p.err // nothing follows a new join yet, so there is nobody to tell
		}
	}
	if last := len(p.successors) - 1; last >= 0 && p.successors[last].to == n {
		p.successors[last].passesFailure = p.successors[last].passesFailure || passesFailure
		return
	}
	if p.kind == joinKind && len(p.successors) == 0 && p.mayOpenAsJoin() { // it has just been made
		p.describeJoinLocked()
		p.open = true
	}
	p.successors = append(p.successors, edge{n, int32(len(n.follows)), passesFailure})
	n.follows = append(n.follows, p)
	n.predecessors++
	if p.open {
		n.behind = append(n.behind, p)
	}
}

// edges is how package deps adds to the graph. It is called under Runtime.mu.
type edges struct{}

func (edges) Follow(later, earlier *node, needsResult bool) { later.followLocked(earlier, needsResult) }

func (edges) NewJoin() *use {
	join := newJoin()
	join.operands = append(join.operands, operand{use: use{Task: join}})
	return &join.operands[0].use
}

// findConflictsLocked gives op its byte set, and makes its task follow those that op
// conflicts with. A Last conflicts with every task on its buffer.
func (rt *Runtime) findConflictsLocked(op *operand) {
	n := op.Task
	if op.isLast() {
		rt.byteSets.FollowBuffer(n, op.buffer)
	}
	if op.shape.Empty() {
		if op.buffer != plainSlices {
			rt.byteSets.Enter(&op.use, n.seq, op.buffer, engine.NoBytes)
		}
		return
	}
	rt.byteSets.Enter(&op.use, n.seq, op.buffer, op.shape)
	op.version = 0
	// Only a task that just writes can do without the results of earlier writers.
	if producer := rt.byteSets.Follow(&op.use, op.writes, op.reads || n.kind == fetchKind); producer != nil {
		op.version = producer.Seq
		n.misses = n.misses || producer.Task.worker != n.worker
	}
}

// recordLocked enters op in its byte set, for later tasks to follow. It also tells the
// tracker that the bytes will be needed: it must not purge them, and should evict them
// late.
func (rt *Runtime) recordLocked(op *operand) {
	n, s := op.Task, op.Set
	if s == nil {
		return
	}
	rt.byteSets.Record(&op.use, op.changesBytes())
	if op.buffer == plainSlices || op.noLease || op.shape.Empty() {
		return
	}
	if op.reads && op.owner().Purgeable {
		op.retainLocked()
	}
	if n.worker.device == nil && n.mobility == pinned {
		return
	}
	if s.Notes.upcoming == nil {
		s.Notes.upcoming = make([]upcoming, len(rt.workers)+1)
	}
	// A task that starts at once would only undo its own hint.
	op.joinUpcomingLocked()
	if op.prev == nil && rt.tasks > rt.config.Queues {
		op.updateHintsLocked()
	}
}

// producerLocked returns the latest unfinished task that writes a byte of op, or nil.
func (rt *Runtime) producerLocked(op *operand) *node {
	if u := rt.byteSets.Producer(op.buffer, op.shape); u != nil {
		return u.Task
	}
	return nil
}

// A graphWait is a Wait or Close that waits for the tasks up to seq.
type graphWait struct {
	seq  int64
	left int
	done chan struct{}
}
