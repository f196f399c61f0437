package main

import (
	"github.com/residency/residency/device"
	"github.com/residency/residency/examples/support/backend"
	"github.com/residency/residency/task"
)

// newProgram returns a program for every backend: source for OpenCL and CUDA, and
// the same kernels in Go for sim.
func newProgram(source string, inGo map[string]device.Func) *task.Program {
	return task.NewProgram(backend.Source(source, inGo))
}

func floats(c *device.Call, arg int) []float32 { return device.Slice[float32](c, arg) }

func count(c *device.Call, arg int) int { return int(device.Scalar[int32](c, arg)) }

// addScaled is y += a x.
func addScaled(y []float32, a float32, x []float32) {
	for i, v := range x {
		y[i] += a * v
	}
}
