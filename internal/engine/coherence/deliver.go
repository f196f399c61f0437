package coherence

import (
	"cmp"
	"slices"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/box"
	"github.com/residency/residency/internal/engine/event"
	"github.com/residency/residency/internal/engine/ledger"
	"github.com/residency/residency/internal/engine/validity"
	"github.com/residency/residency/region"
)

// The steps of a request that follow its grant.

// Leases makes the leases of a granted request, whose accesses were as. The empty ones have no part.
func (q *Request) Leases(as []Access, out []Lease) {
	for i := 0; len(q.Parts) < len(out) && i < len(out); i++ {
		out[i].SetEmpty(as[i])
	}
	for _, p := range q.Parts {
		l := &out[p.index]
		l.g, l.mode, l.u = p.record.g, p.flags.mode(), p.record
	}
}

// Async reports whether the acquire leaves p's bytes to come later.
func (p *Part) Async() bool { return p.group.async }

// Missed reports whether p has needed an allocation or a copy. Its job, if it has one, is not counted.
func (p *Part) Missed() bool { return p.missed || p.Job == nil && p.Need.copied }

// Schedule gives the leases of Async groups their events. A lease chains if it only has to follow
// commands on its own device: it gets their events. Otherwise it gets a Job, which the caller has to
// start. Schedule returns the parts that have one, by their jobs' turns.
func (q *Request) Schedule() (inJobs []*Part) {
	var shared map[*State]*event.Job
	jobForLocked := func(p *Part) *event.Job {
		if len(q.Parts) <= maxEvents {
			return p.group.replica.newJob()
		}
		// The parts of a large set share a job, so that their copies can be merged. But a
		// buffer whose bytes may be lost must not fail the others.
		var key *State
		if st := p.State; st.valid.LostBytes() > 0 || st.pending != nil && st.pending.writes.Len() > 0 {
			key = st
		}
		if shared == nil {
			shared = map[*State]*event.Job{}
		}
		if shared[key] == nil {
			shared[key] = p.group.replica.newJob()
		}
		return shared[key]
	}
	for _, g := range q.groups {
		if g.async {
			g.setEvents(jobForLocked)
		}
	}
	for _, p := range q.Parts {
		if p.Job != nil {
			q.inJob, inJobs = true, append(inJobs, p)
		}
	}
	slices.SortStableFunc(inJobs, func(a, b *Part) int { return cmp.Compare(a.Job.Turn, b.Job.Turn) })
	return inJobs
}

// setEvents gives each lease of g the events of all of them, since they overlap.
func (g *group) setEvents(jobForLocked func(*Part) *event.Job) {
	st := g.first().State
	st.mu.Lock()
	defer st.mu.Unlock()
	var ready []device.Event
	add := func(ev device.Event) {
		if !slices.Contains(ready[max(0, len(ready)-2*maxEvents):], ev) {
			ready = append(ready, ev)
		}
	}
	promise := g.replica.promiseLocked()
	for _, p := range g.parts {
		if !st.chainsLocked(p) {
			p.joinJobLocked(jobForLocked(p), promise)
			add(p.Job)
			continue
		}
		if promise != nil {
			add(promise.Job)
		}
		for _, u := range p.Earlier {
			if !u.settled {
				add(u.Done)
			}
		}
	}
	for _, p := range g.parts {
		p.record.Ready = ready
	}
}

func (p *Part) joinJobLocked(j *event.Job, promise *Promise) {
	st := p.State
	p.missed = p.missed || p.reads() && !st.validInLocked(p.Shape, p.group.replica)
	j.Certain = j.Certain && !slices.ContainsFunc(p.Earlier, inDoubt) && (promise == nil || promise.Job.Certain)
	p.Job, p.record.inJob, p.Need.turn = j, true, j.Turn
	// The job may wait a long time, and an acquire that did the fetching itself would get the bytes.
	if st.buf.Purgeable && p.reads() && p.q.Purpose == ForLease {
		p.kept = st.retainLocked(p.Shape)
	}
}

