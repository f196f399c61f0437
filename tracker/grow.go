package tracker

import (
	"slices"

	"github.com/residency/residency/internal/box"
	"github.com/residency/residency/region"
)

// A range outgrows a replica that has at least half of it: a cache that is appended to, or
// a window that slides. The replica then grows in place, if the device memory beside it is
// free. Otherwise the new replica gets headroom: free memory beside it, which stays free
// for any request that is short of room.

// A growth is what a new replica asks for, to take over from one that was outgrown.
type growth struct {
	old      *replica
	shape    region.Shape // of the new replica
	headroom int64        // after it, or before it if negative
	least    int64        // the part that is worth evicting cold replicas for
	coldAt   uint64       // a replica is cold if it has not been acquired since
}

// A range that has grown to this fraction of the room takes all the headroom that it can.
// Doubling further would end with two replicas that do not fit side by side.
const lastGrowthShare = 32

// outgrownLocked returns a replica that g has outgrown, and the shape that it would need.
func (g *group) outgrownLocked() (old *replica, grown region.Shape) {
	p := g.first()
	own, ok := box.Plane(g.shape)
	if !ok || p.q.exact {
		return nil, grown
	}
	middle := own.Lo + own.Width/2
	if own.Rows > 1 {
		middle = own.Lo + own.Rows/2*own.Pitch
	}
	for r := range p.st.onLocked(p.mem).replicas.Overlapping(region.Contiguous(region.Range{Lo: middle - 1, Hi: middle + 1})) {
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

// growLocked extends a replica that g has outgrown, and returns it. If it cannot, it returns
// nil, and notes the headroom that a new one should have.
func (g *group) growLocked() *replica {
	g.growth = nil
	old, grown := g.outgrownLocked()
	if old == nil {
		return nil
	}
	p := g.first()
	m, size := p.mem, g.shape.Size()
	room, _ := m.pool.Room(m.reserved.Load())
	// A window leaves old bytes behind, so its replica must leave room for the next one. Where
	// that would leave it little headroom, it takes all that it can, and will slide.
	sliding, most := grown.Size() > size, room/2
	if most < size+size/2 {
		most = room
	}
	e := extension{old, old.shape, grown, old.block.Offset(), old.block.Size(), old.cost()}
	if (!sliding || grown.Size() <= most) && m.queue.Ahead(&p.q.waiter) == nil && old.extendLocked(grown) {
		if old.cost() > e.cost {
			p.q.extended = append(p.q.extended, e)
		}
		return old
	}

	shape := g.shape
	if grown.Size() <= size+size/8 && m.aligned(g.padIn(grown)+grown.Size()) <= min(m.info.MaxAlloc, max(most, m.aligned(size))) { // so that it covers the old one
		shape = grown
	}
	own, _ := box.Plane(g.shape)
	left, sign := p.st.buf.size()-own.Bounds().Hi, int64(1)
	if own.Bounds().Hi <= old.shape.Bounds().Hi {
		left, sign = own.Lo, -1
	}
	if own.Rows > 1 {
		left = left / own.Pitch * own.Width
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
	g.growth = &growth{old, shape, sign * headroom, least, old.rank.Born()}
	return nil
}

// extendLocked gives r the shape s, which continues its own, if its block can grow in place.
func (r *replica) extendLocked(s region.Shape) bool {
	m, old := r.memory, r.shape.Bounds()
	start := r.start - s.Rank(old.Lo)
	before := m.aligned(max(0, r.block.Offset()-start))
	size := start - (r.block.Offset() - before) + s.Size()
	if size > m.info.MaxAlloc || r.promised || r.lasting && r.refs > 0 { // Hold may be about to fix its shape
		return false
	}
	block, ok := r.block.Extend(before, size)
	if !ok {
		return false
	}
	r.st.reshapeLocked(r, s)
	r.start, r.exact, r.lasting = start, block.Exact(), false
	m.mu.Lock()
	m.resizeLocked(r, block)
	m.mu.Unlock()
	for _, added := range [...]region.Range{{Lo: s.Bounds().Lo, Hi: old.Lo}, {Lo: old.Hi, Hi: s.Bounds().Hi}} {
		for o := range r.st.onLocked(m).replicas.Overlapping(region.Contiguous(added)) {
			r.st.noteIfCoveredLocked(o, r)
		}
	}
	return true
}

// An extension is a growth in place that took room.
type extension struct {
	r                  *replica
	from, to           region.Shape
	offset, size, cost int64 // of the block before
}

// undo follows the failure of e's request. It does nothing if the replica has come into use, or
// has bytes in its new part.
func (e extension) undo() {
	r, st, m := e.r, e.r.st, e.r.memory
	st.mu.Lock()
	defer st.mu.Unlock()
	if !r.idleLocked() || !r.shape.Equal(e.to) || r.totals.Valid > st.valid.Count(e.from, func(c validSet) bool { return c.Has(r) }) || r.shutLocked() {
		return
	}
	st.removeGrantsLocked(r)
	r.start += e.to.Rank(e.from.Bounds().Lo)
	st.reshapeLocked(r, e.from)
	m.mu.Lock() // before the pool has the room back, or it could be counted twice
	m.resizeLocked(r, r.block.Part(e.offset-r.block.Offset(), e.size))
	m.mu.Unlock()
	r.exact = r.block.Exact()
	m.roomGrew()
}

// roomyLocked returns the shape for a new replica of g: its own, or one that is likely to
// serve the next accesses too.
func (g *group) roomyLocked() region.Shape {
	p := g.first()
	if p.q.exact {
		return g.shape
	}
	for _, s := range [...]region.Shape{g.likeOther(), g.widerLocked()} {
		if !s.Empty() && g.padIn(s) == 0 && s.Size() <= p.mem.info.MaxAlloc && g.liesIn(s) {
			return s
		}
	}
	if g.growth != nil {
		return g.growth.shape
	}
	return g.shape
}

// likeOther returns the shape of a slightly larger read that a set has beside the write g, in
// another buffer of the same size. That is a step of a stencil, and the next step swaps the
// buffers: a replica of just the interior would be outgrown at once.
func (g *group) likeOther() region.Shape {
	p := g.first()
	if p.writes() && len(p.q.groups) <= maxEvents {
		for _, o := range p.q.groups {
			if r := o.first(); r.mem == p.mem && r.st != p.st && !r.writes() && r.st.buf.size() == p.st.buf.size() &&
				o.shape.Size() <= g.shape.Size()*5/4 && o.shape.Covers(g.shape) {
				return o.shape
			}
		}
	}
	return region.Shape{}
}

// widerLocked returns g's shape with rows of twice the width, if they have outgrown those of
// a packed replica and there is free room. Such headroom is part of the replica.
func (g *group) widerLocked() region.Shape {
	p := g.first()
	if !g.anyPitch || g.shape.IsContiguous() {
		return region.Shape{}
	}
	bounds := g.shape.Bounds()
	width, outer := box.Dims(g.shape)
	if width == 0 {
		return region.Shape{}
	}
	for r := range p.st.onLocked(p.mem).replicas.Overlapping(byteAt(bounds.Lo)) {
		oldWidth, oldOuter := box.Dims(r.shape)
		if r.shape.Bounds().Lo != bounds.Lo || !slices.Equal(oldOuter, outer) || 2*oldWidth < width {
			continue
		}
		wider := width + min(width, outer[0].Stride-width, p.st.buf.size()-bounds.Hi)
		if s, err := region.Strided(bounds.Lo, wider, outer...); err == nil && s.Size() <= p.mem.pool.Longest() {
			return s
		}
	}
	return region.Shape{}
}
