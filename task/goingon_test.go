package task_test

import (
	"bytes"
	"context"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"

	"github.com/residency/residency/device"
	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/internal/testdev"
	"github.com/residency/residency/task"
	"github.com/residency/residency/tracker"
)

// A failure stays with its own data.

const mib = 1 << 20

// tempFile returns a file of zeros.
func (w *world) tempFile(size int) *os.File {
	f := testdev.Must(os.Create(filepath.Join(w.TempDir(), "data")))(w)
	testdev.OK(w, f.Truncate(int64(size)))
	return f
}

// strand leaves a device with the only copy of some bytes, whose file takes none until the test ends.
func (w *world) strand(i, size int) {
	f := w.tempFile(size)
	b := testdev.Must(tracker.RegisterFile[uint32](w.tr, f, 0, size/4))(w)
	testdev.OK(w, w.on(i, lasting("a", 0, write(b))).Wait(w.ctx))
	testdev.OK(w, f.Truncate(0))
	w.Cleanup(func() {
		testdev.OK(w, f.Truncate(int64(size)))
		testdev.OK(w, b.Unregister(context.Background()))
		testdev.OK(w, f.Close())
	})
}

func TestABadFileFailsNoTaskOnOtherData(t *testing.T) {
	machine{slowness: oneDevice, link: linkFor(mib, ms), budget: 8 * mib}.run(t, func(w *world) {
		w.strand(0, mib)
		for range 40 {
			w.submit(lasting("a", ms, update(register(w, make([]uint32, mib/4), tracker.Priority(1)))))
		}
		w.wait()
	})
}

func TestALostDeviceTakesOnlyTheTasksThatItHadStarted(t *testing.T) {
	for seed := range uint64(6) {
		machine{slowness: twoDevices, link: linkFor(tileBytes, 100*us), config: task.Config{Policy: policyOf(seed)}}.run(t, func(w *world) {
			w.lossy = true
			var all []*task.Handle
			for _, b := range w.blocks(200, tileBytes) {
				all = append(all, w.submit(lasting("a", 5*ms, update(b))))
			}
			time.Sleep(22 * ms)
			w.sim(0).Lose()
			failed := 0
			for _, h := range all {
				if h.Wait(w.ctx) != nil {
					failed++
				}
			}
			if failed > 4 {
				w.Errorf("policy %d: %d tasks failed", seed, failed)
			}
		})
	}
}

// A refusing device counts the launches that it is asked for, and fails them while it is broken.
type refusing struct {
	device.Device
	broken   atomic.Bool
	launches atomic.Int32
}

type refusingQueue struct {
	device.Queue
	d *refusing
}

func (d *refusing) NewQueue(c device.QueueConfig) (device.Queue, error) {
	q, err := d.Device.NewQueue(c)
	return refusingQueue{q, d}, err
}

func (q refusingQueue) Launch(l device.Launch) (device.Event, error) {
	if q.d.launches.Add(1); q.d.broken.Load() {
		return nil, sim.ErrInjected
	}
	return q.Queue.Launch(l)
}

func TestADeviceThatKeepsRefusingIsAvoidedUntilItWorks(t *testing.T) {
	for _, oneByOne := range []bool{false, true} {
		first := &refusing{Device: sim.New(sim.Config{})}
		w := newWorld(t, []device.Device{first, sim.New(sim.Config{})}, task.Config{Policy: task.RoundRobin()})
		round := func() int32 {
			for _, b := range w.blocks(400, 64) {
				if w.submit(lasting("a", 0, update(b))); oneByOne {
					w.wait()
				}
			}
			w.wait()
			return first.launches.Swap(0)
		}
		first.broken.Store(true)
		if tries := round(); tries > 40 {
			t.Errorf("a broken device was asked for %d of 400 tasks", tries)
		}
		first.broken.Store(false)
		round()
		if ran := round(); ran < 150 {
			t.Errorf("a mended device ran %d of 400 tasks", ran)
		}
	}
}

