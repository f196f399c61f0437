package tracker

import (
	"context"
	"time"

	"github.com/residency/residency/internal/certain"
)

// A job is the event of work that a goroutine does: the fetch for an Async lease, a promise, or
// the end of a supervised lease.
type job struct {
	// Immutable, once its acquire has returned.
	certain.Flag
	memory *Memory // where waits for it are counted; nil if they are not
	buf    *buffer
	turn   uint64 // its place in the order in which copies cross the link
	ended  chan struct{}

	// Set before ended is closed.
	err        error
	copied     bool
	copiesFrom time.Duration // the clock when it went from waiting for events to copying
}

func newJob(p *part) *job {
	return &job{Flag: certain.Flag{Certain: true}, memory: p.mem, buf: p.st.buf, turn: p.q.t.turns.Add(1), ended: make(chan struct{})}
}

// end ends j, whose goroutine has spent its time as s says.
func (j *job) end(s *stall, err error) {
	j.err, j.copied, j.copiesFrom = err, s.copying, s.copiesFrom
	close(j.ended)
}

// Wait counts the time that it takes. A job that nothing waits for stalls nothing.
func (j *job) Wait(ctx context.Context) error {
	if done, err := j.Poll(); done {
		return err
	}
	if err := checkContext(ctx); err != nil {
		return err
	}
	var s stall
	err := s.follow(ctx, j)
	if s.countFor(j.memory, j.buf); err != nil {
		return err
	}
	return j.err
}

// await is Wait for the tracker's own use, which counts nothing.
func (j *job) await(ctx context.Context) error {
	if done, err := j.Poll(); done {
		return err
	}
	select {
	case <-j.ended:
		return j.err
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (j *job) Poll() (bool, error) {
	select {
	case <-j.ended:
		return true, j.err
	default:
		return false, nil
	}
}
