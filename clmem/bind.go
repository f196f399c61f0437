package clmem

import (
	"cmp"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/check"
	"github.com/residency/residency/internal/cl"
	"github.com/residency/residency/internal/stream"
)

// Bind calls enqueue with a cl_mem for each memory argument, for a kernel of your
// own, and returns its error. A handle starts at its argument's first byte and may
// run on past the last; the zero Arg gives null.
//
// The handles are borrowed for the call, in which you set them as arguments and put
// commands on Handles().Queue. Only the handle of a whole allocation stays good
// afterwards, until that is freed.
//
// enqueue must not call a device or wait. Nor may its commands wait for a user
// event that you complete only after another launch, as a launch can wait for them.
func (d *Device) Bind(args []device.Arg, enqueue func(clMems []uintptr) error) error {
	if enqueue == nil {
		return stream.Invalid("nil function")
	}
	var result error // the caller's error says nothing about the device
	err := d.core.Use(func() error {
		if err := d.checkMemory(args); err != nil {
			return err
		}
		var unbound error
		_, err := d.own.runCallers(cl.Sync{}, func() {
			var bound binding
			if bound, unbound = bound.bind(args); unbound == nil {
				defer bound.unlock()
				result = enqueue(handlesOf(args))
			}
		})
		return cmp.Or(unbound, err)
	})
	if err != nil {
		return err
	}
	return result
}

// handlesOf returns the cl_mem of each bound argument, or null if it is not memory.
func handlesOf(args []device.Arg) []uintptr {
	handles := make([]uintptr, len(args))
	for i := range args {
		if v := viewOf(&args[i]); v != nil {
			handles[i] = uintptr(v.handle)
		}
	}
	return handles
}

// checkMemory applies the rules for the memory arguments of a launch.
func (d *Device) checkMemory(args []device.Arg) error {
	info := d.Info()
	if err := check.Launch(device.Launch{Kernel: check.AnyKernel{}, Global: [3]int{1}, Args: args}, &info); err != nil {
		return err
	}
	for i, a := range args {
		if a.Value != nil || a.Local != 0 {
			return stream.Invalid("argument %d is not memory", i)
		}
		if a.Mem == nil {
			continue
		}
		if _, err := d.core.Mem(a.Mem); err != nil {
			return err
		}
	}
	return nil
}
