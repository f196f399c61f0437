package coherence

import (
	"math"
	"sync"

	"github.com/residency/residency/internal/box"
	"github.com/residency/residency/internal/engine/room"
	"github.com/residency/residency/region"
)

// A buffer whose home is the disk gets a replica on the host for a lease there, as on a device.
// It also gets some that no lease asks for: a need makes a stop there, which keeps its bytes off
// the disk. Room for a stop is made in the middle of a fetch or an eviction, so it takes only idle
// victims. Where there is none, the disk serves.

// A stop is why a need would take its bytes to the host first.
type stop uint8

const (
	noStop   stop = iota
	toRelay       // they are on a device that has no path to the need's own
	toSpill       // they are leaving a device, and the host may have room for them
	toCache       // a full device reads them from the disk again
	toSpread      // another device has read them from the disk, and has no path to the need's own
)

// anyTime lets a stop evict an idle replica however lately it was used.
const anyTime uint64 = math.MaxUint64

// ofRows reports whether n is for scattered rows. They make no stop, which would take the room of all between them.
func (n *Need) ofRows() bool {
	_, rows := box.RowsOf(n.shape)
	return rows != nil || n.from.rows() != nil
}

// planStopLocked gives n a leg that makes its stop, if one is worth it. It may return the room that
// the leg would like.
func (n *Need) planStopLocked(why stop) *Lack {
	st, to := n.dst.st, n.dst.memory
	if n.releaseLocked(); n.ofRows() && why != toRelay {
		return nil
	}
	leg := &Need{shape: n.shape, mode: Reads, skipLost: true, turn: n.turn, stop: why}
	before := anyTime
	switch why {
	case toRelay:
		leg.wanted = func(c validSet) bool {
			src := nearest(c, to)
			return src != nil && distance(src.memory, to) >= throughHost
		}
	case toSpill:
		leg.saves, leg.from, leg.promise, leg.shape = n.saves, n.from, n.promise, n.unsavedLocked()
	case toCache:
		// It evicts only what has been idle since these bytes were last read, so a loop keeps a steady part.
		leg.wanted = func(c validSet) bool { return c.Loss() == nil && nearest(c, to) == &st.home }
		if 2*st.valid.Count(n.shape, leg.wanted) < n.shape.Size() || st.movingLocked(n.shape) {
			return nil
		}
		before = to.Domain.diskReads.swap(st.keyOf(n.shape), to.Domain.Host.Room.Now())
	}
	if leg.shape.Empty() {
		return nil
	}
	return n.stopAtLocked(leg, before)
}

// stopAtLocked gives leg to n, with a replica on the host, or else returns the room for one. That
// evicts only what was last used before a time.
func (n *Need) stopAtLocked(leg *Need, before uint64) *Lack {
	st, to := n.dst.st, n.dst.memory
	arrive := func(r *Replica) { // which has a ref
		n.leaveStopLocked()
		n.leg, n.via, leg.dst = leg, r, r
	}
	if r := st.stopForLocked(leg.shape); r != nil {
		r.refs++
		arrive(r)
		return nil
	}
	if leg.stop == toRelay {
		st.home.refs++
		arrive(&st.home)
	}
	if n.ofRows() {
		return nil
	}
	shape := leg.shape
	if !shape.Nested() {
		shape = region.Contiguous(shape.Bounds())
	}
	lack := st.extraLocked(to.Domain.Host, shape, arrive)
	if lack != nil {
		lack.Reach, lack.Cold = room.IdleVictim, room.Cold{Before: before, Priority: st.priority}
		if before == 0 {
			lack.Reach = room.NoVictim
		}
	}
	return lack
}

// unsavedLocked returns a shape around the bytes that n, a write-back, has to save.
func (n *Need) unsavedLocked() region.Shape {
	if !n.shape.IsContiguous() {
		return n.shape
	}
	var hull region.Range
	n.dst.st.valid.Each(n.shape, func(b box.Box, c validSet) bool {
		if n.picks(c) {
			hull = hull.Hull(b.Bounds())
		}
		return true
	})
	return region.Contiguous(hull)
}

// stopForLocked returns a replica on the host that s can be copied to, or nil.
func (st *State) stopForLocked(s region.Shape) *Replica {
	for r := range st.onLocked(st.buf.Domain.Host).replicas.Overlapping(byteAt(s.Bounds().Lo)) {
		mayBeWritten := r.pending != nil && r.pending.writes > 0 || st.writerInLocked(r, s, nil)
		if r.phase == live && !r.promised && r.shape.Covers(s) && !mayBeWritten {
			return r
		}
	}
	return nil
}

// noteUseLocked follows the start of c, for a buffer whose home is not the host. A copy between a
// device and a replica on the host is a use of that replica.
func (c *copyOp) noteUseLocked() {
	switch {
	case c.src == nil:
	case c.dst.memory.IsDevice() && c.src.memory.IsHost():
		c.src.memory.Room.Use(c.src)
	case c.src.memory.IsDevice() && c.dst.memory.IsHost():
		c.dst.memory.Room.Use(c.dst)
	}
}

// A readHistory remembers when some ranges were last read from the disk, on the host's clock.
// A newer range takes the slot of an older one.
type readHistory struct {
	mu    sync.Mutex
	slots *[1 << 14]struct{ key, at uint64 } // guarded by mu; nil until needed
}

// swap notes a read, and returns the time of the one before, or zero.
func (h *readHistory) swap(key, now uint64) (before uint64) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.slots == nil {
		h.slots = new([1 << 14]struct{ key, at uint64 })
	}
	slot := &h.slots[key%uint64(len(h.slots))]
	if slot.key == key {
		before = slot.at
	}
	slot.key, slot.at = key, now
	return before
}
