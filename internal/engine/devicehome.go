package engine

import (
	"context"
	"errors"
	"fmt"
	"os"
	"reflect"
	"sync"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/engine/coherence"
	"github.com/residency/residency/internal/engine/fault"
	"github.com/residency/residency/internal/engine/room"
)

// CheckHome returns an error unless m is a device of t that can be the home of a shared buffer.
func (t *Tracker) CheckHome(ctx context.Context, m *Memory) error {
	switch err := m.checkDevice(ctx); {
	case err != nil:
		return err
	case m.t != t:
		return fault.New(fault.ErrInvalid, "memory %q belongs to another tracker", m.mem.Name)
	case m.mem.Info.Card == "":
		return fmt.Errorf("%w: the %s driver of %q cannot share its memory between processes", errors.ErrUnsupported, m.mem.Info.Backend, m.mem.Name)
	}
	return m.mem.Usable()
}

// NewHome makes or maps the memory that s describes, for RegisterOnDevice. Each process charges a budget of
// its own for it. A shared budget is charged once, by the maker, who gets the pledge for that.
func (m *Memory) NewHome(ctx context.Context, size int64, s *device.Shared) (_ *coherence.DeviceHome, pledge *os.File, err error) {
	in, size := m.mem.Room, max(size, 1)
	if limit := m.mem.Info.MaxAlloc; size > limit { // before anything is evicted or waited for
		return nil, nil, fault.New(fault.ErrOutOfMemory, "%d B asked of %q, whose largest allocation is %d", size, m.mem.Name, limit)
	}
	cost := in.Pool.WholeUnits(in.Aligned(size))
	if in.Share() != nil && s.File != nil {
		cost = 0
	} else if err := m.reserveBytes(ctx, cost, false); err != nil {
		return nil, nil, err
	}
	mem, err := m.mem.Device.Alloc(device.Allocation{Size: size, Shared: s})
	for errors.Is(err, device.ErrOutOfMemory) && m.reserve(ctx, &room.Demand{For: room.ForDriver}, nil) == nil {
		mem, err = m.mem.Device.Alloc(device.Allocation{Size: size, Shared: s})
	}
	if err != nil {
		in.Refund(cost)
		return nil, nil, m.reserveError(ctx, err)
	}
	if in.Share() != nil && cost > 0 {
		pledge, err = in.Share().Pledge(ctx, cost)
		cost = 0
	}
	end := sync.OnceFunc(func() {
		if err := m.mem.Device.Free(mem); err != nil {
			in.Log.Warn("freeing device memory failed", "memory", in.Name, "error", err)
		}
		in.Refund(cost)
	})
	if err != nil {
		end()
		return nil, nil, err
	}
	return &coherence.DeviceHome{Memory: &m.mem, Mem: mem, End: end}, pledge, nil
}

// RegisterOnDevice makes a buffer of the n elements in home, which it takes over unless it fails. c has a guard.
func (t *Tracker) RegisterOnDevice(typ reflect.Type, home *coherence.DeviceHome, n int, c BufferConfig) (*Handle, error) {
	c.home, c.Purgeable = home, false // no replica has bytes that the home lacks
	b, err := t.newBuffer(typ, n, &c)
	if err != nil {
		return nil, err
	}
	return t.add(b, &c, nil)
}
