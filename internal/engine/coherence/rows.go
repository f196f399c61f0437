package coherence

import (
	"math"
	"math/bits"
	"slices"

	"github.com/residency/residency/internal/box"
	"github.com/residency/residency/internal/engine/fault"
	"github.com/residency/residency/internal/engine/slots"
	"github.com/residency/residency/region"
)

// An access to rows is a view whose shape is a list, so it is locked, validated and copied as any other.
// What differs is where its bytes lie: in a table (rowtable.go), or in place in a range that has them all.
// This file has the access, and its grant.

// A rowList is the definition of a tracker.Rows.
type rowList struct {
	width   int64   // in bytes; immutable
	indexes []int32 // immutable

	// Guarded by st.mu.
	granted bool // see keepsGrantLocked
	seated  slots.Memo
}

// Rows returns the handle of some rows. It copies indexes.
func (b *Buffer) Rows(width int, indexes []int32) *Handle {
	both := &struct {
		h Handle
		v view
		r rowList
	}{}
	v, r := &both.v, &both.r
	both.h.buf, both.h.view, v.rows = b, v, r
	if v.err = b.checkRows(width, indexes); v.err != nil {
		return &both.h
	}
	r.width, r.indexes = int64(width)*b.Elem, slices.Clone(indexes)
	rows := box.Listed(r.indexes)
	v.shape = box.ShapeOfRows(r.width, rows, len(rows) < len(indexes))
	v.hash = int(b.Domain.turns.Add(1)) // it equals no other
	return &both.h
}

func (b *Buffer) checkRows(width int, indexes []int32) error {
	switch {
	case width < 1:
		return fault.New(fault.ErrRange, "rows of %d elements of buffer %q", width, b)
	case len(indexes) > region.MaxRuns:
		return fault.New(fault.ErrRange, "%d rows of buffer %q are past the limit of %d", len(indexes), b, region.MaxRuns)
	}
	count := uint32(min(b.Count/width, math.MaxInt32))
	for i, row := range indexes {
		if uint32(row) >= count {
			return fault.New(fault.ErrRange, "index %d is row %d of buffer %q, which has %d rows of %d elements", i, row, b, b.Count/width, width)
		}
	}
	return nil
}

// list returns nil unless h is of rows.
func (h *Handle) list() *rowList {
	if h == nil || h.view == nil {
		return nil
	}
	return h.view.rows
}

// Indexes returns how many indexes a has, if it is of rows.
func (a Access) Indexes() (n int, ofRows bool) {
	if l := a.src.list(); l != nil {
		return len(l.indexes), true
	}
	return 0, false
}

// A seating says where the rows of one grant lie. In a table it pins their slots, for the grant and
// for each of its pending leases.
type seating struct {
	// Immutable.
	slots []int32 // one for each index
	width int64
	first int64 // the row of slot zero, unless they are in a table
	count int32 // of the slots that a lease spans

	users int32 // guarded by st.mu
}

// seatLocked gives a new grant of p's rows its place.
func (g *Grant) seatLocked(p *Part) {
	l, r := p.src.list(), g.replica
	s := &seating{width: l.width, slots: l.indexes, users: 1}
	if t := r.rows(); t != nil {
		s.slots = t.Recall(l.indexes, &l.seated)
		t.Pin(s.slots, 1)
		// Some drivers make an object for each size of argument, so there are only a few sizes.
		highest := slices.Max(s.slots)
		highest |= 1<<max(0, bits.Len32(uint32(highest))-5) - 1
		s.count, g.offset = min(int32(t.Len()-1), highest)+1, r.start
	} else {
		s.first, _ = p.firstRowIn(r)
		s.count, g.offset = int32(p.Shape.Bounds().Hi/l.width-s.first), r.offsetOfLocked(s.first*l.width)
	}
	if s.first > 0 {
		s.slots = slices.Clone(s.slots)
		for i := range s.slots {
			s.slots[i] -= int32(s.first)
		}
	}
	g.packing = &packing{seating: s}
}

// firstRowIn returns the row that is slot zero if p's rows lie in place in r, which is a range. That is
// row zero of a home, so there each index is its own slot. Otherwise it is the nearest that is aligned.
func (p *Part) firstRowIn(r *Replica) (row int64, ok bool) {
	if r.storage == nil {
		return 0, true
	}
	width, align := p.src.list().width, p.mem.Info.Align
	if p.flags&Unaligned != 0 || !p.mem.IsDevice() {
		align = 1
	}
	lowest := p.Shape.Bounds().Lo / width
	for row = lowest; row > lowest-align && row*width >= r.shape.Bounds().Lo; row-- {
		if r.offsetOfLocked(row*width)&(align-1) == 0 {
			return row, true
		}
	}
	return 0, false
}

// useSeatsLocked counts one user of g's seating more, or one fewer.
func (g *Grant) useSeatsLocked(n int32) {
	if s := g.seating(); s != nil {
		if s.users += n; s.users == 0 && g.replica.rows() != nil {
			g.replica.rows().Pin(s.slots, -1)
		}
	}
}

// maxKeptRows is how many grants of rows a buffer keeps for hits. Each pins its slots, and has its lists.
const maxKeptRows = 16

// keepsGrantLocked reports whether the new grant of p should stay for hits. Most lists of rows are used
// once, as is a row that is appended, and their grants would only be in the way.
func (p *Part) keepsGrantLocked(g *Grant) bool {
	l, st := p.src.list(), p.State
	if l == nil {
		return !p.group.appends
	}
	if !l.granted {
		l.granted = true
		return false
	}
	if len(st.keptRows) == maxKeptRows {
		oldest := st.keptRows[0]
		st.unlistLocked(oldest)
		st.forgetIfUnusedLocked(oldest)
	}
	rare := st.rareLocked()
	rare.keptRows = append(rare.keptRows, g)
	return true
}

// Slots returns the slot of each index of a lease of rows, which must not be changed. For any other it returns nil.
func (l *Lease) Slots() []int32 {
	if !l.HasBytes() || l.g.seating() == nil {
		return nil
	}
	return l.g.seating().slots
}
