package tracker_test

import (
	"errors"
	"fmt"
	"math/bits"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/tracker"
)

func (w *world) allocate(n int, opts ...tracker.BufferOption) *buffer {
	w.Helper()
	b, err := tracker.Allocate[byte](w.tr, n, opts...)
	w.ok(err)
	return &buffer{Buffer: b, want: make([]byte, n)}
}

// spillWorld has room for so many chunks on each device and on the host.
func spillWorld(t *testing.T, onDevice, onHost int64, opts ...tracker.Option) *world {
	t.Helper()
	w := tieredWorld(t, onDevice*chunk, append(opts, tracker.HostBudget(onHost*chunk), tracker.SpillDir(t.TempDir()))...)
	w.ok(w.h.SetBudget(w.ctx, onHost*chunk+w.h.Stats().Staging))
	return w
}

func TestBytesPastTheHostBudgetAreSpilled(t *testing.T) {
	const chunks = 40
	for _, through := range []string{"device", "host"} {
		t.Run(through, func(t *testing.T) {
			w := spillWorld(t, 2, 4)
			b, m := w.allocate(chunks*chunk), w.h
			if through == "device" {
				m = w.d[0]
			}
			for i := range chunks {
				w.update(m, b, i*chunk, (i+1)*chunk, byte(i))
				if spilled := w.tr.Disk().Stats().Uploaded; i < 4 && spilled > 0 {
					t.Fatalf("%d B were spilled with room on the host", spilled)
				}
			}
			for pass := range 3 {
				for i := range chunks {
					w.read([]*tracker.Memory{m, w.d[1], w.h}[pass], b, i*chunk, (i+1)*chunk)
				}
			}
			if s, d := w.h.Stats(), w.tr.Disk().Stats(); s.Peak > s.Budget || d.Uploaded > chunks*chunk || d.Held == 0 {
				t.Errorf("the host has %+v, and the disk %+v", s, d)
			}
			w.ok(b.Unregister(w.ctx))
			w.equal("spill space in use", w.tr.Disk().Stats().Held, 0)
		})
	}
}

func TestSetFitsWithBothBudgetsDirty(t *testing.T) {
	w := spillWorld(t, 4, 4)
	b := w.allocate(16 * chunk)
	for i := range 8 {
		w.write([]*tracker.Memory{w.h, w.d[0]}[i%2], b, i*chunk, (i+1)*chunk, byte(i))
	}
	ls, err := w.tr.AcquireAll(w.ctx, b.ReadWrite(8*chunk, 12*chunk).On(w.h), b.ReadWrite(12*chunk, 16*chunk).On(w.d[0]))
	w.ok(err)
	ls.Release()
	for i := range 4 {
		w.read(w.h, b, 4*i*chunk, 4*(i+1)*chunk)
	}
	err = w.refuses(w.h, b.Read(0, 4*chunk+1), tracker.ErrOutOfMemory)
	if !strings.Contains(err.Error(), "out of host memory") {
		t.Error(err)
	}
}

func TestSpillingFollowsPrioritiesAndHintsAndDropsPurgeableBytes(t *testing.T) {
	w := spillWorld(t, 1, 3)
	kept, hinted, purgeable, rest := w.allocate(chunk, tracker.Priority(1)), w.allocate(chunk), w.allocate(chunk, tracker.Purgeable()), w.allocate(8*chunk)
	for _, b := range []*buffer{kept, hinted, purgeable} {
		w.write(w.h, b, 0, chunk, 1)
	}
	w.ok(w.h.Hint(hinted.Read(0, chunk), 5))
	for i := range 8 {
		w.write(w.h, rest, i*chunk, (i+1)*chunk, 2)
	}
	w.equal("bytes spilled", w.tr.Disk().Stats().Uploaded, 7*chunk)
	w.read(w.h, kept, 0, chunk)
	w.read(w.h, hinted, 0, chunk)
	w.equal("bytes read", w.tr.Disk().Stats().Downloaded, 0)
	_ = w.refuses(w.h, purgeable.Read(0, chunk), tracker.ErrLost)
}

func TestFullSpillFileLosesNothing(t *testing.T) {
	w := spillWorld(t, 1, 1, tracker.SpillLimit(2*chunk))
	b := w.allocate(5 * chunk)
	for i := range 4 {
		w.write(w.d[0], b, i*chunk, (i+1)*chunk, byte(i))
	}
	_, err := w.d[0].Acquire(w.ctx, b.Write(4*chunk, 5*chunk))
	if !errors.As(err, new(*tracker.FileError)) {
		t.Fatalf("got %v", err)
	}
	w.read(w.d[0], b, 3*chunk, 4*chunk)
	w.ok(b.Discard(w.ctx, 0, 2*chunk))
	w.write(w.d[0], b, 4*chunk, 5*chunk, 4)
	for i := 2; i < 5; i++ {
		w.read(w.h, b, i*chunk, (i+1)*chunk)
		w.ok(b.Discard(w.ctx, i*chunk, (i+1)*chunk))
	}
}

