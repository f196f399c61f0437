package tracker_test

import (
	"container/list"
	"context"
	"math"
	"math/rand/v2"
	"runtime"
	"slices"
	"sort"
	"testing"
	"testing/synctest"
	"time"

	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/region"
	"github.com/residency/residency/tracker"
)

// readRows checks some rows of b on m.
func (w *world) readRows(m *tracker.Memory, b *buffer, width int, indexes []int32) {
	w.Helper()
	l := w.acquire(m, b.Rows(width, indexes).Read())
	defer l.Release()
	for i, slot := range l.Slots() {
		w.same(w.peek(m, b, l, int64(slot)*l.Strides()[0], int64(width)), b.want[int(indexes[i])*width:][:width])
	}
}

func (w *world) writeRows(m *tracker.Memory, b *buffer, width int, indexes []int32, v byte) {
	w.Helper()
	l := w.acquire(m, b.Rows(width, indexes).Write())
	defer l.Release()
	for i, slot := range l.Slots() {
		row := b.want[int(indexes[i])*width:][:width]
		for k := range row {
			row[k] = v + byte(indexes[i]) + byte(k)
		}
		w.poke(m, b, l, int64(slot)*l.Strides()[0], row)
	}
}

// spaced returns n indexes, step apart, in descending order.
func spaced(first, n, step int) []int32 {
	indexes := make([]int32, n)
	for i := range indexes {
		indexes[n-1-i] = int32(first + i*step)
	}
	return indexes
}

func TestRowsMoveOnlyWhatIsMissing(t *testing.T) {
	everywhere(t, func(w *world) {
		const width = 256
		m, b := w.d[0], w.register(1000*width)
		w.moves(100*width, 0, func() { w.readRows(m, b, width, append(spaced(0, 100, 6), 0, 6)) })
		w.moves(50*width, 0, func() { w.readRows(m, b, width, spaced(0, 100, 3)) })
		w.moves(0, 0, func() { w.writeRows(m, b, width, spaced(1, 100, 6), 1) })
		w.moves(0, width/2, func() { w.read(w.h, b, 0, width+width/2) })
		w.moves(50*width, 50*width-width/2, func() { w.readRows(w.d[1], b, width, spaced(1, 50, 6)) })
		w.moves(0, 0, func() { w.write(w.h, b, 6*width+1, 6*width+9, 2) })
		w.moves(750*width+8, 0, func() { w.read(m, b, 0, b.Len()) })
		w.moves(0, 0, func() { w.readRows(m, b, 3*width, spaced(2, 100, 3)) })
		w.moves(0, 50*width, func() { w.readRows(w.h, b, width, spaced(0, 1000, 1)) })
	})
}

func TestBadRowsAreRefused(t *testing.T) {
	w := simWorld(t, tracker.Budget(4*kib))
	m, b := w.d[0], w.register(64*kib+5)
	w.readRows(m, b, kib, spaced(0, 3, 2))
	w.moves(0, 0, func() {
		for _, indexes := range [][]int32{{-1}, {64}, {3, math.MaxInt32}, {math.MinInt32}, make([]int32, region.MaxRuns+1)} {
			_ = w.refuses(m, b.Rows(kib, indexes).Read(), tracker.ErrRange)
		}
		for _, width := range []int{0, -1, math.MaxInt} {
			_ = w.refuses(m, b.Rows(width, []int32{0}).Read(), tracker.ErrRange)
		}
		_ = w.refuses(m, b.Rows(kib, []int32{1, 2, 1}).Write(), tracker.ErrOverlap)
		_ = w.refuses(m, b.Rows(kib, spaced(0, 5, 3)).Read(), tracker.ErrOutOfMemory)
		_ = w.refuses(m, tracker.Rows{}.Read(), tracker.ErrInvalid)
		w.readRows(m, b, kib, nil)
		w.readRows(m, b, kib, spaced(0, 3, 2))
	})
	w.readRows(m, b, kib, spaced(1, 4, 3)) // all of the budget
}

func TestRowsAreLockedExactly(t *testing.T) {
	w := simWorld(t)
	m, b := w.d[0], w.register(64*kib)
	defer w.acquire(m, b.Rows(kib, spaced(0, 32, 2)).ReadWrite()).Release()
	w.writeRows(m, b, kib, spaced(1, 32, 2), 1)
	w.write(w.h, b, kib, 2*kib, 2)
	_ = w.refuses(w.d[1], b.Rows(kib, []int32{1, 62}).Read().Try(), tracker.ErrBusy)
	_ = w.refuses(w.h, b.Read(kib, 2*kib+1).Try(), tracker.ErrBusy)
}

