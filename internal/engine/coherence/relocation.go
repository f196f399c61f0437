package coherence

import (
	"slices"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/alloc"
	"github.com/residency/residency/internal/engine/copier"
	"github.com/residency/residency/internal/engine/room"
	"github.com/residency/residency/internal/transfer"
	"github.com/residency/residency/region"
)

// A Relocation takes an idle replica to another place in its memory, to join free room. Its goroutine
// makes the Copy, and then calls End. Meanwhile the replica is moving, and whoever wants it waits.
type Relocation struct {
	Copy copier.Copy

	r     *Replica
	from  alloc.Block
	to    alloc.Block // zero for a slide within its arena, during which its block spans both places
	guard *move
}

// A tear is what a slide that has failed half way leaves: some bytes of the block lie at their new
// place. Each is still whole in one place or the other, so the replica can be read until it is evicted.
type tear struct {
	moved region.Range // where they were in the replica's Mem
	by    int64
}

func (r *Replica) tearLocked(moved region.Range, by int64) {
	if r.st.tears == nil {
		r.st.rareLocked().tears = map[*Replica]*tear{}
	}
	r.st.tears[r] = &tear{moved, by}
}

// tear returns nil unless r has been torn. It needs st.mu.
func (r *Replica) tear() *tear {
	if r.st.tears == nil {
		return nil
	}
	return r.st.tears[r]
}

// displace returns where the byte is that was at an offset. t may be nil.
func (t *tear) displace(at int64) int64 {
	if t != nil && t.moved.Lo <= at && at < t.moved.Hi {
		return at + t.by
	}
	return at
}

// A blockPlace is a block that no replica has yet, as the end of a copy.
type blockPlace struct {
	*Replica
	block alloc.Block
}

// Relocate begins a move of r, whose To has been allocated unless it slides. It returns nil if r is in
// use, or has changed since that was planned.
func (r *Replica) Relocate(m alloc.Move) *Relocation {
	st, in := r.st, r.memory.Room
	st.mu.Lock()
	defer st.mu.Unlock()
	l := &Relocation{r: r, from: r.block(), to: m.To}
	if !r.idleLocked() || r.phase != live || r.promised || !l.from.Is(m.From) || st.usable(r.memory) != nil || r.shutLocked() {
		return nil
	}
	if m.By == 0 && m.To.Cost() < r.size() { // it has grown within its block
		return nil
	}
	l.Copy = copier.Copy{From: r, To: r, Rect: transfer.Rect{Dst: l.from.Offset() + m.By, Src: l.from.Offset(), Width: r.size(), Rows: 1}}
	if m.By == 0 {
		l.Copy.To, l.Copy.Rect.Dst = blockPlace{r, m.To}, m.To.Offset()
	} else {
		var ok bool
		in.Rehouse(r, func(b alloc.Block) (wide alloc.Block) {
			wide, ok = b.Span(m.By)
			return wide
		})
		if !ok {
			return nil
		}
	}
	st.removeGrantsLocked(r)
	in.BeginChange()
	r.phase, l.guard = moving, r.guardLocked()
	return l
}

// guardLocked keeps every copy of r's bytes waiting, as a write-back does, until the result is published.
func (r *Replica) guardLocked() *move {
	f := &move{st: r.st, to: r.memory, shape: r.shape, writeBack: true}
	f.registerLocked()
	return f
}

// End follows the copy, of which so many bytes have been made: the lowest, unless it slides up. It returns the
// block that the caller has to free, which may be zero.
func (l *Relocation) End(copied int64) (spare alloc.Block) {
	r, c, in := l.r, l.Copy.Rect, l.r.memory.Room
	r.st.mu.Lock()
	defer r.st.mu.Unlock()
	defer in.EndChange(nil, true)
	by, slides := c.Dst-c.Src, l.to.Cost() == 0
	switch {
	case !slides && copied < c.Width:
		spare = l.to
	case !slides:
		spare = l.from
		in.Resize(r, func(alloc.Block) alloc.Block { return l.to })
		r.mem, r.start, r.exact, r.lasting = l.to.Mem(), r.start+by, l.to.Exact(), l.to.Snug()
	case copied == 0 || copied == c.Width:
		if copied == 0 {
			by = 0
		}
		in.Rehouse(r, func(b alloc.Block) alloc.Block { return b.Part(c.Src+by-b.Offset(), l.from.Size()) })
		r.start += by
	case by < 0:
		r.tearLocked(region.Range{Lo: c.Src, Hi: c.Src + copied}, by)
	default:
		r.tearLocked(region.Range{Lo: c.Src + c.Width - copied, Hi: c.Src + c.Width}, by)
	}
	r.reviveLocked()
	l.guard.publishLocked()
	return spare
}

// wayLocked returns the room for r to grow in place by some bytes, for which its neighbours move.
func (r *Replica) wayLocked(before, after int64) *Lack {
	l := &Lack{Memory: r.memory, Optional: true}
	l.For, l.Spare, l.Grows, l.Growth = room.ForGrowth, true, r, alloc.Growth{Block: r.block(), Before: before, After: after}
	return l
}

// elsewhereLocked returns a larger block for r to move into, which has headroom up to a final size. It returns nil if r
// cannot move now.
func (r *Replica) elsewhereLocked(size, headroom, final int64) *Lack {
	if slices.ContainsFunc(r.grants, (*Grant).leased) || r.inDoubtLocked() || r.promised { // its refs may be the caller's
		return nil
	}
	l := &Lack{Memory: r.memory, Optional: true, Mover: &alloc.Move{Owner: r, From: r.block()}}
	l.Block = alloc.Request{Size: size, Owner: r, Headroom: headroom, Final: final}
	l.Spare, l.Grows, l.Cold = true, r, room.NoneCold
	if r.memory.Room.Check(&l.Demand) != nil {
		return nil
	}
	return l
}

// Mem implements copier.Place.
func (p blockPlace) Mem() device.Mem { return p.block.Mem() }
