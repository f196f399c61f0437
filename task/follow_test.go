package task_test

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/residency/residency/device"
	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/internal/testdev"
	"github.com/residency/residency/task"
	"github.com/residency/residency/tracker"
)

// checking returns a task that counts in its first argument for d, and then may fail.
func checking(d time.Duration, fails bool, first task.Arg, more ...task.Arg) task.Task {
	args := slices.Concat([]task.Arg{first, word(map[bool]int{true: 1}[fails])}, more, []task.Arg{task.Value(int64(d))})
	return kernel("check", 1, args...)
}

func TestTasksLaunchedBehindAFailureFareAsIfTheyHadWaited(t *testing.T) {
	machine{slowness: oneDevice}.run(t, func(w *world) {
		b := w.blocks(4, 4)
		x, y, input, z := b[0], b[1], b[2], b[3]
		bad := w.submit(checking(10*ms, true, update(x), read(input)))
		reader := w.submit(checking(ms, false, update(y), read(x)))
		overwriter := w.submit(kernel("set", 1, write(input), word(7), task.Value(int64(ms))))
		next := w.submit(kernel("blend", 1, update(z), read(input), word(0), task.Value(int64(ms))))
		synctest.Wait()
		if launches := w.sim(0).Counters().Launches; launches != 4 || next.State() != task.Running {
			t.Fatalf("%d tasks were launched, and the last is %v", launches, next.State())
		}
		testdev.Is(w, "Wait", w.rt.Wait(w.ctx), errKernel)
		testdev.Is(w, "the kernel", bad.Err(), errKernel)
		testdev.Is(w, "its reader", reader.Err(), task.ErrDependency)
		testdev.OK(w, errors.Join(overwriter.Err(), next.Err()))
		w.lost(x)
		equal(w, []uint32{contents(w, y)[0], contents(w, z)[0]}, []uint32{0, 7})
	})
}

func TestAFailedUploadLosesNothingOfTheTasksBehindIt(t *testing.T) {
	machine{slowness: oneDevice, link: sim.Link{Latency: ms}}.run(t, func(w *world) {
		b := w.blocks(3, 4)
		w.submit(lasting("a", ms, update(b[0]), update(b[1])))
		w.wait()
		w.sim(0).Fail(sim.Fault{Ops: sim.Upload, Late: true})
		first := w.submit(lasting("a", ms, update(b[0]), read(b[2])))
		second := w.submit(lasting("a", ms, update(b[1]), read(b[0])))
		third := w.submit(lasting("a", ms, update(b[0]), read(b[1])))
		testdev.Is(w, "Wait", w.rt.Wait(w.ctx), sim.ErrInjected)
		testdev.Is(w, "the first", first.Err(), sim.ErrInjected)
		testdev.Is(w, "the second", second.Err(), task.ErrDependency)
		testdev.Is(w, "the third", third.Err(), task.ErrDependency)
		equal(w, []uint32{contents(w, b[0])[0], contents(w, b[1])[0]}, []uint32{1, 0})
	})
}

func TestAFailedEventOfAUsersReadFailsNoTask(t *testing.T) {
	machine{slowness: oneDevice}.run(t, func(w *world) {
		x := w.blocks(1, 4)[0]
		l := w.lease(w.mems[0], x.Read(0, 1))
		w.sim(0).Fail(sim.Fault{Ops: sim.Mark, Late: true})
		gate := w.stall(0, sim.Mark)
		l.ReleaseAfter(testdev.Must(w.sim(0).Queue().Mark(device.Mark{}))(w))
		w.submit(lasting("a", ms, update(x)))
		synctest.Wait()
		gate.Resume()
		w.wait()
		equal(w, contents(w, x), []uint32{1})
	})
}

// Tiny kernels on changing ranges share leases, wherever in their batch one fails.
func TestAFailureInABatchLosesOnlyItsOwnRange(t *testing.T) {
	for failing := 0; failing < 150; failing += 13 {
		t.Run(fmt.Sprint(failing), func(t *testing.T) {
			machine{slowness: oneDevice}.run(t, func(w *world) {
				failInBatch(w, failing)
			})
		})
	}
}

func failInBatch(w *world, failing int) {
	w.lossy = true
	const tasks, part, parts = 150, 64, 7
	x := w.blocks(1, 4*part*parts)[0]
	step := func(i int, fails bool) task.Task {
		to, from := (i+1)%parts*part, i%parts*part
		return checking(10*us, fails, task.Data(x.Write(to, to+part)), task.Data(x.Read(from, from+part)))
	}
	w.submit(task.Task{Args: []task.Arg{update(x)}})
	w.submit(step(parts-1, false)) // so that the kernel is known to be tiny
	w.wait()
	l, want := w.lease(w.tr.Host(), x.Read(0, x.Len())), [parts]uint32{1}
	var handles []*task.Handle
	for i := range tasks {
		if handles = append(handles, w.submit(step(i, i == failing))); i < failing {
			want[(i+1)%parts]++
		}
	}
	l.Release()
	testdev.Is(w, "Wait", w.rt.Wait(w.ctx), errKernel)
	for i, h := range handles {
		if err := h.Err(); (err != nil) != (i >= failing) || errors.Is(err, task.ErrDependency) != (i > failing) {
			w.Fatalf("task %d: %v", i, err)
		}
	}
	for i := range parts {
		l, err := w.tr.Host().Acquire(w.ctx, x.Read(i*part, (i+1)*part))
		got := slices.Clone(x.Slice(l))
		if l.Release(); i == (failing+1)%parts {
			testdev.Is(w, "the failed task's part", err, tracker.ErrLost)
		} else if err != nil || got[0] != want[i] {
			w.Errorf("part %d is %v with error %v, want %d", i, got, err, want[i])
		}
	}
}

