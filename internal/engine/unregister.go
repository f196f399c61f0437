package engine

import (
	"context"
	"errors"

	"github.com/residency/residency/internal/engine/coherence"
	"github.com/residency/residency/internal/engine/fault"
)

// Unregister is tracker.Buffer.Unregister.
func Unregister(ctx context.Context, b *Buffer) error {
	if b == nil {
		return errNilBuffer
	}
	t := trackerOf(b)
	if b.Queued.Load() == 0 {
		return t.unregister(ctx, b)
	}
	place, err := t.followCall(ctx, Call{Uses: []Use{{Buffer: b.ID, Bytes: Whole, Reads: true, Writes: true}}, Saves: true})
	if err != nil {
		return err
	}
	defer place.end(false)
	err = t.unregister(ctx, b)
	if st := b.Used(); err != nil && st != nil && !st.Life.Ended() {
		return err // ErrLost would say that the buffer has ended
	}
	return errors.Join(err, place.unwritten)
}

// unregister is Unregister for a call that has no task left to follow.
func (t *Tracker) unregister(ctx context.Context, b *Buffer) error {
	if err := fault.CheckContext(ctx); err != nil || t.endUnused(b) {
		return err
	}
	st := b.Used()
	if st == nil || st.Life.Ended() {
		return b.Closed()
	}
	st.Life.Begin()
	st.StopHits(nil)
	for _, m := range *t.memories.Load() {
		m.mem.Room.WakeAlert()
	}
	if err := drain(ctx, st, nil); err != nil {
		t.endTeardown(&st.Life, true)
		return err
	}
	return t.endBuffer(ctx, st)
}

// endUnused ends b if it was never used.
func (t *Tracker) endUnused(b *Buffer) bool {
	if !b.EndUnused() {
		return false
	}
	t.forget(b)
	return true
}

func (t *Tracker) forget(b *Buffer) {
	t.unmapHome(b, t.buffers.remove(b))
	if home := b.Device; home != nil {
		home.End()
		home.Memory.RemoveHome(b)
	}
	if b.Guard != nil {
		b.Guard.End()
	}
}

// endBuffer frees a drained buffer. It returns the bytes that were lost by accident, and
// any misuse that is still to be reported.
func (t *Tracker) endBuffer(ctx context.Context, st *coherence.State) error {
	ctx = context.WithoutCancel(ctx) // this drops bytes, so it cannot be undone halfway, and nothing below can fail
	b, lost := st.Buffer(), st.Accident()
	// An eviction that is under way may yet make a replica on the host.
	for all := st.Replicas(nil); len(all) > 0; all = st.Replicas(nil) {
		for _, r := range all {
			_ = evictOne(ctx, coherence.Eviction{Replica: r, Reason: coherence.ToAbandon})
		}
	}
	pins, _ := st.Pins()
	for m := range pins {
		_ = memoryOf(m).unpin(ctx, st)
	}
	_ = outlast(ctx, st.Forget)
	if t.debug != nil {
		lost = errors.Join(lost, st.TakeMisuse(st.All(), true))
	}
	t.forget(b)
	st.EndPages()
	if b.OnDisk {
		st.Store().Close()
	}
	t.endTeardown(&st.Life, false)
	return lost
}
