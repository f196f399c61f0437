package fuzz

import (
	"context"
	"errors"
	"fmt"
	"os"
	"reflect"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/engine"
	"github.com/residency/residency/internal/engine/coherence"
	"github.com/residency/residency/internal/engine/room"
	"github.com/residency/residency/tracker"

	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/region"
)

// The types here play another process, and check the tracker's side of guards and shared budgets.

// A guard is now and then in the way of a claim, and now and then has rewritten
// the bytes with the values that they had.
type guard struct {
	*crowd
	b *buffer

	mu     sync.Mutex
	choose chooser
	claims []coherence.Claim
	ended  bool
}

func (g *guard) expect(ok bool, otherwise string) {
	if !ok {
		g.did("the guard", errors.New(otherwise))
	}
}

func (g *guard) TryLock(c coherence.Claim) (bool, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.expect(!g.ended, "a claim after End"); g.choose.oneIn(8) {
		return false, nil
	}
	g.claims = append(g.claims, c)
	return true, nil
}

func (g *guard) Wait(ctx context.Context, _ coherence.Claim) error {
	runtime.Gosched()
	g.mu.Lock()
	defer g.mu.Unlock()
	g.expect(!g.ended, "End during Wait")
	return ctx.Err()
}

func (g *guard) Changes(s region.Shape, changed func(region.Range, error)) {
	g.mu.Lock()
	defer g.mu.Unlock()
	var n int
	for _, c := range g.claims {
		if c.Bytes.Overlaps(s) {
			n++
		}
	}
	if g.expect(n > 0, "Changes with no claim"); n == 1 && !g.b.lossy && g.choose.oneIn(4) {
		for r := range s.Runs() {
			changed(r, nil)
		}
	}
}

func (g *guard) Wrote(s region.Shape, lost bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.expect(slices.ContainsFunc(g.claims, func(c coherence.Claim) bool { return c.Write && c.Bytes.Covers(s) }), "Wrote with no claim")
	g.expect(!lost || g.b.lossy, "a write was lost")
}

func (g *guard) Unlock(c coherence.Claim) {
	g.mu.Lock()
	defer g.mu.Unlock()
	i := slices.IndexFunc(g.claims, func(o coherence.Claim) bool { return o.Write == c.Write && o.Bytes.Equal(c.Bytes) })
	if g.expect(i >= 0, "Unlock with no claim"); i >= 0 {
		g.claims = slices.Delete(g.claims, i, i+1)
	}
}

func (g *guard) End() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.expect(len(g.claims) == 0, "End with claims left")
	g.ended = true
}

// A sharedBudget keeps taking part of the budget away and handing it back. It wakes the
// member only for a Want that stands, so one that goes missing shows as a hang.
type sharedBudget struct {
	*crowd
	dev     *sim.Device
	choose  chooser
	stop    func()
	running sync.WaitGroup

	mu         sync.Mutex
	free, want int64
}

func (q *sharedBudget) Total() int64 { return q.cfg.Budget }

func (q *sharedBudget) Name() string { return fmt.Sprintf("%p", q) }

func (q *sharedBudget) Begin(t room.Member) {
	var ctx context.Context
	ctx, q.stop = context.WithCancel(q.ctx)
	q.free = q.Total()
	q.running.Go(func() {
		for ctx.Err() == nil {
			q.borrow(ctx, t)
		}
	})
}

func (q *sharedBudget) borrow(ctx context.Context, t room.Member) {
	brief, cancel := context.WithTimeout(ctx, time.Millisecond)
	defer cancel()
	n := t.GiveBack(brief, 1+int64(q.choose(int(q.Total()))), q.choose.oneIn(2))
	q.mu.Lock()
	share := q.Total() - q.free - n
	if used := q.dev.Counters().Allocated; used > share {
		q.t.Errorf("%d B are allocated with a share of %d", used, share)
	}
	q.mu.Unlock()
	<-brief.Done()
	q.mu.Lock()
	q.free += n
	wake := q.want > 0 && q.want <= q.free
	q.mu.Unlock()
	if wake {
		t.Wake()
	}
}

func (q *sharedBudget) Take(n int64) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if n > q.free {
		return false
	}
	q.free -= n
	return true
}

func (*sharedBudget) Lack(int64) {} // a plea, which a neighbour may ignore

func (q *sharedBudget) Want(n int64) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.want = n
}

func (q *sharedBudget) End() {
	q.stop()
	q.running.Wait()
}

func (*sharedBudget) Pledge(context.Context, int64) (*os.File, error) {
	return nil, errors.ErrUnsupported
}

func (*sharedBudget) Pledged(bool) int64 { return 0 }

// registerOnDevice gives b a home on the first device.
func (c *crowd) registerOnDevice(b *buffer) error {
	m, values := c.mems[1].Load(), stamp(b.all(), int(c.serial.Add(1)))
	b.write(b.all(), values, onHost, sound)
	mem, err := m.dev.Alloc(device.Allocation{Size: int64(c.size)})
	if err != nil {
		return err
	}
	copy(m.sim.Bytes(mem), values)
	home := &coherence.DeviceHome{Memory: (*engine.Memory)(m.Memory).Core(), Mem: mem, End: sync.OnceFunc(func() { c.did("Free", m.dev.Free(mem)) })}
	g := &guard{crowd: c, b: b, choose: seeded(uint64(c.serial.Add(1)))}
	h, err := (*engine.Tracker)(c.tr).RegisterOnDevice(reflect.TypeFor[byte](), home, c.size, engine.BufferConfig{Guard: g})
	b.Buffer = (*tracker.Buffer[byte])(h)
	return err
}
