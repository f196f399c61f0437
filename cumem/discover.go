package cumem

import (
	"cmp"
	"fmt"
	"sync"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/cu"
	"github.com/residency/residency/internal/stream"
)

// align is what cuMemAlloc guarantees, and what kernels commonly assume.
const align = 256

// usualGranularity is the unit of device memory where the driver does not say.
const usualGranularity = 2 << 20

// A system is a loaded driver, and what all its devices share.
type system struct {
	// Immutable.
	lib     *cu.Lib
	version int

	pins stream.PinSet // registered memory belongs to the process

	mu sync.Mutex
	// Guarded by mu. Each GPU is described once, so that its Infos are equal.
	described map[cu.Device]Descriptor
}

var installed = sync.OnceValues(func() (*system, error) { return newSystem(cu.Load()) })

func newSystem(lib *cu.Lib, err error) (*system, error) {
	if err != nil {
		return nil, err
	}
	version, err := lib.Version()
	if err != nil {
		return nil, err
	}
	return &system{lib: lib, version: version, described: map[cu.Device]Descriptor{}}, nil
}

// A Descriptor describes a device. [Open] takes its index in [Devices].
type Descriptor struct {
	Info       device.Info
	Capability int // the compute capability: 90 for 9.0

	system   *system
	id       cu.Device
	compiler *cu.Compiler // nil if no NVRTC suits the device
	gauge    *gauge
	maxGrid  [3]int
	maxPitch int64
}

// Devices lists the devices in the driver's order. If there are none, the error
// wraps [device.ErrNoDriver] and says what to install.
func Devices() ([]Descriptor, error) {
	s, err := installed()
	if err != nil {
		return nil, err
	}
	return s.devices()
}

func (s *system) devices() ([]Descriptor, error) {
	ids, err := s.lib.Devices()
	if err != nil {
		return nil, err
	}
	if len(ids) == 0 {
		return nil, fmt.Errorf("%w for CUDA: there is no device; %s", device.ErrNoDriver, cu.Advice)
	}
	all := make([]Descriptor, len(ids))
	for i, id := range ids {
		if all[i], err = s.describe(id); err != nil {
			return nil, err
		}
	}
	return all, nil
}

func (s *system) describe(id cu.Device) (Descriptor, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if d, ok := s.described[id]; ok {
		return d, nil
	}
	d, err := s.query(id)
	if err != nil {
		return Descriptor{}, err
	}
	if d.compiler = cu.FindCompiler(s.version, d.Capability); d.compiler != nil {
		d.Info.Languages |= device.CUDA
	}
	d.gauge = new(gauge)
	d.Info.Gauge = d.gauge
	s.described[id] = d
	return d, nil
}

// query asks the driver about a device.
func (s *system) query(id cu.Device) (Descriptor, error) {
	granularity, err := s.lib.Granularity(id)
	if err != nil { // the device has no virtual memory management
		granularity = usualGranularity
	}
	name, err1 := s.lib.Name(id)
	capacity, err2 := s.lib.TotalMem(id)
	card, err3 := s.lib.Identity(id)
	first := cmp.Or(err1, err2, err3)
	attribute := func(a int) int {
		n, err := s.lib.Attribute(id, a)
		first = cmp.Or(first, err)
		return n
	}
	vector := func(x int) [3]int { return [3]int{attribute(x), attribute(x + 1), attribute(x + 2)} }
	d := Descriptor{
		Info: device.Info{
			Name:         name,
			Vendor:       "NVIDIA Corporation",
			Backend:      "cuda",
			Kind:         device.GPU,
			Capacity:     capacity,
			Overhead:     stream.Overhead(capacity),
			MaxAlloc:     capacity,
			Align:        align,
			Pinning:      device.PinHost,
			Granularity:  granularity,
			CopyEngine:   true,
			Units:        attribute(cu.Multiprocessors),
			MaxGroup:     attribute(cu.MaxThreadsPerBlock),
			MaxGroupSize: vector(cu.MaxBlockDimX),
			LocalMemory:  int64(max(attribute(cu.SharedMemoryPerBlock), attribute(cu.SharedMemoryOptIn))),
			Languages:    device.PTX,
			NativeAPI:    nativeAPI,
			Card:         card,
		},
		Capability: 10*attribute(cu.CapabilityMajor) + attribute(cu.CapabilityMinor),
		system:     s,
		id:         id,
		maxGrid:    vector(cu.MaxGridDimX),
		maxPitch:   int64(attribute(cu.MaxPitch)),
	}
	return d, first
}