func TestDetachSpills(t *testing.T) {
	w := spillWorld(t, 4, 1)
	b := w.allocate(4 * chunk)
	for i := range 4 {
		w.write(w.d[0], b, i*chunk, (i+1)*chunk, byte(i))
	}
	staging := w.h.Stats().Staging
	w.ok(w.d[0].Detach(w.ctx))
	if left := w.h.Stats().Staging; left >= staging {
		t.Errorf("staging takes %d B, and took %d", left, staging)
	}
	w.read(w.d[1], b, 0, 4*chunk)
}

func TestHostBudgetWithNoSpillDirCountsPages(t *testing.T) {
	w := tieredWorld(t, chunk, tracker.HostBudget(16*chunk))
	b, room := w.allocate(64*chunk), int(w.h.Room()/chunk)
	for i := range room + 1 {
		w.write(w.d[0], b, i*chunk, (i+1)*chunk, byte(i))
	}
	w.equal("locked bytes", w.h.Stats().Locked, int64(room)*chunk)
	var full *tracker.OutOfMemoryError
	for _, m := range []*tracker.Memory{w.d[0], w.h} {
		if err := w.refuses(m, b.Write(60*chunk, 61*chunk), tracker.ErrOutOfMemory); !errors.As(err, &full) || full.Device != "host" {
			t.Fatalf("got %v", err)
		}
	}
	w.read(w.h, b, 0, room*chunk)
	w.ok(b.Discard(w.ctx, 0, 2*chunk))
	w.write(w.d[0], b, 60*chunk, 61*chunk, 1)
	w.read(w.h, b, 2*chunk, (room+1)*chunk)
	w.ok(b.Unregister(w.ctx))
	w.equal("locked bytes", w.h.Stats().Locked, 0)
}

func TestTiersCacheDifferentBytesOfALoop(t *testing.T) {
	const onDevice, onHost, chunks, passes = 24, 24, 96, 6
	for _, write := range []bool{false, true} {
		for _, async := range []bool{false, true} {
			t.Run(fmt.Sprintf("write=%t,async=%t", write, async), func(t *testing.T) {
				w := spillWorld(t, onDevice, onHost)
				b := w.allocate(chunks * chunk)
				access := b.ReadWrite
				if !write {
					access = w.file(chunks*chunk, tracker.ReadOnly()).Read
				}
				var before int64
				for i := range (3 + passes) * chunks {
					if i == 3*chunks {
						before = w.tr.Disk().Stats().Downloaded
					}
					a := access(i%chunks*chunk, (i%chunks+1)*chunk)
					if async {
						a = a.Async()
					}
					l := w.acquire(w.d[0], a)
					w.ok(l.Wait(w.ctx))
					l.Release()
				}
				got, least := (w.tr.Disk().Stats().Downloaded-before)/passes, int64(chunks-onDevice-onHost)*chunk
				if t.Logf("%.3f", float64(got)/float64(least)); got > least*115/100 {
					t.Errorf("a pass reads %d B, and %d is the least", got, least)
				}
			})
		}
	}
}

func TestHostCacheFollowsANewLoop(t *testing.T) {
	w := spillWorld(t, 2, 16)
	for range 2 {
		f := w.file(16*chunk, tracker.ReadOnly())
		var before int64
		for range 5 {
			before = w.tr.Disk().Stats().Downloaded
			for i := range 16 {
				w.read(w.d[0], f.buffer, i*chunk, (i+1)*chunk)
			}
		}
		w.equal("bytes read in the last pass", w.tr.Disk().Stats().Downloaded-before, 0)
	}
}

func TestVastBufferCostsWhatIsUsed(t *testing.T) {
	const size = 1 << (bits.UintSize/4 + 22) // 256 GiB, where an int has 64 bits
	w := spillWorld(t, 1, 1)
	b, err := tracker.Allocate[byte](w.tr, size)
	w.ok(err)
	for lo := 0; lo < size; lo += size / 8 {
		w.touch(w.d[0], b.ReadWrite(lo, lo+chunk))
	}
	w.equal("spill space in use", w.tr.Disk().Stats().Held, 6*chunk)
}

func TestBadHostOptionsAreReported(t *testing.T) {
	missing := filepath.Join(t.TempDir(), "missing")
	for want, opts := range map[error][]tracker.Option{
		tracker.ErrInvalid: {tracker.HostBudget(0)},
		os.ErrNotExist:     {tracker.HostBudget(mib), tracker.SpillDir(missing)},
	} {
		tr := tracker.New(opts...)
		if _, err := tracker.Allocate[byte](tr, 1); !errors.Is(err, want) {
			t.Errorf("got %v, want %v", err, want)
		}
		if err := tr.Close(t.Context()); err != nil {
			t.Error(err)
		}
	}
}

