// Package slots says which row of a buffer each slot of a table is for, and which rows to give up
// first. It knows nothing of their bytes, takes no lock, and costs 20 bytes a slot.
//
// A slot is free, or it seats one row. A lease or a copy pins it, and then it keeps its row.
package slots

import (
	"math/bits"
	"slices"
)

// None stands for the slot of a row that is not seated, and for the row of a free slot.
const None int32 = -1

// A Table is some slots. The zero Table has none.
type Table struct {
	slots  []slot
	index  []int32 // open-addressed by row: one more than its slot, or zero
	seated int
	free   int32 // the first of a list through slot.used, if seated is less than all

	epoch   *epoch   // nil until Recall needs it
	victims []victim // the next few, the stalest last
}

type slot struct {
	row  int32
	used uint32 // when its row was last used; in a free slot, the next free one
	pins uint32 // above useBits; in those, how often the row has been used again
}

const (
	useBits = 2
	onePin  = 1 << useBits
)

func (s *slot) pinned() bool { return s.pins >= onePin }

// Len returns the number of slots.
func (t *Table) Len() int { return len(t.slots) }

// Seated returns how many have a row.
func (t *Table) Seated() int { return t.seated }

// Free returns how many do not.
func (t *Table) Free() int { return len(t.slots) - t.seated }

// home returns where in t.index the search for a row starts.
func (t *Table) home(row int32) int {
	at, _ := bits.Mul64(uint64(row)*0x9e3779b97f4a7c15, uint64(len(t.index)))
	return int(at)
}

func (t *Table) after(at int) int {
	if at++; at == len(t.index) {
		return 0
	}
	return at
}

// place returns where a row is in t.index, or else where it would go.
func (t *Table) place(row int32) int {
	at := t.home(row)
	for t.index[at] != 0 && t.slots[t.index[at]-1].row != row {
		at = t.after(at)
	}
	return at
}

// Find returns the slot of a row, or None.
func (t *Table) Find(row int32) int32 { return t.index[t.place(row)] - 1 }

// FindAll returns the slot of each row.
func (t *Table) FindAll(rows []int32) []int32 {
	found := make([]int32, len(rows))
	for lo := 0; lo < len(rows); lo += batch {
		t.findBatch(found[lo:], rows[lo:min(lo+batch, len(rows))])
	}
	return found
}

const batch = 256

// findBatch is Find for each row, three times as fast. Its loops have no branch that depends on a load, so the
// processor waits for many of those at once.
func (t *Table) findBatch(found, rows []int32) {
	var places [batch]int
	var open [batch]uint8 // the rows that have met another's slot so far
	for i, row := range rows {
		places[i], open[i] = t.home(row), uint8(i)
	}
	for n := len(rows); n > 0; {
		for _, i := range open[:n] {
			found[i] = t.index[places[i]] - 1
		}
		left := 0
		for _, i := range open[:n] {
			slot := found[i]
			differs := uint32(t.slots[max(slot, 0)].row^rows[i]) &^ uint32(slot>>31)
			places[i], open[left&(batch-1)] = t.after(places[i]), i
			left += int((differs | -differs) >> 31)
		}
		n = left
	}
}

// A Memo has the slots of one list of rows, for as long as those stay where they are. A task would otherwise
// look each up several times. The zero Memo has nothing.
type Memo struct {
	epoch *epoch
	slots []int32
}

// An epoch of a table lasts until a row leaves its slot.
type epoch struct{ _ byte }

// Recall returns FindAll of the rows that memo is for, or nil if one is not seated. The result must not be changed.
func (t *Table) Recall(rows []int32, memo *Memo) []int32 {
	if t.epoch == nil {
		t.epoch = new(epoch)
	}
	if memo.epoch != t.epoch {
		if t.Find(rows[0]) == None || t.Find(rows[len(rows)/2]) == None { // which spares a miss the search
			return nil
		}
		found := t.FindAll(rows)
		if slices.Contains(found, None) {
			return nil
		}
		*memo = Memo{t.epoch, found}
	}
	return memo.slots
}

// Missing returns those of rows that are not seated. That may be the slice itself.
func (t *Table) Missing(rows []int32) []int32 {
	if t.seated == 0 {
		return rows
	}
	missing, n := t.FindAll(rows), 0
	for i, slot := range missing {
		missing[n] = rows[i]
		n += int(uint32(slot) >> 31)
	}
	return missing[:n]
}

