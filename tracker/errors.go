package tracker

import (
	"github.com/residency/residency/internal/disk"
	"github.com/residency/residency/internal/engine/fault"
)

// Every error from this package matches one of these with errors.Is, or else a
// context's or a device's error, or is a *FileError.
var (
	// ErrRange is a range or view that is reversed, overflows, leaves its
	// buffer or passes a stated limit.
	ErrRange = fault.ErrRange
	// ErrOverlap is an overlap that cannot be served: of two registrations, of
	// two holds, of a written view with itself, or of a write with another
	// access of its set on a different memory.
	ErrOverlap = fault.ErrOverlap
	// ErrAlignment is an access that has to lie in a given allocation, where it
	// would not start at an aligned offset (Access.Unaligned lifts that demand),
	// or would stick out of a held range.
	ErrAlignment = fault.ErrAlignment
	// ErrOutOfMemory is a request that does not fit; see OutOfMemoryError. It is
	// also host memory that cannot be had, or pinned.
	ErrOutOfMemory = fault.ErrOutOfMemory
	// ErrBusy means that an Access.Try would have had to wait for a lease, or
	// that a held range cannot be evicted.
	ErrBusy = fault.ErrBusy
	// ErrLost is a read of bytes that have no valid copy. See LostError.
	ErrLost = fault.ErrLost
	// ErrClosed is the use of a tracker, memory, buffer, lease or hold that has
	// ended or is ending.
	ErrClosed = fault.ErrClosed
	// ErrReadOnly is a write to a buffer registered with ReadOnly.
	ErrReadOnly = fault.ErrReadOnly
	// ErrType is an element type that has pointers or no size, or that is not
	// the buffer's.
	ErrType = fault.ErrType
	// ErrNotFound is an id or slice that no buffer has, or a range that is not
	// held.
	ErrNotFound = fault.ErrNotFound
	// ErrMisuse is a write that no lease allowed. See MisuseError and Debug.
	ErrMisuse = fault.ErrMisuse
	// ErrInvalid is any other bad argument.
	ErrInvalid = fault.ErrInvalid
)

// A LostError names bytes that have no valid copy. It matches ErrLost and its
// Cause. Writing the bytes again mends them. Its fields are:
//
//	Buffer string       // the label, or else the id
//	Range  region.Range // in bytes; the first of possibly several
//	Cause  error
type LostError = fault.LostError

// An OutOfMemoryError says why a request does not fit. It matches
// ErrOutOfMemory. Figures are bytes. Its fields are:
//
//	Device   string
//	Asked    int64    // by one access, or by a whole set that can never fit
//	MaxAlloc int64    // the device's largest allocation
//	Usage
//	Holders  []Holder // the largest few, largest first
//	Err      error    // the driver's refusal, or what other programs have, if the budget had room
type OutOfMemoryError = fault.OutOfMemoryError

// A Holder is the part of a memory that buffers with one label keep from being
// evicted. Its fields are:
//
//	Label string // or the id of a buffer that has none
//	Bytes int64
type Holder = fault.Holder

// A WaitError is a wait that its context cut short. It matches the context's
// error. Its fields are:
//
//	For    string   // what was waited for
//	Leases []string // in debug mode, the oldest few that may have been in the way, and where they were taken
//	Err    error
type WaitError = fault.WaitError

// A MisuseError is a stray write that debug mode has found. It matches ErrMisuse.
// The bytes may differ between memories until they are written again. Its fields are:
//
//	Buffer string       // the label, or else the id
//	Memory string       // where it was written
//	Range  region.Range // in bytes; it contains what changed
//	Taken  string       // on a device, the call stack that took the read lease, or the kernel and argument of its task
type MisuseError = fault.MisuseError

// A FileError is a failure of a buffer's file or of the spill file. No valid copy has been
// dropped, so the call can be repeated once the cause is mended. But the bytes that a failed sync
// leaves in doubt, or that a file turns out not to have, are lost unless another memory has them.
// Reading those gives a LostError with the FileError as its cause. Its fields are:
//
//	Op     string // "open", "read", "write", "sync" or "close"
//	Path   string // the file, or the folder if no spill file could be made in it
//	Offset int64  // where in the file a read or a write failed
//	Err    error  // the cause, which errors.Is finds
//
// The cause is io.ErrUnexpectedEOF for a file that is too short, os.ErrClosed for a closed
// one, syscall.ENOSPC for a full disk or a spill file at its limit, and otherwise the system's.
type FileError = disk.Error
