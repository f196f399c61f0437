package tracker

import (
	"cmp"
	"context"
	"slices"
	"sync"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/box"
	"github.com/residency/residency/internal/certain"
	"github.com/residency/residency/region"
)

// A lease that follows many pending ones follows a join instead: a record that stands
// for them all. Later leases that would follow the same ones reuse it, so the cost of a
// lease does not grow with the number that are pending.

const (
	maxEvents = 16 // that a lease follows one by one
	maxRecent = 4  // joins that a buffer keeps for reuse
)

// A joinedQuery says that join stands for every lease that was pending when it was made,
// and that conflicts with an access.
type joinedQuery struct {
	join     *record
	failures int // pendingSet.failures at the time
	shape    region.Shape
	write    bool
}

// usable is false after a failure, which later leases must not inherit once it has settled.
func (j *joinedQuery) usable(p *pendingSet) bool { return j.join != nil && j.failures == p.failures }

// pendingBeforeLocked returns what a lease of s has to follow, oldest first.
func (st *state) pendingBeforeLocked(s region.Shape, write bool) (after []*record) {
	p := st.pending
	if p == nil {
		return nil
	}
	p.recent = slices.DeleteFunc(p.recent, func(j joinedQuery) bool { return !j.usable(p) || j.join.settled })
	i := slices.IndexFunc(p.recent, func(j joinedQuery) bool {
		return j.write == write && (s.Equal(j.shape) || s.IsContiguous() && j.shape.IsContiguous() && s.Covers(j.shape))
	})
	var known joinedQuery
	if i >= 0 {
		known, after = p.recent[i], append(after, p.recent[i].join)
	}
	after = st.appendPendingLocked(after, &p.writes, s, known)
	if write {
		after = st.appendPendingLocked(after, &p.reads, s, known)
	}
	slices.SortFunc(after, oldestFirst)
	if len(after) <= maxEvents {
		return after
	}
	if i >= 0 || len(p.recent) == maxRecent {
		p.recent = slices.Delete(p.recent, max(i, 0), max(i, 0)+1)
	}
	join := st.joinLocked(after)
	p.recent = append(p.recent, joinedQuery{join, p.failures, s, write})
	return []*record{join}
}

// forgetStaleJoinsLocked follows a change to the validity of b. A join promises bytes in its
// replica, but once one of its writes has settled, anything may replace that one's bytes.
func (st *state) forgetStaleJoinsLocked(b box.Box) {
	if p := st.pending; p != nil {
		p.recent = slices.DeleteFunc(p.recent, func(j joinedQuery) bool {
			g := j.join.g
			return g.replica != nil && b.Overlaps(g.shape) && st.valid.AnyIn(b, func(c validSet) bool { return !c.Has(g.replica) })
		})
	}
}

// appendPendingLocked appends the leases in index that overlap s, less those that known
// stands for.
func (st *state) appendPendingLocked(after []*record, index *box.Index[*marker], s region.Shape, known joinedQuery) []*record {
	var since uint64
	if known.join != nil {
		since = known.join.serial
		all, inner := s.Bounds(), known.shape.Bounds()
		for _, beside := range [...]region.Range{{Lo: all.Lo, Hi: inner.Lo}, {Lo: inner.Hi, Hi: all.Hi}} {
			for k := range index.Overlapping(region.Contiguous(beside)) {
				if k.serial <= since && !k.g.shape.Overlaps(known.shape) {
					after = st.appendMarkerLocked(after, k)
				}
			}
		}
	}
	for k := range index.Since(s, since) {
		after = st.appendMarkerLocked(after, k)
	}
	return after
}

func (st *state) appendMarkerLocked(after []*record, k *marker) []*record {
	first, since := len(after), uint64(0)
	if k.join.usable(st.pending) {
		if since = k.join.join.serial; !k.join.join.settled {
			after = append(after, k.join.join)
		}
	}
	for _, u := range slices.Backward(k.leases.records) {
		if u.serial <= since {
			break
		}
		if !u.settled {
			after = append(after, u)
		}
	}
	if len(after)-first <= maxEvents/2 {
		return after
	}
	// The earlier join goes first, and so is waited for last, when it has ended. Otherwise
	// every waiter would descend through all the joins before it.
	slices.SortFunc(after[first:], oldestFirst)
	k.join = joinedQuery{join: st.joinLocked(slices.Clone(after[first:])), failures: st.pending.failures}
	k.join.join.marker = k
	return append(after[:first], k.join.join)
}

// joinLocked returns a pending record that stands for leases. Its grant says what a lease
// that would chain behind them has to know: their one memory, the one replica that they
// write, and some bytes that they leave valid there. What they do not share is nil.
func (st *state) joinLocked(leases []*record) *record {
	g, done := &grant{grantKey: grantKey{mem: leases[0].g.mem}}, new(allOf)
	join := &record{g: g, mode: reads, done: done, ending: joined, after: leases, serial: st.nextSerialLocked()}
	var written []region.Range
	for _, u := range leases {
		if u.done == nil || u.g.mem != g.mem {
			g.mem = nil
		}
		if u.done == nil {
			done.events = append(done.events, u.ready...)
		} else {
			done.events = append(done.events, u.done)
		}
		if !u.writes() {
			continue
		}
		if !join.writes() {
			join.mode, g.replica = writes, u.g.replica
		} else if u.g.replica != g.replica {
			g.replica = nil
		}
		if u.g.shape.IsContiguous() {
			written = append(written, u.g.shape.Bounds())
		}
	}
	g.shape = region.Contiguous(longestRun(written))
	join.certain = !slices.ContainsFunc(leases, inDoubt)
	done.Certain = join.certain
	st.pending.all.add(join)
	return join
}

// longestRun returns the longest range that ranges cover with no hole.
func longestRun(ranges []region.Range) (longest region.Range) {
	slices.SortFunc(ranges, func(a, b region.Range) int { return cmp.Compare(a.Lo, b.Lo) })
	var run region.Range
	for _, r := range ranges {
		if r.Lo > run.Hi {
			run = r
		}
		if run = run.Hull(r); run.Len() > longest.Len() {
			longest = run
		}
	}
	return longest
}

// An allOf is an event that ends once some others have, with the error of one of them.
type allOf struct {
	certain.Flag // immutable

	mu sync.Mutex
	// Guarded by mu. Events are dropped as they end, or joins would keep all history alive.
	events []device.Event // oldest first
	err    error
}

// advance looks at the events with look, newest first, until one has not ended.
func (a *allOf) advance(look func(device.Event) (bool, error)) (bool, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for n := len(a.events); n > 0; n = len(a.events) {
		ev := a.events[n-1]
		a.mu.Unlock()
		finished, err := look(ev)
		if a.mu.Lock(); !finished {
			return false, err
		}
		if len(a.events) == n {
			a.events[n-1], a.events, a.err = nil, a.events[:n-1], cmp.Or(err, a.err)
		}
	}
	return true, a.err
}

func (a *allOf) Poll() (bool, error) { return a.advance(device.Event.Poll) }

func (a *allOf) Wait(ctx context.Context) error {
	if err := checkContext(ctx); err != nil {
		return err
	}
	_, err := a.advance(func(ev device.Event) (bool, error) {
		failure, cutShort := awaitEvent(ctx, ev)
		return cutShort == nil, cmp.Or(cutShort, failure)
	})
	return err
}
