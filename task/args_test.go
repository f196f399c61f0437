package task_test

import (
	"testing"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/testdev"
	"github.com/residency/residency/task"
	"github.com/residency/residency/tracker"
)

type (
	point  struct{ X, Y float32 }
	affine struct{ XX, XY, YX, YY, DX, DY float32 }
)

func TestAnyPointerFreeTypeIsAnArgument(t *testing.T) {
	const types = `typedef struct { float x, y; } point; typedef struct { float xx, xy, yx, yy, dx, dy; } affine;`
	const body = `{ p->x = m.xx*q->x + m.xy*q->y + m.dx + v.x; p->y = m.yx*q->x + m.yy*q->y + m.dy + v.w; }`
	k := task.NewProgram(device.Source{
		OpenCL: types + `kernel void move(global point *p, global const point *q, affine m, float4 v)` + body,
		CUDA:   types + `extern "C" __global__ void move(point *p, const point *q, affine m, float4 v)` + body,
		Go: map[string]device.Func{"move": func(c *device.Call) error {
			q, m, v := device.Slice[point](c, 1)[0], device.Slice[affine](c, 2)[0], device.Slice[[4]float32](c, 3)[0]
			device.Slice[point](c, 0)[0] = point{m.XX*q.X + m.XY*q.Y + m.DX + v[0], m.YX*q.X + m.YY*q.Y + m.DY + v[3]}
			return nil
		}},
	}).Kernel("move")
	onBackends(t, func(t *testing.T, devices []device.Device) {
		w := newWorld(t, devices, task.Config{})
		out := make([]point, 1)
		w.submit(task.Task{Kernel: k, Global: [3]int{1}, Args: []task.Arg{
			task.SliceOf(task.Out, out), task.SliceOf(task.In, []point{{1, 2}}),
			task.ValueOf(affine{1, 2, 3, 4, 5, 6}), task.ValueOf([4]float32{100, 0, 0, 200}),
		}})
		w.wait()
		equal(w, out, []point{{110, 217}})
	})
}

func TestTypesWithPointersOrNoSizeAreRefused(t *testing.T) {
	w := simWorld(t, 1, task.Config{})
	for name, a := range map[string]task.Arg{
		"pointer": task.ValueOf(new(int32)), "string": task.ValueOf("s"), "slice": task.ValueOf([]float32{1}), "interface": task.ValueOf[any](1),
		"field": task.SliceOf(task.In, []struct{ P [1]*byte }{{}}), "empty": task.SliceOf(task.Out, []string{}), "no size": task.ValueOf(struct{}{}),
		"elements of no size": task.SliceOf(task.InOut, make([][0]int32, 3)),
	} {
		_, err := w.rt.Submit(w.ctx, kernel("set", 1, a, word(0)))
		testdev.Is(t, name, err, tracker.ErrType)
	}
	_, err := w.rt.Submit(w.ctx, kernel("set", 1, task.SliceOf(nil, []point{{}}), word(0)))
	testdev.Is(t, "no way to pass it", err, task.ErrInvalid)
}

func TestEmptyRangesAndViewsWorkInEveryCall(t *testing.T) {
	onBackends(t, func(t *testing.T, devices []device.Device) {
		w := newWorld(t, devices, task.Config{})
		x, none := register(w, ramp[uint32](32, 1)), register(w, []uint32{})
		view := x.View(4, tracker.Dim{Count: 0, Stride: 8}, tracker.Dim{Count: 4, Stride: 1})
		out := make([]uint32, 1)
		run := func(args ...task.Arg) {
			t.Helper()
			out[0] = 0
			w.submit(kernel("ignore", 1, append(args, task.Out(out))...))
			w.wait()
			equal(w, out, []uint32{1})
		}
		for _, a := range []tracker.Access{x.Read(32, 32), x.ReadWrite(3, 3), none.Read(0, 0), view.Read(), view.ReadWrite().Packed()} {
			run(task.Data(a), task.Origin(0), task.Stride(0, 0))
			run(task.Last(a), task.Origin(0), task.Stride(0, 0))
			w.submit(task.Task{Args: []task.Arg{task.Data(a), task.Last(a)}})
			testdev.Must(w.rt.Fetch(w.ctx, a))(t)
			testdev.Must(w.rt.Prefetch(w.ctx, 1, a))(t)
		}
		for _, a := range []task.Arg{task.In([]uint32(nil)), task.Out(out[:0]), task.SliceOf(task.InOut, []point{})} {
			run(a, task.Value(int64(0)), task.Value(int64(0)))
		}
		equal(w, contents(w, x), ramp[uint32](32, 1))
	})
}
