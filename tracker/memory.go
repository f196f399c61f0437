package tracker

import (
	"context"

	"github.com/residency/residency/device"
	"github.com/residency/residency/evict"
	"github.com/residency/residency/internal/engine"
	"github.com/residency/residency/internal/engine/fault"
	"github.com/residency/residency/pool"
	"github.com/residency/residency/region"
)

// A Memory is a place where bytes can be valid: the host, one device, or the disk.
type Memory engine.Memory

func (m *Memory) core() *engine.Memory { return (*engine.Memory)(m) }

// A MemoryOption configures Attach.
type MemoryOption engine.MemoryOption

// Budget limits the bytes taken from the device's driver, caches and staging
// included. The default is what the device reports, less a margin. A driver that
// takes memory in whole units (device.Info.Granularity) may be given the rest of the
// last unit too.
func Budget(bytes int64) MemoryOption {
	return func(c *engine.MemoryConfig) {
		c.Pool.Budget = bytes
		if bytes <= 0 {
			c.Err = fault.New(ErrInvalid, "budget of %d B", bytes)
		}
	}
}

// Policy chooses what to evict. A policy serves one memory. The default is
// evict.New().
func Policy(p evict.Policy) MemoryOption {
	return func(c *engine.MemoryConfig) { c.Policy = p }
}

// Name names a memory in errors and reports. The default is the device's name.
func Name(s string) MemoryOption {
	return func(c *engine.MemoryConfig) { c.Name = s }
}

// NoCache makes every replica a driver allocation of its own, freed at once, so
// that a device's checks for stray accesses stay sharp. Replicas still share the
// units of a driver that has them, and the headroom of one that grows when room is short.
func NoCache() MemoryOption {
	return func(c *engine.MemoryConfig) { c.Pool.NoCache = true }
}

// Staging limits the pinned host memory through which large copies pass. The
// default is 64 MiB, and zero turns staging off. Where pinning helps, Attach pins
// it, up to an eighth of the budget.
func Staging(bytes int64) MemoryOption {
	return func(c *engine.MemoryConfig) {
		c.Staging = bytes
		if bytes < 0 {
			c.Err = fault.New(ErrInvalid, "staging of %d B", bytes)
		}
	}
}

// Attach adds a device. It stays the caller's to close, after Detach or Close.
func (t *Tracker) Attach(dev device.Device, opts ...MemoryOption) (*Memory, error) {
	m, err := t.core().Attach(dev, func(c *engine.MemoryConfig) { apply(c, opts) })
	return (*Memory)(m), err
}

// Detach removes the device from its tracker, after writing back what only it
// has, and frees everything on it. It does not close the device. Leases, holds and
// errors are as for Buffer.Unregister. While it is the home of a buffer from package
// share, Detach gives ErrBusy.
func (m *Memory) Detach(ctx context.Context) error { return m.core().Detach(ctx) }

// Device returns the memory's device, or nil for the host and the disk.
func (m *Memory) Device() device.Device {
	if m == nil {
		return nil
	}
	return m.core().Core().Device
}

// String returns the memory's name.
func (m *Memory) String() string {
	if m == nil {
		return "<nil>"
	}
	return m.core().ID().Name
}

// Room returns the bytes that a set can have in m once all other leases end: the
// budget, less what is held or locked.
//
// A set past the largest allocation may also lose the rest of a unit for each
// allocation that it needs.
//
// Room leaves out the rest of the driver's units that held and locked bytes lie in. It
// also leaves out what other programs have taken, if the driver can report that and
// it came to light at Attach or in a request; while that lasts, Room asks the driver.
func (m *Memory) Room() int64 {
	if m == nil || m.core().Core().Room == nil {
		return 0
	}
	return m.core().Core().Room.Available()
}

// SetBudget changes the budget. Lowering it evicts, and waits for leases as long
// as ctx lasts. After an error the old budget stands.
func (m *Memory) SetBudget(ctx context.Context, bytes int64) error {
	return m.core().SetBudget(ctx, bytes)
}

// Trim gives the driver back the memory that is cached for reuse, and the
// staging. It evicts nothing.
func (m *Memory) Trim(ctx context.Context) error { return m.core().Trim(ctx) }

// Alloc takes scratch memory under m's budget, evicting and waiting as an acquire
// does. The tracker does not follow its contents. It counts as locked until it is
// freed, and Detach and Close wait for that.
func (m *Memory) Alloc(ctx context.Context, size int64) (pool.Block, error) {
	block, err := m.core().Alloc(ctx, size)
	return pool.Block(block), err
}

// Evict frees the buffer's replicas in m, after writing back what only they
// have. It waits for their leases. A held range stays and gives ErrBusy, once the
// rest is gone; but weak holds end.
func (m *Memory) Evict(ctx context.Context, buf Ref) error { return m.core().Evict(ctx, refOf(buf)) }

// Hint tells the eviction policy when the bytes of a are next needed in m: at a
// positive time on any scale that all hints for m share, evict.Never for "done
// with for now", or evict.Unknown to take a hint back. It applies to every
// replica that overlaps a, until that replica's next use.
func (m *Memory) Hint(a Access, next int64) error { return m.core().Hint(a.core(), next) }

// Prefetch starts bringing the bytes of a into m, and returns without waiting
// for them, or for the events and write-backs of what it evicts. On the host, that
// writes them back ahead of need. For a Write it only allocates.
//
// Like a Try, it fails rather than wait for a lease. Nor does it evict what was
// prefetched and not yet used, until many prefetches have failed for that reason or more
// replicas have come than m holds. It leaves room for the acquire of an earlier prefetch that was
// refused. A copy that fails later is left to the next acquire.
func (m *Memory) Prefetch(ctx context.Context, a Access) error {
	return m.core().Prefetch(ctx, a.core())
}

// Pin pins a buffer's host memory in place, so that copies between it and m run
// at the speed of the link with no staging. Pinning is slower than one copy, so
// it pays for buffers that move again and again. It lasts until Unpin, or the end
// of the buffer or of m.
//
// Where the driver mirrors pinned memory on the device (device.PinMirrored), the
// buffer's size counts against the budget, Pin waits for writers like a read, and
// a ReadOnly buffer is refused. Pin does nothing where pinning gains nothing,
// or for a buffer that is a file or can be spilled.
// After an error, copies work as before.
func (m *Memory) Pin(ctx context.Context, buf Ref) error { return m.core().Pin(ctx, refOf(buf)) }

// Unpin undoes Pin, once the buffer's copies have ended.
func (m *Memory) Unpin(ctx context.Context, buf Ref) error { return m.core().Unpin(ctx, refOf(buf)) }

// A Description is what an access comes to on one memory.
type Description struct {
	Buffer        ID
	Bytes         region.Shape
	Reads, Writes bool

	// Need is the part of a device's budget that a replica for it takes: nothing on the
	// host or in a held range.
	Need int64
	// Resident is how many of its bytes are in the memory, or will be once the
	// copies and writes under way have ended.
	Resident int64
}

// Describe checks a as an acquire on m would, and describes it. It has no effect
// and calls no driver, so a scheduler can use it to place work.
func (m *Memory) Describe(a Access) (Description, error) {
	d, err := m.core().Describe(a.core())
	return Description{ID(d.Buffer), d.Bytes, d.Reads, d.Writes, d.Need, d.Resident}, err
}