// chainsLocked reports whether p needs nothing from the host: its device can wait for
// the leases before it, and they leave its bytes in its replica.
func (st *State) chainsLocked(p *Part) bool {
	r := p.group.replica
	if p.writes() && st.movingLocked(p.Shape) {
		return false
	}
	// A supervised lease ends in a job, which counts on the leases before it having settled.
	if st.buf.Supervised() && (p.Watched() || slices.ContainsFunc(p.Earlier, unsettled)) {
		return false
	}
	var written []region.Shape
	for _, u := range p.Earlier {
		switch {
		case u.settled:
		case u.Done == nil || u.g.mem != p.mem:
			return false
		case u.writes() && u.g.replica != r:
			return false
		case u.writes():
			written = append(written, u.g.shape)
		}
	}
	if !p.reads() || slices.ContainsFunc(written, func(s region.Shape) bool { return s.Covers(p.Shape) }) || st.validInLocked(p.Shape, r) {
		return true
	}
	return len(written) > 0 && st.validOrInLocked(p.Shape, r, written)
}

// validOrInLocked reports whether each byte of s is valid in r or in one of others.
func (st *State) validOrInLocked(s region.Shape, r *Replica, others []region.Shape) bool {
	inOthers := validity.Only(new(Replica))
	covered := validity.New(st.buf.Size(), validity.Zeros[*Replica]())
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

// EndJob follows the work of p's job, which has succeeded or failed.
func (p *Part) EndJob(succeeded bool) {
	if p.kept != nil {
		p.State.stopRetaining(p.kept)
	}
	if succeeded && p.overwrites() && len(p.group.parts) == 1 { // no reader shares its bytes
		p.State.mu.Lock()
		defer p.State.mu.Unlock()
		if !p.record.ended {
			p.noteOverwriteLocked()
		}
	}
}

// overwrites reports whether p is a Write to a home on the host.
func (p *Part) overwrites() bool {
	return p.flags&modeBits == Writes && p.Need.dst == &p.State.home && p.mem.IsHost() && p.q.Purpose == ForLease
}

// noteOverwriteLocked marks the grant of p, which overwrites, and whose caller may write from now on.
func (p *Part) noteOverwriteLocked() {
	p.record.g.overwriting = true
	p.State.leaseEndedLocked(p.record.g) // as far as write-backs are concerned
}

// HandOver finishes the leases in out, and lets the same acquire be a hit next time. A prefetch
// is late if it may come after its acquire. HandOver returns the merges that are due.
func (q *Request) HandOver(out []Lease, late bool) (merges []*Merge) {
	for parts := q.Parts; len(parts) > 0; {
		st := parts[0].State
		st.mu.Lock()
		for ; len(parts) > 0 && parts[0].State == st; parts = parts[1:] {
			parts[0].handOverLocked(&out[parts[0].index], late)
		}
		if len(st.covered) > 0 {
			merges = append(merges, &Merge{st: st})
		}
		st.mu.Unlock()
	}
	for _, g := range q.groups {
		if g.piledUp {
			merges = append(merges, &Merge{st: g.replica.st, around: g.replica, Async: g.async})
		}
	}
	return merges
}

func (p *Part) handOverLocked(l *Lease, late bool) {
	st, u, r := p.State, p.record, p.group.replica
	switch missed := p.Missed(); {
	case p.q.Purpose == ForLease:
		if missed {
			r.count.Add(ledger.Misses, 1)
		}
		u.g.countAcquire()
	case p.q.Purpose == ForPrefetch && r.storage != nil && (missed || !late):
		p.mem.Room.Prefetched(r, missed)
	}
	if len(u.Ready) > 0 {
		return
	}
	u.after = nil
	switch {
	case p.overwrites():
		p.noteOverwriteLocked()
	case !p.writes() && !st.buf.Supervised(): // a write's grant opens when its lease ends
		l.u = nil
		st.reopenLocked(u.g)
	}
}
