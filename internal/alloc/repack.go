package alloc

import "slices"

// This file plans how the blocks of one arena slide, to widen one of its gaps.

const (
	// A block that slides over itself is copied in pieces no longer than the distance. So it slides by
	// at least one part in so many of its size, or the calls would take longer than the link.
	maxPieces = 256
	// For a new block, at most so many times its size slides. Beyond that an eviction is quicker.
	maxSlid = 50
)

// A stretch is some neighbours in an arena, which may all slide, and the room around them. Gap i is
// the one before item i.
type stretch struct {
	items  []item
	lo, hi int64
	align  int64
	// The blocks that bound it, if they grow into it.
	growsAtLo, growsAtHi int64 // their sizes
}

// stretchOf returns the stretch of items from one index up to another.
func stretchOf(c *chunk, items []item, from, to int) stretch {
	s := stretch{items: items[from:to], hi: c.size, align: c.pool.info.Align}
	if from > 0 {
		if s.lo = items[from-1].offset + items[from-1].size; items[from-1].grows > 0 {
			s.growsAtLo = items[from-1].size
		}
	}
	if to < len(items) {
		if s.hi = items[to].offset; items[to].grows < 0 {
			s.growsAtHi = items[to].size
		}
	}
	return s
}

// joinGaps returns the slides of the fewest bytes after which the arena c has a gap of n, or nil.
func joinGaps(c *chunk, items []item, n int64) []Move {
	var best stretch
	least, from, bytes := maxSlid*n+1, 0, int64(0)
	free := func(from, to int, bytes int64) int64 {
		s := stretchOf(c, items, from, to)
		return s.hi - s.lo - bytes
	}
	for i, it := range items {
		if bytes += it.size; !it.movable {
			from, bytes = i+1, 0
			continue
		}
		for from < i && free(from+1, i+1, bytes-items[from].size) >= n {
			from, bytes = from+1, bytes-items[from].size
		}
		if bytes < least && free(from, i+1, bytes) >= n {
			best, least = stretchOf(c, items, from, i+1), bytes
		}
	}
	if best.items == nil {
		return nil
	}
	return best.widen(len(best.items), n)
}

// Growth says how a live block wants to grow in place.
type Growth struct {
	Block         Block
	Before, After int64 // bytes; one is zero
}

// Lack returns how many more bytes of the budget g needs free. It reports false if its block has ended,
// or lies where it can never grow so far.
func (g Growth) Lack() (bytes int64, possible bool) {
	p, s := g.Block.enter()
	if p == nil {
		return 0, false
	}
	defer p.mu.Unlock()
	more := p.align(g.Before + g.After)
	return more - p.unused(), s.chunk.isArena() && s.size+more <= s.chunk.size
}

// Met reports whether the gap beside g's block is wide enough.
func (g Growth) Met() bool {
	before, after := g.Block.Slack()
	return before >= g.Before && after >= g.After
}

// Moves returns moves, in order, that bring g closer to its room, or nil. The caller must free each To
// that it does not use.
func (g Growth) Moves(movable Movable) []Move {
	c := g.Block.slot.chunk
	items, n := c.pool.itemsOf(c, movable), c.pool.align(g.Before+g.After)
	self := slices.IndexFunc(items, func(it item) bool { return it.slot == g.Block.slot })
	if self < 0 {
		return nil
	}
	gap := self
	if g.After > 0 {
		gap++
	}
	from, to := gap, gap
	for from > 0 && items[from-1].movable {
		from--
	}
	for to < len(items) && items[to].movable {
		to++
	}
	if moves := stretchOf(c, items, from, to).widen(gap-from, n); moves != nil {
		return moves
	}
	items[self].movable = false
	return c.pool.thinOut(c, items, n)
}

// widen returns slides after which one gap has at least n bytes, or nil.
//
// That gap also gets half of what is left, and the blocks that grow share the rest by their sizes. So
// whether they grow together or in turn, about half of the free room is used before they slide again.
// The others come first while they would get less than n each, since they are likely to ask next.
func (s stretch) widen(gap int, n int64) (moves []Move) {
	weights, left := make([]int64, len(s.items)+1), s.hi-s.lo-n
	weights[0], weights[len(s.items)] = s.growsAtLo, weights[len(s.items)]+s.growsAtHi
	total, growers := s.growsAtLo+s.growsAtHi, int64(0)
	for i, it := range s.items {
		if left -= it.size; it.grows != 0 {
			weights[i+int(max(it.grows, 0))] += it.size
			total, growers = total+it.size, growers+1
		}
	}
	if left < 0 {
		return nil
	}
	shared := max(left/2, min(left, n*growers))
	share := func(i int) int64 {
		return int64(float64(shared)*float64(weights[i])/float64(max(total, 1))) &^ (s.align - 1)
	}
	by, low, high := make([]int64, len(s.items)), s.lo, s.hi
	for i, it := range s.items[:gap] {
		by[i] = s.distance(it, low+share(i)-it.offset, low-it.offset)
		low = it.offset + by[i] + it.size
	}
	for i := len(s.items) - 1; i >= gap; i-- {
		end := s.items[i].offset + s.items[i].size
		by[i] = -s.distance(s.items[i], end-(high-share(i+1)), end-high)
		high = s.items[i].offset + by[i]
	}
	if high-low < n {
		return nil
	}
	// Each slides into room that is free by then.
	for i, it := range s.items {
		if by[i] < 0 {
			moves = append(moves, Move{Owner: it.owner, From: it.Block, By: by[i]})
		}
	}
	for i, it := range slices.Backward(s.items) {
		if by[i] > 0 {
			moves = append(moves, Move{Owner: it.owner, From: it.Block, By: by[i]})
		}
	}
	return moves
}

// distance returns how far to slide an item: as wanted unless that is too short, and at least so far.
func (s stretch) distance(it item, wanted, least int64) int64 {
	shortest := (it.size/maxPieces + s.align) &^ (s.align - 1)
	switch {
	case max(wanted, -wanted) >= shortest:
		return wanted
	case least <= 0:
		return 0
	}
	return shortest
}
