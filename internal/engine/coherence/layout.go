package coherence

import (
	"github.com/residency/residency/internal/box"
	"github.com/residency/residency/region"
)

// This file says where the bytes of a grant lie. It reads only what is immutable, so a
// lease needs no lock while its replica grows.

// A packing is the layout of a view in a packed replica, or of rows.
type packing struct {
	seating *seating     // in place of the rest
	in      region.Shape // the replica's shape, when the grant was made
	used    region.Shape // the view's bytes there, counted from its lowest
}

// seating returns nil unless g is of rows.
func (g *Grant) seating() *seating {
	if g.packing == nil {
		return nil
	}
	return g.packing.seating
}

// setPacking sets the packing of a new grant, if its bytes lie at other strides in its
// replica than in the buffer.
func (g *Grant) setPacking() {
	v, in := g.view, g.replica.shape
	if g.shape.IsContiguous() || in.IsContiguous() {
		return
	}
	g.packing = &packing{in: in}
	if g.packing.used = region.Contiguous(region.Range{Hi: g.size()}); g.size() == g.shape.Size() {
		return
	}
	elem := g.replica.st.buf.Elem
	if in.Rank(g.shape.Bounds().Hi)-in.Rank(g.shape.Bounds().Lo) == g.shape.Bounds().Len() { // within one row
		g.packing = nil
		return
	}
	dims := v.inBytes(elem)
	for i := range dims {
		dims[i].Stride = g.stride(i)
	}
	// It has no more rows than the view, so it is within every limit.
	g.packing.used, _ = region.Strided(g.offsetOf(int64(v.origin)*elem)-g.offset, elem, dims...)
}

// offsetOf returns where a byte of g is, in its replica's Mem.
func (g *Grant) offsetOf(off int64) int64 {
	lo := g.shape.Bounds().Lo
	if g.packing == nil {
		return g.offset + off - lo
	}
	return g.offset + g.packing.in.Rank(off) - g.packing.in.Rank(lo)
}

// size returns the bytes from g's lowest to its highest.
func (g *Grant) size() int64 {
	if s := g.seating(); s != nil {
		return int64(s.count) * s.width
	}
	return g.offsetOf(g.shape.Bounds().Hi) - g.offset
}

// used returns g's bytes, counted from its lowest.
func (g *Grant) used() region.Shape {
	if s := g.seating(); s != nil {
		return box.ShapeOfRows(s.width, box.Listed(s.slots), false)
	}
	if g.packing != nil {
		return g.packing.used
	}
	return g.shape.Shift(-g.shape.Bounds().Lo)
}

// stride returns the bytes from one element to the next along a dimension of g's view.
func (g *Grant) stride(dim int) int64 {
	d, elem := g.view.dims[dim], g.replica.st.buf.Elem
	stride, origin := int64(d.Stride)*elem, int64(g.view.origin)*elem
	if d.Count == 1 {
		return stride
	}
	return g.offsetOf(origin+stride) - g.offsetOf(origin)
}

// Runs yields where each run of g's bytes is in its replica's Mem, lowest first.
func (g *Grant) Runs(yield func(region.Range) bool) {
	g.used().Shift(g.offset).Runs()(yield)
}
