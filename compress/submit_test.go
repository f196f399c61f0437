package compress

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"sync"
	"testing"

	"github.com/residency/residency/device"
	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/internal/testdev"
	"github.com/residency/residency/task"
	"github.com/residency/residency/tracker"
)

var errWrongRows = errors.New("the kernel got other bytes")

// expect returns a task for sim that fails unless its arguments are the given bytes.
func expect(want ...[]byte) task.Task {
	return task.Task{Kernel: expecting, Global: [3]int{1}, Args: append(make([]task.Arg, len(want)), task.In(slices.Concat(want...)))}
}

func compare(c *device.Call) error {
	if last := len(c.Args) - 1; !bytes.Equal(slices.Concat(c.Args[:last]...), c.Args[last]) {
		return errWrongRows
	}
	return nil
}

var expecting = task.NewProgram(device.Source{Go: map[string]device.Func{"compare": compare}}).Kernel("compare")

func (w *world) use(to Submitter, s sample, lo, hi int) *task.Handle {
	w.Helper()
	return testdev.Must(w.decoder.Submit(w.Context(), to, expect(s.want(lo, hi)), s.Rows(lo, hi)))(w)
}

func TestATaskGetsSeveralRuns(t *testing.T) {
	w := newWorld(t, sims(t, 1), 8<<20)
	a, b, xs := w.coded(weights(301*333, 1), 333), w.coded(weights(200*512, 2), 512), weights(15, 3)
	plain := sample{testdev.Must(w.coder.Slice(t.Context(), xs, Spec{Rows: 5, Cols: 3}))(t), xs}
	onDevice := expect(a.want(7, 20), plain.want(1, 4), b.want(0, 200), nil, a.want(10, 301))
	onHost := task.Task{Host: compare, Args: onDevice.Args}
	for _, job := range []task.Task{onDevice, onHost, onDevice} {
		testdev.Must(w.decoder.Submit(t.Context(), w.rt, job, a.Rows(7, 20), plain.Rows(1, 4), b.Rows(0, 200), b.Rows(5, 5), a.Rows(10, 301)))(t)
	}
	testdev.OK(t, w.rt.Wait(t.Context()))
}

// The kernel of this package stands in for a user's, since it has a form for every backend. It
// decodes a page that has been coded in turn.
func TestTasksOnEveryBackend(t *testing.T) {
	for name, open := range backends {
		t.Run(name, func(t *testing.T) {
			w, xs, want := newWorld(t, open(t, 1), 16<<20), weights(1<<18, 1), bytesOf(weights(1000, 2))
			const cols = pageBytes / elementBytes
			(*page)(bytesOf(xs[5*cols:])).encode(want, 0, chooseWindow(want))
			got := make([]byte, len(want))
			testdev.Must(w.decoder.Submit(t.Context(), w.rt, task.Task{
				Kernel: program.Kernel(kernelName), Global: [3]int{pageItems}, Local: [3]int{pageItems},
				Args: []task.Arg{task.Out(got), {}, task.Value(uint32(0)), task.Value(int32(1000))},
			}, w.coded(xs, cols).Rows(5, 6)))(t)
			testdev.OK(t, w.rt.Wait(t.Context()))
			testdev.Same(t, got, want)
		})
	}
}

func TestManySubmittersOnSmallDevicesDownloadNothing(t *testing.T) {
	w := newWorld(t, sims(t, 2), 512<<10)
	var submitters sync.WaitGroup
	for seed := range 4 {
		s, g := w.coded(weights(512*1001, seed), 1001), w.rt.NewGroup()
		submitters.Go(func() {
			for i := range 200 {
				lo, hi := i*37%450, i*37%450+1+i%60
				if _, err := w.decoder.Submit(t.Context(), g, expect(s.want(lo, hi)), s.Rows(lo, hi)); err != nil {
					t.Error(err)
				}
			}
			if err := g.Wait(t.Context()); err != nil {
				t.Error(err)
			}
		})
	}
	submitters.Wait()
	for _, gpu := range w.gpus {
		if s := gpu.Stats(); s.Downloaded+s.Peer > 0 || s.Evictions == 0 {
			t.Errorf("want evictions, and nothing that leaves the device: %+v", s.Counts)
		}
	}
}

