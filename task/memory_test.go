package task_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/residency/residency/device"
	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/internal/testdev"
	"github.com/residency/residency/task"
	"github.com/residency/residency/tracker"
)

// Placement counts memory.

// loopOver makes twenty passes over weights, and may wait after each.
func (w *world) loopOver(weights []*tracker.Buffer[uint32], x *tracker.Buffer[uint32], kernel time.Duration, waits bool) {
	for range 20 {
		for _, b := range weights {
			w.submit(lasting("a", kernel, update(x), read(b)))
		}
		if waits {
			w.wait()
		}
	}
	w.wait()
}

func TestALoopThatFitsTheDevicesTogetherStaysThere(t *testing.T) {
	const layer = 16 * tileBytes
	for seed := range *seeds {
		rng := rand.New(rand.NewPCG(seed, 3))
		devices, each, layers, state, kernel, waits, junk := 2, 15, 24, 256, 100*us, false, false
		if seed > 0 {
			devices, each, state, kernel = 2+rng.IntN(3), 6+rng.IntN(20), 256<<rng.IntN(8), 100*us<<rng.IntN(6)
			layers, waits, junk = each+1+rng.IntN((devices-1)*(each-2)-1), rng.IntN(2) == 0, rng.IntN(3) == 0
		}
		t.Run(fmt.Sprint(devices, each, layers, state, kernel, waits, junk), func(t *testing.T) {
			m := machine{slowness: slices.Repeat(oneDevice, devices), link: linkFor(layer, ms), budget: int64(each*layer + state)}
			m.run(t, func(w *world) {
				for i := 0; junk && i < devices*each; i++ {
					w.on(i, lasting("b", us, update(w.blocks(1, layer)[0])))
				}
				w.wait()
				x, weights := w.blocks(1, state)[0], make([]*tracker.Buffer[uint32], layers)
				for i := range weights {
					weights[i] = register(w, make([]uint32, layer/4), tracker.Label("weights"))
				}
				w.loopOver(weights, x, kernel, waits)
				var uploaded int64
				for _, m := range w.mems {
					uploaded += m.LabelStats()["weights"].Uploaded
				}
				limit := 1.15
				if junk { // it takes a pass to learn that those bytes are not used again
					limit = 3
				}
				atMost(w, "uploads against the weights", uploaded, int64(layers*layer), limit)
			})
		})
	}
}

func TestACopyRunsWhereItsResultIsNeeded(t *testing.T) {
	const row = 1024
	gather := func(w *world, table, rows *tracker.Buffer[uint32]) {
		for i := range 16 {
			w.submit(task.Copy(rows.Write(i*row, (i+1)*row), table.Read(3*i*row, (3*i+1)*row)))
			time.Sleep(100 * us)
		}
	}
	for _, devices := range [][]float64{oneDevice, twoDevices} {
		machine{slowness: devices}.run(t, func(w *world) {
			table, rows := register(w, ramp[uint32](64*row, 1)), register(w, make([]uint32, 16*row))
			for range 10 {
				gather(w, table, rows)
				w.on(1, lasting("a", ms, update(rows)))
			}
			w.wait()
			w.moved(16*4*row, 0)
			gather(w, table, rows)
			equal(w, contents(w, rows)[row:], ramp[uint32](64*row, 1)[3*row:4*row])
			w.moved(16*4*row, 0)
		})
	}
}

func TestACopyThatNobodyWaitsForRuns(t *testing.T) {
	w := simWorld(t, 1, task.Config{})
	bs := w.blocks(2, 64)
	h := w.submit(task.Copy(bs[0].Write(0, 16), bs[1].Read(0, 16)))
	w.eventually("its end", func() bool { return h.State() == task.Done })
	w.moved(0, 0)
}

