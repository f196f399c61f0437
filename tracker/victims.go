package tracker

import (
	"cmp"
	"context"
	"slices"

	"github.com/residency/residency/internal/alloc"
	"github.com/residency/residency/tracker/internal/ranking"
)

// A victimSearch looks for replicas whose eviction would make some room. It evicts
// nothing, and each eviction checks its findings again.
//
// It follows the policy's order, one priority after another. A replica is busy if commands or
// copies still use it. A busy replica keeps its place in that order: otherwise a pipeline would
// evict just what the policy wants to keep. It goes after the idle ones of its priority in three cases:
//
//   - It is young. The next upload would have to wait for its kernel, instead of overlapping it.
//   - An idle one was acquired after it, so its events are slow.
//   - It waits for an event that is not certain to end, which may in turn wait for the new lease.
//     Then it goes after all the others of its priority.
//
// A crowd of replicas in use at the head of that order would cost every search a pass over them.
// So a search that finds an idle one behind such a crowd puts them last, and later searches put
// them back.
type victimSearch struct {
	m      *Memory
	q      *request
	scan   alloc.Scan // is offered the replicas that could go
	mark   bool       // stop hits on leased replicas, and ask to hear of their release
	takes  victimRule
	coldAt uint64 // for onlyCold

	leased         bool // someone else has a lease in m
	passedIdle     bool // it took a busy replica, though there is or may be an idle one
	leaving        bool // a replica with no lease is being evicted already
	sparedExpected bool // it is for a prefetch, and left others' replicas

	firstIdle *replica // the policy's first choice, if that is idle

	search   ranking.Search
	priority int // that it has reached
	seen     map[*replica]bool
	own      map[*replica]bool // those that q refers to; nil until needed
	uploads  int               // the new replicas of q; zero until needed
	warm     int               // replicas passed over for coldAt
	sure     int               // those that it has met, of the ones that Memory.sure counts

	untilCrowd int         // how many more replicas it may pass that are not idle
	crowd      []candidate // those that it passed after that, since the latest idle one

	// Second choices: those that are busy, then those that were prefetched, then those
	// that q is about to copy from. Any that are in doubt move to doubtful, which goes last.
	busy, expected, sources, doubtful []victim
	busyBytes                         int64
}

// A victimRule says which replicas a search may take.
type victimRule uint8

const (
	inOrder   victimRule = iota // any, as described at victimSearch
	idleFirst                   // any, but busy ones only if the idle ones are not enough
	onlyIdle                    // idle ones, prefetched or not, whose write-back waits for no other copy
	onlyCold                    // idle ones that were last acquired before coldAt; it gives up after a few others
	onlyClean                   // idle ones that need no write-back
)

type candidate = ranking.Candidate[*replica]

// A victim is a replica as a search saw it.
type victim struct {
	r        *replica
	block    alloc.Block
	order    uint64 // among second choices, the lowest goes first
	acquired uint64
	busy     bool
	young    bool // it is busy, and few misses have come since it was acquired
	slow     bool // it is busy, or needs a write-back
	inDoubt  bool // its eviction may wait for an event that is not certain to end
}

// A victimClass is what a search makes of a candidate.
type victimClass uint8

const (
	keptClass     victimClass = iota // it is held, is the request's own, or has no block
	warmClass                        // it was used too recently to make way for headroom
	leasedClass                      // a lease keeps it
	leavingClass                     // another call is evicting it
	sourceClass                      // the request is about to copy from it
	expectedClass                    // it was prefetched, and is not used yet
	doubtfulClass                    // it can go after an event that is not certain to end
	busyClass                        // it can go once its events or copies have ended
	idleClass                        // it can go now
)

const (
	// patience is how many busy replicas a search passes over for an idle one.
	patience = 16

	// maxPassed is how many replicas in use a search passes before it takes them for a crowd.
	maxPassed = 32

	// The link needs several small copies under way. So a replica is young until the misses
	// since it add up to youthBytes, or to one part in youthShare of the budget if that is less.
	// None is young for more than maxYouth misses.
	maxYouth, youthShare, youthBytes = 32, 128, 32 << 20
)

