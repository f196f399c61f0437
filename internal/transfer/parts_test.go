package transfer

import (
	"context"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"

	"github.com/residency/residency/device"
	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/internal/testdev"
)

func TestScatteredRowsCrossInAFewCopies(t *testing.T) {
	everywhere(t, func(r *rig) {
		for _, pinned := range []bool{false, true} {
			r.roundTrip(r.rows(600, 4096, 4096, pinned), 5)
			r.roundTrip(shuffled(r.rows(5000, 100, 256, pinned)), 1)
			r.roundTrip(r.rows(minRun, 10, 10, pinned), 1)
		}
	})
}

func TestPartsOfManySlicesAndAllocationsAreGrouped(t *testing.T) {
	everywhere(t, func(r *rig) {
		var parts []Part
		for range 3 {
			rows := r.rows(100, 64, 64, false)
			for i := range rows {
				rows[i].Host, rows[i].Rect.Src = r.host(65+int64(i), false), 1
			}
			parts = append(parts, rows...)
		}
		r.roundTrip(shuffled(parts), 3)
	})
}

func TestNarrowRowsArePackedOnTheHost(t *testing.T) {
	everywhere(t, func(r *rig) {
		for _, width := range []int64{1, 2, 3, 4, 8, 16, 100} {
			r.roundTrip(r.column(1000, width, width+5, false), 1)
		}
		r.roundTrip(r.column(1<<16, 8, 24, false), 4)
	})
}

// A spy is a device that notes the copies on its new queues, and does not make them.
type spy struct {
	device.Device
	mu     sync.Mutex // guards copies
	copies []device.Copy
}

type spyQueue struct {
	device.Queue
	*spy
}

func (s *spy) NewQueue(device.QueueConfig) (device.Queue, error) { return spyQueue{s.Queue(), s}, nil }

func (q spyQueue) Close() error { return nil }

func (q spyQueue) Copy(c device.Copy) (device.Event, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.copies = append(q.copies, c)
	return nil, nil
}

func TestOnlyWhatGainsIsPacked(t *testing.T) {
	inOrder := func(r *rig) []Part {
		parts := r.rows(100, 4096, 4096, true)
		for i := range parts {
			parts[i].Rect.Src = 4096 * int64(i)
		}
		return parts
	}
	apart := func(r *rig) []Part {
		parts := r.rows(600, 4096, 4096, false)
		for i := range parts {
			parts[i].Rect.Width -= 1 + int64(i%2)
		}
		return parts
	}
	for name, c := range map[string]struct {
		pinning device.Pinning
		parts   func(*rig) []Part
		direct  int // copies that name the caller's slice; with none, no copy is a rectangle
	}{
		"a column":               {device.PinHost, func(r *rig) []Part { return r.column(1<<18, 8, 16, false) }, 0},
		"a column, no pinning":   {device.PinNone, func(r *rig) []Part { return r.column(1<<12, 8, 16, false) }, 1},
		"a pinned column":        {device.PinHost, func(r *rig) []Part { return r.column(1<<12, 8, 16, true) }, 1},
		"wide rows":              {device.PinHost, func(r *rig) []Part { return r.column(100, 4096, 5000, false) }, 1},
		"large":                  {device.PinHost, func(r *rig) []Part { return r.rows(1, minStaged, minStaged, false) }, 0},
		"large, no pinning":      {device.PinNone, func(r *rig) []Part { return r.rows(1, minStaged, minStaged, false) }, 1},
		"long pinned rows":       {device.PinHost, func(r *rig) []Part { return r.rows(8, 256<<10, 256<<10, true) }, 8},
		"rows that cannot merge": {device.PinHost, apart, 600},
		"rows that are together": {device.PinHost, inOrder, 1},
	} {
		t.Run(name, func(t *testing.T) {
			dev := &spy{Device: sim.New(sim.Config{Pinning: c.pinning})}
			r := newRig(t, dev, DefaultStaging, true)
			parts := c.parts(r)
			testdev.OK(t, r.Upload(context.Background(), parts, 0))
			testdev.OK(t, r.Download(context.Background(), reversed(parts), 0))
			testdev.OK(t, r.Shed(t.Context())) // waits for a stage that was not returned
			direct := 0
			for _, made := range dev.copies {
				host := made.Src.Host
				if host == nil {
					host = made.Dst.Host
				}
				if &host[0] == &parts[0].Host.Bytes[0] {
					direct++
				} else if made.Rows > 1 {
					t.Errorf("a packed copy has %d rows", made.Rows)
				}
			}
			if direct != 2*c.direct || len(dev.copies) == 0 {
				t.Errorf("%d of %d copies were direct, want %d", direct, len(dev.copies), 2*c.direct)
			}
		})
	}
}

