package coherence

import (
	"fmt"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/alloc"
	"github.com/residency/residency/internal/disk"
	"github.com/residency/residency/internal/engine/copier"
	"github.com/residency/residency/internal/engine/event"
	"github.com/residency/residency/internal/engine/ledger"
	"github.com/residency/residency/internal/engine/room"
	"github.com/residency/residency/internal/engine/validity"
	"github.com/residency/residency/internal/hostmem"
	"github.com/residency/residency/region"
)

// A Replica is the place of some bytes of a buffer in one memory. It keeps them in
// ascending order with no gaps. The buffer's home is one too. It has a place for every
// byte, so it can always take a write-back.
type Replica struct {
	// Immutable.
	st       *State
	memory   *Memory
	count    *ledger.Account
	*storage // nil for the home

	// Guarded by st.mu. shape can change while the replica is live. Bytes move only in a slide, or while it is moving.
	shape    region.Shape
	grants   []*Grant
	pending  *leaseList
	totals   validity.Totals
	refs     int32 // requests that are about to lease it, and needs that are about to copy to it
	moves    int32 // copies from or to it, and a promise that is under way
	phase    phase
	promised bool  // its block may still have a victim's bytes; see Promise
	awaited  bool  // a demand waits for its room, so it gives no hit
	inTheWay bool  // that demand has found it in use, and has to be woken when it changes
	exact    bool  // its block keeps nothing else from the driver, and is not rounded up
	lasting  bool  // its block lies where a held replica may
	covered  uint8 // unless zero, it is in st.covered, and may be tried so many more times
}

// A storage is the memory of a replica that is no home.
type storage struct {
	serial uint64     // immutable
	mem    device.Mem // written under st.mu, and only while no lease or copy could read it
	slot   room.Slot

	// Guarded by st.mu.
	start    int64 // of the first byte, in mem; until there is a block, in that
	*unusual       // shared, and all zero, in most replicas
}

// unusual is the part of a storage that few replicas need.
type unusual struct {
	holds *holdCounts
	table *rowTable // nil unless it is a table
}

// nothingUnusual is never written.
var nothingUnusual unusual

// A phase is a stage in the life of a replica. It goes from planned to live, evicting and gone. It comes
// back from moving, from a slide, and from an eviction that has failed.
type phase uint8

const (
	planned  phase = iota // a request is allocating it; others that choose it wait
	moving                // its bytes are changing places (relocation.go, shrink.go); likewise
	live                  // it serves leases, and unless it is awaited also hits
	torn                  // a move has failed half way, so it can only be read and evicted
	evicting              // it gives no new lease, but its bytes are still valid
	gone                  // it is freed, or its plan was dropped
)

// newReplicaLocked plans a replica, which starts pad bytes into its block.
func (st *State) newReplicaLocked(m *Memory, s region.Shape, pad int64) *Replica {
	both := new(struct {
		r        Replica
		storage  storage
		oneGrant [1]*Grant
	})
	r := &both.r
	r.st, r.memory, r.count, r.storage, r.shape = st, m, m.Ledger.Of(st.buf.Label), &both.storage, s
	r.serial, r.start, r.grants, r.unusual = st.nextSerialLocked(), pad, both.oneGrant[:0], &nothingUnusual
	return r
}

// installLocked makes a planned replica live in block.
func (r *Replica) installLocked(block alloc.Block) {
	r.mem, r.start = block.Mem(), block.Offset()+r.start
	r.exact, r.lasting = block.Exact(), block.Snug()
	r.memory.Room.Add(r, block)
	if r.table != nil {
		r.memory.Room.AddTable(r)
	}
	r.setPhaseLocked(live)
}

// State returns the state of r's buffer.
func (r *Replica) State() *State { return r.st }

// Memory returns where r is.
func (r *Replica) Memory() *Memory { return r.memory }

// Place implements box.Item.
func (r *Replica) Place() (region.Shape, uint64) { return r.shape, r.serial }

// Totals implements validity.Replica.
func (r *Replica) Totals() *validity.Totals { return &r.totals }

// CountStall implements event.Meter.
func (r *Replica) CountStall(s event.Stall) { r.memory.CountStall(r.st.buf, s) }