func TestTinyKernelsOnChangingRangesShareLeases(t *testing.T) {
	const tasks = 1000
	machine{slowness: oneDevice}.run(t, func(w *world) {
		b := w.blocks(2, 256)
		step := func(i int) { w.submit(lasting("a", 5*us, write(b[i%2]), read(b[1-i%2]))) }
		step(1)
		w.wait()
		l := w.lease(w.tr.Host(), b[0].Read(0, 1))
		for i := range tasks {
			step(i)
		}
		l.Release()
		w.wait()
		atMost(w, "leases", w.mems[0].Stats().Hits+w.mems[0].Stats().Misses, tasks, 0.1)
		equal(w, contents(w, b[0]), []uint32{tasks / 2})
	})
}

func TestLaunchesRunAheadOnlySoFar(t *testing.T) {
	for each, most := range map[time.Duration]int{10 * ms: 4, 500 * us: 16, 5 * us: 1300} {
		machine{slowness: oneDevice}.run(t, func(w *world) {
			b := w.blocks(2, 256)
			var handles []*task.Handle
			for i := range 3000 {
				handles = append(handles, w.submit(lasting("a", each, update(b[i%2]), read(b[1-i%2]))))
			}
			time.Sleep(30 * each)
			launched := 0
			for _, h := range slices.Backward(handles) {
				if !h.Cancel() && h.State() == task.Running {
					launched++
				}
			}
			if launched < 2 || launched > most {
				t.Errorf("%d kernels of %v were past cancelling, want 2 to %d", launched, each, most)
			}
			testdev.Is(w, "Wait", w.rt.Wait(w.ctx), task.ErrCanceled)
		})
	}
}

func TestTheHighestPriorityGoesFirst(t *testing.T) {
	w := simWorld(t, 1, task.Config{Queues: 1})
	release := make(chan struct{})
	first := w.submit(task.Task{Host: func(*device.Call) error { <-release; return nil }})
	var order []int
	for i, priority := range []int{0, -1, 5, 0, 9, 5} {
		w.submit(task.Task{Priority: priority, After: []*task.Handle{first}, Host: func(*device.Call) error {
			order = append(order, i)
			return nil
		}})
	}
	close(release)
	w.wait()
	equal(w, order, []int{4, 2, 5, 0, 3, 1})
}

func TestAPolicySeesExpectedTimes(t *testing.T) {
	var seen task.Choice
	asked := 0
	watch := policyFunc(func(c task.Choice) int {
		seen, asked = c, asked+1
		seen.Candidates = slices.Clone(c.Candidates)
		return 0
	})
	m := machine{slowness: []float64{1, 4}, link: linkFor(tileBytes, ms), config: task.Config{Policy: watch}}
	m.run(t, func(w *world) {
		b := w.blocks(4, tileBytes)
		for i := range 2 {
			w.on(i, lasting("a", 10*ms, update(b[i]), read(b[2+i])))
		}
		w.wait()
		w.on(1, lasting("a", 10*ms, update(b[1]), read(b[3])))
		h := w.submit(lasting("a", 10*ms, write(b[0]), read(b[2])))
		here, there := seen.Candidates[0], seen.Candidates[1]
		if !seen.Final || seen.Bytes != tileBytes || seen.Written != tileBytes || here.Overwritten != tileBytes || there.Overwritten != 0 ||
			here.KernelTime != 10*ms || there.KernelTime != 40*ms || here.WaitTime != 0 || there.WaitTime != 40*ms ||
			here.CopyTime != 0 || there.CopyTime < ms || there.CopyTime > 3*ms {
			t.Errorf("got %+v", seen)
		}
		// A policy that is no Rebalancer is asked once, and its answer stands.
		for range 20 {
			h = w.submit(lasting("a", 10*ms, task.Scratch(4), task.Scratch(4)))
		}
		if w.wait(); asked != 21 || h.Memory() != w.mems[0] || w.sim(1).Counters().Launches != 2 {
			t.Errorf("it was asked %d times, and the last task ran on %v", asked, h.Memory())
		}
	})
}

func TestResidentTasksRunBeforeTheirBytesAreEvicted(t *testing.T) {
	const strips, room, passes = 16, 5, 10
	machine{slowness: oneDevice, link: linkFor(tileBytes, ms), budget: room * tileBytes}.run(t, func(w *world) {
		data := w.blocks(strips, tileBytes)
		for range passes {
			start := w.submit(task.Task{Host: func(*device.Call) error { time.Sleep(us); return nil }})
			for _, b := range data {
				step := lasting("a", 100*us, update(b))
				step.After = []*task.Handle{start}
				w.submit(step)
			}
			w.wait() // so that the next pass is not queued
		}
		// In the order of submission, every strip would be evicted just before its turn.
		atMost(w, "uploads", w.sim(0).Counters().Uploaded, passes*strips*tileBytes, 0.9)
	})
}

func TestATaskWhoseBytesAreInPlacePassesOneThatWaitsToFetch(t *testing.T) {
	machine{slowness: oneDevice, link: linkFor(tileBytes, ms), budget: 6 * tileBytes}.run(t, func(w *world) {
		b := w.blocks(4, tileBytes)
		w.lease(w.mems[0], b[3].Read(0, b[3].Len())).Release()
		var states []task.State
		for _, tile := range b {
			h := w.submit(lasting("a", ms, update(tile)))
			synctest.Wait()
			states = append(states, h.State())
		}
		equal(w, states, []task.State{task.Running, task.Running, task.Ready, task.Running})
	})
}