func (s *victimSearch) run() {
	if !s.m.putBack() {
		s.untilCrowd = maxPassed
	}
	for size := 1; !s.offerSuggested(); size *= 4 {
		batch := s.candidates(size, nil)
		for _, c := range batch {
			if c.Priority > s.priority && !s.leavePriority() {
				return
			}
			s.priority = max(s.priority, c.Priority)
			if s.consider(c); s.offerSuggested() {
				return
			}
		}
		if len(batch) < size || s.warm > patience {
			break
		}
		if len(s.busy) >= patience && s.busyBytes >= s.scan.Lack() && s.takes != idleFirst {
			s.offerSecondChoices(&s.busy)
			s.passedIdle = s.passedIdle || s.q.heir == nil // an Async caller is that far ahead by choice
			if len(s.doubtful) > 0 && s.restIsInDoubt() {
				s.leavePriority()
			}
		}
	}
	s.leavePriority()
}

// restIsInDoubt reports whether going on would only find more replicas that are in doubt.
func (s *victimSearch) restIsInDoubt() bool {
	s.m.mu.Lock()
	defer s.m.mu.Unlock()
	return s.sure >= s.m.sure
}

// leavePriority offers the second choices, and reports whether to go on to a higher priority.
// It does not while this one has room that the search spares, or that is about to be free.
func (s *victimSearch) leavePriority() bool {
	spared := s.leaving || s.warm > 0 || s.takes == onlyClean && len(s.busy)+len(s.expected)+len(s.sources)+len(s.doubtful) > 0
	s.offerSecondChoices(&s.busy)
	if s.q.purpose != forPrefetch {
		s.offerSecondChoices(&s.expected)
	}
	if len(s.expected) > 0 { // to a prefetch, they are as good as leased
		s.leased, s.sparedExpected, spared = true, true, true
	}
	s.offerSecondChoices(&s.sources)
	s.offerSecondChoices(&s.doubtful)
	return !spared && !s.offerSuggested()
}

// candidates returns the policy's next n victims, or else those among owners that it
// has not returned before.
func (s *victimSearch) candidates(n int, owners []any) (batch []candidate) {
	m := s.m
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.collectLocked(); s.search == 0 {
		s.search, s.priority = m.ranking.NewSearch(), m.ranking.Lowest()
	}
	if n > 0 {
		return m.ranking.Next(s.search, n)
	}
	for _, owner := range owners {
		batch = m.ranking.Take(s.search, owner.(*replica), s.priority, batch)
	}
	return batch
}

// offerSuggested considers the replicas that the pool would like to be rid of, and
// reports whether the search is done.
func (s *victimSearch) offerSuggested() bool {
	for owners := s.scan.Suggest(); owners != nil; owners = s.scan.Suggest() {
		for _, c := range s.candidates(0, owners) {
			if !s.scan.Done() {
				s.consider(c)
			}
		}
	}
	return s.scan.Done()
}

func (s *victimSearch) offerSecondChoices(list *[]victim) {
	slices.SortStableFunc(*list, func(a, b victim) int { return cmp.Compare(a.order, b.order) })
	for _, v := range *list {
		if v.inDoubt && list != &s.doubtful {
			s.doubtful = append(s.doubtful, v)
		} else if !s.scan.Done() && s.takes != onlyClean {
			s.scan.Offer(v.block)
		}
	}
	*list, s.busyBytes = nil, 0
}

// offerBusyBefore offers the busy replicas that keep their place before an idle one.
func (s *victimSearch) offerBusyBefore(idle victim) {
	if s.takes != inOrder {
		return
	}
	s.busy = slices.DeleteFunc(s.busy, func(v victim) bool {
		if v.young || v.inDoubt || v.acquired < idle.acquired || s.scan.Done() {
			return false
		}
		s.scan.Offer(v.block)
		s.passedIdle, s.busyBytes = true, s.busyBytes-v.block.Cost()
		return true
	})
}

func (s *victimSearch) victims() (all []*replica) {
	for _, owner := range s.scan.Victims() {
		all = append(all, owner.(*replica))
	}
	return all
}

