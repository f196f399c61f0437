package share

import (
	"math/bits"
	"sync/atomic"

	"github.com/residency/residency/region"
)

// A mailbox is the set of elements that others have changed since its owner last
// emptied it. It is a tree of bit words with 64 children each, so a range costs a
// few words whatever its size.
//
// A log would be smaller, but it overflows while its reader is idle, and then
// copies that nobody changed have to be uploaded again.
//
// Any number of processes post while the owner drains. Posts go from the leaves
// up and drains from the root down, so a finished post is never missed.
type mailbox struct {
	count  int64
	levels []level // leaves first
	// unfinished counts the posts and drains that are under way, or whose process has died in them.
	unfinished *atomic.Uint64
}

// A bit of level k stands for 64^k elements.
type level struct {
	all  []atomic.Uint64 // they are all in the set
	some []atomic.Uint64 // the word below may have bits; nil in the leaves
}

func newMailbox(unfinished *atomic.Uint64, words []atomic.Uint64, l *layout) mailbox {
	m := mailbox{count: l.Count, unfinished: unfinished, levels: make([]level, len(l.levels))}
	for k, n := range l.levels {
		m.levels[k].all, words = words[:n], words[n:]
		if k > 0 {
			m.levels[k].some, words = words[:n], words[n:]
		}
	}
	return m
}

// post adds a range of elements, which is within the buffer and not empty.
func (m *mailbox) post(r region.Range) {
	if r.Hi == m.count {
		r.Hi = 1 << (6 * len(m.levels)) // spares the descent along the end
	}
	m.unfinished.Add(1)
	m.mark(len(m.levels)-1, 0, r)
	m.unfinished.Add(^uint64(0))
}

// mark adds r, which lies within word w of level k.
func (m *mailbox) mark(k int, w int64, r region.Range) {
	shift := 6 * k
	span := int64(1) << shift
	whole := region.Range{Lo: (r.Lo + span - 1) >> shift, Hi: r.Hi >> shift}
	if !whole.Empty() {
		raise(&m.levels[k].all[w], bitRange(whole.Lo-64*w, whole.Hi-64*w))
	}
	part := func(child int64) {
		m.mark(k-1, child, r.Intersect(region.Range{Lo: child << shift, Hi: (child + 1) << shift}))
		raise(&m.levels[k].some[w], 1<<(child-64*w))
	}
	first, last := r.Lo>>shift, (r.Hi-1)>>shift
	if first < whole.Lo {
		part(first)
	}
	if last >= whole.Hi && (last != first || first >= whole.Lo) {
		part(last)
	}
}

// raise leaves the cache line shared if it can.
func raise(word *atomic.Uint64, mask uint64) {
	if word.Load()&mask != mask {
		word.Or(mask)
	}
}

// bitRange returns a word with the bits from lo up to hi.
func bitRange(lo, hi int64) uint64 { return ^uint64(0) >> (64 - (hi - lo)) << lo }

// drain empties the mailbox into f. The ranges may overlap, and come in any order.
func (m *mailbox) drain(f func(region.Range)) {
	top := len(m.levels) - 1
	if root := m.levels[top]; root.all[0].Load() != 0 || top > 0 && root.some[0].Load() != 0 {
		m.unfinished.Add(1)
		m.take(top, 0, f)
		m.unfinished.Add(^uint64(0))
	}
}

// empty readies the mailbox for a new owner. A scrub touches all its memory, so it is made only
// where a death may have left the need, or with suspect set.
func (m *mailbox) empty(suspect bool) {
	if m.drain(func(region.Range) {}); suspect || m.unfinished.Load() != 0 {
		m.scrub()
	}
}

func (m *mailbox) take(k int, w int64, f func(region.Range)) {
	lv := m.levels[k]
	for set := swap(&lv.all[w]); set != 0; {
		lo := int64(bits.TrailingZeros64(set))
		hi := lo + int64(bits.TrailingZeros64(^(set >> lo)))
		set &^= bitRange(lo, hi)
		if r := (region.Range{Lo: (64*w + lo) << (6 * k), Hi: min((64*w+hi)<<(6*k), m.count)}); !r.Empty() {
			f(r)
		}
	}
	if k == 0 {
		return
	}
	for set := swap(&lv.some[w]); set != 0; set &= set - 1 {
		if child := 64*w + int64(bits.TrailingZeros64(set)); child < int64(len(m.levels[k-1].all)) {
			m.take(k-1, child, f)
		}
	}
}

func swap(word *atomic.Uint64) uint64 {
	if word.Load() == 0 {
		return 0
	}
	return word.Swap(0)
}

// scrub empties a mailbox in which a post or a drain was cut off, which leaves
// bits that the root does not lead to. Like a drain, it goes from the root down.
func (m *mailbox) scrub() {
	for k := len(m.levels) - 1; k >= 0; k-- {
		for _, words := range [][]atomic.Uint64{m.levels[k].all, m.levels[k].some} {
			for i := range words {
				swap(&words[i])
			}
		}
	}
}