func TestAllocatedBytesTakeTheRoomOfFiles(t *testing.T) {
	for _, use := range []string{"prefetched", "leased", "written back"} {
		t.Run(use, func(t *testing.T) {
			w := tieredWorld(t, chunk, tracker.HostBudget(2*chunk))
			w.ok(w.h.SetBudget(w.ctx, chunk+w.h.Stats().Staging))
			f, b := w.file(chunk), w.allocate(chunk)
			if use == "leased" {
				l := w.acquire(w.h, f.Read(0, chunk))
				_ = w.refuses(w.h, b.Read(0, chunk).Try(), tracker.ErrOutOfMemory)
				waiter := w.toucher(w.h, b.Read(0, chunk))
				waiter.running()
				l.Release()
				w.ok(waiter.wait())
				return
			}
			w.ok(w.h.Prefetch(w.ctx, f.Read(0, chunk)))
			tracker.AwaitJobs(w.tr)
			if use == "written back" {
				w.write(w.d[0], b, 0, chunk, 1)
				w.ok(w.d[0].Evict(w.ctx, b))
			}
			w.read(w.h, b, 0, chunk)
		})
	}
}

// The write-back waits for a copy, with a ref on its destination, whose eviction begins meanwhile.
func TestWriteBackOutlastsTheEvictionOfItsDestination(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := spillWorld(t, 1, 4)
		b := w.allocate(chunk)
		w.read(w.h, b, 0, chunk)
		w.write(w.d[0], b, 0, chunk, 1)
		gate := w.sims[0].Stall(sim.Download)
		device := w.spawn(func() error { return w.d[0].Evict(w.ctx, b) })
		synctest.Wait()
		host := w.spawn(func() error { return w.h.Evict(w.ctx, b) })
		synctest.Wait()
		gate.Resume()
		w.ok(device.wait())
		w.ok(host.wait())
		w.read(w.h, b, 0, chunk)
	})
}

func TestSetThatDoesNotFitTheHostTakesNothing(t *testing.T) {
	w := tieredWorld(t, chunk, tracker.HostBudget(2*chunk))
	a, b := w.allocate(chunk), w.allocate(chunk)
	_, err := w.h.AcquireAll(w.ctx, a.Write(0, chunk), b.Write(0, chunk))
	w.is(err, tracker.ErrOutOfMemory)
	w.equal("locked bytes", w.h.Stats().Locked, 0)
}

func TestSetThatGetsNoRoomOnADeviceTakesNoPages(t *testing.T) {
	w := tieredWorld(t, chunk, tracker.HostBudget(16*chunk))
	m, out, in := w.d[0], w.allocate(chunk), w.register(2*chunk)
	l := w.acquire(m, in.Read(0, chunk))
	write, read := out.Write(0, chunk).On(w.h), in.Read(chunk, 2*chunk).On(m)
	_, err := w.tr.AcquireAll(w.ctx, write, read.Try())
	w.is(err, tracker.ErrOutOfMemory)
	w.equal("locked bytes after a Try", w.h.Stats().Locked, 0)

	set := w.spawn(func() error {
		ls, err := w.tr.AcquireAll(w.ctx, write, read)
		ls.Release()
		return err
	})
	w.until(func() bool { return tracker.Stuck(m) })
	w.equal("locked bytes during a wait", w.h.Stats().Locked, 0)
	l.Release()
	w.ok(set.wait())
	w.equal("locked bytes", w.h.Stats().Locked, chunk)
}

// The pages for one victim need the room of a replica, whose write-back follows that of the other.
func TestWriteBacksOfAFileAndOfAllocatedBytesTogether(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := tieredWorld(t, 2*chunk, tracker.HostBudget(2*chunk))
		w.ok(w.h.SetBudget(w.ctx, chunk+w.h.Stats().Staging))
		f, b := w.file(chunk), w.allocate(chunk)
		w.write(w.d[0], f.buffer, 0, chunk, 1)
		w.update(w.h, f.buffer, 0, chunk, 2)
		w.write(w.d[0], f.buffer, 0, chunk/2, 3)
		w.write(w.d[0], b, 0, chunk, 4)
		w.read(w.d[0], w.register(2*chunk), 0, 2*chunk)
		w.read(w.h, b, 0, chunk)
		w.ok(f.Flush(w.ctx))
		w.stored(f)
	})
}

func TestFlushOfAllocatedBytesOnlyChecks(t *testing.T) {
	w := spillWorld(t, 1, 1)
	b := w.allocate(chunk)
	w.write(w.d[0], b, 0, chunk, 1)
	w.moves(0, 0, func() { w.ok(b.Flush(w.ctx)) })
	w.ok(b.Unregister(w.ctx))
	w.is(b.Flush(w.ctx), tracker.ErrClosed)
}

// The host has room for either half, and drops the other because the device still has it.
func TestWriteBackEndsThoughTheHostKeepsDroppingItsOtherHalf(t *testing.T) {
	w := spillWorld(t, 2, 1)
	b := w.allocate(2 * chunk)
	w.write(w.d[0], b, 0, 2*chunk, 1)
	w.read(w.h, b, 0, chunk)
	w.ok(w.d[0].Evict(w.ctx, b))
	w.read(w.d[1], b, 0, 2*chunk)
}
