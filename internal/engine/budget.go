package engine

import (
	"context"
	"fmt"
	"time"

	"github.com/residency/residency/internal/alloc"
	"github.com/residency/residency/internal/engine/fault"
	"github.com/residency/residency/internal/engine/room"
)

// SetBudget changes the budget.
func (m *Memory) SetBudget(ctx context.Context, bytes int64) error {
	if err := m.Check(ctx); err != nil {
		return err
	}
	in := m.mem.Room
	if in.Share() != nil {
		return fault.New(fault.ErrInvalid, "the budget of %q is shared with other processes", in.Name)
	}
	if bytes <= 0 || bytes > in.Info.Capacity {
		return fault.New(fault.ErrInvalid, "budget of %d B for %q, which has %d B", bytes, in.Name, in.Info.Capacity)
	}
	defer in.WakeAll()
	if bytes >= in.Pool.Budget() && in.Pool.SetBudget(room.NoWait, bytes) == nil {
		return nil // a raise must not wait behind the demands that it would make room for
	}
	if in.Staging.Reserved() > bytes/stagingShare {
		if err := in.ShedStaging(ctx); err != nil {
			return err
		}
	}
	return m.reserveWaiting(ctx, &room.Demand{For: room.ForBudget, Demand: alloc.Demand{Limit: bytes}}, false)
}

// Trim gives the driver back what is cached.
func (m *Memory) Trim(ctx context.Context) error {
	if err := m.Check(ctx); err != nil {
		return err
	}
	err := m.mem.Link.Shed(ctx)
	if err == nil {
		err = m.mem.Room.Pool.Trim(ctx)
	}
	switch {
	case fault.CutShort(ctx, err):
		return &fault.WaitError{For: fmt.Sprintf("the commands that use freed memory of %q", m.mem.Name), Err: ctx.Err()}
	case err != nil:
		return fmt.Errorf("tracker: trimming %q: %w", m.mem.Name, err)
	}
	return nil
}

// Alloc lends the user a block.
func (m *Memory) Alloc(ctx context.Context, size int64) (block alloc.Block, _ error) {
	if err := m.checkDevice(ctx); err != nil {
		return block, err
	}
	if size <= 0 {
		return block, fault.New(fault.ErrInvalid, "a block of %d B", size)
	}
	in := m.mem.Room
	d := room.Demand{Then: func(b alloc.Block) error {
		in.Lend(1)
		if err := m.mem.Usable(); err != nil { // after Lend, so that a teardown sees the block or it is refused
			in.FreeBlock(b)
			return err
		}
		block = b
		return nil
	}}
	d.Block = alloc.Request{Size: size, Placement: alloc.Lasting, Fixed: true, Freed: func() { in.Lend(-1) }}
	err := m.reserveWaiting(ctx, &d, false)
	return block, err
}

// A member is the room.Member of a memory under a shared budget.
type member struct{ m *Memory }

func (mb member) Wake() { mb.m.mem.Room.WakeFirst(nil) }

// GiveBack goes to the front of the queue for room, so that no request of this process takes what it frees.
func (mb member) GiveBack(ctx context.Context, n int64, wait bool) (given int64) {
	m, in := mb.m, mb.m.mem.Room
	var asker room.Asker
	asker.TakeUrgentTicket()
	asker.Join(in)
	defer asker.Leave()
	d := room.Demand{For: room.ForOthers, Demand: alloc.Demand{Less: n}}
	if wait { // only then is it worth stopping hits
		d.Asker = &asker
	}
	for {
		err := m.reserve(ctx, &d, nil)
		short, isShort := fault.As[*room.Shortage](err)
		if isShort && short.Unsaved != nil && !short.NeedsRelease { // nothing would wake it, but a later call may save that
			err, isShort = short.Unsaved, false
		}
		switch given = n - d.Less; {
		case given > 0 || ctx.Err() != nil || isShort && !wait:
			return given
		case !isShort:
			m.t.domain.Log.Warn("making room for another process failed", "memory", in.Name, "error", err)
			select { // the shared budget will call again, and should not spin
			case <-time.After(100 * time.Millisecond):
			case <-ctx.Done():
			}
			return 0
		case asker.Sleep(ctx, short) != nil:
			return 0
		}
		asker.NeedsRelease.Store(false)
	}
}
