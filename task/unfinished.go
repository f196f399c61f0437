package task

import (
	"cmp"

	"github.com/residency/residency/internal/engine"

	"github.com/residency/residency/internal/signal"
	"github.com/residency/residency/region"
	"github.com/residency/residency/task/internal/deps"
)

// unfinishedTasks lists the tasks whose handles have not ended, and finds those that a call of the
// tracker conflicts with. The byte sets cannot: they forget a task once a later one covers its bytes, and
// keep a cancelled one until its predecessors have ended. Runtime.mu guards it.
type unfinishedTasks struct {
	oldest, newest *node
	// Indexing an operand costs a good part of a small task, so it is put off until a call asks.
	unindexed *node // the oldest of those that are not in operands
	operands  deps.Index[*operand]
	ended     signal.Set // fires for a node as it leaves the list
}

// A listing is a node's place among the unfinished tasks.
type listing struct {
	older, newer    *node
	listed, indexed bool
}

// Place implements box.Item.
func (op *operand) Place() (region.Shape, uint64) {
	if op.shape.Empty() {
		return engine.NoBytes, orderOf(op.Task.seq, op.arg)
	}
	return op.shape, orderOf(op.Task.seq, op.arg)
}

// listLocked adds n, and makes the tracker's calls on its buffers ask for their turn.
func (rt *Runtime) listLocked(n *node) {
	u := &rt.unfinished
	n.older, n.listed = u.newest, true
	if u.newest == nil {
		u.oldest = n
	} else {
		u.newest.newer = n
	}
	u.newest, u.unindexed = n, cmp.Or(u.unindexed, n)
	rt.live.uncounted = cmp.Or(rt.live.uncounted, n)
	for _, w := range rt.devices() {
		w.toPrefetch = cmp.Or(w.toPrefetch, n)
	}
	rt.countQueued(n, 1)
}

// unlistLocked removes n, which will not touch its bytes any more, unless it is gone already.
func (rt *Runtime) unlistLocked(n *node) {
	if !n.listed {
		return
	}
	u := &rt.unfinished
	for i := 0; n.indexed && i < len(n.operands); i++ {
		if op := &n.operands[i]; op.buffer != plainSlices {
			u.operands.Remove(op.buffer, op.changesBytes(), op)
		}
	}
	if n.older == nil {
		u.oldest = n.newer
	} else {
		n.older.newer = n.newer
	}
	if n.newer == nil {
		u.newest = n.older
	} else {
		n.newer.older = n.older
	}
	if u.unindexed == n {
		u.unindexed = n.newer
	}
	for _, w := range rt.devices() {
		if w.toPrefetch == n {
			w.toPrefetch = n.newer
		}
	}
	n.endPrefetchLocked()
	rt.live.uncountLocked(n)
	n.listing = listing{}
	for i := 0; (n.err != nil || !rt.unwritten.outputs.Empty()) && i < len(n.operands); i++ {
		op := &n.operands[i]
		if n.err != nil && op.isOutput() {
			rt.failTurnsLocked(op)
		}
		if ran := n.err == nil || n.ran; ran && op.replacesBytes() {
			rt.unwritten.replaceLocked(op.buffer, op.shape, n.seq)
		} else if !ran && op.isOutput() {
			rt.unwritten.noteLocked(op)
		}
	}
	rt.countQueued(n, -1) // after noteLocked, or a hit could slip in between
	u.ended.Fire(n)
}

// isOutput reports whether op's task gives some bytes of a buffer new contents.
func (op *operand) isOutput() bool {
	return op.changesBytes() && op.buffer != plainSlices && (op.Task.launches() || op.Task.way() == byFunction)
}

// replacesBytes reports whether op's task gives its bytes new contents, or gives them up.
func (op *operand) replacesBytes() bool { return op.changesBytes() && op.Task.kind != fetchKind }

func (rt *Runtime) countQueued(n *node, by int32) {
	for i := range n.operands {
		if op := &n.operands[i]; op.buffer != plainSlices {
			countQueued(op.access(), by)
		}
	}
}

// conflictLocked returns a task that t has to wait for, or nil.
func (u *unfinishedTasks) conflictLocked(t *turn) *node {
	if t.All && u.oldest != nil && u.oldest.seq < t.before {
		return u.oldest
	}
	for ; t.cleared < len(t.Uses); t.cleared++ {
		use := &t.Uses[t.cleared]
		if op := u.latestLocked(use.Buffer, use.Bytes, use.Writes, t.before); op != nil {
			return op.Task
		}
	}
	return nil
}

// replacesLocked reports whether a task between two seqs replaces all the bytes of s.
func (u *unfinishedTasks) replacesLocked(buffer uint64, s region.Shape, after, before int64) bool {
	u.indexLocked()
	for op := range u.operands.Conflicting(buffer, s, false) {
		if after < op.Task.seq && op.Task.seq < before && op.replacesBytes() && op.shape.Covers(s) {
			return true
		}
	}
	return false
}

func (u *unfinishedTasks) indexLocked() {
	for ; u.unindexed != nil; u.unindexed = u.unindexed.newer {
		n := u.unindexed
		n.indexed = true
		for i := range n.operands {
			if op := &n.operands[i]; op.buffer != plainSlices {
				u.operands.Add(op.buffer, op.changesBytes(), op)
			}
		}
	}
}

// latestLocked returns the newest operand below a seq that conflicts with an access, or nil.
func (u *unfinishedTasks) latestLocked(buffer uint64, s region.Shape, write bool, before int64) *operand {
	u.indexLocked()
	latest := u.operands.Latest(buffer, s, true, orderOf(before, 0))
	if write {
		if op := u.operands.Latest(buffer, s, false, orderOf(before, 0)); op != nil && (latest == nil || op.Task.seq > latest.Task.seq) {
			return op
		}
	}
	return latest
}
