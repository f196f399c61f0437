package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/residency/residency/internal/engine/coherence"
	"github.com/residency/residency/internal/engine/event"
	"github.com/residency/residency/internal/engine/fault"
	"github.com/residency/residency/internal/engine/room"
)

// This file lets a request use a victim's block directly, instead of through the pool.

// maxPromises bounds the promises and late prefetches under way in one memory, each of which has a
// goroutine. Past it, requests wait.
const maxPromises = 256

// errSlid ends an allocation that a slide has made needless.
var errSlid = errors.New("tracker: a replica has slid")

// reuseVictim meets q's demand with a promise if it can, and reports that. It may also slide a victim,
// postpone a prefetch, or narrow c to its donor.
func (q *request) reuseVictim(m *Memory, c *room.Choice) (met bool, _ error) {
	q.Evicted = true
	for _, slide := range q.Slides(c.Victims) {
		if err := q.postponeFor(m, c); err != nil {
			return false, err
		}
		one := []coherence.Eviction{slide}
		_ = evictAll(q.ctx, one) // a real eviction follows a failure, and meets its cause again
		if e := &one[0]; e.Stage == coherence.Ended {
			return false, cmp.Or(m.reserveError(q.ctx, e.Err), errSlid)
		}
	}
	if len(c.Overdue) > 0 {
		overdue := evictionsOf(nil, c.Overdue, coherence.ForRoom)
		q.t.jobs.Go(func() { _ = evictVictims(context.Background(), new(room.Demand), overdue, evictAll) }) // nobody waits for them
	}
	switch {
	case c.Donor == nil:
	case c.DonorSlow && m.promises.Load() < maxPromises:
		if p := q.Inherit(c.Donor.(*coherence.Replica)); p != nil {
			m.promises.Add(1)
			q.t.jobs.Go(func() { m.keep(p) })
			return true, nil
		}
	case !c.DonorBusy || !q.late:
		c.Victims, c.Slow = append(c.Victims[:0], c.Donor), c.DonorSlow
		return false, nil
	}
	return false, q.postponeFor(m, c)
}

// keep writes the victim of p back, and then keeps or breaks p. Left to itself, a driver would run the
// heir's upload even after a failed write-back, and destroy the only copy.
func (m *Memory) keep(p *coherence.Promise) {
	ctx := context.Background() // it never ends, so no wait fails
	var s event.Stall
	var err error
	if p.Earlier != nil {
		err, _ = event.Await(ctx, p.Earlier.Job)
	}
	if err == nil {
		_ = awaitCommitments(ctx, p.Eviction.Replica, &s)
		if err = evictOne(ctx, p.Eviction); err != nil {
			err = fmt.Errorf("tracker: making room on %q: %w", m.mem.Name, err)
		}
	}
	if err == nil {
		p.Keep()
	} else {
		p.Break(err)
		err = fault.BrokenPromise(err)
	}
	m.promises.Add(-1)
	p.Job.End(s, err)
	if err != nil {
		_ = outlast(ctx, p.RemoveHeir)
	}
}
