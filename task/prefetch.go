package task

import (
	"context"

	"github.com/residency/residency/internal/recycle"
	"github.com/residency/residency/tracker"
)

// A prefetch is an access that a later task will read.
type prefetch struct {
	task   *Handle
	access tracker.Access
}

// planPrefetchLocked notes the inputs of a task that waits only for n, if it cannot be
// launched behind n and so fetch them itself.
func (r *runner) planPrefetchLocked(n *node) {
	r.worker.rt.assertLocked()
	if !n.copiesBack {
		return
	}
	if next := n.waitingOnlyForLocked(r.worker); next != nil {
		r.addPrefetchesLocked(next)
	}
}

// waitingOnlyForLocked returns a task on w that waits for nothing but n, or nil.
func (n *node) waitingOnlyForLocked(w *worker) *node {
	for _, e := range n.successors {
		switch {
		case e.to.predecessors != 1:
		case e.to.worker == w:
			return e.to
		case e.to.isJoin():
			if next := e.to.waitingOnlyForLocked(w); next != nil {
				return next
			}
		}
	}
	return nil
}

// addPrefetchesLocked notes those inputs of n that no unfinished task writes.
func (r *runner) addPrefetchesLocked(n *node) {
	r.worker.rt.assertLocked()
	// Without room for every runner's task and its successor, fetching early only
	// evicts what is needed sooner.
	if !n.launches || n.prefetched || n.err != nil || n.need > n.room/int64(2*len(r.worker.queues)+1) {
		return
	}
	n.prefetched = true
	for i := range n.operands {
		op := &n.operands[i]
		if op.list != nil && op.reads && (op.version == 0 || r.worker.rt.byteSets.producerLocked(op) == nil) {
			r.prefetches = append(r.prefetches, prefetch{n.handle, n.args[op.arg].access})
		}
	}
}

// prefetch starts the planned copies that are still needed, and does not wait for
// them.
func (r *runner) prefetch() {
	m := r.worker.memory
	for _, in := range r.prefetches {
		if in.task.State() > Ready {
			continue
		}
		if d, err := m.Describe(in.access); err == nil && d.Resident < d.Bytes.Size() {
			_ = m.Prefetch(context.Background(), in.access) // if this fails, the task's own acquire tries again
		}
	}
	r.prefetches = recycle.Emptied(r.prefetches)
}
