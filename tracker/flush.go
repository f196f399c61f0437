package tracker

import (
	"context"
	"errors"
)

// Flush brings the buffer's latest contents to its slice, or to its file, which it then syncs.
// It waits for the tasks and leases that write it, and evicts nothing. A buffer from Allocate needs no copy.
//
// ErrLost means that it has saved all but some bytes whose loss nobody asked for, or that a
// failed task never wrote. It passes over bytes that were discarded, aborted or purged.
func (b *Buffer[T]) Flush(ctx context.Context) error {
	if b == nil || b.buf == nil {
		return fail(ErrInvalid, "nil buffer")
	}
	return b.buf.flush(ctx, b.Read(0, b.Len()))
}

func (b *buffer) flush(ctx context.Context, all Access) error {
	var l [1]Lease
	unwritten, err := b.t.lockInTurn(ctx, all, &l)
	if err != nil || !l[0].hasBytes() {
		return err
	}
	defer l[0].Cancel()
	for _, m := range b.t.Memories() {
		m.checkLost()
	}
	st := l[0].g.replica.st
	st.mu.Lock()
	defer st.mu.Unlock()
	if !b.owned {
		if _, err = st.fetchLocked(ctx, &need{shape: st.home.shape, dst: &st.home, mode: reads, skipLost: true}); err == nil {
			err = st.syncLocked()
		}
	}
	return errors.Join(err, st.accidentLocked(), unwritten)
}
