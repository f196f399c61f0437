package task

import (
	"fmt"
	"slices"
	"time"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/check"
	"github.com/residency/residency/task/internal/deps"
	"github.com/residency/residency/tracker"
)

// A placement is a worker that can run a task, and what the task would take there.
type placement struct {
	worker   *worker
	need     int64
	room     int64 // of the worker's memory
	resident int   // where its figures, one for each operand, start in node.resident

	// Guarded by Runtime.mu.
	refused  refusal
	transfer time.Duration // as in the latest Candidate
}

// listPlacements fills n.placements. It returns why the first worker that suits the
// task cannot run it, or nil if all such workers can.
func (rt *Runtime) listPlacements(t *Task, n *node) (reason error) {
	for _, w := range rt.workers {
		if !w.suits(t, n) {
			continue
		}
		if err := w.addPlacement(n, t.Kernel); reason == nil {
			reason = err
		}
	}
	return reason
}

// suits reports whether w is usable, is within t's On and Kinds, and runs its program.
func (w *worker) suits(t *Task, n *node) bool {
	p := t.Kernel.program
	switch {
	case w.device == nil:
		return w.suitsHost(t, n)
	case n.host != nil || n.call != nil:
		return false
	}
	return !t.onlyJoins() && w.device.Err() == nil &&
		(len(t.On) == 0 || slices.Contains(t.On, w.memory)) &&
		(len(t.Kinds) == 0 || slices.Contains(t.Kinds, w.info.Kind)) &&
		(p == nil || p.languages&w.info.Languages != 0 || t.Kernel.isNativeOn(w))
}

func (w *worker) suitsHost(t *Task, n *node) bool {
	named := slices.Contains(t.On, w.memory)
	allowed := named || len(t.On)+len(t.Kinds) == 0
	switch {
	case w == w.rt.hostFuncs():
		return allowed && (n.host != nil || n.copies)
	case n.launches || n.host != nil:
		return false
	case n.call != nil:
		return allowed
	}
	return named || t.onlyJoins() // a task that only joins others takes no device's turn
}

func (t *Task) onlyJoins() bool {
	return t.Kernel.program == nil && len(t.Args)+len(t.On)+len(t.Kinds) == 0
}

// addPlacement adds w to n's placements, or says why it cannot run n.
func (w *worker) addPlacement(n *node, k Kernel) error {
	if k.program != nil && !k.isNativeOn(w) { // a native function needs no grid
		l := device.Launch{Kernel: check.AnyKernel{}, Global: n.global, Local: n.local, Offset: n.offset}
		if err := check.Launch(l, &w.info); err != nil {
			return fmt.Errorf("task: on %v: %w", w.memory, err)
		}
		if n.localBytes > w.info.LocalMemory {
			return errorf(ErrInvalid, "%v has only %d bytes of local memory", w.memory, w.info.LocalMemory)
		}
	}
	o := placement{worker: w, resident: len(n.resident)}
	var largest int64
	var earlier earlierOperands
	for i := range n.operands {
		need, resident, err := w.describe(n, &n.operands[i])
		if err != nil {
			return fmt.Errorf("task: argument %d: %w", n.operands[i].arg, err)
		}
		n.resident = append(n.resident, resident)
		largest = max(largest, need)
		if !earlier.overlap(n.operands[:i+1]) {
			o.need = min(o.need+need, 1<<60)
		}
	}
	o.room = w.memory.Room()
	if total := max(o.need, largest); total > 0 && (total > o.room || largest > w.info.MaxAlloc) {
		// Not wrapped, since programs may assert its type.
		return &tracker.OutOfMemoryError{Device: w.memory.String(), Asked: total, MaxAlloc: w.info.MaxAlloc, Usage: w.memory.Stats().Usage}
	}
	n.placements = append(n.placements, o)
	return nil
}

// describe fills in op's bytes and mode. It returns how much of w's budget op takes,
// and how many of its bytes are on w.
func (w *worker) describe(n *node, op *operand) (need, resident int64, err error) {
	a := &n.args[op.arg]
	switch {
	case a.kind == dataArg && op.noLease: // an Unregister, whose buffer may be ending
		return 0, 0, nil
	case a.kind.private() && w.device == nil:
		return 0, 0, nil
	case a.kind.private():
		align := max(w.info.Align, 1)
		return (min(max(int64(len(a.host)), a.n), 1<<56) + align - 1) / align * align, 0, nil
	}
	d, err := w.memory.Describe(a.access)
	if err != nil {
		return 0, 0, err
	}
	if !d.Reads && w.device == nil && n.onlyFetches() {
		return 0, 0, fmt.Errorf("a Write on the host has nothing to fetch: %w", ErrInvalid)
	}
	op.buffer, op.shape, op.reads, op.writes = uint64(d.Buffer), d.Bytes, d.Reads, d.Writes
	if n.evictsOnly(op, w) {
		d.Need = 0
	}
	return d.Need, d.Resident, nil
}

// evictsOnly reports whether op needs no lease on w. With no kernel to use them,
// the bytes of a Last would go to a device only to be evicted.
func (n *node) evictsOnly(op *operand, w *worker) bool {
	return n.onlyFetches() && n.args[op.arg].last && w.device != nil
}

// earlierOperands finds the operands of a task that may share a replica with an earlier
// one. Leaving those out makes the task's need a lower bound, so no task that could run
// is refused.
type earlierOperands struct {
	index deps.Index[*operand]
	added int
}

// overlap reports whether the last of ops shares a byte of a buffer with another.
// Each call passes more operands than the one before.
func (e *earlierOperands) overlap(ops []operand) bool {
	const few = 128 // comparing each pair of so few is faster than the table
	op, earlier := &ops[len(ops)-1], ops[:len(ops)-1]
	if op.buffer == plainSlices {
		return false
	}
	if len(earlier) < few {
		for i := range earlier {
			if earlier[i].buffer == op.buffer && earlier[i].shape.Overlaps(op.shape) {
				return true
			}
		}
		return false
	}
	for ; e.added < len(earlier); e.added++ {
		if o := &earlier[e.added]; !o.shape.Empty() {
			e.index.Add(o.buffer, true, o)
		}
	}
	for range e.index.Conflicting(op.buffer, op.shape, false) {
		return true
	}
	return false
}
