package coherence

import (
	"math"
	"slices"

	"github.com/residency/residency/internal/alloc"
	"github.com/residency/residency/internal/box"
	"github.com/residency/residency/internal/engine/ledger"
	"github.com/residency/residency/internal/engine/room"
	"github.com/residency/residency/internal/engine/slots"
	"github.com/residency/residency/region"
)

// A table is a replica whose block is equal slots, each of which can seat any row of one width. Its shape
// is the whole buffer, and only seated rows are valid in it. The room ranks it as one replica, and it
// evicts its rows by itself (seat.go). It grows while the room has older bytes, and shrinks when it has newer.

// A rowTable is what a table has beyond other replicas. It is guarded by st.mu.
type rowTable struct {
	slots.Table
	width int64 // immutable
	valid int64 // the replica's valid bytes, when last seen

	missed int // rows that it has ever seated
	askAt  int // the count of those at which it may next ask for room to grow
}

// A table takes at most all but one part in tableMargin of its room. The rest is for the dock, and for
// a caller that acquires something small while its rows are leased: TestASmallAcquireFitsBesideLeasedRows.
const tableMargin = 16

// rows returns nil unless r, which may be nil, is a table.
func (r *Replica) rows() *rowTable {
	if r == nil || r.storage == nil {
		return nil
	}
	return r.table
}

// extent returns the bytes that r has a place for at one time.
func (r *Replica) extent() int64 {
	if t := r.rows(); t != nil {
		return int64(t.Len()) * t.width
	}
	return r.shape.Size()
}

// newTableLocked plans a table of n slots.
func (st *State) newTableLocked(m *Memory, width int64, n int) *Replica {
	r := st.newReplicaLocked(m, st.home.shape, 0)
	r.unusual = &unusual{table: &rowTable{width: width}}
	r.table.Resize(n, nil, nil)
	return r
}

// mostSlots returns how many slots a table may have when it need not have any.
func (st *State) mostSlots(m *Memory, width int64) int {
	all := m.Room.Capacity()
	return int(min(st.buf.Size(), all-all/tableMargin, m.Info.MaxAlloc, math.MaxInt32*min(width, math.MaxInt32)) / width)
}

// tablesOnLocked appends the tables on m, or on every memory if m is nil.
func (st *State) tablesOnLocked(found []*Replica, m *Memory) []*Replica {
	for _, r := range st.tables {
		if m == nil || r.memory == m {
			found = append(found, r)
		}
	}
	return found
}

// even reports whether b is some of t's rows, or lies within one.
func (t *rowTable) even(b box.Box) bool {
	if b.Rows == 1 {
		return b.Lo%t.width+b.Width <= t.width
	}
	return b.List() != nil && b.Width == t.width
}

// cut divides b, which is one run, into boxes that lie evenly in t.
func (t *rowTable) cut(b box.Box) (boxes []box.Box) {
	r := b.Bounds()
	first, last := (r.Lo+t.width-1)/t.width, r.Hi/t.width
	if r.Lo < first*t.width {
		boxes = append(boxes, box.Row(region.Range{Lo: r.Lo, Hi: first * t.width}))
	}
	if first < last {
		rows := make([]int32, last-first)
		for i := range rows {
			rows[i] = int32(first) + int32(i)
		}
		boxes = append(boxes, box.OfRows(t.width, rows))
	}
	if last*t.width < r.Hi {
		boxes = append(boxes, box.Row(region.Range{Lo: last * t.width, Hi: r.Hi}))
	}
	return boxes
}

// rowsWithoutLocked returns those of some rows, in the same order, that have no byte whose set matches.
func (r *Replica) rowsWithoutLocked(rows []int32, match func(validSet) bool) (without []int32) {
	width := r.table.width
	var found []int32
	r.st.valid.Each(box.ShapeOfRows(width, box.Listed(rows), false), func(b box.Box, c validSet) bool {
		switch {
		case !match(c):
		case b.List() != nil && b.Width == width:
			found = append(found, b.List()...)
		default:
			for run := range b.Runs {
				for row := run.Lo / width; row*width < run.Hi; row++ {
					found = append(found, int32(row))
				}
			}
		}
		return true
	})
	if found = box.Listed(found); len(found) == 0 {
		return rows
	}
	for _, row := range rows {
		if _, ok := slices.BinarySearch(found, row); !ok {
			without = append(without, row)
		}
	}
	return without
}