func TestRowsThatAreAcquiredAgainAreAHit(t *testing.T) {
	w := simWorld(t)
	m, a := w.d[0], w.register(64*kib).Rows(kib, spaced(0, 20, 3)).Read()
	w.touch(m, a)
	if n := testing.AllocsPerRun(10, func() {
		l, _ := m.Acquire(w.ctx, a)
		l.Release()
	}); n > 0 {
		t.Errorf("%v allocations", n)
	}
}

func TestScatteredRowsCrossInAFewCopies(t *testing.T) {
	const width, count = 256, 4000
	w := simWorld(t, tracker.Budget(16*mib))
	m, b, rng := w.d[0], w.register(64*mib), rand.New(rand.NewPCG(1, 2))
	for range 40 { // the later ones evict, so their slots are scattered too
		indexes, before := make([]int32, count), w.sims[0].Counters().Copies
		for i := range indexes {
			indexes[i] = rng.Int32N(64 * mib / width)
		}
		w.touch(m, b.Rows(width, slices.Compact(slices.Sorted(slices.Values(indexes)))).ReadWrite())
		if copies := w.sims[0].Counters().Copies - before; copies > 12 {
			t.Fatalf("%d copies", copies)
		}
	}
	w.read(w.h, b, 0, b.Len())
}

// zipf returns a source of indexes below n, whose popularity falls with a power of their rank.
func zipf(n int, skew float64, rng *rand.Rand) func() int32 {
	sums, rows := make([]float64, n), rng.Perm(n)
	for i, sum := 0, 0.0; i < n; i++ {
		sum += math.Pow(float64(i+1), -skew)
		sums[i] = sum
	}
	return func() int32 { return int32(rows[sort.SearchFloat64s(sums, rng.Float64()*sums[n-1])]) }
}

func TestZipfLookupsMoveNoMoreThanLRU(t *testing.T) {
	const width, fit = 128, 8192
	for _, c := range []struct {
		skew  float64
		batch int
		unit  int64
	}{{0.6, 256, 0}, {0.9, 64, 0}, {1, 1024, 0}, {1.05, 4096, 0}, {1.2, 256, 0}, {1, 256, 32 * kib}} {
		w := simWorldOf(t, 1, sim.Config{Granularity: c.unit}, tracker.Budget(fit*width))
		m, b, next := w.d[0], w.register(8*fit*width), zipf(8*fit, c.skew, rand.New(rand.NewPCG(1, 2)))
		order, places, misses := list.New(), map[int32]*list.Element{}, int64(0)
		for range 400000 / c.batch {
			indexes := make([]int32, c.batch)
			for i := range indexes {
				if indexes[i] = next(); places[indexes[i]] == nil {
					places[indexes[i]], misses = order.PushBack(indexes[i]), misses+1
				}
				order.MoveToBack(places[indexes[i]])
			}
			for order.Len() > fit {
				delete(places, order.Remove(order.Front()).(int32))
			}
			w.touch(m, b.Rows(width, indexes).Read())
		}
		ratio := float64(m.Stats().Uploaded) / float64(misses*width)
		if t.Logf("%+v: %.3f of LRU", c, ratio); ratio > 1 {
			t.Fail()
		}
	}
}

func heapInUse() int64 {
	var s runtime.MemStats
	runtime.GC()
	runtime.GC()
	runtime.ReadMemStats(&s)
	return int64(s.HeapAlloc)
}

func TestASlotTakesLittleHeap(t *testing.T) {
	const width, fit = 16, 1 << 18
	w := simWorldOf(t, 1, sim.Config{}, tracker.Budget(fit*width), tracker.Staging(0))
	m, b, rng := w.d[0], w.register(16*fit*width), rand.New(rand.NewPCG(1, 2))
	before := heapInUse()
	for range 300 {
		indexes := make([]int32, 2000)
		for i := range indexes {
			indexes[i] = rng.Int32N(16 * fit)
		}
		w.touch(m, b.Rows(width, indexes).Read())
	}
	each := float64(heapInUse()-before-w.sims[0].Counters().Allocated) / float64(m.Stats().Idle/width)
	runtime.KeepAlive(b)
	if t.Logf("%.1f B for each slot", each); each > 32 {
		t.Fail()
	}
}

// fullTable returns a buffer whose rows of a KiB have filled a budget of a MiB, and its first 100, which are hot.
func (w *world) fullTable(m *tracker.Memory) (b *buffer, hot []int32) {
	b, hot = w.register(8*mib), spaced(0, 100, 80)
	for i := 1; i < 40; i++ {
		w.writeRows(m, b, kib, spaced(i, 100, 80), 1)
		if i >= 30 {
			w.writeRows(m, b, kib, hot, 2)
		}
	}
	return b, hot
}

