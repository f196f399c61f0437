package clmem

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"sync"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/cl"
	"github.com/residency/residency/internal/hostmem"
	"github.com/residency/residency/internal/sigguard"
	"github.com/residency/residency/internal/stream"
)

// A Descriptor describes a device. [Open] takes its index in [Devices].
type Descriptor struct {
	Info     device.Info
	Platform string // the name of its OpenCL platform

	id     cl.Device
	traits traits
	maker  string // as in driver
}

// Devices lists the usable devices of every platform, GPUs first. If there are
// none, the error wraps [device.ErrNoDriver] and says what to install.
func Devices() ([]Descriptor, error) {
	all, err := discovered()
	return slices.Clone(all), err
}

// Loaders look for drivers only once, and some drivers cannot start from two
// threads at a time.
var discovered = sync.OnceValues(discover)

func discover() ([]Descriptor, error) {
	defer sigguard.Enter().Leave()
	platforms, err := cl.Platforms()
	if errors.Is(err, device.ErrNoDriver) {
		return nil, err
	}
	// One broken driver must not hide the others.
	problems := []error{err}
	var all []Descriptor
	for _, p := range platforms {
		ids, err := p.Devices()
		problems = append(problems, err)
		for _, id := range ids {
			if d, err := describe(id); err != nil {
				problems = append(problems, err)
			} else {
				all = append(all, d)
			}
		}
	}
	if len(all) == 0 {
		none := fmt.Errorf("%w for OpenCL: no platform has a usable device; %s", device.ErrNoDriver, cl.Advice)
		return nil, errors.Join(none, errors.Join(problems...))
	}
	rank := map[device.Kind]int{device.GPU: 0, device.Other: 1, device.CPU: 2}
	slices.SortStableFunc(all, func(a, b Descriptor) int { return rank[a.Info.Kind] - rank[b.Info.Kind] })
	return all, nil
}

// properties reads a device's properties, and keeps the first error.
type properties struct {
	id  cl.Device
	err error
}

func (p *properties) text(property uintptr) string {
	s, err := p.id.Text(property)
	p.err = cmp.Or(p.err, err)
	return strings.TrimSpace(s)
}

func (p *properties) number(property uintptr) uint64 {
	n, err := p.id.Number(property)
	p.err = cmp.Or(p.err, err)
	return n
}

func (p *properties) size(property uintptr) int64 {
	return int64(min(p.number(property), math.MaxInt64))
}

func describe(id cl.Device) (Descriptor, error) {
	p := properties{id: id}
	info := device.Info{
		Name:          p.text(cl.DeviceName),
		Vendor:        p.text(cl.DeviceVendor),
		Backend:       "opencl",
		Kind:          kind(p.number(cl.DeviceType)),
		Capacity:      p.size(cl.DeviceGlobalMemory),
		MaxAlloc:      p.size(cl.DeviceMaxAlloc),
		Align:         max(p.size(cl.DeviceAlignBits)/8, 1),
		Units:         int(p.size(cl.DeviceComputeUnits)),
		MaxGroup:      int(p.size(cl.DeviceMaxGroup)),
		LocalMemory:   p.size(cl.DeviceLocalMemory),
		Languages:     device.OpenCL,
		NativeAPI:     nativeAPI,
		LaunchOffsets: true,
	}
	info.MaxAlloc, info.Overhead = min(info.MaxAlloc, info.Capacity), stream.Overhead(info.Capacity)
	version, available, platform := p.text(cl.DeviceVersion), p.number(cl.DeviceAvailable), p.number(cl.DevicePlatform)
	switch {
	case p.err != nil:
		return Descriptor{}, p.err
	case strings.HasPrefix(version, "OpenCL 1.0"), strings.HasPrefix(version, "OpenCL 1.1"):
		return Descriptor{}, fmt.Errorf("%w: %s has %s, not 1.2 or later", errors.ErrUnsupported, info.Name, version)
	case available == 0:
		return Descriptor{}, fmt.Errorf("%s is not available", info.Name)
	}

	sizes, err := id.MaxGroupSizes()
	if err != nil {
		return Descriptor{}, err
	}
	for i := range min(len(sizes), len(info.MaxGroupSize)) {
		info.MaxGroupSize[i] = int(sizes[i])
	}
	name, err := cl.Platform(platform).Text(cl.PlatformName)
	if err != nil {
		return Descriptor{}, err
	}
	driverVersion := p.text(cl.DriverVersion)
	t := traitsOf(name, driverVersion, info.Kind)
	info.Pinning, info.CopyEngine, info.Granularity = t.pinning, t.engine, t.granularity
	if info.Kind == device.CPU && hostmem.CanShare {
		info.Card = name + ": " + info.Name
	}
	maker := name
	if t.trusting {
		maker += " " + driverVersion
	}
	return Descriptor{Info: info, Platform: name, id: id, traits: t, maker: maker}, p.err
}

func kind(deviceType uint64) device.Kind {
	switch {
	case deviceType&cl.TypeCPU != 0: // simulators claim to be everything
		return device.CPU
	case deviceType&cl.TypeGPU != 0:
		return device.GPU
	}
	return device.Other
}
