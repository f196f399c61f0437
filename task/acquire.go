package task

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/residency/residency/internal/recycle"
	"github.com/residency/residency/tracker"
)

// Acquire is m.AcquireAll in the order of submission. It waits for the earlier tasks that
// conflict with the accesses, and later ones wait until the leases end. If a task that
// writes what it reads fails meanwhile, it gives ErrDependency.
//
// After an error it holds nothing, and later tasks go on as if it had not been called.
// Wait does not wait for the leases to end, nor return this call's error.
func (rt *Runtime) Acquire(ctx context.Context, m *tracker.Memory, as ...tracker.Access) (tracker.Leases, error) {
	turn := make(chan struct{})
	h, err := rt.submit(ctx, &Task{Args: dataArgs(as), On: []*tracker.Memory{m}}, func(n *node) {
		n.acquires, n.turn, n.awaited = true, turn, map[*node]struct{}{}
	})
	if err != nil {
		return nil, err
	}
	n, err := rt.awaitTurn(ctx, h, turn)
	if err != nil {
		return nil, err
	}
	done := rt.holdUp(n, nil)
	leases, err := m.AcquireAll(ctx, as...)
	done()
	rt.mu.Lock()
	defer rt.mu.Unlock()
	rt.landLocked(n, nil, rt.now(), nil) // from here on, the leases keep later tasks waiting
	return leases, err
}

// awaitTurn returns the node of an Acquire, once that may take its leases.
func (rt *Runtime) awaitTurn(ctx context.Context, h *Handle, turn <-chan struct{}) (*node, error) {
	rt.mu.Lock()
	defer rt.mu.Unlock()
	if h.State() != Failed {
		failed := make(chan struct{})
		h.done = failed
		rt.mu.Unlock()
		select {
		case <-turn:
		case <-failed:
		case <-ctx.Done():
		}
		rt.mu.Lock()
	}
	n := h.node
	if n != nil && n.phase == taken {
		return n, nil
	}
	err := h.Err()
	if err == nil {
		err = rt.waitErrorLocked(cmp.Or(rt.blockerLocked(n), oldestLocked(maps.Keys(n.awaited))), ctx.Err())
	}
	if n != nil {
		rt.withdrawLocked(n)
	}
	return nil, err
}

// An Acquire may give up, and must then leave no trace. So it is neither the writer nor a
// reader of its byte sets, and no task is ordered through it. Later tasks find it in
// Runtime.acquiring instead.

func (rt *Runtime) listAcquireLocked(op *operand) {
	if rt.acquiring == nil {
		rt.acquiring = map[tracker.ID][]*operand{}
	}
	rt.acquiring[op.buffer] = append(rt.acquiring[op.buffer], op)
}

func (rt *Runtime) unlistAcquireLocked(n *node) {
	for i := range n.operands {
		id := n.operands[i].buffer
		if left := slices.DeleteFunc(rt.acquiring[id], func(op *operand) bool { return op.node == n }); len(left) > 0 {
			rt.acquiring[id] = left
		} else {
			delete(rt.acquiring, id)
		}
	}
}

// followAcquiresLocked makes n follow the calls of Acquire that it conflicts with.
func (rt *Runtime) followAcquiresLocked(n *node) {
	for i := range n.operands {
		op := &n.operands[i]
		for _, o := range rt.acquiring[op.buffer] {
			if n.args[op.arg].last || (op.writes || o.writes) && op.shape.Overlaps(o.shape) {
				n.followLocked(o.node, false)
			}
		}
	}
}

// withdrawLocked takes n, an Acquire whose turn has not come, out of the graph.
func (rt *Runtime) withdrawLocked(n *node) {
	for p := range n.awaited {
		p.successors = slices.DeleteFunc(p.successors, func(e edge) bool { return e.to == n })
	}
	n.predecessors, n.behind = 0, recycle.Emptied(n.behind)
	rt.landLocked(n, nil, rt.now(), nil)
}

// placeAcquire gives n its one placement: the worker of m, or the host's if m was attached
// after New. No runner takes it, so that only tells later tasks where its bytes will be.
func (rt *Runtime) placeAcquire(n *node, m *tracker.Memory) error {
	if m == nil || m != rt.tracker.Host() && !slices.Contains(rt.tracker.Memories(), m) {
		return errorf(ErrInvalid, "memory %v is not attached to the runtime's tracker", m)
	}
	w := rt.host()
	if i := slices.IndexFunc(rt.devices(), func(w *worker) bool { return w.memory == m }); i >= 0 {
		w = rt.workers[i]
	}
	for i := range n.operands {
		op := &n.operands[i]
		d, err := m.Describe(n.args[i].access)
		if err != nil {
			return fmt.Errorf("task: argument %d: %w", i, err)
		}
		op.buffer, op.shape, op.reads, op.writes = d.Buffer, d.Bytes, d.Reads, d.Writes
		n.resident = append(n.resident, d.Resident)
	}
	n.placements = append(n.placements, placement{worker: w})
	return nil
}
