package stream

import (
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/residency/residency/device"
)

// A Mem is an allocation.
type Mem struct {
	// Immutable.
	dev      *Device
	block    Block
	imported bool

	freed atomic.Bool
	users users // guarded by dev.ordering
}

// Size returns the size in bytes.
func (m *Mem) Size() int64 { return m.block.Size }

// Handle returns Block.Handle.
func (m *Mem) Handle() uint64 { return m.block.Handle }

// State returns Block.State.
func (m *Mem) State() any { return m.block.State }

// Driver returns the driver that the memory belongs to.
func (m *Mem) Driver() Driver { return m.dev.driver }

// Alloc takes memory from the driver.
func (d *Device) Alloc(a device.Allocation) (device.Mem, error) {
	return d.add(false, func() (Block, error) {
		switch limit := d.cfg.Info.MaxAlloc; {
		case a.Size <= 0:
			return Block{}, Invalid("allocation of %d bytes", a.Size)
		case a.Size > limit:
			return Block{}, fmt.Errorf("%w: %d bytes exceed the largest allocation, %d", device.ErrOutOfMemory, a.Size, limit)
		case a.Shared == nil:
			return d.driver.Alloc(a.Size)
		case d.cfg.Info.Card == "":
			return Block{}, fmt.Errorf("%w: %s cannot share memory between processes", errors.ErrUnsupported, d.cfg.Info.Name)
		}
		return d.driver.AllocShared(a.Size, a.Shared)
	})
}

// Import returns a Mem for the caller's memory, which find describes.
func (d *Device) Import(find func() (Block, error)) (device.Mem, error) { return d.add(true, find) }

func (d *Device) add(imported bool, get func() (Block, error)) (device.Mem, error) {
	var made device.Mem
	err := d.Use(func() error {
		block, err := get()
		if err != nil {
			return err
		}
		m := &Mem{dev: d, block: block, imported: imported}
		d.mems.add(m)
		made = m
		return nil
	})
	return made, err
}

// Free gives up a Mem. It works on a lost device too.
func (d *Device) Free(mem device.Mem) error {
	d.gate.RLock()
	defer d.gate.RUnlock()
	if d.closed.Load() {
		return d.Err()
	}
	m, err := d.Mem(mem)
	if err != nil {
		return err
	}
	return d.note(m.free())
}

var errFreed = Invalid("memory was freed")

func (m *Mem) free() error {
	if m.freed.Swap(true) {
		return errFreed
	}
	m.dev.mems.remove(m)
	return m.dev.driver.Free(m.block, m.imported)
}

// Mem returns mem if it is a live allocation of d.
func (d *Device) Mem(mem device.Mem) (*Mem, error) {
	m, _ := mem.(*Mem)
	switch {
	case m == nil || m.dev != d:
		return nil, Invalid("memory does not belong to device %s", d.cfg.Info.Name)
	case m.freed.Load():
		return nil, errFreed
	}
	return m, nil
}

// source is Mem for the source of a copy, which may be on a device in reach.
func (d *Device) source(mem device.Mem) (*Mem, error) {
	if m, _ := mem.(*Mem); m != nil && d.Reaches(m.dev) {
		return m.dev.Mem(m)
	}
	return d.Mem(mem)
}
