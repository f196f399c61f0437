package task_test

import (
	"context"
	"encoding/binary"
	"errors"
	"math"
	"runtime"
	"strings"
	"testing"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/testdev"
	"github.com/residency/residency/task"
	"github.com/residency/residency/tracker"
)

// onHost returns t with the Go form of a kernel as its Host function.
func onHost(name string, items int, args ...task.Arg) task.Task {
	return task.Task{Host: goKernels[name], Global: [3]int{items}, Args: args}
}

func TestHostStepsTakeTheirTurn(t *testing.T) {
	onBackends(t, func(t *testing.T, devices []device.Device) {
		w := newWorld(t, devices, task.Config{})
		want, out := make([]uint32, 32), make([]uint32, 32)
		x, v := register(w, make([]uint32, 32)), register(w, ramp[uint32](32, 1))
		for k := range 8 {
			w.on(k, kernel("blend", 32, update(x), read(v), word(3)))
			h := w.submit(onHost("blend", 32, update(x), task.In(ramp[uint32](32, k)), word(5)))
			if h.Memory() != w.tr.Host() {
				t.Errorf("a host step is on %v", h.Memory())
			}
			blend(want, ramp[uint32](32, 1), 3)
			blend(want, ramp[uint32](32, k), 5)
		}
		w.submit(onHost("blend", 32, task.Out(out), task.Last(x.Read(0, 32)), word(0)))
		w.wait()
		equal(w, out, want)
	})
}

func TestAHostFunctionSeesWhatAGoKernelDoes(t *testing.T) {
	w := simWorld(t, 1, task.Config{})
	x := register(w, make([]uint32, 64))
	backwards := x.View(42, tracker.Dim{Count: 3, Stride: -8}, tracker.Dim{Count: 2, Stride: 1})
	step := onHost("tile", 2, task.Data(backwards.ReadWrite()), task.Origin(0), task.Stride(0, 0), word(1))
	step.Global[1] = 3
	w.submit(step)
	w.submit(task.Task{Args: []task.Arg{task.Scratch(100), task.Data(x.Read(3, 3)), task.Scratch(0)}, Host: func(c *device.Call) error {
		if len(c.Args[0]) != 100 || c.Args[1] != nil || c.Args[2] != nil || c.Global != [3]int{1, 1, 1} {
			t.Errorf("got %+v", c)
		}
		return nil
	}})
	w.wait()
	want := make([]uint32, 64)
	for _, i := range []int{26, 27, 34, 35, 42, 43} {
		want[i] = 1
	}
	equal(w, contents(w, x), want)
}

func TestAFailedHostFunctionLosesItsOutputs(t *testing.T) {
	for name, f := range map[string]func(*device.Call) error{
		"the kernel failed": func(*device.Call) error { return errKernel },
		"boom":              goKernels["panic"],
		"goroutine":         func(*device.Call) error { runtime.Goexit(); return nil },
	} {
		w := simWorld(t, 1, task.Config{Queues: 1})
		x, out := register(w, make([]uint32, 32)), []uint32{7}
		l := w.lease(w.tr.Host(), x.Read(0, 32))
		h := w.submit(task.Task{Host: f, Args: []task.Arg{update(x), task.InOut(out)}})
		reader := w.submit(kernel("check", 1, update(x), word(0)))
		l.Release()
		if err := w.rt.Wait(w.ctx); err == nil || !strings.Contains(err.Error(), name) || !errors.Is(err, h.Err()) {
			t.Errorf("%s: got %v", name, err)
		}
		testdev.Is(t, "its reader", reader.Err(), task.ErrDependency)
		w.lost(x)
		equal(w, out, []uint32{7})
		testdev.OK(t, w.submit(onHost("set", 32, write(x), word(1))).Wait(w.ctx))
	}
}

func TestBusyHostFunctionsHoldUpNoFetch(t *testing.T) {
	w := simWorld(t, 1, task.Config{Queues: 1})
	release := make(chan struct{})
	defer close(release)
	for range 3 {
		w.submit(task.Task{Host: func(*device.Call) error { <-release; return nil }})
	}
	x := register(w, make([]uint32, 1))
	w.submit(kernel("check", 1, task.Sum(x, 0, 1), word(0)))
	w.runsSoon(testdev.Must(w.rt.Fetch(w.ctx, x.Read(0, 1)))(t))
}

