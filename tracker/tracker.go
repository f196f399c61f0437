package tracker

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/residency/residency/internal/disk"
	"github.com/residency/residency/internal/hook"
	"github.com/residency/residency/internal/hostmem"
	"github.com/residency/residency/internal/signal"
	"github.com/residency/residency/tracker/internal/hostpin"
	"github.com/residency/residency/tracker/internal/queue"
)

// A Tracker keeps buffers coherent across the host and its attached devices.
type Tracker struct {
	// Immutable.
	trackerPort //nolint:unused // package hook calls its methods
	host, disk  *Memory
	hostConfig
	ram    *hostpin.Host  // under the pool of the host
	homes  *hostmem.Arena // of mapped buffers from Allocate
	spill  *disk.Spill    // nil unless buffers from Allocate can be spilled
	broken error          // from an option
	log    *slog.Logger
	debug  *debugger // nil unless in debug mode

	observers  hook.Observers
	buffers    registry
	life       lifetime
	lastID     atomic.Uint64
	tickets    queue.Tickets
	turns      atomic.Uint64 // orders the copies of jobs
	settler    *settler
	schedulers *schedulers
	diskReads  readHistory
	charging   chan struct{}  // full while a request charges the host for pages
	jobs       sync.WaitGroup // the goroutines that Close waits for

	mu       sync.Mutex
	memories atomic.Pointer[map[flags]*Memory] // by serial, the host too; copied on write under mu
	detached rangeSet                          // guarded by mu; the serials of detached memories

	late *latePrefetches // guarded by mu

	failedTeardowns uint64        // guarded by mu
	teardownEnded   signal.Signal // guarded by mu; fires when a teardown fails or succeeds
}

// An Option configures New.
type Option func(*Tracker)

// Logger reports what no call returns: a lost device, staging that could not be
// pinned, memory that the driver would not take back.
func Logger(l *slog.Logger) Option {
	return func(t *Tracker) { t.log = l }
}

// New returns a tracker with no devices.
func New(opts ...Option) *Tracker {
	t := &Tracker{
		detached: newRangeSet(),
	}
	for _, opt := range opts {
		if opt != nil {
			opt(t)
		}
	}
	if t.log == nil && t.debug != nil {
		t.log = slog.Default()
	}
	t.log = cmp.Or(t.log, slog.New(slog.DiscardHandler))
	t.buffers.init()
	t.schedulers = new(schedulers)
	t.settler, t.late = &settler{jobs: &t.jobs}, new(latePrefetches)
	t.openHost()
	hook.Offer[hook.Tracker](t, trackerHooks{t})
	t.memories.Store(&map[flags]*Memory{t.host.serial: t.host})
	return t
}

// Close unregisters every buffer and detaches every device. It does not close the
// devices. It first waits for every task that has been submitted. Leases, holds and errors are as
// for Buffer.Unregister; if one buffer cannot be saved, the others still are. Once it has
// succeeded no goroutine or driver call is left, and calling it again does nothing.
func (t *Tracker) Close(ctx context.Context) error {
	if t.Host() == nil {
		return t.check()
	}
	if err := checkContext(ctx); err != nil || t.life.ended.Load() {
		return err
	}
	turn, err := t.followSchedulers(ctx, hook.Call{All: true, Saves: true})
	if err != nil {
		return err
	}
	defer turn.end()
	t.mu.Lock()
	t.life.teardowns.Add(1)
	t.mu.Unlock()
	memories := t.Memories()
	if _, err := t.drain(ctx, nil, memories); err != nil {
		t.failTeardown(&t.life)
		return err
	}
	losses := []error{turn.unwritten}
	for _, b := range t.buffers.all() {
		if b.endUnused() || b.st.Load() == endedState {
			continue
		}
		st := b.st.Load()
		st.life.teardowns.Add(1)
		losses = append(losses, st.end(ctx))
	}
	for _, m := range memories {
		m.life.teardowns.Add(1)
		m.end(ctx)
	}
	t.settler.stop()
	t.jobs.Wait()
	t.closeHost(ctx)
	t.finishTeardown(&t.life)
	return errors.Join(losses...)
}

// Host returns the host's memory, where registered buffers are the slices themselves.
func (t *Tracker) Host() *Memory {
	if t == nil {
		return nil
	}
	return t.host
}

// Memories returns the attached devices' memories, oldest first.
func (t *Tracker) Memories() []*Memory {
	if t.Host() == nil {
		return nil
	}
	all := slices.SortedFunc(maps.Values(*t.memories.Load()), bySerial)
	return all[1:] // the host is the oldest
}

func bySerial(a, b *Memory) int { return cmp.Compare(a.serial, b.serial) }

// check is like usable, but also refuses a tracker that did not come from New.
func (t *Tracker) check() error {
	if t.Host() == nil {
		return fail(ErrInvalid, "the tracker did not come from New")
	}
	return cmp.Or(t.usable(), t.broken)
}

func (t *Tracker) usable() error {
	if t.life.ending() {
		return fail(ErrClosed, "the tracker is closed")
	}
	return nil
}

func (t *Tracker) buffer(ref Ref) (*buffer, error) {
	if err := t.check(); err != nil {
		return nil, err
	}
	if ref == nil {
		return nil, fail(ErrInvalid, "nil buffer")
	}
	return ref.resolve(t)
}

// memoryFor returns the memory of an access that was given to m, or to the
// tracker if m is nil. It takes no lock unless it fails.
func (t *Tracker) memoryFor(m *Memory, f flags) (*Memory, error) {
	serial := f >> serialShift
	switch {
	case m != nil && (serial == 0 || serial == m.serial):
		return m, nil
	case m != nil:
		return nil, fail(ErrInvalid, "an access given to %q is On another memory", m.name)
	case serial == 0:
		return nil, fail(ErrInvalid, "an access names no memory: use On")
	}
	if m := (*t.memories.Load())[serial]; m != nil {
		return m, nil
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if _, _, ok := t.detached.Get(int64(serial)); ok {
		return nil, fail(ErrClosed, "an access is On a detached memory")
	}
	return nil, fail(ErrInvalid, "an access is On another tracker's memory")
}

// A lifetime says whether a buffer, memory or tracker is usable. Each teardown adds one to
// teardowns, and takes it off again only if it fails. So zero means usable.
type lifetime struct {
	teardowns atomic.Int32
	ended     atomic.Bool
}

func (l *lifetime) ending() bool { return l.teardowns.Load() != 0 }

func checkContext(ctx context.Context) error {
	if ctx == nil {
		return fail(ErrInvalid, "nil context")
	}
	return nil
}

var started = time.Now()

// clock reads only the monotonic clock, at half the cost of time.Now.
func clock() time.Duration { return time.Since(started) }
