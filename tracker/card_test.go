package tracker_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/residency/residency/device"
	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/internal/testdev"
	"github.com/residency/residency/tracker"
)

// These tests hold the budget to what the card really loses.

// The sizes are NVIDIA's divided by 16: units of 2 MiB, in a budget of 256 MiB.
const (
	unit       = 128 * kib
	cardBudget = 128 * unit
)

func cardWorld(t *testing.T, opts ...tracker.MemoryOption) *world {
	t.Helper()
	return simWorldOf(t, 1, sim.Config{Align: 32, Granularity: unit}, opts...)
}

var awkwardSizes = []int{1028 * kib / 16, 3 * mib / 16, 300 * kib / 16, 17*unit + 32, 4 * kib}

// A filler puts size more bytes on m to stay, and reports whether they fitted.
type filler func(w *world, m *tracker.Memory, size int) bool

func (w *world) fitted(err error) bool {
	w.Helper()
	if !errors.Is(err, tracker.ErrOutOfMemory) {
		w.ok(err)
	}
	return err == nil
}

func (w *world) zeros(size int) *tracker.Buffer[byte] {
	w.Helper()
	b, err := tracker.Allocate[byte](w.tr, size)
	w.ok(err)
	return b
}

var fillers = map[string]filler{
	"leases": func(w *world, m *tracker.Memory, size int) bool {
		l, err := m.Acquire(w.ctx, w.zeros(size).Read(0, size).Try())
		w.Cleanup(l.Release)
		return w.fitted(err)
	},
	"holds": func(w *world, m *tracker.Memory, size int) bool {
		_, err := m.Hold(w.ctx, w.zeros(size).Read(0, size))
		return w.fitted(err)
	},
	"blocks": func(w *world, m *tracker.Memory, size int) bool {
		b, err := m.Alloc(w.ctx, int64(size))
		if err == nil {
			w.Cleanup(func() { w.ok(b.Free()) })
			ev, err := m.Device().Queue().Fill(device.Fill{Mem: b.Mem(), Offset: b.Offset(), Size: b.Size()})
			w.ok(err)
			w.ok(ev.Wait(w.ctx)) // some drivers allocate at first use
		}
		return w.fitted(err)
	},
}

// checkFilling fills a budget, and compares it with what free says the card has lost.
func checkFilling(w *world, fill filler, size int, budget int64, free func() int64) {
	before, data := free(), int64(0)
	for fill(w, w.d[0], size) {
		data += int64(size)
	}
	lost := before - free()
	if w.Logf("the card lost %d KiB, for %d KiB of data", lost/kib, data/kib); lost > budget || data < budget*85/100 {
		w.Errorf("that does not suit a budget of %d KiB", budget/kib)
	}
}

func TestBudgetIsWhatTheCardLoses(t *testing.T) {
	for name, fill := range fillers {
		for _, size := range awkwardSizes {
			t.Run(fmt.Sprint(name, "/", size), func(t *testing.T) {
				w := cardWorld(t, tracker.Budget(cardBudget))
				checkFilling(w, fill, size, cardBudget, func() int64 { return -w.sims[0].Counters().Peak })
			})
		}
	}
}

// OpenCL cannot report free memory, so CUDA's gauge serves for both.
func TestBudgetIsWhatARealCardLoses(t *testing.T) {
	cuda := testdev.CUDA(t, 1)[0]
	free := func() int64 { return testdev.Must(cuda.Info().Gauge.Available())(t) }
	for _, dev := range []device.Device{cuda, testdev.OpenCL(t, 1)[0]} {
		// A driver takes memory of its own at its first fill.
		t.Run("warm-up", func(t *testing.T) {
			w := newWorld(t, []device.Device{dev})
			w.touch(w.d[0], w.zeros(mib).Read(0, mib))
		})
		for name, fill := range fillers {
			for _, size := range []int{1028 * kib, 3 * mib, 300 * kib} {
				t.Run(fmt.Sprint(dev.Info().Backend, "/", name, "/", size), func(t *testing.T) {
					before := free()
					w := newWorld(t, []device.Device{dev}, tracker.Budget(256*mib), tracker.Staging(0))
					t.Logf("attaching took %d KiB", (before-free())/kib)
					checkFilling(w, fill, size, 256*mib, free)
				})
			}
		}
	}
}

