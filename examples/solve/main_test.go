package main

import (
	"io"
	"math"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/residency/residency/device"
	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/examples/support/backend/backendtest"
	"github.com/residency/residency/examples/support/testdev"
	"github.com/residency/residency/tracker"
)

func TestRun(t *testing.T) {
	for _, name := range []string{"sim", "opencl", "cuda"} {
		t.Run(name, func(t *testing.T) {
			var out strings.Builder
			backendtest.OK(t, name, run(t.Context(), strings.Fields("-n 192 -tile 32 -repeat 2 -backend "+name), &out))
			if got := out.String(); strings.Count(got, "residual") != 2*len(methods) {
				t.Errorf("got:\n%s", got)
			}
		})
	}
}

func TestOneTileOnOneDevice(t *testing.T) {
	if err := run(t.Context(), strings.Fields("-backend sim -n 32 -tile 32 -devices 1"), io.Discard); err != nil {
		t.Error(err)
	}
}

func TestBadFlags(t *testing.T) {
	for args, want := range map[string]error{
		"-n 0": errUsage, "-tile 100": errUsage, "-n 192": errUsage, "extra": errUsage,
		"-method lu": errUsage, "-devices 0": errUsage, "-repeat 0": errUsage,
		"-backend sim -n 128 -tile 32 -budget 8KiB": tracker.ErrOutOfMemory,
	} {
		testdev.Is(t, args, run(t.Context(), strings.Fields(args), io.Discard), want)
	}
}

// solveOn solves a small problem with the default budget.
func solveOn(t *testing.T, m method, devices ...device.Device) (problem, result, error) {
	t.Helper()
	p := problem{n: 192, tile: 32}
	matrix, least := m.sizes(p)
	s, err := newSession(t.Context(), devices, max(matrix/3, least))
	if err != nil {
		t.Fatal(err)
	}
	r, err := m.solve(t.Context(), s, p)
	if err := s.close(t.Context()); err != nil {
		t.Error(err)
	}
	return p, r, err
}

func TestFailedKernelIsReported(t *testing.T) {
	for _, m := range methods {
		dev := sim.New(sim.Config{})
		dev.Fail(sim.Fault{Ops: sim.Launch, Skip: 20, Late: true})
		_, _, err := solveOn(t, m, dev)
		testdev.Is(t, m.name, err, sim.ErrInjected)
	}
}

func TestCheckRejectsAWrongSolution(t *testing.T) {
	p, r, err := solveOn(t, methods[0], sim.New(sim.Config{}))
	if err != nil {
		t.Fatal(err)
	}
	for _, wrong := range []float32{r.x[100] + 1e-3, float32(math.NaN())} {
		r.x[100] = wrong
		_, err := p.check(r.x)
		testdev.Is(t, "check", err, errResidual)
	}
}

func TestTwoDevicesShareTheWork(t *testing.T) {
	link := sim.Link{Latency: 10 * time.Microsecond, Bandwidth: 100e6}
	config := sim.Config{Timing: &sim.Timing{
		Upload: link, Download: link,
		Kernel: func(string, *device.Call) time.Duration { return time.Millisecond },
	}}
	for _, m := range methods {
		synctest.Test(t, func(t *testing.T) {
			p, r, err := solveOn(t, m, sim.New(config), sim.New(config))
			if err != nil {
				t.Fatal(err)
			}
			if _, err := p.check(r.x); err != nil {
				t.Error(err)
			}
			if all := r.tasks[0] + r.tasks[1]; slices.Min(r.tasks) < all/4 {
				t.Errorf("%s ran %v tasks on the devices, want a quarter or more on each", m.name, r.tasks)
			}
		})
	}
}
