package coherence

import (
	"github.com/residency/residency/internal/alloc"
	"github.com/residency/residency/internal/engine/copier"
	"github.com/residency/residency/internal/transfer"
)

// A Shrinking gives the end of a table's block back. It evicts the stalest rows, wherever they lie, and moves
// the others out of the end. Its goroutine calls Step until that returns nothing, makes the Copy, and calls End.
// Meanwhile the table is moving. The leases that it has go on, since their slots stay.
type Shrinking struct {
	Copy *copier.Copy // nil if no row has to move

	r     *Replica
	slots int // that stay
	guard *move
	need  *Need // the latest write-back
}

// A table gives at least one part in so many, since each time costs a pass over all its slots.
const shrinkShare = 32

// Shrink begins to take some bytes from a table. It returns nil if leases are in the way.
func (r *Replica) Shrink(bytes int64) *Shrinking {
	st, t, in := r.st, r.table, r.memory.Room
	st.mu.Lock()
	defer st.mu.Unlock()
	if !r.shrinksLocked() || st.usable(r.memory) != nil {
		return nil
	}
	r.dropIdleGrantsLocked(in.Now())
	most, least := int((r.cost()-in.Aligned(bytes))/t.width), r.leasedSlotsLocked()
	if most < least {
		return nil
	}
	in.BeginChange()
	r.phase = moving
	n := min(most, t.Len()-t.Len()/shrinkShare)
	if most >= t.Seated() { // no row has to go
		n = max(n, t.Seated())
	}
	if pending := r.pendingSlotsLocked(); most >= pending { // nothing has to be waited for
		n = max(n, pending)
	}
	return &Shrinking{r: r, slots: max(least, n)}
}

// Step may return something to wait for, or a write-back to meet, before the next step.
func (s *Shrinking) Step() (*Obstacle, *Need, error) {
	r, t := s.r, s.r.table
	r.st.mu.Lock()
	defer r.st.mu.Unlock()
	excess := max(0, t.Seated()-s.slots)
	victims := t.Stalest(excess, r.memory.Room.Now())
	switch o := r.unpinningLocked(); {
	case s.need != nil && s.need.gaveUp:
		return nil, nil, ErrInUse
	case len(victims) == excess && !t.PinnedFrom(s.slots):
	case o != nil && !r.inDoubtLocked():
		return o, nil, nil
	default:
		return nil, nil, ErrInUse
	}
	if excess > 0 {
		if s.need = r.evictRowsLocked(victims); s.need != nil {
			return nil, s.need, nil
		}
	}
	s.guard = r.guardLocked()
	if from, to := t.Moves(s.slots); from != nil {
		rows := &transfer.Rows{Width: t.width, Dst: transfer.List{Origin: r.start, Rows: to}, Src: transfer.List{Origin: r.start, Rows: from}}
		s.Copy = &copier.Copy{From: r, To: r, Rect: transfer.Rect{Width: t.width, Rows: int64(len(from))}, Rows: rows}
	}
	return nil, nil, nil
}

// End takes the error of a step or of the copy. With one, the table keeps its size.
func (s *Shrinking) End(err error) {
	r := s.r
	r.st.mu.Lock()
	defer r.st.mu.Unlock()
	if err == nil {
		var moved transfer.Rows
		if s.Copy != nil {
			moved = *s.Copy.Rows
		}
		r.resizeTableLocked(func(b alloc.Block) alloc.Block { return b.Part(0, int64(s.slots)*r.table.width) }, s.slots, moved.Src.Rows, moved.Dst.Rows)
		r.table.askAt = r.table.missed + s.slots/4
	}
	r.reviveLocked()
	if s.guard != nil {
		s.guard.publishLocked()
	}
	r.memory.Room.EndChange(nil, true)
}
