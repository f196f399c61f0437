package tracker_test

import (
	"errors"
	"fmt"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/internal/disk"
	"github.com/residency/residency/internal/disk/disktest"
	"github.com/residency/residency/internal/engine/fault"
	"github.com/residency/residency/tracker"
)

var errNoWrite = errors.New("the file takes no write")

// A badFile refuses writes until it is mended, as it is at the end of the test.
type badFile struct {
	*file
	mended   atomic.Bool
	refusals atomic.Int64
}

// unsavable returns a file of n pieces, each of which only m has.
func (w *world) unsavable(m *tracker.Memory, n, size int) *badFile {
	w.Helper()
	f := &badFile{file: w.file(2 * n * size)}
	for i := range n {
		w.write(m, f.buffer, 2*i*size, (2*i+1)*size, 1)
	}
	faulty := &disktest.Faulty{Before: func(c disktest.Call) error {
		if c.Op != "write" || f.mended.Load() {
			return nil
		}
		f.refusals.Add(1)
		return errNoWrite
	}}
	tracker.WrapStore(f.Buffer, func(s disk.Store) disk.Store { return faulty.Wrap(s) })
	w.Cleanup(func() { f.mended.Store(true) })
	return f
}

// inBubble runs f in simulated time, with one device of a budget.
func inBubble(t *testing.T, c sim.Config, budget int64, f func(w *world, m *tracker.Memory)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		w := simWorldOf(t, 1, c, tracker.Budget(budget))
		f(w, w.d[0])
	})
}

func TestVictimThatCannotBeSavedGivesWayToTheNext(t *testing.T) {
	for name, demand := range map[string]func(*world, *tracker.Memory) error{
		"Acquire": func(w *world, m *tracker.Memory) error { return w.toucher(m, w.register(chunk).Read(0, chunk)).wait() },
		"Try": func(w *world, m *tracker.Memory) error {
			return w.toucher(m, w.register(chunk).Read(0, chunk).Try()).wait()
		},
		"a batch": func(w *world, m *tracker.Memory) error {
			return w.toucher(m, w.register(8*chunk).Read(0, 8*chunk)).wait()
		},
		"SetBudget": func(w *world, m *tracker.Memory) error { return m.SetBudget(w.ctx, 8*chunk) },
		"Alloc": func(w *world, m *tracker.Memory) error {
			b, err := m.Alloc(w.ctx, 3*chunk)
			if err == nil {
				err = b.Free()
			}
			return err
		},
		"a late prefetch": func(w *world, m *tracker.Memory) error {
			b := w.register(3 * chunk)
			err := m.Prefetch(w.ctx, b.Read(0, b.Len()))
			tracker.AwaitJobs(w.tr)
			w.moves(0, 0, func() { w.read(m, b, 0, b.Len()) })
			return err
		},
	} {
		for _, priority := range []int{0, 1} {
			t.Run(fmt.Sprint(name, ",priority=", priority), func(t *testing.T) {
				inBubble(t, sim.Config{}, 16*chunk, func(w *world, m *tracker.Memory) {
					f, others := w.unsavable(m, 8, chunk), w.register(16*chunk, tracker.Priority(priority))
					for i := range 8 {
						w.write(m, others, 2*i*chunk, (2*i+1)*chunk, 2)
					}
					w.ok(demand(w, m))
					w.read(w.h, others, 0, others.Len())
					w.read(w.h, f.buffer, 0, f.Len())
				})
			})
		}
	}
}

func TestUnsavableVictimFailsOnlyWhatNeedsItsRoom(t *testing.T) {
	inBubble(t, sim.Config{}, 3*chunk, func(w *world, m *tracker.Memory) {
		f, b := w.unsavable(m, 1, chunk), w.register(3*chunk)
		held := w.acquire(m, w.register(chunk).Read(0, chunk))
		if err := w.refuses(m, b.Read(0, 2*chunk).Try(), tracker.ErrOutOfMemory); errors.Is(err, errNoWrite) {
			t.Errorf("%v blames the file, though a lease is in the way", err)
		}

		f.refusals.Store(0)
		waiter := w.toucher(m, b.Read(0, 2*chunk))
		waiter.running()
		held.Release()
		w.ok(waiter.wait())
		w.equal("the writes tried by one call", f.refusals.Load(), 1)
		_ = w.refuses(m, b.Read(0, 3*chunk), errNoWrite)
		w.is(m.SetBudget(w.ctx, chunk/2), errNoWrite)

		f.mended.Store(true)
		w.read(m, b, 0, 3*chunk)
		w.read(w.h, f.buffer, 0, f.Len())
	})
}

