package task_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/residency/residency/device"
	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/internal/testdev"
	"github.com/residency/residency/task"
	"github.com/residency/residency/tracker"
)

// failsLater submits a task that should update x, and fails before it starts, in a second.
func (w *world) failsLater(x *tracker.Buffer[uint32]) {
	w.sim(0).Fail(sim.Fault{Ops: sim.Upload})
	w.submit(w.late(kernel("blend", 2, update(x), read(register(w, []uint32{1, 1})), word(1))))
}

func TestAWriteThatNeverHappensHidesNoUnwrittenOutput(t *testing.T) {
	for name, attempt := range map[string]func(*world, *tracker.Buffer[uint32]){
		"cancelled before the failure": func(w *world, x *tracker.Buffer[uint32]) {
			w.submit(kernel("set", 2, write(x), word(7))).Cancel()
		},
		"cancelled after the failure": func(w *world, x *tracker.Buffer[uint32]) {
			time.Sleep(2 * time.Second)
			w.submit(w.late(kernel("set", 2, write(x), word(7)))).Cancel()
		},
		"an acquire that is refused": func(w *world, x *tracker.Buffer[uint32]) {
			time.Sleep(2 * time.Second)
			y := register(w, []uint32{1})
			w.lease(w.tr.Host(), y.Read(0, 1))
			_, err := w.tr.Host().AcquireAll(w.ctx, x.Write(0, 2), y.Write(0, 1).Try())
			testdev.Is(w, "AcquireAll", err, tracker.ErrBusy)
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				w := simWorld(t, 1, task.Config{})
				x := register(w, []uint32{3, 4})
				w.failsLater(x)
				attempt(w, x)
				time.Sleep(2 * time.Second)
				l, err := w.tr.Host().Acquire(w.ctx, x.Read(0, 2))
				l.Release()
				testdev.Is(t, "Acquire", err, sim.ErrInjected)
			})
		})
	}
}

func TestALaterWriteHidesNoFailureFromAWaitingFlush(t *testing.T) {
	for _, later := range []func(*tracker.Buffer[uint32]) task.Arg{write[uint32], update[uint32]} {
		synctest.Test(t, func(t *testing.T) {
			w := simWorld(t, 1, task.Config{})
			x := register(w, []uint32{3, 4})
			w.failsLater(x)
			go func() {
				time.Sleep(ms)
				w.submit(kernel("set", 2, later(x), word(7)))
			}()
			testdev.Is(t, "Flush", x.Flush(w.ctx), sim.ErrInjected)
			testdev.Is(t, "Wait", w.rt.Wait(w.ctx), sim.ErrInjected)
		})
	}
}

func TestReadersOfWhatReplacesAnUnwrittenOutputSucceed(t *testing.T) {
	for name, replace := range map[string]func(*world, *tracker.Buffer[uint32]){
		"a task": func(w *world, x *tracker.Buffer[uint32]) {
			w.submit(w.late(kernel("set", 2, write(x), word(7))))
			w.submit(kernel("set", 1, task.Data(x.Write(0, 1)), word(7)))
		},
		"a lease": func(w *world, x *tracker.Buffer[uint32]) { overwrite(w, x, []uint32{7, 8}) },
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				w, out := simWorld(t, 1, task.Config{}), make([]uint32, 2)
				x := register(w, []uint32{3, 4})
				h := w.failsToStart(x)
				replace(w, x)
				testdev.OK(t, w.submit(kernel("blend", 2, task.Out(out), read(x), word(0))).Wait(w.ctx))
				equal(w, out, []uint32{7, 8})
				testdev.OK(t, x.Flush(w.ctx))
				testdev.Is(t, "the handle", h.Err(), sim.ErrInjected)
			})
		})
	}
}

func TestAHostFunctionMeetsNoFailureOfALaterTask(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := simWorld(t, 1, task.Config{})
		x := register(w, []uint32{3, 4})
		step := w.submit(task.Task{Host: func(*device.Call) error {
			time.Sleep(time.Second)
			return x.Flush(w.ctx)
		}})
		h := w.failsToStart(x)
		testdev.OK(t, step.Wait(w.ctx))
		testdev.Is(t, "the handle", h.Err(), sim.ErrInjected)
	})
}
