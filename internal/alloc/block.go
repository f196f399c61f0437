package alloc

import (
	"fmt"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/check"
)

// A Block is a pool.Block, whose comments describe the methods that the two share.
type Block struct {
	slot *slot
	gen  uint64
	size int64
}

// A userState is what only the blocks that users hold need. It is guarded by
// Pool.mu.
type userState struct {
	onFreed func()
	locks   int64
	keeps   int64          // see Keep
	freed   bool           // but still locked or kept
	ended   bool           // but still kept
	after   []device.Event // given to Free
}

func (s *slot) userState() *userState {
	if s.user == nil {
		s.user = new(userState)
	}
	return s.user
}

// Mem returns the block's driver allocation.
func (b Block) Mem() device.Mem {
	if b.slot == nil {
		return nil
	}
	return b.slot.chunk.mem
}

// Offset returns where the block starts in Mem.
func (b Block) Offset() int64 {
	if b.slot == nil {
		return 0
	}
	return b.slot.offset
}

// Size returns the size that was asked for.
func (b Block) Size() int64 { return b.size }

// Cost returns the size of the block's slot.
func (b Block) Cost() int64 {
	if b.slot == nil {
		return 0
	}
	return b.slot.size
}

// Exact reports whether the block fills its driver allocation.
func (b Block) Exact() bool {
	return b.slot != nil && b.slot.chunk.size == b.slot.chunk.pool.align(b.size)
}

// Snug reports whether the block's chunk costs no more than one of its own would.
func (b Block) Snug() bool {
	if b.slot == nil {
		return false
	}
	p := b.slot.chunk.pool
	return b.slot.chunk.cost == p.WholeUnits(p.align(b.size))
}

// Free frees the block.
func (b Block) Free(after ...device.Event) error { return b.free(after, false) }

// ForceFree is Free that overrides locks.
func (b Block) ForceFree(after ...device.Event) error { return b.free(after, true) }

func (b Block) free(after []device.Event, force bool) error {
	for _, e := range after {
		if e != nil && check.IsNil(e) {
			return fmt.Errorf("pool: freeing a block after a nil %T: %w", e, device.ErrInvalid)
		}
	}
	p, s := b.enter()
	if p == nil {
		return ErrFreed
	}
	if s.user != nil && s.user.freed && !force {
		p.mu.Unlock()
		return ErrFreed
	}
	for _, e := range after {
		if e != nil {
			s.userState().after = append(s.userState().after, e)
		}
	}
	if u := s.user; u != nil && u.locks > 0 {
		if !force {
			u.freed = true
			p.mu.Unlock()
			return nil
		}
		u.locks = 0
		p.locked -= s.size
	}
	onFreed := p.end(s)
	p.mu.Unlock()
	if onFreed == nil && !p.noCache { // spares most blocks a call
		return nil
	}
	return p.afterEnd(onFreed)
}

// Lock keeps the block past Free.
func (b Block) Lock() error {
	p, s := b.enter()
	if p == nil {
		return ErrFreed
	}
	defer p.mu.Unlock()
	u := s.userState()
	if u.freed {
		return ErrFreed
	}
	if u.locks++; u.locks == 1 {
		p.locked += s.size
	}
	return nil
}

// Unlock undoes one Lock.
func (b Block) Unlock() error {
	p, s := b.enter()
	if p == nil {
		return ErrFreed
	}
	u := s.user
	if u == nil || u.locks == 0 {
		p.mu.Unlock()
		return ErrNotLocked
	}
	if u.locks--; u.locks == 0 {
		if p.locked -= s.size; u.freed {
			onFreed := p.end(s)
			p.mu.Unlock()
			return p.afterEnd(onFreed)
		}
	}
	p.mu.Unlock()
	return nil
}

// enter locks the pool of a live block. For any other it returns nil.
func (b Block) enter() (*Pool, *slot) {
	s := b.slot
	if s == nil {
		return nil, nil
	}
	p := s.chunk.pool
	p.mu.Lock()
	if s.gen != b.gen {
		p.mu.Unlock()
		return nil, nil
	}
	return p, s
}

// end ends the block in s. The caller must unlock, and give the result to afterEnd.
func (p *Pool) end(s *slot) (onFreed func()) {
	s.gen++
	u := s.user
	if u == nil {
		p.vacate(s, nil)
		return nil
	}
	if onFreed, u.onFreed, u.ended = u.onFreed, nil, true; u.keeps == 0 {
		p.vacate(s, u.after)
	}
	return onFreed
}

// afterEnd tells a block's user of its end. It takes p.mu if the pool does not cache.
func (p *Pool) afterEnd(onFreed func()) error {
	if onFreed != nil {
		onFreed()
	}
	if !p.noCache {
		return nil
	}
	return p.sweep()
}

// Keep stops size bytes at offset in mem from being reused until stop is called,
// whatever is done to their block. It reports whether mem is the pool's. If so,
// stop is nil unless the bytes lie in one live block that has no Owner.
func (p *Pool) Keep(mem device.Mem, offset, size int64) (stop func() error, ours bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	c := p.byMem[mem]
	if c == nil {
		return nil, false
	}
	s := c.first
	for s.next != nil && s.end() <= offset {
		s = s.next
	}
	if s.state != slotLive || s.owner != nil || offset+size > s.end() || s.userState().ended {
		return nil, true
	}
	s.user.keeps++
	return func() error {
		p.mu.Lock()
		if s.user.keeps--; s.user.ended {
			onFreed := p.end(s)
			p.mu.Unlock()
			return p.afterEnd(onFreed)
		}
		p.mu.Unlock()
		return nil
	}, true
}

// Pass ends b, and returns a block of size bytes in its slot, which must have them. No
// other block can take the slot in between. b must be live, and have an Owner.
func (b Block) Pass(size int64, owner any) Block {
	p, s := b.enter()
	defer p.mu.Unlock()
	s.gen++
	s.owner = owner
	return Block{s, s.gen, size}
}

// Suits reports whether an Alloc of size bytes, which are aligned, could be given the slot of b.
func (b Block) Suits(size int64) bool {
	if b.slot != nil && b.slot.chunk.class != nil {
		_, stride := classOf(size)
		return stride == b.Cost()
	}
	return size <= b.Cost() && b.Cost()-size <= size/slackShare
}

// Is reports whether b and o are the same block, whatever sizes they were asked for with.
func (b Block) Is(o Block) bool { return b.slot == o.slot && b.gen == o.gen }