func TestSetOfExactlyTheBudgetFitsInUnits(t *testing.T) {
	for _, budget := range []int64{cardBudget, cardBudget + 4*kib, unit, 8 * kib} {
		for _, noCache := range []bool{false, true} {
			opts := []tracker.MemoryOption{tracker.Budget(budget)}
			if noCache {
				opts = append(opts, tracker.NoCache())
			}
			// A subtest each, as a world's deadline runs until its test ends.
			t.Run(fmt.Sprintf("%d/nocache=%t", budget, noCache), func(t *testing.T) { fillWithSets(cardWorld(t, opts...), budget) })
		}
	}
}

func fillWithSets(w *world, budget int64) {
	random := rand.New(rand.NewPCG(1, uint64(budget)))
	m := w.d[0]
	var earlier []*buffer
	for round := range 4 {
		// Half of the last set is resident, scattered among other replicas.
		bufs, left := earlier[:len(earlier)/2:len(earlier)/2], m.Room()
		for _, b := range bufs {
			left -= int64(b.Len())
		}
		for left > 0 {
			size := min(left, 32*(1+random.Int64N(budget/32/8)))
			bufs, left = append(bufs, w.register(int(size))), left-size
		}
		var as []tracker.Access
		for _, b := range bufs {
			as = append(as, b.ReadWrite(0, b.Len()))
		}
		ls, err := m.AcquireAll(w.ctx, as...)
		w.ok(err)
		for i, b := range bufs {
			w.same(w.peek(m, b, ls[i], 0, int64(b.Len())), b.want)
			w.store(m, b, ls[i], 0, b.Len(), byte(round))
		}
		ls.Release()
		if round == 1 {
			w.hold(m, w.register(int(budget/16)).Read(0, int(budget/16)))
		}
		earlier = bufs
	}
	if peak := w.sims[0].Counters().Peak; peak >= budget+unit || m.Stats().Peak > budget {
		w.Errorf("a budget of %d B took %d B, and reports %d", budget, peak, m.Stats().Peak)
	}
}

func TestSmallHoldsLeaveTheRestOfTheBudget(t *testing.T) {
	w := cardWorld(t, tracker.Budget(cardBudget))
	m := w.d[0]
	for i := range 400 {
		w.touch(m, w.zeros(unit/2).Read(0, unit/2))
		if i%10 == 0 {
			w.hold(m, w.zeros(kib).Read(0, kib))
		}
	}
	w.equal("the room", m.Room(), cardBudget-unit)
	w.touch(m, w.zeros(cardBudget-unit).Read(0, cardBudget-unit))
}

func TestScratchFitsBesideALeaseInOneArena(t *testing.T) {
	w := cardWorld(t, tracker.Budget(4*unit))
	l := w.acquire(w.d[0], w.zeros(unit/2).Read(0, unit/2))
	defer l.Release()
	block, err := w.d[0].Alloc(w.ctx, 3*unit)
	w.ok(err)
	w.ok(block.Free())
}

func TestMirroredPinCostsWholeUnits(t *testing.T) {
	w := simWorldOf(t, 1, sim.Config{Granularity: unit, Pinning: device.PinMirrored}, tracker.Budget(4*unit), tracker.Staging(0))
	for w.fitted(w.d[0].Pin(w.ctx, w.register(unit+1).Buffer)) {
		continue
	}
	w.equal("the card's peak", w.sims[0].Counters().Peak, 4*unit)
}

