package task_test

import (
	"context"
	"errors"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/residency/residency/device"
	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/internal/testdev"
	"github.com/residency/residency/task"
	"github.com/residency/residency/tracker"
)

func (w *world) lost(b *tracker.Buffer[uint32]) {
	w.Helper()
	w.lossy = true
	l, err := w.tr.Host().Acquire(w.ctx, b.Read(0, b.Len()))
	l.Release()
	testdev.Is(w, "reading a failed task's output", err, tracker.ErrLost)
}

func TestFailureReachesDependantsAndLosesOnlyOutputs(t *testing.T) {
	w := simWorld(t, 2, task.Config{})
	gate := w.stall(0, sim.Launch)
	x, y, z := register(w, ramp[uint32](32, 1)), register(w, ramp[uint32](32, 2)), register(w, ramp[uint32](32, 3))
	out := []uint32{7}
	bad := w.on(0, kernel("panic", 1, update(x), read(z), task.InOut(out)))
	reader := w.on(1, kernel("blend", 32, update(y), read(x), word(1)))
	join := w.submit(task.Task{After: []*task.Handle{reader}})
	overwriter := w.on(1, kernel("set", 32, write(z), word(1)))
	gate.Resume()
	if err := w.rt.Wait(w.ctx); err == nil || !strings.Contains(err.Error(), "boom") || !errors.Is(err, bad.Err()) {
		t.Fatalf("got %v", err)
	}
	late := w.submit(task.Task{After: []*task.Handle{bad}})
	for _, h := range []*task.Handle{reader, join, late} {
		testdev.Is(t, "dependant", h.Wait(w.ctx), task.ErrDependency)
		testdev.Is(t, "its cause", h.Err(), bad.Err())
	}
	testdev.OK(t, overwriter.Err())
	w.lost(x)
	equal(w, contents(w, y), ramp[uint32](32, 2))
	equal(w, out, []uint32{7})
	testdev.Is(t, "a later reader", w.submit(kernel("blend", 32, update(y), read(x), word(1))).Wait(w.ctx), tracker.ErrLost)
	w.submit(kernel("set", 32, write(x), word(4)))
	testdev.OK(t, w.submit(kernel("blend", 32, update(y), read(x), word(0))).Wait(w.ctx))
	equal(w, contents(w, y), []uint32{4, 5, 6})
}

func TestFailureWithinAChain(t *testing.T) {
	w := simWorld(t, 1, task.Config{})
	x := register(w, make([]uint32, 1))
	l := testdev.Must(w.tr.Host().Acquire(w.ctx, x.Read(0, 1)))(t)
	var chain []*task.Handle
	for i := range 200 {
		chain = append(chain, w.submit(kernel("check", 1, update(x), word(map[int]int{150: 1}[i]))))
	}
	l.Release()
	testdev.Is(t, "Wait", w.rt.Wait(w.ctx), errKernel)
	for i, h := range chain {
		if err := h.Err(); errors.Is(err, errKernel) != (i >= 150) || errors.Is(err, task.ErrDependency) != (i > 150) {
			t.Fatalf("task %d: %v", i, err)
		}
	}
	w.lost(x)
	w.wait() // the error was reported once
}

func TestATaskThatNeverStartedLosesNothing(t *testing.T) {
	for _, f := range []sim.Fault{{Ops: sim.Alloc}, {Ops: sim.Upload, Late: true}, {Ops: sim.Launch}} {
		t.Run(f.Ops.String(), func(t *testing.T) {
			w := simWorld(t, 1, task.Config{}, tracker.NoCache())
			x, v := register(w, make([]uint32, 32)), register(w, make([]uint32, 32))
			testdev.OK(t, w.submit(kernel("set", 32, write(x), word(9))).Wait(w.ctx))
			w.sim(0).Fail(f)
			testdev.Is(t, "task", w.submit(kernel("blend", 32, update(x), read(v), word(0))).Wait(w.ctx), sim.ErrInjected)
			equal(w, contents(w, x), []uint32{9, 10, 11})
		})
	}
}

func TestCancelKeepsTheOrderOfOthers(t *testing.T) {
	w := simWorld(t, 2, task.Config{})
	gate := w.stall(0, sim.Launch)
	x := register(w, make([]uint32, 32))
	first := w.on(0, kernel("set", 32, write(x), word(1)))
	middle := w.on(1, kernel("set", 32, write(x), word(2)))
	reader := testdev.Must(w.rt.Fetch(w.ctx, x.Read(0, 32)))(t)
	last := w.on(1, kernel("set", 32, write(x), word(3)))
	<-gate.Reached()
	if first.Cancel() || !middle.Cancel() || middle.Cancel() {
		t.Error("Cancel must succeed once, and only before a task runs")
	}
	testdev.Is(t, "cancelled", middle.Wait(w.ctx), task.ErrCanceled)
	testdev.Is(t, "its reader", reader.Wait(w.ctx), task.ErrCanceled)
	if last.State() != task.Waiting {
		t.Errorf("the last writer is %v", last.State())
	}
	gate.Resume()
	testdev.OK(t, last.Wait(w.ctx))
	equal(w, contents(w, x), []uint32{3, 4})
}

