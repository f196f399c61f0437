package main

import (
	"context"
	_ "embed"

	"github.com/residency/residency/device"
	"github.com/residency/residency/task"
)

//go:embed cg.cl
var cgSource string

var cgProgram = newProgram(cgSource, map[string]device.Func{
	"multiply": multiplyInGo, "inner": innerInGo, "axpy": axpyInGo, "aypx": aypxInGo,
})

// group is the number of work items in a group. The kernel "inner" relies on it.
const group = 32

// A strips submits each operation on vectors as one task for each strip of rows.
// A scalar is a buffer of one element, so no operation waits for another's result.
type strips struct {
	*session
	problem
}

// each submits a kernel with that many work items for each strip.
func (s strips) each(ctx context.Context, kernel string, items int, args func(lo, hi int) []task.Arg) {
	for lo := 0; lo < s.n; lo += s.tile {
		s.submit(ctx, task.Task{
			Kernel: cgProgram.Kernel(kernel), Global: [3]int{items}, Local: [3]int{group}, Args: args(lo, lo+s.tile),
		})
	}
}

// multiply is y = a x.
func (s strips) multiply(ctx context.Context, y, a, x *buffer) {
	s.each(ctx, "multiply", s.tile, func(lo, hi int) []task.Arg {
		return []task.Arg{
			task.Data(y.Write(lo, hi)), task.Data(a.Read(lo*s.n, hi*s.n)), task.Data(x.Read(0, s.n)),
			task.Value(int32(s.tile)), task.Value(int32(s.n)),
		}
	})
}

// dot is sum = x·y. The strips run at once, and task.Sum adds up their results.
func (s strips) dot(ctx context.Context, sum, x, y *buffer) {
	s.submit(ctx, task.Task{
		Host: func(c *device.Call) error { floats(c, 0)[0] = 0; return nil },
		Args: []task.Arg{task.Data(sum.Write(0, 1))},
	})
	s.each(ctx, "inner", group, func(lo, hi int) []task.Arg {
		return []task.Arg{task.Sum(sum, 0, 1), task.Data(x.Read(lo, hi)), task.Data(y.Read(lo, hi)), task.Value(int32(s.tile))}
	})
}

// axpy is y += sign a x.
func (s strips) axpy(ctx context.Context, y *buffer, sign float32, a, x *buffer) {
	s.each(ctx, "axpy", s.tile, func(lo, hi int) []task.Arg {
		return []task.Arg{task.Data(y.ReadWrite(lo, hi)), task.Value(sign), task.Data(a.Read(0, 1)), task.Data(x.Read(lo, hi))}
	})
}

// aypx is y = a y + x.
func (s strips) aypx(ctx context.Context, y, a, x *buffer) {
	s.each(ctx, "aypx", s.tile, func(lo, hi int) []task.Arg {
		return []task.Arg{task.Data(y.ReadWrite(lo, hi)), task.Data(a.Read(0, 1)), task.Data(x.Read(lo, hi))}
	})
}

// quotient is q = a / b for scalars. It runs on the host, in its turn.
func (s strips) quotient(ctx context.Context, q, a, b *buffer) {
	s.submit(ctx, task.Task{
		Host: func(c *device.Call) error { floats(c, 0)[0] = floats(c, 1)[0] / floats(c, 2)[0]; return nil },
		Args: []task.Arg{task.Data(q.Write(0, 1)), task.Data(a.Read(0, 1)), task.Data(b.Read(0, 1))},
	})
}

// value waits for the tasks that write a scalar, and returns it.
func (s strips) value(ctx context.Context, scalar *buffer) (float32, error) {
	if s.err != nil {
		return 0, s.err
	}
	leases, err := s.tracker.Host().AcquireAll(ctx, scalar.Read(0, 1))
	if err != nil {
		return 0, err
	}
	v := scalar.Slice(leases[0])[0]
	leases.Release()
	return v, nil
}

func multiplyInGo(c *device.Call) error {
	y, a := floats(c, 0), floats(c, 1)
	clear(y)
	for j, x := range floats(c, 2) {
		addScaled(y, x, a[j*len(y):][:len(y)])
	}
	return nil
}

func innerInGo(c *device.Call) error {
	sum, y := floats(c, 0), floats(c, 2)
	for i, x := range floats(c, 1) {
		sum[0] += x * y[i]
	}
	return nil
}

func axpyInGo(c *device.Call) error {
	addScaled(floats(c, 0), device.Scalar[float32](c, 1)*floats(c, 2)[0], floats(c, 3))
	return nil
}

func aypxInGo(c *device.Call) error {
	y, a := floats(c, 0), floats(c, 1)[0]
	for i, x := range floats(c, 2) {
		y[i] = a*y[i] + x
	}
	return nil
}
