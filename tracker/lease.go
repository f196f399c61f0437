package tracker

import (
	"context"
	"slices"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/check"
	"github.com/residency/residency/internal/engine"
	"github.com/residency/residency/internal/engine/coherence"
)

// A Lease is the right to use some bytes in one memory. They lie in one
// allocation, and do not move until the lease ends. Any goroutine may use or end
// it, but only one at a time. Ending it again does nothing, and once it has
// ended its other methods return zeros. It must not be copied.
type Lease engine.Lease

func (l *Lease) core() *engine.Lease { return (*engine.Lease)(l) }

// Leases are the leases of one set.
type Leases []*Lease

// Mem returns the allocation that the bytes lie in. It is nil on the host, and
// for an empty lease.
func (l *Lease) Mem() device.Mem { return l.core().Mem() }

// Offset returns where in Mem the lease's lowest byte is. Unless the access was
// Unaligned, that is a multiple of the device's alignment. On the host it counts
// from the start of the buffer.
func (l *Lease) Offset() int64 { return l.core().Offset() }

// Size returns the number of bytes from the lease's lowest to its highest.
func (l *Lease) Size() int64 { return l.core().Size() }

// Origin returns how many bytes past Offset a view's origin is. It is zero
// unless a stride is negative.
func (l *Lease) Origin() int64 { return l.core().Origin() }

// Strides returns the bytes from one element to the next in this memory, for
// each dimension of a view. A plain range has one dimension, and Rows has the
// bytes from one slot to the next. Those of an empty
// lease are zero.
func (l *Lease) Strides() []int64 { return l.core().Strides() }

// Slots returns, for a lease of Rows, the slot of each index. That row starts its slot times Strides()[0]
// bytes into Arg, or on the host into Buffer.Slice. Those span other slots too, which are not the
// lease's. For any other lease it returns nil.
func (l *Lease) Slots() []int32 { return slices.Clone(l.core().Slots()) }

// Arg returns the lease as a kernel argument. It starts at the lease's lowest
// byte, or, for an Unaligned access, Offset()-Arg().Offset bytes before it.
func (l *Lease) Arg() device.Arg { return l.core().Arg() }

// Events returns what has to end before the bytes of an Async lease are used.
// Put them in a command's After.
func (l *Lease) Events() []device.Event { return l.core().Events() }

// Wait waits for Events, and returns the first error among them.
func (l *Lease) Wait(ctx context.Context) error { return engine.AwaitLease(ctx, l.core()) }

// Release ends the lease, and commits a write. Whatever used the bytes must have
// finished. If one of the lease's Events fails, nothing is committed.
func (l *Lease) Release() {
	if !l.core().Leave() {
		engine.Release(l.core())
	}
}

// ReleaseAfter ends the lease while a command that waits for its Events still
// uses the bytes. Later leases and evictions are ordered after ev.
//
// If ev fails, a written range is lost. Only when ev is device.ErrSkipped and
// one of the lease's own Events failed, so that nothing can have been written,
// are the contents as before. A nil ev makes this Release.
func (l *Lease) ReleaseAfter(ev device.Event) {
	if check.IsNil(ev) {
		ev = nil
	}
	engine.EndLease(l.core(), coherence.Commit, ev)
}

// Abort ends the lease. If it could write, its whole range is lost until it is
// written again. Whatever used the bytes must have finished.
func (l *Lease) Abort() { engine.EndLease(l.core(), coherence.Abort, nil) }

// Cancel ends a lease under which nothing was written, and leaves the contents
// as they were. Only if a device evicted its sole copy of some bytes during a Write of them on
// the host, they are lost. The copies for Async leases stop, and their events fail, once
// all that they are for have been cancelled.
func (l *Lease) Cancel() { engine.EndLease(l.core(), coherence.Cancel, nil) }

// Release releases every lease.
func (ls Leases) Release() {
	for _, l := range ls.byPlace() {
		l.Release()
	}
}

// ReleaseAfter releases every lease after ev, whose command waits for the Events
// of them all. If one of those fails and the command is skipped, nothing is lost.
func (ls Leases) ReleaseAfter(ev device.Event) {
	var all []device.Event
	if len(ls) > 1 {
		all = ls.Events()
	}
	for _, l := range ls.byPlace() {
		l.core().Blame(all)
		l.ReleaseAfter(ev)
	}
}

// Abort aborts every lease.
func (ls Leases) Abort() {
	for _, l := range ls {
		l.Abort()
	}
}

// Cancel cancels every lease.
func (ls Leases) Cancel() {
	for _, l := range ls {
		l.Cancel()
	}
}

// Events returns the events of all the leases.
func (ls Leases) Events() []device.Event {
	var all []device.Event
	for _, l := range ls {
		for _, ev := range l.Events() {
			if len(all) == 0 || all[len(all)-1] != ev {
				all = append(all, ev)
			}
		}
	}
	return all
}

func (ls Leases) byPlace() Leases {
	if len(ls) < coherence.LargeSet {
		return ls
	}
	return sameAs[*Lease](coherence.ByRank(sameAs[*engine.Lease](ls)))
}
