package event

import (
	"context"
	"time"

	"github.com/residency/residency/internal/observe"
)

// A Stall is one goroutine's wait, for the statistics. It counts as a wait for events from
// eventsFrom to copiesFrom, and then as a wait for copies. The zero Stall has not waited, and
// has not read the clock.
type Stall struct {
	onEvents, copying      bool
	eventsFrom, copiesFrom time.Duration
}

// A Meter is charged for stalls.
type Meter interface {
	// CountStall ends a stall now.
	CountStall(Stall)
}

// BeginEvents notes that the goroutine is about to wait for events.
func (s *Stall) BeginEvents() {
	if !s.onEvents {
		s.onEvents, s.eventsFrom = true, observe.Now()
	}
}

// EndEvents follows a wait for events. Copies that the stall has met already start only now.
func (s *Stall) EndEvents() {
	if s.copying {
		s.copiesFrom = observe.Now()
	}
}

// BeginCopies notes that the goroutine is about to wait for copies.
func (s *Stall) BeginCopies() {
	if !s.copying {
		s.copying, s.copiesFrom = true, observe.Now()
	}
}

// Follow is Await for a job. The time counts as a wait for copies from when j began to copy, and
// before that as a wait for events.
func (s *Stall) Follow(ctx context.Context, j *Job) (failure, cutShort error) {
	began := observe.Now()
	if failure, cutShort = Await(ctx, j); cutShort != nil {
		return nil, cutShort
	}
	if !s.onEvents && (!j.copied || j.copiesFrom > began) {
		s.onEvents, s.eventsFrom = true, began
	}
	if j.copied {
		s.copying, s.copiesFrom = true, max(began, j.copiesFrom)
	} else {
		s.EndEvents()
	}
	return failure, nil
}

// Parts reports the wait for copies and the wait for events, if s had them, as they end now.
func (s Stall) Parts(report func(kind observe.RecordKind, from, to time.Duration)) {
	if !s.onEvents && !s.copying {
		return
	}
	end := observe.Now()
	if s.copying {
		report(observe.CopyWait, s.copiesFrom, end)
		end = s.copiesFrom
	}
	if s.onEvents {
		report(observe.EventWait, s.eventsFrom, end)
	}
}
