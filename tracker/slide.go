package tracker

import (
	"context"
	"slices"

	"github.com/residency/residency/internal/hook"
	"github.com/residency/residency/internal/transfer"
	"github.com/residency/residency/region"
	"github.com/residency/residency/tracker/internal/ledger"
)

// A window is a range that is acquired again and again, each time a little further along its
// buffer. Once it has reached the end of its replica it needs a new one. If only the old one's
// eviction would make room for that, the old one slides instead: it drops the bytes that
// the window has passed, and shifts the rest within its own block.

// maxShifts bounds the copies of one slide. A copy must not overlap itself, so each moves
// no more bytes than the distance.
const maxShifts = 64

// slideFor slides one of victims under a group of q, if it can, and reports whether it tried.
// Then q has its error, or is to try again.
func (q *request) slideFor(victims []*replica) bool {
	for _, g := range q.groups {
		if !g.planned || g.growth == nil || !slices.Contains(victims, g.growth.old) {
			continue
		}
		r := g.growth.old
		r.st.mu.Lock()
		from, to := r.shape.Bounds(), g.slidLocked(r)
		r.st.mu.Unlock()
		if to.Empty() {
			continue
		}
		if q.postponeFor(r.memory, []victim{r.asVictim()}); q.err != nil {
			return true
		}
		switch slid, err := r.slide(q.ctx, from, to); {
		case err != nil:
			q.fail(err)
			return true
		case slid:
			q.block(wait{kind: tryAgain})
			return true
		}
	}
	return false
}

// slidLocked returns the bytes that r would be for after a slide that serves g, or none.
func (g *group) slidLocked(r *replica) region.Range {
	from, want, m := r.shape.Bounds(), g.shape.Bounds(), r.memory
	by := min(want.Lo-from.Lo, r.st.buf.size()-from.Hi) &^ (m.info.Align - 1)
	if want.Lo < from.Lo {
		by = -(min(from.Hi-want.Hi, from.Lo) &^ (m.info.Align - 1))
	}
	to, distance := region.Range{Lo: from.Lo + by, Hi: from.Hi + by}, max(by, -by)
	if !r.shape.IsContiguous() || !g.shape.IsContiguous() || !to.Contains(want) || distance >= from.Len() ||
		distance*maxShifts < from.Len()-distance || !g.alignedIn(region.Contiguous(to), r.start) {
		return region.Range{}
	}
	return to
}

// slide changes the bytes that r is for, and reports whether it did. It starts as an
// eviction does, and shifts only bytes that the host has too, so a failure loses nothing.
func (r *replica) slide(ctx context.Context, from, to region.Range) (slid bool, err error) {
	began := clock()
	if begun, _ := r.beginEviction(ctx, eviction{}); !begun {
		return false, nil
	}
	defer func() { r.memory.endChange(nil, slid) }()
	st, kept := r.st, region.Contiguous(from.Intersect(to))
	st.mu.Lock()
	if r.emptyLocked(ctx, eviction{}) != nil || r.shape.Bounds() != from ||
		st.valid.Any(kept, func(c validSet) bool { return c.Has(r) && !r.hasFallback(c) }) {
		r.abortEvictionLocked() // a real eviction follows, and meets any error again
		st.mu.Unlock()
		return false, nil
	}
	st.removeGrantsLocked(r)
	for _, passed := range [...]region.Range{{Lo: from.Lo, Hi: to.Lo}, {Lo: to.Hi, Hi: from.Hi}} {
		st.changeLocked(region.Contiguous(passed), func(c validSet) validSet { return c.Without(r, purged) })
	}
	// Like a write-back, this move keeps every other copy of these bytes waiting.
	shifting := &move{st: st, to: r.memory, shape: kept, writeBack: true}
	shifting.registerLocked()
	defer shifting.publish()
	err = st.unlocked(func() error { return r.shift(to.Lo-from.Lo, kept.Size()) })
	if err != nil {
		_ = st.withdrawLocked(r, purged.Loss()) // the host has them, and wouldLose made it keep them
	}
	st.reshapeLocked(r, region.Contiguous(to))
	r.abortEvictionLocked()
	st.mu.Unlock()
	if r.count.Add(ledger.Evictions, 1); r.memory.t.observers.Any() {
		r.tell(hook.Record{Kind: hook.Eviction, Bytes: from.Len() - kept.Size(), Duration: clock() - began, Err: err}, began)
	}
	if err != nil {
		err = r.memory.allocationError(ctx, err)
	}
	return true, err
}

// shift moves n bytes from the end of r down to its start, or the other way if by is
// negative. Nothing else uses r.
func (r *replica) shift(by, n int64) (err error) {
	began, distance := clock(), max(by, -by)
	for done := int64(0); done < n && err == nil; done += distance {
		rect := transfer.Rect{Dst: r.start + done, Width: min(distance, n-done), Rows: 1}
		if by < 0 {
			rect.Dst = r.start + distance + n - done - rect.Width
		}
		rect.Src = rect.Dst + by
		err = r.memory.link.Copy(r.mem, r.mem, []transfer.Rect{rect})
	}
	took := clock() - began
	if err == nil {
		r.count.AddTimed(ledger.Local, n, int64(took))
	}
	if r.memory.t.observers.Any() {
		r.tell(hook.Record{Kind: hook.Copy, From: r.memory.id(), Bytes: n, Duration: took, Err: err}, began)
	}
	return err
}

// hasFallback reports whether bytes with this set can be had with no device, and without r.
func (r *replica) hasFallback(c validSet) bool {
	return c.Zero() || c.Any(func(o *replica) bool { return o != r && !o.memory.isDevice() && (o.storage == nil || o.phase == live) })
}
