// Package fault has the errors of the engine. Package tracker exports and documents them.
package fault

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/residency/residency/device"
	"github.com/residency/residency/region"
)

// The kinds of error.
var (
	ErrRange       = errors.New("bad range")
	ErrOverlap     = errors.New("overlap")
	ErrAlignment   = errors.New("misaligned")
	ErrOutOfMemory = device.ErrOutOfMemory
	ErrBusy        = errors.New("in use")
	ErrLost        = errors.New("data lost")
	ErrClosed      = errors.New("closed")
	ErrReadOnly    = errors.New("read-only buffer")
	ErrType        = errors.New("bad element type")
	ErrNotFound    = errors.New("not found")
	ErrMisuse      = errors.New("write without a write lease")
	ErrInvalid     = device.ErrInvalid
)

// HostName is the name of the host's memory.
const HostName = "host"

// New returns an error of a kind.
func New(kind error, format string, args ...any) error {
	return fmt.Errorf("tracker: %w: %s", kind, fmt.Sprintf(format, args...))
}

// As is errors.As for an error that is not joined with others. It spares a miss the reflection.
func As[T error](err error) (found T, ok bool) {
	for ; err != nil && !ok; err = errors.Unwrap(err) {
		found, ok = err.(T) //nolint:errorlint // the loop unwraps
	}
	return found, ok
}

// CheckContext refuses a nil context.
func CheckContext(ctx context.Context) error {
	if ctx == nil {
		return New(ErrInvalid, "nil context")
	}
	return nil
}

// Reworded returns an error that matches err but has its own text, where that of err would name
// the wrong cause.
func Reworded(err error, format string, args ...any) error {
	return &reworded{fmt.Sprintf(format, args...), err}
}

type reworded struct {
	text string
	err  error
}

func (e *reworded) Error() string { return e.text }

func (e *reworded) Unwrap() error { return e.err }

// Usage is tracker.Usage.
type Usage struct{ Budget, Leased, Held, Locked, Staging, Idle, Cached, Others, Free int64 }

// A LostError is tracker.LostError.
type LostError struct {
	Buffer string
	Range  region.Range
	Cause  error
}

func (e *LostError) Error() string {
	return fmt.Sprintf("tracker: %v: bytes %v of buffer %q: %v", ErrLost, e.Range, e.Buffer, e.Cause)
}

// Unwrap returns ErrLost and e.Cause.
func (e *LostError) Unwrap() []error { return []error{ErrLost, e.Cause} }

// An OutOfMemoryError is tracker.OutOfMemoryError.
type OutOfMemoryError struct {
	Device   string
	Asked    int64
	MaxAlloc int64
	Usage
	Holders []Holder
	Err     error
}

// A Holder is tracker.Holder.
type Holder struct {
	Label string
	Bytes int64
}

func (e *OutOfMemoryError) Error() string {
	if e.Device == HostName {
		return "tracker: out of host memory: " + e.Detail()
	}
	return fmt.Sprintf("tracker: %v: %s", ErrOutOfMemory, e.Detail())
}

// Detail is the text of e, less its first words.
func (e *OutOfMemoryError) Detail() string {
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
	if e.Device == HostName && e.Locked > 0 {
		s.WriteString("; buffers from Allocate are locked on the host unless the tracker has a SpillDir")
	} else if e.Device == HostName {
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

// A WaitError is tracker.WaitError.
type WaitError struct {
	For    string
	Leases []string
	Err    error
}

func (e *WaitError) Error() string {
	first := fmt.Sprintf("tracker: waiting for %s: %v", e.For, e.Err)
	return strings.Join(append([]string{first}, e.Leases...), "\n")
}

// Unwrap returns e.Err.
func (e *WaitError) Unwrap() error { return e.Err }

// CutShort reports whether err is the end of ctx.
func CutShort(ctx context.Context, err error) bool {
	return ctx.Err() != nil && errors.Is(err, ctx.Err())
}

// A MisuseError is tracker.MisuseError.
type MisuseError struct {
	Buffer string
	Memory string
	Range  region.Range
	Taken  string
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

// ErrBrokenPromise marks the failure of an Async lease whose victim could not be saved. The same
// acquire would now take another victim. Package tracker does not export it.
var ErrBrokenPromise = errors.New("broken promise")

// BrokenPromise returns an error that is err, and also matches ErrBrokenPromise.
func BrokenPromise(err error) error { return brokenPromise{err} }

type brokenPromise struct{ error }

func (e brokenPromise) Unwrap() error { return e.error }

func (brokenPromise) Is(target error) bool { return target == ErrBrokenPromise }
