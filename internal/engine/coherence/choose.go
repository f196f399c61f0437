package coherence

import (
	"cmp"
	"slices"

	"github.com/residency/residency/internal/box"
	"github.com/residency/residency/internal/engine/fault"
	"github.com/residency/residency/region"
)

// This file picks an existing replica for a group.

// mandatedLocked returns the replica that g has no choice but to use, if there is one: the home, or
// a held one.
func (g *group) mandatedLocked() (*Replica, error) {
	p := g.first()
	if g.atHome() {
		return &p.State.home, nil
	}
	if p.State.held.Len() == 0 {
		return nil, nil
	}
	var found *Replica
	for _, member := range g.parts {
		bounds := member.Shape.Bounds()
		if r := p.State.heldOnLocked(p.mem, bounds); r != nil && r.shape.Bounds().Contains(bounds) {
			found = r
		}
	}
	switch {
	case found == nil:
		return nil, nil
	case g.seats != nil && !found.shape.Bounds().Contains(g.shape.Bounds()):
		return nil, nil
	case !found.shape.Bounds().Contains(g.shape.Bounds()):
		return nil, fault.New(fault.ErrAlignment, "%s and what overlaps it in the set are partly outside held bytes %v", p, found.shape)
	case g.seats != nil && !g.rowsLieIn(found):
		return nil, nil
	case !g.alignedIn(found.shape, found.start):
		return nil, fault.New(fault.ErrAlignment, "%s lie in held bytes %v, and %q aligns to %d B", g.anchor, found.shape, p.mem, p.mem.Info.Align)
	}
	return found, nil
}

// chooseLocked returns the existing replica that serves g best, if any does.
func (g *group) chooseLocked() (best *Replica) {
	p := g.first()
	if known := p.State.findGrantLocked(p); known != nil && known.replica.rows() == nil && known.replica.storage != nil {
		if r := known.replica; r.covered == 0 && g.suitsLocked(r) && (!p.reads() || p.State.validInLocked(p.Shape, r)) {
			return r
		}
	}
	for r := range p.State.onLocked(p.mem).replicas.Overlapping(byteAt(g.shape.Bounds().Lo)) {
		if g.suitsLocked(r) && (best == nil || g.prefersLocked(r, best)) {
			best = r
		}
	}
	if g.seats != nil && (best == nil || !p.State.validInLocked(g.shape, best)) {
		return cmp.Or(g.chooseTableLocked(), best)
	}
	return best
}

func (g *group) suitsLocked(r *Replica) bool {
	p := g.first()
	if r.phase > live || r.promised && p.q.Purpose == ForHold || !g.liesIn(r.shape) || !g.alignedIn(r.shape, r.start) || g.seats != nil && !g.rowsLieIn(r) {
		return false
	}
	if p.q.Exact && (r.size() != g.size() || r.phase == live && !r.exact && (p.q.Purpose != ForHold || !r.lasting)) {
		return false
	}
	return !r.awaited || p.mem.Room.MayUse(&p.q.Asker, r)
}

// alignedIn reports whether g is aligned in a replica of s that starts at start.
func (g *group) alignedIn(s region.Shape, start int64) bool {
	return g.anchor == nil || start&(g.anchor.mem.Info.Align-1) == g.padIn(s)
}

// liesIn reports whether a replica of s would have g's bytes in a layout that g accepts.
func (g *group) liesIn(s region.Shape) bool {
	bounds := g.shape.Bounds()
	switch {
	case !s.Covers(g.shape):
		return false
	case g.seats != nil || g.shape.IsContiguous() || s.Size() == g.shape.Size():
		return true
	case !g.anyPitch && s.Rank(bounds.Hi)-s.Rank(bounds.Lo) != g.shape.Size():
		return false
	}
	return s.IsContiguous() || !slices.ContainsFunc(g.parts, func(p *Part) bool {
		v, elem := p.src.view, p.State.buf.Elem
		return !box.Affine(s, int64(v.origin)*elem, append(v.inBytes(elem), region.Dim{Count: elem, Stride: 1})...)
	})
}

// prefersLocked reports whether r serves g better than o. What has more of the bytes
// does. Otherwise a write keeps the larger one up to date, and a read ties up the smaller.
func (g *group) prefersLocked(r, o *Replica) bool {
	p := g.first()
	missing := func(r *Replica) (n int64) {
		if p.reads() && !p.State.allValidInLocked(r) {
			p.State.valid.EachMissing(p.Shape, r, func(b box.Box, _ validSet) bool {
				n += b.Size()
				return true
			})
		}
		return n
	}
	larger := cmp.Compare(r.size(), o.size())
	if !p.writes() && r.covered == 0 && o.covered == 0 {
		larger = -larger
	}
	return cmp.Or(cmp.Compare(missing(o), missing(r)), larger) > 0
}
