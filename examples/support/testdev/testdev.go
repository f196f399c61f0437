// Package testdev passes the library's internal test helpers on to the examples' tests, which
// could not import them from a copy in another module. It is no part of the stable API.
package testdev

import (
	"testing"

	"github.com/residency/residency/internal/testdev"
)

// These check errors and bytes.
var (
	OK      = testdev.OK
	Is      = testdev.Is
	Same    = testdev.Same
	Pattern = testdev.Pattern
)

// These open devices, or skip the test for want of a driver, and reach their memory.
var (
	OpenCL     = testdev.OpenCL
	CUDA       = testdev.CUDA
	OnStandIns = testdev.OnStandIns
	Upload     = testdev.Upload
	Holds      = testdev.Holds
)

// Must is OK for a call with a result: Must(f())(t).
func Must[T any](v T, err error) func(testing.TB) T { return testdev.Must(v, err) }
