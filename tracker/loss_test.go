package tracker_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/residency/residency/device"
	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/tracker"
)

func TestSlideLosesNothingThatTheHostDropsMeanwhile(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := tieredWorld(t, slideBudget, tracker.HostBudget(mib))
		m, f := w.d[0], w.file(slideBuffer)
		w.write(w.h, f.buffer, 0, slideWindow, 1)
		gate := w.sims[0].Stall(sim.Local)
		w.sims[0].Fail(sim.Fault{Ops: sim.Local, Late: true})
		window := w.spawn(func() (err error) {
			for lo := 0; err == nil; lo += kib {
				err = w.toucher(m, f.Read(lo, lo+slideWindow)).wait()
			}
			return err
		})
		<-gate.Reached()
		evict := w.spawn(func() error { return w.h.Evict(w.ctx, f) })
		synctest.Wait()
		gate.Resume()
		w.is(window.wait(), sim.ErrInjected)
		w.ok(evict.wait())
		w.ok(w.tr.Close(w.ctx))
		w.stored(f)
	})
}

// Otherwise the lease would be granted on lost bytes, and what it writes would be lost too.
func TestAcquireFailsIfBytesAreLostBeforeAllItsCopiesHaveEnded(t *testing.T) {
	w := simWorld(t)
	b := w.register(2 * kib)
	w.write(w.d[0], b, 0, kib, 1)
	w.write(w.d[1], b, kib, 2*kib, 2)
	gate := w.sims[1].Stall(sim.Download)
	both := w.toucher(w.h, b.ReadWrite(0, 2*kib))
	<-gate.Reached()
	w.sims[0].Lose()
	_ = w.refuses(w.d[0], w.register(kib).Read(0, kib), tracker.ErrLost)
	gate.Resume()
	w.is(both.wait(), tracker.ErrLost)
	w.read(w.h, b, kib, 2*kib)
	w.write(w.h, b, 0, kib, 3)
}

func TestBlockOfABrokenPromiseLastsAsLongAsItsLeases(t *testing.T) {
	for _, heirs := range []int{1, 3} {
		synctest.Test(t, func(t *testing.T) {
			w := simWorld(t, tracker.Budget(4096))
			m, victim := w.d[0], w.register(4096)
			w.update(m, victim, 0, 4096, 1)
			gate := w.sims[0].Stall(sim.Download)
			w.sims[0].Fail(sim.Fault{Ops: sim.Download, Late: true})
			for range heirs - 1 {
				w.touch(m, w.register(4096).Read(0, 4096).Async())
			}
			l := w.acquire(m, w.register(4096).Write(0, 4096).Async())
			gate.Resume()
			w.is(l.Wait(w.ctx), sim.ErrInjected)

			w.read(m, victim, 0, 4096)
			evict := w.spawn(func() error { return errors.Join(m.Evict(w.ctx, victim), m.Trim(w.ctx)) })
			synctest.Wait()
			ev, err := m.Device().Queue().Fill(device.Fill{Mem: l.Mem(), Offset: l.Offset(), Size: l.Size(), After: l.Events()})
			w.ok(err)
			w.is(ev.Wait(w.ctx), device.ErrSkipped)
			l.ReleaseAfter(ev)
			w.ok(evict.wait())
			w.equal("allocated bytes", w.sims[0].Counters().Allocated, 0)
			w.read(w.h, victim, 0, 4096)
		})
	}
}

func TestPurgeableFileKeepsWhatTheHostWrote(t *testing.T) {
	for name, meanwhile := range map[string]func(*world, *file){
		"nothing":        func(*world, *file) {},
		"the host drops": func(w *world, f *file) { w.ok(w.h.Evict(w.ctx, f)) },
		"a device reads, and both drop": func(w *world, f *file) {
			w.read(w.d[0], f.buffer, 0, chunk)
			w.ok(w.h.Evict(w.ctx, f))
			w.ok(w.d[0].Evict(w.ctx, f))
		},
	} {
		t.Run(name, func(t *testing.T) {
			w := tieredWorld(t, mib, tracker.HostBudget(mib))
			f := w.file(2*chunk, tracker.Purgeable())
			w.write(w.h, f.buffer, 0, chunk, 1)
			w.touch(w.d[1], f.Write(chunk, 2*chunk))
			meanwhile(w, f)
			w.moves(0, 0, func() { w.ok(f.Unregister(w.ctx)) })
			w.stored(f)
		})
	}
}

