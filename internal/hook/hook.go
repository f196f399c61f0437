// Package hook is how share, inspect and task reach into tracker, and inspect into
// task, through no exported name of those packages.
//
// A type that offers something embeds a Port under an unexported alias. That gives
// it two methods which only this package can name, so the compiler checks each Open.
package hook

import (
	"context"

	"github.com/residency/residency/device"
	"github.com/residency/residency/region"
)

// A Port holds what its owner offers to other packages of this module.
type Port[T any] struct{ offered T }

func (p *Port[T]) get() T  { return p.offered }
func (p *Port[T]) set(v T) { p.offered = v }

// Open returns what the owner of a Port offers.
func Open[T any](owner interface{ get() T }) T { return owner.get() }

// Offer sets what the owner of a Port offers, before anyone opens it.
func Offer[T any](owner interface{ set(T) }, v T) { owner.set(v) }

// WithGuard returns the tracker.BufferOption that puts a buffer under g.
func WithGuard[Option ~func(Config) Config, Config any, P interface {
	*Config
	set(Guard)
}](g Guard) Option {
	return func(c Config) Config { P(&c).set(g); return c }
}

// WithBudget returns the tracker.MemoryOption that puts a memory under b.
func WithBudget[Option ~func(Config), Config interface{ set(SharedBudget) }](b SharedBudget) Option {
	return func(c Config) { c.set(b) }
}

// A Tracker is what a tracker.Tracker offers. Buffers are named by their tracker.ID.
type Tracker interface {
	Inspector

	// Retain makes evictions write back some bytes of a purgeable buffer, until
	// release is called, once. It returns nil if the buffer is not purgeable or has
	// ended. Neither function waits or calls a driver.
	Retain(buffer uint64, bytes region.Shape) (release func())

	// Resolve returns the id and bytes of a tracker.Ref, and an Unregister that follows no task. It sets
	// a *tracker.Access to a write of the whole buffer.
	Resolve(ref, access any) (buffer uint64, bytes region.Shape, unregister func(context.Context) error, err error)
	// Schedule makes the tracker's calls follow the tasks of s, until stop is called.
	Schedule(s Scheduler) (stop func())
	// CountQueued adds n to the number of uses that schedulers have queued for the buffer of a
	// *tracker.Access. Calls ask the schedulers only while that is not zero. The access itself
	// follows no task from then on.
	CountQueued(access any, n int32)
	// Lost returns a *tracker.LostError for some bytes of the buffer of a *tracker.Access.
	Lost(access any, bytes region.Shape, cause error) error
	// Fail is Abort for tracker.Leases, whose loss Flush and teardowns then report.
	Fail(leases any, cause error)
	// Ascending reports whether a tracker.Access names adjacent elements, lowest first.
	Ascending(access any) bool
	// Discard is Buffer.Discard for a tracker.Access that Describe has accepted.
	Discard(ctx context.Context, access any) error

	// MakeReadWrite gives a *tracker.Access that mode.
	MakeReadWrite(access any)

	// Dimensions returns how many strides a lease of a tracker.Access has. Describe must
	// have accepted the access.
	Dimensions(access any) int

	// HasHostBudget reports whether buffers from Allocate need room on the host.
	HasHostBudget() bool

	// HostBytes is Buffer.Slice for a *tracker.Lease on the host, in bytes.
	HostBytes(lease any) []byte

	// AppendEvents appends the Events of a *tracker.Lease. Where one stands for many
	// it appends those, since a device can wait only for its own without the host.
	AppendEvents(events []device.Event, lease any) []device.Event

	// ReleaseAfter ends a *tracker.Lease under which a chain of commands runs, from
	// first to last. If first is skipped, for whatever event, nothing is lost. The
	// last may be a PartialWrite.
	ReleaseAfter(lease any, first, last device.Event)

	// Debugging reports whether the tracker is in debug mode.
	Debugging() bool
	// NameLease makes debug mode describe a *tracker.Lease by its users, not its call stack.
	NameLease(lease any, users []string)

	// InTheWay names a buffer if some lease conflicts with an access to its bytes, and else
	// returns "". In debug mode it also describes those leases, as a WaitError does.
	InTheWay(buffer uint64, bytes region.Shape, write bool) (name string, leases []string)
}

// A PartialWrite is an event whose failure loses only some bytes of a lease.
type PartialWrite interface {
	// Spoiled returns those bytes, once the event has been seen to fail. It calls no driver.
	Spoiled() []region.Range
}

// A ChainQueue is a device.Queue that may launch several kernels faster than one by one.
type ChainQueue interface {
	// LaunchChain queues as many of the launches as it chooses, from the first. The others
	// have no After, and each follows the one before. It appends an event for each that it
	// has queued, which may end only with the last. An error is that of the next launch.
	LaunchChain(events []device.Event, launches []device.Launch) ([]device.Event, error)
}

// A Memory is what a tracker.Memory offers.
type Memory interface {
	ID() MemoryID

	// Leases describes, in debug mode, the memory's oldest few, as a WaitError does.
	Leases() []string

	// Widen makes a *tracker.Access, which Describe has accepted, name a plain range of its
	// buffer. It reports whether a lease of that would move nothing: the bytes are all valid,
	// and aligned, in one replica. For a shared buffer, and in debug mode, it reports false.
	Widen(access any, bytes region.Range) bool

	// OutlastTeardowns returns the result of call, which uses some buffers on the
	// memory. If an Unregister, Detach or Close makes that ErrClosed, it waits for the
	// teardown, and repeats the call if the teardown failed. The caller must hold no
	// lease, since a teardown waits for those.
	OutlastTeardowns(ctx context.Context, buffers []uint64, call func() error) error
}

// Identify names a *tracker.Memory. It returns zero for one that is nil or zero.
func Identify[M interface {
	comparable
	get() Memory
}](m M) MemoryID {
	if m == *new(M) || m.get() == nil {
		return MemoryID{}
	}
	return m.get().ID()
}