// freeEmptySlotsLocked follows a change to the validity of b. Otherwise a row that has just been
// discarded would keep its slot while older ones were evicted: TestDiscardedRowsFreeTheirSlots.
func (r *Replica) freeEmptySlotsLocked(b box.Box) {
	t := r.table
	lost := r.totals.Valid < t.valid
	if t.valid = r.totals.Valid; !lost || r.phase == evicting {
		return
	}
	var rows []int32
	if b.List() != nil && b.Width == t.width {
		rows = t.Unpinned(b.List())
	} else {
		rows = t.UnpinnedWithin(b.Lo/t.width, (b.Bounds().Hi+t.width-1)/t.width)
	}
	t.Drop(r.rowsWithoutLocked(rows, func(c validSet) bool { return c.Has(r) }))
}

// evictRowsLocked frees the slots of some rows that are not pinned. If only r has some of their bytes, it
// returns the write-back that has to come first instead.
func (r *Replica) evictRowsLocked(rows []int32) *Need {
	st, s := r.st, box.ShapeOfRows(r.table.width, box.Listed(rows), false)
	if (!st.buf.purgedIn(r.memory) || st.retained.Any(s)) && st.valid.Any(s, r.wouldLose) {
		n := r.writeBack(false)
		n.shape = s
		return &n
	}
	r.table.Drop(rows)
	st.changeLocked(s, func(c validSet) validSet { return c.Without(r, purged) })
	r.count.Add(ledger.Evictions, int64(len(rows)))
	return nil
}

// dropIdleGrantsLocked takes the pins of the grants that are kept for hits off r's slots.
func (r *Replica) dropIdleGrantsLocked(now uint64) {
	for _, g := range slices.Clone(r.st.keptRows) {
		if g.replica == r && !g.shut() {
			r.table.Use(g.seating().slots, now) // it may have had hits until now
			r.st.removeGrantLocked(g)
		}
	}
}

// Tail implements room.Replica.
func (r *Replica) Tail() (tail room.Tail) {
	st, t := r.st, r.table // which never changes in a table
	st.mu.Lock()
	defer st.mu.Unlock()
	if !r.shrinksLocked() {
		return tail
	}
	past := func(n int) int64 { return r.cost() - r.memory.Room.Aligned(int64(n)*t.width) }
	tail.Bytes, tail.Priority = past(r.leasedSlotsLocked()), st.priority
	tail.Free, tail.Idle = min(tail.Bytes, past(t.Seated())), min(tail.Bytes, past(r.pendingSlotsLocked()))
	tail.ColdAt = t.ColdAt(r.memory.Room.Now())
	return tail
}

// shrinksLocked reports whether r could give up the end of its block.
func (r *Replica) shrinksLocked() bool {
	return r.phase == live && r.block().Shrinks() && !r.inDoubtLocked()
}

// pendingSlotsLocked returns how many slots r has to keep until its pending leases have settled.
func (r *Replica) pendingSlotsLocked() (n int) {
	for i := 0; r.pending != nil && i < len(r.pending.records) && n < r.table.Len(); i++ {
		if u := r.pending.records[i]; !u.settled {
			n = max(n, int(u.g.seating().count))
		}
	}
	return n
}

// leasedSlotsLocked returns how many slots r has to keep for its leases, and at least one.
func (r *Replica) leasedSlotsLocked() int {
	n := int32(1)
	for _, g := range r.grants {
		if g.leased() {
			n = max(n, g.seating().count)
		}
	}
	return int(n)
}

// resizeTableLocked gives r the block that resize makes, and n slots. from and to are for slots.Table.Resize.
func (r *Replica) resizeTableLocked(block func(alloc.Block) alloc.Block, n int, from, to []int32) {
	r.memory.Room.Resize(r, block)
	r.table.Resize(n, from, to)
	r.exact, r.lasting = r.block().Exact(), false
}
