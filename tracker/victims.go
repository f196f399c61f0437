package tracker

import (
	"cmp"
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

const (
	// patience is how many busy replicas a search passes over for an idle one.
	patience = 16

	// maxPassed is how many replicas in use a search passes before it takes them for a crowd.
	maxPassed = 32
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
