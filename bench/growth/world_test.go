package growth

import (
	"context"
	"runtime"
	"testing"
	"time"

	"github.com/residency/residency/device"
	"github.com/residency/residency/tracker"
)

const (
	kib   = 1 << 10
	mib   = 1 << 20
	page  = 4 * kib
	float = 4 // the bytes of a float32
	roomy = 1 << 30
)

// A world is the tracker and devices of one run of a pattern. Its methods end the
// test on any error, so that a pattern reads like a program. Only the test's
// goroutine may call them.
type world struct {
	tb       testing.TB
	ctx      context.Context
	cancel   context.CancelFunc
	tracker  *tracker.Tracker
	host     *tracker.Memory
	trait    trait // of every device
	counters []*counter
	leases   tracker.Leases                // to cancel before it closes
	closers  []func(context.Context) error // to call before the tracker closes

	limits  []limit
	began   time.Time
	before  runtime.MemStats
	backlog bool // copies piled up, and the tracker lets go of their records in the background
}

// A limit is the most that a pattern allows of one count, over all its devices.
type limit struct {
	count count
	most  int64
}

// A result is what one run of a pattern cost, from its call of start.
type result struct {
	units              int
	counts             [numCounts]int64
	limits             []limit
	elapsed            time.Duration
	mallocs, allocated int64 // Go's allocations, and their bytes
	live               int64 // the growth of the live heap
}

// measure runs f at size n in a world of its own.
func measure(tb testing.TB, t trait, n int, f func(*world, int) int) result {
	tb.Helper()
	w := newWorld(tb, t)
	defer w.close()
	r := result{units: f(w, n)}
	r.elapsed, r.limits = time.Since(w.began), w.limits
	if w.began.IsZero() {
		tb.Fatal("the pattern never called start")
	}
	if w.backlog {
		time.Sleep(100 * time.Millisecond)
	}
	after := settledHeap()
	r.mallocs, r.allocated = int64(after.Mallocs-w.before.Mallocs), int64(after.TotalAlloc-w.before.TotalAlloc)
	r.live = int64(after.HeapAlloc) - int64(w.before.HeapAlloc)
	for _, d := range w.counters {
		for c, n := range d.read() {
			r.counts[c] += n
		}
	}
	// Staging has a bound of its own. It is aligned within half as much again.
	staging := r.counts[bytesPinned] * 3 / 2
	r.live, r.allocated = r.live-staging, r.allocated-staging
	return r
}

func settledHeap() (m runtime.MemStats) {
	runtime.GC()
	runtime.GC() // the second empties the pools
	runtime.ReadMemStats(&m)
	return m
}

// patience is how long a run may take. It is no bar: it makes a cliff fail, not hang.
func patience() time.Duration {
	if instrumented {
		return 2 * time.Minute
	}
	return 10 * time.Second
}

func newWorld(tb testing.TB, t trait) *world {
	ctx, cancel := context.WithTimeout(context.Background(), patience())
	tr := tracker.New()
	return &world{tb: tb, ctx: ctx, cancel: cancel, tracker: tr, host: tr.Host(), trait: t}
}

func (w *world) close() {
	ctx, cancel := context.WithTimeout(context.Background(), patience())
	defer cancel()
	w.cancel()
	w.resume()
	w.leases.Cancel()
	for _, f := range append(w.closers, w.tracker.Close) {
		if err := f(ctx); err != nil {
			w.tb.Error("closing:", err)
		}
	}
}

// start ends a pattern's preparation. Only what follows is measured.
func (w *world) start() {
	for _, d := range w.counters {
		d.reset()
	}
	w.before = settledHeap()
	w.began = time.Now()
}

// stallCopies keeps m's copies unfinished until resume.
func (w *world) stallCopies(m *tracker.Memory) {
	counterOf(m).stallCopies()
	w.backlog = true
}

// atMost limits a count.
func (w *world) atMost(c count, most int) { w.limits = append(w.limits, limit{c, int64(most)}) }

// leastOverLink says how few bytes could cross the link. A fifth more is allowed.
func (w *world) leastOverLink(bytes int) { w.atMost(bytesOverLink, bytes+bytes/5) }

// check also watches the deadline, which a hit does not.
func (w *world) check(err error) {
	if err == nil {
		err = w.ctx.Err()
	}
	if err != nil {
		w.tb.Helper()
		w.tb.Fatal(err)
	}
}

func (w *world) attach(budget int, opts ...tracker.MemoryOption) *tracker.Memory {
	d := newCounter(w.trait)
	m, err := w.tracker.Attach(d, append(opts, tracker.Budget(int64(budget)), tracker.Staging(8*mib))...)
	w.check(err)
	w.counters = append(w.counters, d)
	return m
}

func counterOf(m *tracker.Memory) *counter { return m.Device().(*counter) }

// resume lets every stalled command finish.
func (w *world) resume() {
	for _, d := range w.counters {
		d.resume()
	}
}

func register[T any](w *world, xs []T) *tracker.Buffer[T] {
	buf, err := tracker.Register(w.tracker, xs)
	w.check(err)
	return buf
}

func (w *world) bytes(n int) *tracker.Buffer[byte]     { return register(w, make([]byte, n)) }
func (w *world) floats(n int) *tracker.Buffer[float32] { return register(w, make([]float32, n)) }

// resident returns a buffer of n bytes that m already has.
func (w *world) resident(m *tracker.Memory, n int) *tracker.Buffer[byte] {
	buf := w.bytes(n)
	w.use(m, buf.Read(0, n))
	return buf
}

func (w *world) acquire(m *tracker.Memory, a tracker.Access) *tracker.Lease {
	l, err := m.Acquire(w.ctx, a)
	if err != nil || w.ctx.Err() != nil {
		l.Cancel() // or closing would wait for it
	}
	w.check(err)
	return l
}

// use takes a lease and releases it, as for a kernel that is waited for.
func (w *world) use(m *tracker.Memory, a tracker.Access) { w.acquire(m, a).Release() }

// useAll is use for a set.
func (w *world) useAll(m *tracker.Memory, as ...tracker.Access) {
	ls, err := m.AcquireAll(w.ctx, as...)
	ls.Release()
	w.check(err)
}

// launch queues a kernel on a, and does not wait for it.
func (w *world) launch(m *tracker.Memory, a tracker.Access) {
	l := w.acquire(m, a.Async())
	ev, err := m.Device().Queue().Launch(device.Launch{Kernel: kernel{}, After: l.Events()})
	l.ReleaseAfter(ev)
	w.check(err)
}

// tile returns some rows and columns of a matrix that is width elements across.
func tile(matrix *tracker.Buffer[float32], width, row, col, rows, cols int) tracker.View {
	return matrix.View(row*width+col, tracker.Dim{Count: rows, Stride: width}, tracker.Dim{Count: cols, Stride: 1})
}
