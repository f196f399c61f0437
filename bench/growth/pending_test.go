package growth

import (
	"time"

	"github.com/residency/residency/evict"
	"github.com/residency/residency/tracker"
)

// pendingPatterns have many pending leases, which the tracker polls on a timer. So their test
// runs in virtual time, where the counts do not depend on the machine.
func pendingPatterns() []pattern {
	return append([]pattern{
		{"promises-among-pending", 300, plain, missesAmongPending((*world).launch)},
		{"promises-among-pending-foreign", 300, foreign, missesAmongPending((*world).launch)},
		{"promises-for-prefetches", 300, plain, missesAmongPending((*world).prefetch)},
		{"promises-in-one-chain", 200, plain, missesInBursts(1)},
		{"promises-in-many-chains", 200, plain, missesInBursts(64)},
		{"misses-beside-long-kernels", 200, plain, missesBeside((*world).launchStalled, evict.New)},
		{"misaligned-windows-stalled", 16, plain, misalignedWindowsStalled},
		{"async-rows-stalled", 200, plain, rowsWhileStalled((*world).launch)},
		{"prefetch-rows-stalled", 200, plain, rowsWhileStalled((*world).prefetch)},
		{"settler-many-buffers", 500, plain, settling((*world).pages)},
		{"settler-one-buffer", 500, plain, settling((*world).pagesOfOneBuffer)},
	}, overlapPatterns()...)
}

// A span is some bytes of a buffer.
type span struct {
	buf    *tracker.Buffer[byte]
	lo, hi int
}

func (s span) read() tracker.Access   { return s.buf.Read(s.lo, s.hi) }
func (s span) write() tracker.Access  { return s.buf.Write(s.lo, s.hi) }
func (s span) update() tracker.Access { return s.buf.ReadWrite(s.lo, s.hi) }

// pages returns n buffers of a page each.
func (w *world) pages(n int) (all []span) {
	for range n {
		all = append(all, span{w.bytes(page), 0, page})
	}
	return all
}

func (w *world) pagesOfOneBuffer(n int) []span { return pagesOf(w.bytes(n * page)) }

func pagesOf(buf *tracker.Buffer[byte]) (all []span) {
	for lo := 0; lo < buf.Len(); lo += page {
		all = append(all, span{buf, lo, lo + page})
	}
	return all
}

// launchStalled leaves a kernel unfinished on each span.
func (w *world) launchStalled(m *tracker.Memory, spans []span) {
	for _, s := range spans {
		w.use(m, s.read())
	}
	counterOf(m).stallKernels()
	for _, s := range spans {
		w.launch(m, s.update())
	}
}

// burst is how many misses are queued at once. Past 256, they would wait for the stalled kernels.
const burst = 200

// missesAmongPending misses in a budget that is full of n replicas with unfinished kernels.
func missesAmongPending(ask func(*world, *tracker.Memory, tracker.Access)) func(*world, int) int {
	return func(w *world, n int) int {
		gpu, fresh := w.attach(n*page), w.pages(burst)
		w.launchStalled(gpu, w.pages(n))
		w.start()
		for _, s := range fresh {
			ask(w, gpu, s.read())
		}
		return burst
	}
}

// missesInBursts streams n pages through room for a few, far ahead of the kernels.
func missesInBursts(room int) func(*world, int) int {
	return func(w *world, n int) int {
		gpu, spans := w.attach(room*page), w.pagesOfOneBuffer(n)
		w.start()
		for i, s := range spans {
			counterOf(gpu).stallKernels()
			if w.launch(gpu, s.update()); (i+1)%burst == 0 {
				w.resume()
				w.use(w.host, s.buf.Read(0, s.hi))
			}
		}
		w.leastOverLink(2 * n * page)
		return n
	}
}

// settling leaves n leases to take effect with no further call.
func settling(prepare func(*world, int) []span) func(*world, int) int {
	return func(w *world, n int) int {
		gpu, spans := w.attach(roomy), prepare(w, n)
		w.start()
		w.launchStalled(gpu, spans)
		w.resume()
		for gpu.Stats().Leased > 0 {
			time.Sleep(5 * time.Millisecond)
			w.check(nil)
		}
		return n
	}
}
