package coherence

import (
	"slices"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/alloc"
	"github.com/residency/residency/internal/box"
	"github.com/residency/residency/region"
)

// A range outgrows a replica that has at least half of it: a cache that is appended to, or
// a window that slides. The replica then grows in place, if the device memory beside it is
// free. Otherwise the new replica gets headroom: free memory beside it, which stays free
// for any request that is short of room. A Write of the bytes that come next goes into that headroom.

// A growth is what a new replica asks for, to take over from one that was outgrown.
type growth struct {
	old      *Replica
	shape    region.Shape // of the new replica
	headroom int64        // after it, or before it if negative
	least    int64        // the part that is worth evicting cold replicas for
	final    int64        // the most bytes that it can ever have
	coldAt   uint64       // a replica is cold if it has not been acquired since
}

// A range that has grown to this fraction of the room takes all the headroom that it can.
// Doubling further would end with two replicas that do not fit side by side, and the
// appends of bench/growth's TestPatterns would cross the link again.
const lastGrowthShare = 32

// outgrownLocked returns a replica that g has outgrown, and the shape that it would need.
func (g *group) outgrownLocked() (old *Replica, grown region.Shape) {
	p := g.first()
	own, ok := box.Plane(g.shape)
	if !ok || p.q.Exact {
		return nil, grown
	}
	middle := own.Lo + own.Width/2
	if own.Rows > 1 {
		middle = own.Lo + own.Rows/2*own.Pitch
	}
	for r := range p.State.onLocked(p.mem).replicas.Overlapping(region.Contiguous(region.Range{Lo: middle - 1, Hi: middle + 1})) {
		s, ok := union(r.shape, own)
		shared := r.shape.Size() + g.shape.Size() - s.Size()
		if ok && r.phase == live && r.holds == nil && 2*shared >= g.shape.Size() && s.Size() > r.shape.Size() &&
			g.alignedIn(s, r.start-s.Rank(r.shape.Bounds().Lo)) && (old == nil || r.serial > old.serial) {
			old, grown = r, s
		}
	}
	return old, grown
}

// union returns s and b as one shape, if b continues s: both are ranges, or the same
// columns of rows. They overlap or touch.
func union(s region.Shape, b box.Box) (region.Shape, bool) {
	a, ok := box.Plane(s)
	hull := s.Bounds().Hull(b.Bounds())
	switch {
	case !ok:
	case a.Rows == 1 && b.Rows == 1:
		return region.Contiguous(hull), true
	case a.Rows > 1 && b.Rows > 1 && a.Width == b.Width && a.Pitch == b.Pitch && (a.Lo-b.Lo)%a.Pitch == 0:
		all, err := region.Strided(hull.Lo, a.Width, region.Dim{Count: hull.Len()/a.Pitch + 1, Stride: a.Pitch})
		return all, err == nil
	}
	return region.Shape{}, false
}

// growLocked extends a replica that g has outgrown, and returns it. If it cannot, it may return the
// room for that. Otherwise it notes the headroom that a new one should have.
func (g *group) growLocked() (*Replica, *Lack) {
	g.growth = nil
	old, grown := g.outgrownLocked()
	if old == nil {
		return g.appendLocked(), nil
	}
	p := g.first()
	m, size := p.mem, g.shape.Size()
	room := m.Room.Capacity()
	// A window leaves old bytes behind, so its replica must leave room for the next one. Where
	// that would leave it little headroom, it takes all that it can, and will slide.
	sliding, most := grown.Size() > size, room/2
	if most < size+size/2 {
		most = room
	}
	if (!sliding || grown.Size() <= most) && p.q.extendLocked(old, grown) {
		return old, nil
	}
	shape := g.shape
	if grown.Size() <= size+size/8 && m.Room.Aligned(g.padIn(grown)+grown.Size()) <= min(m.Info.MaxAlloc, max(most, m.Room.Aligned(size))) { // so that it covers the old one
		shape = grown
	}
	own, _ := box.Plane(g.shape)
	left, sign := p.State.buf.Size()-own.Bounds().Hi, int64(1)
	if own.Bounds().Hi <= old.shape.Bounds().Hi {
		left, sign = own.Lo, -1
	}
	if own.Rows > 1 {
		left = left / own.Pitch * own.Width
	}
	if !sliding {
		if lack := g.makeWayLocked(old, grown, left); lack != nil {
			return nil, lack
		}
	}
	least := min(left, size)
	headroom := least
	if sliding {
		headroom = max(0, min(least, most-size))
		if least = headroom; most == room {
			least = 0
		}
	} else if size > room/lastGrowthShare {
		headroom = left
	}
	g.growth = &growth{old: old, shape: shape, headroom: sign * headroom, least: least, coldAt: old.Entry().Born()}
	if !sliding {
		g.growth.final = size + left
	}
	return nil, nil
}

