package tracker_test

import (
	"sync"
	"testing"

	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/tracker"
)

// With the tag selfcheck, each allocation compares the memory's accounts with its pool's.
func TestGrowthIsTakenBackBesideOtherRequests(t *testing.T) {
	w := simWorldOf(t, 1, sim.Config{Align: 32, Granularity: 64 * kib}, tracker.Budget(64*kib))
	m := w.d[0]
	defer w.acquire(m, w.register(25*kib).Read(0, 25*kib)).Release()
	var wg sync.WaitGroup
	for range 3 {
		b, neverFits := w.register(4*kib), w.register(40*kib).Read(0, 40*kib).Try()
		wg.Go(func() {
			for i := range 1000 {
				w.update(m, b, 0, kib, byte(i))
				_, err := m.AcquireAll(w.ctx, b.Read(0, 2*kib), neverFits)
				w.is(err, tracker.ErrOutOfMemory)
				w.read(m, b, 0, kib)
				w.ok(m.Evict(w.ctx, b))
			}
		})
	}
	wg.Wait()
}

// A row in a replica of its own is copied for the next read, and that copy waits on the host for the row's kernel.
func TestRowsAreAppendedInPlace(t *testing.T) {
	w := simWorld(t)
	m, b, copies := w.d[0], w.register(128*kib), 0
	for lo := 0; lo < b.Len(); lo += kib {
		before := m.Stats().Local
		w.write(m, b, lo, lo+kib, byte(lo/kib))
		if w.read(m, b, 0, lo+kib); m.Stats().Local > before {
			copies++
		}
	}
	if copies > 8 {
		t.Errorf("%d of 128 appends were copied", copies)
	}
}
