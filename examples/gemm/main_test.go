package main

import (
	"io"
	"strings"
	"testing"

	"github.com/residency/residency/device"
	"github.com/residency/residency/examples/support/backend/backendtest"
	"github.com/residency/residency/examples/support/testdev"
	"github.com/residency/residency/tracker"
)

// multiplies checks a run on a backend, which must use the named kernel.
func multiplies(t *testing.T, backend, flags, kernel string) {
	t.Helper()
	var out strings.Builder
	err := run(t.Context(), strings.Fields("-n 256 -tile 64 -compare -pin -backend "+backend+" "+flags), &out)
	backendtest.OK(t, backend, err)
	got := out.String()
	if strings.Count(got, "65536 elements verified") != 2 || !strings.Contains(got, "ratio") || !strings.Contains(got, " "+kernel+"\n") {
		t.Errorf("want the kernel %q, and got:\n%s", kernel, got)
	}
}

func TestRun(t *testing.T) {
	for _, c := range []struct{ backend, kernel, want string }{
		{"sim", "auto", "our own"},
		{"opencl", "own", "our own"},
		{"opencl", "library", "CLBlast"},
		{"cuda", "own", "our own"},
		{"cuda", "library", "cuBLAS, TF32"},
	} {
		t.Run(c.backend+"/"+c.kernel, func(t *testing.T) { multiplies(t, c.backend, "-kernel "+c.kernel, c.want) })
	}
}

func TestCuBLASIsTheDefaultWhereItIsInstalled(t *testing.T) {
	if testdev.OnStandIns(t) {
		multiplies(t, "auto", "", "cuBLAS, TF32")
		multiplies(t, "cuda", "-tf32=false", "cuBLAS")
	}
}

func TestBadFlags(t *testing.T) {
	for args, want := range map[string]error{
		"-n 0": errUsage, "-tile 100": errUsage, "-n 192": errUsage, "extra": errUsage,
		"-kernel fast": errUsage, "-backend sim -n 128 -kernel library": device.ErrNoDriver,
		"-backend sim -n 128 -budget 64KiB": tracker.ErrOutOfMemory,
	} {
		testdev.Is(t, args, run(t.Context(), strings.Fields(args), io.Discard), want)
	}
}

func TestVerifyRejectsAWrongProduct(t *testing.T) {
	for _, n := range []int{64, 576} {
		p := newProblem(n, 64)
		p.spoil()
		if _, err := p.verify(); err == nil {
			t.Errorf("n = %d passed", n)
		}
	}
}
