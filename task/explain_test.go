package task_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/residency/residency/clmem"
	"github.com/residency/residency/cumem"
	"github.com/residency/residency/device"
	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/internal/testdev"
	"github.com/residency/residency/task"
	"github.com/residency/residency/tracker"
)

// onSmallDevice runs a test in simulated time, on one device of 1 KiB.
func onSmallDevice(t *testing.T, debug bool, c task.Config, test func(*world)) {
	synctest.Test(t, func(t *testing.T) {
		var opts []tracker.Option
		if debug {
			opts = append(opts, tracker.Debug())
		}
		test(newWorldOn(t, tracker.New(opts...), sims(1), c, tracker.Budget(1<<10)))
	})
}

func (w *world) says(text string, parts ...string) {
	w.Helper()
	for _, part := range parts {
		if !strings.Contains(strings.ReplaceAll(text, `\"`, `"`), part) {
			w.Errorf("no %q in %q", part, text)
		}
	}
}

// cutShort returns the text of err, which must be a WaitError for a deadline.
func (w *world) cutShort(err error) string {
	w.Helper()
	if !errors.Is(err, context.DeadlineExceeded) || !errors.As(err, new(*tracker.WaitError)) {
		w.Fatalf("got %v", err)
	}
	return err.Error()
}

func TestAWaitThatIsCutShortNamesTheLeaseInTheWay(t *testing.T) {
	for _, debug := range []bool{false, true} {
		onSmallDevice(t, debug, task.Config{Limit: 3}, func(w *world) {
			x, y := register(w, make([]uint32, 4), tracker.Label("x")), register(w, make([]uint32, 4))
			lease := w.lease(w.tr.Host(), x.Read(0, 4))
			h := w.submit(kernel("blend", 4, update(x), read(y), word(1)))
			g := w.rt.NewGroup()
			testdev.Must(g.Submit(w.ctx, kernel("set", 4, write(y), word(1))))(w)

			cause := []string{`kernel "blend" on sim (fetching), which waits for a lease of buffer "x"`}
			if debug {
				cause = append(cause, "explain_test.go")
			}
			w.says(w.cutShort(g.Wait(w.briefly())), append(cause, `kernel "set" on sim (waiting), behind`)...)
			_, err := w.rt.Acquire(w.briefly(), w.tr.Host(), y.Read(0, 4))
			w.says(w.cutShort(err), cause...)

			w.submit(task.Task{After: []*task.Handle{h}})
			atLimit := func(ctx context.Context) error { _, err := w.rt.Submit(ctx, task.Task{}); return err }
			for _, wait := range []func(context.Context) error{w.rt.Wait, h.Wait, w.rt.Close, atLimit} {
				w.says(w.cutShort(wait(w.briefly())), cause...)
			}
			lease.Release()
		})
	}
}

func TestAWaitThatIsCutShortNamesOtherCauses(t *testing.T) {
	const leased = `which waits for a lease of buffer "x"`
	for want, hold := range map[string]func(*world, *tracker.Buffer[uint32]) *task.Handle{
		`kernel "set" on sim (fetching), which waits for room`: func(w *world, _ *tracker.Buffer[uint32]) *task.Handle {
			return w.submit(kernel("set", 4, write(register(w, make([]uint32, 256))), word(1)))
		},
		"unregister (running), " + leased: func(w *world, x *tracker.Buffer[uint32]) *task.Handle {
			return testdev.Must(w.rt.Unregister(w.ctx, x))(w)
		},
		"transfer to sim (running), " + leased: func(w *world, x *tracker.Buffer[uint32]) *task.Handle {
			return w.submit(task.Task{Args: []task.Arg{task.Last(x.Read(0, 1))}})
		},
	} {
		onSmallDevice(t, true, task.Config{}, func(w *world) {
			x, g := register(w, make([]uint32, 4), tracker.Label("x")), w.rt.NewGroup()
			defer w.lease(w.mems[0], x.Read(2, 4)).Release()
			testdev.Must(g.Submit(w.ctx, task.Task{After: []*task.Handle{hold(w, x)}}))(w)
			w.says(w.cutShort(g.Wait(w.briefly())), want, "explain_test.go")
		})
	}
	onSmallDevice(t, false, task.Config{}, func(w *world) {
		x, g, end := register(w, make([]uint32, 4)), w.rt.NewGroup(), make(chan struct{})
		defer close(end)
		testdev.Must(g.Submit(w.ctx, task.Task{Args: []task.Arg{update(x)}, Host: func(*device.Call) error { <-end; return nil }}))(w)
		w.says(w.cutShort(g.Wait(w.briefly())), "waiting for host function (running): ")
		_, err := w.rt.Acquire(w.briefly(), w.tr.Host(), x.Read(0, 4))
		w.says(w.cutShort(err), "waiting for host function (running): ")
	})
}

