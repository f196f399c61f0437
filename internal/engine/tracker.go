package engine

import (
	"cmp"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/residency/residency/internal/disk"
	"github.com/residency/residency/internal/engine/coherence"
	"github.com/residency/residency/internal/engine/fault"
	"github.com/residency/residency/internal/engine/hostpin"
	"github.com/residency/residency/internal/hostmem"
	"github.com/residency/residency/internal/observe"
	"github.com/residency/residency/internal/signal"
	"github.com/residency/residency/region"
)

// A Tracker is tracker.Tracker, which describes the methods that the two share.
type Tracker struct {
	// Immutable once it is open.
	domain     coherence.Domain
	config     Config
	host, disk *Memory
	ram        *hostpin.Host  // under the pool of the host
	homes      *hostmem.Arena // of mapped buffers from Allocate
	spill      *disk.Spill    // nil unless buffers from Allocate can be spilled
	debug      *debugger      // nil unless in debug mode

	buffers registry
	lastID  atomic.Uint64
	settler settler
	jobs    sync.WaitGroup // the goroutines that Close waits for

	mu       sync.Mutex
	memories atomic.Pointer[map[uint64]*Memory] // by serial, the host too; copied on write under mu
	// Guarded by mu.
	detached        *region.Map[struct{}] // the serials of detached memories
	schedulers      []Scheduler           // copied on write
	late            latePrefetches
	failedTeardowns uint64
	teardownEnded   signal.Signal // fires when a teardown fails or succeeds
}

// A Config is what the options of tracker.New set.
type Config struct {
	Log        *slog.Logger
	Debug      bool
	HostBudget int64 // zero for none
	SpillDir   string
	SpillLimit int64
	Err        error // of a bad option
}

// Config returns the settings of t, which may be changed until Open.
func (t *Tracker) Config() *Config { return &t.config }

// Open readies a zero Tracker.
func (t *Tracker) Open() {
	c, d := &t.config, &t.domain
	if c.Debug {
		t.debug, c.Log = newDebugger(), cmp.Or(c.Log, slog.Default())
	}
	d.Log, d.Debug, d.HostBudgeted, d.MapHome = cmp.Or(c.Log, slog.New(slog.DiscardHandler)), c.Debug, c.HostBudget > 0, t.mapHome
	t.detached = region.NewMap(func(_, _ struct{}) bool { return true })
	t.settler.jobs = &t.jobs
	t.buffers.init()
	t.openHost()
	t.memories.Store(&map[uint64]*Memory{t.host.mem.Serial: t.host})
}

// Host returns nil unless t is open.
func (t *Tracker) Host() *Memory {
	if t == nil {
		return nil
	}
	return t.host
}

// Disk returns nil unless t is open.
func (t *Tracker) Disk() *Memory {
	if t == nil {
		return nil
	}
	return t.disk
}

// Memories returns the attached devices' memories, oldest first.
func (t *Tracker) Memories() []*Memory {
	if t.Host() == nil {
		return nil
	}
	all := slices.SortedFunc(maps.Values(*t.memories.Load()), func(a, b *Memory) int { return coherence.BySerial(&a.mem, &b.mem) })
	return all[1:] // the host is the oldest
}

// Observers returns who is told of copies, evictions, stalls and kernels.
func (t *Tracker) Observers() *observe.Observers { return &t.domain.Observers }

// AwaitJobs waits for t's goroutines. No other call may be under way.
func (t *Tracker) AwaitJobs() { t.jobs.Wait() }

// check refuses a tracker that is not open, is ending, or was given a bad option.
func (t *Tracker) check() error {
	if t.Host() == nil {
		return fault.New(fault.ErrInvalid, "the tracker did not come from New")
	}
	return cmp.Or(t.domain.Usable(), t.config.Err)
}

// checkLost notices the devices that are gone.
func (t *Tracker) checkLost() {
	for _, m := range t.Memories() {
		m.mem.CheckLost()
	}
}

// trackerOf returns the tracker of b.
func trackerOf(b *Buffer) *Tracker { return memoryOf(b.Domain.Host).t }
