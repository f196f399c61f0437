package tracker

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/residency/residency/device"
	"github.com/residency/residency/region"
)

// Every error from this package matches one of these with errors.Is, or else a
// context's or a device's error, or is a *FileError.
var (
	// ErrRange is a range or view that is reversed, overflows, leaves its
	// buffer or passes a stated limit.
	ErrRange = errors.New("bad range")
	// ErrOverlap is an overlap that cannot be served: of two registrations, of
	// two holds, of a written view with itself, or of a write with another
	// access of its set on a different memory.
	ErrOverlap = errors.New("overlap")
	// ErrAlignment is an access that has to lie in a given allocation, where it
	// would not start at an aligned offset (Access.Unaligned lifts that demand),
	// or would stick out of a held range.
	ErrAlignment = errors.New("misaligned")
	// ErrOutOfMemory is a request that does not fit; see OutOfMemoryError. It is
	// also host memory that cannot be had, or pinned.
	ErrOutOfMemory = device.ErrOutOfMemory
	// ErrBusy means that an Access.Try would have had to wait for a lease, or
	// that a held range cannot be evicted.
	ErrBusy = errors.New("in use")
	// ErrLost is a read of bytes that have no valid copy. See LostError.
	ErrLost = errors.New("data lost")
	// ErrClosed is the use of a tracker, memory, buffer, lease or hold that has
	// ended or is ending.
	ErrClosed = errors.New("closed")
	// ErrReadOnly is a write to a buffer registered with ReadOnly.
	ErrReadOnly = errors.New("read-only buffer")
	// ErrType is an element type that has pointers or no size, or that is not
	// the buffer's.
	ErrType = errors.New("bad element type")
	// ErrNotFound is an id or slice that no buffer has, or a range that is not
	// held.
	ErrNotFound = errors.New("not found")
	// ErrMisuse is a write that no lease allowed. See MisuseError and Debug.
	ErrMisuse = errors.New("write without a write lease")
	// ErrInvalid is any other bad argument.
	ErrInvalid = device.ErrInvalid
)

func fail(kind error, format string, args ...any) error {
	return fmt.Errorf("tracker: %w: %s", kind, fmt.Sprintf(format, args...))
}

// A LostError names bytes that have no valid copy. It matches ErrLost and its
// Cause. Writing the bytes again mends them.
type LostError struct {
	Buffer string       // the label, or else the id
	Range  region.Range // in bytes; the first of possibly several
	Cause  error
}

func (e *LostError) Error() string {
	return fmt.Sprintf("tracker: %v: bytes %v of buffer %q: %v", ErrLost, e.Range, e.Buffer, e.Cause)
}

// Unwrap returns ErrLost and e.Cause.
func (e *LostError) Unwrap() []error { return []error{ErrLost, e.Cause} }

// An OutOfMemoryError says why a request does not fit. It matches
// ErrOutOfMemory. Figures are bytes.
type OutOfMemoryError struct {
	Device   string
	Asked    int64 // by one access, or by a whole set that can never fit
	MaxAlloc int64 // the device's largest allocation
	Usage
	Holders []Holder // the largest few, largest first
	Err     error    // the driver's refusal, or what other programs have, if the budget had room
}

// A Holder is the part of a memory that buffers with one label keep from being
// evicted.
type Holder struct {
	Label string // or the id of a buffer that has none
	Bytes int64
}

func (e *OutOfMemoryError) Error() string {
	if e.Device == hostName {
		return "tracker: out of host memory: " + e.detail()
	}
	return fmt.Sprintf("tracker: %v: %s", ErrOutOfMemory, e.detail())
}

func (e *OutOfMemoryError) detail() string {
	var s strings.Builder
	fmt.Fprintf(&s, "%d B asked of %q: budget %d, leased %d, held %d, locked %d, idle %d, cached %d, free %d",
		e.Asked, e.Device, e.Budget, e.Leased, e.Held, e.Locked, e.Idle, e.Cached, e.Free)
	if e.Staging > 0 {
		fmt.Fprintf(&s, ", staging %d", e.Staging)
	}
	if e.Others > 0 {
		fmt.Fprintf(&s, ", left to other processes %d", e.Others)
	}
	if e.Asked > e.MaxAlloc {
		fmt.Fprintf(&s, ", largest allocation %d", e.MaxAlloc)
	}
	if over := e.Asked - (e.Budget - e.Held - e.Locked); over > 0 {
		fmt.Fprintf(&s, "; even with nothing leased, it needs %d B more than there is room for", over)
	}
	for i, h := range e.Holders {
		if i == 0 {
			s.WriteString("; largest holders:")
		}
		fmt.Fprintf(&s, " %q %d", h.Label, h.Bytes)
	}
	if e.Err != nil {
		fmt.Fprintf(&s, "; %v", e.Err)
	}
	if e.Device == hostName && e.Locked > 0 {
		s.WriteString("; buffers from Allocate are locked on the host unless the tracker has a SpillDir")
	} else if e.Device == hostName {
		s.WriteString("; the host's SetBudget changes the budget")
	}
	return s.String()
}

// Unwrap returns ErrOutOfMemory, and e.Err if there is one.
func (e *OutOfMemoryError) Unwrap() []error {
	if e.Err == nil {
		return []error{ErrOutOfMemory}
	}
	return []error{ErrOutOfMemory, e.Err}
}

// A WaitError is a wait that its context cut short. It matches the context's
// error.
type WaitError struct {
	For string // what was waited for
	// Leases describes, in debug mode, the oldest few that may have been in the
	// way, and where they were taken.
	Leases []string
	Err    error
}

func (e *WaitError) Error() string {
	first := fmt.Sprintf("tracker: waiting for %s: %v", e.For, e.Err)
	return strings.Join(append([]string{first}, e.Leases...), "\n")
}

// Unwrap returns e.Err.
func (e *WaitError) Unwrap() error { return e.Err }

// cutShort reports whether err is the end of ctx.
func cutShort(ctx context.Context, err error) bool {
	return ctx.Err() != nil && errors.Is(err, ctx.Err())
}

// A MisuseError is a stray write that debug mode has found. It matches ErrMisuse.
// The bytes may differ between memories until they are written again.
type MisuseError struct {
	Buffer string       // the label, or else the id
	Memory string       // where it was written
	Range  region.Range // in bytes; it contains what changed
	Taken  string       // on a device, the call stack that took the read lease, or the kernel and argument of its task
}

func (e *MisuseError) Error() string {
	s := fmt.Sprintf("tracker: %v: bytes %v of buffer %q changed on %q", ErrMisuse, e.Range, e.Buffer, e.Memory)
	if e.Taken != "" {
		s += " under a read lease taken at" + e.Taken
	}
	return s
}

// Unwrap returns ErrMisuse.
func (e *MisuseError) Unwrap() error { return ErrMisuse }

// A causeError matches err with errors.Is, but has its own text, because that of err would
// name the wrong cause.
type causeError struct {
	text string
	err  error
}

func (e *causeError) Error() string { return e.text }

func (e *causeError) Unwrap() error { return e.err }
