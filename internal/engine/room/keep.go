package room

import (
	"math"
	"slices"

	"github.com/residency/residency/internal/alloc"
)

// This file has the two ways to make room that come before an eviction. Replicas move, if the free room
// is enough but in pieces (alloc/move.go). And a table, which is a replica of many rows, shrinks if its
// stalest rows are older than what would be evicted.

// maxPlans is how many lists of moves, or tables to shrink, one demand gets. Other calls can spoil each, so with no limit it might never end.
const maxPlans = 8

// KeepsPlaces makes d go without moves and shrinking from now on. It follows the failure of one.
func (d *Demand) KeepsPlaces() { d.plans = maxPlans }

// rearranges reports whether d may have replicas move or shrink, which takes copies.
func (d *Demand) rearranges() bool { return d.Reach == AnyVictim && d.plans < maxPlans }

// movable reports whether a replica can move for d. Only a growth waits for commands, since its
// replica and the neighbours of that are seldom without any.
func (r *Room) movable(d *Demand) alloc.Movable {
	return func(owner any) bool {
		rep, ok := owner.(Replica)
		if !ok {
			return false
		}
		s := rep.Standing()
		if s.Pending && !s.Leased {
			r.Settle(rep)
			s = rep.Standing()
		}
		return !s.Kept && !s.Leased && !s.Evicting && !s.Doubtful && (!s.Busy || d.For == ForGrowth)
	}
}

// moving returns the choice of the moves that plan finds, or nil if there are none.
func (r *Room) moving(d *Demand, plan func(alloc.Movable) []alloc.Move) *Choice {
	r.BeginChange() // until the moves have been made, since their new blocks are neither free nor replicas
	moves := plan(r.movable(d))
	if moves == nil {
		r.EndChange(d.Asker, false)
		return nil
	}
	d.plans++
	return &Choice{Moves: moves}
}

// AddTable follows the Add of a replica whose Standing has a Tail.
func (r *Room) AddTable(rep Replica) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.tables = append(r.tables, rep)
	r.hasTables.Store(true)
}

func (r *Room) removeTableLocked(rep Replica) {
	if i := slices.Index(r.tables, rep); i >= 0 {
		r.tables = slices.Delete(r.tables, i, i+1)
		r.hasTables.Store(len(r.tables) > 0)
	}
}

// shrinking returns the choice of a table whose end makes room for the demand of s, or nil. s has run.
func (s *search) shrinking() *Choice {
	r, d := s.r, s.d
	need := r.Aligned(d.Block.Size+d.Block.MinHeadroom) + s.growth
	if !r.hasTables.Load() || !d.rearranges() || d.For != ForBlock && d.For != ForGrowth || d.Block.Placement > alloc.Snug || d.Refused {
		return nil
	}
	now, before, priority := r.Now(), uint64(math.MaxUint64), math.MaxInt
	switch {
	case s.scan.Done():
		before, priority = 0, s.priority
		for i := range s.taken {
			before = max(before, s.taken[i].Acquired)
		}
	case d.Cold.Before != 0: // twice as old, or two tables would pass room to and fro
		before, priority = now-min(now, 2*(now-d.Cold.Before)+1), d.Cold.Priority
	}
	r.mu.Lock()
	tables := slices.Clone(r.tables)
	r.mu.Unlock()
	var best *Choice
	for _, rep := range tables {
		t := rep.Tail()
		instead := s.scan.Done() && !slices.ContainsFunc(s.taken, func(v victim) bool { return v.Item == rep || v.Busy })
		if instead && r.stalled.Load() {
			t.Bytes, t.Free = t.Idle, min(t.Free, t.Idle)
		}
		choice := func(most int64) *Choice {
			c := &Choice{Table: rep, By: min(most, need+d.More), Slow: true}
			if c.By > t.Idle {
				c.Busy, c.PassedIdle = []Replica{rep}, instead
			}
			return c
		}
		switch {
		case rep == d.Grows:
		case t.Free >= need || d.For == ForGrowth && t.Free > 0: // for a growth, moves will join the pieces
			d.plans++
			return choice(t.Free)
		case t.Bytes >= need && t.ColdAt <= before && t.Priority <= priority:
			best, before = choice(t.Bytes), t.ColdAt
		}
	}
	if best != nil {
		d.plans++
	}
	return best
}

// A Tail is the end of a table's block, which it could give up with no lease ending.
type Tail struct {
	Bytes    int64
	Free     int64  // as many of those as it has in free slots
	Idle     int64  // and as many as no command uses
	ColdAt   uint64 // when the first rows that it would give up were last used; see Room.Now
	Priority int
}

// findGrowth is findRoom for a growth in place. Cold replicas make the bytes, and moves bring those beside it.
func (r *Room) findGrowth(d *Demand) *Choice {
	lack, possible := d.Growth.Lack()
	switch {
	case !possible || !d.rearranges():
		return nil
	case lack <= 0:
		return r.moving(d, d.Growth.Moves)
	case d.Cold.Before == 0:
		return nil
	}
	s := search{r: r, d: d, scan: r.Pool.Scan(alloc.Demand{More: d.Growth.Before + d.Growth.After}), growth: lack}
	if s.run(); s.scan.Done() && s.priority <= d.Cold.Priority {
		return s.choose()
	}
	s.scan = r.Pool.Scan(alloc.Demand{More: d.Growth.Before + d.Growth.After})
	return s.shrinking()
}

// Rehouse gives a replica the block that change makes of its own, for a move. Unlike Resize, it leaves its rank.
func (r *Room) Rehouse(rep Replica, change func(alloc.Block) alloc.Block) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.setBlockLocked(rep, change(rep.Slot().block))
}
