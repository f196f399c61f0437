package compress

import (
	"context"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"
	"unsafe"

	"github.com/residency/residency/device"
	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/internal/testdev"
	"github.com/residency/residency/task"
	"github.com/residency/residency/tracker"
)

// A world is a tracker with all that uses it, until the test ends.
type world struct {
	testing.TB
	tracker *tracker.Tracker
	gpus    []*tracker.Memory
	rt      *task.Runtime
	coder   *Coder
	decoder *Decoder
}

func newWorld(t testing.TB, devices []device.Device, budget int64, options ...tracker.Option) *world {
	w := &world{TB: t, tracker: tracker.New(options...)}
	for _, dev := range devices {
		w.gpus = append(w.gpus, testdev.Must(w.tracker.Attach(dev, tracker.Budget(budget)))(t))
	}
	w.rt, w.coder, w.decoder = testdev.Must(task.New(w.tracker, task.Config{}))(t), NewCoder(w.tracker), NewDecoder(w.tracker)
	t.Cleanup(func() {
		ctx := context.WithoutCancel(t.Context())
		for _, closer := range []func(context.Context) error{w.coder.Close, w.decoder.Close, w.rt.Close, w.tracker.Close} {
			testdev.OK(t, closer(ctx))
		}
		for _, dev := range devices {
			if s, ok := dev.(*sim.Device); ok && len(s.Violations()) > 0 {
				t.Error(s.Violations())
			}
		}
	})
	return w
}

func sims(_ testing.TB, n int) (all []device.Device) {
	for i := range n {
		all = append(all, sim.New(sim.Config{Pinning: device.PinHost, Shuffle: uint64(i)}))
	}
	return all
}

var backends = map[string]func(testing.TB, int) []device.Device{"sim": sims, "opencl": testdev.OpenCL, "cuda": testdev.CUDA}

// weights returns n normal values.
func weights(n, seed int) []uint16 {
	random, xs := rand.New(rand.NewPCG(uint64(seed), 1)), make([]uint16, n)
	for i := range xs {
		xs[i] = uint16(math.Float32bits(float32(random.NormFloat64()/32)) >> 16)
	}
	return xs
}

func bytesOf(xs []uint16) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(xs))), len(xs)*elementBytes)
}

// fileOf returns a file that has xs at fileOffset.
func fileOf(t testing.TB, xs []uint16) *os.File {
	path := filepath.Join(t.TempDir(), "weights")
	testdev.OK(t, os.WriteFile(path, append(make([]byte, fileOffset), bytesOf(xs)...), 0o600))
	f := testdev.Must(os.Open(path))(t)
	t.Cleanup(func() { _ = f.Close() }) // a test may have closed it
	return f
}

const fileOffset = 3

// A sample is a matrix and what it should hold.
type sample struct {
	*Matrix
	xs []uint16
}

func (s sample) want(lo, hi int) []byte { return bytesOf(s.xs[lo*s.spec.Cols : hi*s.spec.Cols]) }

func (w *world) coded(xs []uint16, cols int) sample {
	w.Helper()
	m := testdev.Must(w.coder.Slice(w.Context(), xs, Spec{Rows: len(xs) / cols, Cols: cols}))(w)
	if !m.Coded() {
		w.Fatal("the matrix was left plain")
	}
	return sample{m, xs}
}

// fetch decodes rows under leases, and checks them and the bytes that follow them.
func (w *world) fetch(m *tracker.Memory, s sample, lo, hi int) {
	w.Helper()
	ctx, want := w.Context(), s.want(lo, hi)
	after := testdev.Pattern(len(want)+pageBytes, 1)
	scratch := testdev.Must(tracker.Register(w.tracker, append([]byte(nil), after...)))(w)
	if m.Device() != nil {
		testdev.Must(m.Hold(ctx, scratch.Read(0, scratch.Len())))(w)
	}
	plain, events, err := w.decoder.Decode(ctx, m, nil, s.Rows(lo, hi), scratch)
	testdev.OK(w, err)
	for _, event := range events {
		testdev.OK(w, event.Wait(ctx))
	}
	got := make([]byte, len(want))
	testdev.Must(w.rt.Submit(ctx, task.Task{Args: []task.Arg{task.Data(plain)}, Host: func(c *device.Call) error {
		copy(got, c.Args[0])
		return nil
	}}))(w)
	testdev.OK(w, w.rt.Wait(ctx))
	testdev.Same(w, got, want)
	if m.Device() != nil { // so that the device's copy of what follows comes back
		testdev.Must(m.Acquire(ctx, scratch.ReadWrite(0, scratch.Len())))(w).Release()
	}
	lease := testdev.Must(w.tracker.Host().Acquire(ctx, scratch.Read(len(want), scratch.Len())))(w)
	testdev.Same(w, scratch.Slice(lease), after[len(want):])
	lease.Release()
	testdev.OK(w, scratch.Unregister(ctx))
}
