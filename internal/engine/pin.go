package engine

import (
	"context"
	"errors"
	"fmt"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/engine/coherence"
	"github.com/residency/residency/internal/engine/fault"
	"github.com/residency/residency/internal/engine/room"
)

// Pin pins a buffer's host bytes for m.
func (m *Memory) Pin(ctx context.Context, ref Ref) error {
	st, err := m.pinnable(ctx, ref)
	if st == nil {
		return err
	}
	lack, err := st.PrepareHome()
	if lack != nil {
		err = m.t.host.reserveWaiting(ctx, &lack.Demand, false)
	}
	pins, _ := st.Pins()
	switch cost := m.pinCost(st); {
	case err != nil || pins[&m.mem] != nil:
	case cost == 0:
		_, err = m.pin(ctx, st)
	case st.Buffer().ReadOnly:
		err = fault.New(fault.ErrReadOnly, "the driver of %q may write to buffer %q while it pins it", m.mem.Name, st.Buffer())
	default:
		err = m.pinMirrored(ctx, st, cost)
	}
	return err
}

// pinMirrored pins a buffer that the driver mirrors on the device.
func (m *Memory) pinMirrored(ctx context.Context, st *coherence.State, cost int64) error {
	var noWriters [1]Lease
	defer Release(&noWriters[0])
	if err := m.lockAndReserve(ctx, st.Buffer(), cost, &noWriters); err != nil {
		return err
	}
	pinned, err := m.pin(ctx, st)
	for errors.Is(err, fault.ErrOutOfMemory) && m.reserve(ctx, &room.Demand{For: room.ForDriver}, nil) == nil {
		pinned, err = m.pin(ctx, st)
	}
	if !pinned {
		m.mem.Room.Refund(cost)
	}
	return err
}

// lockAndReserve takes both a range lock against b's writers and some bytes of the budget. It never
// waits for one while it has the other, because a writer may itself be waiting for room.
func (m *Memory) lockAndReserve(ctx context.Context, b *Buffer, n int64, l *[1]Lease) error {
	for {
		if err := m.t.lockRange(ctx, b.Whole(coherence.Reads), l); err != nil {
			return err
		}
		if err := m.reserveBytes(ctx, n, true); !errors.Is(err, fault.ErrOutOfMemory) {
			return err
		}
		Release(&l[0])
		if err := m.reserveBytes(ctx, n, false); err != nil {
			return err
		}
		err := m.t.lockRange(ctx, b.Whole(coherence.Reads|coherence.Try), l)
		if err != nil {
			m.mem.Room.Refund(n)
		}
		if !errors.Is(err, fault.ErrBusy) {
			return err
		}
	}
}

// Unpin undoes Pin.
func (m *Memory) Unpin(ctx context.Context, ref Ref) error {
	st, err := m.pinnable(ctx, ref)
	if st == nil {
		return err
	}
	return m.unpin(ctx, st)
}

// pinnable checks the arguments of Pin and Unpin. It returns a nil state after an error,
// or if there is nothing to pin.
func (m *Memory) pinnable(ctx context.Context, ref Ref) (*coherence.State, error) {
	if err := m.checkDevice(ctx); err != nil {
		return nil, err
	}
	st, err := m.t.stateOf(ref)
	if err != nil || m.mem.Info.Pinning == device.PinNone || st.Buffer().Count == 0 || !st.Buffer().OnHost() {
		return nil, err
	}
	return st, nil
}

func (m *Memory) pinCost(st *coherence.State) int64 {
	if m.mem.Info.Pinning != device.PinMirrored {
		return 0
	}
	return m.mem.Room.Pool.WholeUnits(m.mem.Room.Aligned(st.Buffer().Size()))
}

// withoutCopies calls f with m's pin of st, or nil, while no copy of the buffer is under way.
func (m *Memory) withoutCopies(ctx context.Context, st *coherence.State, f func(device.Pinned) error) error {
	if err := outlast(ctx, st.PauseCopies); err != nil {
		return err
	}
	defer st.ResumeCopies()
	if err := outlast(ctx, func() *coherence.Obstacle { return st.Moving(st.All()) }); err != nil {
		return err
	}
	pins, _ := st.Pins()
	return f(pins[&m.mem])
}

func (m *Memory) pin(ctx context.Context, st *coherence.State) (pinned bool, err error) {
	b := st.Buffer()
	err = m.withoutCopies(ctx, st, func(p device.Pinned) error {
		if err := st.Usable(&m.mem); err != nil || p != nil {
			return err
		}
		p, err := m.mem.Device.Pin(device.Pin{Host: b.Bytes(), ReadOnly: b.ReadOnly})
		if errors.Is(err, fault.ErrOutOfMemory) && m.mem.Info.Pinning == device.PinHost {
			text := fmt.Sprintf("the driver can pin no further %d B of host memory", b.Size())
			if call := new(device.CallError); errors.As(err, &call) {
				text += ": " + call.Error()
			}
			err = fault.Reworded(err, "%s", text)
		}
		if err != nil {
			return fmt.Errorf("tracker: pinning buffer %q for %q: %w", b, m.mem.Name, err)
		}
		st.SetPin(&m.mem, p)
		pinned = true
		return nil
	})
	return pinned, err
}

func (m *Memory) unpin(ctx context.Context, st *coherence.State) error {
	if pins, changing := st.Pins(); pins[&m.mem] == nil && !changing {
		return nil
	}
	return m.withoutCopies(ctx, st, func(p device.Pinned) error {
		if p == nil {
			return nil
		}
		st.SetPin(&m.mem, nil)
		if err := p.Unpin(); err != nil {
			m.t.domain.Log.Warn("unpinning failed", "memory", m.mem.Name, "buffer", st.Buffer().String(), "error", err)
		}
		m.mem.Room.Refund(m.pinCost(st))
		return nil
	})
}
