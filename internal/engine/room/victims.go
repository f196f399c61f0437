package room

import (
	"cmp"
	"slices"

	"github.com/residency/residency/internal/alloc"
	"github.com/residency/residency/internal/engine/ranking"
	"github.com/residency/residency/internal/recycle"
)

// The rule for victims. Go through the replicas in the policy's order, lowest priority first, and
// give each a cost (costOf). Take those that cost nothing as they come, and stop once they make the
// room. If a priority has too few of those, take its others, cheapest first, before the next priority.
// A replica whose commands are still running costs nothing either, unless it is young or slow:
// preferring idle ones would make a pipeline evict just what the policy wants to keep. Replicas whose
// write-back has failed come after all that (unsaved.go).

// A cost is what evicting a replica would do harm to. Lower is better.
type cost uint8

const (
	idle     cost = iota
	busy          // commands or copies still use it; it keeps its place unless it proves slow
	young         // it is busy, and the next upload would wait for its kernel instead of overlapping it
	expected      // it was prefetched, and is not used yet
	doomed        // its write-back would be wasted
	source        // the request is about to copy from it
	doubtful      // it waits for an event that is not certain to end, and that may wait for the new lease
	spared        // it is outside the demand's reach, though it could go before a higher priority
	leased        // a lease keeps it
	kept          // it is held, is the request's own, or has no block
)

// A Standing is what a replica's buffer knows of it at one moment.
type Standing struct {
	Block    alloc.Block
	Kept     bool // it is held or gone, or has no block
	Referred bool // a request is about to lease it
	Leased   bool // or a lease on the host stands in the way of its write-back
	Evicting bool // or it is moving
	Pending  bool // it has pending leases
	Busy     bool // it has those, or copies
	Sole     bool // it has the only copy of some bytes
	Dirty    bool // and has to write them back
	Written  bool // a pending lease writes to it
	Doomed   bool // a queued task will replace or give up some of those, or on the host is all that keeps them
	Copying  bool // its write-back would wait for another copy
	Doubtful bool // its eviction may wait for an event that is not certain to end
	// Newest orders its newest pending lease among all those of the memory.
	Newest uint64
}

// slow reports whether the eviction would wait for anything.
func (s *Standing) slow() bool { return s.Busy || s.Dirty }

type candidate = ranking.Candidate[Replica]

// A victim is a replica as a search saw it.
type victim struct {
	candidate
	Standing
	order   uint64 // among those of its cost, the lowest goes first
	cost    cost
	unsaved bool // its last write-back failed
}

// lookAhead is how many busy replicas a search passes for an idle one. With no limit, each miss of
// a deep pipeline would look at all of it: bench/growth's TestPatterns.
const lookAhead = 16

// A search looks for the victims of one demand. It evicts nothing, and each eviction checks its
// findings again.
type search struct {
	r      *Room
	d      *Demand
	scan   alloc.Scan // is offered the replicas that are taken
	growth int64      // the bytes that a growth in place lacks

	walk     ranking.Search
	priority int // that it has reached
	seen     map[Replica]bool
	taken    []victim
	passed   []victim // those of this priority that cost something

	busy      int   // passed replicas that have commands or copies
	busyBytes int64 // and their blocks
	undoubted int   // replicas met that the ranking does not count as doubtful
	spared    int   // replicas met of that cost, or that are being evicted already

	leased         bool // someone else has a lease in the room
	obstructed     bool // and not only passers
	sparedExpected bool // it is for a prefetch, and left others' replicas
	passedIdle     bool // it took a busy replica, though there is or may be an idle one
	crowd          crowd
	failed         failedSum
}

