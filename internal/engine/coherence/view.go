package coherence

import (
	"fmt"
	"math"
	"slices"

	"github.com/residency/residency/internal/engine/fault"
	"github.com/residency/residency/region"
)

// A Dim is tracker.Dim.
type Dim struct{ Count, Stride int }

// A view is the definition of a tracker.View or of tracker.Rows, and the bytes that it comes to. It is immutable.
type view struct {
	origin int
	dims   []Dim
	rows   *rowList // in place of those
	shape  region.Shape
	hash   int
	err    error // returned by its acquires
}

// View returns the handle of a view, which keeps dims.
func (b *Buffer) View(origin int, dims []Dim) *Handle { return b.view(origin, dims, nil) }

// Crop is tracker.View.Crop, for a handle that is nil or a view's.
func (h *Handle) Crop(dim, lo, hi int) *Handle {
	if h == nil || h.view.err != nil {
		return h
	}
	old := h.view
	if dim < 0 || dim >= len(old.dims) || lo < 0 || lo > hi || hi > old.dims[dim].Count {
		return h.buf.view(0, nil, fault.New(fault.ErrRange, "crop [%d,%d) of dimension %d of %v", lo, hi, dim, old.dims))
	}
	dims := slices.Clone(old.dims)
	dims[dim].Count = hi - lo
	origin := old.origin
	if lo < hi && !old.shape.Empty() {
		origin += lo * dims[dim].Stride
	}
	return h.buf.view(origin, dims, nil)
}

// Viewed returns an access through a handle that is nil or a view's.
func (h *Handle) Viewed(mode Flags) Access {
	if h == nil {
		return Access{}
	}
	return Access{src: h, at: elements{lo: h.view.hash}, flags: mode | viewed}
}

func (b *Buffer) view(origin int, dims []Dim, err error) *Handle {
	both := &struct {
		h Handle
		v view
	}{v: view{origin: origin, dims: dims, err: err}}
	v := &both.v
	if err == nil {
		v.shape, v.err = b.strided(origin, dims)
	}
	hash := mix(0, uint64(origin))
	for _, d := range dims {
		hash = mix(mix(hash, uint64(d.Count)), uint64(d.Stride))
	}
	v.hash = int(hash)
	both.h.buf, both.h.view = b, v
	return &both.h
}

func (b *Buffer) strided(origin int, dims []Dim) (region.Shape, error) {
	bad := func(why any) (region.Shape, error) {
		return region.Shape{}, fault.New(fault.ErrRange, "view %v from %d of buffer %q with %d elements: %v",
			dims, origin, b.String(), b.Count, why)
	}
	if origin < 0 || origin > b.Count {
		return bad("origin outside it")
	}
	if limit := math.MaxInt64 / b.Elem; slices.ContainsFunc(dims, func(d Dim) bool { return int64(d.Stride) > limit || int64(d.Stride) < -limit }) {
		return bad("stride overflows")
	}
	if b.overreaches(origin, dims) { // first, as Strided may have to list every row
		return bad("it reaches outside it")
	}
	s, err := region.Strided(int64(origin)*b.Elem, b.Elem, (&view{dims: dims}).inBytes(b.Elem)...)
	if err != nil {
		return region.Shape{}, fmt.Errorf("tracker: %w: view of buffer %q: %w", fault.ErrRange, b.String(), err)
	}
	return s, nil
}

// overreaches reports whether a view has an element outside b. It leaves bad counts
// to region.Strided.
func (b *Buffer) overreaches(origin int, dims []Dim) bool {
	if slices.ContainsFunc(dims, func(d Dim) bool { return d.Count <= 0 }) {
		return false
	}
	below, above := origin, b.Count-1-origin // elements left on each side
	for _, d := range dims {
		left, step := &above, d.Stride
		if step < 0 {
			left, step = &below, -step
		}
		if step > 0 && d.Count-1 > *left/step {
			return true
		}
		*left -= (d.Count - 1) * step
	}
	return above < 0
}

// inBytes returns v's dimensions for elements of a size.
func (v *view) inBytes(elem int64) []region.Dim {
	dims := make([]region.Dim, len(v.dims), len(v.dims)+1)
	for i, d := range v.dims {
		dims[i] = region.Dim{Count: int64(d.Count), Stride: int64(d.Stride) * elem}
	}
	return dims
}

// equal reports whether v and w give the same lease. Either may be nil.
func (v *view) equal(w *view) bool {
	return v == w || v != nil && w != nil && v.err == nil && w.err == nil && v.rows == nil && w.rows == nil &&
		v.origin == w.origin && slices.Equal(v.dims, w.dims)
}

// mix folds x into the hash h.
func mix(h, x uint64) uint64 {
	h = (h ^ x) * 0x9e3779b97f4a7c15
	return h ^ h>>32
}