func TestFillSetsItsElementsAndMovesNothing(t *testing.T) {
	type point struct{ X, Y, Z float32 }
	onBackends(t, func(t *testing.T, devices []device.Device) {
		w := newWorld(t, devices, task.Config{})
		for _, m := range append(w.mems[:1:1], w.tr.Host()) {
			for _, value := range []point{{}, {1, -2, 0.1}} {
				for _, n := range []int{0, 1, 2, 1000} {
					b, want := register(w, slices.Repeat([]point{{X: 9}}, n+10)), slices.Repeat([]point{{X: 9}}, n+10)
					fill := task.Fill(b, 3, 3+n, value)
					fill.On = []*tracker.Memory{m}
					w.submit(fill)
					copy(want[3:], slices.Repeat([]point{value}, n))
					equal(w, contents(w, b), want)
				}
			}
		}
		x := register(w, make([]uint32, 64))
		w.submit(task.Fill(x, 0, 64, 5))
		w.on(1, kernel("blend", 32, task.Data(x.ReadWrite(0, 32)), task.Data(x.Read(32, 64)), word(2)))
		equal(w, contents(w, x)[31:], []uint32{15, 5})
		if up := w.mems[0].Stats().Uploaded + w.mems[1].Stats().Uploaded; up != 0 {
			t.Errorf("%d B were uploaded", up)
		}
		_, err := w.rt.Submit(w.ctx, task.Fill(x, 0, 65, 5))
		testdev.Is(t, "a fill past the end", err, tracker.ErrRange)
	})
}

// A fill of a value whose bytes differ is several commands.
func TestAFillThatFailsLeavesItsBytesUnchangedOrLost(t *testing.T) {
	for skip := range 6 {
		for _, late := range []bool{false, true} {
			w := simWorld(t, 1, task.Config{})
			w.lossy = true
			x := register(w, make([]uint32, 64))
			w.on(0, kernel("set", 64, write(x), word(1)))
			w.sim(0).Fail(sim.Fault{Ops: sim.Fill | sim.Local, Skip: skip, Late: late})
			fill := w.on(0, task.Fill(x, 0, 64, 0x0100))
			w.on(0, kernel("check", 1, update(x), word(0)))
			if w.rt.Wait(w.ctx) == nil || fill.Err() == nil {
				t.Fatalf("command %d failed unnoticed", skip)
			}
			l, err := w.tr.Host().Acquire(w.ctx, x.Read(0, 64))
			if untouched := skip == 0 && !late; untouched && (err != nil || x.Slice(l)[5] != 6) || !untouched && !errors.Is(err, tracker.ErrLost) {
				t.Errorf("after command %d failed (late: %v), a read gives %v", skip, late, err)
			}
			l.Release()
		}
	}
}

// BenchmarkSharingInRealTime reports how many of sixty equal tasks the busiest of three devices gets.
func BenchmarkSharingInRealTime(b *testing.B) {
	busiest := 0
	for b.Loop() {
		busiest = max(busiest, slices.Max(shareInRealTime(b)))
	}
	b.ReportMetric(float64(busiest), "tasks")
}

func shareInRealTime(b *testing.B) []int {
	ctx, tr := b.Context(), tracker.New()
	for range 3 {
		testdev.Must(tr.Attach(sim.New(sim.Config{Timing: &sim.Timing{Kernel: func(string, *device.Call) time.Duration { return 5 * ms }}})))(b)
	}
	rt := testdev.Must(task.New(tr, task.Config{}))(b)
	scalar := testdev.Must(tracker.Allocate[uint32](tr, 1))(b)
	testdev.Must(rt.Submit(ctx, lasting("a", 0, write(scalar))))(b)
	var all []*task.Handle
	for range 60 {
		all = append(all, testdev.Must(rt.Submit(ctx, lasting("b", 0, write(testdev.Must(tracker.Allocate[uint32](tr, 1))(b)), read(scalar))))(b))
	}
	testdev.OK(b, rt.Close(ctx))
	counts := make([]int, 3)
	for _, h := range all {
		counts[slices.Index(tr.Memories(), h.Memory())]++
	}
	testdev.OK(b, tr.Close(ctx))
	return counts
}
