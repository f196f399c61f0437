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

// behindASlowTask runs f once a task that sets x to 7, 8, 9… waits behind one that takes a second.
// The old contents of x are zeros, and have been acquired, so that acquiring them again could hit.
func behindASlowTask(t *testing.T, f func(w *world, x *tracker.Buffer[uint32], xs []uint32)) {
	synctest.Test(t, func(t *testing.T) {
		w, xs := simWorld(t, 1, task.Config{}), make([]uint32, 64)
		x := register(w, xs)
		for range 3 {
			contents(w, x)
		}
		w.submit(w.late(kernel("set", 64, write(x), word(7))))
		f(w, x, xs)
	})
}

func TestCallsOfTheTrackerFollowEarlierTasks(t *testing.T) {
	for name, call := range map[string]func(*world, *tracker.Buffer[uint32]) error{
		"Acquire": func(w *world, x *tracker.Buffer[uint32]) error { contents(w, x); return nil },
		"Async": func(w *world, x *tracker.Buffer[uint32]) error {
			l := w.lease(w.tr.Host(), x.Read(0, 2).Async())
			return l.Wait(w.ctx)
		},
		"AcquireAll": func(w *world, x *tracker.Buffer[uint32]) error {
			ls, err := w.tr.AcquireAll(w.ctx, register(w, []uint32{1}).Read(0, 1).On(w.mems[0]), x.Read(0, 64).On(w.tr.Host()))
			ls.Release()
			return err
		},
		"a view": func(w *world, x *tracker.Buffer[uint32]) error {
			w.lease(w.tr.Host(), x.View(1, tracker.Dim{Count: 2, Stride: -1}).Read())
			return nil
		},
		"WriteBack": func(w *world, x *tracker.Buffer[uint32]) error {
			return testdev.Must(w.mems[0].Hold(w.ctx, x.Write(0, 64)))(w).Release(w.ctx, tracker.WriteBack)
		},
		"Flush":      func(w *world, x *tracker.Buffer[uint32]) error { return x.Flush(w.ctx) },
		"Unregister": func(w *world, x *tracker.Buffer[uint32]) error { return x.Unregister(w.ctx) },
		"Close":      func(w *world, _ *tracker.Buffer[uint32]) error { return w.tr.Close(w.ctx) },
	} {
		t.Run(name, func(t *testing.T) {
			behindASlowTask(t, func(w *world, x *tracker.Buffer[uint32], xs []uint32) {
				testdev.OK(w, call(w, x))
				equal(w, xs, []uint32{7, 8})
			})
		})
	}
}

func TestRunAndDiscardFollowEarlierTasks(t *testing.T) {
	behindASlowTask(t, func(w *world, x *tracker.Buffer[uint32], _ []uint32) {
		p := testdev.Must(w.sim(0).Build(device.Source{Go: goKernels}))(w)
		testdev.Must(w.mems[0].Run(w.ctx, tracker.Command{
			Kernel: testdev.Must(p.Kernel("check"))(w), Global: [3]int{1},
			Data: []tracker.Access{x.ReadWrite(0, 1)}, Values: []device.Arg{device.Value(uint32(0))},
		}))(w)
		w.wait()
		equal(w, contents(w, x), []uint32{8, 8})
	})
	behindASlowTask(t, func(w *world, x *tracker.Buffer[uint32], _ []uint32) {
		testdev.OK(w, x.Discard(w.ctx, 0, 64))
		w.wait()
		w.lost(x)
	})
}

func TestAWriteFollowsEarlierReaders(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w, out := simWorld(t, 1, task.Config{}), make([]uint32, 2)
		x := register(w, []uint32{3, 4})
		w.submit(w.late(kernel("blend", 2, task.Out(out), read(x), word(0))))
		testdev.Must(w.tr.Host().Acquire(w.ctx, x.Read(0, 2).Try()))(w).Release()
		overwrite(w, x, []uint32{5, 6})
		equal(w, out, []uint32{3, 4})
	})
}

