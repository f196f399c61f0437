package task_test

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/residency/residency/device"
	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/task"
	"github.com/residency/residency/tracker"
)

func must[T any](v T, err error) T { check(err); return v }

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func Example() {
	ctx, t := context.Background(), tracker.New()
	must(t.Attach(sim.New(sim.Config{}))) // or a device from clmem.Open or cumem.Open
	rt := must(task.New(t, task.Config{}))
	double := task.NewProgram(device.Source{
		OpenCL: `kernel void twice(global float *x) { x[get_global_id(0)] *= 2; }`,
		Go: map[string]device.Func{"twice": func(c *device.Call) error {
			for i := range c.Global[0] {
				device.Slice[float32](c, 0)[i] *= 2
			}
			return nil
		}},
	}).Kernel("twice")

	xs := []float32{1, 2, 3, 4}
	buf := must(tracker.Register(t, xs))
	for range 3 { // these run in order, and xs is uploaded once
		args := []task.Arg{task.Data(buf.ReadWrite(0, 4))}
		must(rt.Submit(ctx, task.Task{Kernel: double, Global: [3]int{4}, Args: args}))
	}
	check(rt.Wait(ctx))
	check(rt.Close(ctx))
	check(t.Close(ctx)) // brings xs back
	fmt.Println(xs)
	// Output: [8 16 24 32]
}

// Plain slices need no registering, and are copied for one task.
func ExampleInOut() {
	ctx, t := context.Background(), tracker.New()
	must(t.Attach(sim.New(sim.Config{})))
	rt := must(task.New(t, task.Config{}))
	add := task.NewProgram(device.Source{Go: map[string]device.Func{"add": func(c *device.Call) error {
		for i := range c.Global[0] {
			device.Slice[int32](c, 0)[i] += device.Scalar[int32](c, 1)
		}
		return nil
	}}}).Kernel("add")

	xs := []int32{1, 2, 3}
	h := must(rt.Submit(ctx, task.Task{Kernel: add, Global: [3]int{3}, Args: []task.Arg{task.InOut(xs), task.Value(int32(10))}}))
	check(h.Wait(ctx))
	fmt.Println(xs)
	check(rt.Close(ctx))
	check(t.Close(ctx))
	// Output: [11 12 13]
}

// A context bounds a wait, not the task. Cancel gives up on the task too.
func ExampleHandle_Cancel() {
	ctx, t := context.Background(), tracker.New()
	must(t.Attach(sim.New(sim.Config{})))
	rt := must(task.New(t, task.Config{}))
	buf := must(tracker.Register(t, make([]byte, 64)))
	l := must(t.Host().Acquire(ctx, buf.Write(0, 64))) // the task cannot start while this is held

	h := must(rt.Prefetch(ctx, 1, buf.Read(0, 64)))
	brief, cancel := context.WithTimeout(ctx, time.Millisecond)
	defer cancel()
	if err := h.Wait(brief); err != nil {
		fmt.Println(errors.Is(err, context.DeadlineExceeded), h.Cancel())
	}
	fmt.Println(h.Wait(ctx))
	l.Release()
	check(rt.Close(ctx))
	check(t.Close(ctx))
	// Output:
	// true true
	// task canceled
}

// Two kernels add into one sum at once, and the host reads it in its turn.
func ExampleSum() {
	ctx, t := context.Background(), tracker.New()
	must(t.Attach(sim.New(sim.Config{})))
	must(t.Attach(sim.New(sim.Config{})))
	rt := must(task.New(t, task.Config{}))
	add := task.NewProgram(device.Source{Go: map[string]device.Func{"add": func(c *device.Call) error {
		for _, x := range device.Slice[float32](c, 1) {
			device.Slice[float32](c, 0)[0] += x
		}
		return nil
	}}}).Kernel("add")

	xs, total := must(tracker.Register(t, []float32{1, 2, 3, 4})), must(tracker.Allocate[float32](t, 1))
	for lo := 0; lo < 4; lo += 2 {
		args := []task.Arg{task.Sum(total, 0, 1), task.Data(xs.Read(lo, lo+2))}
		must(rt.Submit(ctx, task.Task{Kernel: add, Global: [3]int{1}, Args: args}))
	}
	leases := must(rt.Acquire(ctx, t.Host(), total.Read(0, 1)))
	fmt.Println(total.Slice(leases[0]))
	leases.Release()
	check(rt.Close(ctx))
	check(t.Close(ctx))
	// Output: [10]
}
