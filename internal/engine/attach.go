package engine

import (
	"cmp"
	"fmt"
	"maps"
	"reflect"

	"github.com/residency/residency/device"
	"github.com/residency/residency/evict"
	"github.com/residency/residency/internal/alloc"
	"github.com/residency/residency/internal/check"
	"github.com/residency/residency/internal/engine/copier"
	"github.com/residency/residency/internal/engine/fault"
	"github.com/residency/residency/internal/engine/room"
	"github.com/residency/residency/internal/transfer"
)

// A MemoryConfig is what the options of Attach set.
type MemoryConfig struct {
	Name    string
	Pool    alloc.Config
	Policy  evict.Policy
	Staging int64
	Shared  room.SharedBudget
	Err     error // of a bad option
}

// A MemoryOption is tracker.MemoryOption.
type MemoryOption func(*MemoryConfig)

// WithBudget puts a memory under a budget that processes share.
func WithBudget(b room.SharedBudget) MemoryOption { return func(c *MemoryConfig) { c.Shared = b } }

// Attach adds a device.
func (t *Tracker) Attach(dev device.Device, configure MemoryOption) (*Memory, error) {
	if err := t.check(); err != nil {
		return nil, err
	}
	if check.IsNil(dev) {
		return nil, fault.New(fault.ErrInvalid, "nil device")
	}
	c := MemoryConfig{Name: dev.Info().Name, Staging: transfer.DefaultStaging}
	configure(&c)
	switch {
	case c.Err != nil:
		return nil, c.Err
	case c.Shared != nil && c.Pool.Budget != 0:
		return nil, fault.New(fault.ErrInvalid, "%q is given both a shared budget and its own", c.Name)
	case c.Shared != nil:
		c.Pool.Budget = c.Shared.Total()
	}
	m, err := t.openDevice(dev, c)
	if err != nil {
		return nil, fmt.Errorf("tracker: attaching %q: %w", c.Name, err)
	}
	if err := t.list(m); err != nil {
		m.mem.Room.Share().End()
		m.refundStaging()
		return nil, err
	}
	for _, o := range t.Memories() {
		m.notePeer(o)
		o.notePeer(m)
	}
	m.mem.Room.Measure()
	m.mem.Link.Warm(stagingBudget{m}.Limit())
	return m, nil
}

func (t *Tracker) openDevice(dev device.Device, c MemoryConfig) (*Memory, error) {
	pool, err := alloc.New(dev, c.Pool)
	if err = cmp.Or(err, dev.Err()); err != nil {
		return nil, err
	}
	if check.IsNil(c.Policy) {
		c.Policy = evict.New()
	}
	info := dev.Info()
	info.MaxAlloc = pool.MaxBlock()
	m := t.newMemory(copier.Device, c.Name, info)
	m.mem.Device, m.mem.Pins = dev, t.ram.Link(dev)
	m.mem.MayPin = func() bool { return info.Pinning == device.PinHost && c.Staging > 0 && !m.mem.Life.Ending() }
	m.mem.Link = transfer.New(dev, transfer.Config{Staging: c.Staging, HostBytes: t.stagingLimit(), Budget: stagingBudget{m}, Log: t.domain.Log})
	m.openRoom(pool, c.Policy)
	if err := m.chargeStaging(); err != nil {
		return nil, err
	}
	if c.Shared != nil {
		if err := m.mem.Room.JoinBudget(c.Shared, member{m}); err != nil {
			m.refundStaging()
			return nil, err
		}
	}
	return m, nil
}

// notePeer records whether m can copy straight from src. It asks the driver now, because
// copies are planned under a lock, where no driver may be called.
func (m *Memory) notePeer(src *Memory) {
	if m != src && m.mem.Device.Reaches(src.mem.Device) {
		m.mem.Peers.Store(src.mem.Serial, true)
	}
}

// list gives m its serial, and adds it to t's memories.
func (t *Tracker) list(m *Memory) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if err := t.domain.Usable(); err != nil { // under mu, so that Close lists m or refuses it
		return err
	}
	all := maps.Clone(*t.memories.Load())
	for _, o := range all {
		if reflect.ValueOf(m.mem.Device).Comparable() && o.mem.Device == m.mem.Device {
			return fault.New(fault.ErrInvalid, "device %q is attached already", m.mem.Name)
		}
	}
	m.mem.Serial = serials.Add(1)
	all[m.mem.Serial] = m
	t.memories.Store(&all)
	return nil
}
