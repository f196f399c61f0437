package tracker_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/residency/residency/device"
	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/tracker"
)

func TestAsyncWaitsForNoVictim(t *testing.T) {
	for _, stalled := range []sim.Op{sim.Launch, sim.Download, sim.Upload} {
		t.Run(stalled.String(), func(t *testing.T) {
			w := simWorld(t, tracker.Budget(2*4096))
			increment := w.incrementer(w.d[0])
			bufs := []*buffer{w.register(4096), w.register(4096), w.register(4096), w.register(4096), w.register(4096)}
			gate := w.sims[0].Stall(stalled)
			for i := range 40 { // so heirs become victims, and victims are asked for again
				increment(bufs[i*i%len(bufs)], 0, 4096)
			}
			w.ok(w.d[0].Prefetch(w.ctx, bufs[2].Read(0, 4096)))
			gate.Resume()
			for _, b := range bufs {
				w.read(w.h, b, 0, 4096)
			}
			w.equal("the peak", w.sims[0].Counters().Peak, 2*4096)
		})
	}
}

func TestPrefetchWaitsForNoVictimWhateverItsSize(t *testing.T) {
	w := simWorld(t, tracker.Budget(4096))
	a, b, large := w.register(2048), w.register(2048), w.register(4096)
	gate := w.sims[0].Stall(sim.Launch)
	increment := w.incrementer(w.d[0])
	increment(a, 0, 2048)
	increment(b, 0, 2048)
	w.ok(w.d[0].Prefetch(w.ctx, large.Read(0, 4096)))
	gate.Resume()
	tracker.AwaitJobs(w.tr)
	w.moves(0, 0, func() {
		w.read(w.d[0], large, 0, 4096)
		w.read(w.h, a, 0, 2048)
	})
}

func TestFailedWriteBackBreaksThePromisesBehindIt(t *testing.T) {
	for _, heirs := range []int{1, 3} {
		t.Run(fmt.Sprint(heirs), func(t *testing.T) {
			w := simWorld(t, tracker.Budget(4096))
			m, increment := w.d[0], w.incrementer(w.d[0])
			victim := w.register(4096)
			w.update(m, victim, 0, 4096, 1)
			gate := w.sims[0].Stall(sim.Launch)
			increment(victim, 0, 4096)
			w.sims[0].Fail(sim.Fault{Ops: sim.Download})
			var bufs []*buffer
			var events []device.Event
			for range heirs {
				b := w.register(4096)
				bufs, events = append(bufs, b), append(events, increment(b, 0, 4096))
				b.want = pattern(4096)
			}
			gate.Resume()
			for _, ev := range events {
				w.is(ev.Wait(w.ctx), device.ErrSkipped)
				w.is(ev.Wait(w.ctx), sim.ErrInjected)
			}
			w.moves(0, 0, func() { w.read(m, victim, 0, 4096) })
			for _, b := range append(bufs, victim) {
				w.read(m, b, 0, 4096)
			}
		})
	}
}

func TestLeaseOfABrokenPromiseKeepsItsRoomUntilItEnds(t *testing.T) {
	w := simWorld(t, tracker.Budget(4096))
	m, victim, heir, other := w.d[0], w.register(4096), w.register(4096), w.register(4096)
	w.update(m, victim, 0, 4096, 1)
	w.sims[0].Fail(sim.Fault{Ops: sim.Download})
	l := w.acquire(m, heir.Write(0, 4096).Async())
	w.is(l.Wait(w.ctx), sim.ErrInjected)
	_ = w.refuses(m, other.Read(0, 4096).Try(), tracker.ErrOutOfMemory)
	waiter := w.toucher(m, other.Read(0, 4096))
	w.is(heir.Unregister(w.soon()), context.DeadlineExceeded)
	l.Release()
	w.ok(waiter.wait())
	w.read(w.h, heir, 0, 4096)
	w.read(w.h, victim, 0, 4096)
}

func TestFailedKernelOfAVictimSparesItsHeir(t *testing.T) {
	w := simWorld(t, tracker.Budget(4096))
	w.lossy = true
	increment := w.incrementer(w.d[0])
	victim, heir := w.register(4096), w.register(4096)
	gate := w.sims[0].Stall(sim.Launch)
	w.sims[0].Fail(sim.Fault{Ops: sim.Launch, Late: true})
	failed := increment(victim, 0, 4096)
	increment(heir, 0, 4096)
	gate.Resume()
	w.is(failed.Wait(w.ctx), sim.ErrInjected)
	w.read(w.h, heir, 0, 4096)
	_ = w.refuses(w.h, victim.Read(0, 4096), tracker.ErrLost)
}

