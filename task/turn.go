package task

import (
	"bytes"
	"cmp"
	"context"
	"runtime"
	"slices"

	"github.com/residency/residency/internal/engine"

	"github.com/residency/residency/region"
	"github.com/residency/residency/task/internal/deps"
	"github.com/residency/residency/tracker"
)

// This file gives the tracker's own calls their turn among the tasks.

// Acquire is m.AcquireAll, which follows the earlier tasks that conflict with the accesses. It also
// checks that m belongs to the runtime's tracker, and that the runtime is open.
func (rt *Runtime) Acquire(ctx context.Context, m *tracker.Memory, as ...tracker.Access) (tracker.Leases, error) {
	if err := rt.check(ctx); err != nil {
		return nil, err
	}
	if m == nil || m != rt.tracker.Host() && !slices.Contains(rt.tracker.Memories(), m) {
		return nil, errorf(ErrInvalid, "memory %v is not attached to the runtime's tracker", m)
	}
	rt.mu.Lock()
	err := cmp.Or(ctx.Err(), rt.openErrLocked())
	rt.mu.Unlock()
	if err != nil {
		return nil, err
	}
	return m.AcquireAll(ctx, as...)
}

// turnTable is what orders the tracker's calls among the tasks. Runtime.mu guards it.
type turnTable struct {
	unfinished unfinishedTasks
	unwritten  unwrittenBytes
	turns      deps.Index[*claim] // of the calls that later tasks have to follow
	// callers has the seq of each running Host function, by its goroutine. Such a function gets no
	// context that could tell the tracker's calls which task they belong to.
	callers map[string]int64
}

// thisGoroutine returns the start of a stack trace, as in "goroutine 7 ".
func thisGoroutine() string {
	var trace [32]byte
	id, _, _ := bytes.Cut(trace[:runtime.Stack(trace[:], false)], []byte("["))
	return string(id)
}

// A turn is a call of the tracker that had to wait for tasks. It finds those in Runtime.unfinished,
// and needs no edges from them, so a call that gives up leaves no trace. Later tasks follow its
// node, or the call could see some of them and not others. Runtime.mu guards it.
type turn struct {
	engine.Call
	node     *node // a join, which leaves the graph when the call ends
	claims   []claim
	before   int64 // it follows the tasks with a lower seq
	inTask   bool  // the Host function of the task with that seq has made the call
	cleared  int   // so many of its uses conflict with no such task any more
	awaiting *node
	err      error // a task has failed to write what it reads
}

// A claim is one use of a turn.
type claim struct {
	engine.Use
	turn  *turn
	order uint64
}

// Place implements box.Item.
func (c *claim) Place() (region.Shape, uint64) { return c.Bytes, c.order }

// orderOf orders the operands of tasks, and the claims of turns, by submission.
func orderOf(seq int64, index int) uint64 { return uint64(seq)<<16 + uint64(index) + 1 } // enough for tracker.MaxSet

// A scheduler is the engine.Scheduler of a runtime.
type scheduler struct{ *Runtime }

func (s scheduler) Follow(ctx context.Context, c engine.Call) (engine.Place, error) {
	rt, t := s.Runtime, &turn{Call: c}
	rt.mu.Lock()
	defer rt.mu.Unlock()
	t.before = rt.seq + 1
	// Later tasks may be waiting for a Host function, so its calls stand where its task does.
	if len(rt.callers) > 0 && (rt.unwritten.anyLocked() || rt.unfinished.conflictLocked(t) != nil) {
		if seq := rt.callers[thisGoroutine()]; seq != 0 {
			t.before, t.inTask = seq, true
		}
	}
	for t.err == nil {
		t.awaiting = rt.unfinished.conflictLocked(t)
		if t.awaiting == nil {
			break
		}
		if t.Try {
			return engine.Place{}, errorf(tracker.ErrBusy, "the bytes are for %v (%v)", t.awaiting, t.awaiting.handle.State())
		}
		if rt.destinations.timer != nil {
			rt.decideAllLocked(t) // a task that fails then may leave at once
			continue
		}
		if t.node == nil {
			rt.beginTurnLocked(t)
		}
		ended := rt.unfinished.ended.Fired(t.awaiting)
		rt.mu.Unlock()
		err := await(ctx, ended)
		rt.mu.Lock()
		if err != nil {
			t.err = rt.waitErrorLocked(rt.unfinished.conflictLocked(t), err)
		}
	}
	t.awaiting = nil
	if t.inTask && t.node != nil {
		rt.hostFuncs().takeBackLocked(t.before)
	}
	return rt.grantTurnLocked(t)
}

