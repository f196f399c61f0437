package task_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/residency/residency/device"
	"github.com/residency/residency/device/sim"
	td "github.com/residency/residency/internal/testdev"
	"github.com/residency/residency/task"
)

func mentions(t *testing.T, err error, words ...string) {
	t.Helper()
	for _, word := range words {
		if !strings.Contains(fmt.Sprint(err), word) {
			t.Errorf("error %v lacks %q", err, word)
		}
	}
}

func TestSubmitRefusesAnArgumentThatTheKernelWouldMisread(t *testing.T) {
	w := newWorld(t, td.OpenCL(t, 2), task.Config{})
	k := task.NewProgram(device.Source{OpenCL: `
		typedef float real;
		__kernel void scale(__global float *x, float by, real plus, int4 more) { x[0] = x[0] * by + plus + more.w; }`}).Kernel("scale")
	x := register(w, []float32{1})
	scale := func() task.Task {
		return task.Task{Kernel: k, Global: [3]int{1}, Args: []task.Arg{
			task.Data(x.ReadWrite(0, 1)), task.Value(float32(2)), task.ValueOf([4]byte{}), task.ValueOf([4]uint32{3: 1}),
		}}
	}
	for _, want := range []float32{3, 7} { // the second round meets a kernel that is known
		for _, c := range []struct {
			at           int
			arg          task.Arg
			takes, given string
		}{
			{1, task.Value(int32(2)), "float", "int32"},
			{1, task.Value(2.0), "float", "float64"},
			{1, task.Origin(0), "float", "int64"},
			{2, task.Value(uint32(2)), "real", "uint32"},
			{3, task.ValueOf([4]float32{}), "int4", "float32"},
			{3, task.ValueOf([2]int32{}), "int4", "8 bytes"},
			{0, task.Value(uint64(8)), "memory", "a value"},
			{1, task.Scratch(4), "a value", "memory"},
			{1, task.Scratch(0), "a value", "memory"},
			{0, task.Local(4), "memory", "local memory"},
		} {
			bad := scale()
			bad.Args[c.at] = c.arg
			_, err := w.rt.Submit(w.ctx, bad)
			td.Is(t, "Submit", err, task.ErrInvalid)
			mentions(t, err, "scale", fmt.Sprint("argument ", c.at), "takes "+c.takes, c.given)
		}
		w.submit(scale())
		w.wait()
		equal(w, contents(w, x), []float32{want})
	}
}

func TestGoCodeFailsOnAScalarOfAnotherType(t *testing.T) {
	read := func(c *device.Call) error {
		if got := device.Scalar[float32](c, 0); got != 0 {
			return fmt.Errorf("read %v", got)
		}
		return nil
	}
	p := task.NewProgram(device.Source{
		Go:     map[string]device.Func{"go": read},
		Native: map[string][]device.Native{"native": {sim.Func(func(c *sim.Call) error { return read(&c.Call) })}},
	})
	for name, job := range map[string]task.Task{
		"kernel": {Kernel: p.Kernel("go"), Global: [3]int{1}},
		"native": {Kernel: p.Kernel("native")},
		"host":   {Host: read},
	} {
		t.Run(name, func(t *testing.T) {
			w := simWorld(t, 1, task.Config{})
			job.Args = []task.Arg{task.Value(int32(0))}
			err := w.submit(job).Wait(w.ctx)
			td.Is(t, "Wait", err, task.ErrInvalid)
			mentions(t, err, "argument 0", "int32", "float32")
			_ = w.rt.Wait(w.ctx) // it may report the same failure
			for _, right := range []task.Arg{task.Value(float32(0)), task.ValueOf([4]byte{}), task.ValueOf(struct{ X float32 }{})} {
				job.Args[0] = right
				td.OK(t, w.submit(job).Wait(w.ctx))
			}
		})
	}
}
