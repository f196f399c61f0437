package room

import "github.com/residency/residency/internal/alloc"

// A prefetch evicts nothing that another has brought (costOf). Nor may it make an acquire do so. The
// acquire of bytes whose prefetch found no room will miss, and if later prefetches have taken all the
// room by then, it evicts one of them. That one's acquire misses in turn, and so on for ever. So
// later prefetches leave room for it: TestPrefetchesOfALoopDoNotEvictOneAnother.

// A Margin is room that a prefetch has to leave to an acquire.
type Margin struct {
	size     int64 // zero for none
	priority int   // of the prefetch, which the acquire would evict before anything higher
}

// Skip reports that the prefetch of a planned replica of size bytes has found no room. The caller
// holds the lock of its buffer.
func (r *Room) Skip(rep Replica, size int64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.ranking.Skip(rep.About().Key, r.Aligned(size))
}

// skipIfExpectedLocked comes before rep leaves the ranking. A prefetch that is evicted before its
// use is as good as one that found no room.
func (r *Room) skipIfExpectedLocked(rep Replica, forRoom bool) {
	if e := rep.Entry(); forRoom && e.Ranked() && e.Unused() {
		r.ranking.Skip(rep.About().Key, r.Aligned(rep.Slot().block.Size()))
	}
}

// MarginFor returns the margin for the prefetch of a planned replica. The caller holds the lock of
// its buffer.
func (r *Room) MarginFor(rep Replica) Margin {
	about := rep.About()
	r.mu.Lock()
	defer r.mu.Unlock()
	return Margin{r.ranking.LargestSkip(about.Key), about.Priority}
}

// checkMargin returns a *Shortage unless victims could make room for the margin of d. Enough bytes
// may lie in the wrong places, so it is asked once d has its block, and before that with c, the
// victims that d is about to use up.
func (r *Room) checkMargin(d *Demand, c *Choice) error {
	if d.Margin.size == 0 {
		return nil
	}
	acquire := &Demand{Demand: alloc.Demand{Block: alloc.Request{Size: d.Margin.size}}, Prefetch: true, Since: d.Since}
	s := search{r: r, d: acquire, scan: r.Pool.Scan(acquire.Demand), seen: map[Replica]bool{}}
	switch {
	case c == nil:
	case c.Donor != nil:
		s.seen[c.Donor] = true
	default:
		for _, v := range c.Victims {
			s.seen[v] = true
		}
	}
	if s.run(); s.scan.Done() && (len(s.taken) == 0 || s.priority <= d.Margin.priority) {
		return nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.ranking.Refused()
	return &Shortage{Room: r, Asked: d.Block.Size, NeedsRelease: true}
}
