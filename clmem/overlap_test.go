package clmem_test

import (
	"encoding/binary"
	"errors"
	"sync"
	"testing"
	"time"

	"github.com/residency/residency/clmem"
	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/cl"
	td "github.com/residency/residency/internal/testdev"
)

// spinSource has kernels whose first item sets flag[1] and then runs until the host sets flag[0].
const spinSource = `
#define SPIN(name) __kernel __attribute__((reqd_work_group_size(1, 1, 1))) void name(__global volatile uint *flag) { \
	if (get_global_id(0) == get_global_offset(0)) for (flag[1] = 1; !flag[0];) {} \
}
SPIN(spin)
SPIN(other)`

// aloneOnPoCL is td.Alone with a cold kernel cache, and enough threads for three kernels and a copy.
// The failure that these tests look for ends the process.
func aloneOnPoCL(t *testing.T) bool {
	t.Helper()
	if platform := first(t).Platform; platform != "Portable Computing Language" {
		t.Skipf("a kernel on %s need not see the host's writes while it runs", platform)
	}
	return td.Alone(t, "POCL_MAX_PTHREAD_COUNT=4", "POCL_CACHE_DIR="+t.TempDir())
}

// A spinner is one launch of a kernel of spinSource, on a queue of its own.
type spinner struct {
	dev   *clmem.Device
	flag  device.Mem
	event device.Event
}

func spin(t *testing.T, d *clmem.Device, l device.Launch) spinner {
	t.Helper()
	s := spinner{dev: d, flag: td.Upload(t, d, make([]byte, 8))}
	l.Args = []device.Arg{{Mem: s.flag, Size: 8}}
	s.event = td.Must(td.Must(d.NewQueue(device.QueueConfig{}))(t).Launch(l))(t)
	return s
}

func (s spinner) started(t *testing.T) bool {
	t.Helper()
	flags := make([]byte, 8)
	td.Must(s.dev.Queue().Copy(device.Copy{Dst: device.Place{Host: flags}, Src: device.Place{Mem: s.flag}, Width: 8, Block: true}))(t)
	return binary.NativeEndian.Uint32(flags[4:]) == 1
}

// awaitStart reports whether the kernel starts within the given time.
func (s spinner) awaitStart(t *testing.T, patience time.Duration) bool {
	t.Helper()
	for end := time.Now().Add(patience); !s.started(t); time.Sleep(time.Millisecond) {
		if time.Now().After(end) {
			return false
		}
	}
	return true
}

func (s spinner) stop(t *testing.T) {
	t.Helper()
	td.Must(s.dev.Queue().Fill(device.Fill{Mem: s.flag, Size: 4, Value: 1}))(t)
}

func (s spinner) finish(t *testing.T) {
	t.Helper()
	s.stop(t)
	td.OK(t, s.event.Wait(t.Context()))
	td.Holds(t, s.dev, s.flag, binary.NativeEndian.AppendUint32([]byte{1, 1, 1, 1}, 1))
}

// running starts two launches, which must run at once.
func running(t *testing.T, d *clmem.Device, first, second device.Launch) []spinner {
	t.Helper()
	both := []spinner{spin(t, d, first), spin(t, d, second)}
	for _, s := range both {
		if !s.awaitStart(t, time.Minute) {
			t.Error("two launches that are safe together did not run at once")
		}
	}
	return both
}

func finishAll(t *testing.T, spinners ...spinner) {
	t.Helper()
	for _, s := range spinners {
		s.finish(t)
	}
}

// chance is the time that a launch gets to start too early.
const chance = time.Second

func TestKernelRunsOnAnotherGridWhileItIsRunning(t *testing.T) {
	if !aloneOnPoCL(t) {
		return
	}
	devices, src := td.OpenCL(t, 2), device.Source{OpenCL: spinSource}
	d := devices[0].(*clmem.Device)
	narrow := device.Launch{Kernel: kernel(t, d, src, "spin"), Global: [3]int{1}}
	// PoCL reuses an entry for any grid that is no wider, so each case needs a new width.
	for _, c := range []struct {
		name          string
		on            device.Device
		width, offset int
	}{
		{"a wider grid", d, 2, 0},
		{"an offset", d, 1, 1},
		{"another device", devices[1], 3, 0},
	} {
		t.Run(c.name, func(t *testing.T) {
			other := device.Launch{Kernel: kernel(t, c.on, src, "spin"), Global: [3]int{c.width}, Offset: [3]int{c.offset}}
			both := running(t, d, narrow, narrow)
			third := spin(t, c.on.(*clmem.Device), other)
			third.awaitStart(t, chance)
			finishAll(t, both[0], both[1], third)
		})
	}
}

