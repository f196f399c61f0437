package engine

import (
	"cmp"
	"context"
	"errors"
	"reflect"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/check"
	"github.com/residency/residency/internal/engine/coherence"
	"github.com/residency/residency/internal/engine/fault"
	"github.com/residency/residency/region"
)

// checkHoldFlags refuses flags that do not apply to a call.
func checkHoldFlags(f, allowed coherence.HoldFlag) error {
	if f&^allowed != 0 {
		return fault.New(fault.ErrInvalid, "hold flags %#x do not apply here", uint8(f&^allowed))
	}
	return nil
}

// holdable resolves an access that is to be held.
func (m *Memory) holdable(ctx context.Context, a Access) (*coherence.Target, error) {
	if err := m.checkDevice(ctx); err != nil {
		return nil, err
	}
	target := new(coherence.Target)
	if err := m.t.resolve(m, a.Reading(), target); err != nil {
		return nil, err
	}
	if !target.Shape.Empty() && target.IsView() {
		return nil, fault.New(fault.ErrRange, "only a plain range can be held, not %s", target)
	}
	return target, nil
}

// Hold holds the range of a in m.
func (m *Memory) Hold(ctx context.Context, a Access, f coherence.HoldFlag) (*Hold, error) {
	target, err := m.holdable(ctx, a)
	if err = cmp.Or(err, checkHoldFlags(f, coherence.Present|coherence.Weak|coherence.Always|coherence.KeepHost)); err != nil {
		return nil, err
	}
	if target.Shape.Empty() {
		return coherence.EmptyHold(), nil
	}
	// A hold that is counted while its call waits could become the last, and then the release of
	// adopted memory would be left to a caller that has no Hold. So fetch first where there is one.
	fetches, always := a.Has(coherence.Reads), f&coherence.Always != 0
	if fetches && always && target.IsHeld() {
		if err := m.bring(ctx, a); err != nil {
			return nil, err
		}
		always = false
	}
	h, first, err := target.Hold(nil, f)
	if h == nil && err == nil {
		q := m.t.newRequest(ctx, coherence.ForHold)
		if err := q.take(m, []Access{a.Reading().With(coherence.Unaligned)}); err != nil {
			return nil, err
		}
		h, first, err = target.Hold(&q.Request, f)
		q.LetGo(nil)
	}
	if err == nil && fetches && (first || always) {
		if err := m.bring(ctx, a); err != nil {
			return nil, errors.Join(err, endHold(context.WithoutCancel(ctx), h, 0, false))
		}
	}
	return h, err
}

// bring makes the bytes of a valid in m.
func (m *Memory) bring(ctx context.Context, a Access) error {
	var l Lease
	a = a.Reading().Without(coherence.Async)
	if m.mem.IsDevice() {
		a = a.With(coherence.Unaligned)
	}
	err := m.Acquire(ctx, a, &l)
	Release(&l)
	return err
}

// Adopt makes memory that someone else allocated the place of a's range in m.
func (m *Memory) Adopt(ctx context.Context, a Access, mem device.Mem, offset int64) (*Hold, error) {
	target, err := m.holdable(ctx, a)
	if err != nil {
		return nil, err
	}
	size := target.Shape.Size()
	switch {
	case size == 0:
		return coherence.EmptyHold(), nil
	case check.IsNil(mem):
		return nil, fault.New(fault.ErrInvalid, "nil device memory")
	case !reflect.ValueOf(mem).Comparable():
		return nil, fault.New(fault.ErrInvalid, "device memory of type %T is not a backend's", mem)
	case offset < 0 || size > mem.Size()-offset:
		return nil, fault.New(fault.ErrRange, "%d B at offset %d of an allocation of %d B", size, offset, mem.Size())
	}
	place := region.Range{Lo: offset, Hi: offset + size}
	if h, _, err := target.Adopt(mem, place, nil); h != nil || err != nil {
		return h, err
	}
	adoption, err := m.mem.Room.NewAdoption(mem, place)
	if err == nil && adoption.Cost > 0 {
		err = m.reserveBytes(ctx, adoption.Cost, false)
	}
	if err != nil {
		return nil, err
	}
	h, added, err := target.Adopt(mem, place, adoption)
	if !added {
		m.mem.Room.EndAdoption(adoption)
	}
	return h, err
}

// ReleaseHold is tracker.Hold.Release, or with weakToo Delete.
func ReleaseHold(ctx context.Context, h *Hold, f coherence.HoldFlag, weakToo bool) error {
	const updates = coherence.WriteBack | coherence.KeepHost
	if err := checkHoldFlags(f, updates|coherence.Drop|coherence.Always); err != nil {
		return err
	}
	if f&updates == updates {
		return fault.New(fault.ErrInvalid, "WriteBack and KeepHost exclude each other")
	}
	if h != nil && f&coherence.WriteBack == 0 {
		f |= h.Flags() & coherence.KeepHost
	}
	if err := fault.CheckContext(ctx); err != nil {
		return err
	}
	return endHold(ctx, h, f, weakToo)
}

func endHold(ctx context.Context, h *Hold, f coherence.HoldFlag, weakToo bool) error {
	end, err := h.Release(f, weakToo)
	if !end.Update.Empty() {
		if err := updateHost(ctx, h.Replica(), end.Update, f&coherence.KeepHost != 0); err != nil {
			return err
		}
		end, err = h.Release(f&^(coherence.WriteBack|coherence.KeepHost), weakToo)
	}
	if end.Evict {
		return evictHeld(ctx, h.Replica(), end)
	}
	return err
}

// evictHeld ends r's holds by evicting it, as end has asked.
func evictHeld(ctx context.Context, r *coherence.Replica, end coherence.HoldEnd) error {
	err := evictOne(ctx, coherence.Eviction{Replica: r, Reason: coherence.ToUnhold})
	end.Evicted(r, err == nil)
	return err
}

// updateHost makes the host's copy of some bytes of r valid: by a copy, or by keeping what it has.
func updateHost(ctx context.Context, r *coherence.Replica, bytes region.Range, keep bool) error {
	b := r.State().Buffer()
	t := trackerOf(b)
	switch {
	case !keep:
		return t.host.bring(ctx, b.Over(bytes, coherence.Reads))
	case b.ReadOnly || b.Guard != nil: // no device has newer bytes of these
		return nil
	case b.OnDisk:
		return fault.New(fault.ErrInvalid, "KeepHost for buffer %q, of which the host keeps no older bytes", b)
	}
	var l [1]Lease
	if _, err := t.lockInOrder(ctx, b.Over(bytes, coherence.Writes), &l); err != nil {
		return err
	}
	r.State().KeepHost(r.Memory(), region.Contiguous(bytes))
	EndLease(&l[0], coherence.Cancel, nil)
	return nil
}
