package task_test

import (
	"fmt"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/residency/residency/device/sim"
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

// leases returns how many the first device has granted.
func (w *world) leases() int64 { return w.mems[0].Stats().Hits + w.mems[0].Stats().Misses }

// queueBehindALease measures the kernel of step, and brings its bytes. Then it queues so many steps
// behind a lease of x, which they all follow, and only then lets them start.
func queueBehindALease(w *world, x *tracker.Buffer[uint32], tasks int, step func(i int) task.Task) (all []*task.Handle) {
	for i := range tasks {
		w.submit(step(i))
	}
	w.wait()
	l := w.lease(w.tr.Host(), x.Read(0, 1))
	defer l.Release()
	for i := range tasks {
		all = append(all, w.submit(step(i)))
	}
	synctest.Wait()
	return all
}

// The tasks of a batch end together, so each bound shows in how many do.
func TestABatchEndsAtItsBounds(t *testing.T) {
	for name, c := range map[string]struct {
		each          time.Duration
		buffers, room int64 // in tiles
		least, most   int
	}{
		"the same bytes":        {10 * us, 1, 2, 200, 200},
		"the same, but slower":  {500 * us, 1, 2, 4, 4},
		"changing, and slower":  {500 * us, 2, 1000, 1, 1},
		"much of the room":      {10 * us, 32, 40, 2, 5},
		"many separate buffers": {10 * us, 100, 1000, 100, 125},
	} {
		t.Run(name, func(t *testing.T) {
			machine{slowness: oneDevice, budget: c.room * tileBytes}.run(t, func(w *world) {
				x, inputs := w.blocks(1, 4)[0], w.blocks(int(c.buffers), tileBytes)
				handles := queueBehindALease(w, x, 500, func(i int) task.Task {
					return lasting("a", c.each, update(x), read(inputs[i%len(inputs)]))
				})
				w.wait()
				together, largest := map[time.Time]int{}, 0
				for _, h := range handles {
					together[h.Times().Ended]++
					largest = max(largest, together[h.Times().Ended])
				}
				if largest < c.least || largest > c.most {
					t.Errorf("the largest batch has %d tasks, want %d to %d", largest, c.least, c.most)
				}
			})
		})
	}
}

func TestRangesThatCannotShareALeaseSeldomTry(t *testing.T) {
	const tasks = 1000
	machine{slowness: oneDevice}.run(t, func(w *world) {
		b := w.blocks(2, 4*windowLen*tasks)
		w.submit(task.Task{Args: []task.Arg{read(b[1])}})
		queueBehindALease(w, b[0], tasks, func(i int) task.Task {
			return lasting("a", 10*us, update(b[0]), task.Data(b[1].Read(i*windowLen+1, i*windowLen+2).Unaligned()))
		})
		before := w.leases()
		w.wait()
		atMost(w, "leases", w.leases()-before, 2*tasks, 1.2)
	})
}

func TestTinyKernelsThatArriveOneByOneGatherIntoBatches(t *testing.T) {
	const tasks = 700
	machine{slowness: oneDevice}.run(t, func(w *world) {
		step := lasting("a", 5*us, update(w.blocks(1, 4)[0]))
		w.submit(step) // so that the kernel is known to be tiny
		w.wait()
		gate := w.stall(0, sim.Launch)
		for range tasks {
			w.submit(step)
			synctest.Wait()
		}
		gate.Resume()
		w.wait()
		atMost(w, "leases", w.leases(), tasks, 0.15)
	})
}

func TestKernelsThatTakeNoTimeRunAheadOnlySoFar(t *testing.T) {
	machine{slowness: oneDevice}.run(t, func(w *world) {
		x := w.blocks(1, 4)[0]
		step := lasting("a", 0, update(x))
		w.submit(step)
		w.wait()
		gate, l := w.stall(0, sim.Launch), w.lease(w.tr.Host(), x.Read(0, 1))
		var handles []*task.Handle
		for range 4000 {
			handles = append(handles, w.submit(step))
		}
		l.Release()
		synctest.Wait()
		running := slices.IndexFunc(handles, func(h *task.Handle) bool { return h.State() != task.Running })
		gate.Resume()
		if running < 1024 || running > 1536 {
			t.Errorf("the first task that can be cancelled is number %d, want 1024 to 1536", running)
		}
	})
}

func TestTinyKernelsOfAGridShareLeases(t *testing.T) {
	for _, width := range []int{3, 16, 100} {
		machine{slowness: oneDevice}.run(t, func(w *world) {
			const tasks = 2400
			tiles, gate := w.blocks(2*width, 256), w.blocks(1, 4)[0]
			for _, b := range tiles {
				w.latency(lasting("a", us, update(b), read(b), read(gate)))
			}
			queueBehindALease(w, gate, tasks, func(i int) task.Task {
				from := i / width % 2 * width
				if i < width {
					return lasting("a", us, update(tiles[width-from+i%width]), update(gate))
				}
				return lasting("a", us, update(tiles[width-from+i%width]), read(tiles[from+i%width]), read(tiles[from+(i+1)%width]))
			})
			before := w.leases()
			w.wait()
			atMost(w, "leases for each task", w.leases()-before, tasks, 1.5)
			equal(w, contents(w, tiles[0])[:1], []uint32{uint32(1 + tasks/width)})
		})
	}
}
