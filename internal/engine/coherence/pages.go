package coherence

import (
	"cmp"
	"unsafe"

	"github.com/residency/residency/internal/alloc"
	"github.com/residency/residency/internal/box"
	"github.com/residency/residency/internal/engine/room"
	"github.com/residency/residency/internal/hostmem"
	"github.com/residency/residency/region"
)

// A buffer from Allocate that cannot be spilled has its home on the host. That gets its bytes when a
// lease or a copy first needs them, and page by page if it is large or there is a budget. The
// budget is charged for pages before anything can touch them.

// minMapped is the size from which such a home is mapped from the system. Smaller ones are
// cheaper on the heap.
const minMapped = 1 << 20

// IsMapped reports whether b's host bytes are mapped from the system.
func (b *Buffer) IsMapped() bool {
	return b.Owned && !b.OnDisk && (b.Domain.HostBudgeted || b.Size() >= minMapped)
}

// A bill is pages that are not charged yet, by buffer. It is paid whole or not at all.
type bill map[*State]rangeSet

// touchLocked gives an owned buffer its host bytes, and adds the pages of s that are not charged to
// b. It makes the bill if there are any.
func (st *State) touchLocked(s region.Shape, b *bill) error {
	buf := st.buf
	if !buf.Owned || buf.OnDisk {
		return nil
	}
	if buf.Base.Load() == nil {
		if err := buf.Domain.MapHome(buf); err != nil {
			return err
		}
	}
	if buf.Domain.HostBudgeted && !st.homeEnded {
		box.Each(s, func(rows box.Box) bool { b.addLocked(st, rows); return true })
	}
	return nil
}

func (b *bill) addLocked(st *State, rows box.Box) {
	page := st.home.memory.Info.Granularity
	if st.charged.Map == nil {
		st.rareLocked().charged = newRangeSet()
	}
	if rows.List() == nil && rows.Pitch-rows.Width < 2*page { // then rows share pages, or nearly
		rows = box.Row(rows.Bounds())
	}
	for run := range rows.Runs {
		for gap := range st.charged.Gaps(region.Range{Lo: run.Lo &^ (page - 1), Hi: (run.Hi + page - 1) &^ (page - 1)}) {
			if *b == nil {
				*b = bill{}
			}
			if (*b)[st].Map == nil {
				(*b)[st] = newRangeSet()
			}
			(*b)[st].Set(gap, struct{}{})
		}
	}
}

// lack returns the room for b, or nil if b is empty.
func (b bill) lack(reach room.Reach) *Lack {
	if b == nil {
		return nil
	}
	l := &Lack{Demand: room.Demand{For: room.ForBytes, Reach: reach}}
	for st, pages := range b {
		l.Memory = st.home.memory
		for run := range pages.Segments(st.buf.pagesWithin(st.buf.all())) {
			l.Less += run.Len()
		}
	}
	// Others may have paid for some of the pages meanwhile.
	l.Outdated = func() bool { return b.unpaid(false) < l.Less }
	l.Then = func(alloc.Block) error {
		l.Memory.Room.Refund(l.Less - b.unpaid(true))
		return nil
	}
	return l
}

// unpaid returns the bytes of b that are still not charged, and with pay set marks them as charged.
func (b bill) unpaid(pay bool) (n int64) {
	for st, pages := range b {
		st.mu.Lock()
		for run := range pages.Segments(st.buf.pagesWithin(st.buf.all())) {
			if st.homeEnded { // a Pin holds nothing that would keep it
				break
			}
			for gap := range st.charged.Gaps(run) {
				n += gap.Len()
			}
			if pay {
				st.charged.Set(run, struct{}{})
			}
		}
		st.mu.Unlock()
	}
	return n
}

// pagesLocked returns the room for the pages that q's leases may touch, unless all are charged. It
// fails if that could never fit, or if q has to queue for it.
func (q *Request) pagesLocked() (*Lack, error) {
	var b bill
	for _, p := range q.Parts {
		if p.mem.IsHost() && q.Purpose != ForLock {
			if err := p.State.touchLocked(p.Shape, &b); err != nil {
				return nil, err
			}
		}
	}
	l := b.lack(room.AnyVictim)
	if l == nil {
		q.pages = 0
		return nil, nil
	}
	l.Asker, q.pages = &q.Asker, l.Less
	return l, cmp.Or(q.feasibleLocked(l.Less), l.Memory.Room.Behind(l.Asker, l.Less))
}

// prepareCopiesLocked returns the room for the pages that ops write, unless all are charged. A copy
// waits for no lease, so only idle replicas may give way.
func (st *State) prepareCopiesLocked(ops []copyOp) (*Lack, error) {
	var b bill
	for i := 0; st.buf.Owned && !st.buf.OnDisk && i < len(ops); i++ {
		if c := &ops[i]; c.dst == &st.home || c.relayed() {
			if err := st.touchLocked(c.box.Shape(), &b); err != nil {
				return nil, err
			}
		}
	}
	return b.lack(room.IdleVictim), nil
}

// PrepareHome gives an owned buffer all its host bytes, and returns the room for those that are not charged.
func (st *State) PrepareHome() (*Lack, error) {
	st.mu.Lock()
	defer st.mu.Unlock()
	var b bill
	err := st.touchLocked(st.home.shape, &b)
	return b.lack(room.AnyVictim), err
}

// WholePages returns the part of mem, which is b's, that is the pages wholly within r.
func (b *Buffer) WholePages(mem []byte, r region.Range) []byte {
	r = b.pagesWithin(r)
	return unsafe.Slice(&mem[0], r.Hi)[r.Lo:] // the last page is mapped to its end
}

// pagesWithin returns the pages that have no byte of b outside r.
func (b *Buffer) pagesWithin(r region.Range) region.Range {
	page := b.Domain.Host.Info.Granularity
	if r.Hi == b.Size() {
		r.Hi += page - 1
	}
	lo := (r.Lo + page - 1) &^ (page - 1)
	return region.Range{Lo: lo, Hi: max(lo, r.Hi&^(page-1))}
}

// FreePages gives back what a home on the host takes for r, which the caller has locked for writing
// and is about to discard.
func (st *State) FreePages(r region.Range) {
	b := st.buf
	st.mu.Lock()
	defer st.mu.Unlock()
	// A driver goes on using the pages that it has pinned.
	if mem := b.Bytes(); mem != nil && b.IsMapped() && len(st.pinned) == 0 && !st.copiesPaused {
		hostmem.Release(b.WholePages(mem, r))
		st.unchargeLocked(b.pagesWithin(r))
	}
}

// EndPages refunds all the pages of a buffer that has ended.
func (st *State) EndPages() {
	st.mu.Lock()
	defer st.mu.Unlock()
	if st.buf.IsMapped() {
		st.unchargeLocked(st.buf.pagesWithin(st.buf.all()))
		st.rareLocked().homeEnded = true
	}
}

func (st *State) unchargeLocked(pages region.Range) {
	if st.charged.Map == nil || pages.Empty() {
		return
	}
	var n int64
	for run := range st.charged.Segments(pages) {
		n += run.Intersect(pages).Len()
	}
	st.charged.Delete(pages)
	st.home.memory.Room.Refund(n)
}
