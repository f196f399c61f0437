package tracker_test

import (
	"bytes"
	"context"
	"errors"
	"sync"
	"testing"

	"github.com/residency/residency/internal/engine"
	"github.com/residency/residency/internal/engine/coherence"

	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/region"
	"github.com/residency/residency/tracker"
)

// A peer is a coherence.Guard that a test plays the other process of.
type peer struct {
	xs []byte

	mu sync.Mutex
	// Guarded by mu.
	busy, ended   bool
	changed       bool
	claims        int
	waiting       int
	current, lost int64  // bytes given to Wrote
	seen          []byte // the host bytes at the last Wrote; nil if they were lost
}

func (p *peer) with(f func()) { p.mu.Lock(); defer p.mu.Unlock(); f() }

func (p *peer) is(f func() bool) func() bool {
	return func() (ok bool) { p.with(func() { ok = f() }); return ok }
}

func (p *peer) TryLock(coherence.Claim) (ok bool, _ error) {
	p.with(func() {
		if ok = !p.busy; ok {
			p.claims++
		}
	})
	return ok, nil
}

func (p *peer) Wait(ctx context.Context, _ coherence.Claim) error {
	p.with(func() { p.waiting++ })
	defer p.with(func() { p.waiting-- })
	<-ctx.Done()
	return ctx.Err()
}

func (p *peer) Changes(s region.Shape, changed func(region.Range, error)) {
	p.with(func() {
		if p.changed {
			p.changed = false
			changed(s.Bounds(), nil)
		}
	})
}

func (p *peer) Wrote(s region.Shape, lost bool) {
	p.with(func() {
		if lost {
			p.seen, p.lost = nil, p.lost+s.Size()
		} else {
			p.seen, p.current = bytes.Clone(p.xs), p.current+s.Size()
		}
	})
}

func (p *peer) Unlock(coherence.Claim) { p.with(func() { p.claims-- }) }
func (p *peer) End()                   { p.with(func() { p.ended = true }) }

func (w *world) guarded(n int) (*buffer, *peer) {
	p := new(peer)
	b := w.register(n, tracker.BufferOption(engine.WithGuard(p)))
	p.xs = b.xs
	return b, p
}

func TestGuardedWriteIsOnTheHostBeforeItsClaimEnds(t *testing.T) {
	w := simWorld(t)
	b, p := w.guarded(4096)
	w.update(w.d[0], b, 0, 4096, 1)
	w.same(p.seen, b.want)

	gate := w.sims[0].Stall(sim.Download)
	w.incrementer(w.d[0])(b, 0, 4096)
	<-gate.Reached()
	p.with(func() { w.equal("claims", int64(p.claims), 1) })
	gate.Resume()
	w.until(p.is(func() bool { return p.claims == 0 }))
	w.same(p.seen, b.want)
	w.moves(0, 0, func() { w.read(w.d[0], b, 0, 4096) })
}

func TestGuardedWriteBackIsRetriedAndThenLost(t *testing.T) {
	w := simWorld(t)
	b, p := w.guarded(4096)
	w.sims[0].Fail(sim.Fault{Ops: sim.Download, Late: true})
	w.write(w.d[0], b, 0, 4096, 1)
	w.same(p.seen, b.want)

	l := w.acquire(w.d[0], b.Write(0, 4096))
	w.sims[0].Lose()
	l.Release()
	if p.seen != nil || p.claims != 0 {
		t.Errorf("a lost write was published, or %d claims are left", p.claims)
	}
	_ = w.refuses(w.h, b.Read(0, 1), tracker.ErrLost)
	w.equal("claims", int64(p.claims), 0)
	p.changed = true // the other process has written them again
	w.touch(w.h, b.Read(0, 4096))
}

func TestCancelledUploadDoesNotOutliveAChangeElsewhere(t *testing.T) {
	w := simWorld(t)
	b, p := w.guarded(4096)
	gate := w.sims[0].Stall(sim.Upload)
	ctx, cancel := context.WithCancel(w.ctx)
	first := w.spawn(func() error { _, err := w.d[0].Acquire(ctx, b.Read(0, 4096)); return err })
	<-gate.Reached()
	cancel()
	w.is(first.wait(), context.Canceled)
	p.changed = true
	second := w.toucher(w.d[0], b.Read(0, 4096))
	w.until(p.is(func() bool { return !p.changed }))
	gate.Resume()
	w.ok(second.wait())
	w.equal("bytes uploaded", w.sims[0].Counters().Uploaded, 2*4096)
}

func TestWaitForAnotherProcessHoldsNothing(t *testing.T) {
	w := simWorld(t, tracker.Budget(8192))
	free, q := w.guarded(4096)
	taken, p := w.guarded(4096)
	p.busy = true
	_ = w.refuses(w.d[0], taken.Read(0, 1).Try(), tracker.ErrBusy)
	_, err := w.d[0].Acquire(w.soon(), taken.Read(0, 1))
	w.is(err, context.DeadlineExceeded)

	set := w.toucher(w.d[0], free.Read(0, 4096), taken.Read(0, 4096))
	w.until(p.is(func() bool { return p.waiting == 1 }))
	q.with(func() { w.equal("claims of a waiting set", int64(q.claims), 0) })
	w.read(w.d[0], w.register(8192), 0, 8192)

	w.ok(taken.Unregister(w.ctx))
	if err := set.wait(); !errors.Is(err, tracker.ErrClosed) || !p.ended || p.waiting != 0 {
		t.Errorf("the set gave %v; the guard has ended: %v", err, p.ended)
	}
}

func TestAliasedGuardedWritesEndInAnyOrder(t *testing.T) {
	for name, end := range map[string]func(*tracker.Lease){
		"release": (*tracker.Lease).Release, "cancel": (*tracker.Lease).Cancel, "abort": (*tracker.Lease).Abort,
	} {
		for _, innerFirst := range []bool{false, true} {
			w := simWorld(t)
			b, p := w.guarded(1024)
			ls, err := w.d[0].AcquireAll(w.ctx, b.ReadWrite(0, 1024), b.ReadWrite(0, 256))
			w.ok(err)
			w.store(w.d[0], b, ls[0], 0, 1024, 1)
			if innerFirst {
				end(ls[1])
				ls[0].Release()
			} else {
				w.moves(0, 768, ls[0].Release) // a kernel may still be writing the rest
				end(ls[1])
			}
			lo := 0
			if name == "abort" {
				lo = 256
				_ = w.refuses(w.h, b.Read(255, 256), tracker.ErrLost)
			}
			w.same(b.xs[lo:], b.want[lo:])
			if p.current != 1024-int64(lo) || p.lost != int64(lo) || p.claims != 0 {
				t.Errorf("%s: %d B were published and %d lost; %d claims are left", name, p.current, p.lost, p.claims)
			}
		}
	}
}