func TestScratchDoesNotPileUp(t *testing.T) {
	w := newWorld(t, sims(t, 1), 64<<20)
	s := w.coded(weights(1024*1024, 1), 1024)
	stall := w.gpus[0].Device().(*sim.Device).Stall(sim.Launch)
	for i := range 500 {
		w.use(w.rt, s, i, i+16)
	}
	stall.Resume()
	testdev.OK(t, w.rt.Wait(t.Context()))
	scratch := func() tracker.LabelStats { return w.gpus[0].LabelStats()["compress scratch"] }
	if got := scratch().Peak; got != int64(len(s.want(0, 16))) {
		t.Errorf("scratch took %d B, want that of one use", got)
	}
	if testdev.OK(t, w.decoder.Close(t.Context())); scratch().Bytes > 0 {
		t.Errorf("%d B are left after Close", scratch().Bytes)
	}
}

// A hooked is a Submitter that calls a function after each task.
type hooked struct {
	Submitter
	after func(*task.Handle)
}

func (s hooked) Submit(ctx context.Context, t task.Task) (*task.Handle, error) {
	h, err := s.Submitter.Submit(ctx, t)
	if err == nil {
		s.after(h)
	}
	return h, err
}

func TestAFailedDecodingFailsOnlyItsTask(t *testing.T) {
	for name, fault := range map[string]sim.Fault{
		"launch": {Ops: sim.Launch}, "kernel": {Ops: sim.Launch, Late: true}, "upload": {Ops: sim.Upload, Late: true},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, sims(t, 1), 8<<20)
			s := w.coded(weights(1024*1024, 1), 1024)
			testdev.OK(t, w.use(w.rt, s, 0, 16).Wait(t.Context()))
			fail := func() {
				w.gpus[0].Device().(*sim.Device).Fail(fault)
				// The runtime forgets an error that has been returned, and would let the task read older rows.
				collecting := hooked{w.rt, func(h *task.Handle) { _ = h.Wait(t.Context()) }}
				err := w.use(collecting, s, 512, 528).Wait(t.Context())
				testdev.Is(t, "the task", err, task.ErrDependency)
				testdev.Is(t, "its cause", err, sim.ErrInjected)
			}
			fail()
			testdev.OK(t, w.use(w.rt, s, 100, 108).Wait(t.Context()))
			testdev.OK(t, w.decoder.Close(t.Context()))
			fail() // so that closing meets lost scratch
		})
	}
}

func TestCancellingAGroupSparesOthers(t *testing.T) {
	w := newWorld(t, sims(t, 1), 8<<20)
	s, cancelled, spared := w.coded(weights(1024*1024, 1), 1024), w.rt.NewGroup(), w.rt.NewGroup()
	stall := w.gpus[0].Device().(*sim.Device).Stall(sim.Launch)
	for i := range 100 {
		w.use(cancelled, s, i, i+8)
		w.use(spared, s, 500+i, 508+i)
	}
	cancelled.Cancel()
	stall.Resume()
	testdev.OK(t, spared.Wait(t.Context()))
	testdev.Is(t, "the cancelled group", cancelled.Wait(t.Context()), task.ErrCanceled)
}

func TestOnlySuitableDevicesAreUsed(t *testing.T) {
	w := newWorld(t, append(sims(t, 2), sim.New(sim.Config{Kind: device.GPU})), 8<<20)
	s := w.coded(weights(256*1024, 1), 1024)
	testdev.OK(t, w.gpus[0].SetBudget(t.Context(), 64<<10))
	used := func(on []*tracker.Memory, kinds ...device.Kind) (set [3]bool) {
		for lo := 0; lo < 256; lo += 32 {
			job := expect(s.want(lo, lo+32))
			job.On, job.Kinds = on, kinds
			h := testdev.Must(w.decoder.Submit(t.Context(), w.rt, job, s.Rows(lo, lo+32)))(t)
			testdev.OK(t, h.Wait(t.Context()))
			set[slices.Index(w.gpus, h.Memory())] = true
		}
		return set
	}
	got := [...][3]bool{used(nil), used(w.gpus[1:2]), used(nil, device.GPU)}
	if want := [...][3]bool{{false, true, true}, {false, true, false}, {false, false, true}}; got != want {
		t.Errorf("got %v, want %v", got, want)
	}
	if room := w.gpus[0].Room(); room != 64<<10 {
		t.Errorf("the device that runs nothing has room for %d B", room)
	}
}

