// Package stream builds a device.Device from a driver that has in-order queues
// and events, as OpenCL and CUDA do. It holds what the backends share: checking
// input, ordering commands, the life of events, and what Close releases.
//
// # Commands
//
// A command is submitted by the caller, issued to the driver, and at last seen
// to have ended. Usually the submitter issues it. It is deferred instead, with
// everything behind it, when the driver cannot take it without waiting: it
// follows an event that the driver does not know, or it copies memory that the
// driver would stage. A goroutine issues deferred commands, and lives only while
// there are some. The driver's own gates (user events, waits on a value) are not
// used, because one that stays shut can block unrelated calls in the driver.
//
// The events of a queue end in order, and each ends after those in its After,
// whether it succeeds or not.
//
// # Locks
//
//	Device.gate
//	    PinSet.mu
//	    program.mu
//	queue.submitting
//	    Device.ordering
//	        queue.mu, of any queue but of one at a time
//
// Commands on different queues share no lock unless one follows the other, or
// Config.Exclusive is set.
package stream

import (
	"time"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/check"
)

// A Driver is the native side of one device. Its methods, and those of what it
// returns, are called from many goroutines at once, with checked input, and
// never after Close.
type Driver interface {
	Alloc(size int64) (Block, error)
	// AllocShared is called only if Info.Card is set. After an error s is as it was.
	AllocShared(size int64, s *device.Shared) (Block, error)
	// Free releases a block's State, and its memory unless it was imported.
	Free(b Block, imported bool) error

	// Pin locks host memory, and returns a token for Unpin. Of the drivers that
	// share a PinSet, one may pin and another unpin.
	Pin(device.Pin) (token any, err error)
	Unpin(token any) error

	// Reaches reports whether Queue.Copy can read the memory of another driver.
	Reaches(src Driver) bool

	NewQueue() (Queue, error)

	// Build gets a source with a form in Info.Languages.
	Build(device.Source) (Module, error)

	// Query reports, without waiting, whether an event has ended and how.
	Query(event uintptr) (done bool, err error)
	// Sleep waits for an event without spinning. It may return early, but seldom.
	Sleep(event uintptr)

	// Close comes after everything that the driver returned has been released.
	Close() error
}

// A Block is the driver's side of an allocation.
type Block struct {
	Handle uint64 // a handle or a device address
	Size   int64
	State  any // for the driver's own use
}

// maxSpan is the most bytes that one copy or fill is to span at either end. Drivers
// count in 32 bits here and there, and then report success for what they have not
// done. A call for each GiB costs nothing that shows.
const maxSpan = 1 << 30

// A Queue is one of the driver's in-order queues. A method that queues a command
// returns an event if Sync.Event is set, and has queued nothing if it fails,
// unless it says otherwise with Partial. No copy or fill spans more than maxSpan.
type Queue interface {
	// Copy gets at least one byte. If it refuses several rows with
	// device.ErrInvalid, it gets them one by one.
	Copy(Transfer, Sync) (uintptr, error)
	Fill(m *Mem, offset, size int64, value byte, s Sync) (uintptr, error)
	// Launch does what Function.Check does first. Each Mem in l is a *Mem.
	// One queue's launches do not overlap.
	Launch(f Function, l device.Launch, s Sync) (uintptr, error)
	Mark(Sync) (uintptr, error)

	// Release gives up one of this queue's events, which has ended.
	Release(event uintptr)

	// Flush makes sure that queued commands will run.
	Flush() error
	// Finish waits for queued commands.
	Finish() error
	Close() error
}

// Sync says how the driver orders a command.
type Sync struct {
	After []uintptr // events of other queues, which have been flushed
	Event bool      // return an event
	Block bool      // for Copy only: return once the copy has ended
}

// Partial marks the error of a command some of which was queued.
func Partial(err error) error { return partialError{err} }

type partialError struct{ error }

func (e partialError) Unwrap() error { return e.error }

// A Module is the driver's side of a program. Its calls do not overlap.
type Module interface {
	// Function is called until it succeeds for a name, and then not again.
	Function(name string) (Function, error)
	// Release releases the module and its functions. Their launches have ended.
	Release() error
}

// A Function is the driver's side of a kernel.
type Function interface {
	// Described gives the parameters, which a launch's arguments suit before the driver sees it.
	check.Described
	// Check refuses a launch that does not suit the function otherwise. It does not call
	// the driver.
	Check(device.Launch) error
}

// Config describes a driver.
type Config struct {
	Info device.Info

	// Spin is how long a wait polls before it sleeps: about what a sleep costs.
	Spin time.Duration

	// PollUpTo is the largest blocking copy that ends sooner if it is polled than
	// if the driver blocks.
	PollUpTo int64
	// MaxPitch is the widest pitch that Queue.Copy takes.
	MaxPitch int64
	// WholeRows means that the driver may want room in an allocation for a full
	// pitch after the start of the last row.
	WholeRows bool
	// Stages means that a copy of unpinned memory holds up its caller.
	Stages bool
	// Sticky means that no command succeeds after one has failed.
	Sticky bool
	// Exclusive means that a command that writes any part of an allocation must
	// not run at the same time as another that uses any part of it.
	Exclusive bool
	// AcceptsNative reports whether a function for Info.NativeAPI is one that the driver's
	// queues, which are then NativeQueues, can call.
	AcceptsNative func(device.Native) bool
	// NativeCompiles means that any call of a native function may start a compiler that
	// takes signal handlers.
	NativeCompiles bool
	// Pins is shared by devices that see each other's pinned memory. If it is
	// nil, the device has a set of its own.
	Pins *PinSet
	// CallersPin, unless it is nil, finds memory that the caller has pinned with the
	// driver directly. It returns how many bytes of the pin that holds host[0] there
	// are from that byte on, or zero if there is no such pin.
	CallersPin func(host []byte) int64
}

// Overhead returns the part of a device's memory to leave to its driver. A
// context on an H100 takes 527 MiB; code, kernel stacks and page tables come on
// top, and grow with the card.
func Overhead(capacity int64) int64 { return min(capacity/2, 768<<20+capacity/64) }
