// Package disk keeps the bytes of buffers in files: a section of a user's file (section.go, files.go,
// sync.go), or an area of the spill file (area.go, spill.go, space.go). Both kinds check what they
// read (checked.go, ledger.go), and have their writes stored early (behind.go). It knows nothing of
// validity.
package disk

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"

	"github.com/residency/residency/region"
)

// A Store holds the bytes of one buffer. Offsets count from the start of the buffer. Its
// dynamic type is comparable.
//
// A call does all its work or returns an *Error. After a failed write, the bytes that it
// names are undefined. Calls on disjoint bytes may run at once. A read may also span bytes
// that were never written, or that another call writes or frees; it gets undefined values for those.
//
// Written bytes that the file turns out not to have, or that a failed sync leaves in doubt, are
// damaged until they are written again. A read of any of them fails, and IsDamage tells that apart.
type Store interface {
	io.ReaderAt
	io.WriterAt
	// Sync makes the writes so far survive a crash, and does nothing if they already do. It also
	// returns, once, the failure of any other sync of the file that left them in doubt.
	Sync() error
	// Damaged returns the bytes known to be damaged in the pages that the range touches.
	Damaged(region.Range) []Damage
	// Free says that the bytes are no longer needed.
	Free(region.Range)
	// Close frees all bytes. No call may be under way, and later ones fail.
	Close()
}

// A Damage is bytes that a Store no longer has.
type Damage struct {
	region.Range
	Err error // an *Error
}

// A damageError is the failure of a read of damaged bytes.
type damageError struct{ error }

func (e damageError) Unwrap() error { return e.error }

// IsDamage reports whether err is from a read of damaged bytes, which repeating would not mend.
func IsDamage(err error) bool { return errors.As(err, new(damageError)) }

// An Error is a failure to use a registered file or the spill file.
//
// Test for its cause with errors.Is. A file that is too short or was truncated matches
// io.ErrUnexpectedEOF, and a closed one os.ErrClosed. A spill file at its limit matches
// syscall.ENOSPC, as a full disk does. Any other failure of the system matches the
// system's own error, such as syscall.EIO.
type Error struct {
	Op     string // "open", "read", "write", "sync" or "close"
	Path   string // the file's name, or the directory if no spill file could be made in it
	Offset int64  // where in the file a read or write failed
	Err    error  // the cause
}

// Error names the operation, the file and the cause.
func (e *Error) Error() string {
	if e.Op == "read" || e.Op == "write" {
		return fmt.Sprintf("%s %s at offset %d: %v", e.Op, e.Path, e.Offset, e.Err)
	}
	return fmt.Sprintf("%s %s: %v", e.Op, e.Path, e.Err)
}

// Unwrap returns e.Err.
func (e *Error) Unwrap() error { return e.Err }

// newError returns an *Error, or nil if err is.
func newError(op, path string, offset int64, err error) error {
	if err == nil {
		return nil
	}
	err = bare(err)
	if errors.Is(err, io.EOF) {
		err = errTruncated
	}
	return &Error{Op: op, Path: path, Offset: offset, Err: portable(err)}
}

// bare strips the operation and the path that package os adds to a cause.
func bare(err error) error {
	if path := (*fs.PathError)(nil); errors.As(err, &path) {
		return path.Err
	}
	return err
}

// A cause has a message of its own, and matches a well-known error.
type cause struct {
	message string
	kind    error
}

func (c *cause) Error() string { return c.message }
func (c *cause) Unwrap() error { return c.kind }

func causef(kind error, format string, args ...any) error {
	return &cause{fmt.Sprintf(format, args...), kind}
}

var (
	errTruncated = causef(io.ErrUnexpectedEOF, "the file has been truncated")
	errMismatch  = errors.New("the file does not have the bytes that were written to it")
)

// control calls do with the descriptor of f, or returns os.ErrClosed.
func control(f *os.File, do func(fd uintptr)) error {
	conn, err := f.SyscallConn()
	if err != nil || conn.Control(do) != nil {
		return os.ErrClosed
	}
	return nil
}

// checkBounds returns an error unless n bytes at off lie in a buffer of the given size.
func checkBounds(off int64, n int, size int64) error {
	if off < 0 || int64(n) > size-off {
		return causef(fs.ErrInvalid, "%d B at offset %d lie outside the buffer's %d B", n, off, size)
	}
	return nil
}
