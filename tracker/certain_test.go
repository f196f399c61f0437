package tracker_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/residency/residency/device"
	"github.com/residency/residency/evict"
	"github.com/residency/residency/internal/testdev"
	"github.com/residency/residency/tracker"
)

// A userEvent ends when it is closed.
type userEvent chan struct{}

func (e userEvent) Wait(ctx context.Context) error {
	select {
	case <-e:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (e userEvent) Poll() (bool, error) {
	select {
	case <-e:
		return true, nil
	default:
		return false, nil
	}
}

func (w *world) mark(m *tracker.Memory, after ...device.Event) device.Event {
	return testdev.Must(m.Device().Queue().Mark(device.Mark{After: after}))(w)
}

// waysToWait each leave b busy on the first device until ev has ended.
var waysToWait = map[string]func(w *world, b *buffer, ev device.Event){
	"the event itself": func(w *world, b *buffer, ev device.Event) {
		w.acquire(w.d[0], b.Read(0, 4096)).ReleaseAfter(ev)
	},
	"a mark after it": func(w *world, b *buffer, ev device.Event) {
		w.acquire(w.d[0], b.Read(0, 4096)).ReleaseAfter(w.mark(w.d[0], ev))
	},
	"a mark behind that": func(w *world, b *buffer, ev device.Event) {
		w.mark(w.d[0], ev)
		w.acquire(w.d[0], b.Read(0, 4096)).ReleaseAfter(w.mark(w.d[0]))
	},
	"a mark of another device": func(w *world, b *buffer, ev device.Event) {
		w.acquire(w.d[0], b.Read(0, 4096)).ReleaseAfter(w.mark(w.d[0], w.mark(w.d[1], ev)))
	},
	"a fetch": func(w *world, b *buffer, ev device.Event) {
		w.acquire(w.h, b.ReadWrite(0, 4096)).ReleaseAfter(ev)
		w.acquire(w.d[0], b.Read(0, 4096).Async()).Release()
	},
	"a mark after a fetch for another buffer": func(w *world, b *buffer, ev device.Event) {
		other := w.register(4096)
		for range 40 { // so that they are joined
			w.acquire(w.h, other.Read(0, 4096)).ReleaseAfter(ev)
		}
		l := w.acquire(w.d[1], other.ReadWrite(0, 4096).Async())
		w.acquire(w.d[0], b.Read(0, 4096)).ReleaseAfter(w.mark(w.d[0], l.Events()...))
		l.Release()
	},
	"a write-back behind a write elsewhere": func(w *world, b *buffer, ev device.Event) {
		w.update(w.d[0], b, 0, 4096, 1)
		w.acquire(w.d[1], b.Write(0, 4096)).ReleaseAfter(ev)
	},
}

// The caller ends its event only once the new lease is ready.
func TestLeaseDoesNotWaitForAUsersEventWhileAVictimIsIdle(t *testing.T) {
	const room = 8
	for name, keepBusy := range waysToWait {
		t.Run(name, func(t *testing.T) {
			everywhere(t, func(w *world) {
				m, busy, ev := w.d[0], w.register(4096), make(userEvent)
				defer close(ev)
				var idle []*buffer
				for range room - 1 {
					idle = append(idle, w.register(4096))
					w.touch(m, idle[len(idle)-1].Read(0, 4096))
				}
				keepBusy(w, busy, ev)
				ctx, cancel := context.WithTimeout(w.ctx, 10*time.Second)
				defer cancel()
				for range room - 1 {
					w.ok(m.Hint(busy.Read(0, 4096), evict.Never))
					l, err := m.Acquire(ctx, w.register(4096).Read(0, 4096).Async())
					w.ok(err)
					defer l.Release()
					w.ok(l.Wait(ctx))
				}
			}, tracker.Budget(room*4096))
		})
	}
}

func TestKernelIsWaitedForRatherThanAUsersEvent(t *testing.T) {
	inPipeline(t, time.Millisecond, 0, 2*pipeUnit, func(p *pipeline) {
		a, b, ev := p.register(pipeUnit), p.register(pipeUnit), make(userEvent)
		defer close(ev)
		p.acquire(p.m, a.Read(0, pipeUnit)).ReleaseAfter(ev)
		p.use(b, false, false)
		p.ok(p.m.Hint(a.Read(0, pipeUnit), evict.Never))
		l := p.acquire(p.m, p.register(pipeUnit).Read(0, pipeUnit).Async())
		defer l.Release()
		p.ok(l.Wait(p.ctx))
	})
}

func TestLeaseDoesNotWaitForUsersEventsBehindACrowd(t *testing.T) {
	spares := map[string]func(p *pipeline, b *buffer){
		"idle":       func(p *pipeline, b *buffer) { p.touch(p.m, b.Read(0, pipeUnit)) },
		"busy":       func(p *pipeline, b *buffer) { p.use(b, false, false) },
		"prefetched": func(p *pipeline, b *buffer) { p.ok(p.m.Prefetch(p.ctx, b.Read(0, pipeUnit))) },
	}
	for name, leave := range spares {
		for _, crowd := range []int{1, 30, 100} {
			t.Run(fmt.Sprint(name, crowd), func(t *testing.T) {
				const spare = 3
				inPipeline(t, time.Millisecond, 0, int64(crowd+spare)*pipeUnit, func(p *pipeline) {
					ev := make(userEvent)
					defer time.Sleep(time.Second) // simulated; after a failure, the copies still have to end
					defer close(ev)
					for range crowd {
						a := p.register(pipeUnit).Read(0, pipeUnit)
						p.acquire(p.m, a).ReleaseAfter(ev)
						p.ok(p.m.Hint(a, evict.Never))
					}
					for range spare {
						leave(p, p.register(pipeUnit))
					}
					for range spare {
						l := p.acquire(p.m, p.register(pipeUnit).Read(0, pipeUnit).Async())
						defer l.Release()
						p.ok(l.Wait(p.ctx))
					}
				})
			})
		}
	}
}
