package alloc

import (
	"context"
	"errors"
	"fmt"

	"github.com/residency/residency/device"
)

// A Placement says where a block may lie. A block keeps its whole chunk from the
// driver, so the stricter ones waste less room and cost more driver calls.
type Placement uint8

const (
	// Anywhere takes any free slot, and may open a chunk with room for later blocks.
	Anywhere Placement = iota
	// Snug takes any gap, but opens no larger a chunk than it has to.
	Snug
	// Lasting is for a block that will be fixed. It shares a chunk only with other
	// fixed blocks, or where a chunk of its own would be as large.
	Lasting
	// Alone takes a lone chunk of the aligned size.
	Alone
)

// A Request asks for a block.
type Request struct {
	Size      int64 // positive
	Placement Placement
	Divisible bool // the block will be given to Split, so it lies in an arena
	Fixed     bool // as if by Fix
	Owner     any  // what a Scan reports for the block
	Freed     func()

	// Headroom asks for a gap of that size after the block, or before it if negative, for
	// Extend to grow into. Other blocks take such a gap last. The request fails unless it
	// can have MinHeadroom.
	Headroom, MinHeadroom int64
	// Final is the most that such a block can ever grow to. With zero, it opens no arena for others that grow.
	Final int64
}

// Alloc is pool.Pool.Alloc. It returns a *FullError if the request does not fit.
func (p *Pool) Alloc(ctx context.Context, req *Request) (Block, error) {
	if req.Size <= 0 {
		return Block{}, fmt.Errorf("pool: block of %d B: %w", req.Size, device.ErrInvalid)
	}
	a := attempt{Request: *req}
	p.mu.Lock()
	if req.Size <= p.info.MaxAlloc && !p.shut() {
		p.prepare(&a)
		if s := p.cached(&a); s != nil {
			b := p.take(s, &a)
			p.mu.Unlock()
			return b, nil
		}
	}
	// A fresh look follows each chore, since other goroutines may have taken or made room.
	s, next, err := p.step(ctx, &a)
	for s == nil && err == nil {
		returned := p.returned
		p.mu.Unlock()
		err = p.do(ctx, next)
		p.mu.Lock()
		if next.open != nil {
			s, next, err = p.grown(&a, next.open, err, p.returned != returned)
		} else if err == nil {
			s, next, err = p.step(ctx, &a)
		}
	}
	var b Block
	if s != nil {
		b = p.take(s, &a)
	}
	p.mu.Unlock()
	if _, full := err.(*FullError); err != nil && !full && err != errClosed { //nolint:errorlint // no step wraps these
		err = fmt.Errorf("pool: allocating %d B on %s: %w", req.Size, p.info.Name, err)
	}
	return b, err
}

// An attempt is one Alloc.
type attempt struct {
	Request
	size        int64  // aligned
	least, want int64  // size, with MinHeadroom and with Headroom
	class       *class // set if a new chunk may be a slab
	arena       bool   // a new chunk is an arena

	polled, shrunk, cleared bool // steps that are taken once
	conceded                concession
}

// A concession is how far an attempt has given way to a driver that has less
// memory than the budget promised.
type concession int

const (
	nothing       concession = iota
	someCache                // as many bytes as the driver refused
	cacheAndSpare            // every idle chunk, and room for later blocks
	pendingBlocks            // those too, after a wait
)

// prepare derives the rest of a from its Request.
func (p *Pool) prepare(a *attempt) {
	req := &a.Request
	a.size = p.align(req.Size)
	a.least, a.want = a.size, a.size
	if req.Headroom != 0 {
		a.want = min(p.info.MaxAlloc, a.size+p.align(max(req.Headroom, -req.Headroom)))
		a.least = min(a.want, a.size+p.align(req.MinHeadroom))
	}
	a.arena = req.Divisible || a.want > a.size || p.unit > 1 && req.Placement != Alone
	if !a.arena && req.Placement == Anywhere && !p.noCache && a.size > 0 && a.size <= maxSmall && a.size*smallShare <= p.limit {
		i, _ := classOf(a.size)
		a.class = &p.classes[i]
	}
}

// cached returns a free slot that suits a well, or nil.
func (p *Pool) cached(a *attempt) *slot {
	if !p.fits(p.limit, 0) || a.least > p.unused() { // reuse must not starve SetBudget
		return nil
	}
	if !a.arena && !p.noCache {
		if c := p.shelved(a); c != nil {
			return c.free
		}
	}
	return p.goodGap(a)
}

