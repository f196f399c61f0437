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
}

// Alloc is pool.Pool.Alloc. It returns a *FullError if the request does not fit.
func (p *Pool) Alloc(ctx context.Context, req *Request) (Block, error) {
	if req.Size <= 0 {
		return Block{}, fmt.Errorf("pool: block of %d B: %w", req.Size, device.ErrInvalid)
	}
	p.mu.Lock()
	if req.Size <= p.info.MaxAlloc && !p.shut() {
		a := attempt{Request: *req}
		p.prepare(&a)
		if s := p.cached(&a); s != nil {
			b := p.take(s, &a)
			p.mu.Unlock()
			return b, nil
		}
	}
	b, err := p.allocSlow(ctx, req)
	p.mu.Unlock()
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

// allocSlow drops p.mu. Each step that does so is followed by a fresh look at
// the pool, since other goroutines may have taken or made room.
func (p *Pool) allocSlow(ctx context.Context, req *Request) (Block, error) {
	if req.Size > p.info.MaxAlloc && !p.shut() {
		return Block{}, p.full(req.Size, nil)
	}
	a := attempt{Request: *req}
	p.prepare(&a)
	for !p.shut() {
		s, err := p.step(ctx, &a)
		_, full := err.(*FullError) //nolint:errorlint // step never wraps one
		switch {
		case s != nil:
			return p.take(s, &a), nil
		case full:
			return Block{}, err
		case err != nil:
			return Block{}, fmt.Errorf("pool: allocating %d B on %s: %w", req.Size, p.info.Name, err)
		}
	}
	return Block{}, errClosed
}

// step returns a free slot for a, or else brings one closer. It may drop p.mu.
func (p *Pool) step(ctx context.Context, a *attempt) (*slot, error) {
	if s := p.cached(a); s != nil {
		return s, nil
	}
	cost := p.WholeUnits(a.least)
	if a.least > p.unused() {
		return nil, p.full(a.Size, nil)
	}
	if a.want > a.size && p.fits(p.limit, 0) {
		fresh := min(a.want, p.untaken()+p.idle)
		if s := p.roomiestGap(); s != nil && p.Divides() && s.room() >= max(a.least, fresh) {
			return s, nil
		}
		if fresh > p.untaken() && fresh >= cost && !a.cleared {
			a.cleared = true
			_ = p.release(fresh - p.untaken())
			return nil, nil
		}
	}
	if cost > p.untaken() && p.fits(p.limit, 0) {
		// Giving a chunk back can wait for the whole device, so a poor gap is better.
		if s := p.anyGap(a); s != nil {
			return s, nil
		}
	}
	hopeless := cost > p.obtainable()
	switch {
	case hopeless && !p.slotComing(a):
		return nil, p.full(a.Size, nil)
	case !a.polled:
		a.polled = true
		if p.poll(pollBatch); p.noCache {
			_ = p.release(everything)
		}
		return nil, nil
	case cost > p.untaken():
		return nil, p.makeRoom(ctx, cost-p.untaken())
	}
	return p.grow(ctx, a)
}

// slotComing reports whether a slot for a may come free with no live block ending.
func (p *Pool) slotComing(a *attempt) bool {
	if a.class != nil && a.class.coming > 0 {
		return true
	}
	return a.Placement != Alone && p.gaps.coming > 0
}

// grow takes a chunk from the driver for a request that fits the limit. It
// returns nil and no error if the caller should look again. It drops p.mu.
func (p *Pool) grow(ctx context.Context, a *attempt) (*slot, error) {
	c := p.layout(a)

	// Under a loose budget, nothing else stops sizes that never recur from
	// filling the device with cache.
	most := max(p.peakInUse, p.inUse+a.size)
	if excess := p.taken - p.freeing + c.cost - most - most; excess > 0 && p.idle > 0 && !a.shrunk {
		a.shrunk = true
		_ = p.release(excess)
		return nil, nil
	}

	returned := p.returned
	refusal := p.open(c)
	switch {
	case refusal == nil && a.size > p.unused():
		return nil, nil // others have used the budget up, in the gaps of other chunks
	case refusal == nil:
		return c.first, nil
	case !errors.Is(refusal, device.ErrOutOfMemory):
		return nil, refusal
	}
	if s := p.anyGap(a); s != nil && a.size <= p.unused() {
		return s, nil
	}
	switch {
	case a.conceded < someCache && p.idle > 0:
		a.conceded = someCache
		_ = p.release(c.cost)
	case a.conceded < cacheAndSpare && (p.idle > 0 || c.cost > p.WholeUnits(a.least)):
		a.conceded = cacheAndSpare
		_ = p.release(everything)
	case a.conceded < pendingBlocks && (p.idle > 0 || p.pending.len > 0 || p.freeing > 0 || p.returned != returned):
		a.conceded = pendingBlocks
		if err := p.drain(ctx); err != nil {
			return nil, err
		}
		_ = p.release(everything)
	default:
		return nil, p.full(a.Size, refusal)
	}
	return nil, nil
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
			c.size = max(c.size, min(max(p.arenaSize(a.size, a.Placement), p.WholeUnits(a.want)), p.untaken(), p.info.MaxAlloc)&^(max(p.unit, p.info.Align)-1))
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