func TestBadUses(t *testing.T) {
	w, other, ctx := newWorld(t, sims(t, 1), 256<<10), newWorld(t, sims(t, 1), 1<<20), t.Context()
	s, ended, foreign := w.coded(weights(1<<20, 1), 1024), w.coded(weights(1<<16, 1), 256), other.coded(weights(1<<16, 1), 256)
	testdev.OK(t, ended.Close(ctx))
	submit := func(job task.Task, rows ...Rows) error {
		_, err := w.decoder.Submit(ctx, w.rt, job, rows...)
		return err
	}
	small := testdev.Must(tracker.Allocate[byte](w.tracker, 100))(t)
	decode := func(m *tracker.Memory, scratch *tracker.Buffer[byte]) error {
		_, _, err := w.decoder.Decode(ctx, m, nil, s.Rows(0, 1), scratch)
		return err
	}
	_, tooLong := (&Matrix{spec: Spec{Rows: 2, Cols: maxRun}, firsts: []int{0}}).Rows(0, 2).Stored()
	one, noKind := expect(nil), expect(nil)
	noKind.Kinds = []device.Kind{device.GPU}
	for name, c := range map[string][2]error{
		"reversed":        {submit(one, s.Rows(2, 1)), tracker.ErrRange},
		"negative":        {submit(one, s.Rows(-1, 1)), tracker.ErrRange},
		"past the end":    {submit(one, s.Rows(0, 1025)), tracker.ErrRange},
		"too long":        {tooLong, tracker.ErrRange},
		"zero Rows":       {submit(one, Rows{}), tracker.ErrInvalid},
		"too many runs":   {submit(one, s.Rows(0, 1), s.Rows(0, 1)), tracker.ErrInvalid},
		"too few runs":    {submit(expect(nil, nil), s.Rows(0, 1)), tracker.ErrInvalid},
		"ended matrix":    {submit(one, ended.Rows(0, 1)), tracker.ErrClosed},
		"another tracker": {submit(one, foreign.Rows(0, 1)), tracker.ErrInvalid},
		"too large":       {submit(one, s.Rows(0, 1024)), tracker.ErrOutOfMemory},
		"no device":       {submit(noKind, s.Rows(0, 1)), task.ErrNoDevice},
		"small scratch":   {decode(w.gpus[0], small), tracker.ErrRange},
		"no scratch":      {decode(w.gpus[0], nil), tracker.ErrInvalid},
		"no memory":       {decode(nil, small), tracker.ErrInvalid},
	} {
		if !errors.Is(c[0], c[1]) {
			t.Errorf("%s: got %v, want %v", name, c[0], c[1])
		}
	}
}

// BenchmarkUse is the host's cost of a task whose rows are in place, with its decoding task.
func BenchmarkUse(b *testing.B) {
	w := newWorld(b, sims(b, 1), 8<<20)
	s := w.coded(weights(1<<16, 1), 256)
	idle := task.NewProgram(device.Source{Go: map[string]device.Func{"idle": func(*device.Call) error { return nil }}})
	job := task.Task{Kernel: idle.Kernel("idle"), Global: [3]int{1}, Args: []task.Arg{{}}}
	b.ReportAllocs()
	for b.Loop() {
		testdev.Must(w.decoder.Submit(b.Context(), w.rt, job, s.Rows(0, 1)))(b)
	}
	testdev.OK(b, w.rt.Wait(b.Context()))
}

func TestTheNextDeviceIsTriedIfOneCannotHoldScratch(t *testing.T) {
	for name, spoil := range map[string]func(*tracker.Memory){
		"detached": func(m *tracker.Memory) { testdev.OK(t, m.Detach(t.Context())) },
		"refusing": func(m *tracker.Memory) {
			for range 100 {
				m.Device().(*sim.Device).Fail(sim.Fault{Ops: sim.Alloc})
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, sims(t, 2), 8<<20)
			s := w.coded(weights(256*1024, 1), 1024)
			spoil(w.gpus[0])
			for lo := 0; lo < 256; lo += 32 {
				job := expect(s.want(lo, lo+32))
				job.On = w.gpus
				testdev.Must(w.decoder.Submit(t.Context(), w.rt, job, s.Rows(lo, lo+32)))(t)
			}
			testdev.OK(t, w.rt.Wait(t.Context()))
		})
	}
}
