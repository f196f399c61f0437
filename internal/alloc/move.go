package alloc

import (
	"cmp"
	"slices"
)

// Free room that is in pieces serves no large block. A copy within a card is some fifty times faster than
// its link, so blocks move to join the pieces, and nothing is evicted. They slide within an arena
// (repack.go), or they leave a chunk so that it can go back to the driver (here).
//
// That stops once the pool has had to evict, until a part of it is free again (strandedShare). Moves would
// then only put off the next eviction, and each miss of a loop would wait for some: bench/loops.

// A Move is one block on its way. Its owner copies the bytes.
type Move struct {
	Owner any
	From  Block
	// By, unless it is zero, is how far the block slides within its arena, through gaps.
	By int64
	// Otherwise To is a block that has been allocated for it. If that is zero too, it needs one that is Alone.
	To Block
}

// A Movable reports whether the owner of a block could move it now. It is called with no lock.
type Movable func(owner any) bool

// An item is a block, or a slot that is pending, as a plan saw it.
type item struct {
	Block
	owner        any
	offset, size int64
	grows        int8
	movable      bool
}

// itemsOf lists the items of c, lowest first. It takes p.mu.
func (p *Pool) itemsOf(c *chunk, movable Movable) (items []item) {
	p.mu.Lock()
	for s := c.first; s != nil; s = s.next {
		if s.state != slotFree {
			items = append(items, item{Block{s, s.gen, s.size}, s.owner, s.offset, s.size, s.grows, s.owner != nil && !s.fixed})
		}
	}
	p.mu.Unlock()
	for i := range items {
		items[i].movable = items[i].movable && movable(items[i].owner)
	}
	return items
}

// Scattered reports whether there are enough free bytes for the demand, and moves should join them.
// It has to come before any offer.
func (s *Scan) Scattered() bool { return s.scattered }

// OnlyHeadroom reports whether there are enough free bytes for all of the demand but its headroom, which is
// then not worth an eviction: the block can move again.
func (s *Scan) OnlyHeadroom() bool { return s.onlyHeadroom }

// Moves returns moves, in order, that bring the demand closer to its room, or nil. The caller must
// free each To that it does not use.
func (s *Scan) Moves(movable Movable) []Move {
	const arenas = 4 // to try; more would seldom help, and each costs a look at all its blocks
	p, a := s.p, attempt{Request: s.request}
	p.mu.Lock()
	p.prepare(&a)
	var emptiest, roomiest []*chunk
	for e := p.divided.front; e != nil; e = e.next {
		c := e.item
		if c.used > 0 && c.used < c.size && c.fixed == 0 {
			emptiest = append(emptiest, c)
		}
		if a.least > 0 && c.isArena() && c.size >= a.least && p.mayShare(c, &a) {
			roomiest = append(roomiest, c)
		}
	}
	slices.SortStableFunc(emptiest, byFullness)
	slices.SortStableFunc(roomiest, func(a, b *chunk) int { return cmp.Compare(b.size-b.used, a.size-a.used) })
	p.mu.Unlock()

	for _, c := range roomiest[:min(len(roomiest), arenas)] {
		if moves := joinGaps(c, p.itemsOf(c, movable), a.least); moves != nil {
			return moves
		}
	}
	moves := p.vacateChunks(emptiest, s.chunksShort, movable)
	if moves == nil && len(roomiest) > 0 {
		moves = p.thinOut(roomiest[0], p.itemsOf(roomiest[0], movable), a.least)
	}
	if moves == nil {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.evicting = true
	}
	return moves
}

func byFullness(a, b *chunk) int {
	return cmp.Compare(float64(a.used)/float64(a.size), float64(b.used)/float64(b.size))
}

