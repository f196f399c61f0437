package coherence

import (
	"cmp"

	"github.com/residency/residency/internal/box"
	"github.com/residency/residency/internal/engine/copier"
	"github.com/residency/residency/internal/transfer"
	"github.com/residency/residency/region"
)

// Planning reads a buffer's state and changes nothing: a need goes in, and copies come out.

// A copyOp is one box from one replica to another.
type copyOp struct {
	copier.Copy          // filled in as its move starts; Done belongs to the goroutine that issues it
	src, dst    *Replica // src is nil for a fill with zeros
	box         box.Box
}

// indirect reports whether c has no direct path, and so goes through the host.
func (c *copyOp) indirect() bool {
	return c.src != nil && c.src.memory.IsDevice() && c.dst.memory.IsDevice() && distance(c.src.memory, c.dst.memory) >= throughHost
}

// relayed reports whether c is made as two copies, by way of the home or a replica on the host. With a
// home on a device it bounces instead, since a shared write must not fail for lack of room on the host.
func (c *copyOp) relayed() bool { return c.indirect() && c.dst.st.buf.Device == nil }

// readsFile reports whether c's source is a user's file.
func (c *copyOp) readsFile() bool {
	return c.src != nil && c.src.memory.IsDisk() && c.src.st.buf.inFile()
}

// planCopiesLocked appends the copies that meet n, except for bytes that it spreads. It reports whether
// there are any of those.
func (st *State) planCopiesLocked(ops []copyOp, n *Need) (_ []copyOp, spreads bool, _ error) {
	first, lost := len(ops), false
	near := cmp.Or(n.leaving, n.dst.memory)
	st.valid.EachMissing(n.shape, n.dst, func(b box.Box, c validSet) bool {
		if c.Loss() != nil {
			lost = n.saves == noSaving && !n.skipLost
			return !lost
		}
		if n.saves != noSaving && !n.picks(c) || n.wanted != nil && !n.wanted(c) {
			return true
		}
		if n.spreads(c) {
			spreads = true
			return true
		}
		src := n.from
		if src == nil {
			src = nearest(c, near)
		}
		if last := len(ops) - 1; last < first || ops[last].src != src || !ops[last].box.Append(b) {
			ops = append(ops, copyOp{Copy: copier.Copy{Turn: n.turn}, src: src, dst: n.dst, box: b})
		}
		return true
	})
	if lost {
		return ops[:first], false, st.lossInLocked(n.shape, false)
	}
	if len(st.tables) > 0 && n.shape.IsContiguous() {
		ops = ops[:first+len(joinAround(ops[first:], n.shape))]
	}
	return ops, spreads, nil
}

// joinAround returns the copies for a range as one, if they bring all of it from one source. Rows that are
// also in some table would otherwise cut it into a copy for each gap between them.
func joinAround(ops []copyOp, s region.Shape) []copyOp {
	left := s.Size()
	for i := range ops {
		if left -= ops[i].box.Size(); ops[i].src != ops[0].src {
			return ops
		}
	}
	if len(ops) < 2 || left > 0 {
		return ops
	}
	ops[0].box = box.Row(s.Bounds())
	return ops[:1]
}

// How far a source is from a destination.
const (
	sameDevice = iota
	peerDevice
	overLink // one end is the host
	overDisk // from the disk, or to it from a device
	throughHost
	lastResort // its device is lost or being detached
)

func distance(src, dst *Memory) int {
	switch {
	case src == dst:
		return sameDevice
	case !src.lasts():
		return lastResort
	case src.IsDisk() || dst.IsDisk() && src.IsDevice():
		return overDisk
	case src.IsHost() || dst.IsHost():
		return overLink
	case dst.reaches(src):
		return peerDevice
	}
	return throughHost
}

func (m *Memory) reaches(src *Memory) bool {
	_, ok := m.Peers.Load(src.Serial)
	return ok
}

