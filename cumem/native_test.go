package cumem_test

import (
	"fmt"
	"testing"

	"github.com/residency/residency/cumem"
	"github.com/residency/residency/device"
	"github.com/residency/residency/device/devicetest"
	"github.com/residency/residency/internal/cu"
	td "github.com/residency/residency/internal/testdev"
)

// A libraryHandle has a driver object, which needs the context to be made and destroyed.
type libraryHandle struct {
	lib   *cu.Lib
	event cu.Event
}

func (h libraryHandle) Close() error { return h.lib.DestroyEvent(h.event) }

func checkNative(t *testing.T, desc cumem.Descriptor) {
	lib := desc.Lib()
	devicetest.CheckNative(t, func(t *testing.T) device.Device { return open(t, desc) },
		func(f func(devicetest.NativeCall) error) device.Native {
			return cumem.Func(func(c *cumem.Call) error {
				if current, err := lib.Current(); err != nil || uintptr(current) != c.Context {
					t.Errorf("the current context is %#x, %v, want %#x", current, err, c.Context)
				}
				if _, err := device.Keep(c.Kept, func() (libraryHandle, error) {
					event, err := lib.NewEvent()
					return libraryHandle{lib, event}, err
				}); err != nil {
					return err
				}
				return f(devicetest.NativeCall{Call: &c.Call, Kept: c.Kept, Copy: func(dst, src int) error {
					return lib.Copy(cu.Stream(c.Stream), cu.Ptr(c.Data[dst].Pointer), cu.Ptr(c.Data[src].Pointer), c.Data[src].Size)
				}})
			})
		})
}

func TestStandInNativeConformance(t *testing.T) { checkNative(t, newStandIn(t).devices[1]) }

func TestGPUNativeConformance(t *testing.T) {
	td.CUDA(t, 1)
	checkNative(t, td.Must(cumem.Devices())(t)[0])
}

func nativeKernel(t *testing.T, d device.Device, f cumem.Func) device.Kernel {
	t.Helper()
	return td.Must(td.Must(d.Build(device.Source{Native: map[string][]device.Native{"f": {f}}}))(t).Kernel("f"))(t)
}

func TestFailedNativeCallEndsAfterItsWorkAndDoesNotBlockLaunch(t *testing.T) {
	s := newStandIn(t)
	d := open(t, s.devices[0])
	refusal := fmt.Errorf("library: %w", device.ErrOutOfMemory)
	k := nativeKernel(t, d, func(*cumem.Call) error { return refusal })
	s.call("hold", 1)
	failed := td.Must(d.Queue().Launch(device.Launch{Kernel: k}))(t)
	skipped := td.Must(td.Must(d.NewQueue(device.QueueConfig{}))(t).Mark(device.Mark{After: []device.Event{failed}}))(t)
	for _, e := range []device.Event{failed, skipped} {
		if done, err := e.Poll(); done {
			t.Errorf("an event ended, with %v, while the stream was busy", err)
		}
	}
	s.call("hold", 0)
	td.Is(t, "the call", failed.Wait(t.Context()), refusal)
	td.Is(t, "a mark after it", skipped.Wait(t.Context()), device.ErrSkipped)
}

// Launch may return an error only while nothing can have been enqueued.
func TestDriverFailureAroundNativeCall(t *testing.T) {
	for function, called := range map[string]bool{"cuEventCreate": false, "cuEventRecord": true} {
		s := newStandIn(t)
		d, calls := open(t, s.devices[0]), 0
		k := nativeKernel(t, d, func(*cumem.Call) error { calls++; return nil })
		s.fail(function, 0, codeOutOfMemory)
		e, err := d.Queue().Launch(device.Launch{Kernel: k})
		if (calls == 1) != called || (err == nil) != called {
			t.Fatalf("%s failed: %d calls, and Launch returned %v", function, calls, err)
		}
		if called {
			err = e.Wait(t.Context())
		}
		td.Is(t, function, err, device.ErrOutOfMemory)
	}
}