// Endpoint implements copier.Place.
func (r *Replica) Endpoint() *copier.Endpoint { return &r.memory.Endpoint }

// Owner implements copier.Place.
func (r *Replica) Owner() fmt.Stringer { return r.st.buf }

// Account implements copier.Place and room.Replica.
func (r *Replica) Account() *ledger.Account { return r.count }

// File implements copier.Place.
func (r *Replica) File() disk.Store { return r.st.store }

// Mem implements copier.Place.
func (r *Replica) Mem() device.Mem {
	switch {
	case r.storage != nil:
		return r.mem
	case r.st.buf.Device != nil:
		return r.st.buf.Device.Mem
	}
	return nil
}

// HostBytes implements copier.Place. It returns the host memory in which r's offsets count.
func (r *Replica) HostBytes() []byte {
	if r.storage == nil {
		return r.st.buf.Bytes()
	}
	return hostmem.Bytes(r.mem)
}

func (r *Replica) block() alloc.Block { return r.slot.Block() }

// size returns the bytes of its block that r needs.
func (r *Replica) size() int64 { return r.start - r.block().Offset() + r.extent() }

// cost returns what r is charged to the budget.
func (r *Replica) cost() int64 {
	if r.holds != nil && r.holds.adoption != nil {
		return r.holds.adoption.Cost
	}
	return r.block().Cost()
}

// offsetOfLocked returns where a byte of the buffer is in r.mem, or in the home.
func (r *Replica) offsetOfLocked(off int64) int64 {
	if r.storage == nil {
		return off
	}
	if t := r.table; t != nil {
		return r.tear().displace(r.start + int64(t.Find(int32(off/t.width)))*t.width + off%t.width)
	}
	return r.tear().displace(r.start + r.shape.Rank(off))
}

// servesHitsLocked reports whether r's grants may be open.
func (r *Replica) servesHitsLocked() bool {
	m := r.memory
	if r.awaited && !m.Room.HasWaiters() {
		r.setAwaitedLocked(false)
	}
	return r.phase == live && !r.awaited && !m.Life.Ending() && !m.Domain.Life.Ending() && m.lost.Load() == nil
}

func (r *Replica) setAwaitedLocked(awaited bool) {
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
func (r *Replica) leasedLocked() bool {
	for i := len(r.grants) - 1; i >= 0 && r.refs == 0; i-- { // the newest are the likeliest
		if r.grants[i].leased() {
			return true
		}
	}
	return r.refs > 0
}

// rests reports whether r has its bytes, and no call is taking them anywhere.
func (r *Replica) rests() bool { return r.phase == live || r.phase == torn }

// idleLocked reports whether r is an ordinary replica that nothing uses.
func (r *Replica) idleLocked() bool {
	return r.rests() && r.holds == nil && r.pending == nil && r.moves == 0 && !r.leasedLocked()
}

// shutLocked shuts r's grants, and reports whether it is leased.
func (r *Replica) shutLocked() bool {
	for _, g := range r.grants {
		g.shut()
	}
	return r.leasedLocked()
}

// unrefLocked drops a ref, and wakes whoever waits for r to fall idle.
func (r *Replica) unrefLocked() {
	r.refs--
	r.changedLocked(nil)
}

func (r *Replica) setPhaseLocked(p phase) {
	r.phase = p
	r.changedLocked(nil)
}

// changedLocked wakes whoever waits for r to change its phase or to fall idle, except
// for self, which may be nil.
func (r *Replica) changedLocked(self *room.Asker) {
	assertLocked(&r.st.mu)
	r.st.changes.Fire(r)
	// A passer that lets go of what is still in use must not wake the first, which would wake it in
	// turn: TestPasserThatLacksRoomSleeps.
	if r.inTheWay && (self == nil || !r.leasedLocked() && !r.hostWriterLocked()) {
		r.inTheWay = false // whoever is woken looks at it again
		r.memory.Room.Eased(self)
	}
	if r.awaited && r.pending == nil && !r.leasedLocked() {
		r.memory.Room.Idle(r, self)
	}
}
