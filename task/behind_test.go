package task_test

import (
	"testing"
	"testing/synctest"

	"github.com/residency/residency/device"
	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/internal/testdev"
	"github.com/residency/residency/task"
	"github.com/residency/residency/tracker"
)

// launchTogether launches tasks as one batch, if their kernel is known to be tiny and their bytes are in place.
func (w *world) launchTogether(tasks ...task.Task) (all []*task.Handle) {
	gate := w.blocks(1, 4)[0]
	l := w.lease(w.tr.Host(), gate.Read(0, 1))
	first := w.submit(task.Task{Host: goKernels["check"], Args: []task.Arg{update(gate), word(0)}})
	for _, t := range tasks {
		t.After = append(t.After, first)
		all = append(all, w.submit(t))
	}
	l.Release()
	synctest.Wait()
	return all
}

// endedTogether checks that tasks were one batch.
func (w *world) endedTogether(all []*task.Handle) {
	w.Helper()
	if first, last := all[0].Times().Ended, all[len(all)-1].Times().Ended; !first.Equal(last) {
		w.Errorf("%d tasks ended from %v to %v, want one batch", len(all), first, last)
	}
}

// tinyBlocks returns buffers that are on the device and hold 1, and makes the kernel of checking known to be tiny.
func (w *world) tinyBlocks(count int) []*tracker.Buffer[uint32] {
	all := w.blocks(count, 4)
	for _, b := range all {
		w.submit(checking(us, false, update(b)))
	}
	w.wait()
	return all
}

// The follower waits for the batch's last event, so the device skips it. It has to be tried again.
func TestATaskBehindABatchOutlivesTheFailureOfALaterTaskOfIt(t *testing.T) {
	for name, c := range map[string]struct{ repeats, byData, uploads bool }{
		"a batch that repeats":    {repeats: true},
		"by After":                {},
		"by data":                 {byData: true},
		"by After, and an upload": {uploads: true},
		"by data, and an upload":  {byData: true, uploads: true},
	} {
		t.Run(name, func(t *testing.T) {
			machine{slowness: oneDevice, link: sim.Link{Latency: ms}}.run(t, func(w *world) {
				b := w.tinyBlocks(3)
				x, spoiled, out := b[0], b[1], b[2]
				if c.repeats {
					x = spoiled
				}
				batch := w.launchTogether(checking(us, false, update(x)), checking(us, true, update(spoiled)))
				follower := checking(us, false, update(out))
				if c.byData {
					follower = checking(us, false, update(out), read(x))
				} else {
					follower.After = batch[:1]
				}
				if c.uploads {
					follower.Args = append(follower.Args, read(w.blocks(1, 4)[0]), task.Value(int64(us)))
				}
				h := w.submit(follower)
				synctest.Wait()
				equal(w, []task.State{batch[1].State(), h.State()}, []task.State{task.Running, task.Running})
				testdev.Is(w, "Wait", w.rt.Wait(w.ctx), errKernel)
				testdev.OK(w, h.Err())
				w.endedTogether(batch)
				w.lost(spoiled)
				equal(w, contents(w, out), []uint32{2})
			})
		})
	}
}

// No lease orders the follower, so only the event that it follows keeps it from running.
func TestATaskAfterTheFailedEndOfABatchDoesNotRun(t *testing.T) {
	machine{slowness: oneDevice}.run(t, func(w *world) {
		b := w.tinyBlocks(3)
		batch := w.launchTogether(checking(us, false, update(b[0])), checking(us, true, update(b[1])))
		follower := checking(us, false, update(b[2]))
		follower.After = batch // the first is met first, and stands for the flight
		h := w.submit(follower)
		synctest.Wait()
		equal(w, []task.State{h.State()}, []task.State{task.Running})
		testdev.Is(w, "Wait", w.rt.Wait(w.ctx), errKernel)
		testdev.Is(w, "the follower", h.Err(), task.ErrDependency)
		w.endedTogether(batch)
		w.lost(b[1])
		equal(w, []uint32{contents(w, b[0])[0], contents(w, b[2])[0]}, []uint32{2, 1})
	})
}

// A sliceEvent breaks the rule that an event is comparable.
type sliceEvent struct {
	*lateEvent
	_ []int
}

func TestATaskFollowsUsersEventsThatCannotBeCompared(t *testing.T) {
	machine{slowness: oneDevice}.run(t, func(w *world) {
		mark := testdev.Must(w.sim(0).Queue().Mark(device.Mark{}))(w)
		b, ev := w.blocks(2, 4), sliceEvent{lateEvent: &lateEvent{Event: mark, told: make(chan struct{})}}
		for _, x := range b {
			w.lease(w.mems[0], x.ReadWrite(0, 1)).ReleaseAfter(ev)
		}
		h := w.submit(lasting("a", 0, update(b[0]), update(b[1])))
		synctest.Wait()
		equal(w, []task.State{h.State()}, []task.State{task.Running})
		close(ev.told)
		w.wait()
		equal(w, contents(w, b[0]), []uint32{1})
	})
}
