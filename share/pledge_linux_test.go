package share_test

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"sync"
	"testing"
	"time"

	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/internal/testdev"
	"github.com/residency/residency/share"
	"github.com/residency/residency/task"
	"github.com/residency/residency/tracker"
)

// wantRoom checks that exactly n bytes of other data fit.
func (p *peer) wantRoom(n int) {
	p.Helper()
	buf := p.private(n + 1)
	p.is("a byte too many", try(p.ctx, p.gpu, buf.Read(0, n+1)), tracker.ErrOutOfMemory)
	p.ok(errors.Join(try(p.ctx, p.gpu, buf.Read(0, n)), buf.Unregister(p.ctx)))
	if got := p.gpu.Room(); got != int64(n) {
		p.Errorf("Room is %d, want %d", got, n)
	}
}

func TestADevicesBufferCountsOnceWhileAnyoneHasIt(t *testing.T) {
	w := newWorld(t)
	a, b, c := w.peer(5*mib), w.peer(5*mib), w.peer(5*mib)
	w.ok(try(w.ctx, c.gpu, c.private(5*mib).Read(0, 5*mib))) // it has to give way
	ofA := a.create(4*mib, a.here())
	ofB := b.open(b.here())
	for _, p := range []*peer{a, b, c} {
		p.wantRoom(mib)
	}
	w.ok(errors.Join(ofA.Unregister(w.ctx), a.gpu.Detach(w.ctx)))
	c.wantRoom(mib)
	w.ok(ofB.Unregister(w.ctx))
	c.wantRoom(5 * mib)
}

func TestABudgetOfOnesOwnIsChargedForADevicesBuffer(t *testing.T) {
	w := newWorld(t)
	p := w.peer(0)
	w.ok(p.gpu.SetBudget(w.ctx, 3*mib))
	buf := p.create(mib, p.here())
	p.wantRoom(2 * mib)
	w.ok(buf.Unregister(w.ctx))
	p.wantRoom(3 * mib)
}

func TestACreateThatDoesNotFitLeavesNothing(t *testing.T) {
	w := newWorld(t)
	a, b := w.peer(5*mib), w.peer(5*mib)
	create := func(name string, n int, opts ...share.Option) error {
		return errOf(share.Create[byte](w.ctx, b.tr, name, n, append(opts, w.in, b.here())...))
	}
	w.is("more than the budget", create("buffer", 6*mib), tracker.ErrOutOfMemory)
	a.write(a.gpu, a.create(4*mib, a.here()), 0, filled(9, 1))
	w.is("more than is left", create("second", 2*mib), tracker.ErrOutOfMemory)
	w.is("a name in use", create("buffer", 4*mib), fs.ErrExist)
	w.is("Replace", create("buffer", 4*mib, share.Replace()), tracker.ErrOutOfMemory)
	w.wantFiles(2)
	b.wantRoom(mib)
	b.want(b.gpu, b.open(b.here()), 0, filled(9, 1))
}

func TestOfRacingCreatorsOneMakesTheBufferAndTheRestOpenIt(t *testing.T) {
	w := newWorld(t)
	var wg sync.WaitGroup
	for _, p := range []*peer{w.peer(5 * mib), w.peer(5 * mib), w.peer(5 * mib), w.peer(5 * mib)} {
		wg.Go(func() {
			_, err := share.Create[byte](w.ctx, p.tr, "buffer", 4*mib, w.in, p.here())
			if errors.Is(err, fs.ErrExist) {
				_, err = share.Open[byte](w.ctx, p.tr, "buffer", w.in, p.here())
			}
			if err != nil {
				t.Error(err)
			}
		})
	}
	wg.Wait()
}

func TestAWaiterIsRefusedOnceADevicesBufferTakesItsRoom(t *testing.T) {
	w := newWorld(t)
	a, b, c := w.peer(4*mib), w.peer(4*mib), w.peer(4*mib)
	l := c.lease(c.gpu, c.private(3*mib).Read(0, 3*mib))
	made := w.pending(func() error { return errOf(share.Create[byte](w.ctx, a.tr, "buffer", 2*mib, w.in, a.here())) })
	big := b.private(3 * mib)
	refused := w.pending(func() error { return try(w.ctx, b.gpu, big.Read(0, 3*mib)) })
	l.Release()
	w.ok(made())
	w.is("the waiter", refused(), tracker.ErrOutOfMemory)
}

