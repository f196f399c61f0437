package alloc

import (
	"math/bits"
	"slices"
)

// A shelf lists the slabs of one class, or the lone chunks of one size, that have
// a free slot.

const (
	maxSmall   = 64 << 10
	smallShare = 64 // a small block is at most this fraction of the budget
	slabShare  = 32 // and a slab this one
	maxSlab    = 32 << 20
	maxSlots   = 4096
	slackShare = 8 // a reused chunk exceeds the request by at most this fraction

	numClasses = 208 // classOf(maxSmall) is the last
)

// A class is the small blocks that round to one size.
type class struct {
	shelf  list[chunk] // idle slabs last, so that they stay idle
	live   int64       // blocks, the lone ones included
	coming int         // pending slots, and slabs that the driver is allocating
}

// A bin is the lone chunks of one size. It lasts as long as any of them, idle
// or not, so that reuse never edits Pool.bins.
type bin struct {
	size   int64
	shelf  list[chunk]
	chunks int
}

// classOf returns the class of an aligned size, and the size of its slots.
// There are sixteen classes to a doubling, so that rounding wastes little of a budget, and their sizes stay aligned.
func classOf(size int64) (index int, stride int64) {
	shift := max(bits.Len64(uint64(size-1))-5, 0)
	n := (size - 1) >> shift
	return 16*shift + int(n), (n + 1) << shift
}

// findBin returns the index of the first bin of at least size. It is spelled
// out because the closure of slices.BinarySearchFunc shows in a cached Alloc.
func (p *Pool) findBin(size int64) int {
	lo, hi := 0, len(p.bins)
	for lo < hi {
		if mid := (lo + hi) >> 1; p.bins[mid].size < size {
			lo = mid + 1
		} else {
			hi = mid
		}
	}
	return lo
}

// shelved returns a slab or a lone chunk with a free slot for a, or nil.
func (p *Pool) shelved(a *attempt) *chunk {
	if a.class != nil && a.class.shelf.front != nil {
		return a.class.shelf.front.item
	}
	var slack int64
	if a.Placement == Anywhere {
		slack = a.size / slackShare
	}
	for _, b := range p.bins[p.findBin(a.size):] {
		if b.size-a.size > slack {
			break
		}
		if b.shelf.front != nil {
			return b.shelf.front.item
		}
	}
	return nil
}

// shelve enters a new slab or lone chunk.
func (p *Pool) shelve(c *chunk) {
	if c.class != nil {
		c.shelf = &c.class.shelf
	} else {
		i := p.findBin(c.size)
		if i == len(p.bins) || p.bins[i].size != c.size {
			p.bins = slices.Insert(p.bins, i, &bin{size: c.size})
		}
		c.bin, c.shelf = p.bins[i], &p.bins[i].shelf
		c.bin.chunks++
	}
	c.shelf.pushFront(&c.onShelf)
}

// unshelve undoes shelve, for a chunk that is idle.
func (p *Pool) unshelve(c *chunk) {
	c.shelf.remove(&c.onShelf)
	if b := c.bin; b != nil {
		if b.chunks--; b.chunks == 0 {
			i := p.findBin(b.size)
			p.bins = slices.Delete(p.bins, i, i+1)
		}
	}
}