// randomRects returns rects that are disjoint at both ends, and often adjacent or alike.
func randomRects(rng *rand.Rand, n int, scale int64) (rects []Rect, size int64) {
	var dst, src int64
	gap := func() int64 { return []int64{0, 0, 0, 8, 13}[rng.IntN(5)] }
	for range n {
		r := Rect{Width: []int64{0, 8, 8, 8, 16, scale}[rng.IntN(6)], Rows: []int64{1, 1, 1, 2, 70}[rng.IntN(5)]}
		r.Dst, r.Src, r.DstPitch, r.SrcPitch = dst, src, r.Width+gap(), r.Width+gap()
		rects = append(rects, r)
		dst, src = dst+r.Rows*r.DstPitch+gap(), src+r.Rows*r.SrcPitch+gap()
	}
	return rects, max(dst, src) + 1
}

func TestRandomPartsTouchExactlyTheirBytes(t *testing.T) {
	everywhere(t, func(r *rig) {
		for seed := range uint64(20) {
			rng := rand.New(rand.NewPCG(seed, 0))
			scale := int64(100)
			if seed == 0 {
				scale = 20_000 // enough for pinned stages, and for parts larger than a piece
			}
			var parts []Part
			for range 1 + seed%2 {
				rects, size := randomRects(rng, 60>>(seed%6), scale)
				mem, hosts := r.alloc(noise(size+1)), []Host{r.host(size, false), r.host(size+2, seed%4 == 3)}
				for _, rect := range rects {
					parts = append(parts, Part{Mem: mem, Host: hosts[rng.IntN(8)/7], Rect: rect})
				}
			}
			r.roundTrip(shuffled(parts), int64(len(parts))+32)
		}
	})
}

func TestAFailedCopyIsReportedAndFreesItsStages(t *testing.T) {
	for _, pinning := range []device.Pinning{device.PinNone, device.PinHost} {
		for _, fault := range []sim.Fault{{}, {Late: true}, {Skip: 2}, {Skip: 2, Late: true}} {
			r := simRig(t, pinning)
			parts := r.rows(600, 4096, 4096, false)
			testdev.OK(t, r.Upload(context.Background(), parts, 0))
			before := slices.Clone(parts[0].Host.Bytes)
			fault.Ops = sim.Download
			r.sim.Fail(fault)
			testdev.Is(t, "download", r.Download(context.Background(), reversed(parts), 0), sim.ErrInjected)
			testdev.Same(t, parts[0].Host.Bytes, before) // a failed piece is not unpacked
			fault.Ops = sim.Upload
			r.sim.Fail(fault)
			testdev.Is(t, "upload", r.Upload(context.Background(), parts, 0), sim.ErrInjected)
			testdev.OK(t, r.Shed(t.Context()))
			r.roundTrip(parts, 5)
		}
	}
}

func TestPackingReportsThatThereIsNoQueue(t *testing.T) {
	r := simRig(t, device.PinNone)
	parts := r.rows(10, 8, 8, false)
	r.sim.Fail(sim.Fault{Ops: sim.NewQueue})
	testdev.Is(t, "upload", r.Upload(context.Background(), parts, 0), sim.ErrInjected)
	r.roundTrip(parts, 1)
}

func TestASmallGatherNeitherWaitsForAStageNorMakesOne(t *testing.T) {
	r := newRig(t, sim.New(sim.Config{Pinning: device.PinHost}), stageSize, true)
	small, large := r.rows(10, 8, 8, false), reversed(r.rows(1, minStaged, minStaged, false))
	r.roundTrip(small, 1)
	if pinned := r.sim.Counters().Pinned; pinned != 0 {
		t.Errorf("%d B are pinned", pinned)
	}
	gate, done := r.sim.Stall(sim.Download), make(chan error)
	go func() { done <- r.Download(context.Background(), large, 0) }()
	<-gate.Reached()
	r.atMost(3, func() error { return r.Upload(context.Background(), small, 0) }) // one, and the download's two halves
	gate.Resume()
	testdev.OK(t, <-done)
}

func TestMoreGathersAtOnceThanThereAreQueues(t *testing.T) {
	r := simRig(t, device.PinNone)
	var wg sync.WaitGroup
	for range 2 * maxQueues {
		parts := r.column(1<<15, 8, 9, false)
		wg.Go(func() { r.roundTrip(parts, 1<<10) }) // the count includes the others' copies
	}
	wg.Wait()
}

func TestOneSmallCopyAllocatesNothing(t *testing.T) {
	dev := &spy{Device: sim.New(sim.Config{Pinning: device.PinHost})}
	r := newRig(t, dev, DefaultStaging, true)
	r.Warm(stageSize)
	mem, host := r.alloc(noise(8192)), r.host(4096, false)
	if n := testing.AllocsPerRun(100, func() {
		dev.copies = dev.copies[:0]
		rects := []Rect{{Width: 4096, Rows: 1}}
		parts := []Part{{Mem: mem, Host: host, Rect: rects[0]}}
		testdev.OK(t, r.Upload(context.Background(), parts, 0))
		testdev.OK(t, r.Download(context.Background(), parts, 0))
		testdev.OK(t, r.Copy(mem, mem, rects))
	}); n != 0 {
		t.Errorf("%v allocations", n)
	}
}