func TestUnregisterIsQueuedAtTheLimitAndAfterItsContext(t *testing.T) {
	onSmallDevice(t, false, task.Config{Limit: 1}, func(w *world) {
		end := make(chan struct{})
		defer close(end)
		w.submit(task.Task{Host: func(*device.Call) error { <-end; return nil }})
		ended, cancel := context.WithCancel(w.ctx)
		cancel()
		for _, ctx := range []context.Context{ended, w.ctx} {
			x := register(w, make([]uint32, 4))
			testdev.OK(w, testdev.Must(w.rt.Unregister(ctx, x))(w).Wait(w.ctx))
			_, err := w.tr.Host().Acquire(w.ctx, x.Read(0, 4))
			testdev.Is(w, "Acquire", err, tracker.ErrClosed)
		}
	})
}

func TestCloseReturnsTheErrorsThatNobodyCollected(t *testing.T) {
	failing := task.Task{Host: func(*device.Call) error { return errKernel }}
	for name, c := range map[string]struct {
		returned int
		run      func(*world, *task.Group)
	}{
		"no wait":      {1, func(w *world, _ *task.Group) { w.submit(task.Task{After: []*task.Handle{w.submit(failing)}}) }},
		"many":         {16, func(w *world, _ *task.Group) { times(100, func() { w.submit(failing) }) }},
		"Runtime.Wait": {0, func(w *world, _ *task.Group) { w.submit(failing); w.submit(failing); _ = w.rt.Wait(w.ctx) }},
		"Handle.Wait": {1, func(w *world, _ *task.Group) {
			times(100, func() { _ = w.submit(failing).Wait(w.ctx) })
			w.submit(failing)
		}},
		"a dependant's Wait": {0, func(w *world, _ *task.Group) {
			_ = w.submit(task.Task{After: []*task.Handle{w.submit(failing)}}).Wait(w.ctx)
		}},
		"the wrong Wait": {1, func(w *world, g *task.Group) { testdev.Must(g.Submit(w.ctx, failing))(w); w.wait() }},
		"Group.Wait": {0, func(w *world, g *task.Group) {
			times(2, func() { testdev.Must(g.Submit(w.ctx, failing))(w) })
			_ = g.Wait(w.ctx)
		}},
		"a Wait after a cancellation": {0, func(w *world, _ *task.Group) {
			w.submit(w.late(task.Task{})).Cancel()
			w.submit(failing)
			err := w.rt.Wait(w.ctx)
			testdev.Is(w, "Wait", err, task.ErrCanceled)
			testdev.Is(w, "Wait", err, errKernel)
		}},
		"cancelled": {0, func(w *world, _ *task.Group) {
			x := register(w, make([]uint32, 4))
			defer w.lease(w.tr.Host(), x.Read(0, 4)).Release()
			w.submit(kernel("set", 4, write(x), word(1))).Cancel()
		}},
	} {
		onSmallDevice(t, false, task.Config{}, func(w *world) {
			c.run(w, w.rt.NewGroup())
			if err := w.rt.Close(w.ctx); strings.Count(fmt.Sprint(err), errKernel.Error()) != c.returned || errors.Is(err, errKernel) != (err != nil) {
				w.Errorf("%s: got %v", name, err)
			}
		})
	}
}

