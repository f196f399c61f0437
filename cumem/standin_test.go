package cumem_test

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/residency/residency/cumem"
	"github.com/residency/residency/device"
	"github.com/residency/residency/device/devicetest"
	"github.com/residency/residency/internal/cu"
	"github.com/residency/residency/internal/dl"
	td "github.com/residency/residency/internal/testdev"
)

// A standIn is a fresh copy of the stand-in driver.
type standIn struct {
	path    string
	library *dl.Library
	devices []cumem.Descriptor
}

// newStandIn also checks, when the test ends, that the driver was used properly
// and that nothing is left in it.
func newStandIn(t *testing.T, flags ...string) *standIn {
	t.Helper()
	s := &standIn{path: filepath.Join(t.TempDir(), "standin.so")}
	td.Compile(t, "standin.c", s.path, flags...)
	s.library = td.Must(dl.Open(s.path))(t)
	s.devices = td.Must(cumem.DevicesOf(td.Must(cu.Open(s.path))(t)))(t)
	t.Cleanup(func() {
		if violations, live := s.call("violations"), s.call("live"); violations != 0 || live != 0 {
			t.Errorf("the driver saw %d violations, and has %d objects left", violations, live)
		}
	})
	return s
}

func (s *standIn) call(name string, args ...uintptr) int {
	p := s.library.Find("standin_" + name)
	return int(int32(dl.Call(&p, args...)))
}

// fail makes a function return a code once, after it has succeeded skip times.
func (s *standIn) fail(function string, skip, code uintptr) {
	f := dl.NewFrame()
	defer f.Free()
	s.call("fail", f.Ref(dl.CString(function)), skip, code)
}

const (
	codeInvalidValue = 1
	codeOutOfMemory  = 2
	codeNoDevice     = 100
)

func TestStandInConformance(t *testing.T) {
	for name, c := range map[string]struct {
		second int
		flags  []string
	}{
		"one context": {second: 0},
		"peers":       {second: 1},
		"strangers":   {second: 2},
		"old driver":  {second: 1, flags: []string{"-DOLD_DRIVER"}},
	} {
		t.Run(name, func(t *testing.T) {
			s := newStandIn(t, c.flags...)
			devices := []device.Device{open(t, s.devices[0]), open(t, s.devices[c.second])}
			if got, want := devices[0].Reaches(devices[1]), c.second != 2; got != want {
				t.Errorf("Reaches = %v, want %v", got, want)
			}
			devicetest.Check(t, func(*testing.T) (d device.Device) {
				d, devices = devices[0], devices[1:]
				return d
			})
		})
	}
}

func TestStandIn(t *testing.T) {
	s := newStandIn(t)
	testDriver(t, s.devices[0], s.devices[1])
}

func TestDriverThatCannotStartIsNoDriver(t *testing.T) {
	s := newStandIn(t)
	s.fail("cuInit", 0, codeNoDevice)
	for _, path := range []string{s.path, s.path + ".absent"} {
		_, err := cu.Open(path)
		if !errors.Is(err, device.ErrNoDriver) || !strings.Contains(err.Error(), "install") {
			t.Errorf("got error %v, want ErrNoDriver with advice", err)
		}
	}
}

func TestErrorNamesCallAndCode(t *testing.T) {
	d := open(t, newStandIn(t).devices[0])
	td.Upload(t, d, []byte{1})
	_, err := d.Alloc(device.Allocation{Size: d.Info().Capacity})
	td.Is(t, "Alloc", err, device.ErrOutOfMemory)
	var call *device.CallError
	if !errors.As(err, &call) || call.Call != "cuMemAlloc_v2" || call.Name != "CUDA_ERROR_OUT_OF_MEMORY" {
		t.Errorf("got error %#v", err)
	}
	td.OK(t, d.Err())
}

// session uses most of the backend, and stops at the first error.
func session(desc cumem.Descriptor) (err error) {
	d, err := desc.Open()
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, d.Close()) }()
	var (
		host = make([]byte, 256)
		m    device.Mem
		q    device.Queue
		p    device.Program
		k    device.Kernel
		e    device.Event
	)
	rows := func(dst, src device.Place) device.Copy {
		dst.Pitch, src.Pitch = 64, 64
		return device.Copy{Dst: dst, Src: src, Width: 8, Rows: 4, After: []device.Event{e}}
	}
	for _, step := range []func(){
		func() { m, err = d.Alloc(device.Allocation{Size: 256}) },
		func() {
			s := device.Shared{ReadOnly: true}
			if _, err = d.Alloc(device.Allocation{Size: 256, Shared: &s}); err == nil {
				err = s.File.Close()
			}
		},
		func() { _, err = d.Pin(device.Pin{Host: host[:100]}) },
		func() { q, err = d.NewQueue(device.QueueConfig{}) },
		func() { p, err = d.Build(device.Source{PTX: offsetsPTX}) },
		func() { k, err = p.Kernel("offsets") },
		func() { e, err = q.Fill(device.Fill{Mem: m, Size: 256}) },
		func() { e, err = d.Queue().Launch(offsetsLaunch(k, m, e)) },
		func() { e, err = q.Copy(rows(device.Place{Mem: m}, device.Place{Host: host})) },
		func() { e, err = q.Copy(rows(device.Place{Host: host}, device.Place{Mem: m})) },
		func() { err = e.Wait(context.Background()) },
	} {
		if step(); err != nil {
			return err
		}
	}
	return nil
}

