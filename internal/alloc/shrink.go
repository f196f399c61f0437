package alloc

// Shrinks reports whether Shrink can free the part of b's slot that b does not need.
func (b Block) Shrinks() bool { return b.slot != nil && b.slot.chunk.class == nil }

// Shrink ends b, and returns a block with the same place and contents in a slot of its aligned
// size. The rest becomes a gap. It calls no driver. b must be live, not fixed, and Shrinks.
func (b Block) Shrink() Block { return b.Part(0, b.size) }

// Part is Shrink to n bytes of b, which start at a multiple of the alignment. It undoes Extend.
func (b Block) Part(start, n int64) Block {
	p, s := b.enter()
	defer p.mu.Unlock()
	c, size := s.chunk, p.align(n)
	if !c.isArena() {
		c = p.toArena(c)
	}
	if s.class != 0 {
		p.classes[s.class-1].live--
	}
	low, high := s, s
	if s.prev != nil && s.prev.state == slotFree {
		low = s.prev
		p.gaps.remove(low)
	}
	if s.next != nil && s.next.state == slotFree {
		high = s.next
		p.gaps.remove(high)
	}
	shrunk := &slot{chunk: c, offset: s.offset + start, size: size, state: slotLive, owner: s.owner, grows: s.grows}
	p.splice(shrunk, low, high)
	s.gen++
	s.prev, s.next, s.owner = nil, nil, nil
	c.used -= s.size - size
	p.inUse -= s.size - size
	p.notify()
	return Block{slot: shrunk, size: n}
}

// toArena returns an arena with no slots yet, which takes the place of a lone chunk in use. It
// is a new chunk, since stale blocks read the old one with no lock.
func (p *Pool) toArena(lone *chunk) *chunk {
	lone.shelf.pushFront(&lone.onShelf)
	p.unshelve(lone)
	c := &chunk{pool: p, mem: lone.mem, serial: lone.serial, size: lone.size, cost: lone.cost, used: lone.used, busy: lone.busy}
	c.onShelf.item, c.byAge.item, c.divided = c, c, &link[chunk]{item: c}
	p.divided.pushBack(c.divided)
	p.byMem[c.mem] = c
	return c
}