func TestABudgetTakesMoreBuffersThanItHasSeats(t *testing.T) {
	const n, size = 300, 4 * kib
	w := newWorld(t)
	a, b := w.peer(n*size+mib), w.peer(n*size+mib)
	var all []*tracker.Buffer[byte]
	for i := range n {
		all = append(all, testdev.Must(share.Create[byte](w.ctx, a.tr, fmt.Sprint("b", i), size, w.in, a.here()))(t))
	}
	b.wantRoom(mib)
	for _, buf := range all[:n/3] {
		w.ok(buf.Unregister(w.ctx))
	}
	b.wantRoom(mib + n/3*size)
}

func TestTheBudgetGetsBackWhatOnlyTheDeadHadOpen(t *testing.T) {
	w := newWorld(t)
	p, first, second := w.peer(4*mib), w.start("puppet"), w.start("puppet")
	testdev.Must(share.Create[byte](w.ctx, p.tr, "stays", mib, w.in, p.here()))(t)
	first.do("join 4194304", "create-on-device 2097152", "fill 0 4096")
	second.do("join 4194304", "open-on-device")
	first.kill()
	p.wantRoom(mib)

	late := p.open(p.here())
	p.want(p.gpu, late, 0, testdev.Pattern(4096, 0))
	w.ok(late.Unregister(w.ctx))
	second.kill()
	p.wantRoom(3 * mib)
	w.is("Open", errOf(share.Open[byte](w.ctx, p.tr, "buffer", w.in, p.here())), fs.ErrNotExist)
}

func TestTheRoomBesideADevicesBufferNeedNotBeWholeUnits(t *testing.T) {
	w := newWorld(t)
	p := w.peer(0)
	p.dev = sim.New(sim.Config{Granularity: 2 * mib})
	p.gpu = testdev.Must(share.Attach(w.ctx, p.tr, p.dev, "budget", 9*mib, w.in))(t)
	p.create(6*mib, p.here())
	p.wantRoom(3 * mib)
}

func TestATaskGetsTheRoomOfABufferThatWasJustClosed(t *testing.T) {
	w := newWorld(t)
	a, b := w.peer(4*mib), w.peer(4*mib)
	testdev.Must(share.Create[byte](w.ctx, a.tr, "stays", kib, w.in, a.here()))(t)
	buf, rt := a.create(3*mib, a.here()), testdev.Must(task.New(b.tr, task.Config{}))(t)
	large := task.Task{Args: []task.Arg{task.Data(b.private(2*mib).Read(0, 2*mib))}}
	w.is("beside the buffer", errOf(rt.Submit(w.ctx, large)), tracker.ErrOutOfMemory)
	w.ok(buf.Unregister(w.ctx))
	w.ok(errors.Join(errOf(rt.Submit(w.ctx, large)), rt.Close(w.ctx)))
}

func TestABufferThatOutlastsTheMembersOfItsBudgetRemovesThat(t *testing.T) {
	devs := testdev.OpenCL(t, 2)
	if devs[0].Info().Card == "" {
		t.Skip("the device is no CPU")
	}
	w, member, outsider := newWorld(t), tracker.New(), tracker.New()
	shared, own := testdev.Must(share.Attach(w.ctx, member, devs[0], "budget", mib, w.in))(t), testdev.Must(outsider.Attach(devs[1]))(t)
	testdev.Must(share.Create[byte](w.ctx, member, "buffer", kib, w.in, share.OnDevice(shared)))(t)
	testdev.Must(share.Open[byte](w.ctx, outsider, "buffer", w.in, share.OnDevice(own)))(t)
	w.ok(member.Close(w.ctx))
	w.wantFiles(2)
	w.ok(outsider.Close(w.ctx))
	w.wantFiles(0)
}

func TestACreateBeyondTheLargestAllocationWaitsForNoRoom(t *testing.T) {
	w := newWorld(t)
	p, holder := w.peer(0), w.peer(4*mib)
	p.gpu = testdev.Must(share.Attach(w.ctx, p.tr, sim.New(sim.Config{MaxAlloc: mib}), "budget", 4*mib, w.in))(t)
	defer holder.lease(holder.gpu, holder.private(3*mib).Read(0, 3*mib)).Release()
	ctx, cancel := context.WithTimeout(w.ctx, 5*time.Second)
	defer cancel()
	w.is("Create", errOf(share.Create[byte](ctx, p.tr, "buffer", 2*mib, w.in, p.here())), tracker.ErrOutOfMemory)
}
