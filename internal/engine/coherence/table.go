package coherence

import (
	"math/bits"
	"sync/atomic"
)

// A table finds a buffer's grants by key, with no lock. It is open-addressed,
// and edited or replaced under st.mu. A nil table is empty.
//
// A general concurrent map would spend more on hashing the key than the rest of
// a hit costs.
type table struct {
	slots      []atomic.Pointer[Grant] // a power of two, at most half used
	live, used int                     // guarded by st.mu; used counts tombstones too
}

// tombstone fills the slot of a removed grant, so that searches go on past it. It matches
// no key, as its mem is nil.
var tombstone = new(Grant)

func (k grantKey) hash() uint64 {
	return mix(mix((k.mem.Serial<<serialShift|uint64(k.layout))<<32, uint64(k.at.lo)), uint64(k.at.hi))
}

func (t *table) find(k grantKey, v *view) *Grant {
	if t == nil {
		return nil
	}
	for i := k.hash(); ; i++ {
		g := t.slots[i&uint64(len(t.slots)-1)].Load()
		if g == nil || g.grantKey == k && (v == nil || v.equal(g.view)) {
			return g
		}
	}
}

// slotOf returns the first slot that holds want, searching from k's hash.
func (t *table) slotOf(k grantKey, want *Grant) *atomic.Pointer[Grant] {
	for i := k.hash(); ; i++ {
		if s := &t.slots[i&uint64(len(t.slots)-1)]; s.Load() == want {
			return s
		}
	}
}

// with adds g, and returns the table to use from now on.
func (t *table) with(g *Grant) *table {
	if t == nil || 2*(t.used+1) > len(t.slots) {
		t = t.rebuilt()
	}
	t.slotOf(g.grantKey, nil).Store(g)
	t.live++
	t.used++
	return t
}

// without removes g, and returns the table to use from now on.
func (t *table) without(g *Grant) *table {
	t.slotOf(g.grantKey, g).Store(tombstone)
	if t.live--; t.live == 0 {
		return nil
	}
	return t
}

func (t *table) rebuilt() *table {
	if t == nil {
		return &table{slots: make([]atomic.Pointer[Grant], 4)}
	}
	n := &table{slots: make([]atomic.Pointer[Grant], 1<<bits.Len(uint(3*(t.live+1))))}
	for i := range t.slots {
		if g := t.slots[i].Load(); g != nil && g != tombstone {
			n.with(g)
		}
	}
	return n
}
