package task_test

import (
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/testdev"
	"github.com/residency/residency/task"
	"github.com/residency/residency/tracker"
)

const hostBudget = 1 << 20

// spillingWorld has one device, and a host with a budget and a spill file.
func spillingWorld(t *testing.T) *world {
	return newWorldOn(t, tracker.New(tracker.HostBudget(hostBudget), tracker.SpillDir(t.TempDir())), sims(1), task.Config{})
}

// inFile returns a buffer of n zeros whose home is a file.
func (w *world) inFile(n int) *tracker.Buffer[uint32] {
	f := testdev.Must(os.Create(filepath.Join(w.TempDir(), "data")))(w)
	testdev.OK(w, f.Truncate(int64(4*n)))
	b := testdev.Must(tracker.RegisterFile[uint32](w.tr, f, 0, n))(w)
	w.Cleanup(func() {
		_ = b.Unregister(w.ctx) // the test may have done so
		testdev.OK(w, f.Close())
	})
	return b
}

func TestEveryKindOfTaskTakesABufferWhoseHomeIsOnDisk(t *testing.T) {
	for name, home := range map[string]func(*world) *tracker.Buffer[uint32]{
		"file":  func(w *world) *tracker.Buffer[uint32] { return w.inFile(32) },
		"spill": func(w *world) *tracker.Buffer[uint32] { return testdev.Must(tracker.Allocate[uint32](w.tr, 32))(w) },
	} {
		t.Run(name, func(t *testing.T) {
			w := spillingWorld(t)
			x, y, want := home(w), home(w), make([]uint32, 32)
			w.submit(task.Discard(x.Write(0, 32)))
			w.submit(kernel("set", 32, write(x), word(1)))
			testdev.Must(w.rt.Fetch(w.ctx, x.Read(0, 32)))(w)
			w.submit(onHost("blend", 32, update(x), task.In(make([]uint32, 32)), word(2)))
			w.submit(kernel("set", 32, task.Sum(x, 0, 32), word(1)))
			w.submit(task.Copy(y.Write(0, 32), x.Read(0, 32)))
			testdev.Must(w.rt.Unregister(w.ctx, x))(w)
			w.wait()
			for i := range want {
				want[i] = uint32(3 * (i + 1))
			}
			equal(w, contents(w, y), want)
		})
	}
}

func TestADiscardNeedsNoRoomOnTheHost(t *testing.T) {
	w := spillingWorld(t)
	x := testdev.Must(tracker.Allocate[uint32](w.tr, hostBudget))(w)
	w.submit(task.Discard(x.Write(0, x.Len())))
	w.wait()
}

func TestAPlainSliceMayBeLargerThanTheHostsBudget(t *testing.T) {
	w := spillingWorld(t)
	out := make([]uint32, hostBudget/2)
	w.submit(kernel("set", 1, task.Out(out), word(7)))
	w.wait()
	equal(w, out, []uint32{7, 0})
}

func TestHostFunctionsWithOutputsShareATightHostBudget(t *testing.T) {
	w := spillingWorld(t)
	var outs [8][1]uint32
	for i := range outs {
		x := testdev.Must(tracker.Allocate[uint32](w.tr, hostBudget/8))(w)
		w.submit(task.Task{Args: []task.Arg{task.Out(outs[i][:]), update(x)}, Host: func(c *device.Call) error {
			time.Sleep(ms) // so that another comes to wait for the room
			words(c, 0)[0] = 1
			return nil
		}})
	}
	w.wait()
	for _, out := range outs {
		equal(w, out[:], []uint32{1})
	}
}

func TestPartialResultsDoNotPileUpUnderAHostBudget(t *testing.T) {
	const tasks, n = 40, 4096
	synctest.Test(t, func(t *testing.T) {
		w := spillingWorld(t)
		sum := register(w, make([]uint32, n))
		l := w.lease(w.tr.Host(), sum.Read(0, n)) // so that none can be added
		for range tasks {
			w.submit(kernel("set", 1, task.Sum(sum, 0, n), word(1)))
		}
		synctest.Wait()
		if waiting := w.mems[0].Stats().Downloaded / (4 * n); waiting != 4 {
			t.Errorf("%d partial results are on the host, want one for each of 4 queues", waiting)
		}
		l.Release()
		w.wait()
		equal(w, contents(w, sum), []uint32{tasks, 0})
	})
}
