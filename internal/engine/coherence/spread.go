package coherence

import (
	"sync"

	"github.com/residency/residency/internal/box"
	"github.com/residency/residency/internal/signal"
	"github.com/residency/residency/region"
)

// A file is read once for all devices. A need waits for a read of its bytes that is under way, and
// takes what another device has from there. With no peer path those bytes are spread: they make a stop
// on the host, a piece at a time, so that the host needs no room for them all. If it has no room
// for a piece, the disk serves after all.

const (
	// The pieces under way take at most one part in spreadShare of the host's room, and each at most one
	// in pieceShare. With no limit they would fill the host, and later ones would be read from the disk:
	// TestAFileIsReadOnceForAllDevices.
	spreadShare, pieceShare = 4, 8
	// A need halves its pieces each time that the host has no room, and gives up after so many in a row.
	// Otherwise it would never end: TestTheFileServesEachDeviceWhileLeasesFillTheHost.
	maxRefusals = 4
)

// inFile reports whether b's home is a user's file. The spill file is read for each device, since a
// read is what finds its damage in time to mend it: TestDamagedSpilledBytesComeFromAnotherDevice.
func (b *Buffer) inFile() bool { return b.OnDisk && !b.Owned }

// spreads reports whether n takes bytes with this set from another device, instead of from the disk.
func (n *Need) spreads(c validSet) bool {
	to, st := n.dst.memory, n.dst.st
	return st.buf.inFile() && to.IsDevice() && n.saves == noSaving && !n.ofRows() && n.refusals < maxRefusals && c.Loss() == nil &&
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
	return first.Shape()
}

// A spreadLimit counts the bytes of the pieces that are under way in one tracker.
type spreadLimit struct {
	mu sync.Mutex
	// Guarded by mu.
	bytes   int64
	full    bool       // a piece has been kept out, so none begins until all have ended; or large ones could starve
	uploads int        // moves from the host's cache, whose replicas cannot make room meanwhile
	ended   signal.Set // fires for l and for &l.uploads
}

// begin counts a piece and returns nil, unless others are under way and it would exceed most. Then it
// returns a channel that is closed when those have ended.
func (l *spreadLimit) begin(size, most int64) chan struct{} {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.full || l.bytes > 0 && l.bytes+size > most {
		l.full = true
		return l.ended.Fired(l)
	}
	l.bytes += size
	return nil
}

func (l *spreadLimit) end(size int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.bytes -= size; l.bytes == 0 {
		l.full = false
		l.ended.Fire(l)
	}
}

func (l *spreadLimit) beginUpload() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.uploads++
}

func (l *spreadLimit) endUpload() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.uploads--
	l.ended.Fire(&l.uploads)
}

// uploadEnded returns a channel that is closed when the next upload ends, or nil if none is under way.
func (l *spreadLimit) uploadEnded() chan struct{} {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.uploads == 0 {
		return nil
	}
	return l.ended.Fired(&l.uploads)
}

// spreadLocked plans the stop for n's next piece. It returns copying if n can be planned further at once.
func (b *Batch) spreadLocked(n *Need) progress {
	st, d := n.dst.st, n.dst.st.buf.Domain
	refused := n.piece > 0 && n.via == nil
	if n.via != nil {
		n.refusals = 0
	}
	n.releaseLocked()
	if refused {
		n.refusals++
		n.retryAfter = d.spreading.uploadEnded() // a device that lags may be taking all the pieces at once
	}
	if n.retryAfter != nil {
		select {
		case <-n.retryAfter:
			n.retryAfter = nil
		default:
			return b.waitForCopy(st, n.retryAfter)
		}
	}
	piece := n.nextPieceLocked()
	if piece.Empty() {
		return copying
	}
	size, most := piece.Size(), d.Host.Room.Capacity()/spreadShare
	if n.refusals > 0 { // it goes alone, since other pieces may have been in its way
		size = max(size, most)
	}
	if ended := d.spreading.begin(size, most); ended != nil {
		return b.waitForCopy(st, ended)
	}
	leg := &Need{shape: piece, mode: Reads, skipLost: true, turn: n.turn, stop: toSpread, wanted: n.spreads}
	lack := n.stopAtLocked(leg, anyTime)
	if n.piece = size; b.addLack(lack) {
		return lacking
	}
	return copying
}

// waitForCopy notes that a need of st has to wait until ended is closed.
func (b *Batch) waitForCopy(st *State, ended chan struct{}) progress {
	if b.Obstacle == nil {
		b.Obstacle = &Obstacle{State: st, What: "a copy", Changed: ended}
	}
	return blocked
}
