package tracker_test

import (
	"os"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"

	"github.com/residency/residency/internal/disk/disktest"
	"github.com/residency/residency/region"
	"github.com/residency/residency/tracker"
)

// failNextSync makes one sync fail, as Linux reports a failure only once. Unless it is nil, drop
// runs first, to undo the writes that were not stored.
func (w *world) failNextSync(drop func()) {
	var failed atomic.Bool
	tracker.SyncWith(w.tr, func(f *os.File) error {
		if failed.Swap(true) {
			return f.Sync()
		}
		if drop != nil {
			drop()
		}
		return syscall.EIO
	})
}

func TestBytesAreWrittenAgainAfterAFailedSync(t *testing.T) {
	w := tieredWorld(t, mib)
	f := w.file(chunk)
	w.failNextSync(func() { w.overwrite(f.f, fileEdge+100, 100) })
	w.update(w.d[0], f.buffer, 100, 200, 1)
	w.is(f.Unregister(w.ctx), syscall.EIO)
	w.ok(f.Unregister(w.ctx))
	w.stored(f)
}

func TestEverySectionWithUnsyncedWritesHearsOfAFailedSync(t *testing.T) {
	for _, opened := range []string{"once", "twice"} {
		t.Run(opened, func(t *testing.T) {
			w := tieredWorld(t, mib, tracker.HostBudget(mib))
			f := w.emptyFile(3 * chunk)
			g := f
			if opened == "twice" {
				var err error
				g, err = os.OpenFile(f.Name(), os.O_RDWR, 0)
				w.ok(err)
				t.Cleanup(func() { w.ok(g.Close()) })
			}
			a, b, clean := w.section(f, 0, chunk), w.section(g, chunk, chunk), w.section(g, 2*chunk, chunk)
			w.failNextSync(func() { w.overwrite(f, chunk, 200) })
			w.write(w.h, a, 0, chunk, 1)
			w.write(w.h, b, 0, 200, 2)
			w.evictEverywhere(b)
			w.read(w.d[0], b, 0, 100)

			w.failsOn(a.Flush(w.ctx), f.Name(), syscall.EIO)
			w.ok(a.Flush(w.ctx))
			w.ok(clean.Flush(w.ctx))
			w.failsOn(b.Flush(w.ctx), f.Name(), syscall.EIO)
			w.is(w.lostOnDisk(w.h, b.Read(0, chunk), region.Range{Lo: 100, Hi: 200}), syscall.EIO)

			w.write(w.h, b, 100, 200, 3)
			w.ok(b.Flush(w.ctx))
			got, err := os.ReadFile(f.Name())
			w.ok(err)
			w.same(got[:chunk], a.want)
			w.same(got[chunk:2*chunk], b.want)
		})
	}
}

func TestFailedSyncOfAColumnLosesOnlyTheColumn(t *testing.T) {
	w := tieredWorld(t, mib)
	b := w.section(w.emptyFile(chunk), 0, chunk)
	w.failNextSync(nil)
	w.touch(w.d[0], b.View(0, tracker.Dim{Count: 100, Stride: 64}, tracker.Dim{Count: 8, Stride: 1}).Write().Packed())
	w.ok(w.d[0].Evict(w.ctx, b))
	w.is(b.Flush(w.ctx), syscall.EIO)
	for lo := 0; lo < 100*64; lo += 64 {
		_ = w.lostOnDisk(w.h, b.Read(lo, lo+64), region.Range{Lo: int64(lo), Hi: int64(lo + 8)})
		w.read(w.h, b, lo+8, lo+64)
	}
	w.is(b.Unregister(w.ctx), tracker.ErrLost)
}

func TestFailureOfASyncInTheBackgroundIsReported(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := tieredWorld(t, mib, tracker.HostBudget(16*mib))
		b := w.section(w.emptyFile(8*mib), 0, 8*mib)
		w.failNextSync(nil)
		w.touch(w.h, b.Write(0, 8*mib))
		w.ok(w.h.Evict(w.ctx, b))
		synctest.Wait()
		_ = w.lostOnDisk(w.h, b.Read(0, 8*mib), region.Range{Hi: 8 * mib})
		w.is(b.Flush(w.ctx), syscall.EIO)
	})
}

func TestRacingFlushesBothHearOfAFailedSync(t *testing.T) {
	w := tieredWorld(t, mib)
	f := w.file(chunk)
	w.write(w.d[0], f.buffer, 0, chunk, 1)
	entered := make(chan struct{}, 2)
	faulty := disktest.Faulty{Before: func(c disktest.Call) error {
		if c.Op == "sync" {
			entered <- struct{}{}
		}
		return nil
	}}
	tracker.WrapStore(f.Buffer, faulty.Wrap)
	w.failNextSync(func() { <-entered; <-entered })
	flush := func() error { return f.Flush(w.ctx) }
	first, second := w.spawn(flush), w.spawn(flush)
	w.is(first.wait(), syscall.EIO)
	w.is(second.wait(), syscall.EIO)
	w.ok(f.Unregister(w.ctx))
	w.stored(f)
}

func TestAFailedSyncOfDiscardedBytesIsNoError(t *testing.T) {
	w := tieredWorld(t, mib, tracker.HostBudget(mib))
	f := w.emptyFile(2 * chunk)
	a, b := w.section(f, 0, chunk), w.section(f, chunk, chunk)
	w.failNextSync(nil)
	w.write(w.h, a, 0, chunk, 1)
	w.write(w.h, b, 0, chunk, 2)
	w.evictEverywhere(b)
	w.failsOn(a.Flush(w.ctx), f.Name(), syscall.EIO)
	w.ok(b.Discard(w.ctx, 0, chunk))
	w.ok(b.Unregister(w.ctx))
}
