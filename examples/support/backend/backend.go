// Package backend opens devices by name and parses sizes, for the examples'
// flags. It is no part of the stable API.
package backend

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/residency/residency/clmem"
	"github.com/residency/residency/cumem"
	"github.com/residency/residency/device"
	"github.com/residency/residency/device/sim"
)

// Names lists what Open takes, for a flag's usage.
const Names = "auto|opencl|cuda|sim|mixed"

// ErrUnknown is a name that is not among Names.
var ErrUnknown = errors.New("unknown backend")

// Open opens n devices of the named backend, which the caller closes.
//
// It takes only GPUs if there are any, and opens a device again if there are
// too few. "auto" is OpenCL where a driver is installed, and otherwise sim.
// "mixed" ignores n, and gives one device each of CUDA, OpenCL and sim. The
// error for a missing driver names it and wraps device.ErrNoDriver.
func Open(name string, n int) ([]device.Device, error) {
	if n < 1 {
		return nil, fmt.Errorf("opening %d devices: %w", n, device.ErrInvalid)
	}
	switch name {
	case "auto":
		devs, err := openCL(n)
		if errors.Is(err, device.ErrNoDriver) {
			return openSim(n), nil
		}
		return devs, err
	case "opencl":
		return openCL(n)
	case "cuda":
		return openCUDA(n)
	case "sim":
		return openSim(n), nil
	case "mixed":
		return openMixed()
	}
	return nil, fmt.Errorf("%w %q: want %s", ErrUnknown, name, Names)
}

// Close closes every device.
func Close(devs []device.Device) error {
	var errs []error
	for _, d := range devs {
		errs = append(errs, d.Close())
	}
	return errors.Join(errs...)
}

func openSim(n int) []device.Device {
	devs := make([]device.Device, n)
	for i := range devs {
		devs[i] = sim.New(sim.Config{})
	}
	return devs
}

func openCL(n int) ([]device.Device, error) {
	found, err := clmem.Devices()
	if err != nil {
		return nil, err
	}
	// A CPU device would hold back the GPU that it shares the work with.
	gpus := 0
	for gpus < len(found) && found[gpus].Info.Kind == device.GPU { // they come first
		gpus++
	}
	return openEach(cmp.Or(gpus, len(found)), n, clmem.Open)
}

func openCUDA(n int) ([]device.Device, error) {
	found, err := cumem.Devices()
	if err != nil {
		return nil, err
	}
	return openEach(len(found), n, cumem.Open)
}

func openMixed() ([]device.Device, error) {
	cu, cuErr := openCUDA(1)
	cl, clErr := openCL(1)
	devs := slices.Concat(cu, cl)
	var err error
	switch {
	case cuErr != nil && clErr != nil:
		err = fmt.Errorf("mixed needs CUDA (%w) and OpenCL (%w)", cuErr, clErr)
	case cuErr != nil:
		err = fmt.Errorf("mixed needs CUDA: %w", cuErr)
	case clErr != nil:
		err = fmt.Errorf("mixed needs OpenCL: %w", clErr)
	default:
		return append(devs, openSim(1)...), nil
	}
	return nil, errors.Join(err, Close(devs))
}

// openEach opens n devices, going round the first few as often as it takes.
func openEach[D device.Device](few, n int, open func(int) (D, error)) ([]device.Device, error) {
	var devs []device.Device
	for i := range n {
		d, err := open(i % few)
		if err != nil {
			return nil, errors.Join(err, Close(devs))
		}
		devs = append(devs, d)
	}
	return devs, nil
}
