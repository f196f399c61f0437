package task_test

import (
	"context"
	"errors"
	"math/bits"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/residency/residency/device"
	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/internal/testdev"
	"github.com/residency/residency/task"
	"github.com/residency/residency/tracker"
)

// briefly returns a context that ends while a test keeps something stalled.
func (w *world) briefly() context.Context {
	ctx, cancel := context.WithTimeout(w.ctx, 5*time.Millisecond)
	w.Cleanup(cancel)
	return ctx
}

func TestWaitsEndWithTheirContext(t *testing.T) {
	w := simWorld(t, 1, task.Config{Limit: 2})
	gate := w.stall(0, sim.Launch)
	x := register(w, make([]uint32, 1))
	count := kernel("check", 1, update(x), word(0))
	h := w.submit(count)
	w.submit(count)
	_, err := w.rt.Submit(w.briefly(), count)
	testdev.Is(t, "a full queue", err, context.DeadlineExceeded)
	testdev.Is(t, "Handle.Wait", h.Wait(w.briefly()), context.DeadlineExceeded)
	testdev.Is(t, "Wait", w.rt.Wait(w.briefly()), context.DeadlineExceeded)
	testdev.Is(t, "Close", w.rt.Close(w.briefly()), context.DeadlineExceeded)
	gate.Resume()
	w.submit(count)
	testdev.OK(t, w.rt.Close(w.ctx))
	_, err = w.rt.Submit(w.ctx, count)
	testdev.Is(t, "after Close", err, task.ErrClosed)
	equal(w, contents(w, x), []uint32{3})
}

type buildCounter struct {
	device.Device
	builds atomic.Int32
}

func (d *buildCounter) Build(s device.Source) (device.Program, error) {
	d.builds.Add(1)
	return d.Device.Build(s)
}

func TestConcurrentUsersShareOneBuild(t *testing.T) {
	s := sim.New(sim.Config{})
	d := &buildCounter{Device: s}
	w := newWorld(t, []device.Device{d}, task.Config{Limit: 16})
	x := register(w, make([]uint32, 1))
	count := kernel("check", 1, update(x), word(0))
	gate := s.Block(sim.Build)
	defer gate.Resume()
	_, err := w.rt.Submit(w.briefly(), count)
	testdev.Is(t, "the first user", err, context.DeadlineExceeded)
	var users sync.WaitGroup
	for range 8 {
		users.Go(func() {
			for range 100 {
				if _, err := w.rt.Submit(w.ctx, count); err != nil {
					t.Error(err)
				}
			}
		})
	}
	gate.Resume()
	users.Wait()
	w.wait()
	equal(w, []uint32{contents(w, x)[0], uint32(d.builds.Load())}, []uint32{800, 1})
}

func TestNewCleansUpAfterAFailure(t *testing.T) {
	w := simWorld(t, 1, task.Config{})
	w.sim(0).Fail(sim.Fault{Ops: sim.NewQueue, Skip: 2})
	_, err := task.New(w.tr, task.Config{})
	testdev.Is(t, "New", err, sim.ErrInjected)
}

func TestMemoryStaysFlat(t *testing.T) {
	w := simWorld(t, 1, task.Config{Limit: 64})
	x := register(w, make([]uint32, 1<<15))
	step := task.Task{Args: make([]task.Arg, 1), After: []*task.Handle{w.submit(task.Task{})}}
	first := step.After[0]
	run := func(n int) int64 {
		for i := range n {
			step.Args[0] = task.Data(x.ReadWrite(0, 1+i%4))
			step.After[0] = w.submit(step)
		}
		w.wait()
		var m runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&m)
		return int64(m.HeapAlloc)
	}
	if before, after := run(1000), run(30000); after-before > 512<<10 {
		t.Errorf("the heap grew from %d to %d bytes", before, after)
	}
	runtime.KeepAlive(first)
}

type policyFunc func(task.Choice) int

func (f policyFunc) Place(c task.Choice) int { return f(c) }

func TestPolicies(t *testing.T) {
	type devices = []task.Candidate
	for name, c := range map[string]struct {
		policy task.Policy
		among  devices
		want   int
	}{
		"bytes beat a short queue":  {task.Locality(), devices{{}, {Resident: 100, Queued: 3}}, 1},
		"a long queue beats bytes":  {task.Locality(), devices{{Resident: 100, Queued: 30}, {}}, 1},
		"a chain stays put":         {task.Locality(), devices{{}, {Producer: true, Queued: 300}}, 1},
		"first fit ignores bytes":   {task.FirstFit(), devices{{Need: 1, Room: 1, Queued: 9}, {Resident: 100, Room: 1}}, 0},
		"first fit skips full ones": {task.FirstFit(), devices{{Need: 1, QueuedNeed: 1, Room: 1}, {Need: 1, Room: 1}}, 1},
	} {
		if got := c.policy.Place(task.Choice{Bytes: 100, Candidates: c.among}); got != c.want {
			t.Errorf("%s: chose %d", name, got)
		}
	}
}

