// Package alloc is the caching allocator behind package pool, whose comments are
// the contract of what the two have in common. It adds what an owner that evicts
// needs: where to place a block, blocks that are never evicted, and a Scan for the
// blocks whose move or eviction makes room.
//
// A chunk is one driver allocation, and is divided into slots:
//
//   - A lone chunk has one slot.
//   - A slab has equal slots, for the small blocks of one size class.
//   - An arena has slots of any size, which split and merge. A free one is a gap.
//
// Where the driver takes memory in units (device.Info.Granularity), a chunk costs
// whole units, so blocks share arenas. Elsewhere they get slabs and lone chunks,
// which are quicker to reuse.
//
// Pool.mu guards the accounts, chunks, slots and waiters. It is never held during a wait, a poll
// or a call of the driver: a step that needs one returns a chore to the loop that took the lock.
package alloc

import (
	"context"
	"fmt"
	"math"
	"sync"

	"github.com/residency/residency/device"
)

// Config is pool.Config.
type Config struct {
	Budget  int64
	NoCache bool
}

// A Pool allocates the memory of one device.
type Pool struct {
	// Immutable.
	dev     device.Device
	info    device.Info
	unit    int64 // the driver's granularity, or one if alignment is as coarse
	noCache bool

	// mu guards the rest. Unexported methods are called with it held, unless they say that they take it.
	mu sync.Mutex

	budget   int64
	targets  []int64 // of the SetBudget calls that are waiting
	limit    int64   // the least of budget and targets
	reserved int64
	closing  int  // Close calls that have not given up
	evicting bool // a Scan has had to name victims since much was last free; see move.go

	// taken is the cost of all chunks. The four figures after it are parts of it;
	// the rest is chunks kept only by pending events.
	taken    int64
	occupied int64 // chunks with a live block
	idle     int64 // chunks in byAge
	opening  int64 // chunks that the driver is allocating
	freeing  int64 // chunks that the driver is freeing

	inUse, locked, blocks int64
	growers               int64 // blocks that were given headroom
	peak, peakInUse       int64
	driverAllocs          int64
	returned              int64 // bytes ever given back to the driver

	classes [numClasses]class
	bins    []*bin // by rising size
	gaps    gaps
	byAge   list[chunk] // chunks with no live or pending block, oldest first
	divided list[chunk] // slabs and arenas
	byMem   map[device.Mem]*chunk
	fixed   fixedBlocks

	pending list[pending]
	tickets uint64 // blocks that have ever been pending
	waiters list[waiter]
}

// New is pool.New.
func New(dev device.Device, cfg Config) (*Pool, error) {
	if dev == nil {
		return nil, fmt.Errorf("pool: nil device: %w", device.ErrInvalid)
	}
	info := dev.Info()
	if info.Align <= 0 || info.Align&(info.Align-1) != 0 {
		return nil, fmt.Errorf("pool: alignment %d of %s is no power of two: %w", info.Align, info.Name, device.ErrInvalid)
	}
	if g := info.Granularity; g < 0 || g&(g-1) != 0 {
		return nil, fmt.Errorf("pool: granularity %d of %s is no power of two: %w", g, info.Name, device.ErrInvalid)
	}
	if info.MaxAlloc <= 0 {
		info.MaxAlloc = info.Capacity
	}
	info.MaxAlloc &^= info.Align - 1 // so a size that fits still does once aligned
	budget, err := resolveBudget(info, cfg.Budget)
	if err != nil {
		return nil, err
	}
	p := &Pool{dev: dev, info: info, unit: 1, noCache: cfg.NoCache, budget: budget, limit: budget, byMem: map[device.Mem]*chunk{}}
	if info.Granularity > info.Align {
		p.unit = info.Granularity
	}
	return p, nil
}

// MaxBlock returns the size of the largest block that the device allows.
func (p *Pool) MaxBlock() int64 { return p.info.MaxAlloc }

// HasUnits reports whether the driver rounds allocations up further than blocks are.
func (p *Pool) HasUnits() bool { return p.unit > 1 }

// Caches reports whether a freed block can be reused with no driver call.
func (p *Pool) Caches() bool { return !p.noCache }

// WholeUnits rounds n up to what the driver takes for an allocation of n bytes.
func (p *Pool) WholeUnits(n int64) int64 { return (n + p.unit - 1) &^ (p.unit - 1) }

func (p *Pool) align(size int64) int64 {
	return (size + p.info.Align - 1) &^ (p.info.Align - 1)
}

// Stats has the fields of pool.Stats, and one more.
type Stats struct {
	Budget, Allocated, InUse, Locked, Reserved, Cached, Stranded, Peak int64
	Blocks, DriverAllocs                                               int64

	Fixed int64 // the part of InUse that is fixed
}

// Budget returns the budget.
func (p *Pool) Budget() int64 {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.budget
}

// Stats never waits for the driver.
func (p *Pool) Stats() Stats {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.stats()
}

func (p *Pool) stats() Stats {
	allocated := p.allocated()
	cached := allocated - p.inUse - p.reserved
	return Stats{
		Budget:       p.budget,
		Allocated:    allocated,
		InUse:        p.inUse,
		Locked:       p.locked,
		Reserved:     p.reserved,
		Cached:       cached,
		Stranded:     min(cached, p.occupied-p.inUse),
		Peak:         p.peak,
		Blocks:       p.blocks,
		DriverAllocs: p.driverAllocs,
		Fixed:        p.fixed.bytes,
	}
}

// allocated leaves out the part of the last unit that lies past the budget.
func (p *Pool) allocated() int64 { return min(p.taken-p.opening+p.reserved, p.budget) }

// Close is pool.Pool.Close.
func (p *Pool) Close(ctx context.Context) error {
	p.mu.Lock()
	p.closing++
	p.notify()
	for p.blocks > 0 || p.pending.len > 0 || p.opening > 0 || p.freeing > 0 {
		w := p.enlist(ctx)
		p.mu.Unlock()
		err := p.wait(w)
		p.mu.Lock()
		if err != nil {
			defer p.mu.Unlock()
			p.closing--
			return fmt.Errorf("pool: closing with %d live and %d pending blocks: %w", p.blocks, p.pending.len, err)
		}
	}
	idle := p.retire(everything)
	p.mu.Unlock()
	return p.release(idle)
}

// everything is more bytes than any pool has.
const everything = math.MaxInt64

func (p *Pool) shut() bool { return p.closing > 0 }
