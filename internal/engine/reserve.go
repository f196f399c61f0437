package engine

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/residency/residency/internal/alloc"
	"github.com/residency/residency/internal/engine/coherence"
	"github.com/residency/residency/internal/engine/event"
	"github.com/residency/residency/internal/engine/fault"
	"github.com/residency/residency/internal/engine/room"
	"github.com/residency/residency/internal/recycle"
)

// reserve takes the room for d in m, and evicts for it. It waits for the events and write-backs of
// victims, but for no lease: that is a *room.Shortage. q is the request that d belongs to, if any.
func (m *Memory) reserve(ctx context.Context, d *room.Demand, q *request) error {
	for {
		c, err := m.mem.Room.Reserve(ctx, d)
		if c == nil {
			return m.reserveError(ctx, err)
		}
		var s event.Stall
		switch {
		case c.Table != nil || c.Moves != nil:
			if q != nil {
				if err := q.postponeFor(m, c); err != nil {
					return err
				}
			}
			err = m.rearrange(ctx, d, c, &s)
		default:
			if q != nil {
				if met, err := q.reuseVictim(m, c); met || err != nil {
					return err
				}
			}
			err = m.evictChosen(ctx, d, c, &s)
		}
		if q != nil && !q.late { // nobody waits for a late prefetch
			q.On(&m.mem).CountStall(s)
		}
		if err != nil {
			return err
		}
	}
}

// eventPatience is how long a demand waits for a victim's events when it could have taken an idle
// one. A kernel can run for any time: TestLongKernelDoesNotHoldUpAnAcquireThatHasAnIdleVictim.
const eventPatience = 100 * time.Millisecond

// awaitChosen waits for the events of some replicas of c, which serve leases meanwhile. It reports
// false after an error, or once they have taken too long.
func (m *Memory) awaitChosen(ctx context.Context, c *room.Choice, replicas []room.Replica, s *event.Stall) (bool, error) {
	patient := ctx
	if c.PassedIdle {
		var stop func()
		patient, stop = context.WithTimeout(ctx, eventPatience)
		defer stop()
	}
	for i := 0; c.Slow && i < len(replicas); i++ {
		switch err := awaitCommitments(patient, replicas[i].(*coherence.Replica), s); {
		case err != nil && ctx.Err() == nil:
			m.mem.Room.SetStalled(true)
			return false, nil
		case err != nil:
			return false, err
		}
	}
	return true, nil
}

// evictChosen evicts the victims of c, or returns nil once their events have taken too long.
func (m *Memory) evictChosen(ctx context.Context, d *room.Demand, c *room.Choice, s *event.Stall) error {
	if ok, err := m.awaitChosen(ctx, c, c.Victims, s); !ok {
		return err
	}
	all := spareEvictions.Get().(*[]coherence.Eviction)
	*all = evictionsOf(*all, c.Victims, coherence.ForRoom)
	err := evictVictims(ctx, d, *all, evictAll)
	if len(*all) == 1 {
		*all = recycle.Emptied(*all)
		spareEvictions.Put(all)
	}
	return err
}

var spareEvictions = sync.Pool{New: func() any { return new([]coherence.Eviction) }}

// reserveError says what an error of Room.Reserve means to the user.
func (m *Memory) reserveError(ctx context.Context, err error) error {
	if err == nil {
		return nil
	}
	_, short := fault.As[*room.Shortage](err)
	_, waited := fault.As[*fault.WaitError](err)
	if short || waited {
		return err
	}
	m.mem.CheckLost()
	if why := m.mem.Usable(); why != nil {
		return why
	}
	if fault.CutShort(ctx, err) {
		return &fault.WaitError{For: fmt.Sprintf("freed memory of %q", m.mem.Name), Err: ctx.Err()}
	}
	return fmt.Errorf("tracker: allocating on %q: %w", m.mem.Name, err)
}

// reserveWaiting is reserve for a call with no accesses. Unless try is set, it also waits for leases,
// in the queue for room.
func (m *Memory) reserveWaiting(ctx context.Context, d *room.Demand, try bool) error {
	d.Asker = new(room.Asker)
	d.Asker.Alert = true                                                                      // it has no other way to hear of a teardown
	d.Asker.Claim = room.Claim{Bytes: m.mem.Room.Aligned(d.Block.Size) + d.Less, Apart: true} // none for a lower budget
	defer d.Asker.Leave()
	for placement := d.Block.Placement; ; d.Block.Placement = placement {
		err := cmp.Or(m.mem.Usable(), m.mem.Room.Check(d))
		if err == nil {
			err = m.reserve(ctx, d, nil)
		}
		short, ok := fault.As[*room.Shortage](err)
		if !ok {
			return err
		}
		if err := m.awaitRoom(ctx, d.Asker, short, try); err != nil {
			return err
		}
	}
}

// reserveBytes charges the budget for n bytes that the pool did not allocate, until Room.Refund.
func (m *Memory) reserveBytes(ctx context.Context, n int64, try bool) error {
	return m.reserveWaiting(ctx, &room.Demand{For: room.ForBytes, Demand: alloc.Demand{Less: n}}, try)
}

// reserveNow is reserve for a demand that a copy has made. Its victims are idle, and are on the host
// or need no write-back, so their eviction needs no room in turn.
func reserveNow(ctx context.Context, in *room.Room, d *room.Demand) error {
	for {
		c, err := in.Reserve(ctx, d)
		if c == nil {
			return err
		}
		if err := evictVictims(ctx, d, evictionsOf(nil, c.Victims, coherence.ForRoomNow), evictIdle); err != nil {
			return err
		}
	}
}

// supply gets the room that copies lack. It returns nil if they can be planned again.
func supply(ctx context.Context, lacks []*coherence.Lack) error {
	for _, l := range lacks {
		within := ctx
		if l.Reach == room.CleanVictim {
			within = room.NoWait
		}
		err := reserveNow(within, l.Memory.Room, &l.Demand)
		short, isShort := fault.As[*room.Shortage](err)
		switch {
		case err == nil || l.Optional || l.Outdated != nil && l.Outdated():
		case l.Cause != nil:
			return l.Cause
		case isShort && short.Unsaved != nil:
			return short.Unsaved
		case isShort:
			return outOfMemory(short)
		default:
			return err
		}
	}
	return nil
}
