package task

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/residency/residency/internal/engine"

	"github.com/residency/residency/tracker"
)

// evictLast takes the buffers of n's Last arguments off every device.
//
// A failed write-back loses nothing, as the bytes stay on their device. So it does
// not fail a task that ran a kernel, whose outputs are already in place.
func (n *node) evictLast() (first error) {
	n.setHoldUp(forLease)
	for i := range n.operands {
		if op := &n.operands[i]; op.isLast() {
			for _, w := range n.worker.rt.devices() {
				if err := w.evict(tracker.ID(op.buffer)); n.kind == fetchKind {
					first = cmp.Or(first, err)
				}
			}
		}
	}
	return first
}

// evictsBufferOf reports whether n has a Last of a buffer that o uses.
func (n *node) evictsBufferOf(o *node) bool {
	for i := 0; n.has(lastArg) && i < len(n.operands); i++ {
		if op := &n.operands[i]; op.isLast() && slices.ContainsFunc(o.operands, func(p operand) bool { return p.buffer == op.buffer }) {
			return true
		}
	}
	return false
}

// evict frees a buffer's replicas on w. It is no error that a held range stays,
// or that the buffer or the device has ended.
func (w *worker) evict(id tracker.ID) error {
	ctx := context.Background()
	err := (*engine.Memory)(w.memory).OutlastTeardowns(ctx, []uint64{uint64(id)}, func() error { return w.memory.Evict(ctx, id) })
	if w.device.Err() != nil || errors.Is(err, tracker.ErrBusy) || errors.Is(err, tracker.ErrClosed) || errors.Is(err, tracker.ErrNotFound) {
		return nil
	}
	return err
}
