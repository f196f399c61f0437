// Package device is the contract between the library and a backend: memory,
// queues of copies and kernels, and events.
//
// A backend is thin. Pooling, coherence, staging and eviction live above it.
// Every method may be called from any goroutine and from many at once, no
// caller locks an OS thread, and bad input gives an error, never a panic. Sizes
// and offsets count bytes.
//
// The interfaces here never gain a method. A backend offers more through fields
// of [Info] and of the request structs, whose zero values keep today's meaning,
// so a device that wraps another passes it all on. Package devicetest checks a
// backend against this contract.
package device

import "os"

// A Device is an accelerator with memory of its own.
type Device interface {
	// Info describes the device. It never changes.
	Info() Info

	// Err returns nil while the device is usable, and ErrLost or ErrClosed once
	// it is known not to be. A command can inherit ErrLost from another device,
	// so this is how to tell which one is gone. It does not call the driver.
	Err() error

	// Alloc takes memory from the driver. Unless it is Shared, its contents are undefined.
	Alloc(Allocation) (Mem, error)

	// Free returns memory from Alloc to the driver. No unfinished command may
	// use it. Even after an error, the Mem is gone.
	Free(Mem) error

	// Pin locks host memory so that copies within it run at the speed of the
	// link. It returns errors.ErrUnsupported where Info.Pinning is PinNone. With
	// PinMirrored the driver may rewrite the memory, so nobody else may meanwhile.
	Pin(Pin) (Pinned, error)

	// Reaches reports whether this device's queues can copy straight from the
	// memory of another device.
	Reaches(src Device) bool

	// Queue returns the device's own queue, which is meant for kernels and
	// lives until Close.
	Queue() Queue

	// NewQueue makes a queue whose commands may overlap those of the others.
	NewQueue(QueueConfig) (Queue, error)

	// Build compiles the first form of the source that the backend can use, and takes
	// its native forms for Info.NativeAPI. With neither it returns
	// errors.ErrUnsupported. A compiler's refusal is a *BuildError.
	Build(Source) (Program, error)

	// Close waits for queued commands, then releases whatever the backend made
	// and nothing that the caller lent it. A second call does nothing.
	Close() error
}

// Kind is a broad class of device.
type Kind uint8

// The kinds of device.
const (
	Other Kind = iota
	CPU
	GPU
)

// String returns "cpu", "gpu" or "other".
func (k Kind) String() string {
	switch k {
	case CPU:
		return "cpu"
	case GPU:
		return "gpu"
	default:
		return "other"
	}
}

// Pinning says what pinned host memory is worth on a device.
type Pinning uint8

const (
	// PinNone means that copies from ordinary memory are already at full speed.
	PinNone Pinning = iota
	// PinHost means that pinned memory is faster.
	PinHost
	// PinMirrored means that pinned memory is faster, and that the driver takes
	// as much device memory again for it.
	PinMirrored
)

// Info describes a device.
type Info struct {
	Name    string
	Vendor  string
	Backend string // "opencl", "cuda", "sim", or a third party's name
	Kind    Kind

	Capacity int64 // device memory
	Overhead int64 // the part of Capacity that is best left to the driver
	MaxAlloc int64 // the largest single allocation
	Align    int64 // a kernel argument starts at a multiple of this power of two
	Pinning  Pinning

	// Granularity is the unit in which the driver takes device memory: an
	// allocation, or a mirrored pin, may cost its size rounded up to a multiple of
	// it. It is a power of two, or zero if sizes are not rounded.
	Granularity int64

	// Gauge tells how much memory is free, so that a tracker can allow for other
	// programs. It is nil if the driver cannot tell.
	Gauge Gauge `json:"-"`

	// CopyEngine means that a copy on an idle queue does not wait for kernels.
	CopyEngine bool

	Units         int    // compute units
	MaxGroup      int    // work items in one group
	MaxGroupSize  [3]int // and along each of its dimensions
	LocalMemory   int64  // scratch bytes for one group
	Languages     Language
	LaunchOffsets bool // whether Launch.Offset may be non-zero

	// NativeAPI names the kind of Native that the device can call, or is empty.
	NativeAPI string

	// Card names the physical device, alike in every process however those number
	// it. It is empty if the device cannot allocate Shared memory.
	Card string
}

// SimulatedCard is the Info.Card of a device that has no physical one.
const SimulatedCard = "simulated"

// A Gauge measures a device's free memory. Its dynamic type is comparable, and
// the gauges of one physical device are equal.
type Gauge interface {
	// Available asks the driver how many bytes no program has taken. It does not
	// wait for commands. It may fail unless the device is open.
	Available() (int64, error)
}

// An Allocation asks for device memory.
type Allocation struct {
	Size int64 // positive

	// Shared, unless it is nil, asks for memory that other processes can map too. Alloc
	// returns errors.ErrUnsupported where Info.Card is empty.
	Shared *Shared
}

// Shared describes an allocation that several processes map. The memory starts as zeros,
// and lasts until the last Mem of it is freed and the last copy of File is closed, or
// their processes have died.
type Shared struct {
	// File is the descriptor of the memory. If it is nil, Alloc makes new memory and sets
	// it. Otherwise Alloc maps the memory, which has to be on the same card and to have
	// the same Size. Either way the caller closes it.
	File *os.File
	// ReadOnly maps the memory so that a command which writes to it faults.
	ReadOnly bool
}

// A Mem is one allocation on a device. Its dynamic type is comparable, and
// belongs to the backend, which also says how to reach the driver's handle.
type Mem interface {
	Size() int64
}

// A Pin asks for host memory to be pinned in place.
type Pin struct {
	Host []byte // not empty, and not pinned for this device already

	// ReadOnly promises that nothing is copied to Host while it is pinned. Some
	// drivers pin a mapped file only then.
	ReadOnly bool
}

// Pinned is host memory that a device has pinned.
type Pinned interface {
	// Unpin ends the pinning. No unfinished command may use the memory. A
	// second call does nothing.
	Unpin() error
}
