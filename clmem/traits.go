package clmem

import (
	"strconv"
	"strings"
	"time"

	"github.com/residency/residency/device"
)

// traits are what is known about a driver beyond the specification. The zero
// value assumes nothing.
type traits struct {
	disjoint bool // queues may use disjoint ranges of one buffer at once, even to write
	coherent bool // once a command is reported complete, all can see its effects
	direct   bool // a blocking write returns only when the bytes are in place
	stages   bool // a copy of unpinned memory blocks, whatever its flag says
	lazy     bool // memory is taken at first use, and may be short then
	spins    bool // clWaitForEvents may keep a core busy
	engine   bool // copies run beside kernels
	hasty    bool // clFinish does not wait for commands that were flushed earlier
	trusting bool // a binary of another driver, or version, aborts the process
	quiet    bool // its compiler takes no signal handlers
	oneGrid  bool // it aborts if a kernel runs on two grids at once; see lane

	// NVIDIA's driver (580) crashes if overlapping sub-buffers are released in any
	// order but newest first, or if one is made while another thread queues a command
	// on the same buffer. Rarely it also crashes on releasing overlapping ones that
	// several threads made, the less often the fewer there are. Making one takes longer
	// the more there are, so a range at the start gets the buffer itself, which takes
	// disjoint.
	fragile bool

	// fillLimit, unless it is zero, is how far into a buffer the driver's fill may reach.
	// NVIDIA's (580) keeps offsets in 32 bits: beyond, it faults or fills other bytes.
	fillLimit int64

	narrow bool // the offset of a launch is cut to an int32

	pinning     device.Pinning
	granularity int64         // as in device.Info; OpenCL has no way to ask
	spin        time.Duration // how long a wait polls before it sleeps
	pollUpTo    int64         // as in stream.Config
}

// safeFill leaves a driver room to round up within an int32.
const safeFill = 1<<31 - 1<<24

var (
	// PoCL's workers need the cores that long polling would take. But waking from its
	// blocking calls takes longer than a small copy does.
	poclTraits = traits{disjoint: true, coherent: true, direct: true, spin: 10 * time.Microsecond, pollUpTo: 64 << 10}

	// Waking through a callback takes about 120 µs.
	nvidiaTraits = traits{
		disjoint: true, coherent: true, stages: true, lazy: true, spins: true, engine: true, fragile: true, narrow: true,
		quiet: true, pinning: device.PinMirrored, granularity: 2 << 20, fillLimit: safeFill, spin: 250 * time.Microsecond,
	}
	otherGPUTraits = traits{lazy: true, spins: true, fillLimit: safeFill, spin: nvidiaTraits.spin}
	otherCPUTraits = traits{spin: poclTraits.spin}
)

const poclPlatform = "Portable Computing Language"

func traitsOf(platform, driverVersion string, kind device.Kind) traits {
	t := baseTraits(platform, kind)
	if platform == poclPlatform && kind == device.CPU {
		first, _, _ := strings.Cut(driverVersion, ".")
		major, _ := strconv.Atoi(first) // a version that cannot be read counts as old
		t.oneGrid = major < 6
	}
	if platform == "rusticl" { // on any kind of device
		t.hasty, t.trusting = true, true
	}
	return t
}

func baseTraits(platform string, kind device.Kind) traits {
	switch {
	case kind == device.CPU && platform == poclPlatform:
		return poclTraits
	case kind == device.CPU:
		return otherCPUTraits
	case strings.HasPrefix(platform, "NVIDIA"):
		return nvidiaTraits
	}
	return otherGPUTraits
}
