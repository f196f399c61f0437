package coherence

import (
	"cmp"
	"slices"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/box"
	"github.com/residency/residency/internal/engine/event"
	"github.com/residency/residency/region"
)

// A lease that follows many pending ones follows a join instead: a record that stands
// for them all. Later leases that would follow the same ones reuse it, so the cost of a
// lease does not grow with the number that are pending. Without joins, the patterns of
// pending leases in bench/growth's TestPatterns are quadratic.
const (
	maxEvents = 16 // that a lease follows one by one
	maxRecent = 4  // joins that a buffer keeps for reuse
)

// A joinedQuery says that join stands for every lease that was pending when it was made,
// and that conflicts with an access.
type joinedQuery struct {
	join     *Record
	failures int // pendingSet.failures at the time
	shape    region.Shape
	write    bool
}

// usable is false after a failure, which later leases must not inherit once it has settled.
func (j *joinedQuery) usable(p *pendingSet) bool { return j.join != nil && j.failures == p.failures }

// pendingBeforeLocked returns what a lease of s has to follow, oldest first.
func (st *State) pendingBeforeLocked(s region.Shape, write bool) (after []*Record) {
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
	return []*Record{join}
}

// forgetStaleJoinsLocked follows a change to the validity of b. A join promises bytes in its
// replica, but once one of its writes has settled, anything may replace that one's bytes.
func (st *State) forgetStaleJoinsLocked(b box.Box) {
	if p := st.pending; p != nil {
		p.recent = slices.DeleteFunc(p.recent, func(j joinedQuery) bool {
			g := j.join.g
			return g.replica != nil && b.Overlaps(g.shape) && st.valid.AnyIn(b, func(c validSet) bool { return !c.Has(g.replica) })
		})
	}
}

// appendPendingLocked appends the leases in index that overlap s, less those that known
// stands for.
func (st *State) appendPendingLocked(after []*Record, index *box.Index[*marker], s region.Shape, known joinedQuery) []*Record {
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

func (st *State) appendMarkerLocked(after []*Record, k *marker) []*Record {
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
func (st *State) joinLocked(leases []*Record) *Record {
	g := &Grant{grantKey: grantKey{mem: leases[0].g.mem}}
	join := &Record{g: g, mode: Reads, ending: joined, after: leases, serial: st.nextSerialLocked()}
	var events []device.Event
	var written []region.Range
	for _, u := range leases {
		if u.Done == nil || u.g.mem != g.mem {
			g.mem = nil
		}
		if u.Done == nil {
			events = append(events, u.Ready...)
		} else {
			events = append(events, u.Done)
		}
		if !u.writes() {
			continue
		}
		if !join.writes() {
			join.mode, g.replica = Writes, u.g.replica
		} else if u.g.replica != g.replica {
			g.replica = nil
		}
		if u.g.shape.IsContiguous() {
			written = append(written, u.g.shape.Bounds())
		}
	}
	g.shape = region.Contiguous(longestRun(written))
	join.certain = !slices.ContainsFunc(leases, inDoubt)
	join.Done = event.AllOf(events, join.certain)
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
