package task

import (
	"cmp"
	"context"
	"errors"
	"sync"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/certain"
	"github.com/residency/residency/region"
)

// A shareEnd is the event that ends one written share of a batch. It is a hook.PartialWrite:
// without it, one failed kernel would lose the ranges of all the others under its lease.
type shareEnd struct {
	certain.Flag
	events []device.Event // of the batch
	parts  []part
	share  int

	judge   sync.Once // sets what follows, if the last event has failed
	err     error
	spoiled []region.Range
}

// endOf returns the event that ends one lease of f, which is a batch.
func (f *flight) endOf(lease int) *shareEnd {
	return &shareEnd{Flag: certain.Flag{Certain: certain.All(f.events...)}, events: f.events, parts: f.parts, share: lease}
}

func (e *shareEnd) last() device.Event { return e.events[len(e.events)-1] }

func (e *shareEnd) Wait(ctx context.Context) error {
	err := e.last().Wait(ctx)
	if done, outcome := e.Poll(); done {
		return outcome
	}
	return err
}

// Poll gives the error of the first task if that was skipped, or else that of a writer that ran.
func (e *shareEnd) Poll() (bool, error) {
	if done, err := e.last().Poll(); !done || err == nil {
		return done, nil
	}
	e.judge.Do(func() {
		if _, err := e.events[0].Poll(); errors.Is(err, device.ErrSkipped) {
			e.err = err
			return
		}
		for _, p := range e.parts {
			if !p.writes || int(p.share) != e.share || int(p.task) >= len(e.events) {
				continue
			}
			if _, err := e.events[p.task].Poll(); err != nil && !errors.Is(err, device.ErrSkipped) {
				e.err, e.spoiled = cmp.Or(e.err, err), append(e.spoiled, p.bytes)
			}
		}
	})
	return true, e.err
}

func (e *shareEnd) Spoiled() []region.Range { return e.spoiled }
