package coherence

import (
	"errors"
	"slices"

	"github.com/residency/residency/internal/alloc"
	"github.com/residency/residency/internal/box"
	"github.com/residency/residency/internal/engine/room"
	"github.com/residency/residency/region"
)

// This file finds slots for the rows of a group. It takes the first of these that will do:
//
//  1. Free slots of the largest table.
//  2. More slots, for which the table grows in place, or moves, or a larger one takes over.
//  3. The slots of the stalest rows that nothing pins.
//  4. A new table of just those rows, which gets its room as any replica does.

// A seatSearch is how far a group of rows has come, over the attempts of its request.
type seatSearch struct {
	missing   []int32    // rows with no slot, at this attempt
	now       uint64     // when it was granted
	cleanOnly bool       // a write-back has failed
	refused   []*Replica // tables that cannot seat it
}

// errRefused makes an attempt choose another table.
var errRefused = errors.New("tracker: the table cannot seat the rows")

// A Delay is the result of an attempt that needs slots which are about to be free. It has an obstacle to wait for,
// or else a write-back to meet, which Met has to follow.
type Delay struct {
	Table     *Replica
	Obstacle  *Obstacle
	WriteBack *Need
	search    *seatSearch
}

func (*Delay) Error() string { return "tracker: the slots for some rows are not free yet" }

// Met takes the result of the write-back.
func (d *Delay) Met(err error) {
	d.search.cleanOnly = d.search.cleanOnly || err != nil || d.WriteBack.gaveUp
}

// joinRows merges the groups of those among parts, which are of one buffer, that would share a table.
// Otherwise each would count on the same free slots.
func joinRows(parts []*Part) {
	var firsts []*Part
	for _, p := range parts {
		l := p.src.list()
		if l == nil || p.mem == p.State.home.memory {
			continue
		}
		if i := slices.IndexFunc(firsts, func(o *Part) bool { return o.mem == p.mem && o.src.list().width == l.width }); i >= 0 {
			p.group.merge(firsts[i].group)
		} else {
			firsts = append(firsts, p)
		}
	}
}

// layRows gives g the shape of all its rows, and reports true, if it has nothing but rows of one width.
func (g *group) layRows() bool {
	first := g.first().src.list()
	if first == nil || slices.ContainsFunc(g.parts, func(p *Part) bool { return p.src.list() == nil || p.src.list().width != first.width }) {
		return false
	}
	if g.shape, g.seats = g.first().Shape, new(seatSearch); len(g.parts) > 1 {
		var all []int32
		for _, p := range g.parts {
			_, rows := box.RowsOf(p.Shape)
			all = append(all, rows...)
		}
		g.shape = box.ShapeOfRows(first.width, box.Listed(all), false)
	}
	return true
}

// rowsLieIn reports whether the rows of g could lie in place in r, which covers them.
func (g *group) rowsLieIn(r *Replica) bool {
	return !slices.ContainsFunc(g.parts, func(p *Part) bool {
		if p.src.list() == nil {
			return false
		}
		_, ok := p.firstRowIn(r)
		return !ok || !r.shape.IsContiguous()
	})
}

// chooseTableLocked returns the largest table that may seat g, or nil.
func (g *group) chooseTableLocked() (best *Replica) {
	p := g.first()
	for _, r := range p.State.tables {
		switch {
		case r.memory != p.mem || r.table.width != p.src.list().width || r.phase > live || slices.Contains(g.seats.refused, r):
		case p.q.Exact && (r.size() != g.size() || r.phase == live && !r.exact):
		case r.awaited && !p.mem.Room.MayUse(&p.q.Asker, r):
		case best == nil || r.extent() > best.extent():
			best = r
		}
	}
	return best
}

