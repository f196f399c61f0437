package coherence

import (
	"sync"

	"github.com/residency/residency/internal/box"
	"github.com/residency/residency/internal/signal"
	"github.com/residency/residency/region"
)

// The disk is read once for all devices. A need waits for a read of its bytes that is under way, and
// takes what another device has from there. With no peer path those bytes are spread: they make a stop
// on the host, a piece at a time, so that the host needs no room for them all. If it has no room
// for a piece, the disk serves after all.

const (
	// The pieces under way take at most one part in spreadShare of the host's room, and each at most one
	// in pieceShare. With no limit they would fill the host, and later ones would be read from the disk:
	// TestAFileIsReadOnceForAllDevices.
	spreadShare, pieceShare = 4, 8
	// A need halves its pieces each time that the host has no room, and gives up after so many times.
	// Otherwise it would never end: TestTheFileServesEachDeviceWhileLeasesFillTheHost.
	maxRefusals = 4
)

// spreads reports whether n takes bytes with this set from another device, instead of from the disk.
func (n *Need) spreads(c validSet) bool {
	to, st := n.dst.memory, n.dst.st
	return st.buf.OnDisk && to.IsDevice() && n.saves == noSaving && n.refusals < maxRefusals && c.Loss() == nil &&
		nearest(c, to) == &st.home && c.Any(func(r *Replica) bool { return r.memory.IsDevice() && r.memory.lasts() })
}

// nextPieceLocked returns a shape around the first of the bytes that n spreads. It is empty if there are none.
func (n *Need) nextPieceLocked() (piece region.Shape) {
	st := n.dst.st
	var first box.Box
	var hull region.Range
	st.valid.EachMissing(n.shape, n.dst, func(b box.Box, c validSet) bool {
		if n.spreads(c) {
			if hull.Empty() || b.Lo < first.Lo {
				first = b
			}
			hull = hull.Hull(b.Bounds())
		}
		return true
	})
	if hull.Empty() {
		return piece
	}
	elem := st.buf.Elem
	most := max(1, st.buf.Domain.Host.Room.Capacity()/pieceShare>>n.refusals/elem) * elem
	switch {
	case n.shape.IsContiguous():
		return region.Contiguous(region.Range{Lo: hull.Lo, Hi: hull.Lo + min(hull.Len(), most)})
	case n.shape.Nested() && n.shape.Size() <= most:
		return n.shape
	}
	for first.Size() > most {
		first, _ = first.Cut(most)
	}
	piece, _ = region.Strided(first.Lo, first.Width, region.Dim{Count: first.Rows, Stride: first.Pitch}) // every box is a shape
	return piece
}

// A spreadLimit counts the bytes of the pieces that are under way in one tracker.
type spreadLimit struct {
	mu sync.Mutex
	// Guarded by mu.
	bytes int64
	ended signal.Set
}

// begin counts a piece and returns nil, unless others are under way and it would exceed most. Then it
// returns a channel that is closed when one of those ends.
func (l *spreadLimit) begin(size, most int64) chan struct{} {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.bytes > 0 && l.bytes+size > most {
		return l.ended.Fired(l)
	}
	l.bytes += size
	return nil
}

func (l *spreadLimit) end(size int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.bytes -= size
	l.ended.Fire(l)
}

// spreadLocked plans the stop for n's next piece. It returns copying if n can be planned further at once.
func (b *Batch) spreadLocked(n *Need) progress {
	st, d := n.dst.st, n.dst.st.buf.Domain
	if n.piece > 0 && n.via == nil {
		n.refusals++
	}
	n.releaseLocked()
	piece := n.nextPieceLocked()
	if piece.Empty() {
		return copying
	}
	if ended := d.spreading.begin(piece.Size(), d.Host.Room.Capacity()/spreadShare); ended != nil {
		if b.Obstacle == nil {
			b.Obstacle = &Obstacle{State: st, What: "a copy", Changed: ended}
		}
		return blocked
	}
	leg := &Need{shape: piece, mode: Reads, skipLost: true, turn: n.turn, stop: toSpread, wanted: n.spreads}
	lack := n.stopAtLocked(leg, anyTime)
	if n.piece = piece.Size(); b.addLack(lack) {
		return lacking
	}
	return copying
}
