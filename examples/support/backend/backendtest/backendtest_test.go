package backendtest

import (
	"io"
	"testing"

	"github.com/residency/residency/device"
)

// A recorder notes how a test would have ended first.
type recorder struct {
	testing.TB
	ends []string
}

func (r *recorder) Skipf(string, ...any) { r.ends = append(r.ends, "skip") }
func (r *recorder) Fatal(...any)         { r.ends = append(r.ends, "fail") }

func TestARequiredDriverIsNeverSkipped(t *testing.T) {
	t.Setenv("RESIDENCY_REQUIRE_OPENCL", "1")
	t.Setenv("RESIDENCY_REQUIRE_CUDA", "")
	for _, c := range []struct {
		backend string
		err     error
		want    string
	}{
		{"opencl", device.ErrNoDriver, "fail"}, {"sim", device.ErrNoDriver, "fail"}, {"cuda", io.EOF, "fail"},
		{"cuda", device.ErrNoDriver, "skip"}, {"mixed", device.ErrNoDriver, "skip"},
	} {
		r := &recorder{TB: t}
		if OK(r, c.backend, c.err); len(r.ends) == 0 || r.ends[0] != c.want {
			t.Errorf("%v on %s: got %v, want %s", c.err, c.backend, r.ends, c.want)
		}
	}
}