// vacateChunks returns moves that empty enough of some chunks to spare a cost, or nil. It takes p.mu.
func (p *Pool) vacateChunks(chunks []*chunk, cost int64, movable Movable) []Move {
	const excess = 8 // times the cost, since some of the chunks will take the blocks of others
	var candidates [][]item
	for i, sum := 0, int64(0); i < len(chunks) && sum < excess*cost; i++ {
		items := p.itemsOf(chunks[i], movable)
		if len(items) > 0 && !slices.ContainsFunc(items, func(it item) bool { return !it.movable }) {
			candidates, sum = append(candidates, items), sum+chunks[i].cost
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	x := exodus{p: p}
	defer x.end()
	for _, items := range candidates {
		if x.spared < cost {
			x.vacate(items)
		}
	}
	if x.spared < cost {
		x.undo(0)
		return nil
	}
	return x.moves
}

// thinOut returns moves of the smallest items of an arena to others, after which it has n bytes
// free. It returns nil if they would not, or if it has already. It takes p.mu.
func (p *Pool) thinOut(c *chunk, items []item, n int64) []Move {
	slices.SortStableFunc(items, func(a, b item) int { return cmp.Compare(a.size, b.size) })
	p.mu.Lock()
	defer p.mu.Unlock()
	x, short := exodus{p: p}, n-(c.size-c.used)
	if short <= 0 || p.byMem[c.mem] != c {
		return nil
	}
	defer x.end()
	x.close(c)
	for _, it := range items {
		if short > 0 && it.movable && x.rehouse(it) {
			short -= it.size
		}
	}
	if short > 0 {
		x.undo(0)
		return nil
	}
	return x.moves
}

// An exodus finds other places for blocks, under p.mu.
type exodus struct {
	p      *Pool
	moves  []Move
	closed []*chunk // whose free slots are out of reach meanwhile
	spared int64    // the cost of the chunks that the moves empty, less that of the new ones
}

// vacate adds the moves of all the items of one chunk, unless that gains nothing.
func (x *exodus) vacate(items []item) {
	p, c := x.p, items[0].slot.chunk
	if int(c.busy) != len(items) || p.byMem[c.mem] != c {
		return
	}
	first, spared := len(x.moves), x.spared
	x.close(c)
	slices.SortStableFunc(items, func(a, b item) int { return cmp.Compare(b.size, a.size) })
	ok := true
	for i := 0; ok && i < len(items); i++ {
		ok = x.rehouse(items[i])
	}
	if x.spared += c.cost; !ok || x.spared <= spared {
		x.undo(first)
		x.spared, x.closed = spared, x.closed[:len(x.closed)-1]
		p.setReachable(c, true)
	}
}

// rehouse adds a move of it, and reports whether there was a place.
func (x *exodus) rehouse(it item) bool {
	p, a := x.p, attempt{Request: Request{Size: it.size, Owner: it.owner}}
	if it.slot.gen != it.gen || it.size > p.unused() {
		return false
	}
	p.prepare(&a)
	s := p.anyGap(&a)
	if a.class != nil && a.class.shelf.front != nil {
		s = a.class.shelf.front.item.free
	}
	move := Move{Owner: it.owner, From: it.Block}
	switch cost := p.WholeUnits(it.size); {
	case s != nil && s.chunk.used > 0:
		move.To = p.take(s, &a)
	case it.size > maxSmall && cost <= p.obtainable()+x.spared:
		x.spared -= cost
	default:
		return false
	}
	x.moves = append(x.moves, move)
	return true
}

// undo takes back all but the first few moves.
func (x *exodus) undo(keep int) {
	for _, m := range x.moves[keep:] {
		if m.To.slot != nil {
			x.p.end(m.To.slot)
		}
	}
	x.moves = x.moves[:keep]
}

func (x *exodus) close(c *chunk) {
	x.closed = append(x.closed, c)
	x.p.setReachable(c, false)
}

func (x *exodus) end() {
	for _, c := range x.closed {
		x.p.setReachable(c, true)
	}
}

// setReachable hides the free slots of a slab or an arena from allocation, or undoes that.
func (p *Pool) setReachable(c *chunk, is bool) {
	switch {
	case c.isArena():
		for s := c.first; s != nil; s = s.next {
			if s.state == slotFree && is {
				p.gaps.add(s)
			} else if s.state == slotFree {
				p.gaps.remove(s)
			}
		}
	case c.free != nil && is:
		c.shelf.pushFront(&c.onShelf)
	case c.free != nil:
		c.shelf.remove(&c.onShelf)
	}
}