func TestFailedCallIsReportedAndLeaksNothing(t *testing.T) {
	s := newStandIn(t)
	for _, function := range []string{
		"cuDevicePrimaryCtxRetain", "cuCtxPushCurrent_v2", "cuStreamCreate", "cuMemAlloc_v2", "cuMemHostRegister_v2",
		"cuModuleLoadDataEx", "cuModuleGetFunction", "cuFuncGetAttribute", "cuFuncSetAttribute", "cuFuncGetParamInfo",
		"cuEventCreate", "cuEventRecord", "cuEventQuery", "cuStreamWaitEvent", "cuStreamSynchronize",
		"cuMemsetD8Async", "cuLaunchKernel", "cuMemcpy2DAsync_v2",
		"cuMemCreate", "cuMemExportToShareableHandle", "cuMemImportFromShareableHandle", "cuMemAddressReserve", "cuMemMap", "cuMemSetAccess",
	} {
		s.fail(function, 0, codeOutOfMemory)
		td.Is(t, function, session(s.devices[0]), device.ErrOutOfMemory)
		if live := s.call("live"); live != 0 {
			t.Fatalf("%d objects are left after %s failed", live, function)
		}
	}
	s.fail("cuDevicePrimaryCtxRetain", 1, codeOutOfMemory)
	td.Is(t, "retaining the context for a pin", session(s.devices[0]), device.ErrOutOfMemory)
	td.OK(t, session(s.devices[0]))
}

// The driver reads the arguments that are missing, finds a null pointer, and faults.
func TestFaultLosesDevice(t *testing.T) {
	d := open(t, newStandIn(t, "-DOLD_DRIVER").devices[0])
	m := td.Upload(t, d, make([]byte, 8))
	k := td.Must(td.Must(d.Build(device.Source{PTX: offsetsPTX}))(t).Kernel("affine"))(t)
	e := td.Must(d.Queue().Launch(device.Launch{Kernel: k, Global: [3]int{1}}))(t)
	td.Is(t, "Wait", e.Wait(t.Context()), device.ErrLost)
	td.Is(t, "Err", d.Err(), device.ErrLost)
	_, err := d.Alloc(device.Allocation{Size: 1})
	td.Is(t, "Alloc", err, device.ErrLost)
	_, err = d.Queue().Mark(device.Mark{})
	td.Is(t, "Mark", err, device.ErrLost)
	td.Is(t, "Free", d.Free(m), device.ErrLost)
}

func TestWaitSleepsAndCloseEndsAllCalls(t *testing.T) {
	s := newStandIn(t)
	d := open(t, s.devices[0])
	m := td.Upload(t, d, make([]byte, 8))
	pinned := td.Must(d.Pin(device.Pin{Host: make([]byte, 8)}))(t)
	p := td.Must(d.Build(device.Source{PTX: offsetsPTX}))(t)

	s.call("hold", 1)
	e := td.Must(d.Queue().Fill(device.Fill{Mem: m, Size: 8}))(t)
	ctx, cancel := context.WithTimeout(t.Context(), grace)
	defer cancel()
	td.Is(t, "Wait", e.Wait(ctx), context.DeadlineExceeded)
	var wg sync.WaitGroup
	wg.Go(func() { s.call("hold", 0) })
	td.OK(t, d.Close())
	wg.Wait()

	before := s.call("calls")
	td.OK(t, errors.Join(e.Wait(t.Context()), pinned.Unpin(), p.Close(), d.Close()))
	td.Is(t, "Free", d.Free(m), device.ErrClosed)
	td.Is(t, "Await", d.Await(t.Context(), e), device.ErrClosed)
	if n := s.call("calls") - before; n != 0 {
		t.Errorf("%d driver calls after Close", n)
	}
}

func TestHandlesOfAnotherDeviceAreRefused(t *testing.T) {
	s := newStandIn(t)
	a, b := open(t, s.devices[0]), open(t, s.devices[1])
	_, err := s.devices[0].Wrap(cumem.Handles{Context: a.Handles().Context, Stream: b.Handles().Stream})
	td.Is(t, "Wrap", err, device.ErrInvalid)
	m := td.Upload(t, b, make([]byte, 256))
	_, err = a.Import(td.Must(b.Pointer(m))(t), 256)
	td.Is(t, "Import", err, device.ErrInvalid)
	_, err = a.Pointer(m)
	td.Is(t, "Pointer", err, device.ErrInvalid)
}

func TestBadIndex(t *testing.T) {
	for _, i := range []int{-1, 1 << 20} {
		if _, err := cumem.Open(i); !errors.Is(err, device.ErrNoDriver) {
			td.Is(t, fmt.Sprint("Open of ", i), err, device.ErrInvalid)
		}
	}
}