func TestCloseCountsTheErrorsThatItDoesNotList(t *testing.T) {
	onSmallDevice(t, false, task.Config{}, func(w *world) {
		var all []*task.Handle
		times(100, func() {
			all = append(all, w.submit(task.Task{Host: func(*device.Call) error { return errKernel }}))
			synctest.Wait()
		})
		for _, h := range all[:97] {
			testdev.Is(w, "Err", h.Err(), errKernel)
		}
		w.says(fmt.Sprint(w.rt.Close(w.ctx)), "3 further tasks")
	})
}

func times(n int, f func()) {
	for range n {
		f()
	}
}

func TestATaskThatIsTooLargeSaysWhatItNeeds(t *testing.T) {
	onSmallDevice(t, false, task.Config{}, func(w *world) {
		x, y := register(w, make([]uint32, 256)), register(w, make([]uint32, 256))
		_, err := w.rt.Submit(w.ctx, kernel("blend", 4, update(x), read(y), word(1)))
		if _, ok := err.(*tracker.OutOfMemoryError); !ok { //nolint:errorlint // programs may assert it
			w.Fatalf("got %v", err)
		}
		w.says(err.Error(), "2048 B asked", "needs 1024 B more than there is room for", "budget 1024")
	})
}

func TestAFullHostSuggestsSpillDir(t *testing.T) {
	w := newWorldOn(t, tracker.New(tracker.HostBudget(1<<20)), nil, task.Config{})
	var err error
	for err == nil {
		x := testdev.Must(tracker.Allocate[byte](w.tr, 1<<18))(t)
		var leases tracker.Leases
		leases, err = w.rt.Acquire(w.ctx, w.tr.Host(), x.Write(0, x.Len()))
		leases.Release()
	}
	w.says(err.Error(), "SpillDir")
}

func TestAnErrorNamesItsKernelOnce(t *testing.T) {
	scalar := func(c *device.Call) error { device.Scalar[int32](c, 1); return nil }
	p := task.NewProgram(device.Source{Native: map[string][]device.Native{"score": {
		sim.Func(func(c *sim.Call) error { return scalar(&c.Call) }),
		clmem.Func(func(c *clmem.Call) error { return scalar(&c.Call) }),
		cumem.Func(func(c *cumem.Call) error { return scalar(&c.Call) }),
	}}})
	onBackends(t, func(t *testing.T, devices []device.Device) {
		w := newWorld(t, devices, task.Config{})
		h := w.submit(task.Task{Kernel: p.Kernel("score"), Args: []task.Arg{word(1), task.Value(int64(1))}})
		err := h.Wait(w.ctx)
		want := fmt.Sprintf(`task: kernel "score" on %v: panic: device: argument 1 has 8 bytes, but is read as a scalar of 4`, h.Memory())
		w.says(fmt.Sprint(err), want)
		_, err = w.rt.Submit(w.ctx, kernel("missing", 1))
		if testdev.Is(t, "Submit", err, task.ErrNoKernel); strings.Contains(err.Error(), `: kernel "missing": `) {
			t.Errorf("got %v", err)
		}
	})
}

func TestDebugModeNamesTheKernelThatWritesToARead(t *testing.T) {
	onSmallDevice(t, true, task.Config{}, func(w *world) {
		x, y := register(w, make([]uint32, 4)), register(w, ramp[uint32](4, 1))
		w.submit(kernel("blend", 4, read(x), read(y), word(1)))
		w.wait()
		err := x.Unregister(w.ctx)
		testdev.Is(w, "Unregister", err, tracker.ErrMisuse)
		w.says(fmt.Sprint(err), `argument 0 of kernel "blend"`)
	})
}
