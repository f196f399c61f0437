package coherence

import (
	"cmp"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/engine/copier"
	"github.com/residency/residency/internal/engine/event"
	"github.com/residency/residency/internal/engine/fault"
	"github.com/residency/residency/internal/engine/ledger"
	"github.com/residency/residency/internal/engine/queue"
	"github.com/residency/residency/internal/engine/room"
	"github.com/residency/residency/internal/engine/validity"
	"github.com/residency/residency/internal/observe"
)

// A Domain is what the buffers and memories of one tracker have in common.
type Domain struct {
	// Immutable.
	Host, Disk   *Memory
	Debug        bool
	HostBudgeted bool // buffers from Allocate count against the host's budget
	Log          *slog.Logger
	// MapHome gives a buffer from Allocate its bytes on the host.
	MapHome func(*Buffer) error

	Life      Lifetime
	Observers observe.Observers
	Tickets   queue.Tickets
	Live      atomic.Int64  // see live.go
	turns     atomic.Uint64 // orders the copies of jobs
	diskReads readHistory
	spreading spreadLimit
}

// Usable returns ErrClosed once the tracker is ending.
func (d *Domain) Usable() error {
	if d.Life.Ending() {
		return fault.New(fault.ErrClosed, "the tracker is closed")
	}
	return nil
}

// A Lifetime says whether a buffer, memory or tracker is usable. Several teardowns may be under way.
type Lifetime struct {
	teardowns atomic.Int32
	ended     atomic.Bool
}

// Begin starts a teardown. Either Fail or End follows.
func (l *Lifetime) Begin() { l.teardowns.Add(1) }

// Fail ends a teardown that has destroyed nothing.
func (l *Lifetime) Fail() { l.teardowns.Add(-1) }

// End ends the life for good.
func (l *Lifetime) End() { l.ended.Store(true) }

// Ending reports whether a teardown is under way, or has succeeded.
func (l *Lifetime) Ending() bool { return l.teardowns.Load() != 0 }

// Ended reports whether a teardown has succeeded.
func (l *Lifetime) Ended() bool { return l.ended.Load() }

// A Memory is a place where bytes can be valid: the host, one device, or the disk.
type Memory struct {
	// Immutable.
	copier.Endpoint
	Owner  any // for the caller to find its own by
	Domain *Domain
	Device device.Device // nil for the host and the disk
	Info   device.Info
	Room   *room.Room // nil for the disk

	Life       Lifetime
	Ledger     ledger.Ledger
	Peers      sync.Map                        // the serials of the memories that it copies from directly
	homes      sync.Map                        // the States whose home is on this device
	lost       atomic.Pointer[validity.Loss]   // set once, when the device is found to be gone
	dropped    atomic.Pointer[fault.LostError] // the first bytes that were lost with it
	counted    atomic.Pointer[Grant]           // a stack of the grants whose acquires are not yet collected
	pendingSeq atomic.Uint64                   // orders pending leases across buffers
}

func (m *Memory) String() string { return m.Name }

// BySerial orders memories by age: the host, the disk, and then the devices.
func BySerial(a, b *Memory) int { return cmp.Compare(a.Serial, b.Serial) }

// Open returns ErrClosed if m or its tracker is ending.
func (m *Memory) Open() error {
	if m.Life.Ending() && !m.Domain.Life.Ending() {
		return fault.New(fault.ErrClosed, "memory %q is detached", m.Name)
	}
	return m.Domain.Usable()
}

// Usable reports why m can serve no new lease.
func (m *Memory) Usable() error {
	if err := m.Open(); err != nil {
		return err
	}
	if l := m.lost.Load(); l != nil {
		return fmt.Errorf("tracker: %w: %w", fault.ErrLost, l.Cause)
	}
	return nil
}

// sound reports whether m's device, if it has one, is not known to be lost or closed.
func (m *Memory) sound() bool { return m.Device == nil || m.Device.Err() == nil }

// lasts reports whether m is sound and is not being detached. Only then does a copy in m
// allow another to be dropped.
func (m *Memory) lasts() bool { return m.sound() && !m.Life.Ending() }

// CheckLost reports whether the device is gone. If so, it first withdraws everything that was
// valid there.
func (m *Memory) CheckLost() bool {
	if m.sound() {
		return false
	}
	l := &validity.Loss{Cause: fmt.Errorf("%q: %w", m.Name, m.Device.Err()), Accident: true}
	if m.lost.CompareAndSwap(nil, l) {
		m.Domain.Log.Error("device lost", "memory", m.Name, "error", m.Device.Err())
	}
	// Every caller withdraws, not only the first, so that none returns while bytes still count
	// as valid in m.
	for _, r := range append(m.Replicas(), m.Homes()...) {
		r.st.mu.Lock()
		r.shutLocked()
		gone := r.st.withdrawLocked(r, m.lost.Load())
		r.st.mu.Unlock()
		m.noteDropped(r.st.buf, gone)
	}
	m.Room.WakeAll()
	return true
}

func (m *Memory) noteDropped(b *Buffer, e *fault.LostError) {
	if e != nil && !b.Purgeable {
		m.dropped.CompareAndSwap(nil, e)
	}
}

// Dropped returns the error for the first bytes that were lost with the device, if any were.
func (m *Memory) Dropped() error {
	if lost := m.dropped.Load(); lost != nil {
		return lost
	}
	return nil
}

// Replicas returns the replicas in m that have memory, other than homes.
func (m *Memory) Replicas() (all []*Replica) {
	if m.Room != nil {
		for _, r := range m.Room.Replicas() {
			all = append(all, r.(*Replica))
		}
	}
	return all
}

// CountStall charges a wait that ends now to b in m.
func (m *Memory) CountStall(b *Buffer, s event.Stall) {
	s.Parts(func(kind observe.RecordKind, from, to time.Duration) {
		counter := ledger.EventWaits
		if kind == observe.CopyWait {
			counter = ledger.CopyWaits
		}
		m.Ledger.Of(b.Label).AddTimed(counter, 1, int64(to-from))
		if m.Observers.Any() {
			m.Observers.Tell(observe.Record{Kind: kind, Memory: m.MemoryID, Name: b.String(), Start: observe.TimeOf(from), Duration: to - from})
		}
	})
}
