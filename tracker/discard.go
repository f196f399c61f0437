package tracker

import (
	"context"
	"slices"

	"github.com/residency/residency/internal/box"
)

// Discard declares elements lo up to hi worthless, so that they are never copied
// again. It waits for their tasks and leases like a write. Reading them gives ErrLost until
// they are written. For a buffer from Allocate, it gives back the host memory and the
// spill space that lie wholly within them.
func (b *Buffer[T]) Discard(ctx context.Context, lo, hi int) error {
	if b == nil || b.buf == nil {
		return fail(ErrInvalid, "nil buffer")
	}
	return b.buf.discard(ctx, b.Write(lo, hi))
}

func (b *buffer) discard(ctx context.Context, a Access) error {
	var l [1]Lease
	if _, err := b.t.lockInTurn(ctx, a, &l); err != nil || !l[0].hasBytes() {
		return err
	}
	st, shape := l[0].g.replica.st, l[0].g.shape
	box.Each(shape, func(rows box.Box) bool {
		// A row at a time, since the bytes between rows are not ours. Narrow ones have no whole page.
		if rows.Rows == 1 || rows.Width >= b.t.host.info.Granularity {
			for run := range rows.Runs {
				st.freeHome(run)
			}
		}
		return true
	})
	l[0].end(discard, nil)

	st.mu.Lock()
	empty := slices.DeleteFunc(st.replicasOnLocked(nil, shape), func(r *replica) bool { return r.totals.Valid > 0 })
	st.mu.Unlock()
	for _, r := range empty {
		_ = r.evict(noWait, eviction{local: true}) // one that is in use again can stay
	}
	return nil
}
