package task

import (
	"cmp"
	"context"
	"slices"

	"github.com/residency/residency/internal/hook"
	"github.com/residency/residency/region"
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

// A turn is a call of the tracker that had to wait for tasks. It finds those in Runtime.unfinished,
// and needs no edges from them, so a call that gives up leaves no trace. Later tasks follow its
// node, or the call could see some of them and not others. Runtime.mu guards it.
type turn struct {
	hook.Call
	node     *node // a join, which leaves the graph when the call ends
	claims   []claim
	before   int64 // it follows the tasks with a lower seq
	inTask   bool  // the Host function of the task with that seq has made the call
	awaiting *node
	err      error // a task has failed to write what it reads
}

// A claim is one use of a turn.
type claim struct {
	hook.Use
	turn  *turn
	order uint64
}

// Place implements box.Item.
func (c *claim) Place() (region.Shape, uint64) { return c.Bytes, c.order }

// orderOf orders the operands of tasks, and the claims of turns, by submission.
func orderOf(seq int64, index int) uint64 { return uint64(seq)<<16 + uint64(index) + 1 } // enough for tracker.MaxSet

// A scheduler is the hook.Scheduler of a runtime.
type scheduler struct{ *Runtime }

func (s scheduler) TakeTurn(ctx context.Context, c hook.Call) (got hook.Turn, err error) {
	rt, t := s.Runtime, &turn{Call: c}
	rt.mu.Lock()
	defer rt.mu.Unlock()
	t.before = rt.seq + 1
	if rt.unwritten.anyLocked() || rt.unfinished.anyConflictLocked(&c) {
		// Later tasks may be waiting for a Host function, so its calls stand where its task does.
		if seq := rt.hostFuncs().callers.seqOfThisGoroutine(); seq != 0 {
			t.before, t.inTask = seq, true
		}
		if err := rt.awaitTurnLocked(ctx, t); err != nil {
			return got, err
		}
	}
	anyUnwritten := rt.unwritten.anyLocked()
	if anyUnwritten {
		if got.Unwritten = rt.unwritten.checkLocked(t); got.Unwritten != nil && !c.Saves {
			rt.endTurnLocked(t)
			return hook.Turn{}, rt.failures.collect(got.Unwritten)
		}
	}
	if t.node != nil || anyUnwritten {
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
	}
	return got, nil
}

// awaitTurnLocked waits for the tasks before t, and unlocks rt.mu meanwhile. After an error t has ended.
func (rt *Runtime) awaitTurnLocked(ctx context.Context, t *turn) error {
	for use := range max(len(t.Uses), 1) {
		for t.err == nil {
			if t.awaiting = rt.unfinished.conflictLocked(&t.Call, use, t.before); t.awaiting == nil {
				break
			}
			if t.Try {
				return errorf(tracker.ErrBusy, "the bytes are for %v (%v)", t.awaiting, t.awaiting.handle.State())
			}
			if t.node == nil {
				rt.beginTurnLocked(t)
				if t.inTask {
					defer rt.hostFuncs().lendLocked(t.before)()
				}
			}
			if err := rt.unfinished.ended.Wait(ctx, &rt.mu, t.awaiting); err != nil {
				t.err = rt.waitErrorLocked(rt.unfinished.conflictLocked(&t.Call, use, t.before), err)
			}
		}
	}
	if t.awaiting = nil; t.err != nil {
		rt.endTurnLocked(t)
	}
	return rt.failures.collect(t.err)
}

func (rt *Runtime) beginTurnLocked(t *turn) {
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
		last := n.args[op.arg].last
		if last {
			bytes = hook.Whole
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
		if t.err = dependencyError(n.err); causeOf(n.err) != nil { // a cancellation loses nothing
			t.err = hook.Open(rt.tracker).Lost(&n.args[op.arg].access, op.shape, t.err)
		}
		rt.unfinished.ended.Fire(t.awaiting)
	}
}