func TestAcquireGivesLeasesInTheOrderOfSubmission(t *testing.T) {
	machine{slowness: twoDevices}.run(t, func(w *world) {
		x, other := register(w, make([]uint32, 1)), register(w, make([]uint32, 1))
		unrelated := w.on(1, lasting("a", 100*ms, update(other)))
		for round := range uint32(3) {
			for range 20 {
				w.on(0, lasting("b", ms, update(x)))
			}
			leases := testdev.Must(w.rt.Acquire(w.ctx, w.tr.Host(), x.ReadWrite(0, 1)))(w)
			later := w.on(0, lasting("b", ms, update(x)))
			testdev.Is(w, "a later task", later.Wait(w.briefly()), context.DeadlineExceeded)
			equal(w, x.Slice(leases[0]), []uint32{round*121 + 20})
			x.Slice(leases[0])[0] += 100
			leases.Release()
		}
		if unrelated.State() != task.Running {
			t.Errorf("an unrelated task is %v", unrelated.State())
		}
		leases := testdev.Must(w.rt.Acquire(w.ctx, w.mems[1], x.Read(0, 1)))(w)
		defer leases.Release()
		got := make([]byte, 4)
		testdev.Must(w.sim(1).Queue().Copy(device.Copy{
			Dst: device.Place{Host: got}, Src: device.Place{Mem: leases[0].Mem(), Offset: leases[0].Offset()}, Width: 4, Block: true,
		}))(w)
		equal(w, got, binary.NativeEndian.AppendUint32(nil, 363))
	})
}

func TestAnAcquireThatFailsDisturbsNoTask(t *testing.T) {
	machine{slowness: oneDevice}.run(t, func(w *world) {
		x, host := register(w, make([]uint32, 1)), w.tr.Host()
		w.submit(lasting("a", 20*ms, update(x)))
		_, err := w.rt.Acquire(w.briefly(), host, x.ReadWrite(0, 1))
		testdev.Is(w, "a deadline", err, context.DeadlineExceeded)
		w.submit(lasting("a", ms, update(x)))
		w.wait()
		equal(w, contents(w, x), []uint32{2})

		g := w.rt.NewGroup()
		testdev.Must(g.Submit(w.ctx, kernel("check", 1, update(x), word(1), task.Value(int64(ms)))))(w)
		_, err = w.rt.Acquire(w.ctx, host, x.Read(0, 1))
		testdev.Is(w, "a failed writer", err, task.ErrDependency)
		_, err = w.rt.Acquire(w.ctx, host, x.Read(0, 1))
		testdev.Is(w, "lost bytes", err, tracker.ErrLost)
		_, err = w.rt.Acquire(w.ctx, host, x.Read(0, 2))
		testdev.Is(w, "a bad range", err, tracker.ErrRange)
		for _, m := range []*tracker.Memory{nil, {}, tracker.New().Host()} {
			_, err = w.rt.Acquire(w.ctx, m, x.Read(0, 1))
			testdev.Is(w, "a bad memory", err, task.ErrInvalid)
		}
		testdev.Must(w.rt.Acquire(w.ctx, host, x.Write(0, 1)))(w).Release()
		w.wait()
	})
}

func TestUnregisterWaitsForEarlierTasks(t *testing.T) {
	machine{slowness: twoDevices}.run(t, func(w *world) {
		xs := make([]uint32, 128)
		x := register(w, xs)
		for i := range 20 {
			w.on(i, lasting("a", ms, task.Data(x.ReadWrite(i%2*64, i%2*64+1))))
		}
		w.submit(lasting("a", ms, task.Data(x.ReadWrite(0, 1)))).Cancel()
		h := testdev.Must(w.rt.Unregister(w.ctx, x))(w)
		later := w.submit(lasting("a", ms, task.Data(x.ReadWrite(100, 101))))
		testdev.OK(w, h.Wait(w.ctx))
		equal(w, []uint32{xs[0], xs[64]}, []uint32{10, 10})
		testdev.Is(w, "a later task", later.Wait(w.ctx), tracker.ErrClosed)
		w.nothingResident()

		var none *tracker.Buffer[byte]
		for ref, want := range map[tracker.Ref]error{x: tracker.ErrClosed, x.ID(): tracker.ErrNotFound, none: task.ErrInvalid, nil: task.ErrInvalid} {
			_, err := w.rt.Unregister(w.ctx, ref)
			testdev.Is(w, "a bad buffer", err, want)
		}
		testdev.OK(w, testdev.Must(w.rt.Unregister(w.ctx, register(w, []byte{}).ID()))(w).Wait(w.ctx))
	})
}

func TestADiscardSparesTheWriteBack(t *testing.T) {
	w := simWorld(t, 1, task.Config{})
	x, y := register(w, make([]uint32, 32)), register(w, make([]uint32, 32))
	w.submit(kernel("set", 32, write(x), word(1)))
	w.submit(kernel("blend", 32, update(y), read(x), word(0)))
	w.submit(task.Discard(x.Write(0, 32)))
	testdev.Must(w.rt.Unregister(w.ctx, x))(t)
	w.wait()
	w.moved(128, 0)
	equal(w, contents(w, y), []uint32{1, 2})
	w.submit(task.Discard(y.View(0, tracker.Dim{Count: 2, Stride: 4}).Write()))
	w.wait()
	w.lost(y)
}

