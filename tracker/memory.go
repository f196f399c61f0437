package tracker

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/alloc"
	"github.com/residency/residency/internal/signal"
	"github.com/residency/residency/internal/transfer"
	"github.com/residency/residency/tracker/internal/hostpin"
	"github.com/residency/residency/tracker/internal/ledger"
	"github.com/residency/residency/tracker/internal/queue"
	"github.com/residency/residency/tracker/internal/ranking"
	"github.com/residency/residency/tracker/internal/validity"
)

// A Memory is a place where bytes can be valid: the host, one device, or the disk.
type Memory struct {
	// Immutable. Only a device has dev, and the disk has nothing from there on.
	memoryPort //nolint:unused // package hook calls its methods
	t          *Tracker
	serial     flags // unique in the process, so that an Access can name a memory in a few bits
	name       string
	dev        device.Device
	info       device.Info
	pool       *alloc.Pool
	link       *transfer.Link
	hostLink   *hostpin.Link // nil for the host
	pinsHost   bool          // hostLink may pin
	member     *member       // nil unless processes share the budget

	life            lifetime
	lost            atomic.Pointer[validity.Loss] // set once, when the device is found to be gone
	dropped         atomic.Pointer[LostError]     // the first bytes that were lost with it
	counted         atomic.Pointer[grant]         // a stack of the grants whose acquires are not yet collected
	reserved        atomic.Int64                  // bytes in adopted replicas and mirrored pins, which the pool has reserved
	crowded         atomic.Bool                   // other programs left less than the budget, when last measured
	held            atomic.Int64                  // bytes in held and adopted replicas
	holding         atomic.Int32                  // the number of those replicas
	pendingSeq      atomic.Uint64                 // orders pending leases across buffers
	staging         atomic.Int64                  // of the host's budget: a device's staging, or on the host all of theirs
	promises        atomic.Int32                  // promises and late prefetches under way
	stalled         atomic.Bool                   // a request gave up waiting for a victim, and no lease has settled since
	unlisted, freed atomic.Uint64                 // replicas that evictions have taken from the ranking, and then freed
	ledger          ledger.Ledger
	queue           queue.Room
	peers           sync.Map // the serials of the memories that it copies from directly

	mu sync.Mutex
	// Guarded by mu.
	ranking    ranking.List[*replica]
	sure       int           // ranked replicas with no pending lease that is in doubt
	changing   int           // allocations and evictions under way
	changes    uint64        // rises each time that bytes are taken or freed
	blocks     int           // from Alloc, and not yet freed
	blockFreed signal.Signal // fires when blocks changes
	adopted    map[device.Mem][]*adoption
}

// Device returns the memory's device, or nil for the host and the disk.
func (m *Memory) Device() device.Device {
	if m == nil {
		return nil
	}
	return m.dev
}

// String returns the memory's name.
func (m *Memory) String() string {
	if m == nil {
		return "<nil>"
	}
	return m.name
}

func (m *Memory) isDevice() bool { return m.dev != nil }
func (m *Memory) isHost() bool   { return m.dev == nil && m.pool != nil }
func (m *Memory) isDisk() bool   { return m.pool == nil }

// check checks the receiver and context of an exported method.
func (m *Memory) check(ctx context.Context) error {
	if m == nil || m.t == nil {
		return fail(ErrInvalid, "the memory did not come from Attach or Host")
	}
	if m.isDisk() {
		return fail(ErrInvalid, "the disk only has statistics")
	}
	if err := checkContext(ctx); err != nil {
		return err
	}
	return m.open()
}

// checkDevice is check for what the host cannot do.
func (m *Memory) checkDevice(ctx context.Context) error {
	if err := m.check(ctx); err != nil {
		return err
	}
	if m.isHost() {
		return fail(ErrInvalid, "the host is not a device")
	}
	return nil
}

// open returns ErrClosed if m or its tracker is ending.
func (m *Memory) open() error {
	if err := m.t.usable(); err != nil {
		return err
	}
	if m.life.ending() {
		return fail(ErrClosed, "memory %q is detached", m.name)
	}
	return nil
}

// usable reports why m can serve no new lease.
func (m *Memory) usable() error {
	if err := m.open(); err != nil {
		return err
	}
	if l := m.lost.Load(); l != nil {
		return fmt.Errorf("tracker: %w: %w", ErrLost, l.Cause)
	}
	return nil
}

// sound reports whether m's device, if it has one, is not known to be lost or closed.
func (m *Memory) sound() bool { return !m.isDevice() || m.dev.Err() == nil }

// lasts reports whether m is sound and is not being detached. Only then does a copy in m
// allow another to be dropped.
func (m *Memory) lasts() bool { return m.sound() && !m.life.ending() }

// checkLost reports whether the device is gone. If so, it first withdraws
// everything that was valid there. The caller holds no lock.
func (m *Memory) checkLost() bool {
	if m.sound() {
		return false
	}
	l := &validity.Loss{Cause: fmt.Errorf("%q: %w", m.name, m.dev.Err()), Accident: true}
	if m.lost.CompareAndSwap(nil, l) {
		m.t.log.Error("device lost", "memory", m.name, "error", m.dev.Err())
	}
	// Every caller withdraws, not only the first, so that none returns while bytes still count
	// as valid in m.
	for _, r := range m.allReplicas() {
		r.st.mu.Lock()
		r.shutLocked()
		gone := r.st.withdrawLocked(r, m.lost.Load())
		r.st.mu.Unlock()
		m.noteDropped(r.st.buf, gone)
	}
	m.queue.WakeAll()
	return true
}

// noteDropped keeps the first loss for Detach to report.
func (m *Memory) noteDropped(b *buffer, e *LostError) {
	if e != nil && !b.purgeable {
		m.dropped.CompareAndSwap(nil, e)
	}
}

func (m *Memory) aligned(n int64) int64 { return (n + m.info.Align - 1) &^ (m.info.Align - 1) }