func (s *search) run() {
	s.taken = s.d.choice.taken[:0]
	s.crowd.thin(s.r)
	for n := 1; !s.done(); n *= 4 {
		batch := s.candidates(n, nil)
		for _, c := range batch {
			if c.Priority > s.priority && !s.leavePriority() {
				return
			}
			s.priority = max(s.priority, c.Priority)
			s.consider(c)
			if s.done() {
				return
			}
		}
		if len(batch) < n || s.d.Cold.Before != 0 && s.spared > lookAhead {
			break
		}
		if s.busy >= lookAhead && s.busyBytes >= s.scan.Lack() && !s.r.stalled.Load() {
			s.takePassed(young)
			s.passedIdle = s.passedIdle || !s.d.Heir // an Async caller is that far ahead by choice
			if s.restIsDoubtful() {
				s.takePassed(doubtful)
			}
		}
	}
	if s.leavePriority() {
		s.takeUnsaved()
	}
}

// restIsDoubtful reports whether going on would only find more doubtful replicas.
func (s *search) restIsDoubtful() bool {
	s.r.mu.Lock()
	defer s.r.mu.Unlock()
	return s.undoubted >= s.r.ranking.Undoubted()
}

// leavePriority takes what was passed, and reports whether to go on to a higher priority. It does
// not while this one has room that the search spares, or that is about to be free.
func (s *search) leavePriority() bool {
	s.takePassed(doubtful)
	return s.spared == 0 && !s.done()
}

// takePassed takes the passed replicas of up to a cost, cheapest first.
func (s *search) takePassed(most cost) {
	slices.SortStableFunc(s.passed, func(a, b victim) int { return cmp.Or(cmp.Compare(a.cost, b.cost), cmp.Compare(a.order, b.order)) })
	s.passed = slices.DeleteFunc(s.passed, func(v victim) bool { return v.cost <= most && s.take(v) })
	s.busy, s.busyBytes = 0, 0
}

// take offers v to the scan, unless that has enough.
func (s *search) take(v victim) bool {
	if s.scan.Done() {
		return false
	}
	s.scan.Offer(v.Block)
	s.taken = append(s.taken, v)
	return true
}

// candidates returns the policy's next n replicas, or else those among owners that it has not
// returned before.
func (s *search) candidates(n int, owners []any) (batch []candidate) {
	s.r.lock()
	defer s.r.mu.Unlock()
	list := &s.r.ranking
	if s.walk == 0 {
		s.walk, s.priority = list.NewSearch(), list.Lowest()
	}
	if n > 0 {
		s.d.choice.batch = list.Next(s.walk, n, recycle.Emptied(s.d.choice.batch))
		return s.d.choice.batch
	}
	for _, owner := range owners {
		batch = list.Take(s.walk, owner.(Replica), s.priority, batch)
	}
	return batch
}

// done reports whether the search has enough. It first considers the replicas that the pool would
// like to be rid of, since enough bytes in scattered blocks make no room for a larger one.
func (s *search) done() bool {
	for owners := s.scan.Suggest(); owners != nil; owners = s.scan.Suggest() {
		for _, c := range s.candidates(0, owners) {
			if !s.scan.Done() {
				s.consider(c)
			}
		}
	}
	return s.scan.Done()
}

// consider takes c, or passes it.
func (s *search) consider(c candidate) {
	if s.seen[c.Item] {
		return
	}
	v := s.look(c)
	if !c.InDoubt {
		s.undoubted++
	}
	switch {
	case v.cost == idle:
		s.crowd.putLast(s.r)
		s.takeBusyBefore(v)
		s.take(v)
		if s.scan.Done() {
			return
		}
	case v.cost < spared:
		s.passed = append(s.passed, v)
		if v.cost <= young || v.cost == doubtful {
			s.busy, s.busyBytes = s.busy+1, s.busyBytes+v.Block.Cost()
		}
	case v.cost == spared:
		s.spared++
	}
	if v.cost != idle {
		s.crowd.pass(c)
	}
	s.see(c.Item)
}

func (s *search) see(rep Replica) {
	if s.seen == nil {
		s.seen = map[Replica]bool{}
	}
	s.seen[rep] = true
}