func TestATableGivesRoomBackAndKeepsItsHotRows(t *testing.T) {
	everywhere(t, func(w *world) {
		m := w.d[0]
		b, hot := w.fullTable(m)
		others := []*buffer{w.register(300 * kib), w.register(300 * kib)}
		for range 3 {
			for _, o := range others {
				w.ok(w.toucher(m, b.Rows(kib, hot).Read(), o.Read(0, o.Len())).wait())
			}
		}
		w.moves(0, 0, func() {
			w.readRows(m, b, kib, hot)
			w.read(m, others[0], 0, 300*kib)
			w.read(m, others[1], 0, 300*kib)
		})
		for range 4 { // the others are cold by now, so it takes the room again
			w.readRows(m, b, kib, spaced(0, 400, 3))
			w.readRows(m, b, kib, spaced(1, 400, 3))
		}
		w.moves(0, 0, func() { w.readRows(m, b, kib, spaced(0, 400, 3)) })
		w.read(w.h, b, 0, b.Len())
	}, tracker.Budget(mib))
}

func TestATableTakesTheRoomOfColdBuffers(t *testing.T) {
	w := simWorld(t, tracker.Budget(mib))
	m, b := w.d[0], w.register(8*mib)
	for range 8 {
		w.read(m, w.register(128*kib), 0, 128*kib)
	}
	pass := func() {
		for i := range 40 {
			w.readRows(m, b, kib, spaced(i, 20, 400))
		}
	}
	for range 12 {
		pass()
	}
	w.moves(0, 0, pass)
}

func TestTablesShareABudget(t *testing.T) {
	w := simWorld(t, tracker.Budget(4*mib))
	m, bufs := w.d[0], make([]*buffer, 12)
	for i := range bufs {
		bufs[i] = w.register(8 * mib)
	}
	w.moves(0, 0, func() {
		for step := range 27 {
			for i, b := range bufs {
				w.writeRows(m, b, kib, spaced(step, 5+i, 100), 1)
			}
		}
	})
	for _, b := range bufs {
		w.read(w.h, b, 0, b.Len())
	}
}

func TestASmallAcquireFitsBesideLeasedRows(t *testing.T) {
	w := simWorld(t, tracker.Budget(mib))
	m := w.d[0]
	b, _ := w.fullTable(m)
	defer w.acquire(m, b.Rows(kib, spaced(0, 800, 7)).Read()).Release()
	w.touch(m, w.register(16*kib).Read(0, 16*kib).Try())
}

func TestDiscardedRowsFreeTheirSlots(t *testing.T) {
	w := simWorld(t, tracker.Budget(mib))
	m, b := w.d[0], w.allocate(64*mib)
	w.moves(0, 0, func() {
		w.writeRows(m, b, kib, spaced(0, 400, 2), 1)
		for lo := 1024; lo < 20*1024; lo += 1024 {
			w.writeRows(m, b, kib, spaced(lo, 400, 2), 2)
			w.ok(b.Discard(w.ctx, lo*kib, (lo+1024)*kib))
		}
		w.readRows(m, b, kib, spaced(0, 400, 2))
	})
}

func TestRowsOfAFileNeedNoRoomForThoseBetween(t *testing.T) {
	w := tieredWorld(t, 256*kib, tracker.HostBudget(512*kib), tracker.SpillDir(t.TempDir()))
	for _, b := range []*buffer{w.file(8 * mib).buffer, w.allocate(8 * mib)} {
		memories := []*tracker.Memory{w.h, w.d[0], w.d[1]}
		for i := range 30 {
			w.writeRows(memories[i%3], b, kib, spaced(i, 100, 80), byte(i))
			w.readRows(memories[i/3%3], b, kib, spaced(i/2, 200, 40))
		}
		for lo := 0; lo < b.Len(); lo += 128 * kib {
			w.read(w.h, b, lo, lo+128*kib)
		}
	}
}

func TestRowsThatCannotBeSavedStay(t *testing.T) {
	w := simWorld(t, tracker.Budget(mib))
	m, b := w.d[0], w.register(8*mib)
	w.writeRows(m, b, kib, spaced(0, 400, 20), 1)
	for range 1000 {
		w.sims[0].Fail(sim.Fault{Ops: sim.Download})
	}
	for i := 1; i < 10; i++ {
		w.touch(m, b.Rows(kib, spaced(i, 400, 20)).Read())
	}
	_ = w.refuses(m, b.Rows(kib, spaced(1, 1000, 2)).Read(), sim.ErrInjected)
	w.sims[0].Heal()
	w.read(w.h, b, 0, b.Len())
}