// makeWayLocked returns the next way for r to get a shape, after which it could grow by so many more bytes. Its
// neighbours may move, or else it moves itself. While the replicas that grow are small, a new one is quicker. But
// a set of large ones would not fit beside their successors: TestBuffersThatGrowTogetherStayOnTheDevice.
func (g *group) makeWayLocked(r *Replica, s region.Shape, left int64) *Lack {
	q, in := g.first().q, r.memory.Room
	before, size := r.extensionLocked(s)
	after := max(0, size-before-r.cost())
	if g.asked == 2 || q.Purpose != ForLease || before > 0 && after > 0 || !in.Pool.GrowsLarge(2*size) || in.Behind(&q.Asker, 0) != nil {
		return nil
	}
	if g.asked++; g.asked == 1 {
		return r.wayLocked(before, after)
	}
	if before > 0 {
		return nil
	}
	if size <= in.Capacity()/lastGrowthShare {
		return r.elsewhereLocked(size, min(left, size), size+left)
	}
	return r.elsewhereLocked(size, left, size+left)
}

// appendLocked extends the replica in whose headroom g is a Write, and returns it, or nil. In a replica of
// their own the bytes would be copied for the next read, which the device cannot order: TestRowsAreAppendedInPlace.
func (g *group) appendLocked() *Replica {
	p := g.first()
	own, ok := box.Plane(g.shape)
	if !ok || p.q.Exact || p.reads() || own.Lo == 0 {
		return nil
	}
	for r := range p.State.onLocked(p.mem).replicas.Overlapping(byteAt(own.Lo - 1)) {
		s, ok := union(r.shape, own)
		if ok && r.phase == live && r.holds == nil && r.block().Grows() && s.Size() > r.shape.Size() && g.alignedIn(s, r.start-s.Rank(r.shape.Bounds().Lo)) {
			if g.appends = p.q.extendLocked(r, s); g.appends {
				return r
			}
			break
		}
	}
	return nil
}

// extendLocked is Replica.extendLocked that q can take back. It takes no room that another request waits for.
func (q *Request) extendLocked(r *Replica, s region.Shape) bool {
	e := extension{r: r, from: r.shape, to: s, offset: r.block().Offset(), size: r.block().Size(), cost: r.cost()}
	if r.memory.Room.Behind(&q.Asker, 0) != nil || !r.extendLocked(s) {
		return false
	}
	if e.mem, e.start = r.mem, r.start; r.cost() > e.cost {
		q.extended = append(q.extended, e)
	}
	return true
}

// extensionLocked returns how much earlier r's block would have to start for the shape s, and its size then.
func (r *Replica) extensionLocked(s region.Shape) (before, size int64) {
	start := r.start - s.Rank(r.shape.Bounds().Lo)
	before = r.memory.Room.Aligned(max(0, r.block().Offset()-start))
	return before, start - (r.block().Offset() - before) + s.Size()
}

// extendLocked gives r the shape s, which continues its own, if its block can grow in place.
func (r *Replica) extendLocked(s region.Shape) bool {
	m, old := r.memory, r.shape.Bounds()
	start := r.start - s.Rank(old.Lo)
	before, size := r.extensionLocked(s)
	if size > m.Info.MaxAlloc || r.promised || r.lasting && r.refs > 0 { // a hold may be about to fix its shape
		return false
	}
	block, ok := m.Room.Extend(r, before, size)
	if !ok {
		return false
	}
	r.st.reshapeLocked(r, s)
	r.start, r.exact, r.lasting = start, block.Exact(), false
	m.Room.Resize(r, func(alloc.Block) alloc.Block { return block })
	for _, added := range [...]region.Range{{Lo: s.Bounds().Lo, Hi: old.Lo}, {Lo: old.Hi, Hi: s.Bounds().Hi}} {
		for o := range r.st.onLocked(m).replicas.Overlapping(region.Contiguous(added)) {
			r.st.noteIfCoveredLocked(o, r)
		}
	}
	return true
}

// An extension is a growth in place that took room.
type extension struct {
	r                  *Replica
	from, to           region.Shape
	offset, size, cost int64 // of the block before

	// Where r lay afterwards.
	mem   device.Mem
	start int64
}

// Shrink takes back the growths of q, which has failed.
func (q *Request) Shrink() {
	for _, e := range slices.Backward(q.extended) {
		e.undo()
	}
}

// undo does nothing if the replica has moved or come into use, or has bytes in its new part.
func (e extension) undo() {
	r, st := e.r, e.r.st
	st.mu.Lock()
	defer st.mu.Unlock()
	if r.phase != live || r.mem != e.mem || r.start != e.start {
		return
	}
	if !r.idleLocked() || !r.shape.Equal(e.to) || r.totals.Valid > st.valid.Count(e.from, func(c validSet) bool { return c.Has(r) }) || r.shutLocked() {
		return
	}
	st.removeGrantsLocked(r)
	r.start += e.to.Rank(e.from.Bounds().Lo)
	st.reshapeLocked(r, e.from)
	r.memory.Room.Resize(r, func(b alloc.Block) alloc.Block { return b.Part(e.offset-b.Offset(), e.size) })
	r.exact = r.block().Exact()
	r.memory.Room.Grew()
}
