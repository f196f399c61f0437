package growth

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/residency/residency/internal/testdev"
	"github.com/residency/residency/tracker"
)

// BenchmarkGather times the bookkeeping of a set of scattered rows that all miss. The rows
// are narrow, so that packing them costs little.
func BenchmarkGather(b *testing.B) {
	const rows, table, width = 10_000, 40_000, 256
	t := tracker.New()
	gpu := testdev.Must(t.Attach(newCounter(granular)))(b)
	buf := testdev.Must(tracker.Register(t, make([]byte, table*width)))(b)
	var reads, writes []tracker.Access
	for _, r := range rand.New(rand.NewPCG(1, 2)).Perm(table)[:rows] {
		reads, writes = append(reads, buf.Read(r*width, (r+1)*width)), append(writes, buf.ReadWrite(r*width, (r+1)*width))
	}
	best := map[string]time.Duration{}
	take := func(name string, m *tracker.Memory, set []tracker.Access) {
		began := time.Now()
		testdev.Must(m.AcquireAll(b.Context(), set...))(b).Release()
		if took := time.Since(began); best[name] == 0 || took < best[name] {
			best[name] = took
		}
	}
	b.ReportAllocs()
	for b.Loop() {
		take("read", gpu, reads)
		testdev.OK(b, gpu.Evict(b.Context(), buf))
		take("up", gpu, writes)
		take("down", t.Host(), writes)
		testdev.OK(b, gpu.Evict(b.Context(), buf))
	}
	for name, took := range best {
		b.ReportMetric(float64(took)/rows, name+"-ns/row")
	}
	testdev.OK(b, t.Close(b.Context()))
}

// rowsByIndex updates n batches of random rows. The table has room for them all, or for an eighth.
func rowsByIndex(batch int, evicts bool) func(*world, int) int {
	return func(w *world, n int) int {
		const row = 256
		rows, budget := 4*n*batch, roomy
		if evicts {
			budget = n * batch * row / 8
		}
		gpu, table, rng := w.attach(budget), w.bytes(rows*row), rand.New(rand.NewPCG(1, 2))
		order, indexes := rng.Perm(rows), make([]int32, batch)
		w.start()
		for i := range n {
			for k := range indexes {
				indexes[k] = int32(order[i*batch+k])
			}
			w.use(gpu, table.Rows(row, indexes).ReadWrite())
		}
		w.leastOverLink(2 * n * batch * row)
		return n * batch
	}
}

// rowsBetweenRanges has the host change parts of rows, among many that the device has.
func rowsBetweenRanges(w *world, n int) int {
	const row = 256
	gpu, table := w.attach(roomy), w.bytes(8*n*row)
	w.start()
	for i := range n {
		indexes := []int32{int32(8 * i), int32(i), int32(8*i + 5)}
		w.use(gpu, table.Rows(row, indexes).Read())
		w.use(w.host, table.Write(i*row+8, i*row+16))
		w.use(gpu, table.Rows(row, indexes).Read())
	}
	w.leastOverLink(n * (3*row + 8))
	return n
}

// tasksOnRows is a paged cache: each of some sequences in turn writes a block, and reads its latest.
func tasksOnRows(w *world, n int) int {
	const row, sequences, window = 256, 8, 4
	gpu := w.attach(roomy)
	cache := w.bytes((n + sequences*window) * row)
	w.runTasks(gpu, 2*n, func(i int) []tracker.Access {
		var latest []int32
		for k := range window {
			latest = append(latest, int32(i/2+k*sequences))
		}
		if i%2 == 0 {
			return []tracker.Access{cache.Rows(row, latest[window-1:]).Write()}
		}
		return []tracker.Access{cache.Rows(row, latest).Read()}
	})
	return n
}

// growTogether has sixteen buffers grow in n steps, until they take four fifths of the budget.
func growTogether(w *world, n int) int {
	const buffers, size = 16, 20 * mib
	gpu := w.attach(buffers * size * 5 / 4)
	var all []*tracker.Buffer[byte]
	for range buffers {
		b, err := tracker.Allocate[byte](w.tracker, size)
		w.check(err)
		all = append(all, b)
	}
	w.start()
	for i := range n * buffers {
		w.use(gpu, all[i%buffers].ReadWrite(0, size*(1+i/buffers)/n))
	}
	w.leastOverLink(0)
	return n * buffers
}

// BenchmarkRows times the bookkeeping of rows by index that all miss, in a new table and in a full one.
func BenchmarkRows(b *testing.B) {
	const rows, width = 160_000, 16
	for name, room := range map[string]int{"new": 0, "full": 3 * rows} {
		b.Run(name, func(b *testing.B) {
			t, rng := tracker.New(), rand.New(rand.NewPCG(1, 2))
			gpu := testdev.Must(t.Attach(newCounter(plain), tracker.Budget(4*rows*width)))(b)
			buf := testdev.Must(tracker.Register(t, make([]byte, 8*rows*width)))(b)
			best := map[string]time.Duration{}
			take := func(name string, m *tracker.Memory, access func(tracker.Rows) tracker.Access, order []int) {
				indexes := make([]int32, len(order))
				for i, row := range order {
					indexes[i] = int32(row)
				}
				began := time.Now()
				testdev.Must(m.Acquire(b.Context(), access(buf.Rows(width, indexes))))(b).Release()
				if took := time.Since(began); best[name] == 0 || took < best[name] {
					best[name] = took
				}
			}
			for b.Loop() {
				order := rng.Perm(8 * rows)
				testdev.OK(b, gpu.Evict(b.Context(), buf))
				take("fill", gpu, tracker.Rows.Read, order[rows:][:room])
				take("read", gpu, tracker.Rows.Read, order[:rows])
				take("write", gpu, tracker.Rows.ReadWrite, order[:rows])
				take("down", t.Host(), tracker.Rows.Read, order[:rows])
			}
			for _, name := range []string{"read", "write", "down"} {
				b.ReportMetric(float64(best[name])/rows, name+"-ns/row")
			}
			testdev.OK(b, t.Close(b.Context()))
		})
	}
}