// consider offers c to the scan, keeps it as a second choice, or passes it over.
func (s *victimSearch) consider(c candidate) {
	if s.seen[c.Item] {
		return
	}
	v, class := s.classify(c)
	if class != idleClass {
		if s.untilCrowd--; s.untilCrowd < 0 {
			s.crowd = append(s.crowd, c)
		}
	}
	switch class {
	case keptClass:
	case warmClass:
		s.warm++
	case leasedClass:
		s.leased = true
	case leavingClass:
		s.leased, s.leaving = true, true
	case sourceClass:
		s.sources = append(s.sources, v)
	case expectedClass:
		s.expected = append(s.expected, v)
	case busyClass, doubtfulClass:
		s.busy, s.busyBytes = append(s.busy, v), s.busyBytes+v.block.Cost()
	case idleClass:
		s.putCrowdLast()
		if len(s.seen) == 0 {
			s.firstIdle = v.r
		}
		if s.offerBusyBefore(v); !s.scan.Done() {
			s.scan.Offer(v.block)
		}
		if s.scan.Done() {
			return
		}
	}
	if s.seen == nil {
		s.seen = map[*replica]bool{}
	}
	s.seen[c.Item] = true
}

func (s *victimSearch) putCrowdLast() {
	for _, c := range s.crowd {
		if belongsLast(c) {
			s.m.mu.Lock()
			s.m.ranking.PutLast(&c.Item.rank)
			s.m.mu.Unlock()
		}
	}
	s.crowd = nil
}

// putBack returns replicas that were put last to their places, until it has met a few that are
// still in use, and reports whether it met any. It has to look, since the release of a hit tells
// nobody.
func (m *Memory) putBack() (crowded bool) {
	const maxInUse = 4
	for inUse := 0; inUse < maxInUse; {
		m.mu.Lock()
		c, ok := m.ranking.NextLast()
		m.mu.Unlock()
		switch {
		case !ok:
			return inUse > 0
		case belongsLast(c):
			inUse++
		default:
			m.mu.Lock()
			m.ranking.PutBack(&c.Item.rank)
			m.mu.Unlock()
		}
	}
	return true
}

// belongsLast reports whether a search would take any idle replica before c.
func belongsLast(c candidate) bool {
	r := c.Item
	r.st.mu.Lock()
	defer r.st.mu.Unlock()
	return c.Expected || r.leasedLocked() || r.hostWriterLocked() || r.inDoubtLocked() || r.pending != nil && r.memory.stalled.Load()
}

func (s *victimSearch) classify(c candidate) (victim, victimClass) {
	r, st := c.Item, c.Item.st
	st.mu.Lock()
	defer st.mu.Unlock()
	if r.pending != nil && !r.leasedLocked() {
		st.settleReplicaLocked(r)
	}
	v := r.asVictimLocked()
	if v.acquired, v.inDoubt = c.Acquired, r.inDoubtLocked(); v.inDoubt {
		v.order = r.lastTurnLocked()
	}
	if r.sureLocked() {
		s.sure++
	}
	switch {
	case r.phase == gone || r.holds != nil || r.refs > 0 && s.refers(r) || r.cost() == 0:
		return v, keptClass
	case s.takes == onlyIdle && !r.goesAtOnceLocked():
		return v, keptClass
	case s.takes == onlyCold && (c.Acquired >= s.coldAt || c.Expected || !r.idleLocked()):
		return v, warmClass
	case s.inUseLocked(r):
		if r.phase == evicting && !r.leasedLocked() && !r.hostWriterLocked() {
			return v, leavingClass
		}
		return v, leasedClass
	case s.q.sources[r] > 0 && s.takes != onlyCold:
		if !v.inDoubt {
			v.order = uint64(s.q.sources[r])
		}
		return v, sourceClass
	case c.Expected || s.q.purpose == forPrefetch && r.expectedLocked():
		return v, expectedClass
	case v.inDoubt:
		return v, doubtfulClass
	case !v.busy && (s.takes != onlyClean || r.totals.Sole == 0):
		return v, idleClass
	}
	if v.young = c.Age < s.youthLocked(r); v.young || s.takes == idleFirst {
		v.order = c.Acquired
	}
	return v, busyClass
}

