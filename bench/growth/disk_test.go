package growth

import (
	"context"
	"math/rand/v2"
	"os"
	"path/filepath"

	"github.com/residency/residency/tracker"
)

func diskPatterns() []pattern {
	return []pattern{
		{"spill-from-device", 256, plain, tiers{home: (*world).allocated, writes: true}.loop},
		{"spill-from-host", 256, plain, tiers{home: (*world).allocated, writes: true, onHost: true}.loop},
		{"spill-many-buffers", 256, plain, tiers{home: (*world).allocatedPages, writes: true}.loop},
		{"file-read", 256, plain, tiers{home: (*world).inFile}.loop},
		{"file-update", 256, plain, tiers{home: (*world).inFile, writes: true}.loop},
		{"host-misses-beside-leases", 256, plain, missesBesideHostLeases},
		{"host-pages-charged", 256, plain, chargedPages},
		{"file-sections", 2000, plain, sectionsOfOneFile},
	}
}

// withHost replaces the world's tracker, which must not have been used.
func (w *world) withHost(opts ...tracker.Option) {
	w.check(w.tracker.Close(w.ctx))
	w.tracker = tracker.New(opts...)
	w.host = w.tracker.Host()
}

func (w *world) allocated(pages int) []span {
	buf, err := tracker.Allocate[byte](w.tracker, pages*page)
	w.check(err)
	return pagesOf(buf)
}

func (w *world) allocatedPages(n int) (all []span) {
	for range n {
		all = append(all, w.allocated(1)...)
	}
	return all
}

func (w *world) inFile(pages int) []span {
	f, err := os.Create(filepath.Join(w.tb.TempDir(), "data"))
	w.check(err)
	w.check(f.Truncate(int64(pages * page)))
	buf, err := tracker.RegisterFile[byte](w.tracker, f, 0, pages*page)
	w.check(err)
	w.closers = append(w.closers, buf.Unregister, func(context.Context) error { return f.Close() })
	return pagesOf(buf)
}

func shuffled(spans []span) []span {
	rand.New(rand.NewPCG(1, 2)).Shuffle(len(spans), func(i, j int) { spans[i], spans[j] = spans[j], spans[i] })
	return spans
}

// tiers is data whose home is the disk. The device has room for a quarter, and the host for half.
type tiers struct {
	home           func(w *world, pages int) []span
	writes, onHost bool
}

// loop goes over n pages, in one scattered order.
func (t tiers) loop(w *world, n int) int {
	const passes = 3
	w.withHost(tracker.HostBudget(int64(n/2*page)), tracker.SpillDir(w.tb.TempDir()))
	m, spans, access := w.attach(n/4*page), shuffled(t.home(w, n)), span.read
	if t.onHost {
		m = w.host
	}
	if t.writes {
		access = span.update
	}
	for pass := range 1 + passes {
		if pass == 1 {
			w.start()
		}
		for _, s := range spans {
			w.use(m, access(s))
		}
	}
	return passes * n
}

// missesBesideHostLeases has a device write back to a host that n leases nearly fill.
func missesBesideHostLeases(w *world, n int) int {
	const spare = 8
	w.withHost(tracker.HostBudget(int64(2*n*page)), tracker.SpillDir(w.tb.TempDir()))
	gpu, fresh := w.attach(spare*page), w.allocated(n)
	leasing(span.update)(w, w.host, w.allocated(int(w.host.Room())/page-spare))
	w.start()
	for _, s := range fresh {
		w.use(gpu, s.update())
	}
	return n
}

// chargedPages touches and discards scattered pages of a buffer that cannot spill.
func chargedPages(w *world, n int) int {
	w.withHost(tracker.HostBudget(roomy))
	spans := shuffled(w.allocated(n))
	w.start()
	for _, s := range spans {
		w.use(w.host, s.update())
	}
	for _, s := range spans {
		w.check(s.buf.Discard(w.ctx, s.lo, s.hi))
	}
	return n
}

// sectionsOfOneFile registers n writable sections, and then writes, flushes and unregisters each.
func sectionsOfOneFile(w *world, n int) int {
	const size = 64
	f, err := os.Create(filepath.Join(w.tb.TempDir(), "data"))
	w.check(err)
	w.closers = append(w.closers, func(context.Context) error { return f.Close() })
	w.check(f.Truncate(int64(n * size)))
	w.start()
	sections := make([]*tracker.Buffer[byte], n)
	for i := range sections {
		sections[i], err = tracker.RegisterFile[byte](w.tracker, f, int64(i*size), size)
		w.check(err)
	}
	for _, buf := range sections { // evicted, so that one sync stores them all
		w.use(w.host, buf.Write(0, size))
		w.check(w.host.Evict(w.ctx, buf))
	}
	for _, buf := range sections {
		w.check(buf.Flush(w.ctx))
	}
	for _, buf := range sections {
		w.check(buf.Unregister(w.ctx))
	}
	return n
}
