package coherence

import (
	"cmp"

	"github.com/residency/residency/internal/engine/validity"
	"github.com/residency/residency/region"
)

// A Need is bytes that have to become valid in a replica. One goroutine owns it, and gives it to
// Batch.Plan until that has nothing left to do for it. Release has to follow.
type Need struct {
	shape    region.Shape
	dst      *Replica
	mode     Flags
	skipLost bool   // lost bytes are no error
	turn     uint64 // on the link; zero if a caller waits for it

	// A write-back holds no range lock. It saves the bytes that would be lost with one replica, or
	// with one memory. Those that are lost already are no error.
	saves   saving
	from    *Replica // the one replica
	leaving *Memory  // the one memory; nil for all but the home's
	promise *Promise // that it is for, if any
	patient bool     // it waits for a lease that writes to dst, instead of giving up

	stop   stop                // what it may still use a replica on the host for
	leg    *Need               // the copies to that replica, which go first
	via    *Replica            // that replica or the home, with a ref
	wanted func(validSet) bool // of a leg: unless it is nil, it picks the bytes to bring

	piece      int64         // the bytes that it counts for in Domain.spreading
	refusals   uint8         // how often in a row the host had no room for a piece
	retryAfter chan struct{} // unless it is nil, the next piece waits until it is closed

	gaveUp bool // it is a write-back, and something that it may not wait for was in the way
	copied bool
	damage *validity.Loss // State.damage, when it was met
}

// A saving says which bytes a need writes back.
type saving uint8

const (
	noSaving     saving = iota
	onlyInSource        // those that would be lost with the replica
	onlyOnDevice        // those that would leave the device with it
	allAway             // those that would be lost with the memory
)

// picks reports whether n, a write-back, has to save bytes with this set.
func (n *Need) picks(c validSet) bool {
	b := n.dst
	switch {
	case n.saves == onlyInSource:
		return n.from.wouldLose(c)
	case n.saves == onlyOnDevice:
		return n.from.onlyOnDevice(c)
	case c.Loss() != nil || c.Zero():
		return false
	case n.leaving == nil:
		return !b.st.buf.Purgeable || validOn(c, b.st.buf.Domain.Host)
	}
	return validOn(c, n.leaving) && !c.Any(func(r *Replica) bool { return r.memory.lasts() })
}

// wouldLose reports whether bytes with this set would be lost with r. It needs st.mu.
//
// Another copy counts only if whoever removes it will save it first. A replica that is being
// evicted or is sliding has made that check already, and may have counted on r. A buffer whose home is
// on a lost device has nothing left to save, and a write-back there would never be of any use.
func (r *Replica) wouldLose(c validSet) bool {
	b := r.st.buf
	return !c.Zero() && c.Has(r) && b.Home().sound() && !c.Any(func(o *Replica) bool {
		return o != r && o.phase == live && o.memory.lasts() && (!b.purgedIn(o.memory) || b.purgedIn(r.memory))
	})
}

// onlyOnDevice reports whether bytes with this set would leave the device with r. It needs st.mu.
func (r *Replica) onlyOnDevice(c validSet) bool {
	return c.Has(r) && !c.Any(func(o *Replica) bool { return o != r && o.memory == r.memory && o.phase == live })
}

// writeBack returns the need that saves what only r has. It needs st.mu.
func (r *Replica) writeBack(patient bool) Need {
	n := Need{shape: r.shape, dst: &r.st.home, mode: Reads, saves: onlyInSource, from: r, patient: patient}
	// What a device writes to a file has to reach the file anyway.
	if b := r.st.buf; b.OnDisk && b.Owned && r.memory.IsDevice() {
		n.stop = toSpill
	}
	return n
}

// BringHome returns the need for s in the home, for a caller that has a range lock on s.
func (st *State) BringHome(s region.Shape) *Need {
	return &Need{shape: s, dst: &st.home, mode: Reads, skipLost: true}
}

// setNeedLocked follows the grant of p.
func (p *Part) setNeedLocked() {
	r := p.group.replica
	p.Need.shape, p.Need.dst, p.Need.mode = p.Shape, r, p.flags&modeBits
	if p.q.Purpose == ForLock {
		p.Need.mode &^= Reads
	}
	// While the device has room, both would hold the same bytes.
	if p.State.buf.OnDisk && p.q.Evicted && !p.writes() && p.mem.IsDevice() {
		p.Need.stop = toCache
	}
	if promise := r.promiseLocked(); promise != nil {
		p.Promise = promise.Job
	}
}

// ByPlace orders needs so that a batch can merge their copies.
func ByPlace(a, b *Need) int {
	return cmp.Or(cmp.Compare(a.dst.st.buf.ID, b.dst.st.buf.ID), cmp.Compare(a.shape.Bounds().Lo, b.shape.Bounds().Lo))
}

// Release lets go of what n keeps on the host.
func (n *Need) Release() {
	if n.via != nil || n.piece > 0 {
		st := n.dst.st
		st.mu.Lock()
		defer st.mu.Unlock()
		n.releaseLocked()
	}
}

func (n *Need) releaseLocked() {
	n.leaveStopLocked()
	if n.piece > 0 {
		n.dst.st.buf.Domain.spreading.end(n.piece)
		n.piece = 0
	}
}

func (n *Need) leaveStopLocked() {
	if n.via != nil {
		n.via.unrefLocked()
		n.via, n.leg = nil, nil
	}
}