func TestHoldThatWaitsIsNotCounted(t *testing.T) {
	for writer := range 3 {
		synctest.Test(t, func(t *testing.T) {
			w := simWorld(t)
			m, dev, b := w.d[0], w.sims[0], w.register(kib)
			foreign, err := dev.Alloc(device.Allocation{Size: kib})
			w.ok(err)
			first, err := m.Adopt(w.ctx, b.Read(0, kib), foreign, 0)
			w.ok(err)
			w.write(m, b, 0, kib, 1)
			l := w.acquire([]*tracker.Memory{w.h, m, w.d[1]}[writer], b.ReadWrite(0, 512))
			ctx, cancel := context.WithCancel(w.ctx)
			second := w.spawn(func() error { _, err := m.Hold(ctx, b.Read(0, kib), tracker.Always); return err })
			synctest.Wait()
			release := w.spawn(func() error { // the memory is its owner's again as soon as this returns
				return errors.Join(first.Release(w.ctx), dev.Free(foreign))
			})
			synctest.Wait()
			cancel()
			w.is(second.wait(), context.Canceled)
			l.Release()
			w.ok(release.wait())
			w.equal("held ranges", int64(len(m.Holds())), 0)
			w.read(w.h, b, 0, kib)
		})
	}
}

func TestCancelledHostWriteLeavesTheOldContents(t *testing.T) {
	w := simWorld(t)
	b := w.register(4096)
	for _, a := range []tracker.Access{b.Write(0, 4096), b.Write(100, 200).Async()} {
		w.write(w.d[0], b, 0, 4096, 1)
		w.moves(0, 0, func() { w.acquire(w.h, a).Cancel() })
		w.read(w.h, b, 0, 4096)
	}
}

func TestBytesEvictedUnderACancelledHostWriteAreReported(t *testing.T) {
	w := simWorld(t, tracker.Budget(4096))
	b := w.register(4096)
	w.write(w.d[0], b, 0, 4096, 1)
	l := w.acquire(w.h, b.Write(0, 100))
	w.moves(4096, 4096-100, func() { w.read(w.d[0], w.register(4096), 0, 4096) })
	l.Cancel()
	w.read(w.h, b, 100, 4096)
	w.is(b.Unregister(w.ctx), tracker.ErrLost)
}

func TestFlushReportsLossesThatNobodyAskedFor(t *testing.T) {
	for name, create := range map[string]func(*world) *buffer{
		"slice":     func(w *world) *buffer { return w.register(chunk) },
		"file":      func(w *world) *buffer { return w.file(chunk).buffer },
		"allocated": func(w *world) *buffer { return w.allocate(chunk) },
	} {
		t.Run(name, func(t *testing.T) {
			w := tieredWorld(t, mib)
			b := create(w)
			w.ok(b.Discard(w.ctx, 0, 10))
			w.acquire(w.d[0], b.Write(10, 20)).Abort()
			w.ok(b.Flush(w.ctx))

			w.write(w.d[0], b, 128, 256, 1)
			w.write(w.d[1], b, 256, chunk, 2)
			w.sims[0].Lose()
			var lost *tracker.LostError
			if err := b.Flush(w.ctx); !errors.As(err, &lost) || lost.Range.Lo != 128 || lost.Range.Hi != 256 {
				t.Fatalf("got %v", err)
			}
			w.read(w.h, b, 256, chunk)
			w.ok(b.Discard(w.ctx, 128, 256))
			w.ok(b.Flush(w.ctx))
		})
	}
}

