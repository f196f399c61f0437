package growth

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"testing/synctest"

	"github.com/residency/residency/tracker"
)

func TestPatterns(t *testing.T) {
	for _, p := range patterns() {
		t.Run(p.name, p.check)
	}
	for _, p := range pendingPatterns() {
		t.Run(p.name, func(t *testing.T) { synctest.Test(t, p.check) })
	}
}

func (p pattern) check(t *testing.T) {
	small := p.runWithinLimits(t, p.n)
	large := p.runWithinLimits(t, 10*p.n)
	// The slack lets a figure that is next to nothing vary.
	flat := func(what string, atN, at10N int64, slack float64) {
		a, b := float64(atN)/float64(small.units), float64(at10N)/float64(large.units)
		if b > 1.5*max(a, 0)+slack {
			t.Errorf("%s for each unit grow from %.1f to %.1f", what, a, b)
		} else if testing.Verbose() {
			t.Logf("%s for each unit: %.1f, then %.1f", what, a, b)
		}
	}
	flat("driver calls", small.counts[driverCalls], large.counts[driverCalls], 1)
	flat("event polls", small.counts[eventPolls], large.counts[eventPolls], 8)
	if !instrumented {
		noise := 32 * kib / float64(large.units) // the runtime's own
		flat("Go allocations", small.mallocs, large.mallocs, 4+noise/kib)
		flat("allocated bytes", small.allocated, large.allocated, 512+noise)
		flat("live bytes", small.live, large.live, 256+noise)
	}
}

func (p pattern) runWithinLimits(t *testing.T, n int) result {
	t.Helper()
	r := measure(t, p.trait, n, p.run)
	for _, l := range r.limits {
		if got := r.counts[l.count]; got > l.most {
			t.Errorf("at N = %d, %v: %d, want at most %d", n, l.count, got, l.most)
		}
	}
	return r
}

// A miss is the first use of a view on a device.
type miss struct {
	name   string
	cols   int
	option func(tracker.Access) tracker.Access
}

var misses = []miss{
	{"packed-tile", 8, tracker.Access.Packed},
	{"packed-column", 1, tracker.Access.Packed},
	{"tile", 8, asIs},
	{"column", 1, asIs},
}

// repeat returns a pattern whose unit is one miss of n rows, and its eviction.
func (m miss) repeat(times int) func(*world, int) int {
	return func(w *world, n int) int {
		gpu, matrix := w.attach(roomy), w.floats(n*16)
		a := m.option(tile(matrix, 16, 0, 4, n, m.cols).Read())
		for i := range 1 + times {
			if i == 1 {
				w.start()
			}
			w.use(gpu, a)
			w.check(gpu.Evict(w.ctx, matrix))
		}
		return times
	}
}

func TestAMissOfManyRowsIsOneCopyAndLittleHeap(t *testing.T) {
	const rows, times = 65536, 8
	for _, m := range misses {
		t.Run(m.name, func(t *testing.T) {
			r := measure(t, plain, rows, m.repeat(times))
			if up, want := r.counts[bytesUp], int64(times*rows*m.cols*float); up != want || r.counts[linkCopies] != times {
				t.Errorf("%d bytes went up in %d copies, want %d in %d", up, r.counts[linkCopies], want, times)
			}
			if each := r.allocated / times; each > 4*kib && !instrumented {
				t.Errorf("a miss allocates %d B, want at most 4 KiB", each)
			}
		})
	}
}

func TestASmallBufferThatWasUsedTakesLittleHeap(t *testing.T) {
	if instrumented {
		t.Skip("this build has a heap of its own")
	}
	r := measure(t, plain, 10000, func(w *world, n int) int {
		gpu, data := w.attach(roomy), make([]byte, n*256)
		w.start()
		for i := range n {
			w.use(gpu, register(w, data[i*256:][:256:256]).Read(0, 256))
		}
		return n
	})
	each := r.live / int64(r.units)
	if t.Logf("%d B for each buffer", each); each > 1200 {
		t.Error("want at most 1,200 B")
	}
}

// The context ends at the set's first allocation. Each buffer needs one, so their count
// tells how long the set went on.
func TestASetStopsWhenItsContextEnds(t *testing.T) {
	const n = 4096
	w := newWorld(t, plain)
	defer w.close()
	ctx, cancel := context.WithCancel(w.ctx)
	defer cancel()
	gpu, set := w.attach(roomy, tracker.NoCache()), make([]tracker.Access, n)
	counterOf(gpu).onAlloc = cancel
	for i := range set {
		set[i] = w.bytes(256).Read(0, 256)
	}
	ls, err := gpu.AcquireAll(ctx, set...)
	ls.Release()
	if allocs := counterOf(gpu).read()[driverAllocs]; !errors.Is(err, context.Canceled) || allocs > n/2 {
		t.Errorf("got %v after %d allocations of %d", err, allocs, n)
	}
}

// The context ends once the set waits for its copies, which never finish.
func TestASetOfEqualReadsLeavesItsCopiesWhenItsContextEnds(t *testing.T) {
	w := newWorld(t, plain)
	defer w.close()
	ctx, cancel := context.WithCancel(w.ctx)
	defer cancel()
	gpu := w.attach(roomy)
	set := slices.Repeat([]tracker.Access{w.bytes(mib).Read(0, mib)}, 16384) // too large to be copied in line
	counterOf(gpu).stallCopies()
	context.AfterFunc(w.ctx, w.resume) // so that a set that does not leave fails, and does not hang
	ls, err := gpu.AcquireAll(waitingContext{ctx, cancel}, set...)
	ls.Release()
	if !errors.Is(err, context.Canceled) || w.ctx.Err() != nil {
		t.Errorf("got %v, want the context's error while the copies are stalled", err)
	}
}

// BenchmarkPatterns gives the time for each unit at N and at 10 N. Their ratio should
// be at most 2.
func BenchmarkPatterns(b *testing.B) {
	for _, p := range append(patterns(), pendingPatterns()...) {
		b.Run(p.name, func(b *testing.B) { compare(b, p.trait, p.n, 10*p.n, p.run) })
	}
}

// BenchmarkMiss gives the time of a miss at 64 and at 65,536 rows. Their ratio should
// be at most 3.
func BenchmarkMiss(b *testing.B) {
	for _, m := range misses {
		b.Run(m.name, func(b *testing.B) { compare(b, plain, 64, 65536, m.repeat(32)) })
	}
}

// compare reports the best run at each size, since noise only adds time.
func compare(b *testing.B, t trait, small, large int, run func(*world, int) int) {
	var best [2]float64
	for b.Loop() {
		for i, n := range []int{small, large} {
			r := measure(b, t, n, run)
			if each := float64(r.elapsed) / float64(r.units); best[i] == 0 || each < best[i] {
				best[i] = each
			}
		}
	}
	b.ReportMetric(0, "ns/op") // it would include the preparation
	b.ReportMetric(best[0], fmt.Sprintf("ns/unit@%d", small))
	b.ReportMetric(best[1], fmt.Sprintf("ns/unit@%d", large))
	b.ReportMetric(best[1]/best[0], "x-growth")
}
