package room

import (
	"slices"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/engine/fault"
	"github.com/residency/residency/region"
)

// An Adoption is memory that someone else allocated, as the place of a replica. It is immutable
// once it has been paid for.
type Adoption struct {
	Mem   device.Mem
	Place region.Range
	Cost  int64        // what the budget is charged for it
	stop  func() error // set if it lies in a lent block
}

// NewAdoption returns an adoption. The caller has to reserve its Cost, and owes EndAdoption a call
// after that. A lent block is counted already, so there the cost is zero, and the adoption keeps
// the block from being reused.
func (r *Room) NewAdoption(mem device.Mem, place region.Range) (*Adoption, error) {
	a := &Adoption{Mem: mem, Place: place}
	stop, ours := r.Pool.Keep(mem, place.Lo, place.Len())
	switch {
	case !ours:
		a.Cost = place.Len()
	case stop == nil:
		return nil, fault.New(fault.ErrOverlap, "bytes %v of that allocation are the tracker's own, and in no block from Alloc", place)
	}
	a.stop = stop
	return a, nil
}

// EndAdoption gives the memory back to its owner. The caller holds no lock.
func (r *Room) EndAdoption(a *Adoption) {
	if a.stop == nil {
		r.Refund(a.Cost)
		return
	}
	r.BeginChange()
	r.warnOfFree(a.stop())
	r.EndChange(nil, true)
}

// Adopt lists a replica that lies in a, unless that memory is adopted already.
func (r *Room) Adopt(rep Replica, a *Adoption) error {
	r.lock()
	defer r.mu.Unlock()
	for _, o := range r.adopted[a.Mem] {
		if o.Place.Overlaps(a.Place) {
			return fault.New(fault.ErrOverlap, "bytes %v of that allocation are adopted already", o.Place)
		}
	}
	if r.adopted == nil {
		r.adopted = map[device.Mem][]*Adoption{}
	}
	r.adopted[a.Mem] = append(r.adopted[a.Mem], a)
	r.ranking.Add(rep)
	rep.Account().Grow(a.Cost)
	return nil
}

// Unadopt follows the Remove of an adopted replica.
func (r *Room) Unadopt(rep Replica, a *Adoption) {
	r.mu.Lock()
	defer r.mu.Unlock()
	rep.Account().Grow(-a.Cost)
	r.adopted[a.Mem] = slices.DeleteFunc(r.adopted[a.Mem], func(o *Adoption) bool { return o == a })
	if len(r.adopted[a.Mem]) == 0 {
		delete(r.adopted, a.Mem)
	}
}
