package coherence

import (
	"cmp"
	"math"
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
	// A search looks for the latest write of so many pieces of a range. With no limit, each read of many
	// small writes would go through them all: TestPatterns/async-growing-prefix-after-row-writes.
	maxSteps = 8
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
	q := precedence{st: st, write: write}
	if i < 0 {
		q.search(s, 0)
	} else {
		known := p.recent[i]
		q.found = append(q.found, known.join)
		q.search(known.shape, known.join.serial)
		if s.IsContiguous() {
			low, _, high := cutAround(s, known.shape.Bounds())
			q.search(low, 0)
			q.search(high, 0)
		}
	}
	slices.SortFunc(q.found, oldestFirst)
	after = slices.Compact(q.found)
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

// A precedence is a search for the pending leases that a new one has to follow. It needs st.mu.
type precedence struct {
	st    *State
	write bool // so it follows reads too
	steps int
	found []*Record // some may be there twice
}

// search finds the leases of s whose serial is above since. The latest write of a byte has followed
// all that was pending there when it was granted, so those are left out.
func (q *precedence) search(s region.Shape, since uint64) {
	if s.Empty() {
		return
	}
	var last *marker
	if q.steps++; q.steps <= maxSteps {
		last = q.st.pending.writes.Latest(s, math.MaxUint64)
	}
	if last == nil || last.serial <= since {
		q.takeAll(s, since)
		return
	}
	written, granted := last.g.shape, max(since, last.leases.records[0].admitted)
	if written.Covers(s) {
		q.takeAll(s, granted)
		return
	}
	low, inner, high := cutAround(s, written.Bounds())
	if inner.Empty() || !written.Covers(inner) {
		q.takeAll(s, since)
		return
	}
	q.takeAll(inner, granted)
	q.search(low, since)
	q.search(high, since)
}

// cutAround divides s into the bytes within r, and those on either side. A view is cut between its rows.
// All three are empty if it has more than two dimensions.
func cutAround(s region.Shape, r region.Range) (low, inner, high region.Shape) {
	b, ok := box.Plane(s)
	if s.IsContiguous() {
		b = box.Box{Lo: s.Bounds().Lo, Width: 1, Pitch: 1, Rows: s.Size()}
	} else if !ok {
		return low, inner, high
	}
	rowsBelow := func(off int64) int64 { return min(b.Rows, (max(0, off-b.Lo)+b.Pitch-1)/b.Pitch) }
	rows := func(from, to int64) (part region.Shape) {
		if from < to {
			part, _ = region.Strided(b.Lo+from*b.Pitch, b.Width, region.Dim{Count: to - from, Stride: b.Pitch}) // part of a shape
		}
		return part
	}
	from, to := rowsBelow(r.Lo), rowsBelow(r.Hi-b.Width+1)
	return rows(0, from), rows(from, to), rows(max(from, to), b.Rows)
}

// takeAll is search that leaves none out.
func (q *precedence) takeAll(s region.Shape, since uint64) {
	q.st.pending.writes.Groups(s, since, q.takeMarker, q.takeGroup)
	if q.write {
		q.st.pending.reads.Groups(s, since, q.takeMarker, q.takeGroup)
	}
}

func (q *precedence) takeMarker(k *marker) { q.found = q.st.appendMarkerLocked(q.found, k) }

// takeGroup takes a large group as one join. That stays with the group, and is made of those of its
// halves, so a marker that comes or goes costs only the joins above it.
func (q *precedence) takeGroup(g box.Group[*marker]) {
	if g.Len() <= maxEvents {
		g.Split(q.takeMarker, q.takeGroup)
		return
	}
	j, _ := (*g.Note()).(*joinedQuery)
	if j == nil || !j.usable(q.st.pending) {
		first := len(q.found)
		g.Split(q.takeMarker, q.takeGroup)
		members := slices.Clone(q.found[first:])
		slices.SortFunc(members, oldestFirst)
		j = &joinedQuery{join: q.st.joinLocked(members), failures: q.st.pending.failures}
		*g.Note(), q.found = j, q.found[:first]
	}
	q.found = append(q.found, j.join)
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
	join := &Record{g: g, mode: Reads, joined: true, after: leases, serial: st.nextSerialLocked()}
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
