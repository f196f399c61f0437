// Package signal is a condition variable whose waits take a context.
package signal

import (
	"context"
	"sync"
)

// A Signal wakes all who wait for a change. Its owner's lock guards it, and its
// zero value is ready.
type Signal struct{ ch chan struct{} }

// Fire wakes every waiter. With none, it costs one comparison.
func (s *Signal) Fire() {
	if s.ch != nil {
		close(s.ch)
		s.ch = nil
	}
}

// Wait unlocks mu until s fires or ctx ends, and locks it again. Only the function that locked mu
// may call it, or its callers would count on facts that have changed.
func (s *Signal) Wait(ctx context.Context, mu *sync.Mutex) error {
	if s.ch == nil {
		s.ch = make(chan struct{})
	}
	ch := s.ch
	mu.Unlock()
	defer mu.Lock()
	select {
	case <-ch:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// A Set is a Signal for each of many subjects, so that a change wakes only those who
// wait for that one. Its owner's lock guards it, and its zero value is ready.
type Set struct{ chans map[any]chan struct{} }

// Fired returns a channel that the next Fire of subject closes.
func (s *Set) Fired(subject any) chan struct{} {
	if s.chans == nil {
		s.chans = map[any]chan struct{}{}
	}
	if s.chans[subject] == nil {
		s.chans[subject] = make(chan struct{})
	}
	return s.chans[subject]
}

// Fire wakes those who wait for subject. With no waiter at all, it costs one comparison.
func (s *Set) Fire(subject any) {
	if s.chans == nil {
		return
	}
	if ch := s.chans[subject]; ch != nil {
		close(ch)
		if delete(s.chans, subject); len(s.chans) == 0 {
			s.chans = nil
		}
	}
}
