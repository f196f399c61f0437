package alloc

import (
	"slices"
)

// A Demand is room that does not exist yet.
type Demand struct {
	Block Request // the next block to allocate; its Size is zero if there is none
	More  int64   // the aligned sizes of the blocks that will follow it
	Less  int64   // bytes to reserve
	Limit int64   // a lower budget to fit, or zero

	Refused bool    // the driver has refused Block
	Supply  *Supply // what the driver has left, if that was measured
}

// A Scan finds the blocks whose eviction meets a Demand. Its owner offers blocks,
// the least valuable first, until it is Done.
//
// Enough bytes are not enough: evicting a block frees nothing for a larger one until
// it joins a gap that is large enough, or its chunk is empty. A Scan sees the pool
// as it is at each call, so its result is advice that the next Alloc checks.
type Scan struct {
	p       *Pool
	request Request

	bytesShort  int64 // how much less live blocks have to add up to
	chunksShort int64 // the cost of the chunks to empty, unless a slot comes free

	offered []offer
	bytes   int64 // of offered
	emptied int64 // the cost of the chunks whose live blocks were all offered
	place   span  // a slot or a gap that evictions would free, if one was found
	chunks  map[*chunk]*tally
	touched []*chunk // the keys of chunks, in the order of their first offers
	suggest []*chunk // those that are half empty without the offered blocks

	scattered, onlyHeadroom bool
	triedStretch            bool // Suggest has returned the cheapest stretch
}

type offer struct {
	slot  *slot
	owner any
}

type span struct {
	chunk  *chunk
	lo, hi int64
}

// A tally is the offered blocks of one slab or arena.
type tally struct {
	bytes     int64
	emptied   bool
	suggested bool
	// The stretches of offered blocks and gaps in an arena, from each end to the other.
	byLo, byHi map[int64]int64
	joined     map[*slot]bool // those blocks
}

const (
	// A Scan takes this many blocks in their own order before it asks for those in
	// half-empty chunks, and four times as many before it asks for any in its way.
	lookAhead = 16
	// It asks for the former at once if this fraction of the budget is stranded in occupied chunks.
	strandedShare = 8
)

// Scan starts a scan for d.
func (p *Pool) Scan(d Demand) Scan {
	p.mu.Lock()
	defer p.mu.Unlock()
	s := Scan{p: p, request: d.Block}
	a := attempt{Request: s.request}
	p.prepare(&a)
	cost := p.WholeUnits(a.least)
	if d.Limit > 0 {
		d.Less += p.limit - d.Limit
	}
	s.bytesShort = a.least + d.More + d.Less - p.unused()
	s.chunksShort = cost + p.occupied - p.WholeUnits(p.limit-p.reserved-d.Less)
	if d.Refused {
		s.chunksShort = max(s.chunksShort, 1)
	}
	if d.Supply != nil {
		s.bytesShort = max(s.bytesShort, a.least+d.More-d.Supply.Available-(p.taken-p.inUse))
		s.chunksShort = max(s.chunksShort, cost-d.Supply.Available-(p.taken-p.occupied))
	}
	if a.least > 0 && !d.Refused && (a.class != nil && a.class.shelf.len > 0 || p.anyGap(&a) != nil) {
		s.chunksShort = 0
	}
	p.evicting = (p.evicting || s.bytesShort > 0 && a.least == a.size) && p.unused() < p.limit/strandedShare
	s.scattered = s.bytesShort <= 0 && s.chunksShort > 0 && !p.evicting && !d.Refused
	s.onlyHeadroom = a.least > a.size && a.Final > 0 && s.bytesShort <= a.least-a.size && !p.evicting && !d.Refused
	if stranded := p.occupied - p.inUse; s.chunksShort > 0 && stranded >= max(s.chunksShort, p.limit/strandedShare) {
		s.suggestEmptiest()
	}
	return s
}

func (s *Scan) suggestEmptiest() {
	for e := s.p.divided.front; e != nil; e = e.next {
		if c := e.item; c.used > 0 && c.used <= c.size/2 && c.fixed == 0 {
			s.suggest = append(s.suggest, c)
		}
	}
	slices.SortStableFunc(s.suggest, byFullness)
	for _, c := range s.suggest {
		s.tally(c).suggested = true
	}
}

func (s *Scan) tally(c *chunk) *tally {
	t := s.chunks[c]
	if t == nil {
		if t = new(tally); s.chunks == nil {
			s.chunks = map[*chunk]*tally{}
		}
		s.chunks[c] = t
	}
	return t
}

func (s *Scan) placed() bool { return s.place.chunk != nil || s.emptied >= s.chunksShort }

// Done reports whether evicting the Victims would meet the demand.
func (s *Scan) Done() bool { return s.bytes >= s.bytesShort && s.placed() }

// InPlace reports whether the demand would then lie in a slab or an arena, or else in a chunk
// for which no other has to go back to the driver.
func (s *Scan) InPlace() bool { return s.place.chunk != nil || s.chunksShort <= 0 }

// Lack returns the bytes that the budget would be short of without the offered blocks.
func (s *Scan) Lack() int64 {
	if s.placed() {
		return s.bytesShort - s.bytes
	}
	return max(s.bytesShort-s.bytes, s.chunksShort-s.emptied)
}