func TestSmallTablesThatShareAnAllocationMakeRoom(t *testing.T) {
	w := simWorld(t, tracker.Budget(mib))
	m, bufs := w.d[0], make([]*buffer, 400)
	for i := range bufs {
		bufs[i] = w.register(4 * kib)
		w.writeRows(m, bufs[i], 128, spaced(0, 32, 1), byte(i))
		w.write(m, w.register(kib), 0, kib, 1)
	}
	for _, b := range bufs {
		w.read(w.h, b, 0, b.Len())
	}
}

func TestASetDoesNotEvictItsOwnRowsForItsRanges(t *testing.T) {
	w := simWorld(t, tracker.Budget(mib))
	m, b, other := w.d[0], w.register(8*mib), w.register(300*kib)
	for i := range 9 {
		w.readRows(m, b, kib, spaced(i, 100, 80))
	}
	w.moves(300*kib, 0, func() {
		w.ok(w.toucher(m, b.Rows(kib, spaced(0, 100, 80)).Read(), other.Read(0, other.Len())).wait())
	})
}

// promptly checks that an acquire gives an error, or nil, without waiting for its context to end.
func (w *world) promptly(m *tracker.Memory, a tracker.Access, want error) {
	w.Helper()
	ctx, stop := context.WithTimeout(w.ctx, 10*time.Second)
	defer stop()
	l, err := m.Acquire(ctx, a)
	l.Release()
	w.is(err, want)
	w.ok(ctx.Err())
}

func TestARowThatWaitsForAUsersEventIsNoVictim(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := simWorld(t, tracker.Budget(mib))
		m, b, ev := w.d[0], w.register(8*mib), make(userEvent)
		defer close(ev)
		w.writeRows(m, b, kib, spaced(0, 100, 80), 1)
		w.acquire(w.d[1], b.Rows(kib, spaced(0, 100, 80)).Write()).ReleaseAfter(ev)
		for i := 1; i < 30; i++ {
			w.promptly(m, b.Rows(kib, spaced(i, 100, 80)).Write(), nil)
		}
	})
}

// withBusyTable gives f a table that fills the budget, and rows on which a command runs until f returns.
func withBusyTable(t *testing.T, f func(w *world, b *buffer, busy tracker.Rows)) {
	synctest.Test(t, func(t *testing.T) {
		w := simWorld(t, tracker.Budget(mib))
		b, _ := w.fullTable(w.d[0])
		busy := b.Rows(kib, spaced(0, 800, 7))
		defer w.sims[0].Stall(sim.Mark).Resume()
		w.acquire(w.d[0], busy.Read()).ReleaseAfter(w.mark(w.d[0]))
		f(w, b, busy)
	})
}

func TestALongKernelOnRowsDoesNotHoldUpAnAcquireThatHasAnIdleVictim(t *testing.T) {
	withBusyTable(t, func(w *world, _ *buffer, _ tracker.Rows) {
		for range 4 {
			w.promptly(w.d[0], w.register(24*kib).Read(0, 24*kib), nil)
		}
	})
}

func TestAPrefetchThatWaitsForSlotsHoldsUpNobody(t *testing.T) {
	for _, ofRows := range []bool{true, false} {
		withBusyTable(t, func(w *world, b *buffer, busy tracker.Rows) {
			m, a := w.d[0], b.Rows(kib, spaced(1, 400, 7)).Read()
			if !ofRows {
				a = w.register(400*kib).Read(0, 400*kib)
			}
			w.ok(m.Prefetch(w.ctx, a))
			synctest.Wait()
			defer w.acquire(w.h, b.Write(8*mib-1, 8*mib)).Release()
			w.promptly(m, b.Read(8*mib-1, 8*mib).Try(), tracker.ErrBusy)
			w.promptly(m, busy.Read(), nil)
		})
	}
}

func TestRowsCrossWithoutTheDockIfThatFails(t *testing.T) {
	for _, f := range []sim.Fault{{Ops: sim.Launch}, {Ops: sim.Launch, Late: true}, {Ops: sim.Build}, {Ops: sim.Alloc}} {
		w := simWorld(t, tracker.Budget(mib))
		m, b := w.d[0], w.register(8*mib)
		w.writeRows(m, b, kib, spaced(0, 900, 2), 1)
		fired := w.sims[0].Fail(f)
		for range 20 {
			w.sims[0].Fail(f)
		}
		w.readRows(w.h, b, kib, spaced(0, 450, 4))
		w.writeRows(w.h, b, kib, spaced(2, 300, 6), 2)
		w.readRows(m, b, kib, spaced(0, 900, 2))
		if w.sims[0].Heal(); !fired() {
			t.Errorf("%+v met no call", f)
		}
	}
}