// step returns a free slot for a, or else a chore that brings one closer.
func (p *Pool) step(ctx context.Context, a *attempt) (*slot, chore, error) {
	if p.shut() {
		return nil, chore{}, errClosed
	}
	if a.Size > p.info.MaxAlloc || a.least > p.unused() {
		return nil, chore{}, p.full(a.Size, nil)
	}
	if s := p.cached(a); s != nil {
		return s, chore{}, nil
	}
	cost := p.WholeUnits(a.least)
	if a.want > a.size && p.fits(p.limit, 0) {
		fresh := min(a.want, p.untaken()+p.idle)
		if s := p.roomiestGap(); s != nil && p.Divides() && s.room() >= max(a.least, fresh) {
			return s, chore{}, nil
		}
		if fresh > p.untaken() && fresh >= cost && !a.cleared {
			a.cleared = true
			return nil, chore{release: p.retire(fresh - p.untaken())}, nil
		}
	}
	if cost > p.untaken() && p.fits(p.limit, 0) {
		// Giving a chunk back can wait for the whole device, so a poor gap is better.
		if s := p.anyGap(a); s != nil {
			return s, chore{}, nil
		}
	}
	hopeless, first := cost > p.obtainable(), !a.polled
	a.polled = true
	switch {
	case hopeless && !p.slotComing(a):
		return nil, chore{}, p.full(a.Size, nil)
	case first && (p.pending.len > 0 || p.noCache && p.idle > 0):
		return nil, chore{sweep: true}, nil
	case cost > p.untaken():
		return nil, p.makeRoom(ctx, cost-p.untaken()), nil
	}
	return nil, p.grow(a), nil
}

// slotComing reports whether a slot for a may come free with no live block ending.
func (p *Pool) slotComing(a *attempt) bool {
	if a.class != nil && a.class.coming > 0 {
		return true
	}
	return a.Placement != Alone && p.gaps.coming > 0
}

// grow returns the next chore towards a new chunk, for a request that fits the limit.
func (p *Pool) grow(a *attempt) chore {
	c := p.layout(a)

	// Under a loose budget, nothing else stops sizes that never recur from
	// filling the device with cache.
	most := max(p.peakInUse, p.inUse+a.size)
	if excess := p.taken - p.freeing + c.cost - most - most; excess > 0 && p.idle > 0 && !a.shrunk {
		a.shrunk = true
		return chore{release: p.retire(excess)}
	}
	p.expect(c, 1)
	p.taken += c.cost
	p.opening += c.cost
	return chore{open: c}
}

// grown is the step that follows the driver's answer for c. eased says that the driver was
// given memory back meanwhile.
func (p *Pool) grown(a *attempt, c *chunk, refusal error, eased bool) (_ *slot, next chore, err error) {
	p.opened(c, refusal == nil)
	switch {
	case refusal == nil && a.size > p.unused():
		return nil, next, nil // others have used the budget up, in the gaps of other chunks
	case refusal == nil:
		return c.first, next, nil
	case !errors.Is(refusal, device.ErrOutOfMemory):
		return nil, next, refusal
	}
	if s := p.anyGap(a); s != nil && a.size <= p.unused() {
		return s, next, nil
	}
	switch {
	case a.conceded < someCache && p.idle > 0:
		a.conceded, next.release = someCache, p.retire(c.cost)
	case a.conceded < cacheAndSpare && (p.idle > 0 || c.cost > p.WholeUnits(a.least)):
		a.conceded, next.release = cacheAndSpare, p.retire(everything)
	case a.conceded < pendingBlocks && (p.idle > 0 || p.pending.len > 0 || p.freeing > 0 || eased):
		a.conceded, next.drain = pendingBlocks, true
	default:
		err = p.full(a.Size, refusal)
	}
	return nil, next, err
}

// layout returns a new chunk for a, which has no memory yet. Room for later blocks
// never takes room from the cache.
func (p *Pool) layout(a *attempt) *chunk {
	c := &chunk{pool: p, size: a.size, stride: a.size}
	spare := a.conceded < cacheAndSpare
	switch {
	case a.arena:
		c.size, c.stride = p.WholeUnits(a.least), 0
		if spare {
			c.size = max(c.size, min(max(p.arenaSize(a.size, a.Placement), p.WholeUnits(max(a.want, p.sharedArena(a)))), p.untaken(), p.info.MaxAlloc)&^(max(p.unit, p.info.Align)-1))
		}
		c.size = min(c.size, p.info.MaxAlloc)
	case a.class != nil && spare: // a slab doubles its class
		_, stride := classOf(a.size)
		room := min(p.limit/slabShare, p.untaken(), p.info.MaxAlloc, maxSlab)
		if n := min(a.class.live, room/stride, maxSlots); n > 1 {
			c.size, c.stride, c.class = n*stride, stride, a.class
		}
	}
	c.cost = p.WholeUnits(c.size)
	return c
}
