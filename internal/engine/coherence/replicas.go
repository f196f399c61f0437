package coherence

import (
	"slices"

	"github.com/residency/residency/internal/box"
	"github.com/residency/residency/region"
)

// This file lists the replicas of one buffer.

// An onDevice is one buffer's replicas in one memory, other than its home and its tables.
type onDevice struct {
	memory   *Memory // nil while unused
	replicas box.Index[*Replica]
	bytes    int64 // of their shapes
	next     *onDevice
}

// nowhere is the onDevice of a buffer with no replica there. It is never written.
var nowhere onDevice

// onLocked returns the buffer's replicas on m, until the next one comes or goes.
func (st *State) onLocked(m *Memory) *onDevice {
	for on := &st.devices; on != nil; on = on.next {
		if on.memory == m {
			return on
		}
	}
	return &nowhere
}

func (st *State) addReplicaLocked(r *Replica) {
	assertLocked(&st.mu)
	if r.table != nil {
		rare := st.rareLocked()
		rare.tables = append(rare.tables, r)
		return
	}
	if st.onLocked(r.memory) == &nowhere {
		if st.onLocked(nil) == &nowhere {
			st.devices.next = &onDevice{next: st.devices.next}
		}
		st.onLocked(nil).memory = r.memory
	}
	on := st.onLocked(r.memory)
	on.replicas.Add(r)
	on.bytes += r.shape.Size()
}

// reshapeLocked gives r another shape.
func (st *State) reshapeLocked(r *Replica, s region.Shape) {
	on := st.onLocked(r.memory)
	on.replicas.Remove(r)
	on.bytes += s.Size() - r.shape.Size()
	r.shape = s
	on.replicas.Add(r)
}

// removeReplicaLocked forgets r, which nothing uses and in which nothing is valid.
func (st *State) removeReplicaLocked(r *Replica) {
	st.removeGrantsLocked(r)
	r.setPhaseLocked(gone)
	r.setAwaitedLocked(false)
	delete(st.tears, r)
	if r.table != nil {
		st.tables = slices.DeleteFunc(st.tables, func(o *Replica) bool { return o == r })
		return
	}
	on := st.onLocked(r.memory)
	on.replicas.Remove(r)
	if on.bytes -= r.shape.Size(); on.bytes == 0 {
		on.memory = nil
	}
}

// replicasOnLocked returns the replicas on m that overlap s, or those on every device
// if m is nil.
func (st *State) replicasOnLocked(m *Memory, s region.Shape) (found []*Replica) {
	for on := &st.devices; on != nil; on = on.next {
		if m == nil || on.memory == m {
			found = slices.AppendSeq(found, on.replicas.Overlapping(s))
		}
	}
	return st.tablesOnLocked(found, m)
}

// heldOnLocked returns a held or adopted replica on m that overlaps r. They are
// disjoint, so if one contains r it is that one.
func (st *State) heldOnLocked(m *Memory, r region.Range) *Replica {
	for o := range st.held.Overlapping(region.Contiguous(r)) {
		if o.memory == m {
			return o
		}
	}
	return nil
}

// byteAt returns the shape of one byte. A replica that contains a shape contains each of
// its bytes, and few others do.
func byteAt(off int64) region.Shape { return region.Contiguous(region.Range{Lo: off, Hi: off + 1}) }

// Replicas returns the replicas in m, or in every memory if m is nil, without the home.
func (st *State) Replicas(m *Memory) []*Replica {
	st.mu.Lock()
	defer st.mu.Unlock()
	return st.replicasOnLocked(m, st.home.shape)
}

// EmptyReplicas returns the replicas that overlap s, and have no valid byte.
func (st *State) EmptyReplicas(s region.Shape) []*Replica {
	st.mu.Lock()
	defer st.mu.Unlock()
	return slices.DeleteFunc(st.replicasOnLocked(nil, s), func(r *Replica) bool { return r.totals.Valid > 0 })
}