func TestTasksOnBadDataDriveNoOthersFromTheirDevices(t *testing.T) {
	for _, why := range []string{"discarded", "truncated"} {
		machine{slowness: twoDevices, link: linkFor(mib, ms), config: task.Config{Policy: nearest{}}}.run(t, func(w *world) {
			good, bad, f := w.blocks(16, mib), w.allocate(1), w.tempFile(mib)
			defer func() { testdev.OK(w, f.Close()) }()
			testdev.OK(w, bad.Discard(w.ctx, 0, bad.Len()))
			if why == "truncated" {
				bad = testdev.Must(tracker.RegisterFile[uint32](w.tr, f, 0, mib/4, tracker.ReadOnly()))(w)
				testdev.OK(w, f.Truncate(0))
			}
			for i, b := range good {
				w.on(i, lasting("a", ms, update(b)))
			}
			w.wait()
			g := w.rt.NewGroup()
			for range 4 {
				for range 8 {
					testdev.Must(g.Submit(w.ctx, lasting("a", ms, write(w.blocks(1, 4)[0]), read(bad))))(w)
				}
				for range 4 {
					for _, b := range good {
						w.submit(lasting("a", ms, update(b)))
					}
				}
				w.wait()
			}
			if g.Wait(w.ctx) == nil {
				w.Errorf("%s bytes were read", why)
			}
			if down := w.sim(0).Counters().Downloaded + w.sim(1).Counters().Downloaded; down > 0 {
				w.Errorf("%s: %d B of other data left their devices", why, down)
			}
		})
	}
}

// nearest places a task where most of its bytes are.
type nearest struct{}

func (nearest) Place(c task.Choice) (best int) {
	for i, d := range c.Candidates {
		if d.Resident > c.Candidates[best].Resident {
			best = i
		}
	}
	return best
}

func TestATaskLeavesADeviceWhoseRoomALeaseTakes(t *testing.T) {
	w := simWorld(t, 2, task.Config{Policy: policyFunc(func(task.Choice) int { return 0 })}, tracker.Budget(mib))
	bs := w.blocks(2, 600<<10)
	defer w.lease(w.mems[0], bs[0].Read(0, bs[0].Len())).Release()
	w.submit(lasting("a", 0, update(bs[1])))
	w.wait()
}

func TestATaskIsPlacedAgainIfADeviceFailsToBuild(t *testing.T) {
	w := simWorld(t, 2, task.Config{Policy: task.FirstFit()})
	w.sim(0).Fail(sim.Fault{Ops: sim.Build})
	if h := w.submit(lasting("a", 0, update(w.blocks(1, 64)[0]))); h.Wait(w.ctx) != nil || h.Memory() != w.mems[1] {
		t.Errorf("it ended on %v with %v", h.Memory(), h.Err())
	}
}

func TestACopyThatDoesNotFitTheHostRunsOnADevice(t *testing.T) {
	w := newWorldOn(t, tracker.New(tracker.HostBudget(mib)), sims(1), task.Config{}, tracker.Budget(16*mib))
	f, want := w.tempFile(2*mib), bytes.Repeat([]byte{1, 2, 3, 4}, mib/4)
	defer func() { testdev.OK(t, f.Close()) }()
	testdev.Must(f.WriteAt(want, 0))(t)
	b := testdev.Must(tracker.RegisterFile[byte](w.tr, f, 0, 2*mib))(t)
	w.submit(task.Copy(b.Write(mib, 2*mib), b.Read(0, mib)))
	testdev.OK(t, b.Unregister(w.ctx))
	w.wait()
	equal(w, testdev.Must(os.ReadFile(f.Name()))(t)[mib:], want)
}

func TestSubmitAcceptsWhatAnAcquireGrantsBetweenHolds(t *testing.T) {
	const block = 64 << 10
	w := newWorld(t, []device.Device{sim.New(sim.Config{Granularity: 2 * mib})}, task.Config{}, tracker.Budget(16*mib))
	var holds []*tracker.Hold
	for _, b := range w.blocks(256, block) {
		holds = append(holds, testdev.Must(w.mems[0].Hold(w.ctx, b.Read(0, b.Len()), 0))(t))
	}
	for i, h := range holds {
		if i%4 != 0 {
			testdev.OK(t, h.Release(w.ctx, tracker.Drop))
		}
	}
	var args []task.Arg
	for _, b := range w.blocks(64, block) {
		args = append(args, update(b))
	}
	if room := w.mems[0].Room(); room >= 4*mib {
		t.Fatalf("the holds leave %d B in one piece", room)
	}
	w.submit(lasting("a", 0, args...))
	w.wait()
}
