// Package tracker knows where every byte of a buffer is valid, on the host and
// on any number of devices.
//
// [Register] a slice, then ask a [Memory] for any range of it. The tracker moves
// only what is missing, orders the copies, and evicts under a hard budget:
//
//	l, err := gpu.Acquire(ctx, buf.ReadWrite(lo, hi))
//	// ... run a kernel on l.Arg() and wait for it ...
//	l.Release()
//
// A [Lease] is a range lock, exact to the byte, across all memories: readers
// share, and a writer excludes whoever overlaps it. Requests queue behind
// earlier waiters that they conflict with, so leases are not re-entrant, and
// whoever waits while holding one may wait until the context ends. Take what is
// needed together as one set, with [Memory.AcquireAll].
//
// A call that gives or changes a buffer's contents follows the conflicting tasks that a runtime
// of package task was given before it.
//
// Between Register and [Buffer.Unregister], touch the slice only under a lease
// from [Tracker.Host].
//
// Everything here is safe for concurrent use, except that one Lease is used by
// one goroutine at a time.
package tracker

// This package is the exported API and its documentation. Its types are those of package
// internal/engine, where the work is done. docs/design.md follows one miss through that.
