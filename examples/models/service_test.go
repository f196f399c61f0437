package main

import (
	"context"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/residency/residency/device"
	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/examples/support/testdev"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var small = options{backend: "sim", models: 50, resident: 10, width: 128, load: load{clients: 16, requests: 500, deadline: time.Hour}}

// start returns a service that must end the test with no misuse and nothing leaked.
func start(t *testing.T, dev device.Device) (*service, [][]float32) {
	models := newModels(small.models, small.width)
	s := testdev.Must(newService(dev, small.budget(), small.width, models))(t)
	t.Cleanup(func() {
		testdev.OK(t, s.close())
		if d, ok := dev.(*sim.Device); ok {
			if c := d.Counters(); len(d.Violations()) > 0 || c.Allocated != 0 || c.Peak > small.budget() {
				t.Errorf("violations %v, counters %+v", d.Violations(), c)
			}
		}
	})
	return s, models
}

func TestFiftyModelsInRoomForTen(t *testing.T) {
	serve := func(t *testing.T, dev device.Device) {
		s, models := start(t, dev)
		if times := testdev.Must(small.send(t.Context(), s, models))(t); len(times) != small.requests {
			t.Errorf("%d answers", len(times))
		}
		stats := s.memory.Stats()
		if stats.Evictions == 0 || stats.Peak > small.budget() || stats.Uploaded > int64(small.requests)*small.modelSize()/2 {
			t.Errorf("want evictions, and most weights found in place; got %+v", stats)
		}
		if want := int64(small.requests * small.width * 4); stats.Downloaded != want {
			t.Errorf("downloaded %d bytes, and the answers have %d", stats.Downloaded, want)
		}
	}
	t.Run("sim", func(t *testing.T) { serve(t, sim.New(sim.Config{})) })
	t.Run("opencl", func(t *testing.T) { serve(t, testdev.OpenCL(t, 1)[0]) })
	t.Run("cuda", func(t *testing.T) {
		dev := testdev.CUDA(t, 1)[0]
		if dev.Info().Languages&device.CUDA == 0 {
			t.Skip("NVRTC is not installed")
		}
		serve(t, dev)
	})
}

func TestTenModelsStayResident(t *testing.T) {
	s, models := start(t, sim.New(sim.Config{}))
	testdev.Must(small.send(t.Context(), s, models[:small.resident]))(t)
	if stats := s.memory.Stats(); stats.Evictions != 0 {
		t.Errorf("got %+v", stats)
	}
}

func TestLateRequestsAreDropped(t *testing.T) {
	for _, op := range []sim.Op{sim.Upload, sim.Launch, sim.Download} {
		t.Run(fmt.Sprint(op), func(t *testing.T) {
			dev := sim.New(sim.Config{})
			s, models := start(t, dev)
			gate := dev.Stall(op)
			defer gate.Resume()
			hurried := load{clients: 16, requests: 160, deadline: 2 * time.Millisecond}
			if times := testdev.Must(hurried.send(t.Context(), s, models))(t); len(times) > 0 {
				t.Errorf("%d answers from a stalled device", len(times))
			}
			gate.Resume()
			x := models[0][:small.width]
			if y := testdev.Must(s.infer(t.Context(), 49, x))(t); !slices.Equal(y, apply(models[49], x)) {
				t.Error("wrong answer afterwards")
			}
			if c := dev.Counters(); c.Launches > 4+1 {
				t.Errorf("more ran than one late task on each of four queues, and the last request: %+v", c)
			}
		})
	}
}

func TestWrongAnswerIsDetected(t *testing.T) {
	s, models := start(t, sim.New(sim.Config{}))
	_, err := small.send(t.Context(), s, models[1:])
	testdev.Is(t, "other models' answers", err, errMismatch)
}

func TestRun(t *testing.T) {
	var out strings.Builder
	testdev.OK(t, run(t.Context(), small, &out))
	if !strings.Contains(out.String(), "500 answered correctly, 0 past") {
		t.Errorf("got:\n%s", &out)
	}
	var hits, misses int
	_, weights, _ := strings.Cut(out.String(), "weights")
	if _, err := fmt.Sscanf(weights, "%d hits, %d misses", &hits, &misses); err != nil || hits+misses != 1+small.requests {
		t.Errorf("want one use of weights for each request, and the first (%v):\n%s", err, &out)
	}
	ctx, interrupt := context.WithCancel(t.Context())
	interrupt()
	testdev.Is(t, "an interrupt", run(ctx, small, io.Discard), context.Canceled)
}

func TestBadInput(t *testing.T) {
	for i, spoil := range []func(*options){
		func(o *options) { o.models = 0 }, func(o *options) { o.deadline = 0 },
		func(o *options) { o.resident = 51 }, func(o *options) { o.width = 1 << 14 },
	} {
		o := small
		spoil(&o)
		testdev.Is(t, fmt.Sprint("case ", i), run(t.Context(), o, io.Discard), errUsage)
	}
	s, _ := start(t, sim.New(sim.Config{}))
	for model, width := range map[int]int{-1: small.width, 50: small.width, 0: 1} {
		_, err := s.infer(t.Context(), model, make([]float32, width))
		testdev.Is(t, fmt.Sprint("model ", model), err, errRequest)
	}
}
