package engine

import (
	"cmp"
	"context"

	"github.com/residency/residency/internal/alloc"
	"github.com/residency/residency/internal/engine/coherence"
	"github.com/residency/residency/internal/engine/copier"
	"github.com/residency/residency/internal/engine/event"
	"github.com/residency/residency/internal/engine/fault"
	"github.com/residency/residency/internal/engine/room"
)

// rearrange makes the moves of c, or shrinks its table. A failure is no error, since d can still evict: the
// only one is the end of ctx.
func (m *Memory) rearrange(ctx context.Context, d *room.Demand, c *room.Choice, s *event.Stall) error {
	var err error
	if c.Table != nil {
		if ok, err := m.awaitChosen(ctx, c, c.Busy, s); !ok {
			return err
		}
		s.BeginCopies()
		err = shrink(ctx, c.Table.(*coherence.Replica), c.By)
	}
	for _, move := range c.Moves {
		if err == nil {
			err = m.relocate(ctx, &move, s)
		}
		if move.To.Cost() > 0 {
			m.mem.Room.FreeBlock(move.To)
		}
	}
	if c.Moves != nil {
		m.mem.Room.EndChange(nil, true)
	}
	if err == nil || fault.CutShort(ctx, err) {
		return err
	}
	m.mem.CheckLost()
	d.KeepsPlaces()
	return nil
}

// moveInto makes a move to a block that has just been allocated.
func (m *Memory) moveInto(ctx context.Context, move *alloc.Move, to alloc.Block) error {
	move.To = to
	err := m.relocate(ctx, move, new(event.Stall))
	m.mem.Room.FreeBlock(move.To)
	return err
}

// relocate makes one move. It leaves the block that nobody has any more in move.To.
func (m *Memory) relocate(ctx context.Context, move *alloc.Move, s *event.Stall) (err error) {
	r := move.Owner.(*coherence.Replica)
	if err := cmp.Or(ctx.Err(), awaitCommitments(ctx, r, s), outlast(ctx, r.Copying)); err != nil {
		return err
	}
	if move.By == 0 && move.To.Cost() == 0 {
		if move.To, err = m.mem.Room.Pool.Alloc(ctx, &alloc.Request{Size: move.From.Size(), Placement: alloc.Alone, Owner: r}); err != nil {
			return err
		}
	}
	l := r.Relocate(*move)
	if l == nil {
		return coherence.ErrInUse
	}
	s.BeginCopies()
	copied, err := copier.Shift(l.Copy)
	move.To = l.End(copied)
	return err
}

// shrink takes some bytes from a table.
func shrink(ctx context.Context, r *coherence.Replica, bytes int64) error {
	s := r.Shrink(bytes)
	if s == nil {
		return coherence.ErrInUse
	}
	o, writeBack, err := s.Step()
	for err == nil && (o != nil || writeBack != nil) {
		if err = awaitOrFetch(ctx, o, writeBack); err == nil {
			o, writeBack, err = s.Step()
		}
	}
	if err == nil && s.Copy != nil {
		err = copier.Run(context.Background(), []*copier.Copy{s.Copy})
	}
	s.End(err)
	return err
}

// awaitOrFetch waits for o, unless that is nil, and otherwise meets n.
func awaitOrFetch(ctx context.Context, o *coherence.Obstacle, n *coherence.Need) error {
	if o != nil {
		return await(ctx, o)
	}
	return fetch(ctx, []*coherence.Need{n}, new(event.Stall))
}

// awaitSlots sees to what keeps q's rows from their slots.
func (q *request) awaitSlots(d *coherence.Delay) error {
	m := d.Table.Memory()
	switch {
	case q.late && d.Obstacle != nil:
		return &postponed{[]room.Replica{d.Table}}
	case q.mayPostpone(memoryOf(m)):
		return new(postponed)
	}
	var s event.Stall
	s.BeginCopies()
	err := awaitOrFetch(q.ctx, d.Obstacle, d.WriteBack)
	if !q.late {
		q.On(m).CountStall(s)
	}
	if d.Obstacle != nil || fault.CutShort(q.ctx, err) {
		return err
	}
	d.Met(err) // other rows may make the room; if none do, the eviction of the table meets the error again
	return nil
}
