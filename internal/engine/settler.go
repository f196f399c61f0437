package engine

import (
	"slices"
	"sync"
	"time"

	"github.com/residency/residency/internal/engine/coherence"
	"github.com/residency/residency/internal/observe"
)

// A settler settles the pending leases whose events have ended, so that their effect does
// not wait for the next call on their buffers. It polls on a timer while any lease is pending.
// Waiting instead would take a goroutine for each event, as any of them may end first.
type settler struct {
	jobs *sync.WaitGroup // immutable; counts a round from when its timer is set

	mu sync.Mutex
	// Guarded by mu.
	watched []coherence.Watch
	timer   *time.Timer // set from when a round is due until it has ended
	stopped bool
}

const (
	minSettlePause = 2 * time.Millisecond
	maxSettlePause = 128 * time.Millisecond // reached while nothing ends
	settleShare    = 32                     // polling takes at most this fraction of a core
)

// watch is called when a buffer gets its first pending lease.
func (s *settler) watch(w coherence.Watch) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.watched = append(s.watched, w)
	if s.timer == nil {
		s.planLocked(minSettlePause)
	}
}

func (s *settler) planLocked(pause time.Duration) {
	if !s.stopped {
		s.jobs.Add(1)
		s.timer = time.AfterFunc(pause, func() { s.round(pause) })
	}
}

// round polls every watched buffer, and plans the next round: sooner if anything has ended.
func (s *settler) round(pause time.Duration) {
	defer s.jobs.Done()
	s.mu.Lock()
	all := s.watched
	s.watched = nil
	s.mu.Unlock()

	began := observe.Now()
	pause = min(2*pause, maxSettlePause)
	all = slices.DeleteFunc(all, func(w coherence.Watch) bool {
		if w.Over() || sweep(w.State, 2*maxRunning) {
			pause = minSettlePause
			return w.Over()
		}
		return false
	})

	s.mu.Lock()
	defer s.mu.Unlock()
	s.watched, s.timer = append(all, s.watched...), nil
	if len(s.watched) > 0 {
		s.planLocked(max(pause, settleShare*(observe.Now()-began)))
	}
}

// stop ends the rounds. One that is under way is among the jobs.
func (s *settler) stop() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.stopped, s.watched = true, nil
	if s.timer != nil && s.timer.Stop() {
		s.jobs.Done()
	}
}