// grantTurnLocked lets the call of t, which waits no more, go on, unless it has failed.
func (rt *Runtime) grantTurnLocked(t *turn) (got engine.Place, err error) {
	anyUnwritten := rt.unwritten.anyLocked()
	if t.err == nil && anyUnwritten {
		got.Unwritten = rt.unwritten.checkLocked(t)
		if !t.Saves {
			t.err = got.Unwritten
		}
	}
	if t.err != nil {
		rt.endTurnLocked(t)
		return engine.Place{}, rt.failures.collectLocked(t.err)
	}
	if t.node == nil && !anyUnwritten {
		return got, nil
	}
	got.End = func(granted bool) {
		rt.mu.Lock()
		defer rt.mu.Unlock()
		for _, use := range t.Uses {
			if granted && use.Writes && !use.Reads {
				rt.unwritten.replaceLocked(use.Buffer, use.Bytes, t.before)
			}
		}
		rt.endTurnLocked(t)
	}
	return got, nil
}

// readerOfLocked returns the worker in whose memory t reads bytes of op's buffer, or nil.
func (t *turn) readerOfLocked(op *operand) *worker {
	rt := op.Task.worker.rt
	if !t.All && !slices.ContainsFunc(t.Uses, func(u engine.Use) bool { return u.Reads && u.Buffer == op.buffer }) {
		return nil
	}
	for _, w := range rt.devices() {
		if (*engine.Memory)(w.memory) == t.On {
			return w
		}
	}
	return rt.host()
}

// beginTurnLocked makes later tasks follow t, which is about to wait.
func (rt *Runtime) beginTurnLocked(t *turn) {
	if t.inTask {
		rt.hostFuncs().lendLocked(t.before)
	}
	rt.seq++
	t.node, t.claims = newJoin(), make([]claim, len(t.Uses))
	t.node.predecessors = 1 // the call itself
	for i, use := range t.Uses {
		t.claims[i] = claim{use, t, orderOf(rt.seq, i)}
		rt.turns.Add(use.Buffer, use.Writes, &t.claims[i])
	}
}

func (rt *Runtime) endTurnLocked(t *turn) {
	if t.node == nil {
		return
	}
	for i := range t.claims {
		c := &t.claims[i]
		rt.turns.Remove(c.Buffer, c.Writes, c)
	}
	t.node.predecessors = 0
	rt.advanceLocked(t.node, rt.now(), nil)
}

// followTurnsLocked makes n follow the calls that it conflicts with.
func (rt *Runtime) followTurnsLocked(n *node) {
	for i := range n.operands {
		op := &n.operands[i]
		bytes, _ := op.Place()
		last := op.isLast()
		if last {
			bytes = engine.Whole
		}
		for c := range rt.turns.Conflicting(op.buffer, bytes, op.writes || last) {
			n.followLocked(c.turn.node, false)
		}
	}
}

// failTurnsLocked fails the waiting calls that read what op, whose task has failed, was to write.
func (rt *Runtime) failTurnsLocked(op *operand) {
	n := op.Task
	for c := range rt.turns.Conflicting(op.buffer, op.shape, true) {
		t := c.turn
		if !c.Reads || t.Saves || t.awaiting == nil || t.err != nil || n.seq >= t.before {
			continue
		}
		if later := rt.unfinished.latestLocked(op.buffer, op.shape, false, t.before); later != nil && later.Task.seq > n.seq && later.shape.Covers(op.shape) {
			continue // that task decides what the call reads
		}
		t.err = dependencyError(n.err)
		if causeOf(n.err) != nil { // a cancellation loses nothing
			t.err = lostError(*op.access(), op.shape, t.err)
		}
		rt.unfinished.ended.Fire(t.awaiting)
	}
}
