package alloc

import (
	"errors"
	"fmt"
	"slices"

	"github.com/residency/residency/device"
)

// A chunk is one driver allocation.
type chunk struct {
	// Immutable once it is open.
	pool   *Pool
	mem    device.Mem
	serial int64
	size   int64
	cost   int64        // size, in whole units
	stride int64        // the size of every slot; zero for an arena
	class  *class       // for a slab
	bin    *bin         // for a lone chunk
	shelf  *list[chunk] // of the class or bin; holds the chunk while it has a free slot

	// Guarded by Pool.mu.
	first *slot // the lowest
	free  *slot // a stack of the free slots, except in an arena
	used  int64 // bytes in live blocks
	busy  int32 // slots with a live or pending block; at zero the chunk is idle
	fixed int32 // slots with a fixed block

	onShelf, byAge link[chunk]
	divided        *link[chunk] // nil for a lone chunk
}

func (c *chunk) isArena() bool { return c.stride == 0 }

// A slot is the place of one block after another in a chunk. An arena makes new
// slots as it splits and merges, so that a stale Block still says where it was.
type slot struct {
	// Immutable.
	chunk        *chunk
	offset, size int64

	// Guarded by Pool.mu.
	next    *slot  // by offset
	prev    *slot  // by offset in an arena, and otherwise the one below it in chunk.free
	gen     uint64 // rises when a block ends, which makes its handles stale
	owner   any
	user    *userState // nil unless the block has some
	class   uint8      // one more than the index of the class that counts the block
	state   slotState
	gapKind gapKind // of a gap
	fixed   bool
	grows   int8 // the sign of the block's Headroom
}

type slotState uint8

const (
	slotFree slotState = iota
	slotLive
	slotPending // freed, with events that have not been seen to end
)

func (s *slot) end() int64 { return s.offset + s.size }

// take makes a block for a in the free slot s.
func (p *Pool) take(s *slot, a *attempt) Block {
	c := s.chunk
	if c.isArena() {
		s = p.cut(s, p.placeIn(s, a), a.size, a.direction())
	} else if c.free = s.prev; c.free == nil {
		c.shelf.remove(&c.onShelf)
	}
	if c.busy == 0 {
		p.byAge.remove(&c.byAge)
		p.idle -= c.cost
	}
	if c.used == 0 {
		p.occupied += c.cost
	}
	c.busy++
	c.used += s.size
	if a.class != nil {
		a.class.live++
		i, _ := classOf(a.size)
		s.class = uint8(i + 1)
	}
	s.state, s.owner = slotLive, a.Owner
	if a.Freed != nil {
		s.user = &userState{onFreed: a.Freed}
	}
	if s.grows != 0 {
		p.growers++
	}
	p.blocks++
	p.inUse += s.size
	p.peakInUse = max(p.peakInUse, p.inUse)
	if a.Fixed {
		p.fix(s, true)
	}
	return Block{slot: s, gen: s.gen, size: a.Size}
}

// vacate takes the block in s off the books, and frees s once the events have ended.
func (p *Pool) vacate(s *slot, after []device.Event) {
	c := s.chunk
	p.fix(s, false)
	if s.class != 0 {
		p.classes[s.class-1].live--
	}
	if s.grows != 0 {
		p.growers--
	}
	s.class, s.owner, s.user, s.grows = 0, nil, nil, 0
	p.blocks--
	p.inUse -= s.size
	p.evicting = p.evicting && p.unused() < p.limit/strandedShare
	if c.used -= s.size; c.used == 0 {
		p.occupied -= c.cost
	}
	if after != nil {
		p.postpone(s, after)
	} else {
		p.put(s)
	}
	p.notify()
}

