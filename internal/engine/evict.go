package engine

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/residency/residency/internal/engine/coherence"
	"github.com/residency/residency/internal/engine/copier"
	"github.com/residency/residency/internal/engine/event"
	"github.com/residency/residency/internal/engine/fault"
	"github.com/residency/residency/internal/engine/room"
	"github.com/residency/residency/internal/observe"
)

// evictAll runs evictions to their end. Their write-backs cross the link together. Those whose replicas
// turn out to be in use fail by themselves. Any other error fails all that are left, and is returned.
func evictAll(ctx context.Context, all []coherence.Eviction) error {
	for {
		lacks, err := advance(ctx, all)
		if err == nil {
			err = supplyEvictions(ctx, all, lacks)
		}
		if err != nil {
			abandon(all, err)
		}
		if err != nil || len(lacks) == 0 {
			return err
		}
	}
}

// supplyEvictions is supply for write-backs. Their demands are part of the call that wants the
// evictions, or each would try every unsaved replica of the host again.
func supplyEvictions(ctx context.Context, all []coherence.Eviction, lacks []*coherence.Lack) error {
	for _, l := range lacks {
		l.Since = all[0].Since
	}
	return supply(ctx, lacks)
}

// evictIdle is evictAll for replicas whose write-backs need no room.
func evictIdle(ctx context.Context, all []coherence.Eviction) error {
	_, err := advance(ctx, all)
	abandon(all, cmp.Or(err, coherence.ErrInUse))
	return err
}

// evictVictims runs the evictions for d with evict. A victim that cannot be saved is no error: its
// room hears of that, and names another. The only error is the end of ctx.
func evictVictims(ctx context.Context, d *room.Demand, all []coherence.Eviction, evict func(context.Context, []coherence.Eviction) error) error {
	for i := range all {
		all[i].Since = d.Since
	}
	err := evict(ctx, all)
	if err == nil || ctx.Err() != nil {
		return err
	}
	d.VictimFailed()
	if len(all) == 1 {
		all[0].Replica.SetUnsaved(err)
		return nil
	}
	// They fail together, so each has to go alone to show which is at fault.
	for i := range all {
		if e := &all[i]; e.Stage == coherence.Failed {
			*e = coherence.Eviction{Replica: e.Replica, Reason: e.Reason}
			if err := evictVictims(ctx, d, all[i:i+1], evict); err != nil {
				return err
			}
		}
	}
	return nil
}

// evictOne is evictAll for one replica, which gives coherence.ErrInUse if that is in use.
func evictOne(ctx context.Context, e coherence.Eviction) error {
	one := []coherence.Eviction{e}
	_ = evictAll(ctx, one) // the eviction has the error too
	return one[0].Err
}

// dropUnused frees r if nothing uses it, and its device has its bytes elsewhere.
func dropUnused(r *coherence.Replica) {
	_ = evictOne(room.NoWait, coherence.Eviction{Replica: r, Reason: coherence.ToMerge}) // otherwise it stays
}

// evictionsOf appends the evictions of victims to all.
func evictionsOf[R room.Replica](all []coherence.Eviction, victims []R, why coherence.Reason) []coherence.Eviction {
	for _, r := range victims {
		all = append(all, coherence.Eviction{Replica: any(r).(*coherence.Replica), Reason: why})
	}
	return all
}

// advance steps evictions until all have ended or failed, or until write-backs lack room.
func advance(ctx context.Context, all []coherence.Eviction) (lacks []*coherence.Lack, err error) {
	for err == nil && len(lacks) == 0 {
		var needs []*coherence.Need
		var obstacles []*coherence.Obstacle
		for i := range all {
			e := &all[i]
			if e.Stage >= coherence.Ended {
				continue
			}
			// They are emptied in order, which is how the policy remembers them.
			switch o, writeBack := e.Step(len(needs)+len(obstacles) == 0); {
			case o != nil:
				obstacles = append(obstacles, o)
			case writeBack != nil:
				needs = append(needs, writeBack)
			case e.Stage >= coherence.Emptied:
				conclude(e)
			}
		}
		if len(needs)+len(obstacles) == 0 {
			break
		}
		slices.SortFunc(needs, coherence.ByPlace)
		_, lacks, err = meet(ctx, needs, new(event.Stall))
		for i := 0; len(needs) == 0 && err == nil && i < len(obstacles); i++ {
			err = await(ctx, obstacles[i])
		}
	}
	return lacks, err
}

// abandon fails the evictions that have not ended.
func abandon(all []coherence.Eviction, err error) {
	for i := range all {
		if e := &all[i]; e.Stage < coherence.Emptied {
			e.Fail(err)
			conclude(e)
		}
	}
}

// conclude deals with the block of an eviction that is emptied, and tells observers how it went.
func conclude(e *coherence.Eviction) {
	r, m := e.Replica, e.Replica.Memory()
	switch {
	case e.Stage != coherence.Emptied:
	case e.Reason == coherence.ToSlide:
		_, err := copier.Shift(e.Shift())
		e.End(err)
	default:
		if e.Adoption != nil {
			m.Room.EndAdoption(e.Adoption)
		}
		m.Room.Free(r)
		e.End(nil)
	}
	if e.Began != 0 && e.Reason.Counts() {
		m.Observers.Tell(observe.Record{
			Kind: observe.Eviction, Memory: m.MemoryID, Name: r.Owner().String(), Bytes: e.Bytes,
			Start: observe.TimeOf(e.Began), Duration: observe.Now() - e.Began, Err: e.Err,
		})
	}
}

// Evict frees a buffer's replicas in m.
func (m *Memory) Evict(ctx context.Context, ref Ref) error {
	if err := m.Check(ctx); err != nil {
		return err
	}
	st, err := m.t.stateOf(ref)
	if err != nil {
		return err
	}
	if err := m.dropLatePrefetches(ctx, st.Buffer()); err != nil {
		return err
	}
	all := st.Replicas(&m.mem)
	if err := evictAll(ctx, evictionsOf(nil, all, coherence.UnwantedIdle)); err != nil {
		return err
	}
	// The others go one by one. Whoever has a lease on one may be waiting for the room of another.
	var held error
	for _, r := range all {
		if end := r.EndWeakHolds(); end.Evict {
			err = evictHeld(ctx, r, end)
		} else {
			err = evictOne(ctx, coherence.Eviction{Replica: r, Reason: coherence.Unwanted})
		}
		if errors.Is(err, coherence.ErrInUse) {
			h, _ := r.Held()
			held = fault.New(fault.ErrBusy, "bytes %v of buffer %q are held on %q", h.Bytes, st.Buffer(), m.mem.Name)
		} else if err != nil {
			return err
		}
	}
	return held
}

// merge frees the replicas that g finds needless. One that cannot go stays.
func merge(ctx context.Context, g *coherence.Merge) {
	defer g.End()
	drop := func(replicas []*coherence.Replica) {
		for _, r := range replicas {
			settleReplica(r)
			_ = evictOne(ctx, g.Eviction(r))
		}
	}
	drop(g.Begin())
	if lack, left := g.Gather(); lack != nil && reserveNow(ctx, lack.Memory.Room, &lack.Demand) == nil {
		drop(left)
	}
}
