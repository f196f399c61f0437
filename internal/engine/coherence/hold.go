package coherence

import (
	"sync/atomic"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/engine/fault"
	"github.com/residency/residency/internal/engine/room"
	"github.com/residency/residency/region"
)

// A Hold is tracker.Hold.
type Hold struct {
	// Immutable.
	r          *Replica    // nil for a hold of no bytes
	counts     *holdCounts // nil in a home, which stays anyway
	bytes      region.Range
	offset     int64
	flags      HoldFlag // that it was taken with
	empty      bool
	generation int // of counts, when it was taken; a weak hold of an earlier one has ended

	released atomic.Bool // set under st.mu, if it has bytes
}

// A holdCounts counts the holds on one replica. It is guarded by st.mu.
type holdCounts struct {
	bytes      region.Range // immutable
	firm, weak int
	generation int            // rises each time that all its weak holds are ended
	adoption   *room.Adoption // nil unless the memory is adopted
	ending     int            // calls that are evicting it, to end its last holds
}

// A HoldFlag is tracker.HoldFlag.
type HoldFlag uint8

// Package tracker describes them.
const (
	Present HoldFlag = 1 << iota
	Weak
	WriteBack
	Drop
	Always
	KeepHost
)

// EmptyHold returns a hold of no bytes.
func EmptyHold() *Hold { return &Hold{empty: true} }

// Replica returns nil for a hold of no bytes.
func (h *Hold) Replica() *Replica {
	if h == nil {
		return nil
	}
	return h.r
}

// Offset returns where the first held element is in the replica's Mem.
func (h *Hold) Offset() int64 { return h.offset }

// Flags returns those that h was taken with.
func (h *Hold) Flags() HoldFlag { return h.flags }

// IsView reports whether t came from a view.
func (t *Target) IsView() bool { return t.src.view != nil }

// IsHeld reports whether a held range contains t.
func (t *Target) IsHeld() bool {
	t.State.mu.Lock()
	defer t.State.mu.Unlock()
	return t.mem == t.State.home.memory || t.heldLocked()
}

func (t *Target) heldLocked() bool {
	r := t.State.heldOnLocked(t.mem, t.Shape.Bounds())
	return r != nil && r.shape.Bounds().Contains(t.Shape.Bounds())
}

// Hold adds a hold to the held replica that contains t. If there is none, it makes the replica of
// q, a request ForHold, the held one, and reports first. If q is nil too, it returns no hold and no error.
func (t *Target) Hold(q *Request, f HoldFlag) (h *Hold, first bool, err error) {
	st, bounds := t.State, t.Shape.Bounds()
	st.mu.Lock()
	defer st.mu.Unlock()
	if err := st.usable(t.mem); err != nil {
		return nil, false, err
	}
	r := st.heldOnLocked(t.mem, bounds)
	switch {
	case t.mem == st.home.memory:
		return &Hold{r: &st.home, bytes: bounds, offset: bounds.Lo, flags: f}, false, nil
	case r != nil && !r.shape.Bounds().Contains(bounds):
		return nil, false, fault.New(fault.ErrOverlap, "%s extend held bytes %v", t, r.shape)
	case r != nil && (r.phase != live || r.holds.ending > 0), r == nil && q != nil && q.groups[0].replica.phase != live:
		return nil, false, fault.New(fault.ErrBusy, "%s are being evicted", t)
	case r == nil && f&Present != 0:
		return nil, false, fault.New(fault.ErrNotFound, "%s are not held on %q", t, t.mem)
	case r == nil && q == nil:
		return nil, false, nil
	case r == nil:
		r, first = q.groups[0].replica, true
		r.holdLocked(nil)
	}
	return r.addHoldLocked(bounds, f), first, nil
}

// Adopt adds a hold to the replica that lies at a place in mem, if there is one. Otherwise it adds
// such a replica in a, and reports that. If a is nil too, it returns no hold and no error.
func (t *Target) Adopt(mem device.Mem, place region.Range, a *room.Adoption) (h *Hold, added bool, err error) {
	st, bounds := t.State, t.Shape.Bounds()
	st.mu.Lock()
	defer st.mu.Unlock()
	if err := st.usable(t.mem); err != nil {
		return nil, false, err
	}
	if t.mem == st.home.memory {
		return nil, false, fault.New(fault.ErrOverlap, "%s have their home on %q", t, t.mem)
	}
	if o := st.heldOnLocked(t.mem, bounds); o != nil {
		if o.holds.adoption == nil || o.holds.ending > 0 || o.phase != live || !o.shape.Equal(t.Shape) || o.mem != mem || o.start != place.Lo {
			return nil, false, fault.New(fault.ErrOverlap, "%s overlap held bytes %v", t, o.shape)
		}
		return o.addHoldLocked(bounds, 0), false, nil
	}
	if a == nil {
		return nil, false, nil
	}
	r := st.newReplicaLocked(t.mem, t.Shape, place.Lo)
	r.mem, r.phase = mem, live
	if err := t.mem.Room.Adopt(r, a); err != nil {
		return nil, false, err
	}
	st.addReplicaLocked(r)
	r.holdLocked(a)
	return r.addHoldLocked(bounds, 0), true, nil
}

func (r *Replica) addHoldLocked(bytes region.Range, f HoldFlag) *Hold {
	if f&Weak != 0 {
		r.holds.weak++
	} else {
		r.holds.firm++
	}
	return &Hold{r: r, counts: r.holds, bytes: bytes, offset: r.offsetOfLocked(bytes.Lo), flags: f, generation: r.holds.generation}
}

// holdLocked makes r the replica for every lease inside it, and takes it away from the policy.
func (r *Replica) holdLocked(a *room.Adoption) {
	st, bounds := r.st, r.shape.Bounds()
	r.unusual = &unusual{holds: &holdCounts{bytes: bounds, adoption: a}}
	st.rareLocked().held.Add(r)
	for g := range st.grants.Overlapping(r.shape) {
		if g.mem == r.memory && g.replica != r && bounds.Contains(g.shape.Bounds()) {
			st.unlistLocked(g)
		}
	}
	r.memory.Room.Hold(r, r.cost())
}

// unholdLocked undoes holdLocked, for a replica that stays or is about to be freed.
func (r *Replica) unholdLocked(stays bool) {
	cost := r.cost()
	r.st.held.Remove(r)
	r.unusual = &nothingUnusual
	r.memory.Room.Unhold(r, cost, stays)
}

// A HeldRange describes a held replica.
type HeldRange struct {
	Bytes      region.Range
	Firm, Weak int
	Adopted    bool
	Offset     int64
}

// Held describes r, if it is held.
func (r *Replica) Held() (_ HeldRange, ok bool) {
	r.st.mu.Lock()
	defer r.st.mu.Unlock()
	if h := r.holds; h != nil {
		return HeldRange{h.bytes, h.firm, h.weak, h.adoption != nil, r.start}, true
	}
	return HeldRange{}, false
}
