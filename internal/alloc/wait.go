package alloc

import (
	"cmp"
	"context"
	"math"
	"time"

	"github.com/residency/residency/device"
)

const (
	// pollBatch bounds the pending blocks that a call polls in passing, so that
	// a stalled queue does not make each call slower than the last.
	pollBatch = 16

	// pollEvery bounds a wait for one event, since another may end before it.
	pollEvery = 4 * time.Millisecond
)

// A chore is what a step needs done without Pool.mu. At most one field is set.
type chore struct {
	open    *chunk   // to get memory for; Pool.grown must follow
	release []*chunk // from retire
	wait    *waiter  // from enlist
	sweep   bool
	drain   bool // and then release every idle chunk
}

// do does a chore for a caller that wants room. It takes p.mu.
func (p *Pool) do(ctx context.Context, c chore) (err error) {
	switch {
	case c.open != nil:
		if c.open.mem, err = p.dev.Alloc(device.Allocation{Size: c.open.size}); err == nil {
			c.open.carve()
		}
	case c.wait != nil:
		err = p.wait(c.wait)
	case c.sweep:
		_ = p.sweep()
	case c.drain:
		if _, err = p.drain(ctx); err == nil {
			_ = p.releaseIdle()
		}
	default:
		_ = p.release(c.release)
	}
	return err
}

// A pending is a freed block whose events have not been seen to end.
type pending struct {
	// Immutable.
	after  []device.Event
	ticket uint64

	// Guarded by Pool.mu.
	slot *slot // nil once the events have ended
	link link[pending]
}

// A waiter is a call that sleeps until the pool changes.
type waiter struct {
	ctx, woken context.Context // the call's, and one that wake ends too
	wake       context.CancelFunc
	link       link[waiter] // guarded by Pool.mu
}

// postpone keeps s from reuse until its events have ended.
func (p *Pool) postpone(s *slot, after []device.Event) {
	p.tickets++
	f := &pending{after: after, ticket: p.tickets, slot: s}
	f.link.item = f
	s.state = slotPending
	p.pending.pushBack(&f.link)
	p.expect(s.chunk, 1)
}

// poll looks at up to n pending blocks, in rotation, and caches those whose
// events have ended. It returns how many it found, and one event that has not
// ended, if any. It takes p.mu.
func (p *Pool) poll(n int) (ended int, running device.Event) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.pending.len == 0 {
		return 0, nil
	}
	batch := make([]*pending, min(n, p.pending.len))
	for i := range batch {
		e := p.pending.front
		p.pending.remove(e)
		p.pending.pushBack(e)
		batch[i] = e.item
	}

	p.mu.Unlock()
	done := batch[:0]
	for _, f := range batch {
		// The memory of a lost device is gone, whatever its events say.
		if e := firstRunning(f.after); e == nil || p.dev.Err() != nil {
			done = append(done, f)
		} else if running == nil {
			running = e
		}
	}
	p.mu.Lock()

	for _, f := range done {
		if f.slot == nil { // another goroutine saw it first
			continue
		}
		p.expect(f.slot.chunk, -1)
		p.pending.remove(&f.link)
		p.put(f.slot)
		f.slot = nil
		p.notify()
	}
	return len(done), running
}

// sweep polls in passing, and leaves no idle chunk in a pool that does not cache. It takes p.mu.
func (p *Pool) sweep() error {
	if p.poll(pollBatch); p.noCache {
		return p.releaseIdle()
	}
	return nil
}

func firstRunning(events []device.Event) device.Event {
	for _, e := range events {
		if done, _ := e.Poll(); !done {
			return e
		}
	}
	return nil
}

// notify wakes every waiter.
func (p *Pool) notify() {
	for e := p.waiters.front; e != nil; e = e.next {
		e.item.wake()
	}
}

// enlist returns a waiter that sees every change from now on. The caller must give it to wait.
func (p *Pool) enlist(ctx context.Context) *waiter {
	w := &waiter{ctx: cmp.Or(ctx, context.Background())}
	w.woken, w.wake = context.WithCancel(w.ctx)
	w.link.item = w
	p.waiters.pushBack(&w.link)
	return w
}

// wait returns when the pool may have changed, or with the error of w's context. It takes p.mu.
func (p *Pool) wait(w *waiter) error {
	defer func() {
		w.wake()
		p.mu.Lock()
		p.waiters.remove(&w.link)
		p.mu.Unlock()
	}()
	switch ended, running := p.poll(math.MaxInt); {
	case ended > 0:
		return nil
	case running == nil:
		<-w.woken.Done()
	default:
		brief, cancel := context.WithTimeout(w.woken, pollEvery)
		defer cancel()
		_ = running.Wait(brief) // the next poll sees how it went
	}
	return w.ctx.Err()
}

// drain waits for the blocks that are now pending, and for as many bytes as the
// driver is now freeing. Later ones are left out so that a busy pool cannot
// keep it waiting. It takes p.mu, and returns how many blocks are pending.
func (p *Pool) drain(ctx context.Context) (left int, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	ticket, returned := p.tickets, p.returned+p.freeing
	for err == nil && (p.returned < returned || p.pendingSince(ticket)) {
		w := p.enlist(ctx)
		p.mu.Unlock()
		err = p.wait(w)
		p.mu.Lock()
	}
	return p.pending.len, err
}

// pendingSince reports whether a block with that ticket or an earlier one is
// still pending.
func (p *Pool) pendingSince(ticket uint64) bool {
	for e := p.pending.front; e != nil; e = e.next {
		if e.item.ticket <= ticket {
			return true
		}
	}
	return false
}
