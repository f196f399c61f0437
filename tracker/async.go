package tracker

import (
	"cmp"
	"context"
	"slices"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/box"
	"github.com/residency/residency/region"
	"github.com/residency/residency/tracker/internal/validity"
)

// An Async lease chains if it only has to follow commands on its own device: it gets
// their events. Otherwise a job, which is a goroutine with an event, brings its bytes.

// fetchLater gives the leases of Async groups their events.
func (q *request) fetchLater() {
	var shared map[*state]*job
	jobForLocked := func(p *part) *job {
		q.inJob = true
		if len(q.parts) <= maxEvents {
			return newJob(p)
		}
		// The parts of a large set share a job, so that their copies can be merged. But a
		// buffer whose bytes may be lost must not fail the others.
		var key *state
		if p.st.valid.LostBytes() > 0 || p.st.pending != nil && p.st.pending.writes.Len() > 0 {
			key = p.st
		}
		if shared == nil {
			shared = map[*state]*job{}
		}
		if shared[key] == nil {
			shared[key] = newJob(p)
		}
		return shared[key]
	}
	for _, g := range q.groups {
		if g.async {
			g.setEvents(jobForLocked)
		}
	}
	if !q.inJob {
		return
	}
	parts := slices.DeleteFunc(slices.Clone(q.parts), func(p *part) bool { return p.record.job == nil })
	slices.SortStableFunc(parts, func(a, b *part) int { return cmp.Compare(a.record.job.turn, b.record.job.turn) })
	for len(parts) > 0 {
		j, n := parts[0].record.job, 1
		for n < len(parts) && parts[n].record.job == j {
			n++
		}
		own := parts[:n]
		parts = parts[n:]
		q.t.jobs.Go(func() { j.fetch(own) })
	}
}

func (j *job) fetch(parts []*part) {
	var s stall
	err := fetchParts(context.Background(), parts, &s)
	for _, p := range parts {
		p.stopRetaining()
	}
	j.end(&s, err)
}

// setEvents gives each lease of g the events of all of them, since they overlap.
func (g *group) setEvents(jobForLocked func(*part) *job) {
	st := g.first().st
	st.mu.Lock()
	defer st.mu.Unlock()
	for _, p := range g.parts {
		// What has ended, and above all what has failed, must not be waited for again.
		st.settleFinishedLocked(p.record.after)
	}
	var ready []device.Event
	add := func(ev device.Event) {
		if !slices.Contains(ready[max(0, len(ready)-2*maxEvents):], ev) {
			ready = append(ready, ev)
		}
	}
	for _, p := range g.parts {
		promise := g.replica.promiseLocked()
		if !st.chainsLocked(p) {
			p.missed = p.missed || p.flags&reads != 0 && !st.validInLocked(p.shape, g.replica)
			j := jobForLocked(p)
			j.Certain = j.Certain && !slices.ContainsFunc(p.record.after, inDoubt) && (promise == nil || promise.Certain)
			p.record.job = j
			p.retainLocked()
			add(j)
			continue
		}
		if promise != nil {
			add(promise.job)
		}
		for _, u := range p.record.after {
			if !u.settled {
				add(u.done)
			}
		}
	}
	for _, p := range g.parts {
		p.record.ready = ready
	}
}

// chainsLocked reports whether p needs nothing from the host: its device can wait for
// the leases before it, and they leave its bytes in its replica.
func (st *state) chainsLocked(p *part) bool {
	r := p.group.replica
	if p.writes() && st.movingLocked(p.shape) || p.needsJobLocked() {
		return false
	}
	var written []region.Shape
	for _, u := range p.record.after {
		switch {
		case u.settled:
		case u.done == nil || u.g.mem != p.mem:
			return false
		case u.writes() && u.g.replica != r:
			return false
		case u.writes():
			written = append(written, u.g.shape)
		}
	}
	if p.flags&reads == 0 || slices.ContainsFunc(written, func(s region.Shape) bool { return s.Covers(p.shape) }) ||
		st.validInLocked(p.shape, r) {
		return true
	}
	return len(written) > 0 && st.validOrInLocked(p.shape, r, written)
}

// validOrInLocked reports whether each byte of s is valid in r or in one of others.
func (st *state) validOrInLocked(s region.Shape, r *replica, others []region.Shape) bool {
	inOthers := validity.Only(new(replica))
	covered := validity.New(st.buf.size(), validity.Zeros[*replica]())
	for _, o := range others {
		box.Each(o, func(b box.Box) bool {
			covered.Update(b, func(validSet) validSet { return inOthers }, nil)
			return true
		})
	}
	all := true
	st.valid.EachMissing(s, r, func(b box.Box, _ validSet) bool {
		all = !covered.AnyIn(b, validSet.Zero)
		return all
	})
	return all
}
