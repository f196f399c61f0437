// Package event has the events that the engine makes itself, and times the waits for them.
package event

import (
	"cmp"
	"context"
	"time"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/certain"
	"github.com/residency/residency/internal/engine/fault"
)

// A Job is the event of work that a goroutine does: the fetch for an Async lease, a promise, or
// the end of a supervised lease.
type Job struct {
	// Immutable, once the job has been handed out.
	certain.Flag
	Meter Meter  // is charged for the user's waits; nil if nothing is
	Turn  uint64 // the job's place in the order in which copies cross the link
	ended chan struct{}

	// Set before ended is closed.
	err        error
	copied     bool
	copiesFrom time.Duration // when the job went from waiting for events to copying
}

// NewJob returns a job that has not ended.
func NewJob(isCertain bool) *Job {
	return &Job{Flag: certain.Flag{Certain: isCertain}, ended: make(chan struct{})}
}

// End ends j, whose goroutine has spent its time as s says.
func (j *Job) End(s Stall, err error) {
	j.err, j.copied, j.copiesFrom = err, s.copying, s.copiesFrom
	close(j.ended)
}

// Poll implements device.Event.
func (j *Job) Poll() (bool, error) {
	select {
	case <-j.ended:
		return true, j.err
	default:
		return false, nil
	}
}

// Wait implements device.Event. It counts as a stall, so the engine's own waits use Await.
func (j *Job) Wait(ctx context.Context) error {
	if done, err := j.Poll(); done {
		return err
	}
	if err := fault.CheckContext(ctx); err != nil {
		return err
	}
	var s Stall
	failure, cutShort := s.Follow(ctx, j)
	if j.Meter != nil {
		j.Meter.CountStall(s)
	}
	return cmp.Or(cutShort, failure)
}

// Await waits for ev, and tells its failure from the end of ctx.
func Await(ctx context.Context, ev device.Event) (failure, cutShort error) {
	if j, ok := ev.(*Job); ok {
		select {
		case <-j.ended:
			return j.err, nil
		case <-ctx.Done():
		}
	} else if failure = ev.Wait(ctx); failure == nil || ctx.Err() == nil {
		return failure, nil
	}
	finished, failure := ev.Poll()
	if !finished {
		return nil, ctx.Err()
	}
	return failure, nil
}