func TestOnlyConflictingTasksHoldUpACall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := simWorld(t, 1, task.Config{})
		x, host := register(w, make([]uint32, 64)), w.tr.Host()
		column := func(i int) tracker.View { return x.View(i, tracker.Dim{Count: 8, Stride: 8}) }
		w.submit(w.late(task.Task{Args: []task.Arg{task.Data(column(1).ReadWrite())}}))
		cancelled := w.submit(w.late(task.Task{Args: []task.Arg{task.Data(column(2).ReadWrite())}}))
		cancelled.Cancel()
		began := time.Now()
		for _, free := range []tracker.Access{column(0).ReadWrite(), column(2).Read(), x.Write(2, 9), x.Read(1, 1)} {
			testdev.Must(host.Acquire(w.ctx, free.Try()))(w).Release()
		}
		_, err := host.Acquire(w.ctx, x.Read(9, 10).Try())
		testdev.Is(w, "Try", err, tracker.ErrBusy)
		_, err = host.Acquire(w.ctx, x.Read(9, 65))
		testdev.Is(w, "a bad range", err, tracker.ErrRange)
		atMost(w, "the calls", time.Since(began), ms, 1)

		for _, call := range []func(context.Context) error{x.Flush, x.Unregister, w.tr.Close} {
			w.cutShort(call(w.briefly()))
		}
		contents(w, x)
	})
}

func TestLaterTasksFollowAWaitingCall(t *testing.T) {
	behindASlowTask(t, func(w *world, x *tracker.Buffer[uint32], _ []uint32) {
		y := register(w, []uint32{1})
		go func() {
			time.Sleep(ms)
			w.submit(kernel("set", 1, write(y), word(2)))
		}()
		ls := testdev.Must(w.tr.Host().AcquireAll(w.ctx, x.Read(0, 1), y.Read(0, 1)))(w)
		equal(w, y.Slice(ls[1]), []uint32{1})
		ls.Release()
		equal(w, contents(w, y), []uint32{2})
	})
}

func TestCallsFollowTheTasksOfEveryRuntime(t *testing.T) {
	behindASlowTask(t, func(w *world, x *tracker.Buffer[uint32], _ []uint32) {
		other := testdev.Must(task.New(w.tr, task.Config{}))(w)
		ls := testdev.Must(other.Acquire(w.ctx, w.tr.Host(), x.Read(0, 1)))(w)
		equal(w, x.Slice(ls[0]), []uint32{7})
		ls.Release()
		testdev.OK(w, other.Close(w.ctx))
	})
}

func TestCallsOfAHostFunctionStandWhereItsTaskDoes(t *testing.T) {
	behindASlowTask(t, func(w *world, x *tracker.Buffer[uint32], xs []uint32) {
		step := w.submit(task.Task{Host: func(*device.Call) error {
			time.Sleep(ms) // until the next task has been submitted
			err := x.Flush(w.ctx)
			equal(w, xs, []uint32{7, 8})
			return err
		}})
		next := kernel("set", 64, write(x), word(1))
		next.After = []*task.Handle{step}
		w.submit(next)
		equal(w, contents(w, x), []uint32{1, 2})
		w.wait()
	})
}

// failsToStart submits a task whose upload fails, and waits for that without collecting its error.
func (w *world) failsToStart(x *tracker.Buffer[uint32]) *task.Handle {
	w.sim(0).Fail(sim.Fault{Ops: sim.Upload})
	h := w.submit(kernel("blend", 2, update(x), read(register(w, []uint32{1, 1})), word(1)))
	w.eventually("the failure", func() bool { return h.State() == task.Failed })
	return h
}

func TestOutputsOfATaskThatNeverRanGiveItsErrorUntilItIsKnown(t *testing.T) {
	start := func(t *testing.T) (*world, *tracker.Buffer[uint32], *task.Handle) {
		w := simWorld(t, 1, task.Config{})
		x := register(w, []uint32{3, 4})
		contents(w, x)
		return w, x, w.failsToStart(x)
	}
	t.Run("Acquire", func(t *testing.T) {
		w, x, _ := start(t)
		_, err := w.tr.Host().Acquire(w.ctx, x.Read(0, 2))
		testdev.Is(t, "Acquire", err, sim.ErrInjected)
		equal(w, contents(w, x), []uint32{3, 4})
	})
	t.Run("a later task", func(t *testing.T) {
		w, x, _ := start(t)
		y := register(w, []uint32{0, 0})
		w.submit(kernel("blend", 2, update(y), read(x), word(1)))
		_, err := w.tr.Host().Acquire(w.ctx, y.Read(0, 2))
		testdev.Is(t, "Acquire", err, task.ErrDependency)
	})
	t.Run("saving", func(t *testing.T) {
		w, x, h := start(t)
		for _, save := range []func(context.Context) error{x.Flush, x.Unregister, w.tr.Close} {
			err := save(w.ctx)
			testdev.Is(t, "saving", err, tracker.ErrLost)
			testdev.Is(t, "saving", err, sim.ErrInjected)
		}
		testdev.Is(t, "the handle", h.Err(), sim.ErrInjected)
	})
	t.Run("overwritten", func(t *testing.T) {
		w, x, h := start(t)
		w.submit(kernel("set", 2, write(x), word(7)))
		equal(w, contents(w, x), []uint32{7, 8})
		testdev.Is(t, "the handle", h.Err(), sim.ErrInjected)
	})
	t.Run("known", func(t *testing.T) {
		w, x, _ := start(t)
		testdev.Is(t, "Wait", w.rt.Wait(w.ctx), sim.ErrInjected)
		equal(w, contents(w, x), []uint32{3, 4})
		testdev.OK(t, x.Flush(w.ctx))
	})
}

