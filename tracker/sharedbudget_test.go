package tracker_test

import (
	"context"
	"errors"
	"os"
	"sync/atomic"
	"testing"

	"github.com/residency/residency/internal/engine"
	"github.com/residency/residency/internal/engine/room"

	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/tracker"
)

// A purse is a room.SharedBudget that a test plays the other processes of.
type purse struct {
	room.Member
	free, wanted, pressed atomic.Int64
	ended                 atomic.Bool
}

func (p *purse) Begin(t room.Member) { p.Member = t }
func (p *purse) Total() int64        { return mib }
func (p *purse) Name() string        { return "purse" }
func (p *purse) Lack(n int64)        { p.pressed.Add(n) }
func (p *purse) Want(n int64)        { p.wanted.Store(n) }
func (p *purse) End()                { p.ended.Store(true) }

func (p *purse) Take(n int64) bool {
	if p.free.Add(-n) < 0 {
		p.free.Add(n)
		return false
	}
	return true
}

func memberWorld(t *testing.T, free int64) (*world, *purse) {
	p := new(purse)
	p.free.Store(free)
	return simWorldOf(t, 1, sim.Config{}, tracker.MemoryOption(engine.WithBudget(p))), p
}

func TestMemberStaysWithinItsShare(t *testing.T) {
	w, p := memberWorld(t, 256*kib)
	m, b := w.d[0], w.register(mib)
	for lo := 0; lo < mib; lo += 128 * kib {
		w.update(m, b, lo, lo+128*kib, 1)
	}
	if s := m.Stats(); s.Peak != 256*kib || s.Others != 768*kib || s.Idle != 256*kib || s.Free != 0 || p.pressed.Load() == 0 {
		t.Errorf("got %+v, and pressure of %d B", s, p.pressed.Load())
	}
	large := w.toucher(m, b.Read(0, 384*kib))
	w.until(func() bool { return p.wanted.Load() == 128*kib })
	w.equal("the device's peak", w.sims[0].Counters().Peak, 256*kib)
	p.free.Add(128 * kib)
	p.Wake()
	w.ok(large.wait())
	w.equal("bytes wanted", p.wanted.Load(), 0)

	w.is(m.SetBudget(w.ctx, kib), tracker.ErrInvalid)
	w.read(w.h, b, 0, mib)
	w.ok(m.Detach(w.ctx))
	if !p.ended.Load() {
		t.Error("the shared budget has not ended")
	}
}

func TestShedFreesBeforeItReturns(t *testing.T) {
	w, p := memberWorld(t, mib)
	m, b := w.d[0], w.register(256*kib)
	for lo := 0; lo < 128*kib; lo += kib { // these share slabs
		w.update(m, b, lo, lo+kib, 1)
	}
	l := w.acquire(m, b.ReadWrite(128*kib, 256*kib))
	share := mib - p.free.Load()
	for share > 128*kib {
		n := p.GiveBack(w.ctx, 10*kib, false)
		if share -= n; n == 0 || w.sims[0].Counters().Allocated > share {
			t.Fatalf("it shed %d B, down to %d, with %d allocated", n, share, w.sims[0].Counters().Allocated)
		}
	}
	w.equal("leased bytes shed", p.GiveBack(w.ctx, kib, false)+p.GiveBack(w.soon(), kib, true), 0)

	shed := w.spawn(func() error { share -= p.GiveBack(w.ctx, mib, true); return nil })
	w.until(func() bool { return tracker.Stuck(m) })
	w.store(m, b, l, 128*kib, 256*kib, 2)
	l.Release()
	w.ok(shed.wait())
	w.equal("the share", share, 0)
	w.equal("bytes allocated", w.sims[0].Counters().Allocated, 0)
	w.same(b.xs, b.want)

	p.free.Store(0)
	_, err := m.Acquire(w.soon(), b.Read(0, 1))
	w.is(err, context.DeadlineExceeded)
}

func (*purse) Pledge(context.Context, int64) (*os.File, error) { return nil, errors.ErrUnsupported }
func (*purse) Pledged(bool) int64                              { return 0 }
