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
	err := q.t.deliver(q.ctx, q.ctx, parts, q.needs, &s)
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
		t.jobs.Add(1)
		go t.runJob(&whileWanted{Context: context.Background(), Interest: coherence.Interest{Parts: parts[:n]}})
		parts = parts[n:]
	}
}

// A whileWanted is the context of a job's copies, which ends when all the job's leases have been
// cancelled. Copies only look at Err, between their pieces. It has no Done channel, which would cost
// each job a second goroutine, so it interrupts no wait.
type whileWanted struct {
	context.Context
	coherence.Interest
}

func (w *whileWanted) Err() error {
	if w.Ended() {
		return context.Canceled
	}
	return nil
}

// runJob is the goroutine of the job that the parts of w share.
func (t *Tracker) runJob(w *whileWanted) {
	defer t.jobs.Done()
	var s event.Stall
	err := t.deliver(context.Background(), w, w.Parts, nil, &s)
	for _, p := range w.Parts {
		p.EndJob(err == nil)
	}
	w.Parts[0].Job.End(s, err)
}

// deliver waits for what came before parts, while ctx lasts. Then it fetches what they lack, while
// wanted does. It appends to needs.
func (t *Tracker) deliver(ctx, wanted context.Context, parts []*coherence.Part, needs []*coherence.Need, s *event.Stall) error {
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
	if err := fetch(wanted, needs, s); err != nil {
		return err
	}
	for i := 0; t.debug != nil && i < len(parts); i++ {
		t.debug.watch(parts[i])
	}
	return nil
}
