package hostmem

import (
	"os"
	"sync"

	"github.com/residency/residency/region"
)

// An Arena is Map for many blocks. Linux allows a process 65,530 mappings, and the Go runtime
// dies when it can get no more, so blocks share mappings. A block's addresses are never handed out
// again, which keeps new blocks zero. A mapping goes when its last block has been freed.
//
// The zero Arena is ready, and is safe for concurrent use.
type Arena struct {
	mu sync.Mutex
	// Guarded by mu, as are the mappings.
	all    *region.Map[*shared] // by address; nil until the first
	open   *shared              // the mapping that new blocks are cut from, or nil
	mapped int64                // in all mappings
}

type shared struct {
	bytes  []byte
	used   int64
	blocks int
}

// A new mapping is one part in growthShare of those that exist, within these bounds. So their number
// grows with the logarithm of their size, and a few small blocks take few addresses.
const growthShare, minMapping, maxMapping = 8, 1 << 20, 1 << 30

// Alloc is Map for n bytes, which are positive, and which go to Free.
func (a *Arena) Alloc(n int64) (block []byte, err error) {
	page := int64(os.Getpagesize())
	size := (n + page - 1) &^ (page - 1)
	a.mu.Lock()
	defer a.mu.Unlock()
	m := a.open
	if m == nil || m.left() < size {
		m = new(shared)
		if m.bytes, err = Map(max(size, min(max(a.mapped/growthShare, minMapping), maxMapping)&^(page-1))); err != nil {
			return nil, err
		}
		if a.all == nil {
			a.all = region.NewMap[*shared](nil)
		}
		a.all.Set(Addresses(m.bytes), m)
		a.mapped += int64(len(m.bytes))
	}
	block = m.bytes[m.used:][:n:n]
	m.used += size
	if m.blocks++; a.open == nil || m.left() > a.open.left() {
		a.open = m
	}
	return block, nil
}

func (m *shared) left() int64 { return int64(len(m.bytes)) - m.used }

// Free ends the use of a block. Its pages last as long as its mapping, unless they were given to
// Release.
func (a *Arena) Free(block []byte) {
	a.mu.Lock()
	defer a.mu.Unlock()
	_, m, _ := a.all.Get(Addresses(block).Lo)
	if m.blocks--; m.blocks > 0 {
		return
	}
	if a.mapped -= int64(len(m.bytes)); a.open == m {
		a.open = nil
	}
	a.all.Delete(Addresses(m.bytes))
	_ = Unmap(m.bytes) // it fails only for what was not mapped
}