func TestNoLeaseIsAwaitedThatCouldNotMakeUpForAnUnsavableVictim(t *testing.T) {
	inBubble(t, sim.Config{}, 3*chunk, func(w *world, m *tracker.Memory) {
		w.unsavable(m, 1, 2*chunk)
		defer w.acquire(m, w.register(chunk).Read(0, chunk)).Release()
		_ = w.refuses(m, w.register(2*chunk).Read(0, 2*chunk), errNoWrite)
		w.is(m.SetBudget(w.ctx, chunk), errNoWrite)
	})
}

func TestUnsavableVictimIsOrdinaryOnceItIsClean(t *testing.T) {
	inBubble(t, sim.Config{}, 3*chunk, func(w *world, m *tracker.Memory) {
		f := w.unsavable(m, 1, chunk)
		held := w.acquire(m, w.register(chunk).Read(0, chunk))
		defer held.Release()
		waiter := w.toucher(m, w.register(2*chunk).Read(0, 2*chunk))
		waiter.running()
		f.mended.Store(true)
		w.ok(f.Flush(w.ctx))
		w.ok(waiter.wait())
	})
}

func TestManyUnsavableVictimsAreTriedOnce(t *testing.T) {
	const n = 2000
	inBubble(t, sim.Config{}, (n+1)*kib, func(w *world, m *tracker.Memory) {
		f := w.unsavable(m, n, kib)
		for range 100 {
			w.touch(m, w.register(kib, tracker.Priority(1)).Read(0, kib))
		}
		w.equal("the writes tried", f.refusals.Load(), n)
	})
}

func TestOnlyTheFirstAsyncLeaseMeetsAnUnsavableVictim(t *testing.T) {
	inBubble(t, sim.Config{}, 2*chunk, func(w *world, m *tracker.Memory) {
		w.unsavable(m, 1, chunk)
		for i := range 10 {
			l := w.acquire(m, w.register(chunk, tracker.Priority(1)).Read(0, chunk).Async())
			if err := l.Wait(w.ctx); i == 1 {
				w.is(err, errNoWrite)
				w.is(err, fault.ErrBrokenPromise)
			} else {
				w.ok(err)
			}
			l.Release()
			synctest.Wait()
		}
	})
}

func TestAcquireOutlivesTheBrokenPromiseOfAPrefetch(t *testing.T) {
	inBubble(t, sim.Config{}, 2*chunk, func(w *world, m *tracker.Memory) {
		w.unsavable(m, 1, chunk)
		w.touch(m, w.register(chunk, tracker.Priority(1)).Read(0, chunk))
		b, gate := w.register(chunk), w.sims[0].Stall(sim.Download)
		w.ok(m.Prefetch(w.ctx, b.Read(0, chunk)))
		time.AfterFunc(time.Millisecond, gate.Resume)
		w.read(m, b, 0, chunk)
	})
}

func TestCallIsNotFailedByAnothersWriteBack(t *testing.T) {
	inBubble(t, sim.Config{}, chunk, func(w *world, m *tracker.Memory) {
		w.write(m, w.register(chunk), 0, chunk, 1)
		gate := w.sims[0].Stall(sim.Download)
		w.sims[0].Fail(sim.Fault{Ops: sim.Download, Late: true})
		first := w.toucher(m, w.fresh(chunk))
		synctest.Wait()
		second := w.toucher(m, w.fresh(chunk))
		synctest.Wait()
		gate.Resume()
		w.ok(second.wait())
		_ = first.wait() // it has the error, unless the second has made room for it by then
	})
}

func TestFailedDownloadTakesTheNextVictim(t *testing.T) {
	inBubble(t, sim.Config{}, 2*chunk, func(w *world, m *tracker.Memory) {
		a, b := w.register(chunk), w.register(chunk)
		w.write(m, a, 0, chunk, 1)
		w.write(m, b, 0, chunk, 2)
		w.sims[0].Fail(sim.Fault{Ops: sim.Download, Late: true})
		w.read(m, w.register(chunk), 0, chunk)
		w.read(w.h, a, 0, chunk)
		w.read(w.h, b, 0, chunk)
	})
}

// The pages for a write-back come from the host's cache, whose first victims cannot be saved.
func TestCopyTakesTheNextVictimForItsOwnRoom(t *testing.T) {
	w := tieredWorld(t, chunk, tracker.HostBudget(32*chunk))
	w.ok(w.h.SetBudget(w.ctx, 9*chunk+w.h.Stats().Staging))
	w.unsavable(w.h, 8, chunk)
	w.read(w.h, w.file(chunk, tracker.Priority(1)).buffer, 0, chunk)
	first, second := w.allocate(chunk), w.allocate(chunk)
	w.write(w.d[0], first, 0, chunk, 1)
	w.write(w.d[0], second, 0, chunk, 2)
	_ = w.refuses(w.d[0], first.Read(0, chunk), errNoWrite) // now the host has only what cannot go
	w.read(w.h, first, 0, chunk)
	w.ok(second.Discard(w.ctx, 0, chunk))
}