func TestAdoptedBlockIsChargedOnce(t *testing.T) {
	w := simWorld(t, tracker.Budget(mib+kib))
	m, b, other := w.d[0], w.register(mib), w.register(mib)
	block, err := m.Alloc(w.ctx, mib)
	w.ok(err)
	h, err := m.Adopt(w.ctx, b.Read(0, mib), block.Mem(), block.Offset())
	w.ok(err)
	w.update(m, b, 0, mib, 1)
	for range 2 { // freeing the block changes nothing until the adoption ends
		if s := m.Stats(); m.Room() != kib || s.Held+s.Locked != mib || s.Free != kib {
			t.Fatalf("room for %d B: %+v", m.Room(), s.Usage)
		}
		_ = w.refuses(m, other.Write(0, mib), tracker.ErrOutOfMemory)
		_ = block.Free()
	}
	w.ok(h.Release(w.ctx))
	w.same(b.xs, b.want)
	held := w.hold(m, other.Read(0, mib))
	_, err = m.Adopt(w.ctx, b.Read(0, kib), held.Mem(), held.Offset())
	w.is(err, tracker.ErrOverlap)
}

func TestOverlappingReadsCountOnce(t *testing.T) {
	for _, second := range [][2]int{{0, 384 * kib}, {128 * kib, 896 * kib}, {0, 768 * kib}} {
		w := simWorld(t, tracker.Budget(mib))
		b := w.register(mib)
		ls, err := w.d[0].AcquireAll(w.ctx, b.Read(0, 768*kib), b.Read(second[0], second[1]).Unaligned())
		w.ok(err)
		w.same(w.peek(w.d[0], b, ls[0], 0, ls[0].Size()), b.want[:768*kib])
		w.same(w.peek(w.d[0], b, ls[1], 0, ls[1].Size()), b.want[second[0]:second[1]])
		ls.Release()
	}
}

func TestLargestAllocationNeedNotBeAligned(t *testing.T) {
	w := simWorldOf(t, 1, sim.Config{MaxAlloc: 1_000_000, Align: 128})
	b := w.register(1_000_000)
	_ = w.refuses(w.d[0], b.Read(0, 1_000_000), tracker.ErrOutOfMemory)
	_, err := w.d[0].Alloc(w.ctx, 1_000_000)
	w.is(err, tracker.ErrOutOfMemory)
	_, err = w.d[0].Hold(w.ctx, b.Read(0, 1_000_000))
	w.is(err, tracker.ErrOutOfMemory)
	w.read(w.d[0], b, 0, 999_936)
}

// crowdedWorld has a device of 32 MiB, of which another program has 22 until leave
// is called.
func crowdedWorld(t *testing.T) (w *world, leave func()) {
	w = simWorldOf(t, 1, sim.Config{Capacity: 32 * mib})
	foreign, err := w.sims[0].Alloc(device.Allocation{Size: 22 * mib})
	w.ok(err)
	return w, func() { w.ok(w.sims[0].Free(foreign)) }
}

func TestFailedSetKeepsNothing(t *testing.T) {
	w, leave := crowdedWorld(t)
	defer leave()
	var as []tracker.Access
	for range 16 {
		as = append(as, w.register(mib).Read(0, mib))
	}
	w.is(w.toucher(w.d[0], as...).wait(), tracker.ErrOutOfMemory)
	w.sims[0].Fail(sim.Fault{Ops: sim.Upload})
	w.is(w.toucher(w.d[0], as[0]).wait(), sim.ErrInjected)
	w.ok(w.d[0].Trim(w.ctx))
	w.equal("allocated bytes", w.sims[0].Counters().Allocated, 22*mib)
}

