package task

import (
	"context"

	"github.com/residency/residency/tracker"
)

// A window that is full of tasks whose bytes were in place leaves the link with nothing to do. So while
// fewer tasks fetch than there are queues, a runner prefetches for those that come next. Launching
// them instead would put their kernels past cancelling. Without this, loops of long kernels take up to
// half as long again: TestTheLinkStaysBusyInALoop in bench/loops.

// prefetchReach is how many tasks past the launched ones a device prefetches for. Bytes that arrive
// much earlier than that only take room.
const prefetchReach = 32

// mayPrefetchLocked is false only if pickPrefetchLocked would return nothing.
func (w *worker) mayPrefetchLocked() bool {
	n, first, rt := w.toPrefetch, w.ready.first(), w.rt
	return n != nil && first != nil && w.hintingLocked() && n.seq < first.seq+prefetchReach &&
		w.window.fetchers < rt.config.Queues && w.window.flights > 0 && !w.window.launching && !w.window.full && !rt.prioritiesMixLocked()
}

// pickPrefetchLocked appends the reads of the next task that is sure to lack some. The caller has to
// prefetch them, and meanwhile no runner launches.
func (w *worker) pickPrefetchLocked(reads []tracker.Access) []tracker.Access {
	for ; len(reads) == 0 && w.mayPrefetchLocked(); w.toPrefetch = w.toPrefetch.newer {
		n := w.toPrefetch
		if n.worker != w || n.mobility != pinned || !n.launches() || n.phase > ready || n.err != nil {
			continue
		}
		var bytes int64
		for i := range n.operands {
			// Bytes that a queued task writes would only be fetched twice.
			if op := &n.operands[i]; op.reads && op.buffer != plainSlices && op.version == 0 {
				if missing := op.missingOn(w); missing > 0 {
					reads, bytes = append(reads, *op.access()), bytes+missing
				}
			}
		}
		// Bytes in transit take the place of some that could stay.
		share := int64(windowShare)
		if w.window.fetchers < 2 {
			share = fetchShare
		}
		if bytes > 0 && w.window.fetching+bytes > n.placed.room/share {
			return reads[:0]
		} else if bytes > 0 {
			n.prefetched = bytes
			w.window.countFetch(bytes, 1)
			w.window.launching = true
		}
	}
	return reads
}

// prefetch starts the uploads of r.accesses.
func (r *runner) prefetch() {
	for _, a := range r.accesses {
		_ = r.worker.memory.Prefetch(context.Background(), a) // the task's acquire meets any error again
	}
	r.dropAccesses()
}

// endPrefetchLocked follows the launch of n, or its leaving its worker without one.
func (n *node) endPrefetchLocked() (bytes int64) {
	if n.kind != fetchKind { // which spares it a cache miss
		bytes, n.prefetched = n.prefetched, 0
		n.worker.window.countFetch(bytes, -1)
	}
	return bytes
}
