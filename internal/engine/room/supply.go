package room

import (
	"errors"

	"github.com/residency/residency/internal/alloc"
	"github.com/residency/residency/internal/engine/fault"
)

// This file says how much could ever fit.

// Fixed returns the bytes that no eviction frees.
func (r *Room) Fixed() int64 { return r.Pool.Stats().Fixed + r.reserved.Load() }

// room is Pool.Room, less what is reserved or pledged.
func (r *Room) room(fresh bool) (all, inOne int64) {
	return r.Pool.Room(r.reserved.Load() + r.share.pledged(fresh))
}

// Capacity returns what blocks may add up to, once every lease has ended.
func (r *Room) Capacity() int64 {
	all, _ := r.room(false)
	return all
}

// Unused returns the bytes that further blocks may add up to now.
func (r *Room) Unused() int64 {
	p := r.Pool.Stats()
	return p.Budget - p.InUse - p.Reserved
}

// Available returns the largest block that would then fit, beside what other programs have taken. It
// may call the driver.
func (r *Room) Available() int64 {
	_, inOne := r.room(false)
	if r.crowded.Load() {
		if s, ok := r.Measure(); ok {
			return max(0, min(inOne, s.Ceiling-r.Fixed()))
		}
	}
	return inOne
}

// CanFit reports whether the budget could ever hold blocks of total bytes, of which the largest
// is given.
func (r *Room) CanFit(total, largest int64) bool {
	fits := func(all, inOne int64) bool { return total <= all && largest <= inOne }
	return fits(r.room(false)) || r.share != nil && fits(r.room(true))
}

// Check returns an error if no release could make room for d, or if d has to queue behind another.
func (r *Room) Check(d *Demand) error {
	size := d.Block.Size + d.Less
	if d.For == ForBudget {
		if _, left := r.Pool.Room(r.reserved.Load() + r.Pool.Budget() - d.Limit); left < 0 {
			return fault.New(fault.ErrOutOfMemory, "a budget of %d B for %q, where %d B are held or locked", d.Limit, r.Name, r.Fixed())
		}
	} else if size > r.Info.Capacity || d.Block.Size > r.Info.MaxAlloc || !r.CanFit(r.Aligned(size), r.Aligned(d.Block.Size)) {
		return &Shortage{Room: r, Asked: size, Never: true}
	}
	return r.Behind(d.Asker, size)
}

// Measure asks the driver what it has left, if it can tell. The caller holds no lock.
func (r *Room) Measure() (alloc.Supply, bool) {
	s, ok := r.Pool.Measure()
	r.crowded.Store(ok && s.Ceiling < r.Pool.Budget())
	return s, ok
}

// checkSupply adds what is known of the driver to d, before anything is evicted for it. It reports
// false, and fills in short, if other programs leave no room for d's request.
func (r *Room) checkSupply(d *Demand, full *alloc.FullError, short *Shortage) bool {
	d.Refused, d.Supply = full.Driver != nil, nil
	if d.For != ForBlock && !d.Refused || d.For == ForDriver {
		return true
	}
	need := short.Asked
	if d.Set != nil {
		need = max(need, d.Set.Need(r))
	}
	// A memory that has had nearly all its budget needs little more from the driver than
	// evictions give back, so it is spared the question.
	had := full.Stats.Allocated
	if !d.Refused && !r.crowded.Load() && need <= had-full.Stats.Fixed-r.reserved.Load() && had >= full.Stats.Budget/8*7 {
		return true
	}
	s, ok := r.Measure()
	if !ok {
		return true
	}
	supply := s
	d.Supply = &supply
	if need <= s.Ceiling-r.Fixed() {
		return true
	}
	if d.Spare && d.Set != nil && d.Set.Need(r) <= s.Ceiling-r.Fixed() {
		short.Avoidable = true
		return false
	}
	others, _ := r.share.Split()
	taken := fault.Reworded(fault.ErrOutOfMemory, "other programs and the driver have %d B of the device's %d", r.Info.Capacity-s.Ceiling+others, r.Info.Capacity)
	short.Asked, short.Cause, short.Never = need, errors.Join(full.Driver, taken), true
	return false
}

// Usage returns where the budget is, except for the replicas that are leased or idle.
func (r *Room) Usage() fault.Usage {
	p := r.Pool.Stats()
	u := fault.Usage{Budget: p.Budget, Held: r.held.Load(), Staging: r.Staging.Reserved(), Cached: p.Cached, Free: max(0, p.Budget-p.Allocated)}
	u.Locked = max(0, p.Fixed+r.reserved.Load()-u.Held)
	u.Others, _ = r.share.Split()
	return u
}