func TestFailedSetTakesBackItsGrowth(t *testing.T) {
	const n = 64 * kib
	for name, ends := range map[string]func(i int) (lo, hi int){
		"up":   func(i int) (int, int) { return 0, (4 + i) * n },
		"down": func(i int) (int, int) { return (12 - i) * n, 16 * n },
	} {
		t.Run(name, func(t *testing.T) {
			w := simWorld(t)
			m, b := w.d[0], w.register(16*n)
			for i := range 2 { // the second gets headroom
				lo, hi := ends(i)
				w.update(m, b, lo, hi, 1)
			}
			w.ok(m.Trim(w.ctx))
			before := m.Stats().Idle
			lo, hi := ends(2)
			w.sims[0].Fail(sim.Fault{Ops: sim.Upload})
			w.is(w.toucher(m, b.Read(lo, hi)).wait(), sim.ErrInjected)
			w.equal("idle bytes", m.Stats().Idle, before)
			w.moves(n, 0, func() { w.read(m, b, lo, hi) })
			w.equal("idle bytes", m.Stats().Idle, before+n)
		})
	}
}

func TestRequestThatOthersLeaveNoRoomForKeepsTheCache(t *testing.T) {
	for _, budget := range []int64{31 * mib, 16 * mib} {
		w, leave := crowdedWorld(t)
		m, cached, big := w.d[0], w.register(8*mib), w.register(12*mib)
		w.ok(m.SetBudget(w.ctx, budget))
		w.read(m, cached, 0, 8*mib)
		var e *tracker.OutOfMemoryError
		err := w.refuses(m, big.Read(0, 12*mib).Try(), tracker.ErrOutOfMemory)
		if !errors.As(err, &e) || e.Err == nil || !strings.Contains(err.Error(), fmt.Sprint(22*mib)) {
			t.Errorf("%v does not say what others have", err)
		}
		_, err = m.Alloc(w.ctx, 12*mib)
		w.is(err, tracker.ErrOutOfMemory)
		w.equal("evictions", m.Stats().Evictions, 0)
		w.equal("the room", m.Room(), 10*mib)

		// This one fits the card, but not beside a lease.
		l := w.acquire(m, big.Read(0, 2*mib))
		_ = w.refuses(m, big.Read(3*mib, 12*mib).Try(), tracker.ErrOutOfMemory)
		w.equal("evictions", m.Stats().Evictions, 0)
		l.Release()

		leave()
		w.equal("the room", m.Room(), budget)
		w.read(m, big, 0, 12*mib)
	}
}

func TestOutOfHostMemoryNamesItsCause(t *testing.T) {
	w := simWorldOf(t, 1, sim.Config{Pinning: device.PinHost}, tracker.Staging(0))
	w.sims[0].Fail(sim.Fault{Ops: sim.Pin, Err: device.ErrOutOfMemory})
	_, huge := w.h.Acquire(w.ctx, w.zeros(1<<55).Read(0, 1))
	for _, err := range []error{w.d[0].Pin(w.ctx, w.register(kib).Buffer), huge} {
		w.is(err, tracker.ErrOutOfMemory)
		if strings.Contains(err.Error(), "device memory") || !strings.Contains(err.Error(), "host memory") {
			t.Errorf("got %q", err)
		}
	}
}

func TestPrefetchedBytesDoNotKeepASetWaiting(t *testing.T) {
	w := cardWorld(t, tracker.Budget(4*unit))
	m, small, ahead, big := w.d[0], w.register(kib), w.register(kib), w.register(4*unit-2*kib)
	w.read(m, small, 0, kib)
	w.ok(m.Prefetch(w.ctx, ahead.Read(0, kib)))
	tracker.AwaitJobs(w.tr)
	ls, err := m.AcquireAll(w.ctx, small.Read(0, kib).Try(), big.Read(0, big.Len()))
	w.ok(err)
	ls.Release()
}

func TestAGrownRangeTakesOnlyItsOwnSizeOfACrowdedCard(t *testing.T) {
	w, leave := crowdedWorld(t)
	defer leave()
	b := w.register(16 * mib)
	w.read(w.d[0], b, 0, 9*mib)
	w.read(w.d[0], b, mib, 10*mib+mib/2)
}
