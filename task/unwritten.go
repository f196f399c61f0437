package task

import (
	"errors"
	"maps"
	"slices"

	"github.com/residency/residency/internal/hook"
	"github.com/residency/residency/region"
	"github.com/residency/residency/tracker"
)

// A task that fails before it starts leaves its outputs as they were. Reading those would give old
// contents with no error, if the task had left the graph by then. So the runtime remembers such
// outputs until a call has returned the task's error, and until then their readers fail with it.

// unwrittenBytes are those outputs. Runtime.mu guards them.
type unwrittenBytes struct {
	rt      *Runtime // immutable
	outputs byBuffer[*unwrittenOutput]
	sweptAt uint64 // failures.collections, when outputs was last swept
}

type unwrittenOutput struct {
	buffer tracker.ID
	access tracker.Access
	shape  region.Shape
	order  uint64
	cause  *failure
}

// Place implements box.Item.
func (o *unwrittenOutput) Place() (region.Shape, uint64) { return o.shape, o.order }

// noteLocked remembers op, an output of a task that has failed, unless the task ran, its error is
// known, or a later task writes the same bytes.
func (u *unwrittenBytes) noteLocked(op *operand) {
	n := op.node
	o := &unwrittenOutput{buffer: op.buffer, access: n.args[op.arg].access, shape: op.shape, order: orderOf(n.seq, op.arg)}
	if !n.ran && op.bytes.writer == n && errors.As(n.err, &o.cause) && !u.rt.failures.isCollected(o.cause) {
		u.outputs.add(o.buffer, true, o)
		hook.Open(u.rt.tracker).CountQueued(&o.access, 1)
	}
}

func (u *unwrittenBytes) forgetLocked(o *unwrittenOutput) {
	u.outputs.remove(o.buffer, true, o)
	hook.Open(u.rt.tracker).CountQueued(&o.access, -1)
}

func (u *unwrittenBytes) allLocked() (all []*unwrittenOutput) {
	for _, x := range u.outputs {
		all = slices.AppendSeq(all, x.writes.All())
	}
	return all
}

// anyLocked forgets the outputs whose errors have been returned, and reports whether any are left.
func (u *unwrittenBytes) anyLocked() bool {
	if len(u.outputs) == 0 {
		return false
	}
	if now := u.rt.failures.collections.Load(); now != u.sweptAt {
		u.sweptAt = now
		for _, o := range u.allLocked() {
			if u.rt.failures.isCollected(o.cause) {
				u.forgetLocked(o)
			}
		}
	}
	return len(u.outputs) > 0
}

// meetLocked returns an output that use reads, or nil. It forgets those that use replaces.
func (u *unwrittenBytes) meetLocked(use hook.Use, replaces bool) (read *unwrittenOutput) {
	for _, o := range slices.Collect(u.outputs.conflicting(tracker.ID(use.Buffer), use.Bytes, false)) {
		collected := u.rt.failures.isCollected(o.cause)
		if use.Reads && !collected {
			read = o
		}
		if collected || replaces && use.Bytes.Covers(o.shape) {
			u.forgetLocked(o)
		}
	}
	return read
}

// inheritLocked makes n, which is being added, fail if it reads an unwritten output. Then its own
// outputs are unwritten in turn, so it replaces those that they cover either way.
func (u *unwrittenBytes) inheritLocked(n *node) {
	for _, writing := range [...]bool{false, true} {
		for i := range n.operands {
			op := &n.operands[i]
			if op.shape.Empty() {
				continue
			}
			use := hook.Use{Buffer: uint64(op.buffer), Bytes: op.shape, Reads: op.reads}
			if o := u.meetLocked(use, writing && op.writes && !n.onlyFetches()); o != nil && n.inherited == nil {
				n.inherited = o.cause
			}
		}
	}
}

// checkLocked returns the error for the unwritten outputs that c reads.
func (u *unwrittenBytes) checkLocked(c *hook.Call) error {
	if !u.anyLocked() {
		return nil
	}
	var read []*unwrittenOutput
	for _, use := range c.Uses {
		if o := u.meetLocked(use, use.Writes && !use.Reads); o != nil {
			read = append(read, o)
		}
	}
	if c.All { // one for each buffer
		for buffer := range maps.Clone(u.outputs) {
			if o := u.meetLocked(hook.Use{Buffer: uint64(buffer), Bytes: hook.Whole, Reads: true}, false); o != nil {
				read = append(read, o)
			}
		}
	}
	lost := make([]error, len(read))
	for i, o := range read {
		lost[i] = hook.Open(u.rt.tracker).Lost(&o.access, o.shape, dependencyError(o.cause))
	}
	return errors.Join(lost...)
}
