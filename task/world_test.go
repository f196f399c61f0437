package task_test

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/residency/residency/device"
	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/internal/testdev"
	"github.com/residency/residency/task"
	"github.com/residency/residency/tracker"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A world is a runtime and its devices, closed when the test ends.
type world struct {
	*testing.T
	ctx  context.Context
	tr   *tracker.Tracker
	rt   *task.Runtime
	mems []*tracker.Memory

	lossy bool // a task has failed on purpose, so Close may report its outputs
}

func newWorld(t *testing.T, devices []device.Device, c task.Config, opts ...tracker.MemoryOption) *world {
	return newWorldOn(t, tracker.New(), devices, c, opts...)
}

func newWorldOn(t *testing.T, tr *tracker.Tracker, devices []device.Device, c task.Config, opts ...tracker.MemoryOption) *world {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute) // outlives t.Context, for the cleanup
	w := &world{T: t, ctx: ctx, tr: tr}
	for _, d := range devices {
		w.mems = append(w.mems, testdev.Must(w.tr.Attach(d, opts...))(t))
	}
	w.rt = testdev.Must(task.New(w.tr, c))(t)
	t.Cleanup(func() {
		defer cancel()
		testdev.OK(t, w.rt.Close(ctx))
		if err := w.tr.Close(ctx); !w.lossy || !errors.Is(err, tracker.ErrLost) {
			testdev.OK(t, err)
		}
		for _, d := range devices {
			if s, ok := d.(*sim.Device); ok {
				if c := s.Counters(); len(s.Violations()) > 0 || c.Allocated != 0 || c.Queues != 0 {
					t.Errorf("violations %v, counters %+v", s.Violations(), c)
				}
			}
		}
	})
	return w
}

func sims(n int) (devices []device.Device) {
	for range n {
		devices = append(devices, sim.New(sim.Config{}))
	}
	return devices
}

func simWorld(t *testing.T, n int, c task.Config, opts ...tracker.MemoryOption) *world {
	return newWorld(t, sims(n), c, opts...)
}

// onBackends runs a test on each kind of pair of devices.
func onBackends(t *testing.T, test func(*testing.T, []device.Device)) {
	cuda := func(t *testing.T, n int) []device.Device {
		devices := testdev.CUDA(t, n)
		if devices[0].Info().Languages&device.CUDA == 0 {
			t.Skip("NVRTC is not installed")
		}
		return devices
	}
	t.Run("sim", func(t *testing.T) { test(t, sims(2)) })
	t.Run("opencl", func(t *testing.T) { test(t, testdev.OpenCL(t, 2)) })
	t.Run("cuda", func(t *testing.T) { test(t, cuda(t, 2)) })
	t.Run("cuda+opencl", func(t *testing.T) { test(t, append(cuda(t, 1), testdev.OpenCL(t, 1)...)) })
}

func (w *world) sim(i int) *sim.Device { return w.mems[i].Device().(*sim.Device) }

// stall holds commands of a device until the gate is resumed or the test ends.
func (w *world) stall(i int, ops sim.Op) *sim.Gate {
	g := w.sim(i).Stall(ops)
	w.Cleanup(g.Resume)
	return g
}

func kernel(name string, items int, args ...task.Arg) task.Task {
	// PoCL compiles a kernel again for each size of group, so all tests use one.
	return task.Task{Kernel: program.Kernel(name), Global: [3]int{items}, Local: [3]int{1, 1, 1}, Args: args}
}

func (w *world) submit(t task.Task) *task.Handle {
	w.Helper()
	return testdev.Must(w.rt.Submit(w.ctx, t))(w)
}

// on submits t to one device.
func (w *world) on(i int, t task.Task) *task.Handle {
	w.Helper()
	t.On = []*tracker.Memory{w.mems[i%len(w.mems)]}
	return w.submit(t)
}

func (w *world) wait() {
	w.Helper()
	testdev.OK(w, w.rt.Wait(w.ctx))
}

// eventually waits for a condition that nothing signals.
func (w *world) eventually(what string, holds func() bool) {
	w.Helper()
	for !holds() {
		if w.ctx.Err() != nil {
			w.Fatalf("never saw %s", what)
		}
		time.Sleep(200 * time.Microsecond)
	}
}

// moved checks the bytes that all devices have uploaded and downloaded. A peer
// copy is an upload that may have spared a download.
func (w *world) moved(up, down int) {
	w.Helper()
	var gotUp, gotDown, peer int64
	for _, m := range w.mems {
		s := m.Stats()
		gotUp, gotDown, peer = gotUp+s.Uploaded+s.Peer, gotDown+s.Downloaded, peer+s.Peer
	}
	if gotUp != int64(up) || gotDown > int64(down) || gotDown+peer < int64(down) {
		w.Errorf("moved %d bytes up and %d down, want %d and %d", gotUp, gotDown, up, down)
	}
}

func (w *world) nothingResident() {
	w.Helper()
	for _, m := range w.mems {
		if s := m.Stats(); s.Idle+s.Leased != 0 {
			w.Errorf("%v keeps %+v", m, s.Usage)
		}
	}
}

func register[T any](w *world, xs []T, opts ...tracker.BufferOption) *tracker.Buffer[T] {
	w.Helper()
	return testdev.Must(tracker.Register(w.tr, xs, opts...))(w)
}

func contents[T any](w *world, b *tracker.Buffer[T]) []T {
	w.Helper()
	l := testdev.Must(w.tr.Host().Acquire(w.ctx, b.Read(0, b.Len())))(w)
	defer l.Release()
	return slices.Clone(b.Slice(l))
}

func overwrite[T any](w *world, b *tracker.Buffer[T], xs []T) {
	w.Helper()
	l := testdev.Must(w.tr.Host().Acquire(w.ctx, b.Write(0, b.Len())))(w)
	defer l.Release()
	copy(b.Slice(l), xs)
}

func equal[T comparable](w *world, got, want []T) {
	w.Helper()
	for i := range want {
		if got[i] != want[i] {
			w.Fatalf("element %d is %v, want %v", i, got[i], want[i])
		}
	}
}

// ramp returns small whole numbers, so that sums of products are exact.
func ramp[T uint32 | float32](n, seed int) []T {
	xs := make([]T, n)
	for i := range xs {
		xs[i] = T((i*7 + seed*13) % 31)
	}
	return xs
}

func read[T any](b *tracker.Buffer[T]) task.Arg   { return task.Data(b.Read(0, b.Len())) }
func update[T any](b *tracker.Buffer[T]) task.Arg { return task.Data(b.ReadWrite(0, b.Len())) }
func write[T any](b *tracker.Buffer[T]) task.Arg  { return task.Data(b.Write(0, b.Len())) }
func word(k int) task.Arg                         { return task.Value(uint32(k)) }

func blend(x, v []uint32, k int) {
	for i := range x {
		x[i] = x[i]*uint32(k) + v[i]
	}
}

func set(x []uint32, k int) {
	for i := range x {
		x[i] = uint32(k + i)
	}
}
