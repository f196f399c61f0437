package tracker

import (
	"slices"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/alloc"
	"github.com/residency/residency/internal/box"
	"github.com/residency/residency/region"
	"github.com/residency/residency/tracker/internal/ledger"
	"github.com/residency/residency/tracker/internal/queue"
	"github.com/residency/residency/tracker/internal/ranking"
	"github.com/residency/residency/tracker/internal/validity"
)

// A replica is the place of some bytes of a buffer in one memory. It keeps them in
// ascending order with no gaps. The buffer's home is one too. It has a place for every
// byte, so it can always take a write-back.
type replica struct {
	// Immutable.
	st       *state
	memory   *Memory
	count    *ledger.Account
	*storage // nil for the home

	// Guarded by st.mu. shape can change while the replica is live. Bytes move only in a slide.
	shape    region.Shape
	grants   []*grant
	pending  *leaseList
	totals   validity.Totals
	refs     int32 // requests that are about to lease it
	moves    int32 // copies from or to it, and a promise that is under way
	phase    phase
	promised bool // its block may still have a victim's bytes; see promise
	awaited  bool // a request for room waits for its leases to end
	covered  bool // it is in st.covered
	exact    bool // its block keeps nothing else from the driver, and is not rounded up
	lasting  bool // its block lies where a held replica may

	countsAsSure bool // in memory.sure; guarded by memory.mu
}

// A storage is the memory of a replica that is no home.
type storage struct {
	serial uint64     // immutable
	mem    device.Mem // immutable once the replica is live

	// Guarded by st.mu; block is written under memory.mu as well.
	block alloc.Block // zero for adopted memory, and once it is promised to another
	start int64       // of the first byte, in mem; until there is a block, in that
	holds *holdCounts

	rank ranking.Entry // guarded by memory.mu
}

// A phase is a stage in the life of a replica.
type phase uint8

const (
	planned  phase = iota // a request is allocating it
	live                  // it serves leases
	evicting              // it gives no new lease, but its bytes are still valid
	gone
)

// newReplicaLocked plans a replica, which starts pad bytes into its block.
func (st *state) newReplicaLocked(m *Memory, s region.Shape, pad int64) *replica {
	both := new(struct {
		replica
		storage
		oneGrant [1]*grant
	})
	r := &both.replica
	r.st, r.memory, r.count, r.storage, r.shape = st, m, m.ledger.Of(st.buf.label), &both.storage, s
	r.serial, r.start, r.grants = st.nextSerialLocked(), pad, both.oneGrant[:0]
	return r
}

// Place implements box.Item.
func (r *replica) Place() (region.Shape, uint64) { return r.shape, r.serial }

// size returns the bytes of its block that r needs.
func (r *replica) size() int64 { return r.start - r.block.Offset() + r.shape.Size() }

// cost returns what r is charged to the budget.
func (r *replica) cost() int64 {
	if r.holds != nil && r.holds.adoption != nil {
		return r.holds.adoption.cost
	}
	return r.block.Cost()
}

// offsetOfLocked returns where a byte of the buffer is in r.mem, or in the home.
func (r *replica) offsetOfLocked(off int64) int64 {
	if r.storage == nil {
		return off
	}
	return r.start + r.shape.Rank(off)
}

// servesHitsLocked reports whether r's grants may be open.
func (r *replica) servesHitsLocked() bool {
	m := r.memory
	if r.awaited && m.queue.Empty() {
		r.setAwaitedLocked(false)
	}
	return r.phase == live && !r.awaited && !m.life.ending() && !m.t.life.ending() && m.lost.Load() == nil
}

func (r *replica) setAwaitedLocked(awaited bool) {
	switch {
	case awaited && !r.awaited:
		r.st.rareLocked().awaited++
	case !awaited && r.awaited:
		r.st.awaited--
	}
	r.awaited = awaited
}

// leasedLocked reports whether r has a lease, or is about to. Unless its grants are
// shut, that can change at any moment.
func (r *replica) leasedLocked() bool {
	for i := len(r.grants) - 1; i >= 0 && r.refs == 0; i-- { // the newest are the likeliest
		if r.grants[i].leased() {
			return true
		}
	}
	return r.refs > 0
}

// idleLocked reports whether r is an ordinary replica that nothing uses.
func (r *replica) idleLocked() bool {
	return r.phase == live && r.holds == nil && r.pending == nil && r.moves == 0 && !r.leasedLocked()
}

// shutLocked shuts r's grants, and reports whether it is leased.
func (r *replica) shutLocked() bool {
	for _, g := range r.grants {
		g.shut()
	}
	return r.leasedLocked()
}

// unrefLocked drops a ref, and wakes whoever waits for r to fall idle.
func (r *replica) unrefLocked() {
	r.refs--
	r.changedLocked(nil)
}

func (r *replica) setPhaseLocked(p phase) {
	r.phase = p
	r.changedLocked(nil)
}

// changedLocked wakes whoever waits for r to change its phase or to fall idle, except
// for self, which may be nil.
func (r *replica) changedLocked(self *queue.Waiter) {
	assertLocked(&r.st.mu)
	if r.st.changes.Fire(r); r.awaited {
		r.memory.queue.WakeFirst(self)
	}
}

// An onDevice is one buffer's replicas in one memory, other than its home.
type onDevice struct {
	memory   *Memory // nil while unused
	replicas box.Index[*replica]
	bytes    int64 // of their shapes
	next     *onDevice
}

// nowhere is the onDevice of a buffer with no replica there. It is never written.
var nowhere onDevice

// onLocked returns the buffer's replicas on m, until the next one comes or goes.
func (st *state) onLocked(m *Memory) *onDevice {
	for on := &st.devices; on != nil; on = on.next {
		if on.memory == m {
			return on
		}
	}
	return &nowhere
}

func (st *state) addReplicaLocked(r *replica) {
	assertLocked(&st.mu)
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
func (st *state) reshapeLocked(r *replica, s region.Shape) {
	on := st.onLocked(r.memory)
	on.replicas.Remove(r)
	on.bytes += s.Size() - r.shape.Size()
	r.shape = s
	on.replicas.Add(r)
}

// removeReplicaLocked forgets r, which nothing uses and in which nothing is valid.
func (st *state) removeReplicaLocked(r *replica) {
	st.removeGrantsLocked(r)
	r.setPhaseLocked(gone)
	r.setAwaitedLocked(false)
	on := st.onLocked(r.memory)
	on.replicas.Remove(r)
	if on.bytes -= r.shape.Size(); on.bytes == 0 {
		on.memory = nil
	}
}

// replicasOnLocked returns the replicas on m that overlap s, or those on every device
// if m is nil.
func (st *state) replicasOnLocked(m *Memory, s region.Shape) (found []*replica) {
	for on := &st.devices; on != nil; on = on.next {
		if m == nil || on.memory == m {
			found = slices.AppendSeq(found, on.replicas.Overlapping(s))
		}
	}
	return found
}

// heldOnLocked returns a held or adopted replica on m that overlaps r. They are
// disjoint, so if one contains r it is that one.
func (st *state) heldOnLocked(m *Memory, r region.Range) *replica {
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