// On a real clock, a pause of the machine would pass for a slow device, and be a reason to leave it.
func TestPlacementFollowsData(t *testing.T) { synctest.Test(t, testPlacementFollowsData) }

func testPlacementFollowsData(t *testing.T) {
	w := simWorld(t, 3, task.Config{})
	x, y := register(w, make([]uint32, 32)), register(w, make([]uint32, 32))
	gate := w.stall(2, sim.Launch)
	w.on(2, kernel("set", 32, write(x), word(1)))
	for i := range 21 {
		if i == 20 { // now only the tracker knows where the bytes are
			gate.Resume()
			w.wait()
		}
		if h := w.submit(kernel("blend", 32, update(y), read(x), word(1))); h.Memory() != w.mems[2] {
			t.Fatalf("task %d left its data", i)
		}
	}
}

func TestLimitsAndPolicyCombine(t *testing.T) {
	var devices []device.Device
	for _, kind := range []device.Kind{device.CPU, device.GPU, device.GPU} {
		devices = append(devices, sim.New(sim.Config{Kind: kind}))
	}
	w := newWorld(t, devices, task.Config{Policy: task.RoundRobin()})
	step := kernel("check", 1, update(register(w, make([]uint32, 1))), word(0))
	step.Kinds = []device.Kind{device.GPU}
	for i := range 6 {
		if h := w.submit(step); h.Memory() != w.mems[1+i%2] {
			t.Errorf("task %d is out of turn", i)
		}
	}
}

func TestAPolicysBadAnswerIsRefused(t *testing.T) {
	w := simWorld(t, 2, task.Config{Policy: policyFunc(func(task.Choice) int { return 2 })})
	if _, err := w.rt.Prefetch(w.ctx, 1); !errors.Is(err, task.ErrInvalid) {
		t.Errorf("got %v", err)
	}
}

func TestManyDevicesAndFarOffsets(t *testing.T) {
	w := simWorld(t, 70, task.Config{Queues: 1})
	x := register(w, make([]uint32, 32))
	testdev.Must(w.rt.Prefetch(w.ctx, 70, x.Read(0, 32)))(t)
	w.wait()
	for i := range w.mems {
		if up := w.sim(i).Counters().Uploaded; up != 128 {
			t.Errorf("device %d got %d bytes", i, up)
		}
	}
	const far = 1 << (bits.UintSize/8 + 22) // 4 GiB in, where an int has 64 bits
	big := testdev.Must(tracker.Allocate[uint32](w.tr, far+32))(t)
	gate := w.stall(0, sim.Launch)
	w.on(0, kernel("set", 32, task.Data(big.Write(0, 32)), word(1)))
	testdev.OK(t, w.on(69, kernel("set", 32, task.Data(big.Write(far, far+32)), word(7))).Wait(w.ctx))
	gate.Resume()
	w.on(69, kernel("blend", 32, update(x), task.Data(big.Read(far, far+32)), word(0)))
	w.wait()
	equal(w, contents(w, x), []uint32{7, 8})
	testdev.OK(t, big.Unregister(w.ctx))
}

// A loop over more than fits is where the next uses of queued tasks pay.
func TestEvictionFollowsTheQueue(t *testing.T) {
	const blocks, room, rounds, size = 16, 12, 6, 256
	w := simWorld(t, 2, task.Config{Queues: 1}, tracker.Budget(room*4*size), tracker.NoCache())
	x, other := register(w, make([]uint32, blocks*size)), register(w, make([]uint32, size))
	testdev.OK(t, w.on(1, kernel("check", 1, update(other), word(0))).Wait(w.ctx))
	gate := w.stall(0, sim.Launch)
	for i := range rounds * blocks {
		lo := i % blocks * size
		w.on(0, kernel("check", 1, task.Data(x.ReadWrite(lo, lo+size)), word(0)))
	}
	gate.Resume()
	w.wait()
	c := w.sim(0).Counters()
	if most := int64(blocks+(rounds-1)*(blocks-room+2)) * 4 * size; c.Uploaded > most || c.Peak > room*4*size || c.Frees == 0 {
		t.Errorf("want at most %d bytes uploaded, within the budget; got %+v", most, c)
	}
	if c := w.sim(1).Counters(); c.Frees+c.Downloaded != 0 {
		t.Errorf("the other device was disturbed: %+v", c)
	}
	for i, v := range contents(w, x) {
		if i%size == 0 && v != rounds {
			t.Fatalf("block %d counted %d rounds", i/size, v)
		}
	}
}