// takeBusyBefore takes the busy replicas that the policy put before an idle one. One that was
// acquired earlier than the idle one, and is still busy, has proved slow, so it waits with the young.
func (s *search) takeBusyBefore(first victim) {
	s.passed = slices.DeleteFunc(s.passed, func(v victim) bool {
		if v.cost != busy || v.Acquired < first.Acquired || !s.take(v) {
			return false
		}
		s.passedIdle, s.busy, s.busyBytes = true, s.busy-1, s.busyBytes-v.Block.Cost()
		return true
	})
}

// look finds the standing and the cost of c.
func (s *search) look(c candidate) victim {
	v := victim{candidate: c, Standing: c.Item.Standing()}
	if v.Pending && !v.Leased {
		s.r.Settle(c.Item)
		v.Standing = c.Item.Standing()
	}
	v.cost, v.order = s.costOf(&v)
	if v.cost == leased && s.d.Asker.In(s.r) && s.d.Cold.Before == 0 {
		v.Standing = c.Item.Await() // a lease that ended before this would wake nobody
		v.cost, v.order = s.costOf(&v)
	}
	if v.cost == leased {
		s.leased, s.obstructed = true, s.obstructed || !s.r.HasWaiters() || !s.r.isPasser(c.Item)
		if !v.Leased { // another call is evicting it
			s.spared++
		}
	}
	return v
}

// costOf returns the cost of v, and its order among those of that cost.
func (s *search) costOf(v *victim) (cost, uint64) {
	d, inUse := s.d, v.Leased || v.Evicting
	switch {
	case v.Kept || v.Item == d.Grows && !d.MayEvictGrower || v.Referred && d.Set != nil && d.Set.Refers(v.Item):
		return kept, 0
	case d.Cold.Before != 0 && (v.Acquired >= d.Cold.Before && (v.Item != d.Grows || !d.MayEvictGrower) || v.Expected || inUse || v.Busy):
		return spared, 0
	case d.Reach == IdleVictim && (inUse || v.Busy || v.Copying):
		return kept, 0
	case inUse:
		return leased, 0
	case d.Reach == CleanVictim && (v.Busy || v.Sole || v.Expected || v.Doubtful):
		return spared, 0
	case d.Prefetch && (v.Expected || s.r.isExpected(v.Item)):
		s.leased, s.obstructed, s.sparedExpected = true, true, true // to a prefetch, it is as good as leased
		return spared, 0
	case v.Doubtful:
		return doubtful, v.Newest
	case d.Set != nil && d.Cold.Before == 0 && d.Set.Source(v.Item) > 0:
		return source, uint64(d.Set.Source(v.Item))
	case v.Doomed:
		return doomed, 0
	case v.Expected:
		return expected, 0
	case !v.Busy:
		return idle, 0
	case v.Age < s.youth(v) || s.r.stalled.Load():
		return young, v.Acquired
	}
	return busy, 0
}

// isExpected reports whether a replica is prefetched and unused now. A candidate's own flag can be
// too old: a search may list it before the prefetch that brings it has ended.
func (r *Room) isExpected(rep Replica) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.ranking.Expected(rep.Entry())
}

// youth returns for how many misses v is young: those of one request like this one, which its
// kernel can overlap, and as many again if it needs a write-back. With less, uploads and kernels
// take turns: TestUploadsWriteBacksAndKernelsOverlap.
func (s *search) youth(v *victim) int {
	n := 1
	if s.d.Set != nil {
		n = max(n, s.d.Set.Misses())
	}
	if v.Dirty || v.Written {
		n *= 2
	}
	return min(n, maxYouth)
}

const maxYouth = 32

// SetStalled says whether a demand has given up waiting for a busy victim, with no lease settled
// since. Meanwhile idle victims go first, or each demand would wait as long again.
func (r *Room) SetStalled(is bool) {
	if r.stalled.Load() != is {
		r.stalled.Store(is)
	}
}
