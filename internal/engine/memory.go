package engine

import (
	"cmp"
	"context"
	"sync"
	"sync/atomic"

	"github.com/residency/residency/device"
	"github.com/residency/residency/evict"
	"github.com/residency/residency/internal/alloc"
	"github.com/residency/residency/internal/engine/coherence"
	"github.com/residency/residency/internal/engine/copier"
	"github.com/residency/residency/internal/engine/fault"
	"github.com/residency/residency/internal/engine/room"
	"github.com/residency/residency/internal/observe"
)

// A Memory is tracker.Memory, which describes the methods that the two share.
type Memory struct {
	mem coherence.Memory
	t   *Tracker // immutable

	promises atomic.Int32 // promises and late prefetches under way
	staging  atomic.Int64 // of the host's budget: a device's staging, or on the host all of theirs
	released sync.Once    // a Detach and a Close can overlap, and only one may close the link
}

// serials makes the serial of a memory unique in the process, so that an access can name one in a few bits.
var serials atomic.Uint64

func memoryOf(m *coherence.Memory) *Memory { return m.Owner.(*Memory) }

// newMemory returns a memory that has no room, link or serial yet.
func (t *Tracker) newMemory(kind copier.Kind, name string, info device.Info) *Memory {
	m := &Memory{t: t}
	c := &m.mem
	c.Owner, c.Domain, c.Info = m, &t.domain, info
	c.Kind, c.Name, c.Observers = kind, name, &t.domain.Observers
	return m
}

// openRoom gives m, which has its link, its budget.
func (m *Memory) openRoom(pool *alloc.Pool, policy evict.Policy) {
	c := &m.mem
	c.Room = room.New(room.Config{
		Owner: m, Name: c.Name, Info: c.Info, Pool: pool, Policy: policy, Tickets: &c.Domain.Tickets, Ledger: &c.Ledger, Log: c.Domain.Log,
		Staging: c.Link, Hits: c.Collect, Settle: func(r room.Replica) { settleReplica(r.(*coherence.Replica)) },
	})
}

// Core returns m as package coherence knows it. m is not nil.
func (m *Memory) Core() *coherence.Memory { return &m.mem }

// ID returns zero for a memory that is nil or zero.
func (m *Memory) ID() observe.MemoryID {
	if m == nil {
		return observe.MemoryID{}
	}
	return m.mem.MemoryID
}

// Check checks the receiver and the context of an exported method.
func (m *Memory) Check(ctx context.Context) error {
	if err := m.checkKind(); err != nil {
		return err
	}
	return cmp.Or(fault.CheckContext(ctx), m.mem.Open())
}

// checkKind refuses a memory that can have no lease.
func (m *Memory) checkKind() error {
	switch {
	case m == nil || m.t == nil:
		return fault.New(fault.ErrInvalid, "the memory did not come from Attach or Host")
	case m.mem.IsDisk():
		return fault.New(fault.ErrInvalid, "the disk only has statistics")
	}
	return nil
}

// checkDevice is Check for what the host cannot do.
func (m *Memory) checkDevice(ctx context.Context) error {
	err := m.Check(ctx)
	if err == nil && m.mem.IsHost() {
		return fault.New(fault.ErrInvalid, "the host is not a device")
	}
	return err
}

// memoryFor returns the memory of an access that was given to m, or to the tracker if m is nil.
// It takes no lock, and returns nil if there is none.
func (t *Tracker) memoryFor(m *Memory, a Access) *Memory {
	switch serial := a.Serial(); {
	case m == nil:
		return (*t.memories.Load())[serial]
	case serial == 0 || serial == m.mem.Serial:
		return m
	}
	return nil
}

// locate is memoryFor that checks the buffer of a too, and says what is wrong.
func (t *Tracker) locate(m *Memory, a Access) (*coherence.Memory, error) {
	if err := t.owns(a.Buffer()); err != nil {
		return nil, err
	}
	switch found := t.memoryFor(m, a); {
	case found != nil:
		return &found.mem, nil
	case m != nil:
		return nil, fault.New(fault.ErrInvalid, "an access given to %q is On another memory", m.mem.Name)
	case a.Serial() == 0:
		return nil, fault.New(fault.ErrInvalid, "an access names no memory: use On")
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if _, _, ok := t.detached.Get(int64(a.Serial())); ok {
		return nil, fault.New(fault.ErrClosed, "an access is On a detached memory")
	}
	return nil, fault.New(fault.ErrInvalid, "an access is On another tracker's memory")
}

// resolve checks an access that was given to m, or to the tracker if m is nil.
func (t *Tracker) resolve(m *Memory, a Access, into *coherence.Target) error {
	on, err := t.locate(m, a)
	if err != nil {
		return err
	}
	return into.Resolve(on, a)
}