func TestWhatAFailedTaskLostIsReportedByEverySave(t *testing.T) {
	for name, failing := range map[string]func(task.Arg) task.Task{
		"kernel": func(x task.Arg) task.Task { return kernel("check", 1, x, word(1)) },
		"host":   func(x task.Arg) task.Task { return onHost("check", 1, x, word(1)) },
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				w := simWorld(t, 1, task.Config{})
				x, y := w.inFile(8), register(w, make([]uint32, 8))
				w.submit(kernel("set", 8, write(x), word(1)))
				w.submit(w.late(failing(update(x))))
				w.submit(w.late(failing(update(y))))
				_, err := w.tr.Host().Acquire(w.ctx, y.Read(0, 8))
				testdev.Is(t, "Acquire", err, tracker.ErrLost)
				testdev.Is(t, "Runtime.Close", w.rt.Close(w.ctx), errKernel)
				for _, save := range []func(context.Context) error{x.Flush, x.Unregister, w.tr.Close} {
					err := save(w.ctx)
					testdev.Is(t, "saving", err, tracker.ErrLost)
					testdev.Is(t, "saving", err, errKernel)
				}
			})
		})
	}
}

func TestATemporaryOfAFailedRequestEndsWithNoError(t *testing.T) {
	w := simWorld(t, 1, task.Config{})
	x, g := testdev.Must(tracker.Allocate[uint32](w.tr, 8))(t), w.rt.NewGroup()
	testdev.Must(g.Submit(w.ctx, kernel("check", 1, update(x), word(1))))(t)
	testdev.Must(w.rt.Unregister(w.ctx, x))(t)
	testdev.Is(t, "Wait", g.Wait(w.ctx), errKernel)
	w.wait()
}

func TestHostFunctionsThatWaitForTheirTurnHoldUpNoEarlierOne(t *testing.T) {
	for _, queues := range []int{1, 4} {
		synctest.Test(t, func(t *testing.T) {
			w, xs := simWorld(t, 1, task.Config{Queues: queues}), make([]uint32, 2)
			x, gate := register(w, xs), w.stall(0, sim.Launch)
			w.submit(kernel("set", 2, write(x), word(1)))
			w.submit(onHost("set", 2, write(x), word(7)))
			for range 2 * queues {
				w.submit(task.Task{Host: func(*device.Call) error { return x.Flush(w.ctx) }})
			}
			time.Sleep(time.Second)
			gate.Resume()
			w.runsSoon(w.submit(task.Task{Args: []task.Arg{read(x)}}))
			w.wait()
			equal(w, xs, []uint32{7, 8})
		})
	}
}

func TestTheHandleOfAReductionHasTheErrorsOfBothItsParts(t *testing.T) {
	for _, first := range []string{"the kernel", "the earlier writer"} {
		t.Run(first, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				w := simWorld(t, 1, task.Config{})
				w.lossy = true
				total, gate := register(w, []uint32{0}), w.stall(0, sim.Launch)
				writer := w.submit(w.late(onHost("check", 1, update(total), word(1))))
				h := w.submit(kernel("check", 1, task.Sum(total, 0, 1), word(1)))
				if first != "the kernel" {
					time.Sleep(2 * time.Second)
				}
				gate.Resume()
				testdev.Is(t, "the writer", writer.Wait(w.ctx), errKernel)
				testdev.Is(t, "the reduction", h.Wait(w.ctx), task.ErrDependency)
				testdev.OK(t, w.rt.Close(w.ctx))
			})
		})
	}
}
