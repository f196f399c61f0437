package growth

import (
	"math/rand/v2"
	"strings"

	"github.com/residency/residency/tracker"
)

const overlapRow = 256

// overlapPatterns queue n leases of different ranges that overlap, behind one unfinished kernel.
func overlapPatterns() (all []pattern) {
	ranges := []struct {
		name string
		of   func(i, n int) (lo, hi int) // in rows, of which there are 2n
	}{
		{"shrinking-suffix", func(i, n int) (int, int) { return i, n }},
		{"growing-suffix", func(i, n int) (int, int) { return n - 1 - i, n }},
		{"shrinking-prefix", func(i, n int) (int, int) { return 0, n - i }},
		{"growing-prefix", func(i, _ int) (int, int) { return 0, i + 1 }},
		{"shrinking-middle", func(i, n int) (int, int) { return i, 2*n - i }},
		{"window-forward", func(i, n int) (int, int) { return i, i + n/2 }},
		{"window-backward", func(i, n int) (int, int) { return n - i, n - i + n/2 }},
		{"window-narrow", func(i, _ int) (int, int) { return i, i + 8 }},
		{"random", func(i, n int) (int, int) {
			random := rand.New(rand.NewPCG(uint64(i), 1))
			lo := random.IntN(n)
			return lo, lo + 1 + random.IntN(n)
		}},
	}
	modes := []struct {
		name string
		of   func(s span, i, n int) tracker.Access
	}{
		{"reads", func(s span, _, _ int) tracker.Access { return s.read() }},
		{"writes", func(s span, _, _ int) tracker.Access { return s.write() }},
		{"updates", func(s span, _, _ int) tracker.Access { return s.update() }},
		{"in-turn", func(s span, i, _ int) tracker.Access { return s.updateIf(i%2 == 0) }},
		{"few-updates", func(s span, i, _ int) tracker.Access { return s.updateIf(i%20 == 0) }},
		{"reads-then-updates", func(s span, i, n int) tracker.Access { return s.updateIf(i >= n/2) }},
		{"updates-then-reads", func(s span, i, n int) tracker.Access { return s.updateIf(i < n/2) }},
		{"after-row-writes", func(s span, i, n int) tracker.Access { return s.readOrWriteRow(i < n/2, 2*i%n) }},
		{"before-row-writes", func(s span, i, n int) tracker.Access { return s.readOrWriteRow(i >= n/2, 2*i%n) }},
		{"among-row-writes", func(s span, i, _ int) tracker.Access { return s.readOrWriteRow(i%2 == 0, i) }},
	}
	for _, r := range ranges {
		for _, mode := range modes {
			if r.name == "random" && strings.HasSuffix(mode.name, "row-writes") {
				continue // the guide lists these among the patterns that cost more
			}
			all = append(all, pattern{"async-" + r.name + "-" + mode.name, 200, plain, behindOneKernel(func(buf *tracker.Buffer[byte], i, n int) tracker.Access {
				lo, hi := r.of(i, n)
				return mode.of(span{buf, lo * overlapRow, hi * overlapRow}, i, n)
			})})
		}
		all = append(all, pattern{"async-" + r.name + "-views", 200, plain, behindOneKernel(func(buf *tracker.Buffer[byte], i, n int) tracker.Access {
			lo, hi := r.of(i, n)
			return buf.View(lo*overlapRow, tracker.Dim{Count: hi - lo, Stride: overlapRow}, tracker.Dim{Count: overlapRow / 2, Stride: 1}).ReadWrite()
		})})
	}
	return all
}

func behindOneKernel(access func(buf *tracker.Buffer[byte], i, n int) tracker.Access) func(*world, int) int {
	return func(w *world, n int) int {
		gpu := w.attach(roomy)
		buf := w.resident(gpu, 2*n*overlapRow)
		counterOf(gpu).stallKernels()
		w.launch(gpu, buf.ReadWrite(0, buf.Len()))
		w.start()
		for i := range n {
			w.launch(gpu, access(buf, i, n))
		}
		w.resume()
		w.use(w.host, buf.Read(0, buf.Len()))
		w.leastOverLink(buf.Len())
		return n
	}
}

// readOrWriteRow reads s, or else writes one row of its buffer.
func (s span) readOrWriteRow(writes bool, row int) tracker.Access {
	if writes {
		return s.buf.Write(row*overlapRow, (row+1)*overlapRow)
	}
	return s.read()
}

func (s span) updateIf(writes bool) tracker.Access {
	if writes {
		return s.update()
	}
	return s.read()
}
