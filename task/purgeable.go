package task

import (
	"github.com/residency/residency/internal/engine"
	"github.com/residency/residency/region"
)

// Eviction drops purgeable bytes, unless a queued task retains them because it will read them. A
// reader whose bytes are all still to be written retains them only once one of those writers has
// started. Before that, it would have old contents written back that nobody reads.

// maxWriters is how many writers a reader's bytes are traced to. With more, it retains them at once,
// which is safe, and spares each reader a walk over the whole queue.
const maxWriters = 64

// retainLocked sees to it that the purgeable bytes which op reads will be there.
func (op *operand) retainLocked() {
	writers, all := op.appendWritersLocked(nil, op.shape)
	if !all {
		op.retainNowLocked()
		return
	}
	for _, n := range writers {
		n.retainsFor = append(n.retainsFor, op)
	}
}

// appendWritersLocked appends the tasks that will write s for op, and reports whether those write
// all of it and none has started.
func (op *operand) appendWritersLocked(writers []*node, s region.Shape) (_ []*node, all bool) {
	if s.Empty() {
		return writers, true
	}
	w := op.Task.worker.rt.unfinished.latestLocked(op.buffer, s, false, op.Task.seq)
	if w == nil || !w.replacesBytes() || w.Task.phase >= started || w.Task.err != nil || len(writers) == maxWriters {
		return writers, false
	}
	writers = append(writers, w.Task)
	if covers := w.shape.Covers(s); covers || !s.IsContiguous() || !w.shape.IsContiguous() {
		return writers, covers
	}
	whole, written := s.Bounds(), w.shape.Bounds()
	if writers, all = op.appendWritersLocked(writers, region.Contiguous(region.Range{Lo: whole.Lo, Hi: written.Lo})); !all {
		return writers, false
	}
	return op.appendWritersLocked(writers, region.Contiguous(region.Range{Lo: written.Hi, Hi: whole.Hi}))
}

func (op *operand) retainNowLocked() {
	if op.unmark == nil {
		op.unmark = engineOf(op.Task.worker.rt.tracker).Retain(op.buffer, op.shape)
	}
}

// retainForReadersLocked follows the start of n. Its readers are still in the graph,
// since they follow it.
func (n *node) retainForReadersLocked() {
	for _, op := range n.retainsFor {
		op.retainNowLocked()
	}
	n.retainsFor = nil
}

// unmarkLocked ends what n has told eviction of its bytes.
func (n *node) unmarkLocked(readsOnly bool) {
	for i := range n.operands {
		if op := &n.operands[i]; op.unmark != nil && (op.reads || !readsOnly) {
			op.unmark()
			op.unmark = nil
		}
	}
}

// unmarkBackLocked ends the retaining by n, whose kernel has succeeded, and by the tasks before it. They
// have all run, but another queue may not have landed them, and a Last would then write back for them.
func (n *node) unmarkBackLocked(walk uint64) {
	n.visit = walk
	n.unmarkLocked(true)
	for _, p := range n.follows {
		if p != nil && p.visit != walk && (p.phase != landed || !p.has(lastArg)) { // a landed Last has made this walk already
			p.unmarkBackLocked(walk)
		}
	}
}

// owner returns the buffer of op, which is no private one.
func (op *operand) owner() *engine.Buffer { return engine.Access(*op.access()).Buffer() }