func TestDifferentKernelsRunAtOnceOnDifferentGrids(t *testing.T) {
	if !aloneOnPoCL(t) {
		return
	}
	d, src := open(t), device.Source{OpenCL: spinSource}
	finishAll(t, running(t, d,
		device.Launch{Kernel: kernel(t, d, src, "spin"), Global: [3]int{1}},
		device.Launch{Kernel: kernel(t, d, src, "other"), Global: [3]int{2}})...)
}

// ownSpin builds spin as a library would, and returns a function that queues it.
func ownSpin(t *testing.T, d *clmem.Device) func(queue, flag uintptr, width int) error {
	t.Helper()
	p := td.Must(cl.Context(d.Handles().Context).NewProgram(spinSource))(t)
	td.OK(t, p.Build(cl.Device(d.Handles().Device), ""))
	k := td.Must(p.NewKernel("spin"))(t)
	t.Cleanup(func() { td.OK(t, errors.Join(k.Release(), p.Release())) })
	return func(queue, flag uintptr, width int) error {
		if err := k.SetMem(0, cl.Mem(flag)); err != nil {
			return err
		}
		_, err := cl.Queue(queue).Launch(k, cl.Grid{Dims: 1, Global: [3]int{width}, Local: [3]int{1}}, cl.Sync{})
		return err
	}
}

func TestCallersOwnKernelRunsOnAnotherGridWhileItIsRunning(t *testing.T) {
	if !aloneOnPoCL(t) {
		return
	}
	d := open(t)
	enqueue := ownSpin(t, d)
	k := kernel(t, d, nativeSource(func(c *clmem.Call) error { return enqueue(c.Queue, c.Data[0].Buffer, c.Global[0]) }), "f")
	calls := func(widths ...int) (all []spinner) {
		for _, width := range widths {
			s := spin(t, d, device.Launch{Kernel: k, Global: [3]int{width}})
			s.awaitStart(t, chance)
			all = append(all, s)
		}
		return all
	}
	t.Run("a native call", func(t *testing.T) { finishAll(t, calls(1, 1, 2)...) })
	t.Run("Bind", func(t *testing.T) {
		narrow, other := calls(1, 1), open(t)
		enqueue, flag := ownSpin(t, other), td.Upload(t, other, []byte{1, 0, 0, 0, 0, 0, 0, 0})
		td.OK(t, other.Bind([]device.Arg{{Mem: flag, Size: 8}}, func(mems []uintptr) error {
			return enqueue(other.Handles().Queue, mems[0], 3)
		}))
		time.Sleep(chance)
		finishAll(t, narrow...)
		td.Holds(t, other, flag, binary.NativeEndian.AppendUint32([]byte{1, 0, 0, 0}, 1))
	})
}

// Nothing holds these kernels, so this meets the orders that the tests above do not script.
func TestGridsChangeOnManyQueuesOfTwoDevices(t *testing.T) {
	if !aloneOnPoCL(t) {
		return
	}
	const launches = 300
	var wg sync.WaitGroup
	defer wg.Wait()
	for _, d := range td.OpenCL(t, 2) {
		k := kernel(t, d, device.Source{OpenCL: "__kernel void count(__global uchar *p) { if (get_global_id(0) == 1) p[0]++; }"}, "count")
		for range 2 {
			q, m := td.Must(d.NewQueue(device.QueueConfig{}))(t), td.Upload(t, d, []byte{0})
			wg.Go(func() {
				l := device.Launch{Kernel: k, Local: [3]int{1}, Args: []device.Arg{{Mem: m, Size: 1}}}
				for i := range launches {
					l.Global[0], l.Offset[0] = 2+i, i%2
					if _, err := q.Launch(l); err != nil {
						t.Error(err)
					}
				}
				got := []byte{0}
				_, err := q.Copy(device.Copy{Dst: device.Place{Host: got}, Src: device.Place{Mem: m}, Width: 1, Block: true})
				if err != nil || got[0] != launches%256 {
					t.Errorf("counted %d, with error %v", got[0], err)
				}
			})
		}
	}
}
