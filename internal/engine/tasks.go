package engine

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/engine/coherence"
	"github.com/residency/residency/internal/engine/fault"
	"github.com/residency/residency/internal/transfer"
	"github.com/residency/residency/region"
)

// This file is what package task needs beyond the exported API.

// used returns the state of a buffer, even during a teardown. It returns nil if the buffer has
// ended or was never used.
func (t *Tracker) used(id uint64) *coherence.State {
	if b, ok := t.buffers.byID.Load(id); ok {
		return b.Used()
	}
	return nil
}

// Retain makes evictions write back some bytes of a purgeable buffer, until release is called, once.
// It returns nil if the buffer is not purgeable or has ended.
func (t *Tracker) Retain(id uint64, s region.Shape) (release func()) {
	if st := t.used(id); st != nil {
		return st.Retain(s)
	}
	return nil
}

// Doom makes evictions spare some bytes, whose write-back would be wasted, until release is called,
// once. It returns nil if the buffer has ended.
func (t *Tracker) Doom(id uint64, s region.Shape) (release func()) {
	b, ok := t.buffers.byID.Load(id)
	if !ok {
		return nil
	}
	st, err := b.State()
	if err != nil {
		return nil
	}
	return st.Doom(s)
}

// LiveBytes returns how many bytes that have been written to buffers from Allocate are not yet given up
// or spilled, without the purgeable ones, and how many the host's budget could hold.
func (t *Tracker) LiveBytes() (live, budget int64) {
	if live = t.domain.Live.Load(); t.spill != nil {
		live = max(0, live-t.spill.Used())
	}
	return live, t.host.mem.Room.Pool.Budget() - t.host.staging.Load()
}

// CanFit reports whether m could ever hold blocks of total bytes, of which the largest is given.
func (m *Memory) CanFit(total, largest int64) bool { return m.mem.Room.CanFit(total, largest) }

// Free returns the bytes of m's budget that nothing takes.
func (m *Memory) Free() int64 { return m.mem.Room.Unused() }

// Registered returns the buffer of ref, unless it has ended.
func (t *Tracker) Registered(ref Ref) (*Buffer, error) {
	b, err := t.bufferOf(ref)
	if err != nil {
		return nil, err
	}
	if _, ok := t.buffers.byID.Load(b.ID); !ok {
		return nil, b.Closed()
	}
	return b, nil
}

// UnregisterNow is Unregister for a task, which has followed the others already.
func (t *Tracker) UnregisterNow(ctx context.Context, b *Buffer) error {
	if b.Owned && b.Used() != nil {
		_ = DiscardNow(ctx, b.Whole(coherence.Writes)) // a temporary's loss is no news; unregister meets any other error again
	}
	return t.unregister(ctx, b)
}

// DiscardNow is Discard for a task, which has followed the others already.
func DiscardNow(ctx context.Context, a Access) error {
	return Discard(ctx, a.Without(coherence.Reads|coherence.Try|coherence.Async).With(coherence.Scheduled).On(0))
}

// InPlace reports whether a lease of some bytes of b on m would move nothing. It reports false for a
// supervised buffer.
func (m *Memory) InPlace(b *Buffer, bytes region.Range) bool {
	st, err := b.State()
	return err == nil && !b.Supervised() && st.InPlace(&m.mem, bytes)
}

// InTheWay names a buffer if some lease conflicts with an access to its bytes, and else returns "".
// In debug mode it also describes those leases, as a WaitError does.
func (t *Tracker) InTheWay(id uint64, s region.Shape, write bool) (buffer string, leases []string) {
	st := t.used(id)
	if st == nil || s.Empty() {
		return "", nil
	}
	blocking := st.InTheWay(s, write)
	if len(blocking) == 0 {
		return "", nil
	}
	return st.Buffer().String(), t.debug.held(func(g *coherence.Grant) bool { return slices.Contains(blocking, g) })
}

// Store fills l, a lease of a plain range, with data. It waits for l's events and for the copy, so that
// the command which follows has no more to wait for.
func Store(l *Lease, data []byte) error {
	ctx := context.Background()
	if err := AwaitLease(ctx, l); err != nil {
		return err
	}
	if l.Mem() == nil {
		copy(l.HostBytes(), data)
		return nil
	}
	r := l.Grant().Replica()
	part := transfer.Part{Mem: l.Mem(), Host: transfer.Host{Bytes: data}, Rect: transfer.Rect{Dst: l.Offset(), Width: int64(len(data)), Rows: 1}}
	if err := r.Memory().Link.Upload(ctx, []transfer.Part{part}, 0); err != nil {
		return fmt.Errorf("tracker: bringing buffer %q to %q: %w", r.Owner(), r.Memory(), err)
	}
	return nil
}

// ReleaseAfterAll ends l, under which commands run from first to last. If first is skipped, for
// whatever event, nothing is lost. The last may be a PartialWrite.
func ReleaseAfterAll(l *Lease, first, last device.Event) {
	if first != last {
		first = failsIfSkipped{first}
	}
	if l.Writes() {
		l.Blame([]device.Event{first})
	}
	EndLease(l, coherence.Commit, last)
}

// failsIfSkipped is an event whose Poll hides every other failure.
type failsIfSkipped struct{ device.Event }

func (e failsIfSkipped) Poll() (bool, error) {
	done, err := e.Event.Poll()
	if !errors.Is(err, device.ErrSkipped) {
		err = nil
	}
	return done, err
}

// OutlastTeardowns returns the result of call, which uses some buffers on m. If an Unregister, Detach
// or Close makes that ErrClosed, it waits for the teardown, and repeats the call if the teardown
// failed. The caller must hold no lease, since a teardown waits for those.
func (m *Memory) OutlastTeardowns(ctx context.Context, ids []uint64, call func() error) error {
	t := m.t
	for {
		t.mu.Lock()
		failedBefore := t.failedTeardowns
		t.mu.Unlock()
		err := call()
		if !errors.Is(err, fault.ErrClosed) {
			return err
		}
		lives := []*coherence.Lifetime{&t.domain.Life, &m.mem.Life}
		for _, id := range ids {
			st := t.used(id)
			if st == nil {
				return err
			}
			lives = append(lives, &st.Life)
		}
		if !t.survive(ctx, lives, failedBefore) {
			return err
		}
	}
}

// survive waits for the teardowns of lives. It reports whether they are all usable again,
// and a teardown has failed since the count was failedBefore. If none has, the caller's
// ErrClosed had another cause.
func (t *Tracker) survive(ctx context.Context, lives []*coherence.Lifetime, failedBefore uint64) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	for slices.ContainsFunc(lives, (*coherence.Lifetime).Ending) {
		if slices.ContainsFunc(lives, (*coherence.Lifetime).Ended) || t.teardownEnded.Wait(ctx, &t.mu) != nil {
			return false
		}
	}
	return t.failedTeardowns != failedBefore
}