// nearest returns the best source for dst, or nil if it can be filled with zeros. Of two
// that are as near it takes the one with more bytes, which makes for fewer copies.
func nearest(c validSet, dst *Memory) (best *Replica) {
	if c.Zero() {
		return nil
	}
	for r := range c.All {
		if best == nil {
			best = r
		} else if d, o := distance(r.memory, dst), distance(best.memory, dst); d < o || d == o && r.totals.Valid > best.totals.Valid {
			best = r
		}
	}
	return best
}

// appendRectsLocked appends c, cut where its rows are not evenly spaced in one of its
// replicas, or where it exceeds limit bytes.
func appendRectsLocked(ops []copyOp, c copyOp, limit int64) []copyOp {
	size := c.box.Size()
	if size <= limit && c.src.evenLocked(c.box) && c.dst.evenLocked(c.box) {
		return append(ops, c)
	}
	var parts []box.Box
	for _, t := range [...]*rowTable{c.src.rows(), c.dst.rows()} {
		if t != nil && c.box.Rows == 1 && !t.even(c.box) {
			parts = t.cut(c.box)
		}
	}
	if parts == nil {
		at := limit
		if size <= limit {
			at = size / 2
		}
		low, high := c.box.Cut(at)
		parts = []box.Box{low, high}
	}
	for _, c.box = range parts {
		ops = appendRectsLocked(ops, c, limit)
	}
	return ops
}

// evenLocked reports whether the rows of b are evenly spaced in r, which may be nil, or else if b is
// listed whether they have numbers there.
func (r *Replica) evenLocked(b box.Box) bool {
	switch {
	case r == nil || r.storage == nil:
		return true
	case r.table != nil && !r.table.even(b):
		return false
	case r.tear() != nil:
		return b.Rows == 1 && r.offsetOfLocked(b.Lo+b.Width-1)-r.offsetOfLocked(b.Lo) == b.Width-1
	case b.Rows == 1 || r.shape.IsContiguous():
		return true
	}
	return b.List() == nil && (b.Rows == 2 || box.Affine(r.shape, b.Lo, region.Dim{Count: b.Rows, Stride: b.Pitch}))
}

// locateLocked tells the copier where c's ends are, and pins the slots that they are in.
func (c *copyOp) locateLocked() {
	b := c.box
	c.To, c.Rect = c.dst, transfer.Rect{Width: b.Width, Rows: b.Rows}
	if c.src != nil {
		c.From, c.Bounces = c.src, c.indirect()
		pinned := c.dst.st.pinned
		c.Pinned = len(pinned) > 0 && (pinned[c.src.memory] != nil || pinned[c.dst.memory] != nil)
	}
	if b.List() != nil && b.Rows > 1 {
		c.Rows = &transfer.Rows{Width: b.Width, Dst: c.dst.listLocked(b)}
		if c.Rows.Src = c.Rows.Dst; c.src != nil {
			c.Rows.Src = c.src.listLocked(b)
		}
	} else {
		at := func(r *Replica) (offset, pitch int64) {
			offset = r.offsetOfLocked(b.Lo)
			if b.Rows > 1 {
				pitch = r.offsetOfLocked(b.Lo+b.Pitch) - offset
			}
			return offset, pitch
		}
		c.Rect.Dst, c.Rect.DstPitch = at(c.dst)
		c.Rect.Src, c.Rect.SrcPitch = at(cmp.Or(c.src, c.dst))
	}
	c.pinLocked(1)
}

// listLocked returns where the rows of b, which is listed, lie in r.
func (r *Replica) listLocked(b box.Box) transfer.List {
	if t := r.rows(); t != nil {
		return transfer.List{Origin: r.start, Rows: t.FindAll(b.List())}
	}
	return transfer.List{Origin: r.offsetOfLocked(b.Lo) - b.Lo, Rows: b.List()}
}

// pinLocked adds n pins to the slots of c's ends that are tables.
func (c *copyOp) pinLocked(n int32) {
	for i, r := range [...]*Replica{c.dst, c.src} {
		switch t := r.rows(); {
		case t == nil:
		case c.Rows == nil:
			t.Pin([]int32{t.Find(int32(c.box.Lo / t.width))}, n)
		case i == 0:
			t.Pin(c.Rows.Dst.Rows, n)
		default:
			t.Pin(c.Rows.Src.Rows, n)
		}
	}
}
