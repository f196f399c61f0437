package fuzz

import (
	"github.com/residency/residency/tracker"
)

// A heldRange is what a first hold fixed. Later holds inside it add to its count.
type heldRange struct {
	*access
	loan *loan // set if its memory is adopted
}

// A hold is one that still counts.
type hold struct {
	*tracker.Hold
	a              *access
	of             *heldRange
	weak, keepHost bool
}

// rangeAt returns a held range that the bounds of a reach into, or nil.
func (w *world) rangeAt(a *access) *heldRange {
	for _, r := range w.ranges {
		if r.m == a.m && r.b == a.b && max(r.lo, a.lo) < min(r.hi, a.hi) {
			return r
		}
	}
	return nil
}

func (w *world) held(a *access) bool { return w.rangeAt(a) != nil }

func (w *world) count(r *heldRange) (firm, weak int) {
	for _, h := range w.holds {
		if h.of == r && h.weak {
			weak++
		} else if h.of == r {
			firm++
		}
	}
	return firm, weak
}

// listed returns the tracker's account of r, which is zero if it has none.
func (r *heldRange) listed() tracker.HeldRange {
	for _, h := range r.m.Holds() {
		if h.Buffer == r.b.ID() && h.Lo == r.lo && h.Hi == r.hi {
			return h
		}
	}
	return tracker.HeldRange{}
}

// gone asks the tracker whether h has ended, after a call that failed on the way.
func (h *hold) gone() bool {
	l := h.of.listed()
	return h.weak && l.Weak == 0 || !h.weak && l.Firm == 0
}

func (w *world) checkHolds(m *memory) {
	n := 0
	for _, r := range w.ranges {
		if r.m != m {
			continue
		}
		n++
		firm, weak := w.count(r)
		if l := r.listed(); l.Firm != firm || l.Weak != weak || l.Adopted != (r.loan != nil) {
			w.fail("%v has %d firm and %d weak holds, but is listed as %+v", r, firm, weak, l)
		}
	}
	if all := m.Holds(); len(all) != n {
		w.fail("m%d has %d held ranges, but lists %+v", m.index, n, all)
	}
}

func (w *world) checkHeldPlace(a *access, l *tracker.Lease) {
	if r := w.rangeAt(a); r != nil && r.lo <= a.lo && a.hi <= r.hi && a.width == 0 {
		if h := r.listed(); l.Mem() != h.Mem || l.Offset() != h.Offset+int64(a.lo-h.Lo) {
			w.fail("%v lies at %d, outside its hold %+v", a, l.Offset(), h)
		}
	}
}

// inside chooses bytes of r.
func (w *world) inside(r *heldRange, how mode) *access {
	lo, hi := w.choose.span(r.hi - r.lo)
	return plain(r.m, r.b, how, r.lo+lo, r.lo+hi)
}

// holdable chooses a range to hold, within in unless that is nil. It returns nil if
// the hold would wait for an open lease.
func (w *world) holdable(how mode, in *heldRange) (*access, []error) {
	m, b := w.device(), w.buffer()
	lo, hi := w.choose.span(b.Len())
	a := plain(m, b, how, lo, hi)
	if in != nil {
		a = w.inside(in, how)
	} else if w.choose.oneIn(12) {
		a = nothing(w.choose, m, b, how)
	}
	if a.b.busy(a.at, false) || w.leased(a.m) && a.m.budget != ample {
		return nil, nil
	}
	v := w.predict([]*access{a})
	v.may(w.held(a), tracker.ErrOverlap)
	return a, v.allowed
}

func (w *world) hold() {
	if len(w.ranges) > 0 && w.choose.oneIn(2) {
		w.holdIn(pick(w.choose, w.ranges...))
	} else {
		w.holdIn(nil)
	}
}

func (w *world) holdIn(r *heldRange) {
	a, allowed := w.holdable(pick(w.choose, read, write), r)
	if a == nil {
		return
	}
	flags := pick(w.choose, 0, tracker.Weak, tracker.Always, tracker.Weak)
	if w.choose.oneIn(3) && a.b.xs != nil {
		flags |= tracker.KeepHost
	}
	w.note("Hold %v %#x", a, flags)
	if h, err := a.m.Hold(w.ctx, a.a, flags); w.fetched(a, err, allowed...) {
		w.addHold(&hold{Hold: h, a: a, weak: flags&tracker.Weak != 0, keepHost: flags&tracker.KeepHost != 0}, nil)
	}
}

func (w *world) addHold(h *hold, l *loan) {
	if len(h.a.at) == 0 {
		if h.Mem() != nil {
			w.fail("a hold of no bytes has memory")
		}
		w.ok(h.Release(w.patient))
		return
	}
	if h.of = w.rangeAt(h.a); h.of == nil {
		h.of = &heldRange{h.a, l}
		w.ranges = append(w.ranges, h.of)
	} else if l != nil || h.a.lo < h.of.lo || h.a.hi > h.of.hi {
		w.fail("%v was held across %v", h.a, h.of)
	}
	w.holds = append(w.holds, h)
	if w.choose.oneIn(2) {
		w.useRange(h.of)
	}
}

// useHeld writes in a held range, so that the end of the hold has something to lose.
func (w *world) useHeld() {
	if len(w.ranges) > 0 {
		w.useRange(pick(w.choose, w.ranges...))
	}
}

func (w *world) useRange(r *heldRange) {
	w.once([]*access{w.inside(r, pick(w.choose, write, readWrite)).with(options{unaligned: true})})
}