// Seat gives a slot to each of rows, which have none, and there have to be enough. They are taken in order, so rows
// that arrive in a new table are one run.
func (t *Table) Seat(rows []int32, now uint64) {
	for _, row := range rows {
		at, i := t.home(row), t.free
		for t.index[at] != 0 {
			at = t.after(at)
		}
		t.free, t.index[at] = int32(t.slots[i].used), i+1
		t.slots[i] = slot{row: row, used: uint32(now)}
	}
	t.seated += len(rows)
}

// Use notes a use of some slots.
func (t *Table) Use(slots []int32, now uint64) {
	for _, i := range slots {
		s := &t.slots[i]
		if s.used != uint32(now) && s.pins%onePin < onePin-1 {
			s.pins++
		}
		s.used = uint32(now)
	}
}

// Refresh makes some slots as recent as a use would, but no more popular. It skips None.
func (t *Table) Refresh(slots []int32, now uint64) {
	for _, i := range slots {
		if i != None {
			t.slots[i].used = uint32(now)
		}
	}
}

// Pin adds n pins to each of some slots, or takes them off if n is negative. It skips None.
func (t *Table) Pin(slots []int32, n int32) {
	for _, i := range slots {
		if i != None {
			t.slots[i].pins += uint32(n * onePin)
		}
	}
}

// Drop frees the slots of some rows, which are seated and not pinned.
func (t *Table) Drop(rows []int32) {
	for _, row := range rows {
		t.epoch = nil
		hole := t.place(row)
		i := t.index[hole] - 1
		// Later entries move up into the hole, or a search for them would end there.
		for at := t.after(hole); t.index[at] != 0; at = t.after(at) {
			home := t.home(t.slots[t.index[at]-1].row)
			if uint(hole-home) < uint(at-home) { // going round from home, the hole comes first
				t.index[hole], hole = t.index[at], at
			}
		}
		t.index[hole], t.slots[i], t.free, t.seated = 0, slot{row: None, used: uint32(t.free)}, i, t.seated-1
	}
}

// Unpinned returns those of rows that are seated and not pinned.
func (t *Table) Unpinned(rows []int32) (found []int32) {
	for i, slot := range t.FindAll(rows) {
		if slot != None && !t.slots[slot].pinned() {
			found = append(found, rows[i])
		}
	}
	return found
}

// UnpinnedWithin is Unpinned for the rows from lo up to hi, in any order.
func (t *Table) UnpinnedWithin(lo, hi int64) (found []int32) {
	if hi-lo < int64(len(t.slots)) {
		for row := lo; row < hi && row == int64(int32(row)); row++ {
			found = append(found, int32(row))
		}
		return t.Unpinned(found)
	}
	for _, s := range t.slots {
		if lo <= int64(s.row) && int64(s.row) < hi && !s.pinned() {
			found = append(found, s.row)
		}
	}
	return found
}

// PinnedFrom reports whether a slot from n on is pinned.
func (t *Table) PinnedFrom(n int) bool {
	return slices.ContainsFunc(t.slots[n:], func(s slot) bool { return s.pinned() })
}

// Moves returns the slots from n on that have a row, and a free slot below n for each.
func (t *Table) Moves(n int) (from, to []int32) {
	for i, low := n, 0; i < len(t.slots); i++ {
		if t.slots[i].row == None {
			continue
		}
		for t.slots[low].row != None {
			low++
		}
		from, to, low = append(from, int32(i)), append(to, int32(low)), low+1
	}
	return from, to
}

// Resize gives t n slots, which is at least one. To shrink, it takes the result of Moves, since which rows
// may only have been dropped.
func (t *Table) Resize(n int, from, to []int32) {
	for i := range from {
		t.slots[to[i]] = t.slots[from[i]]
	}
	old := t.slots
	t.slots, t.index, t.victims, t.epoch = make([]slot, n), make([]int32, 2*n), nil, nil
	for i := copy(t.slots, old); i < n; i++ {
		t.slots[i].row = None
	}
	for i := n - 1; i >= 0; i-- {
		if s := &t.slots[i]; s.row == None {
			s.used, t.free = uint32(t.free), int32(i)
		} else {
			t.index[t.place(s.row)] = int32(i + 1)
		}
	}
}
