package coherence

import (
	"slices"

	"github.com/residency/residency/internal/engine/copier"
	"github.com/residency/residency/internal/engine/room"
	"github.com/residency/residency/internal/transfer"
	"github.com/residency/residency/region"
)

// A window is a range that is acquired again and again, each time a little further along its
// buffer. Once it has reached the end of its replica it needs a new one. If only the old one's
// eviction would make room for that, the old one slides instead: it drops the bytes that
// the window has passed, and shifts the rest within its own block. Without that, the windows
// of bench/growth's TestPatterns are uploaded whole at each step.

// maxShifts bounds the copies of one slide, each of which moves no more bytes than the distance.
// Past that, their calls take longer than an upload.
const maxShifts = 64

// Slides returns an eviction for each of victims that could slide under a group of q.
func (q *Request) Slides(victims []room.Replica) (slides []Eviction) {
	for _, g := range q.groups {
		if !g.planned || g.growth == nil || g.seats != nil || !slices.Contains(victims, room.Replica(g.growth.old)) {
			continue
		}
		r := g.growth.old
		r.st.mu.Lock()
		if to := g.slidLocked(r); !to.Empty() {
			slides = append(slides, Eviction{Replica: r, Reason: ToSlide, slide: &slide{from: r.shape.Bounds(), to: to}})
		}
		r.st.mu.Unlock()
	}
	return slides
}

// A slide is the bytes that a replica is for, before and after.
type slide struct {
	from, to region.Range
	shifting *move // set once the replica has dropped what it has passed
}

// slidLocked returns the bytes that r would be for after a slide that serves g, or none.
func (g *group) slidLocked(r *Replica) region.Range {
	from, want, m := r.shape.Bounds(), g.shape.Bounds(), r.memory
	by := min(want.Lo-from.Lo, r.st.buf.Size()-from.Hi) &^ (m.Info.Align - 1)
	if want.Lo < from.Lo {
		by = -(min(from.Hi-want.Hi, from.Lo) &^ (m.Info.Align - 1))
	}
	to, distance := region.Range{Lo: from.Lo + by, Hi: from.Hi + by}, max(by, -by)
	if !r.shape.IsContiguous() || !g.shape.IsContiguous() || !to.Contains(want) || distance >= from.Len() ||
		distance*maxShifts < from.Len()-distance || !g.alignedIn(region.Contiguous(to), r.start) {
		return region.Range{}
	}
	return to
}

// slideLocked drops the bytes that e's replica has passed. The replica has been saved, so a
// failure of the shift loses nothing.
func (e *Eviction) slideLocked() error {
	r, st, s := e.Replica, e.Replica.st, e.slide
	kept := region.Contiguous(s.from.Intersect(s.to))
	if r.shape.Bounds() != s.from || r.tear() != nil || st.valid.Any(kept, func(c validSet) bool { return c.Has(r) && !r.hasFallback(c) }) {
		return ErrInUse
	}
	st.removeGrantsLocked(r)
	for _, passed := range [...]region.Range{{Lo: s.from.Lo, Hi: s.to.Lo}, {Lo: s.to.Hi, Hi: s.from.Hi}} {
		st.changeLocked(region.Contiguous(passed), func(c validSet) validSet { return c.Without(r, purged) })
	}
	// Like a write-back, this move keeps every other copy of these bytes waiting.
	s.shifting, e.Bytes = &move{st: st, to: r.memory, shape: kept, writeBack: true}, s.from.Len()-kept.Size()
	s.shifting.registerLocked()
	e.Stage = Emptied
	return nil
}

// Shift returns the copy that an emptied slide has to make.
func (e *Eviction) Shift() copier.Copy {
	r, s := e.Replica, e.slide
	kept := s.from.Intersect(s.to)
	return copier.Copy{From: r, To: r, Rect: transfer.Rect{Dst: r.start + kept.Lo - s.to.Lo, Src: r.start + kept.Lo - s.from.Lo, Width: kept.Len(), Rows: 1}}
}

// endSlideLocked gives the block back to the replica, for its new bytes.
func (e *Eviction) endSlideLocked(shiftErr error) {
	r := e.Replica
	if shiftErr != nil {
		_ = r.st.withdrawLocked(r, purged.Loss()) // the host has them, and wouldLose made it keep them
	}
	r.st.reshapeLocked(r, region.Contiguous(e.slide.to))
	r.reviveLocked()
	e.slide.shifting.publishLocked()
}

// hasFallback reports whether bytes with this set can be had with no device, and without r.
func (r *Replica) hasFallback(c validSet) bool {
	return c.Zero() || c.Any(func(o *Replica) bool { return o != r && !o.memory.IsDevice() && (o.storage == nil || o.phase == live) })
}
