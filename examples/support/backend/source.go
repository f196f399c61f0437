package backend

import (
	_ "embed"

	"github.com/residency/residency/device"
)

//go:embed dialect.cl
var dialect string

// Source returns a program for every backend. The text uses the macros of dialect.cl, which
// make it both OpenCL C and CUDA C; the same kernels in Go are for sim.
func Source(text string, inGo map[string]device.Func) device.Source {
	return device.Source{OpenCL: dialect + text, CUDA: dialect + text, Go: inGo}
}
