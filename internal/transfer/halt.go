package transfer

import (
	"context"
	"sync"

	"github.com/residency/residency/region"
)

// A call looks at its context between pieces. Once that has ended, it skips those that it has not
// begun, waits for the others, and returns a *Halt.

// A Halt is the error of a call that has skipped bytes. Until then it is the call's record of them.
// A nil Halt belongs to a call that cannot be stopped.
type Halt struct {
	ctx context.Context

	mu sync.Mutex
	// Guarded by mu, until the call returns.
	skipped map[any]*region.Map[struct{}] // by device.Mem, or by disk.Store if no device takes part
}

// spareHalts spares each call that is not stopped an allocation.
var spareHalts = sync.Pool{New: func() any { return new(Halt) }}

func newHalt(ctx context.Context) *Halt {
	if ctx == context.Background() {
		return nil
	}
	h := spareHalts.Get().(*Halt)
	h.ctx = ctx
	return h
}

// end returns the result of h's call, which has failed with err unless that is nil.
func (h *Halt) end(err error) error {
	switch {
	case h == nil:
	case h.skipped == nil:
		h.ctx = nil
		spareHalts.Put(h)
	case err == nil:
		return h
	}
	return err
}

func (h *Halt) Error() string { return h.ctx.Err().Error() }

// Unwrap returns the error of the context.
func (h *Halt) Unwrap() error { return h.ctx.Err() }

// due reports whether to skip the next piece.
func (h *Halt) due() bool { return h != nil && h.ctx.Err() != nil }

func (h *Halt) skip(in any, r region.Range) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.skipped == nil {
		h.skipped = map[any]*region.Map[struct{}]{}
	}
	if h.skipped[in] == nil {
		h.skipped[in] = region.NewMap(func(_, _ struct{}) bool { return true })
	}
	h.skipped[in].Set(r, struct{}{})
}

func (h *Halt) skipParts(parts []Part, d direction) {
	for i := range parts {
		if p := &parts[i]; p.Rect.size() > 0 {
			h.skip(p.Mem, p.Rect.bounds(d == up))
		}
	}
}

// Arrived reports whether all of r has been copied. in is its allocation on the device, or in a
// call of ReadFile or WriteFile its file. written says that this is the destination.
func (h *Halt) Arrived(in any, r Rect, written bool) bool {
	if skipped := h.skipped[in]; skipped != nil {
		for range skipped.Segments(r.bounds(written)) {
			return false
		}
	}
	return true
}

// bounds returns the range around the destination of r, or else around its source.
func (r *Rect) bounds(ofDst bool) region.Range {
	dst, src := r.spans()
	if ofDst {
		return region.Range{Lo: r.Dst, Hi: r.Dst + dst}
	}
	return region.Range{Lo: r.Src, Hi: r.Src + src}
}
