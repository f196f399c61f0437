// Package backendtest tells the examples' tests what to do about a missing driver.
package backendtest

import (
	"errors"
	"os"
	"testing"

	"github.com/residency/residency/device"
)

// variables has, for each backend that needs drivers, the environment variables
// that together require them.
var variables = map[string][]string{
	"opencl": {"RESIDENCY_REQUIRE_OPENCL"},
	"cuda":   {"RESIDENCY_REQUIRE_CUDA"},
	"mixed":  {"RESIDENCY_REQUIRE_OPENCL", "RESIDENCY_REQUIRE_CUDA"},
}

// OK ends the test if a run on the named backend gave an error. For a missing
// driver it skips the test, unless the backend's variables are all 1.
func OK(t testing.TB, backend string, err error) {
	t.Helper()
	for _, v := range variables[backend] {
		if errors.Is(err, device.ErrNoDriver) && os.Getenv(v) != "1" {
			t.Skipf("%v (set %s=1 to fail instead)", err, v)
		}
	}
	if err != nil {
		t.Fatal(err)
	}
}
