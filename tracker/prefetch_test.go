package tracker_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/residency/residency/device"
	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/tracker"
)

// withLatePrefetch fills a memory with two replicas whose kernels take long, and prefetches
// a buffer that needs the room of both. It fails unless f takes no time.
func withLatePrefetch(t *testing.T, f func(p *pipeline, large *buffer)) {
	t.Helper()
	inPipeline(t, 20*time.Second, 0, 2*pipeUnit, func(p *pipeline) {
		small, _ := p.buffers(2, pipeUnit)
		for _, b := range small {
			p.use(b, true, false)
		}
		large, began := p.register(2*pipeUnit), time.Now()
		p.ok(p.m.Prefetch(p.ctx, large.Read(0, large.Len())))
		synctest.Wait()
		if f(p, large); time.Since(began) > 0 {
			t.Errorf("waited %v for the victims", time.Since(began))
		}
	})
}

func TestLatePrefetchHoldsUpNothing(t *testing.T) {
	for name, f := range map[string]func(*pipeline, *buffer) error{
		"Prefetch":   func(p *pipeline, b *buffer) error { return p.m.Prefetch(p.ctx, b.Read(0, b.Len())) },
		"Evict":      func(p *pipeline, b *buffer) error { return p.m.Evict(p.ctx, b) },
		"Unregister": func(p *pipeline, b *buffer) error { return b.Unregister(p.ctx) },
		"Async": func(p *pipeline, b *buffer) error {
			l, err := p.m.Acquire(p.ctx, b.Read(0, pipeUnit).Async())
			l.Release()
			return err
		},
	} {
		t.Run(name, func(t *testing.T) {
			withLatePrefetch(t, func(p *pipeline, large *buffer) { p.ok(f(p, large)) })
		})
	}
}

// The prefetches wake together, and none may evict another's bytes. Few schedules would show that.
func TestLatePrefetchesAllArrive(t *testing.T) {
	for i := 0; i < 200 && !t.Failed(); i++ {
		latePrefetchesAllArrive(t)
	}
}

func latePrefetchesAllArrive(t *testing.T) {
	t.Helper()
	inPipeline(t, time.Second, 0, 8*pipeUnit, func(p *pipeline) {
		small, _ := p.buffers(8, pipeUnit)
		for _, b := range small {
			p.use(b, true, false)
		}
		large, _ := p.buffers(4, 2*pipeUnit)
		for _, b := range large {
			p.ok(p.m.Prefetch(p.ctx, b.Read(0, b.Len())))
		}
		tracker.AwaitJobs(p.tr)
		p.moves(0, 0, func() {
			for _, b := range large {
				p.read(p.m, b, 0, b.Len())
			}
		})
	})
}

func TestPrefetchOfAGrowingRangeWaitsForNoVictim(t *testing.T) {
	inPipeline(t, time.Millisecond, 0, 4*pipeUnit, func(p *pipeline) {
		cold, _ := p.buffers(3, pipeUnit)
		for _, b := range cold {
			p.update(p.m, b, 0, pipeUnit, 1)
		}
		growing := p.register(4 * pipeUnit)
		p.read(p.m, growing, 0, pipeUnit)
		began := time.Now()
		p.ok(p.m.Prefetch(p.ctx, growing.Read(0, pipeUnit+64)))
		if took := time.Since(began); took > 0 {
			t.Errorf("took %v", took)
		}
		tracker.AwaitJobs(p.tr)
		p.moves(0, 0, func() { p.read(p.m, growing, 0, pipeUnit+64) })
	})
}

func TestEvictDropsALatePrefetch(t *testing.T) {
	withLatePrefetch(t, func(p *pipeline, large *buffer) {
		p.ok(p.m.Evict(p.ctx, large))
		p.Cleanup(func() {
			tracker.AwaitJobs(p.tr)
			p.equal("the uploaded bytes", p.m.Stats().Uploaded, 2*pipeUnit)
		})
	})
}

// lateWriteBack is a world in which a late prefetch of the buffer is held up in a write-back.
func lateWriteBack(t *testing.T, f func(p *pipeline, large *buffer, gate *sim.Gate)) {
	t.Helper()
	inPipeline(t, 0, 0, 2*pipeUnit, func(p *pipeline) {
		small, _ := p.buffers(2, pipeUnit)
		for _, b := range small {
			p.update(p.m, b, 0, pipeUnit, 1)
		}
		large, gate := p.register(2*pipeUnit), p.sims[0].Stall(sim.Download)
		defer gate.Resume()
		p.ok(p.m.Prefetch(p.ctx, large.Read(0, large.Len())))
		<-gate.Reached()
		f(p, large, gate)
	})
}

func TestPrefetchWaitsForNoOtherPrefetch(t *testing.T) {
	lateWriteBack(t, func(p *pipeline, large *buffer, _ *sim.Gate) {
		p.ok(p.m.Prefetch(p.ctx, large.Read(0, large.Len())))
		p.ok(p.m.Prefetch(p.ctx, p.register(pipeUnit).Read(0, pipeUnit)))
	})
}

// The second prefetch waits for room, with a place in the queue of its buffer.
func TestTryDoesNotMeetALatePrefetch(t *testing.T) {
	lateWriteBack(t, func(p *pipeline, _ *buffer, gate *sim.Gate) {
		b := p.register(pipeUnit)
		p.ok(p.m.Prefetch(p.ctx, b.Read(0, pipeUnit)))
		synctest.Wait()
		time.AfterFunc(time.Millisecond, gate.Resume)
		p.touch(p.h, b.ReadWrite(0, pipeUnit).Try())
	})
}

func TestPrefetchOfAWindowWaitsForNoKernel(t *testing.T) {
	inPipeline(t, time.Second, 0, 3*pipeUnit/2, func(p *pipeline) {
		b := p.register(8 * pipeUnit)
		for lo := 0; lo < 4*pipeUnit; lo += pipeUnit / 4 {
			began, window := time.Now(), b.Read(lo, lo+pipeUnit)
			if p.ok(p.m.Prefetch(p.ctx, window)); time.Since(began) >= time.Second/2 {
				t.Fatalf("the prefetch at %d took %v", lo, time.Since(began))
			}
			l := p.acquire(p.m, window)
			ev, err := p.m.Device().Queue().Launch(device.Launch{Kernel: p.kernel, Global: [3]int{1}, Args: []device.Arg{device.Value(int32(0)), l.Arg()}})
			p.ok(err)
			l.ReleaseAfter(ev)
		}
	})
}

func TestLeaseEndsALatePrefetchOfItsBytes(t *testing.T) {
	inPipeline(t, 20*time.Second, 0, 2*pipeUnit, func(p *pipeline) {
		small, _ := p.buffers(2, pipeUnit)
		for _, b := range small {
			p.use(b, true, false)
		}
		large := p.register(2 * pipeUnit)
		p.ok(p.m.Prefetch(p.ctx, large.Read(0, large.Len())))
		synctest.Wait()
		p.ok(p.m.SetBudget(p.ctx, 4*pipeUnit))
		p.touch(p.m, large.Read(0, large.Len()))
		p.write(p.h, large, 0, large.Len(), 1)
		p.moves(0, 0, func() { tracker.AwaitJobs(p.tr) })
	})
}