// Offer adds a block that could be evicted. No block may be offered twice.
func (s *Scan) Offer(b Block) {
	p, at := b.enter()
	if p == nil {
		return
	}
	defer p.mu.Unlock()
	s.offered = append(s.offered, offer{at, at.owner})
	s.bytes += at.size
	c, a := at.chunk, attempt{Request: s.request}
	p.prepare(&a)
	switch {
	case s.placed():
	case c.class != nil && c.class == a.class:
		s.place = span{c, at.offset, at.end()}
	case c.bin != nil:
		s.emptied += c.cost
	default:
		t := s.tally(c)
		if t.bytes == 0 {
			s.touched = append(s.touched, c)
		}
		if t.bytes += at.size; c.isArena() && a.least > 0 && p.mayShare(c, &a) {
			if gap := t.join(at); gap.hi-gap.lo >= a.least {
				s.place = gap
			}
		}
		if left := c.used - t.bytes; left <= 0 && !t.emptied {
			t.emptied = true
			s.emptied += c.cost
		} else if left <= c.size/2 && c.fixed == 0 && !t.suggested {
			t.suggested, s.suggest = true, append(s.suggest, c)
		}
	}
}

// join adds at to the stretches of its arena, and returns the one that it is in.
func (t *tally) join(at *slot) span {
	if t.byLo == nil {
		t.byLo, t.byHi, t.joined = map[int64]int64{}, map[int64]int64{}, map[*slot]bool{}
	}
	t.joined[at] = true
	lo, hi := at.offset, at.end()
	if from, ok := t.byHi[lo]; ok {
		lo = from
	} else if at.prev != nil && at.prev.state != slotLive {
		lo = at.prev.offset
	}
	if to, ok := t.byLo[hi]; ok {
		hi = to
	} else if at.next != nil && at.next.state != slotLive {
		hi = at.next.end()
	}
	t.byLo[lo], t.byHi[hi] = hi, lo
	return span{at.chunk, lo, hi}
}

// Suggest returns the owners of the blocks in one chunk, or nil. Offering them out
// of turn ends a scan that would otherwise pass over much of the pool, and they come
// back into the holes of other chunks. Some may have been offered already.
func (s *Scan) Suggest() (owners []any) {
	if s.placed() || s.bytes < s.bytesShort {
		return nil
	}
	s.p.mu.Lock()
	defer s.p.mu.Unlock()
	for len(owners) == 0 {
		var from *[]*chunk
		switch n := len(s.offered); {
		case len(s.suggest) > 0 && (n >= lookAhead || s.chunks[s.suggest[0]].bytes == 0):
			from = &s.suggest
		case len(s.touched) > 0 && n >= 4*lookAhead:
			from = &s.touched
		default:
			return nil
		}
		if !s.triedStretch && len(s.offered) >= lookAhead {
			s.triedStretch, owners = true, s.cheapestStretch()
			continue
		}
		for at := (*from)[0].first; at != nil; at = at.next {
			if at.owner != nil {
				owners = append(owners, at.owner)
			}
		}
		*from = (*from)[1:]
	}
	return owners
}

// cheapestStretch returns the owners in the part of an arena that would hold the demand at the cost of
// the fewest bytes that have not been offered, or nil. Going through an arena from its start would evict
// the block that the demand before put there: TestPatterns/small-then-large in bench/growth.
func (s *Scan) cheapestStretch() (owners []any) {
	a := attempt{Request: s.request}
	s.p.prepare(&a)
	var first, last *slot
	least := int64(everything)
	for _, c := range s.touched[:min(len(s.touched), lookAhead)] {
		joined := s.chunks[c].joined
		if joined == nil || s.p.byMem[c.mem] != c { // it cannot take the demand, or is gone
			continue
		}
		costOf := func(at *slot) int64 {
			if at.state != slotLive || joined[at] {
				return 0
			}
			return at.size
		}
		cost := int64(0)
		for low, high := c.first, c.first; high != nil; high = high.next {
			for cost += costOf(high); low != high && high.end()-low.end() >= a.least; low = low.next {
				cost -= costOf(low)
			}
			if high.end()-low.offset >= a.least && cost < least {
				first, last, least = low, high, cost
			}
		}
	}
	for at := first; at != nil && at.offset <= last.offset; at = at.next {
		if at.owner != nil {
			owners = append(owners, at.owner)
		}
	}
	return owners
}

// Victims returns the owners of the offered blocks that are to go. It spares those
// in arenas that the demand can do without. Slots of slabs go regardless, as later
// blocks of their class would otherwise evict better ones.
func (s *Scan) Victims() (owners []any) {
	short, spared := s.bytesShort, s.offered[:0:0]
	for _, o := range s.offered {
		if !s.Done() || !o.slot.chunk.isArena() || s.frees(o.slot) {
			owners, short = append(owners, o.owner), short-o.slot.size
		} else {
			spared = append(spared, o)
		}
	}
	for ; short > 0 && len(spared) > 0; spared = spared[1:] {
		owners, short = append(owners, spared[0].owner), short-spared[0].slot.size
	}
	return owners
}

// frees reports whether the place for the demand depends on evicting at.
func (s *Scan) frees(at *slot) bool {
	switch c := at.chunk; {
	case s.chunksShort <= 0:
		return false
	case s.place.chunk != nil:
		return c == s.place.chunk && at.offset >= s.place.lo && at.end() <= s.place.hi
	default:
		return s.chunks[c] != nil && s.chunks[c].emptied
	}
}
