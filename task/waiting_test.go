package task_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/residency/residency/device"
	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/internal/testdev"
	"github.com/residency/residency/task"
	"github.com/residency/residency/tracker"
)

// lease takes a lease that ends with the test, if not before.
func (w *world) lease(m *tracker.Memory, a tracker.Access) *tracker.Lease {
	w.Helper()
	l := testdev.Must(m.Acquire(w.ctx, a))(w)
	w.Cleanup(l.Release)
	return l
}

// runsSoon fails the test if h is held up, well before the world's own deadline.
func (w *world) runsSoon(h *task.Handle) {
	w.Helper()
	ctx, cancel := context.WithTimeout(w.ctx, 10*time.Second)
	defer cancel()
	testdev.OK(w, h.Wait(ctx))
}

func TestLastUnderReadLeasesHoldsUpNoOtherTask(t *testing.T) {
	w := simWorld(t, 1, task.Config{})
	var leases tracker.Leases
	for i := range 8 {
		x := register(w, make([]uint32, 32))
		leases = append(leases, w.lease(w.mems[0], x.Read(0, 32)))
		last := task.Task{Args: []task.Arg{task.Last(x.Read(0, 32))}}
		if i%2 == 0 {
			last = kernel("blend", 32, task.Out(make([]uint32, 32)), last.Args[0], word(0))
		}
		w.submit(last)
	}
	w.runsSoon(w.submit(kernel("set", 32, task.Out(make([]uint32, 32)), word(1))))
	leases.Release()
	w.wait()
	w.nothingResident()
}

func TestTasksThatWaitForRoomHoldUpNoOtherTask(t *testing.T) {
	w := simWorld(t, 1, task.Config{}, tracker.Budget(4096))
	x := register(w, make([]uint32, 1024))
	l := w.lease(w.mems[0], x.Read(0, 1024))
	for range 8 {
		w.submit(kernel("set", 32, write(register(w, make([]uint32, 32))), word(1)))
	}
	w.runsSoon(w.on(0, task.Task{}))
	l.Release()
	w.wait()
}

func TestWaitingTasksSurviveATeardownThatTimesOut(t *testing.T) {
	for _, name := range []string{"Unregister", "Detach", "Close"} {
		t.Run(name, func(t *testing.T) {
			w := simWorld(t, 1, task.Config{})
			x, out := register(w, make([]uint32, 32)), make([]uint32, 32)
			l := w.lease(w.mems[0], x.Read(0, 32))
			h := w.submit(kernel("set", 32, write(x), word(5)))
			w.submit(kernel("blend", 32, task.Out(out), task.Last(x.Read(0, 32)), word(0)))
			w.eventually("the task fetching", func() bool { return h.State() == task.Fetching })
			teardown := map[string]func(context.Context) error{"Unregister": x.Unregister, "Detach": w.mems[0].Detach, "Close": w.tr.Close}[name]
			for range 3 {
				testdev.Is(t, name, teardown(w.briefly()), context.DeadlineExceeded)
			}
			l.Release()
			w.wait()
			equal(w, out, []uint32{5, 6})
		})
	}
}

// closeAhead calls the tracker's Close, in a bubble, behind a task that holds it up. So it does not
// follow the tasks that are submitted next. It returns a function that lets it begin, after which a
// lease holds it up, and one that makes it give up.
func (w *world) closeAhead() (begin, giveUp func()) {
	l, first := w.lease(w.tr.Host(), register(w, make([]uint32, 1)).Read(0, 1)), make(chan struct{})
	w.submit(task.Task{Host: func(*device.Call) error { <-first; return nil }})
	ctx, cancel := context.WithCancel(w.ctx)
	ended := make(chan error)
	go func() { ended <- w.tr.Close(ctx) }()
	synctest.Wait()
	begin = func() {
		close(first)
		synctest.Wait()
		_, err := tracker.Register(w.tr, []byte{1})
		testdev.Is(w, "Register", err, tracker.ErrClosed)
	}
	return begin, func() {
		cancel()
		testdev.Is(w, "Close", <-ended, context.Canceled)
		l.Release()
	}
}

func TestEveryStepOfATaskOutlastsATeardown(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := simWorld(t, 1, task.Config{})
		begin, giveUp := w.closeAhead()
		gate := w.stall(0, sim.Launch)
		x, first, second := register(w, ramp[uint32](32, 1)), make([]uint32, 32), make([]uint32, 32)
		copiesBack := w.submit(kernel("blend", 32, task.Out(first), task.Last(x.Read(0, 32)), word(0)))
		y := register(w, make([]uint32, 32))
		other := w.submit(kernel("set", 32, write(y), word(3)))
		copiesIn := w.submit(kernel("blend", 32, task.Out(second), task.Last(y.Read(0, 32)), word(0)))
		w.eventually("both kernels", func() bool { return gate.Held() == 2 })
		begin()
		gate.Resume()
		testdev.OK(t, other.Wait(w.ctx))
		testdev.Is(t, "during the Close", copiesIn.Wait(w.briefly()), context.DeadlineExceeded)
		testdev.Is(t, "during the Close", copiesBack.Wait(w.briefly()), context.DeadlineExceeded)
		giveUp()
		w.wait()
		equal(w, first, ramp[uint32](32, 1))
		equal(w, second, []uint32{3, 4})
		w.nothingResident()
	})
}

func TestCancelEndsAWaitForATeardown(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := simWorld(t, 1, task.Config{})
		begin, giveUp := w.closeAhead()
		x := register(w, make([]uint32, 32))
		w.lease(w.tr.Host(), x.Read(0, 32))
		h := w.submit(kernel("set", 32, write(x), word(5)))
		begin()
		defer giveUp()
		h.Cancel()
		testdev.Is(t, "Wait", w.rt.Wait(w.ctx), task.ErrCanceled)
	})
}
