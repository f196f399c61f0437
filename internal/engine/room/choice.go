package room

import (
	"cmp"
	"slices"

	"github.com/residency/residency/internal/alloc"
)

// A Choice is what would meet a demand, or bring it closer: moves, a table that shrinks, or the eviction of
// victims. It lasts until the demand's next Reserve.
type Choice struct {
	Moves []alloc.Move // Room.EndChange has to follow them
	Table Replica
	By    int64 // bytes that the table gives up

	Victims []Replica
	Busy    []Replica // those of them, or the table, that commands or copies still use
	Slow    bool      // one is busy, or needs a write-back
	// PassedIdle says that a busy victim was preferred to an idle one, so it is not worth a long wait.
	PassedIdle bool

	// Donor is set only for an Heir. It is one replica whose block could be the heir's, in place of
	// evicting the Victims. That spares the heir the wait, and the pool a call of the driver that may
	// wait for the whole device.
	Donor                Replica
	DonorBusy, DonorSlow bool
	Overdue              []Replica // idle replicas to evict too, with no hurry

	// For reuse.
	taken []victim
	batch []candidate
}

const (
	// A substitute is a donor that is none of the victims, and has a block of the right size. It is
	// among the first quarter of the policy's order, within these bounds. Without substitutes, loops
	// over mixed sizes wait for their evictions: the rows "layers" of bench/outofcore's TestSim. With
	// more, blocks of rare sizes lie idle, and less of a loop stays: bench/loops.
	minSubstitutes, maxSubstitutes = 4, 16
	// The first choice is evicted after being skipped so often for its size, or it would stay for
	// ever: TestNewSizeTakesOverTheBudget.
	maxSkips = 16
	// Failing a substitute, a donor's block may be this many times too large until its eviction has
	// ended. Without that, an Async lease waits for a larger victim: TestPrefetchWaitsForNoVictimWhateverItsSize.
	maxOversize = 4
)

// choose returns the result of a search that has enough.
func (s *search) choose() *Choice {
	c := &s.d.choice
	*c = Choice{Victims: c.Victims[:0], PassedIdle: s.passedIdle, taken: s.taken, batch: c.batch}
	victims := s.needed()
	for i := range victims {
		v := &victims[i]
		c.Victims, c.Slow = append(c.Victims, v.Item), c.Slow || v.slow()
		if v.Busy {
			c.Busy = append(c.Busy, v.Item)
		}
	}
	if b := &s.d.Block; s.d.Heir && b.Placement == alloc.Anywhere && b.MinHeadroom == 0 && s.r.Pool.Caches() && !s.tookUnsaved() {
		if v := s.donor(c, victims, s.r.Aligned(b.Size)); v != nil {
			c.Donor, c.DonorBusy, c.DonorSlow = v.Item, v.Busy, v.slow()
		}
	}
	return c
}

// tookUnsaved reports whether a write-back is likely to fail, so that nothing should be promised.
func (s *search) tookUnsaved() bool { return len(s.taken) > 0 && s.taken[len(s.taken)-1].unsaved }

// needed returns the taken replicas that the scan cannot do without.
func (s *search) needed() []victim {
	if len(s.taken) == 1 {
		return s.taken
	}
	needed := map[any]bool{}
	for _, owner := range s.scan.Victims() {
		needed[owner] = true
	}
	return slices.DeleteFunc(slices.Clone(s.taken), func(v victim) bool { return !needed[v.Item] })
}

// donor returns a replica whose block can hold size bytes: a victim, a substitute, or a victim that
// is too large. It returns nil if evicting the victims would be as quick.
func (s *search) donor(c *Choice, victims []victim, size int64) *victim {
	i := slices.IndexFunc(victims, func(v victim) bool { return v.Block.Suits(size) })
	switch {
	case !c.Slow && (i >= 0 || s.scan.InPlace()):
		return nil
	case i >= 0:
		return &victims[i]
	}
	if v := s.substitute(size); v != nil {
		c.Overdue = s.overdue(victims)
		return v
	}
	for i, v := range victims {
		if cost := v.Block.Cost(); v.slow() && size <= cost && cost <= maxOversize*size && v.Block.Shrinks() {
			return &victims[i]
		}
	}
	return nil
}

// substitute returns a replica whose block suits size bytes, and that is nearly as good a victim
// as those that s has found.
func (s *search) substitute(size int64) (fallback *victim) {
	list := &s.r.ranking
	s.r.mu.Lock()
	batch := list.Next(list.NewSearch(), min(max(list.Len()/4, minSubstitutes), maxSubstitutes), nil)
	s.r.mu.Unlock()
	for _, c := range batch {
		if c.Priority > s.priority {
			break
		}
		v := s.look(c)
		if v.cost > young || !v.Block.Suits(size) {
			continue
		}
		found := v
		if v.cost < young {
			return &found
		}
		fallback = cmp.Or(fallback, &found)
	}
	return fallback
}

// overdue notes that a substitute goes in place of victims. Once the first idle replica has been
// skipped too often, it returns that one and the other idle victims.
func (s *search) overdue(victims []victim) (all []Replica) {
	first := s.taken[0]
	s.r.mu.Lock()
	defer s.r.mu.Unlock()
	if first.cost != idle || first.Item.Entry().Spare() < maxSkips {
		return nil
	}
	for _, v := range victims {
		if !v.Busy && v.Item != first.Item {
			all = append(all, v.Item)
		}
	}
	return append(all, first.Item)
}