func TestACopyIsMadeWhereItsSourceIs(t *testing.T) {
	onBackends(t, func(t *testing.T, devices []device.Device) {
		w := newWorld(t, devices, task.Config{})
		x, y := register(w, ramp[uint32](64, 1)), register(w, make([]uint32, 64))
		want := make([]uint32, 64)
		inHost := w.submit(task.Copy(y.Write(40, 64), x.Read(1, 25)))
		copy(want[40:], ramp[uint32](64, 1)[1:])
		w.on(1, kernel("set", 64, write(x), word(5)))
		inDevice := w.submit(task.Copy(y.Write(1, 9), x.Read(3, 11)))
		set(want[1:9], 8)
		w.submit(task.Copy(y.Write(10, 14), y.Read(1, 5)))
		set(want[10:14], 8)
		empty := task.Copy(y.Write(0, 0), x.Read(7, 7))
		w.submit(empty)
		w.on(0, empty)
		w.wait()
		if w.moved(0, 0); inHost.Memory() != w.tr.Host() || inDevice.Memory() != w.mems[1] {
			t.Errorf("the copies were made on %v and %v", inHost.Memory(), inDevice.Memory())
		}
		equal(w, contents(w, y), want)
	})
}

func TestACopyTooLargeForADeviceIsMadeOnTheHost(t *testing.T) {
	w := simWorld(t, 1, task.Config{}, tracker.Budget(1024))
	x, y := register(w, make([]uint32, 256)), register(w, make([]uint32, 256))
	w.submit(kernel("set", 256, write(x), word(5)))
	w.submit(task.Copy(y.Write(0, 256), x.Read(0, 256)))
	w.wait()
	equal(w, contents(w, y), []uint32{5, 6})
}

func TestBadTasksOfTheNewKindsAreRefused(t *testing.T) {
	w := simWorld(t, 1, task.Config{}, tracker.Budget(4096))
	x, fixed := register(w, make([]uint32, 64)), register(w, make([]uint32, 1), tracker.ReadOnly())
	nothing := func(*device.Call) error { return nil }
	var noBuffer *tracker.Buffer[uint32]
	longer := task.Copy(x.Write(0, 1), x.Read(1, 2))
	longer.Args = append(longer.Args, read(x))
	for name, c := range map[string]struct {
		task task.Task
		want error
	}{
		"host and kernel":   {task.Task{Host: nothing, Kernel: program.Kernel("set")}, task.ErrInvalid},
		"host on a device":  {task.Task{Host: nothing, On: w.mems}, task.ErrNoDevice},
		"local on the host": {task.Task{Host: nothing, Args: []task.Arg{task.Local(8)}}, task.ErrInvalid},
		"unequal copy":      {task.Copy(x.Write(0, 2), x.Read(2, 5)), tracker.ErrRange},
		"strided copy":      {task.Copy(x.Write(0, 2), x.View(4, tracker.Dim{Count: 2, Stride: 2}).Read()), tracker.ErrRange},
		"overlapping copy":  {task.Copy(x.Write(0, 2), x.Read(1, 3)), tracker.ErrOverlap},
		"copy to a read":    {task.Copy(x.Read(0, 2), x.Read(2, 4)), task.ErrInvalid},
		"copy from a write": {task.Copy(x.Write(0, 2), x.Write(2, 4)), task.ErrInvalid},
		"changed copy":      {longer, task.ErrInvalid},
		"discard of a read": {task.Discard(x.Read(0, 2)), task.ErrInvalid},
		"discard of none":   {task.Discard(tracker.Access{}), task.ErrInvalid},
		"negative scratch":  {kernel("set", 1, task.Scratch(-1), word(0)), task.ErrInvalid},
		"huge scratch":      {kernel("set", 1, task.Scratch(math.MaxInt64), task.Scratch(math.MaxInt64)), tracker.ErrOutOfMemory},
		"reversed sum":      {kernel("set", 1, task.Sum(x, 2, 1), word(0)), tracker.ErrRange},
		"sum of no buffer":  {kernel("set", 1, task.Sum(noBuffer, 0, 1), word(0)), task.ErrInvalid},
		"read-only sum":     {kernel("set", 1, task.Sum(fixed, 0, 1), word(0)), tracker.ErrReadOnly},
		"no combination":    {kernel("set", 1, task.Reduce(x, 0, 1, 0, nil), word(0)), task.ErrInvalid},
		"sum with no code":  {task.Task{Args: []task.Arg{task.Sum(x, 0, 1)}}, task.ErrNoKernel},
	} {
		_, err := w.rt.Submit(w.ctx, c.task)
		testdev.Is(t, name, err, c.want)
	}
}
