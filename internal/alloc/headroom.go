package alloc

import "cmp"

// Headroom is only a gap beside a block. It counts against nothing, so any other block
// can have it when room is short.

// Blocks that grow start in a chunk each. That would end with the free room in all those chunks, where
// no block can be moved to join it. So once they want more than one part in growthShare of the budget,
// they get one arena: TestBuffersThatGrowTogetherStayOnTheDevice in package tracker.
const growthShare = 16

// GrowsLarge reports whether the blocks that grow would share an arena, if each wanted so many bytes.
func (p *Pool) GrowsLarge(want int64) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.growsLarge(want)
}

func (p *Pool) growsLarge(want int64) bool { return want > p.limit/growthShare/max(1, p.growers) }

// sharedArena returns the size of that arena, if a should open it. That is twice what all of them could
// want. A large one is made as large as it can be, since what it left would be of little use to them.
func (p *Pool) sharedArena(a *attempt) int64 {
	if a.want == a.size || a.Final == 0 || !p.growsLarge(a.want) {
		return 0
	}
	if n := 2 * max(1, p.growers); a.Final < p.limit/4/n {
		return n * a.Final
	}
	return p.limit - p.limit/growthShare
}

func (a *attempt) direction() int8 {
	if a.want == a.size {
		return 0
	}
	return int8(cmp.Compare(a.Headroom, 0))
}

// room returns how much of the gap s a block that grows can have. It shares the
// headroom of another evenly.
func (s *slot) room() int64 {
	if s.gapKind == headroom {
		return s.size / 2
	}
	return s.size
}

func (p *Pool) roomiestGap() (best *slot) {
	for kind := range numGapKinds {
		if s := p.gaps.largest(kind); s != nil && (best == nil || s.room() > best.room()) {
			best = s
		}
	}
	return best
}

// placeIn returns the offset of a's block in gap: as far as it can be from what grows,
// with its own headroom on the side that it asked for.
func (p *Pool) placeIn(gap *slot, a *attempt) int64 {
	span := gap.size // that the block and its headroom get
	if gap.gapKind == headroom {
		span = max(a.least, min(a.want, gap.room()&^(p.info.Align-1)))
	}
	lo := gap.offset
	if gap.prev != nil && gap.prev.grows > 0 {
		lo = gap.end() - span
	}
	if a.direction() < 0 {
		return lo + span - a.size
	}
	return lo
}

// Grows reports whether b was given headroom after it.
func (b Block) Grows() bool {
	p, s := b.enter()
	if p == nil {
		return false
	}
	defer p.mu.Unlock()
	return s.grows > 0
}

// Slack returns how far b could be extended now, at either end.
func (b Block) Slack() (before, after int64) {
	p, s := b.enter()
	if p == nil {
		return 0, 0
	}
	defer p.mu.Unlock()
	free := func(o *slot) int64 {
		if !s.chunk.isArena() || o == nil || o.state != slotFree {
			return 0
		}
		return max(0, min(o.size, p.unused()))
	}
	return free(s.prev), free(s.next)
}

// Extend ends b, and returns a block of size bytes that starts before bytes earlier and
// keeps its contents. It reports false, and changes nothing, unless the room beside b is
// free. It calls no driver. before is a multiple of the alignment. From then on, the gap on
// that side is the block's headroom.
func (b Block) Extend(before, size int64) (Block, bool) { return b.extend(before, size, true) }

// Span is Extend to both the place of b and the one that is a distance away, for a slide.
func (b Block) Span(by int64) (Block, bool) {
	return b.extend(max(0, -by), b.Cost()+max(by, -by), false)
}

func (b Block) extend(before, size int64, grows bool) (Block, bool) {
	p, s := b.enter()
	if p == nil {
		return b, false
	}
	defer p.mu.Unlock()
	lo, hi := s.offset-before, s.offset-before+p.align(size)
	if before == 0 && hi <= s.end() {
		return Block{s, s.gen, size}, true
	}
	low, high, more := s, s, hi-lo-s.size
	if lo < s.offset {
		low = s.prev
	}
	if hi > s.end() {
		high = s.next
	}
	free := func(o *slot) bool { return o == s || o != nil && o.state == slotFree }
	if !s.chunk.isArena() || s.fixed || !free(low) || !free(high) || lo < low.offset || hi > high.end() || more > p.unused() || p.shut() {
		return b, false
	}
	for _, o := range [...]*slot{low, high} {
		if o != s {
			p.gaps.remove(o)
		}
	}
	if s.class != 0 {
		p.classes[s.class-1].live--
	}
	c := s.chunk
	grown := &slot{chunk: c, offset: lo, size: hi - lo, state: slotLive, owner: s.owner, grows: s.grows}
	if grows && s.grows == 0 {
		if grown.grows, p.growers = 1, p.growers+1; before > 0 {
			grown.grows = -1
		}
	}
	p.splice(grown, low, high)
	s.gen++
	s.prev, s.next, s.owner = nil, nil, nil
	c.used += more
	p.inUse += more
	p.peakInUse = max(p.peakInUse, p.inUse)
	return Block{slot: grown, size: size}, true
}
