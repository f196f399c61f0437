package tracker

import (
	"context"
	"log/slog"
	"unsafe"

	"github.com/residency/residency/internal/engine"
	"github.com/residency/residency/internal/engine/fault"
)

// A Tracker keeps buffers coherent across the host and its attached devices.
type Tracker engine.Tracker

func (t *Tracker) core() *engine.Tracker { return (*engine.Tracker)(t) }

// An Option configures New.
type Option func(*Tracker)

// Logger reports what no call returns: a lost device, staging that could not be
// pinned, memory that the driver would not take back.
func Logger(l *slog.Logger) Option {
	return func(t *Tracker) { t.core().Config().Log = l }
}

// Debug makes the tracker look for misuse.
//
// A host write with no write lease fails the next acquire of those bytes with a
// *MisuseError. A device write under a read lease fails the next acquire of that
// buffer. Each is reported once; what no acquire has reported, Unregister or Close
// does, after it has succeeded.
//
// A WaitError tells where the leases in its way were taken, and a teardown that has
// to wait for a lease logs that. With no Logger, the log is slog.Default.
//
// It is slow: nothing is a hit, the host keeps a second copy of each buffer, and a
// read lease on a device is downloaded twice, which Stats does not count.
func Debug() Option {
	return func(t *Tracker) { t.core().Config().Debug = true }
}

// HostBudget limits the host memory that the tracker takes for data: buffers from Allocate,
// the cached bytes of files, and staging. Registered slices are not counted. The budget counts
// whole pages, and each Attach takes up to an eighth of it for staging. For a CUDA device,
// cached bytes that are copied again and again are pinned, unless its Staging is zero.
//
// Without this option only the cached bytes of files have a budget, which is a quarter of the
// memory that the machine or the container allows.
//
// The host's Stats, Room, SetBudget, Trim, Hint and Evict work as a device's do. Past the
// budget, bytes from Allocate go to SpillDir. With none, they count as Usage.Locked, and
// running out gives an *OutOfMemoryError that names the host.
//
// If an option of New is bad, Attach and every call that makes a buffer return the error.
func HostBudget(bytes int64) Option {
	return func(t *Tracker) {
		c := t.core().Config()
		c.HostBudget = bytes
		if bytes <= 0 {
			c.Err = fault.New(ErrInvalid, "host budget of %d B", bytes)
		}
	}
}

// SpillDir names the folder for the spill file, which takes the bytes from Allocate that do
// not fit a HostBudget. Only the user can read the file, and it is gone once the tracker is
// closed or the process has ended.
func SpillDir(dir string) Option {
	return func(t *Tracker) {
		c := t.core().Config()
		c.SpillDir = dir
		if dir == "" {
			c.Err = fault.New(ErrInvalid, "no name for the spill folder")
		}
	}
}

// SpillLimit limits the size of the spill file. Past it, a call that has to spill fails with a
// *FileError, as on a full disk.
func SpillLimit(bytes int64) Option {
	return func(t *Tracker) {
		c := t.core().Config()
		c.SpillLimit = bytes
		if bytes <= 0 {
			c.Err = fault.New(ErrInvalid, "spill limit of %d B", bytes)
		}
	}
}

// New returns a tracker with no devices.
func New(opts ...Option) *Tracker {
	t := new(Tracker)
	apply(t, opts)
	t.core().Open()
	return t
}

// apply applies the options that are not nil.
func apply[T any, O ~func(T)](to T, opts []O) {
	for _, opt := range opts {
		if opt != nil {
			opt(to)
		}
	}
}

// Close unregisters every buffer and detaches every device. It does not close the
// devices. It first waits for every task that has been submitted. Leases, holds and errors are as
// for Buffer.Unregister; if one buffer cannot be saved, the others still are. Once it has
// succeeded no goroutine or driver call is left, and calling it again does nothing.
func (t *Tracker) Close(ctx context.Context) error { return t.core().Close(ctx) }

// Host returns the host's memory, where registered buffers are the slices themselves.
func (t *Tracker) Host() *Memory { return (*Memory)(t.core().Host()) }

// Disk returns the memory that stands for all files and the spill file, in Where and for
// Stats. It gives no leases. Its Uploaded is the bytes written, and its Downloaded those read.
// Its Budget is the SpillLimit, and its Held what the spill file has in use.
func (t *Tracker) Disk() *Memory { return (*Memory)(t.core().Disk()) }

// Memories returns the attached devices' memories, oldest first.
func (t *Tracker) Memories() []*Memory { return sameAs[*Memory](t.core().Memories()) }

// sameAs converts a slice whose elements could each be converted to To. The types of this package are
// those of the engine under other names, and a copy would cost a set of hits an allocation.
func sameAs[To, From any](s []From) []To {
	return unsafe.Slice((*To)(unsafe.Pointer(unsafe.SliceData(s))), len(s))
}
