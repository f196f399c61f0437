package tracker_test

import (
	"context"
	"sync"
	"testing"

	"github.com/residency/residency/device"
	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/tracker"
)

const (
	cachedRange  = 4 * chunk // the least that is pinned
	cachedRanges = 6
	cachePasses  = 12
)

// A cacheWorld has two devices with room for one range each, and a file that fits the host.
type cacheWorld struct {
	*world
	b *file
}

func newCacheWorld(t *testing.T, pinning device.Pinning, opts ...tracker.MemoryOption) cacheWorld {
	t.Helper()
	config := sim.Config{Pinning: pinning}
	tr := tracker.New(tracker.HostBudget(4 * cachedRanges * cachedRange))
	w := worldOf(t, tr, []device.Device{sim.New(config), sim.New(config)}, append(opts, tracker.Budget(cachedRange))...)
	return cacheWorld{w, w.file(cachedRanges * cachedRange)}
}

func (w cacheWorld) loop(m *tracker.Memory, passes int) {
	for i := range passes * cachedRanges {
		at := i % cachedRanges * cachedRange
		w.read(m, w.b.buffer, at, at+cachedRange)
	}
}

// cachePinned returns what a device has pinned, less its staging, which these budgets keep small.
func (w cacheWorld) cachePinned(dev int) int64 {
	return w.sims[dev].Counters().Pinned / cachedRange * cachedRange
}

func TestHostCacheIsPinnedOnceItIsCopiedAgainAndAgain(t *testing.T) {
	w := newCacheWorld(t, device.PinHost)
	w.loop(w.d[0], 1)
	staging := w.sims[0].Counters().Pinned
	w.loop(w.d[0], cachePasses)
	if pinned, held := w.sims[0].Counters().Pinned-staging, w.h.Stats().Idle; pinned < (cachedRanges-1)*cachedRange || pinned > held {
		t.Fatalf("%d B are pinned, of %d that the host holds", pinned, held)
	}
	w.equal("pinned by the device that copied nothing", w.cachePinned(1), 0)

	w.update(w.d[0], w.b.buffer, 0, cachedRange, 7)
	w.read(w.h, w.b.buffer, 0, cachedRange)
	w.ok(w.h.Evict(w.ctx, w.b))
	w.ok(w.h.Trim(w.ctx))
	w.equal("pinned after the host gave its memory back", w.sims[0].Counters().Pinned, staging)
}

func TestPinnedHostCacheSkipsStaging(t *testing.T) {
	const size, ranges = 4 << 20, 3
	dev := sim.New(sim.Config{Pinning: device.PinHost})
	w := worldOf(t, tracker.New(tracker.HostBudget(16*size)), []device.Device{dev}, tracker.Budget(size))
	b := w.file(ranges * size)
	var copies []int64 // in each pass
	for range cachePasses {
		before := dev.Counters().Copies
		for i := range ranges {
			w.touch(w.d[0], b.Read(i*size, (i+1)*size))
		}
		copies = append(copies, dev.Counters().Copies-before)
	}
	if copies[1] <= ranges || copies[cachePasses-1] != ranges {
		t.Errorf("passes over %d ranges took %v copies: want pieces at first, and then one for each", ranges, copies)
	}
}

func TestHostCacheIsNotPinnedAtACost(t *testing.T) {
	for name, w := range map[string]cacheWorld{
		"of device memory":      newCacheWorld(t, device.PinMirrored),
		"that the user refused": newCacheWorld(t, device.PinHost, tracker.Staging(0)),
	} {
		w.loop(w.d[0], cachePasses)
		w.equal("pinned at a cost "+name, w.cachePinned(0), 0)
	}
}

func TestRefusedPinOfHostCacheIsTriedAgainLater(t *testing.T) {
	w := newCacheWorld(t, device.PinHost)
	w.loop(w.d[0], 1)
	fired := w.sims[0].Fail(sim.Fault{Ops: sim.Pin, Err: device.ErrOutOfMemory})
	w.loop(w.d[0], 3*cachePasses)
	if !fired() || w.cachePinned(0) < (cachedRanges-1)*cachedRange {
		t.Errorf("refused: %v; %d B are pinned", fired(), w.cachePinned(0))
	}
}

func TestDetachUnpinsHostCacheAfterOtherDevicesCopies(t *testing.T) {
	w := newCacheWorld(t, device.PinHost)
	w.loop(w.d[0], cachePasses)
	w.ok(w.d[0].Evict(w.ctx, w.b))
	gate := w.sims[1].Stall(sim.Upload)
	reader := w.toucher(w.d[1], w.b.Read(2*cachedRange, 3*cachedRange))
	<-gate.Reached()
	w.is(w.d[0].Detach(w.soon()), context.DeadlineExceeded)
	gate.Resume()
	w.ok(reader.wait())
	w.loop(w.d[0], 1)
	w.ok(w.d[0].Detach(w.ctx))
	w.equal("pinned after Detach", w.sims[0].Counters().Pinned, 0)
	w.loop(w.d[1], 1)
}

// The devices report a pin that ends under a copy, and the world any that is left.
func TestHostCacheIsPinnedAndFreedBesideCopies(t *testing.T) {
	w := newCacheWorld(t, device.PinHost)
	var wg sync.WaitGroup
	for _, m := range w.d {
		wg.Go(func() {
			for range 3 {
				w.loop(m, cachePasses)
				w.ok(w.h.Evict(w.ctx, w.b))
				w.ok(w.h.Trim(w.ctx))
			}
			w.ok(m.Detach(w.ctx))
		})
	}
	wg.Wait()
}

func TestDetachWaitsForAPinUnderWay(t *testing.T) {
	w := newCacheWorld(t, device.PinHost)
	w.loop(w.d[0], 2)
	gate := w.sims[0].Block(sim.Pin)
	user := w.spawn(func() error {
		for i := 0; ; i++ {
			at := i % cachedRanges * cachedRange
			l, err := w.d[0].Acquire(w.ctx, w.b.Read(at, at+cachedRange))
			if err != nil {
				return err
			}
			l.Release()
		}
	})
	<-gate.Reached()
	w.is(w.d[0].Detach(w.soon()), context.DeadlineExceeded)
	gate.Resume()
	w.ok(w.d[0].Detach(w.ctx))
	w.is(user.wait(), tracker.ErrClosed)
	w.equal("pinned", w.sims[0].Counters().Pinned, 0)
}
