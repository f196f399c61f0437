package main

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/residency/residency/examples/support/backend/backendtest"
	"github.com/residency/residency/examples/support/testdev"
)

// The test binary is also the producer that run starts.
func TestMain(m *testing.M) {
	if slices.Contains(os.Args, "-role") {
		main()
		return
	}
	m.Run()
}

func output(t *testing.T, backend, args string) string {
	t.Helper()
	t.Setenv("GORACE", "atexit_sleep_ms=0")
	var out strings.Builder
	backendtest.OK(t, backend, run(t.Context(), append(strings.Fields(args), "-backend", backend), &out))
	if left := testdev.Must(filepath.Glob(fmt.Sprint("/dev/shm/residency-*-pipeline-", os.Getpid(), ".*")))(t); left != nil {
		t.Errorf("left %v", left)
	}
	return out.String()
}

func TestRun(t *testing.T) {
	for _, name := range []string{"sim", "opencl", "cuda"} {
		t.Run(name, func(t *testing.T) {
			for _, args := range []string{"-slices 12 -width 5001", "-slices 12 -width 5001 -segment"} {
				got := output(t, name, args)
				inPlace := !strings.Contains(args, "-segment") && name != "opencl" // which may be a GPU
				if !strings.Contains(got, "12 of 12 slices verified") || inPlace && !strings.Contains(got, ", 0B uploaded") {
					t.Errorf("got:\n%s", got)
				}
			}
		})
	}
}

func TestTheConsumerSurvivesTheProducer(t *testing.T) {
	got := output(t, "auto", "-slices 8 -width 1024 -crash 5")
	if !strings.Contains(got, "5 of 8 slices verified") || !strings.Contains(got, "data lost: bytes [20480,24576)") {
		t.Errorf("got:\n%s", got)
	}
}

func TestBadFlags(t *testing.T) {
	for _, args := range []string{"-slices 0", "-width -1", "-slices 100000 -width 100000", "-role nobody", "extra"} {
		testdev.Is(t, args, run(t.Context(), strings.Fields(args), io.Discard), errUsage)
	}
}
