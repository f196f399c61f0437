package main

import (
	"context"
	"errors"
	"fmt"
	"image"
	"io"
	"path/filepath"
	"slices"
	"testing"

	"github.com/residency/residency/device"
	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/examples/support/testdev"
	"github.com/residency/residency/tracker"
)

// sims returns two devices of different alignments, which must end the test with
// no misuse and nothing leaked.
func sims(t testing.TB) []device.Device {
	var devs []device.Device
	for i, align := range []int64{128, 512} {
		d := sim.New(sim.Config{Align: align})
		t.Cleanup(func() {
			if v, left := d.Violations(), d.Counters().Allocated; len(v) > 0 || left != 0 {
				t.Errorf("device %d: %d bytes left, violations %v", i, left, v)
			}
		})
		devs = append(devs, d)
	}
	return devs
}

// blur runs a job with a tracker of its own, and also returns what each device moved.
func blur(ctx context.Context, devs []device.Device, in *image.NRGBA, p plan, stepDone func(int)) (*image.NRGBA, []tracker.Stats, error) {
	j := job{tracker: tracker.New(), devices: devs}
	out, err := j.blur(ctx, in, p, stepDone)
	var stats []tracker.Stats
	for _, m := range j.tracker.Memories() {
		stats = append(stats, m.Stats())
	}
	return out, stats, errors.Join(err, j.tracker.Close(context.WithoutCancel(ctx)))
}

func noise(width, height int) *image.NRGBA {
	img := image.NewNRGBA(image.Rect(0, 0, width, height))
	copy(img.Pix, testdev.Pattern(len(img.Pix), 1))
	return img
}

func eachBackend(t *testing.T, f func(*testing.T, []device.Device)) {
	t.Run("sim", func(t *testing.T) { f(t, sims(t)) })
	t.Run("opencl", func(t *testing.T) { f(t, testdev.OpenCL(t, 2)) })
	t.Run("opencl+sim", func(t *testing.T) { f(t, append(testdev.OpenCL(t, 1), sims(t)...)) })
	t.Run("cuda", func(t *testing.T) {
		devs := testdev.CUDA(t, 2)
		if devs[0].Info().Languages&device.CUDA == 0 {
			t.Skip("NVRTC is not installed")
		}
		f(t, devs)
	})
}

func TestSizesAndBudgets(t *testing.T) {
	eachBackend(t, func(t *testing.T, devs []device.Device) {
		for _, c := range []struct {
			width, height int
			budget        int64
		}{{1, 1, 0}, {1, 37, 0}, {301, 1, 0}, {2, 2, 1 << 20}, {97, 61, 0}, {97, 61, 20 << 10}} {
			t.Run(fmt.Sprint(c), func(t *testing.T) {
				in := noise(c.width, c.height)
				p := testdev.Must(newPlan(in, devs, c.budget, 3))(t)
				out, _, err := blur(t.Context(), devs, in, p, func(int) {})
				testdev.OK(t, err)
				testdev.OK(t, check(t.Context(), in, out, p.steps))
			})
		}
	})
}

func TestDefaultBudgetHitsAndEvicts(t *testing.T) {
	devs, in := sims(t), noise(128, 256)
	p := testdev.Must(newPlan(in, devs, 0, 4))(t)
	if 2*p.budget >= p.dataSize()/2 {
		t.Errorf("two budgets of %d for %d bytes of data", p.budget, p.dataSize())
	}
	_, stats, err := blur(t.Context(), devs, in, p, func(int) {})
	testdev.OK(t, err)
	var uploaded int64
	for i, s := range stats {
		if s.Hits == 0 || s.Evictions == 0 || s.Downloaded == 0 || s.Peak > p.budget {
			t.Errorf("device %d: %+v", i, s)
		}
		uploaded += s.Uploaded
	}
	if all := int64(p.steps * len(in.Pix)); uploaded >= all {
		t.Errorf("uploaded %d bytes; with no reuse it would be %d", uploaded, all)
	}
}

func TestReferenceIsBinomial(t *testing.T) {
	pix := make([]uint8, 3*3*4)
	pix[4*4] = 160
	pix = plainStep(pix, 3*4)
	want := make([]uint8, len(pix))
	for i, v := range []uint8{10, 20, 10, 20, 40, 20, 10, 20, 10} {
		want[4*i] = v
	}
	if !slices.Equal(pix, want) {
		t.Errorf("got %v, want %v", pix, want)
	}
}

// noHalo is a device whose kernel ignores the row above its tile.
type noHalo struct{ device.Device }

func (d noHalo) Build(device.Source) (device.Program, error) {
	return d.Device.Build(device.Source{Go: map[string]device.Func{"blur": func(c *device.Call) error {
		c.Args[0] = c.Args[1]
		return blurGo(c)
	}}})
}

func TestWrongResultIsDetected(t *testing.T) {
	devs, dir := sims(t), t.TempDir()
	devs[1] = noHalo{devs[1]}
	opts := options{in: writeFile(t, encodePNG(t, noise(16, 16))), out: filepath.Join(dir, "out.png"), steps: 1}
	wantFailure(t, runOn(t.Context(), devs, opts, io.Discard), errMismatch, 1)
	wantEmpty(t, dir)
}

func TestInterrupt(t *testing.T) {
	devs, in := sims(t), noise(64, 64)
	p := testdev.Must(newPlan(in, devs, 0, 1<<30))(t)
	ctx, cancel := context.WithCancel(t.Context())
	_, _, err := blur(ctx, devs, in, p, func(int) { cancel() })
	wantFailure(t, err, context.Canceled, 130)

	dir := t.TempDir()
	wantFailure(t, savePicture(ctx, filepath.Join(dir, "out.png"), in), context.Canceled, 130)
	wantEmpty(t, dir)
}

func TestKernelFailure(t *testing.T) {
	for _, late := range []bool{false, true} {
		devs, in := sims(t), noise(64, 64)
		devs[1].(*sim.Device).Fail(sim.Fault{Ops: sim.Launch, Skip: 3, Late: late})
		p := testdev.Must(newPlan(in, devs, 0, 2))(t)
		if _, _, err := blur(t.Context(), devs, in, p, func(int) {}); !errors.Is(err, sim.ErrInjected) {
			t.Errorf("late %v: got %v", late, err)
		}
	}
}
