package task_test

import (
	"testing"
	"testing/synctest"

	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/internal/testdev"
	"github.com/residency/residency/task"
	"github.com/residency/residency/tracker"
)

func TestUnregisterFollowsALast(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := simWorld(t, 1, task.Config{})
		in, out := register(w, ramp[uint32](32, 1)), make([]uint32, 32)
		w.submit(w.late(kernel("blend", 32, task.Out(out), task.Last(in.Read(0, 32)), word(0))))
		w.submit(w.late(task.Task{Args: []task.Arg{task.Last(in.Read(0, 0))}}))
		testdev.OK(t, in.Unregister(w.ctx))
		equal(w, out, ramp[uint32](32, 1))
		w.wait()
	})
}

func TestAFailedDownloadNeverLeavesAFailedTasksResults(t *testing.T) {
	run := func(t *testing.T, skip int) (*world, *tracker.Buffer[uint32], []uint32, error) {
		w := simWorld(t, 1, task.Config{})
		x, xs := register(w, []uint32{1}), []uint32{2}
		w.sim(0).Fail(sim.Fault{Ops: sim.Download, Skip: skip})
		return w, x, xs, w.submit(kernel("swap", 1, task.Last(x.ReadWrite(0, 1)), task.InOut(xs))).Wait(w.ctx)
	}
	t.Run("of the plain slice", func(t *testing.T) {
		w, x, xs, err := run(t, 0)
		testdev.Is(t, "task", err, sim.ErrInjected)
		equal(w, xs, []uint32{2})
		w.lost(x)
		overwrite(w, x, []uint32{0})
	})
	t.Run("of Last", func(t *testing.T) {
		w, x, xs, err := run(t, 1)
		testdev.OK(t, err)
		equal(w, xs, []uint32{1})
		equal(w, contents(w, x), []uint32{2})
	})
}

func TestLastWithNoKernelReportsAFailedWriteBack(t *testing.T) {
	w := simWorld(t, 1, task.Config{})
	x := register(w, make([]uint32, 32))
	w.submit(kernel("set", 32, write(x), word(1)))
	w.sim(0).Fail(sim.Fault{Ops: sim.Download})
	testdev.Is(t, "task", w.submit(task.Task{Args: []task.Arg{task.Last(x.Read(0, 32))}}).Wait(w.ctx), sim.ErrInjected)
	equal(w, contents(w, x), []uint32{1, 2})
}

func TestLastWithNoKernelNeedsNoRoom(t *testing.T) {
	w := simWorld(t, 1, task.Config{}, tracker.Budget(1024))
	xs := make([]uint32, 4096)
	x, y := register(w, xs), register(w, make([]uint32, 32))
	w.submit(kernel("set", 32, task.Data(x.Write(64, 96)), word(1)))
	w.submit(task.Task{Args: []task.Arg{task.Last(x.ReadWrite(0, 4096)), read(y)}})
	w.wait()
	w.moved(128, 128)
	if s := w.mems[0].Stats(); s.Idle != 128 {
		t.Errorf("want only the Data on the device, got %+v", s.Usage)
	}
	equal(w, contents(w, x)[64:], []uint32{1, 2})
}

func TestAPurgeableTemporaryIsKeptForItsQueuedReader(t *testing.T) {
	w := simWorld(t, 1, task.Config{}, tracker.Budget(2048))
	temp := testdev.Must(tracker.Allocate[uint32](w.tr, 512, tracker.Purgeable()))(t)
	big, out := register(w, make([]uint32, 512)), register(w, make([]uint32, 256))
	gate := w.stall(0, sim.Launch)
	w.submit(kernel("set", 256, task.Data(temp.Write(0, 256)), word(7)))
	unread := w.submit(kernel("set", 256, task.Data(temp.Write(256, 512)), word(7)))
	w.eventually("both kernels", func() bool { return gate.Held() == 2 })
	pressure := kernel("set", 512, write(big), word(0))
	pressure.After = []*task.Handle{unread}
	reader := kernel("blend", 256, update(out), task.Data(temp.Read(0, 256)), word(0))
	reader.After = []*task.Handle{w.submit(pressure)}
	w.submit(reader)
	gate.Resume()
	w.wait()
	w.moved(2048, 1024+2048) // the half with no reader was not written back
	equal(w, contents(w, out), []uint32{7, 8})

	w.submit(kernel("set", 512, write(temp), word(1)))
	w.submit(kernel("blend", 256, task.Data(temp.ReadWrite(0, 256)), task.Data(temp.Read(256, 512)), word(0)))
	w.wait()
	w.submit(pressure)
	w.wait()
	w.lost(temp) // once its readers have run, it is purged as ever
}
