package slots

import (
	"math"
	"slices"
)

// The stalest row goes first. Its staleness is how long it has been idle, halved for each time that
// it has been used again, up to three. So a few popular rows outlast a stream of others, which plain LRU
// would not have them do: TestZipfLookupsMoveNoMoreThanLRU in package tracker.
//
// A list in that order would double the cost of a slot and of a use. So a pass over all slots finds the
// next few victims, and each of those counts only if it has not been used since.

type victim struct {
	slot int32
	used uint32
}

// One pass finds at least one part in passShare of the slots, which keeps its cost for each victim constant.
const passShare = 16

func (t *Table) stands(v victim) bool {
	s := &t.slots[v.slot]
	return s.row != None && s.used == v.used && !s.pinned()
}

// Stalest returns the n rows to give up first, in that order. It returns fewer if the others are pinned.
func (t *Table) Stalest(n int, now uint64) []int32 {
	rows := t.next(n)
	if len(rows) < n {
		t.findVictims(max(n, len(t.slots)/passShare), uint32(now))
		rows = t.next(n)
	}
	return rows
}

// next returns up to n of the victims that still stand, and forgets those among them that do not.
func (t *Table) next(n int) (rows []int32) {
	all := t.victims
	from, to := len(all), len(all)
	for from > 0 && len(rows) < n {
		if from--; t.stands(all[from]) {
			rows, to = append(rows, t.slots[all[from].slot].row), to-1
			all[to] = all[from]
		}
	}
	t.victims = slices.Delete(all, from, to)
	return rows
}

// ColdAt returns when the stalest row was last used, or now if all are pinned.
func (t *Table) ColdAt(now uint64) uint64 {
	rows := t.Stalest(1, now)
	if len(rows) == 0 {
		return now
	}
	return now - min(now-1, uint64(uint32(now)-t.slots[t.Find(rows[0])].used))
}

// The classes of staleness are those of a float with five bits of precision.
const (
	precision = 5
	classes   = 36 << precision
)

func (s *slot) class(now uint32) int {
	staleness := float32(now-s.used) + 1
	exponent := 127 - (onePin - 1) + s.pins%onePin
	return int(math.Float32bits(staleness)>>(23-precision) - exponent<<precision)
}

// findVictims sorts the n stalest slots by counting, which needs no memory for the others.
func (t *Table) findVictims(n int, now uint32) {
	var counts [classes]int
	for i := range t.slots {
		if s := &t.slots[i]; s.row != None && !s.pinned() {
			counts[s.class(now)]++
		}
	}
	// The victims of class c go from ends[c]-counts[c] up to ends[c].
	var ends [classes]int
	total := 0
	for c := classes - 1; c >= 0; c-- {
		counts[c] = min(counts[c], n-total)
		total += counts[c]
	}
	for c, end := 0, 0; c < classes; c++ {
		end += counts[c]
		ends[c] = end
	}
	t.victims = make([]victim, total)
	for i := range t.slots {
		if s := &t.slots[i]; s.row != None && !s.pinned() && counts[s.class(now)] > 0 {
			c := s.class(now)
			t.victims[ends[c]-1], ends[c], counts[c] = victim{int32(i), s.used}, ends[c]-1, counts[c]-1
		}
	}
}