// The host's write needs the heir, and the heir needs the write-back of the same bytes.
func TestWriteBackGoesBeforeALaterWriteOnTheHost(t *testing.T) {
	w := simWorld(t, tracker.Budget(4096))
	m, victim, heir := w.d[0], w.register(4096), w.register(4096)
	gate := w.sims[0].Stall(sim.Launch)
	w.incrementer(m)(victim, 0, 4096)
	from := w.acquire(m, heir.Read(0, 4096).Async())
	to := w.acquire(w.h, victim.Write(0, 2048).Async())
	ev, err := m.Device().Queue().Copy(device.Copy{
		Dst: device.Place{Host: victim.Slice(to)}, Src: device.Place{Mem: from.Mem(), Offset: from.Offset()}, Width: 2048,
		After: append(from.Events(), to.Events()...),
	})
	w.ok(err)
	from.ReleaseAfter(ev)
	to.ReleaseAfter(ev)
	copy(victim.want, heir.want[:2048])
	gate.Resume()
	w.read(w.h, victim, 0, 4096)
}

func TestDeviceLostUnderAPromise(t *testing.T) {
	w := simWorld(t, tracker.Budget(4096))
	w.lossy = true
	m, victim, heir := w.d[0], w.register(4096), w.register(4096)
	w.update(m, victim, 0, 4096, 1)
	gate := w.sims[0].Stall(sim.Download)
	l := w.acquire(m, heir.ReadWrite(0, 4096).Async())
	<-gate.Reached()
	w.sims[0].Lose()
	gate.Resume()
	w.is(l.Wait(w.ctx), tracker.ErrLost)
	l.Release()
	_ = w.refuses(w.h, victim.Read(0, 4096), tracker.ErrLost)
	w.read(w.h, heir, 0, 4096)
}

func TestQueuedReaderKeepsPurgeableBytes(t *testing.T) {
	w := simWorld(t, tracker.Budget(4096))
	temporary := w.register(4096, tracker.Purgeable())
	w.update(w.d[0], temporary, 0, 4096, 1)
	gate := w.sims[1].Stall(sim.Launch)
	w.incrementer(w.d[1])(w.register(4096), 0, 4096)
	reader := w.acquire(w.d[1], temporary.Read(0, 4096).Async())
	w.touch(w.d[0], w.register(4096).Read(0, 4096))
	gate.Resume()
	w.ok(reader.Wait(w.ctx))
	w.same(w.peek(w.d[1], temporary, reader, 0, 4096), temporary.want)
	reader.Release()
}

func TestPrefetchesAreCounted(t *testing.T) {
	w := simWorld(t)
	m, used, wasted, resident := w.d[0], w.register(4096), w.register(4096), w.register(4096)
	w.read(m, resident, 0, 4096)
	for _, b := range []*buffer{used, used, wasted, resident} {
		w.ok(m.Prefetch(w.ctx, b.Read(0, 4096)))
	}
	w.read(m, used, 0, 4096)
	for _, b := range []*buffer{used, wasted, resident} {
		w.ok(m.Evict(w.ctx, b))
	}
	if s := m.Stats(); s.PrefetchesUsed != 1 || s.PrefetchesWasted != 1 {
		t.Errorf("got %+v", s)
	}
}

func TestUnusedPrefetchesGiveWay(t *testing.T) {
	const room = 4
	w := simWorld(t, tracker.Budget(room*4096))
	for range room {
		w.ok(w.d[0].Prefetch(w.ctx, w.register(4096).Read(0, 4096)))
	}
	for refusals := 0; ; refusals++ {
		err := w.d[0].Prefetch(w.ctx, w.register(4096).Read(0, 4096))
		if err == nil && refusals > 0 {
			return
		}
		if !errors.Is(err, tracker.ErrOutOfMemory) || refusals > 4*room {
			t.Fatalf("after %d refusals: %v", refusals, err)
		}
	}
}

// A Write on the host gives up what only devices have, so that they can still make room.
func TestHostWriteBehindAPromiseKeepsNoRoom(t *testing.T) {
	w := simWorld(t, tracker.Budget(2*4096))
	m, b := w.d[0], w.register(3*4096)
	w.update(m, b, 0, 4096, 1)
	w.update(m, b, 2*4096, 3*4096, 2)
	gate := w.sims[0].Stall(sim.Download)
	heir := w.acquire(m, w.register(4096).Read(0, 4096).Async())
	defer heir.Release()
	l := w.acquire(w.h, b.Write(0, b.Len()).Async())
	defer l.Release()
	gate.Resume()
	w.ok(l.Wait(w.ctx))
	w.touch(m, w.register(4096).Read(0, 4096).Try())
}

// The first lease takes over a block that is too large, and the others need the rest of it.
func TestLeasesThatFitTheBudgetCanBeHeldTogether(t *testing.T) {
	for _, granularity := range []int64{0, 1024} {
		inPipeline(t, time.Second, granularity, 4*pipeUnit, func(p *pipeline) {
			p.use(p.register(4*pipeUnit), true, false)
			bufs, _ := p.buffers(4, pipeUnit)
			began := time.Now()
			for i, b := range bufs {
				l := p.acquire(p.m, b.Read(0, pipeUnit).Async().Try())
				defer l.Release()
				if took := time.Since(began); i == 0 && took > 0 {
					t.Errorf("the first took %v", took)
				}
				defer p.read(p.m, b, 0, pipeUnit)
			}
		})
	}
}
