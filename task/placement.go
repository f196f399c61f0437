package task

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/check"
	"github.com/residency/residency/internal/engine"
	"github.com/residency/residency/task/internal/deps"
	"github.com/residency/residency/tracker"
)

// A placement is a worker that can run a task, and what the task would take there.
type placement struct {
	worker   *worker
	need     int64
	largest  int64 // of its operands
	room     int64 // of the worker's memory
	resident int   // where its figures, one for each operand, start in node.resident

	// Guarded by Runtime.mu.
	refused  refusal
	copyTime time.Duration // as in the latest Candidate
}

// placing is where a node is placed, and where else it could be.
type placing struct {
	placements []placement // the workers that can run it
	resident   []int64     // for each placement and operand, the bytes that were there when last described
	siblings   *[]*Handle  // the copies of its Prefetch, which keep apart, or nil; Runtime.mu guards the list
	placed     *placement
	worker     *worker // that of placed; for a join, see describeJoinLocked
	mobility   mobility
	inLoad     bool    // it takes a device's time, so node.load is in use
	refusal    error   // why a placement last refused it
	neededOn   *worker // where the result of a Copy or Fill is read next, if that is known
	undecided  bool    // it waits to hear that; see destination.go
	misses     bool    // some of its bytes were not on the worker
	alone      bool    // it is launched only once its predecessors have ended and its bytes are in place
}

// A mobility is what a Rebalancer may still do with a task. It only ever falls.
type mobility uint8

const (
	pinned    mobility = iota // nothing
	movable                   // move it once, while it is ready
	tentative                 // also place it again, once its predecessors have been launched
)

// place makes o the placement of n.
func (n *node) place(o *placement) {
	n.placed, n.worker, n.misses = o, o.worker, false
	for i := range n.operands {
		n.misses = n.misses || n.resident[o.resident+i] < n.operands[i].shape.Size()
	}
	n.inLoad = n.inLoad || n.launches() || o.copyTime > 0
	if n.inLoad {
		n.load.Place(o.worker.load, o.need, o.copyTime)
	}
}

// countOnWorkerLocked adds n to its worker's unfinished tasks, or with a sign of -1 undoes that.
func (n *node) countOnWorkerLocked(sign int) {
	n.worker.queued += sign
	n.worker.need += int64(sign) * n.placed.need
}

// placementOn returns nil if n cannot run on w.
func (n *node) placementOn(w *worker) *placement {
	for i := range n.placements {
		if n.placements[i].worker == w {
			return &n.placements[i]
		}
	}
	return nil
}

// noPlacement returns the error for a task with no placement, given that of listPlacements.
func (n *node) noPlacement(unsuitable error) error {
	const why = "none of the runtime's devices works, is within the task's On and Kinds, and runs a form of its program"
	return cmp.Or(unsuitable, errorf(ErrNoDevice, "kernel %q: %s", n.kernel.name, why))
}

// listPlacements fills n.placements. It returns why the first worker that suits the
// task cannot run it, or nil if all such workers can.
func (rt *Runtime) listPlacements(t *Task, n *node) (reason error) {
	for _, w := range rt.workers {
		if !w.suits(t, n) {
			continue
		}
		if err := w.addPlacement(n); reason == nil {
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
	case n.way() == byFunction || n.way() == byCall:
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
		return allowed && (n.way() == byFunction || n.runsAnywhere())
	case n.launches() || n.way() == byFunction:
		return false
	case n.way() == byCall:
		return allowed
	}
	return named || t.onlyJoins() // a task that only joins others takes no place on a device
}

func (t *Task) onlyJoins() bool {
	return t.Kernel.program == nil && len(t.Args)+len(t.On)+len(t.Kinds) == 0
}

// addPlacement adds w to n's placements, or says why it cannot run n.
func (w *worker) addPlacement(n *node) error {
	if n.kind == kernelKind && !n.kernel.isNativeOn(w) { // a native function needs no grid
		l := device.Launch{Kernel: check.AnyKernel{}, Global: n.global, Local: n.local, Offset: n.offset}
		if err := check.Launch(l, &w.info); err != nil {
			return fmt.Errorf("task: on %v: %w", w.memory, err)
		}
		if n.localBytes() > w.info.LocalMemory {
			return errorf(ErrInvalid, "%v has only %d bytes of local memory", w.memory, w.info.LocalMemory)
		}
	}
	o := placement{worker: w, resident: len(n.resident)}
	var earlier earlierOperands
	for i := range n.operands {
		need, resident, err := w.describe(n, &n.operands[i])
		if err != nil {
			return fmt.Errorf("task: argument %d: %w", n.operands[i].arg, err)
		}
		n.resident = append(n.resident, resident)
		o.largest = max(o.largest, need)
		if !earlier.overlap(n.operands[:i+1]) {
			o.need = min(o.need+need, 1<<60)
		}
	}
	if !o.fits() {
		// Not wrapped, since programs may assert its type.
		return &tracker.OutOfMemoryError{Device: w.memory.String(), Asked: max(o.need, o.largest), MaxAlloc: w.info.MaxAlloc, Usage: w.memory.Stats().Usage}
	}
	n.placements = append(n.placements, o)
	return nil
}

// fits updates o's room, and reports whether an acquire could be granted there once other leases have ended.
func (o *placement) fits() bool {
	w, total := o.worker, max(o.need, o.largest)
	o.room = w.memory.Room()
	if w.device != nil && o.largest > w.info.MaxAlloc {
		return false
	}
	if total <= o.room {
		return true
	}
	// Room is for one block, and several may fit between held ones. CanFit comes first, since it
	// also finds the room of buffers that other processes have just closed.
	fits := (*engine.Memory)(w.memory).CanFit(total, o.largest)
	o.room = w.memory.Room()
	return fits && o.largest <= o.room
}

// localBytes returns the sum of n's Local arguments.
func (n *node) localBytes() (sum int64) {
	for i := range n.args {
		if a := &n.args[i]; a.kind == localArg {
			sum += min(a.n, math.MaxInt64-sum)
		}
	}
	return sum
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
	if !d.Reads && w.device == nil && n.kind == fetchKind {
		return 0, 0, fmt.Errorf("a Write on the host has nothing to fetch: %w", ErrInvalid)
	}
	op.buffer, op.shape, op.reads, op.writes = uint64(d.Buffer), d.Bytes, d.Reads, d.Writes
	switch {
	case n.evictsOnly(op, w):
		d.Need = 0
	case w.device == nil && n.way() != byCall && !op.owner().OnHost(): // it takes a replica there, as on a device
		d.Need = op.shape.Size()
	}
	return d.Need, d.Resident, nil
}

// evictsOnly reports whether op needs no lease on w. With no kernel to use them,
// the bytes of a Last would go to a device only to be evicted.
func (n *node) evictsOnly(op *operand, w *worker) bool {
	return n.kind == fetchKind && op.isLast() && w.device != nil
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
	const few = 128 // comparing each pair of so few is faster than the index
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
