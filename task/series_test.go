package task_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/residency/residency/internal/testdev"
	"github.com/residency/residency/task"
	"github.com/residency/residency/tracker"
)

const windowLen = 64 // elements

func windowOf(i int) (lo, hi int) { return i * windowLen, (i + 1) * windowLen }

// relay queues a chain of tiny tasks, each of which counts its run in one window of x and reads
// the one before, and only then lets them start. The task with the number failing fails.
func relay(w *world, x *tracker.Buffer[uint32], tasks, failing int, more func(i int) []task.Arg) {
	step := func(i int) task.Task {
		args := []task.Arg{task.Data(x.Read(windowOf(i)))}
		if more != nil {
			args = append(args, more(i)...)
		}
		return checking(10*us, i == failing, task.Data(x.ReadWrite(windowOf(i+1))), args...)
	}
	w.submit(step(tasks)) // so that the kernel is known to be tiny
	w.wait()
	l := w.lease(w.tr.Host(), x.Write(0, 1))
	for i := range tasks {
		w.submit(step(i))
	}
	l.Release()
}

func TestRangesThatTouchShareALease(t *testing.T) {
	const tasks = 1000
	machine{slowness: oneDevice}.run(t, func(w *world) {
		b := w.blocks(2, 4*windowLen*(tasks+2))
		w.submit(task.Task{Args: []task.Arg{read(b[0]), read(b[1])}})
		relay(w, b[0], tasks, -1, func(i int) []task.Arg { return []task.Arg{task.Data(b[1].Read(windowOf(i)))} })
		w.wait()
		atMost(w, "leases", w.mems[0].Stats().Hits+w.mems[0].Stats().Misses, tasks, 0.2)
		want := make([]uint32, b[0].Len())
		for i := 1; i <= tasks+1; i++ {
			want[i*windowLen] = 1
		}
		equal(w, contents(w, b[0]), want)
		contents(w, b[1])
		w.moved(2*4*b[0].Len()+4, 4*windowLen*(tasks+1)) // what was only read is still on the host
	})
}

func TestRangesThatTouchStayInTheirOwnReplicas(t *testing.T) {
	const tasks = 200
	machine{slowness: oneDevice}.run(t, func(w *world) {
		x := w.blocks(1, 4*windowLen*(tasks+2))[0]
		for i := range tasks + 2 {
			w.lease(w.mems[0], x.Read(windowOf(i))).Release()
		}
		before := w.sim(0).Counters()
		relay(w, x, tasks, -1, nil)
		w.wait()
		if after := w.sim(0).Counters(); after.Allocated != before.Allocated || after.Local != before.Local {
			w.Errorf("the device went from %+v to %+v", before, after)
		}
	})
}

func TestAFailureUnderASharedLeaseLosesOnlyItsOwnRange(t *testing.T) {
	const tasks = 200
	for failing := 0; failing < tasks; failing += 11 {
		t.Run(fmt.Sprint(failing), func(t *testing.T) {
			machine{slowness: oneDevice}.run(t, func(w *world) {
				x := w.blocks(1, 4*windowLen*(tasks+2))[0]
				w.submit(task.Task{Args: []task.Arg{read(x)}})
				w.lossy = true
				relay(w, x, tasks, failing, nil)
				testdev.Is(w, "Wait", w.rt.Wait(w.ctx), errKernel)
				for i := range tasks {
					l, err := w.tr.Host().Acquire(w.ctx, x.Read(windowOf(i+1)))
					got := slices.Clone(x.Slice(l))
					if l.Release(); i == failing {
						testdev.Is(w, "the failed task's window", err, tracker.ErrLost)
					} else if err != nil || (got[0] == 1) != (i < failing) {
						w.Errorf("task %d left %v, with error %v", i, got, err)
					}
				}
			})
		})
	}
}