// put makes s free for reuse.
func (p *Pool) put(s *slot) {
	c := s.chunk
	s.state = slotFree
	if c.isArena() {
		p.merge(s)
	} else {
		if c.free == nil {
			c.shelf.pushFront(&c.onShelf)
		}
		s.prev, c.free = c.free, s
	}
	if c.busy--; c.busy > 0 {
		return
	}
	p.byAge.pushBack(&c.byAge)
	p.idle += c.cost
	if c.class != nil && c.onShelf.next != nil {
		c.shelf.remove(&c.onShelf)
		c.shelf.pushBack(&c.onShelf)
	}
}

// expect counts slots of c that will come free with no live block ending.
func (p *Pool) expect(c *chunk, n int) {
	if c.class != nil {
		c.class.coming += n
	} else if c.isArena() {
		p.gaps.coming += n
	}
}

// opened follows the driver's answer for c. If c has memory, it becomes an idle chunk.
func (p *Pool) opened(c *chunk, ok bool) {
	p.opening -= c.cost
	p.expect(c, -1)
	p.notify()
	if !ok {
		p.taken -= c.cost
		return
	}
	p.driverAllocs++
	c.serial, p.byMem[c.mem] = p.driverAllocs, c
	p.peak = max(p.peak, p.allocated())
	if c.isArena() {
		p.gaps.add(c.first)
	} else {
		p.shelve(c)
	}
	if c.bin == nil {
		c.divided = &link[chunk]{item: c}
		p.divided.pushBack(c.divided)
	}
	p.byAge.pushBack(&c.byAge)
	p.idle += c.cost
}

// carve divides a new chunk into free slots.
func (c *chunk) carve() {
	c.onShelf.item, c.byAge.item = c, c
	if c.isArena() {
		c.first = &slot{chunk: c, size: c.size}
		return
	}
	slots := make([]slot, c.size/c.stride)
	for i := range slices.Backward(slots) {
		slots[i] = slot{chunk: c, offset: int64(i) * c.stride, size: c.stride, next: c.first, prev: c.first}
		c.first = &slots[i]
	}
	c.free = c.first
}

// retire takes at least n bytes of idle chunks out of use, or all that there are. The caller
// must release them.
func (p *Pool) retire(n int64) []*chunk {
	victims := p.oldest(n)
	for _, c := range victims {
		if c.isArena() {
			p.gaps.remove(c.first)
		} else {
			p.unshelve(c)
		}
		if c.divided != nil {
			p.divided.remove(c.divided)
		}
		delete(p.byMem, c.mem)
		p.byAge.remove(&c.byAge)
		p.idle -= c.cost
		p.freeing += c.cost
	}
	return victims
}

// release gives retired chunks back to the driver. It takes p.mu. A chunk that the driver fails
// to free is gone too, so callers that only want room ignore the error.
func (p *Pool) release(victims []*chunk) (first error) {
	for _, c := range victims {
		// A device that is lost or closed has no memory left to leak.
		if err := p.dev.Free(c.mem); err != nil && first == nil && !errors.Is(err, device.ErrLost) && p.dev.Err() == nil {
			first = fmt.Errorf("pool: freeing %d B on %s: %w", c.size, p.info.Name, err)
		}
		p.mu.Lock()
		p.freeing -= c.cost
		p.taken -= c.cost
		p.returned += c.cost
		p.notify()
		p.mu.Unlock()
	}
	return first
}

// releaseIdle gives every idle chunk back. It takes p.mu.
func (p *Pool) releaseIdle() error {
	p.mu.Lock()
	victims := p.retire(everything)
	p.mu.Unlock()
	return p.release(victims)
}

// oldest picks the oldest idle chunks that add up to n bytes, less those that a
// larger one among them makes needless.
func (p *Pool) oldest(n int64) []*chunk {
	var picked []*chunk
	for e := p.byAge.front; e != nil && n > 0; e = e.next {
		picked = append(picked, e.item)
		n -= e.item.cost
	}
	for i := len(picked) - 1; i >= 0 && n < 0; i-- {
		if cost := picked[i].cost; cost <= -n {
			n += cost
			picked[i] = nil
		}
	}
	return slices.DeleteFunc(picked, func(c *chunk) bool { return c == nil })
}
