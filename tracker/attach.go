package tracker

import (
	"fmt"
	"maps"
	"reflect"
	"sync/atomic"

	"github.com/residency/residency/device"
	"github.com/residency/residency/evict"
	"github.com/residency/residency/internal/alloc"
	"github.com/residency/residency/internal/check"
	"github.com/residency/residency/internal/hook"
	"github.com/residency/residency/internal/transfer"
	"github.com/residency/residency/tracker/internal/ranking"
)

var serials atomic.Uint64

type memoryConfig struct {
	name       string
	pool       alloc.Config
	policy     evict.Policy
	staging    int64
	budgetPort //nolint:unused // package hook calls its methods
	err        error
}

type budgetPort = hook.Port[hook.SharedBudget] //nolint:unused // it is embedded

// A MemoryOption configures Attach.
type MemoryOption func(*memoryConfig)

// Budget limits the bytes taken from the device's driver, caches and staging
// included. The default is what the device reports, less a margin. A driver that
// takes memory in whole units (device.Info.Granularity) may be given the rest of the
// last unit too.
func Budget(bytes int64) MemoryOption {
	return func(c *memoryConfig) {
		c.pool.Budget = bytes
		if bytes <= 0 {
			c.err = fail(ErrInvalid, "budget of %d B", bytes)
		}
	}
}

// Policy chooses what to evict. A policy serves one memory. The default is
// evict.New().
func Policy(p evict.Policy) MemoryOption {
	return func(c *memoryConfig) { c.policy = p }
}

// Name names a memory in errors and reports. The default is the device's name.
func Name(s string) MemoryOption {
	return func(c *memoryConfig) { c.name = s }
}

// NoCache makes every replica a driver allocation of its own, freed at once, so
// that a device's checks for stray accesses stay sharp. Replicas still share the
// units of a driver that has them, and the headroom of one that grows when room is short.
func NoCache() MemoryOption {
	return func(c *memoryConfig) { c.pool.NoCache = true }
}

// Staging limits the pinned host memory through which large copies pass. The
// default is 64 MiB, and zero turns staging off. Where pinning helps, Attach pins
// it, up to an eighth of the budget.
func Staging(bytes int64) MemoryOption {
	return func(c *memoryConfig) {
		c.staging = bytes
		if bytes < 0 {
			c.err = fail(ErrInvalid, "staging of %d B", bytes)
		}
	}
}

// Attach adds a device. It stays the caller's to close, after Detach or Close.
func (t *Tracker) Attach(dev device.Device, opts ...MemoryOption) (*Memory, error) {
	if err := t.check(); err != nil {
		return nil, err
	}
	if check.IsNil(dev) {
		return nil, fail(ErrInvalid, "nil device")
	}
	info := dev.Info()
	c := memoryConfig{name: info.Name, staging: transfer.DefaultStaging}
	for _, opt := range opts {
		if opt != nil {
			opt(&c)
		}
	}
	if c.err != nil {
		return nil, c.err
	}
	shared := hook.Open(&c)
	if shared != nil {
		if c.pool.Budget != 0 {
			return nil, fail(ErrInvalid, "%q is given both a shared budget and its own", c.name)
		}
		c.pool.Budget = shared.Total()
	}
	if check.IsNil(c.policy) {
		c.policy = evict.New()
	}
	p, err := alloc.New(dev, c.pool)
	if err == nil {
		err = dev.Err()
	}
	if err != nil {
		return nil, fmt.Errorf("tracker: attaching %q: %w", c.name, err)
	}
	info.MaxAlloc = p.MaxBlock()
	m := &Memory{
		t: t, name: c.name, dev: dev, info: info, pool: p, ranking: ranking.New[*replica](c.policy),
		adopted: map[device.Mem][]*adoption{},
	}
	hook.Offer[hook.Memory](m, memoryHooks{m})
	m.link = transfer.New(dev, transfer.Config{Staging: c.staging, HostBytes: t.stagingLimit(), Budget: stagingBudget{m}, Log: t.log})
	m.hostLink, m.pinsHost = t.ram.Link(dev), info.Pinning == device.PinHost && c.staging > 0
	if err := m.chargeStaging(); err != nil {
		return nil, fmt.Errorf("tracker: attaching %q: %w", c.name, err)
	}
	if shared != nil {
		if err := m.join(shared); err != nil {
			m.refundStaging()
			return nil, fmt.Errorf("tracker: attaching %q: %w", c.name, err)
		}
	}
	if err := t.list(m); err != nil {
		m.member.end()
		m.refundStaging()
		return nil, err
	}
	for _, o := range t.Memories() {
		m.notePeer(o)
		o.notePeer(m)
	}
	m.measure()
	m.link.Warm(p.Budget() / stagingShare)
	return m, nil
}

// notePeer records whether m can copy straight from src. It asks the driver now, because
// copies are planned under a lock, where no driver may be called.
func (m *Memory) notePeer(src *Memory) {
	if m != src && m.dev.Reaches(src.dev) {
		m.peers.Store(src.serial, true)
	}
}

func (m *Memory) reaches(src *Memory) bool {
	_, ok := m.peers.Load(src.serial)
	return ok
}

// list gives m its serial, and adds it to t's memories.
func (t *Tracker) list(m *Memory) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if err := t.usable(); err != nil { // under mu, so that Close lists m or refuses it
		return err
	}
	all := maps.Clone(*t.memories.Load())
	for _, o := range all {
		if reflect.ValueOf(m.dev).Comparable() && o.dev == m.dev {
			return fail(ErrInvalid, "device %q is attached already", m.name)
		}
	}
	m.serial = flags(serials.Add(1))
	all[m.serial] = m
	t.memories.Store(&all)
	return nil
}
