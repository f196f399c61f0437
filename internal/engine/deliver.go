package engine

import (
	"cmp"
	"context"
	"slices"

	"github.com/residency/residency/internal/engine/coherence"
	"github.com/residency/residency/internal/engine/event"
)

// The steps of a miss that follow its grant.

// fetchNow brings the bytes that the acquire waits for.
func (q *request) fetchNow() error {
	if err := q.t.debug.examine(q); err != nil {
		return err
	}
	parts := q.Parts
	if slices.ContainsFunc(parts, (*coherence.Part).Async) {
		parts = slices.DeleteFunc(slices.Clone(parts), (*coherence.Part).Async)
	}
	if len(parts) == 0 {
		return nil
	}
	var s event.Stall
	q.needs = slices.Grow(q.needs[:0], len(parts))
	err := q.t.deliver(q.ctx, parts, q.needs, &s)
	parts[max(0, slices.IndexFunc(parts, (*coherence.Part).Missed))].CountStall(s)
	return err
}

// fetchLater gives the leases of Async groups their events, and starts their jobs.
func (q *request) fetchLater() {
	if !slices.ContainsFunc(q.Parts, (*coherence.Part).Async) {
		return
	}
	for _, p := range q.Parts {
		if p.Async() { // what has ended, and above all what has failed, must not be waited for again
			settleFinished(p.State, p.Earlier)
		}
	}
	for t, parts := q.t, q.Schedule(); len(parts) > 0; {
		j, n := parts[0].Job, 1
		for n < len(parts) && parts[n].Job == j {
			n++
		}
		own := parts[:n]
		parts = parts[n:]
		t.jobs.Go(func() {
			var s event.Stall
			err := t.deliver(context.Background(), own, nil, &s)
			for _, p := range own {
				p.EndJob(err == nil)
			}
			j.End(s, err)
		})
	}
}

// deliver waits for what came before parts, and then fetches what they lack. It appends to needs.
func (t *Tracker) deliver(ctx context.Context, parts []*coherence.Part, needs []*coherence.Need, s *event.Stall) error {
	for _, p := range parts {
		if err := awaitLeases(ctx, p.State, p.Earlier, s); err != nil {
			return err
		}
		if p.Promise != nil {
			broken, err := awaitPromise(ctx, p.State, p.Promise, s)
			if err = cmp.Or(err, broken); err != nil {
				return err
			}
		}
		needs = append(needs, &p.Need)
	}
	if err := fetch(ctx, needs, s); err != nil {
		return err
	}
	for i := 0; t.debug != nil && i < len(parts); i++ {
		t.debug.watch(parts[i])
	}
	return nil
}
