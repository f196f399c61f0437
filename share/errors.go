package share

import (
	"context"
	"errors"
	"fmt"

	"github.com/residency/residency/internal/shm"
	"github.com/residency/residency/tracker"
)

// Test for these with errors.Is. A name that is missing gives fs.ErrNotExist, and
// one in use fs.ErrExist. A link, or a file that is not private to this user,
// gives fs.ErrPermission. Errors of the tracker, of the system and of a context
// pass through.
var (
	// ErrInvalid is a bad name, size or option.
	ErrInvalid = tracker.ErrInvalid
	// ErrClosed is the use of a Publisher or Follower after its Close.
	ErrClosed = tracker.ErrClosed
	// ErrFormat is a file that is truncated, damaged or not a segment at all.
	ErrFormat = shm.ErrFormat
	// ErrVersion is a segment in a format that this version does not read.
	ErrVersion = shm.ErrVersion
	// ErrMismatch is a sound segment that is not what was asked for: of another
	// kind, or with another element size, budget or card.
	ErrMismatch = errors.New("segment does not match")
	// ErrNoSpace means that the segment's filesystem, or the address space, is full.
	ErrNoSpace = shm.ErrNoSpace
	// ErrCrowded is a segment that is already open 64 times.
	ErrCrowded = shm.ErrCrowded
	// ErrAbandoned is work whose publisher died or closed without finishing it.
	// It is also the cause in a tracker.LostError for bytes whose writer, in
	// another process, died or gave them up.
	ErrAbandoned = errors.New("abandoned by another process")
)

// A WorkError is a failure that a Publisher reported.
type WorkError struct {
	Feed, Work string
	Message    string // the text of the publisher's error
}

func (e *WorkError) Error() string {
	return fmt.Sprintf("share: work %q of %q failed: %s", e.Work, e.Feed, e.Message)
}

// explain says which call err came from.
func explain(doing, name string, err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, shm.ErrClosed):
		err = ErrClosed
	case errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded):
		err = &tracker.WaitError{For: "another process", Err: err}
	case errors.Is(err, shm.ErrName):
		err = fmt.Errorf("%w: %w", ErrInvalid, err)
	}
	return fmt.Errorf("share: %s %q: %w", doing, name, err)
}

// expect checks that a segment has the kind and size of want.
func expect(got, want shm.Header) error {
	switch {
	case got.Kind == shm.DeviceBuffer && want.Kind == shm.Buffer:
		return fmt.Errorf("%w: it is a %v, which needs the option OnDevice", ErrMismatch, got.Kind)
	case got.Kind != want.Kind:
		return fmt.Errorf("%w: it is a %v, not a %v", ErrMismatch, got.Kind, want.Kind)
	case got.Size != want.Size:
		return fmt.Errorf("%w: its header gives %d B where %d are due", ErrFormat, got.Size, want.Size)
	}
	return nil
}
