package tracker

import (
	"sync/atomic"

	"github.com/residency/residency/tracker/internal/gate"
)

// An Access names some bytes of a buffer and what will be done with them. It
// comes from a Buffer or a View, and its methods return it with an option set.
// Bad bounds surface at the acquire.
type Access struct {
	// Four words, so that the compiler keeps an Access in registers.
	_     [0]func()
	src   *handle
	at    elements
	flags flags
}

// elements are indices as the user gave them. For a view, lo is its hash.
type elements struct{ lo, hi int }

// A handle is what an access is made from: a whole buffer, or a view of one.
type handle struct {
	last atomic.Pointer[grant] // of the latest miss through this handle; any stale value is safe
	buf  *buffer               // immutable
	view *view                 // immutable; nil for the buffer itself
}

// flags holds an access's mode and options, and above them a memory's serial.
type flags uint64

const (
	reads flags = 1 << iota
	writes
	async
	try
	unaligned
	packed
	viewed
	scheduled // it belongs to a task, or its call has had its turn among the tasks

	modeBits    = reads | writes
	layoutBits  = unaligned | packed | viewed // these tell grants of the same elements apart
	serialShift = 8
	optionBits  = flags(1)<<serialShift - 1
)

// mode returns the kind of lease that an access with these flags takes.
func (f flags) mode() gate.Mode { return rules[f&modeBits].Mode }

// On names the memory of an access in Tracker.AcquireAll.
func (a Access) On(m *Memory) Access {
	a.flags &= optionBits
	if m != nil {
		a.flags |= m.serial << serialShift
	}
	return a
}

// Unaligned lets the lease start at any offset, for kernels that take one. That
// spares a copy within the device when the bytes are already there.
func (a Access) Unaligned() Access {
	a.flags |= unaligned
	return a
}

// Packed lets a device keep a view's rows without the gaps between them, so a
// tile takes only its own size. Read the resulting layout from Lease.Strides:
// the gaps stay on the host, in a held range, in a view whose dimensions
// interleave, and where the view overlaps a different write of its set. With Unaligned
// too, the view may lie in any replica around it, at that replica's strides.
func (a Access) Packed() Access {
	if a.flags&viewed != 0 {
		a.flags |= packed
	}
	return a
}

// Try makes the acquire, and any set that a is in, fail rather than wait for a
// task or a lease to end: with ErrBusy for a conflict, and with ErrOutOfMemory for room.
// It still waits for copies and events.
func (a Access) Try() Access {
	a.flags |= try
	return a
}

// Async makes the acquire return without waiting for copies or for the events
// of earlier leases. Whatever uses the bytes must wait for Lease.Events: until
// then, the lease's memory may still hold what is being evicted for it. The acquire
// still waits for tasks that conflict, and for leases that conflict or take the room. It waits
// for an eviction only if no one victim's memory can take its bytes.
//
// The events can be those of earlier commands on the same device, readers
// included. If one of them fails, so does what waits for it.
func (a Access) Async() Access {
	a.flags |= async
	return a
}

// reading returns a as a read.
func (a Access) reading() Access {
	a.flags = a.flags&^modeBits | reads
	return a
}