func TestTeardownSavesEveryBufferThatItCan(t *testing.T) {
	const dead = 20
	for _, name := range []string{"Close", "Detach"} {
		t.Run(name, func(t *testing.T) {
			w := tieredWorld(t, 64*mib)
			end := map[string]func(context.Context) error{"Close": w.tr.Close, "Detach": w.d[0].Detach}[name]
			var slices []*buffer
			var files []*file
			for i := range 64 {
				slices = append(slices, w.register(kib))
				if w.write(w.d[0], slices[i], 0, kib, byte(i)); i < dead {
					files = append(files, w.file(kib, tracker.Label(fmt.Sprint("file ", i))))
					w.write(w.d[0], files[i].buffer, 0, kib, 1)
					w.ok(files[i].f.Close())
				}
			}
			err := end(w.ctx)
			w.is(err, os.ErrClosed)
			for i, f := range files {
				if !strings.Contains(err.Error(), fmt.Sprintf(`"file %d"`, i)) {
					t.Errorf("file %d is not in %v", i, err)
				}
				w.read(w.d[0], f.buffer, 0, kib)
				w.ok(f.Discard(w.ctx, 0, kib))
			}
			for _, b := range slices {
				w.same(b.xs, b.want)
			}
			w.ok(end(w.ctx))
		})
	}
}

func TestLeaseThatHoldsUpCloseKeepsNoOtherBufferUnsaved(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := simWorld(t)
		var all []*buffer
		for i := range 64 {
			all = append(all, w.register(kib))
			w.write(w.d[0], all[i], 0, kib, byte(i))
			defer w.acquire(w.h, w.register(kib).Read(0, 1)).Release()
		}
		w.is(w.tr.Close(w.soon()), context.DeadlineExceeded)
		for _, b := range all {
			w.same(b.xs, b.want)
		}
	})
}

func TestCloseReportsEveryLostBuffer(t *testing.T) {
	w := simWorld(t)
	const lost = 40
	for range lost {
		w.write(w.d[0], w.register(kib), 0, kib, 1)
	}
	w.sims[0].Lose()
	err := w.tr.Close(w.ctx)
	w.is(err, tracker.ErrLost)
	w.equal("buffers reported", int64(strings.Count(err.Error(), "of buffer")), lost)
}

func TestWaitsThatAreCutShortSayWhatFor(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := simWorld(t)
		m, b := w.d[0], w.register(kib)
		defer w.sims[0].Stall(sim.Upload | sim.Launch).Resume()
		fetching := w.acquire(m, b.Read(0, 128).Async())
		defer fetching.Release()
		ev := w.incrementer(m)(b, 512, kib)
		following := w.acquire(m, b.Read(512, kib).Async())
		defer following.Release()
		block, err := m.Alloc(w.ctx, kib)
		w.ok(err)
		w.ok(block.Free(ev))
		for i, wait := range []func(context.Context) error{fetching.Wait, following.Wait, m.Trim} {
			if err := wait(w.soon()); !errors.Is(err, context.DeadlineExceeded) || !errors.As(err, new(*tracker.WaitError)) {
				t.Errorf("wait %d gave %v", i, err)
			}
		}
	})
}

func TestDeadFileEndsOnceItIsDiscarded(t *testing.T) {
	w := tieredWorld(t, mib)
	flushed, evicted, dirty := w.file(chunk), w.file(chunk), w.file(chunk)
	for _, f := range []*file{flushed, evicted, dirty} {
		w.write(w.d[0], f.buffer, 0, chunk, 1)
	}
	w.ok(flushed.Flush(w.ctx))
	w.ok(w.d[0].Evict(w.ctx, evicted))
	for _, f := range []*file{flushed, evicted, dirty} {
		w.ok(f.f.Close())
	}
	w.ok(evicted.Discard(w.ctx, 0, chunk))
	w.ok(dirty.Discard(w.ctx, 0, chunk))
	w.ok(w.tr.Close(w.ctx))
}