func TestCancelEndsAWaitForALease(t *testing.T) {
	w := simWorld(t, 1, task.Config{})
	x := register(w, ramp[uint32](32, 1))
	l := testdev.Must(w.tr.Host().Acquire(w.ctx, x.Read(0, 32)))(t)
	defer l.Release()
	h := w.submit(kernel("blend", 32, update(x), task.In(make([]uint32, 32)), word(0)))
	w.eventually("the task fetching", func() bool { return h.State() == task.Fetching })
	h.Cancel()
	testdev.Is(t, "Wait", w.rt.Wait(w.ctx), task.ErrCanceled)
	equal(w, contents(w, x), ramp[uint32](32, 1))
}

func TestALostDeviceFailsItsTasksAndGetsNoMore(t *testing.T) {
	w := simWorld(t, 2, task.Config{Policy: task.FirstFit()})
	gate := w.stall(0, sim.Launch)
	x := register(w, make([]uint32, 32))
	h := w.submit(kernel("set", 32, write(x), word(1)))
	<-gate.Reached()
	w.sim(0).Lose()
	testdev.Is(t, "task", h.Wait(w.ctx), device.ErrLost)
	w.lost(x)
	testdev.OK(t, w.submit(kernel("set", 32, write(x), word(2))).Wait(w.ctx))
	equal(w, contents(w, x), []uint32{2, 3})
}

func TestUnregisterUnderQueuedTasks(t *testing.T) {
	behindASlowTask(t, func(w *world, x *tracker.Buffer[uint32], xs []uint32) {
		ended := make(chan error)
		go func() { ended <- x.Unregister(w.ctx) }()
		synctest.Wait()
		orphan := w.submit(kernel("set", 32, write(x), word(2)))
		testdev.OK(w, <-ended)
		testdev.Is(w, "a task on the ended buffer", orphan.Wait(w.ctx), tracker.ErrClosed)
		equal(w, xs, []uint32{7, 8})
	})
}

func TestBuildErrorCarriesTheLog(t *testing.T) {
	w := newWorld(t, testdev.OpenCL(t, 1), task.Config{})
	k := task.NewProgram(device.Source{OpenCL: "kernel void f() { undeclared_name; }"}).Kernel("f")
	for range 2 {
		_, err := w.rt.Submit(w.ctx, task.Task{Kernel: k, Global: [3]int{1}})
		var refused *device.BuildError
		if !errors.As(err, &refused) || !strings.Contains(refused.Log, "undeclared_name") {
			t.Fatalf("got %v", err)
		}
	}
}

func TestBadReceiversAndConfigs(t *testing.T) {
	w := simWorld(t, 1, task.Config{}, tracker.Budget(1024))
	x := register(w, make([]uint32, 512))
	var noContext context.Context
	var noRuntime *task.Runtime
	second := func(_ any, err error) error { return err }
	foreign := simWorld(t, 1, task.Config{}).submit(task.Task{})
	for i, err := range []error{
		second(task.New(nil, task.Config{})), second(task.New(w.tr, task.Config{Limit: -1})),
		second(noRuntime.Submit(w.ctx, task.Task{})), second(w.rt.Submit(noContext, task.Task{})),
		noRuntime.Wait(w.ctx), noRuntime.Close(w.ctx), new(task.Handle).Wait(w.ctx),
		second(w.rt.Submit(w.ctx, task.Task{After: []*task.Handle{foreign}})),
		second(w.rt.Prefetch(w.ctx, 0)), second(w.rt.Fetch(w.ctx, x.Write(0, 1))),
	} {
		if !errors.Is(err, task.ErrInvalid) {
			t.Errorf("case %d: got %v", i, err)
		}
	}
	testdev.Is(t, "too many copies", second(w.rt.Prefetch(w.ctx, 2, x.Read(0, 1))), task.ErrNoDevice)
	testdev.Is(t, "never fits", second(w.rt.Submit(w.ctx, kernel("set", 512, write(x), word(0)))), tracker.ErrOutOfMemory)
	testdev.OK(t, w.mems[0].SetBudget(w.ctx, 4096))
	testdev.OK(t, w.submit(kernel("set", 512, write(x), word(0))).Wait(w.ctx))
}
