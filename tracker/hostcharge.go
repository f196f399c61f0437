package tracker

import (
	"context"
	"errors"

	"github.com/residency/residency/internal/alloc"
	"github.com/residency/residency/internal/box"
	"github.com/residency/residency/region"
)

// The host's budget is charged for the pages of a home before a lease or a copy can touch them.

// A bill is pages that are not charged yet, by buffer. It is paid whole or not at all.
type bill map[*state]rangeSet

// paysForPages reports whether the host's budget is charged for b's home.
func (b *buffer) paysForPages() bool { return b.owned && !b.onDisk && b.t.hostBudgeted }

// add adds the pages of s that are not charged. It makes the bill if there are any.
func (b *bill) add(st *state, s region.Shape) {
	page := st.home.memory.info.Granularity
	st.mu.Lock()
	defer st.mu.Unlock()
	if st.charged.Map == nil {
		st.rareLocked().charged = newRangeSet()
	}
	box.Each(s, func(rows box.Box) bool {
		if rows.Pitch-rows.Width < 2*page { // then rows share pages, or nearly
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
		return true
	})
}

func (b bill) total() (n int64) {
	for st, pages := range b {
		for run := range pages.Segments(st.buf.pagesWithin(st.buf.all())) {
			n += run.Len()
		}
	}
	return n
}

// settle marks b's pages as charged, for which the caller has reserved paid bytes of host. It
// refunds what is left, as others may have charged some meanwhile.
func (b bill) settle(host *Memory, paid int64) {
	for st, pages := range b {
		st.mu.Lock()
		for run := range pages.Segments(st.buf.pagesWithin(st.buf.all())) {
			if st.homeEnded { // a Pin holds nothing that would keep it
				break
			}
			for gap := range st.charged.Gaps(run) {
				paid -= gap.Len()
			}
			st.charged.Set(run, struct{}{})
		}
		st.mu.Unlock()
	}
	host.refund(paid)
}

// A lackOfPages ends an attempt at a request, which must not wait for room while it has leases.
type lackOfPages struct{ bytes int64 }

func (*lackOfPages) Error() string { return ErrOutOfMemory.Error() }

// chargeHost charges the budget for the pages that q's leases may touch. It may return a
// *lackOfPages.
func (q *request) chargeHost() error {
	t := q.t
	if !t.hostBudgeted || q.purpose == forLock || q.bill() == nil {
		return nil
	}
	// One at a time, or readers of the same pages would each need room for them.
	select {
	case t.charging <- struct{}{}:
		defer func() { <-t.charging }()
	case <-q.ctx.Done():
		return &WaitError{For: "room on the host", Err: q.ctx.Err()}
	}
	b := q.bill()
	n := b.total()
	if n > q.prepaid {
		if err := t.host.reserveNow(n - q.prepaid); errors.Is(err, ErrOutOfMemory) {
			return &lackOfPages{n}
		} else if err != nil {
			return err
		}
	}
	b.settle(t.host, max(n, q.prepaid))
	q.prepaid = 0
	return nil
}

func (q *request) bill() (b bill) {
	for _, p := range q.parts {
		if p.mem.isHost() && p.st.buf.paysForPages() {
			b.add(p.st, p.shape)
		}
	}
	return b
}

// prepareFor makes sure that a copy can write to the rows of r. The caller holds no lock.
func (r *replica) prepareFor(rows box.Box) error {
	if r.storage != nil || !r.st.buf.owned || r.st.buf.onDisk {
		return nil
	}
	s, _ := region.Strided(rows.Lo, rows.Width, region.Dim{Count: rows.Rows, Stride: rows.Pitch}) // every box is a shape
	return r.st.prepareHome(s, r.memory.reserveNow)
}

// prepareHome gives an owned buffer its host bytes, and charges the pages of s with reserve.
func (st *state) prepareHome(s region.Shape, reserve func(int64) error) error {
	if err := st.buf.needBytes(); err != nil || !st.buf.paysForPages() {
		return err
	}
	var b bill
	if b.add(st, s); b == nil {
		return nil
	}
	n := b.total()
	if err := reserve(n); err != nil {
		return err
	}
	b.settle(st.home.memory, n)
	return nil
}

// reserveNow is reserve for a caller that has a lease or a move. It evicts only what is idle.
func (m *Memory) reserveNow(n int64) error {
	defer m.queue.WakeAll() // some may never fit now
	err := m.withIdleRoom(context.Background(), alloc.Demand{Less: n}, anyIdle, func() error {
		err := m.pool.Reserve(context.Background(), n)
		if err == nil {
			m.reserved.Add(n)
		}
		return err
	})
	if errors.As(err, new(*alloc.FullError)) {
		return m.outOfMemory(n, nil)
	}
	return err
}
