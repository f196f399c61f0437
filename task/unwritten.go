package task

import (
	"errors"
	"slices"

	"github.com/residency/residency/internal/engine"

	"github.com/residency/residency/region"
	"github.com/residency/residency/task/internal/deps"
	"github.com/residency/residency/tracker"
)

// A task that fails before it starts leaves its outputs as they were. Reading those would give old
// contents with no error, if the task had left the graph by then. So the runtime remembers such
// outputs until a call has returned the task's error, and until then their readers fail with it.
// A later write ends that only once it has happened, since it may yet be cancelled or refused.

// unwrittenBytes are those outputs. Runtime.mu guards them.
type unwrittenBytes struct {
	rt      *Runtime // immutable
	outputs deps.Index[*unwrittenOutput]
}

type unwrittenOutput struct {
	buffer uint64
	access tracker.Access
	shape  region.Shape
	order  uint64
	cause  *failure

	first, last int64 // the seqs of the oldest and the newest task that it stands for
}

// Place implements box.Item.
func (o *unwrittenOutput) Place() (region.Shape, uint64) { return o.shape, o.order }

// noteLocked remembers op, an output of a task that has failed without running, unless its error is
// known. One record stands for all that it covers, so repeated failures take no more memory.
func (u *unwrittenBytes) noteLocked(op *operand) {
	n := op.Task
	cause := causeOf(n.err)
	if cause == nil || cause.isCollectedLocked() {
		return
	}
	for o := range u.outputs.Conflicting(op.buffer, op.shape, false) {
		if o.cause == cause && o.shape.Covers(op.shape) && op.shape.Covers(o.shape) {
			o.first, o.last = min(o.first, n.seq), max(o.last, n.seq)
			return
		}
	}
	o := &unwrittenOutput{
		buffer: op.buffer, access: *op.access(), shape: op.shape, order: orderOf(n.seq, op.arg),
		cause: cause, first: n.seq, last: n.seq,
	}
	countQueued(&o.access, 1)
	o.first = u.replaceLocked(op.buffer, op.shape, n.seq)
	u.outputs.Add(o.buffer, true, o)
}

// replaceLocked forgets the outputs within s of the tasks below a seq. It returns the seq of the
// oldest of those, or else the one it was given.
func (u *unwrittenBytes) replaceLocked(buffer uint64, s region.Shape, before int64) (first int64) {
	first = before
	for _, o := range slices.Collect(u.outputs.Conflicting(buffer, s, false)) {
		if o.last < before && s.Covers(o.shape) {
			first = min(first, o.first)
			u.forgetLocked(o)
		}
	}
	return first
}

func (u *unwrittenBytes) forgetLocked(o *unwrittenOutput) {
	u.outputs.Remove(o.buffer, true, o)
	countQueued(&o.access, -1)
}

func (u *unwrittenBytes) allLocked() (all []*unwrittenOutput) {
	for buffer := range u.outputs.Buffers() {
		all = slices.AppendSeq(all, u.outputs.Conflicting(buffer, engine.Whole, false))
	}
	return all
}

// anyLocked forgets the outputs whose errors have been returned, and reports whether any are left.
func (u *unwrittenBytes) anyLocked() bool {
	if u.outputs.Empty() {
		return false
	}
	if u.rt.failures.unswept {
		u.rt.failures.unswept = false
		for _, o := range u.allLocked() {
			if o.cause.isCollectedLocked() {
				u.forgetLocked(o)
			}
		}
	}
	return !u.outputs.Empty()
}

// findLocked returns an output that overlaps s and matches, or nil. It needs a call of anyLocked first.
func (u *unwrittenBytes) findLocked(buffer uint64, s region.Shape, matches func(*unwrittenOutput) bool) *unwrittenOutput {
	for o := range u.outputs.Conflicting(buffer, s, false) {
		if matches(o) {
			return o
		}
	}
	return nil
}

// inheritLocked makes n, which is being added, fail if it reads an unwritten output. If a task
// between the two is to replace that, n depends on that task instead.
func (u *unwrittenBytes) inheritLocked(n *node) {
	stays := func(o *unwrittenOutput) bool {
		return !u.rt.unfinished.replacesLocked(o.buffer, o.shape, o.last, n.seq)
	}
	for i := 0; i < len(n.operands) && n.inherited == nil; i++ {
		if op := &n.operands[i]; op.reads && !op.shape.Empty() {
			if o := u.findLocked(op.buffer, op.shape, stays); o != nil {
				n.inherited = o.cause
			}
		}
	}
}

// checkLocked returns the error for the unwritten outputs that t reads.
func (u *unwrittenBytes) checkLocked(t *turn) error {
	var read []*unwrittenOutput
	find := func(buffer uint64, s region.Shape) {
		if o := u.findLocked(buffer, s, func(o *unwrittenOutput) bool { return o.first < t.before }); o != nil {
			read = append(read, o)
		}
	}
	for _, use := range t.Uses {
		if use.Reads {
			find(use.Buffer, use.Bytes)
		}
	}
	if t.All { // one for each buffer
		for buffer := range u.outputs.Buffers() {
			find(buffer, engine.Whole)
		}
	}
	lost := make([]error, len(read))
	for i, o := range read {
		lost[i] = lostError(o.access, o.shape, dependencyError(o.cause))
	}
	return errors.Join(lost...)
}
