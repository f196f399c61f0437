package shm

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/residency/residency/internal/signal"
)

// A process that dies rings no bell, and may die between a change and its ring.
// So a waiter also looks for itself, at intervals that double between these.
// Watching process ids would not work across namespaces, and a blocking lock call
// cannot be cancelled.
const minPatrol, maxPatrol = 4 * time.Millisecond, 250 * time.Millisecond

// Of a handle's waiters one sleeps in the kernel and the rest wait for that one,
// so any number of them take one thread.
type bell struct {
	rings    *atomic.Uint32 // shared: the futex
	sleepers *atomic.Uint64 // shared: a bit for each seat with a waiter

	mu      sync.Mutex // guards the rest
	waiters int
	asleep  bool // whether a waiter is in the kernel
	closed  bool
	changed signal.Signal // asleep or waiters fell
}

// A Verdict is what a waiter makes of the segment.
type Verdict uint8

const (
	// Done ends the wait.
	Done Verdict = iota
	// Patrol waits for a ring, or a while: another process's death would matter.
	Patrol
	// Sleep waits for a ring alone. It is for a handle with only one waiter.
	Sleep
)

// Ring makes the waiters of all handles look again. Call it after the change.
// With no waiter it costs one load.
func (s *Segment) Ring() {
	if s.sleepers.Load() != 0 {
		s.rings.Add(1)
		wakeAll(s.rings)
	}
}

// Sleepers returns the seats for which Ring makes a system call. Their owners may
// have died.
func (s *Segment) Sleepers() Set { return Set(s.sleepers.Load()) }

// Await calls look until it says Done, ctx ends or the handle is closed. The
// handle has a seat.
func (s *Segment) Await(ctx context.Context, look func() Verdict) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return ErrClosed
	}
	if s.waiters++; s.waiters == 1 {
		s.sleepers.Or(1 << s.seat)
	}
	defer func() {
		if s.waiters--; s.waiters == 0 {
			s.sleepers.And(^(uint64(1) << s.seat))
			s.changed.Fire()
		}
	}()
	for patrol := minPatrol; !s.closed; patrol = min(2*patrol, maxPatrol) {
		seen := s.rings.Load()
		s.mu.Unlock()
		verdict := look()
		s.mu.Lock()
		var err error
		switch {
		case verdict == Done:
			return nil
		case ctx.Err() != nil:
			return ctx.Err()
		case s.rings.Load() != seen:
		case s.asleep:
			err = s.changed.Wait(ctx, &s.mu)
		default:
			limit := patrol
			if verdict == Sleep {
				limit, patrol = 0, minPatrol/2
			}
			s.asleep = true
			s.mu.Unlock()
			err = s.sleep(ctx, seen, limit)
			s.mu.Lock()
			s.asleep = false
			s.changed.Fire()
		}
		if err != nil {
			return err
		}
	}
	return ErrClosed
}

// sleep waits in the kernel for a ring after seen, for at most limit unless that is zero.
func (s *Segment) sleep(ctx context.Context, seen uint32, limit time.Duration) error {
	rung := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		s.Ring()
		close(rung)
	})
	err := sleepOn(s.rings, seen, limit)
	if !stop() {
		<-rung // the mapping has to outlast it
	}
	return err
}

// dismiss ends every Await, now and later.
func (s *Segment) dismiss() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed = true
	for s.waiters > 0 {
		s.Ring()
		_ = s.changed.Wait(context.Background(), &s.mu) // fails only with its context
	}
}