// planTableLocked plans a table for g's rows. It has headroom for only a small part of the room at first, so that a
// few rows of a large buffer do not take all the budget from the driver.
func (g *group) planTableLocked() *Replica {
	const firstShare = 32
	p := g.first()
	width, rows := box.RowsOf(g.shape)
	most := int64(p.State.mostSlots(p.mem, width)) * width
	if g.growth = nil; !p.q.Exact && !g.passes && most > g.size() {
		g.growth = &growth{headroom: min(most-g.size(), max(g.size(), p.mem.Room.Capacity()/firstShare)), final: most}
	}
	return p.State.newTableLocked(p.mem, width, len(rows))
}

// readyTablesLocked frees enough slots for each group that lies in a table, or says why not.
func (q *Request) readyTablesLocked() error {
	for _, g := range q.groups {
		if g.replica.rows() == nil {
			continue
		}
		err := g.readyTableLocked()
		if errors.Is(err, errRefused) {
			g.seats.refused = append(g.seats.refused, g.replica)
			g.unrefLocked()
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (g *group) readyTableLocked() error {
	r, t, q := g.replica, g.replica.table, g.first().q
	if r.phase != live {
		return q.conflictLocked(g.first(), r, false)
	}
	_, rows := box.RowsOf(g.shape)
	g.seats.missing = nil
	if l := g.first().src.list(); len(g.parts) > 1 || t.Recall(l.indexes, &l.seated) == nil {
		g.seats.missing = t.Missing(rows)
	}
	missing := len(g.seats.missing)
	if missing <= t.Free() {
		return nil
	}
	if err := q.feasibleLocked(0); err != nil {
		return err
	}
	if lack := g.enlargeLocked(t.Seated() + missing); lack != nil {
		return lack
	}
	switch {
	case missing <= t.Free():
		return nil
	case len(rows) > t.Len():
		return errRefused
	}
	q.Evicted = true
	victims := g.victimsLocked(missing - t.Free())
	if len(victims) < missing-t.Free() {
		if o := r.unpinningLocked(); o != nil && !r.inDoubtLocked() && !g.seats.cleanOnly {
			return &Delay{Table: r, Obstacle: o}
		}
		return errRefused
	}
	if n := r.evictRowsLocked(victims); n != nil {
		return &Delay{Table: r, WriteBack: n, search: g.seats}
	}
	return nil
}

// victimsLocked returns up to n rows of g's table that g does not need.
func (g *group) victimsLocked(n int) []int32 {
	r, t, now := g.replica, g.replica.table, g.replica.memory.Room.Now()
	r.dropIdleGrantsLocked(now)
	_, rows := box.RowsOf(g.shape)
	own := t.FindAll(rows)
	t.Pin(own, 1)
	defer t.Pin(own, -1)
	for look := n; ; look *= 2 {
		stalest := t.Stalest(look, now)
		if victims := g.evictableLocked(stalest); len(victims) >= n || len(stalest) < look {
			return victims[:min(n, len(victims))]
		}
	}
}

// evictableLocked leaves out those of some rows whose write-back would fail, or might wait for an event that
// is not certain to end. That event may be waiting for g.
func (g *group) evictableLocked(rows []int32) []int32 {
	r := g.replica
	if g.seats.cleanOnly {
		rows = r.rowsWithoutLocked(rows, r.wouldLose)
	} else if width := r.table.width; r.inDoubtLocked() {
		rows = slices.DeleteFunc(slices.Clone(rows), func(row int32) bool {
			return r.st.awaitsWriteLocked(region.Contiguous(region.Range{Lo: int64(row) * width, Hi: int64(row+1) * width}))
		})
	}
	return rows
}

// refreshRowsLocked makes the rows that q has in tables the last to go, since a table may shrink for q's new replicas.
func (q *Request) refreshRowsLocked() {
	for _, g := range q.groups {
		if t := g.replica.rows(); t != nil && !g.planned {
			t.Refresh(g.slotsLocked(), g.replica.memory.Room.Now())
		}
	}
}

// slotsLocked returns the slot of each of g's rows in its table, or slots.None. It must not be changed.
func (g *group) slotsLocked() []int32 {
	t := g.replica.table
	if l := g.first().src.list(); len(g.parts) == 1 {
		if all := t.Recall(l.indexes, &l.seated); all != nil {
			return all
		}
	}
	_, rows := box.RowsOf(g.shape)
	return t.FindAll(rows)
}

// unpinningLocked returns the next thing that will take pins off r's slots by itself, or nil.
func (r *Replica) unpinningLocked() *Obstacle {
	switch {
	case r.pending != nil:
		return r.st.behindLocked(r.pending.records[:1])
	case r.moves > 0:
		return r.st.untilLocked(r, "a copy")
	}
	return nil
}

// enlargeLocked gives g's table more slots, so that it could seat a number of rows, as far as the room beside
// it is free. If that is too little, it may return a way to make more.
func (g *group) enlargeLocked(rows int) *Lack {
	p, r, t := g.first(), g.replica, g.replica.table
	in, had, most := r.memory.Room, t.Len(), r.st.mostSlots(r.memory, t.width)
	if p.q.Exact || had >= most || in.Behind(&p.q.Asker, 0) != nil {
		return nil
	}
	// Each step costs a pass over all slots, so it is a part of their number.
	want, least := min(most, max(rows, had+had/4)), min(most, had+had/16+1)
	_, slack := r.block().Slack()
	if n := min(want, int((r.cost()+slack)/t.width)); n >= least {
		if block, ok := r.memory.Room.Extend(r, 0, int64(n)*t.width); ok {
			r.resizeTableLocked(func(alloc.Block) alloc.Block { return block }, n, nil, nil)
			return g.enlargeIfShortLocked(rows)
		}
	}
	if t.missed < t.askAt && g.shape.Size() <= r.extent() || g.asked == 2 || p.q.Purpose != ForLease {
		return nil
	}
	cold := room.Cold{Before: t.ColdAt(in.Now()), Priority: r.st.priority}
	if g.asked++; g.asked == 1 {
		want = min(want, max(least, rows, int((r.cost()+in.Unused())/t.width)))
		lack := r.wayLocked(0, int64(want)*t.width-r.cost())
		lack.Cold = cold
		return lack
	}
	t.askAt = t.missed + had/4
	n := min(most, max(rows, 2*had))
	if free := int(in.Unused() / t.width); free >= want { // so that nothing is evicted
		n = min(n, free)
	}
	return r.largerLocked(n, cold)
}

func (g *group) enlargeIfShortLocked(rows int) *Lack {
	if rows <= g.replica.table.Len() {
		return nil
	}
	return g.enlargeLocked(rows)
}

// largerLocked returns the room for a table of n slots. r moves there, unless it is leased. Then a new table takes over,
// to which the rows move as they are used, until r is cold and is evicted.
func (r *Replica) largerLocked(n int, cold room.Cold) *Lack {
	// Past half of the room, the two would not fit side by side. Losing r's rows is worth it once they have been replaced so often.
	const turnovers = 4
	st, t := r.st, r.table
	size, final := int64(n)*t.width, int64(st.mostSlots(r.memory, t.width))*t.width
	if n < t.Len()+t.Len()/4 && size > r.memory.Room.Unused() { // too little to evict anything for
		return nil
	}
	lack := r.elsewhereLocked(size, 0, final)
	if lack == nil {
		lack = st.extraReplicaLocked(r.memory, size, func() *Replica { return st.newTableLocked(r.memory, t.width, n) }, (*Replica).unrefLocked)
	}
	if lack != nil {
		lack.Block.Headroom, lack.Block.Final, lack.Cold = final-size, final, cold
		lack.Spare, lack.Grows, lack.MayEvictGrower = true, r, t.missed >= turnovers*t.Len()
	}
	return lack
}

// seatLocked gives each row of g a slot, once its table is ready.
func (g *group) seatLocked() {
	g.seats.now = g.replica.memory.Room.Now()
	t, missing := g.replica.table, g.seats.missing
	if _, rows := box.RowsOf(g.shape); g.replica.st.buf.Guard != nil { // its claim frees the slots of rows that another process wrote
		missing = t.Missing(rows)
	}
	t.Seat(missing, g.seats.now)
	t.missed += len(missing)
}