// expectedLocked reports whether r is prefetched and unused now. A search can list r while
// the prefetch that brings it still has its lease, and has not been noted.
func (r *replica) expectedLocked() bool {
	r.memory.mu.Lock()
	defer r.memory.mu.Unlock()
	return r.memory.ranking.Expected(&r.rank)
}

// youthLocked returns for how many misses r is young: those of one request like q, which its
// kernel can overlap, and as many again if it needs a write-back.
func (s *victimSearch) youthLocked(r *replica) int {
	if s.uploads == 0 {
		for _, g := range s.q.groups {
			if g.planned || g.first().missed {
				s.uploads++
			}
		}
	}
	n := max(1, s.uploads)
	if r.dirtyLocked() || r.pending != nil && r.pending.writes > 0 {
		n *= 2
	}
	return min(max(n, int(min(s.m.pool.Budget()/youthShare, youthBytes)/r.cost())), maxYouth)
}

func (r *replica) asVictim() victim {
	r.st.mu.Lock()
	defer r.st.mu.Unlock()
	return r.asVictimLocked()
}

func (r *replica) asVictimLocked() victim {
	busy := r.pending != nil || r.moves > 0
	return victim{r: r, block: r.block, busy: busy, slow: busy || r.dirtyLocked()}
}

// lastTurnLocked returns the turn of r's newest pending lease, or zero.
func (r *replica) lastTurnLocked() uint64 {
	if r.pending == nil {
		return 0
	}
	return r.pending.records[len(r.pending.records)-1].turn
}

// inDoubtLocked reports whether r's eviction may wait for an event that is not certain to end. It
// goes by all the pending leases of the buffer, so it may say so needlessly.
func (r *replica) inDoubtLocked() bool {
	if p := r.promiseLocked(); p != nil && !p.Certain {
		return true
	}
	st := r.st
	return st.pending != nil && st.pending.uncertain > 0 && (r.pending != nil || r.dirtyLocked() && st.awaitsWriteLocked(r.shape))
}

// sureLocked reports whether all of r's own pending leases are certain to settle.
func (r *replica) sureLocked() bool { return r.pending == nil || r.pending.uncertain == 0 }

// goesAtOnceLocked reports whether r is idle, and its write-back would wait for no other copy.
func (r *replica) goesAtOnceLocked() bool {
	return r.idleLocked() && (!r.dirtyLocked() || !r.st.movingLocked(r.shape))
}

// dirtyLocked reports whether r has to be written back before it goes.
func (r *replica) dirtyLocked() bool { return r.totals.Sole > 0 && !r.purgeableLocked() }

// awaitEvents waits for r's promise, and for the leases that are pending on it now. It notes
// in s what evicting r takes.
func (r *replica) awaitEvents(ctx context.Context, s *stall) (err error) {
	r.st.mu.Lock()
	defer r.st.mu.Unlock()
	if p := r.promiseLocked(); p != nil {
		err = p.awaitLocked(ctx, s)
	}
	if err == nil && r.pending != nil {
		err = r.st.awaitLeasesLocked(ctx, slices.Clone(r.pending.records), s)
	}
	if err == nil && (r.moves > 0 || r.dirtyLocked()) {
		s.beginCopies()
	}
	return err
}

// inUseLocked reports whether a lease keeps r from being evicted.
func (s *victimSearch) inUseLocked(r *replica) bool {
	inUse := func() bool { return r.phase == evicting || r.leasedLocked() || r.hostWriterLocked() }
	if !inUse() {
		return false
	}
	if s.mark {
		r.setAwaitedLocked(true)
		r.shutLocked()
	}
	return inUse() // again, as a lease that ended before the grants were shut wakes nobody
}

func (s *victimSearch) refers(r *replica) bool {
	if s.own == nil {
		s.own = map[*replica]bool{}
		for _, g := range s.q.groups {
			if !g.planned {
				s.own[g.replica] = true
			}
		}
	}
	return s.own[r]
}

// hostWriterLocked reports whether a lease on the host stands in the way of r's
// write-back.
func (r *replica) hostWriterLocked() bool {
	return r.totals.Valid > 0 && r.st.writers.Len() > 0 && !r.purgeableLocked() && r.st.writerInLocked(&r.st.home, r.shape, r.wouldLose)
}
