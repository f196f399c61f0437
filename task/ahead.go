package task

import (
	"cmp"
	"slices"
)

// Running ahead must not fill a memory with bytes that, one by one, would never have been there together.
//
// A release is a queued task whose end frees bytes of a memory: a Discard, say. If a later task runs
// before it, the memory has to hold the bytes of both. So a new task may pass only the newest releases,
// up to what the memory can spare, and is made to follow the others. These are ordinary edges from older
// tasks to newer, so they cannot deadlock. With no release queued, nothing waits.
//
// On the host, the bytes are those of buffers from Allocate, which have to fit its budget: see live.go.
// On a device they are those that only it has, which should not be written back.

// releases are those of one memory. Runtime.mu guards them.
type releases struct {
	queued []release // oldest first
	total  int64     // the bytes of all that there have been
}

// A release has a barrier: a join that follows its task and the barrier before, and is never open.
type release struct {
	barrier *node
	from    int64 // releases.total before it
}

// addLocked notes that the end of n frees some bytes.
func (r *releases) addLocked(n *node, bytes int64) {
	if bytes <= 0 {
		return
	}
	barrier := newJoin()
	barrier.barrierOf = r
	barrier.followLocked(n, false)
	if last := len(r.queued) - 1; last >= 0 {
		barrier.followLocked(r.queued[last].barrier, false)
	}
	r.queued = append(r.queued, release{barrier, r.total})
	r.total += bytes
}

// dropOldestLocked follows the end of a barrier. They end in order.
func (r *releases) dropOldestLocked() { r.queued[0], r.queued = release{}, r.queued[1:] }

// limitLocked makes n follow all but the newest releases, which add up to at most spare bytes.
func (r *releases) limitLocked(n *node, spare int64) {
	passed, _ := slices.BinarySearchFunc(r.queued, r.total-spare, func(e release, from int64) int { return cmp.Compare(e.from, from) })
	if passed > 0 {
		n.followLocked(r.queued[passed-1].barrier, false)
	}
}

// limitAheadLocked bounds how far n, which is being added, runs ahead of the releases before it, and
// notes what it releases itself.
func (rt *Runtime) limitAheadLocked(n *node) {
	rt.limitOnHostLocked(n)
	if w, o := n.worker, n.placed; len(w.releases.queued) > 0 && w.device != nil && n.misses {
		// One task like n may always overlap them. More would push out what is used again.
		w.releases.limitLocked(n, min(o.room-o.need, max(o.room/fetchShare, o.need)))
	}
	for _, w := range rt.devices() {
		if w != n.worker && n.mobility == pinned && n.kind != fetchKind {
			w.releases.addLocked(n, n.doomLocked(w))
		}
	}
}

// doomLocked returns about how many bytes that only w has are replaced or given up by n, which runs
// elsewhere. It has eviction spare them, since their write-back would be wasted. They cannot just be
// dropped: n may yet fail or be cancelled, and then they are needed.
func (n *node) doomLocked(w *worker) (total int64) {
	rt := w.rt
	for i := range n.operands {
		op := &n.operands[i]
		if op.reads || !op.replacesBytes() || op.buffer == plainSlices || n.kind == unregisterKind && !op.owner().Owned {
			continue
		}
		bytes := min(op.shape.Size()-op.missingOn(w), op.missingOn(rt.host()))
		if p := rt.producerLocked(op); p != nil && p.worker == w {
			bytes += p.writtenOf(op)
		}
		if bytes > 0 && op.unmark == nil {
			op.unmark = engineOf(rt.tracker).Doom(op.buffer, op.shape)
		}
		total += min(bytes, op.shape.Size())
	}
	return total
}
