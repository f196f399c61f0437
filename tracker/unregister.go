package tracker

import (
	"context"
	"errors"
	"maps"
	"slices"

	"github.com/residency/residency/internal/hook"
	"github.com/residency/residency/region"
)

// Unregister ends the buffer, and leaves its latest contents in the slice, or synced to the
// file. It waits for the tasks that use the buffer. Then it waits for leases and ends holds;
// meanwhile new acquires get ErrClosed.
//
// If ctx ends or a write-back fails, the buffer stays usable and the call can be
// repeated; so cleanup after a deadline should pass context.WithoutCancel(ctx). To end a buffer
// whose file cannot be mended, Discard its elements first.
//
// ErrLost means that the buffer has ended, but that some of its bytes were lost as Flush describes.
func (b *Buffer[T]) Unregister(ctx context.Context) error {
	if b == nil || b.buf == nil {
		return fail(ErrInvalid, "nil buffer")
	}
	if b.buf.queued.Load() == 0 {
		return b.buf.unregister(ctx)
	}
	all := hook.Use{Buffer: uint64(b.buf.id), Bytes: hook.Whole, Reads: true, Writes: true}
	turn, err := b.buf.t.followSchedulers(ctx, hook.Call{Uses: []hook.Use{all}, Saves: true})
	if err != nil {
		return err
	}
	defer turn.end()
	if err = b.buf.unregister(ctx); err != nil && !b.buf.st.Load().life.ended.Load() {
		return err // ErrLost would say that the buffer has ended
	}
	return errors.Join(err, turn.unwritten)
}

func (b *buffer) unregister(ctx context.Context) error {
	if err := checkContext(ctx); err != nil {
		return err
	}
	if b.endUnused() {
		return nil
	}
	st := b.st.Load()
	if st.life.ended.Load() {
		return b.closed()
	}
	st.life.teardowns.Add(1)
	st.stopHits(nil)
	for _, m := range *b.t.memories.Load() {
		m.queue.WakeAlert(nil)
	}
	if err := st.drain(ctx, nil); err != nil {
		b.t.failTeardown(&st.life)
		return err
	}
	return st.end(ctx)
}

// endUnused ends b if it was never used.
func (b *buffer) endUnused() bool {
	if !b.st.CompareAndSwap(nil, endedState) {
		return false
	}
	b.remove()
	return true
}

func (b *buffer) remove() {
	b.freeBytes(b.t.buffers.remove(b))
	if b.guard() != nil {
		b.guard().End()
	}
}

// end frees a drained buffer. It returns the bytes that were lost by accident, and
// any misuse that is still to be reported.
func (st *state) end(ctx context.Context) (lost error) {
	ctx = context.WithoutCancel(ctx) // this drops bytes, so it cannot be undone halfway
	st.mu.Lock()
	pinned := slices.Collect(maps.Keys(st.pinned))
	lost = st.accidentLocked()
	// An eviction that is under way may yet make a replica on the host.
	for all := st.replicasOnLocked(nil, st.home.shape); len(all) > 0; all = st.replicasOnLocked(nil, st.home.shape) {
		st.mu.Unlock()
		for _, r := range all {
			_ = r.evict(ctx, eviction{wait: true, force: true, abandon: true}) // nothing is left that can fail
		}
		st.mu.Lock()
	}
	st.mu.Unlock()
	for _, m := range pinned {
		_ = st.unpin(ctx, m) // likewise
	}
	st.mu.Lock()
	st.removeGrantsLocked(&st.home)
	for st.copiesPaused { // a racing teardown is still unpinning the host bytes
		_ = st.waitLocked(ctx, st, "the pinning") // that context never ends
	}
	if st.buf.t.debug != nil {
		if misuse := st.takeMisuseLocked(region.Contiguous(st.buf.all())); misuse != nil {
			lost = errors.Join(lost, misuse)
		}
		st.rareLocked().shadow = nil
	}
	st.mu.Unlock()
	st.buf.remove()
	st.endHome()
	st.buf.t.finishTeardown(&st.life)
	return lost
}
