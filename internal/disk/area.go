package disk

import (
	"sync"

	"github.com/residency/residency/region"
)

// granule is the unit in which an area takes space. With a smaller one, rows that are written
// apart would lie apart, and each need a read of its own.
const granule = 64 << 10

// An area is the Store of one buffer in a spill file.
type area struct {
	checked
	spill *Spill // immutable

	mu sync.Mutex
	// shifts has, for the granules that have space, the offset in the file less that in the buffer.
	// It is guarded by mu, and nil until the first write. A granule loses its space only while all
	// of it is locked in inUse, so no write can land in a place that another area has by then.
	shifts *region.Map[int64]
}

// Area returns a Store for a buffer of the given size. It takes space in the file as it is
// written, and its Sync does nothing, since the file does not outlive a crash.
func (s *Spill) Area(size int64) Store {
	a := &area{spill: s}
	a.medium, a.size, a.behind = a, size, s.files.behind
	return a
}

// An extent is bytes of a buffer that lie together in the file, shift bytes further on.
type extent struct {
	region.Range
	shift int64
}

func (e extent) inFile() region.Range { return region.Range{Lo: e.Lo + e.shift, Hi: e.Hi + e.shift} }

// appendExtents appends those parts of the n bytes at off that have space.
func (a *area) appendExtents(extents []extent, off, n int64) []extent {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.shifts != nil {
		for part, shift := range a.shifts.Segments(region.Range{Lo: off, Hi: off + n}) {
			extents = append(extents, extent{part, shift})
		}
	}
	return extents
}

// granules returns the granules that r, which is not empty, touches.
func (a *area) granules(r region.Range) region.Range {
	last := (r.Hi - 1) &^ (granule - 1)
	return region.Range{Lo: r.Lo &^ (granule - 1), Hi: last + min(granule, a.size-last)}
}

// reserve gives space to all of the granules of r, or else to none.
func (a *area) reserve(r region.Range) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.shifts == nil {
		a.shifts = region.NewMap(equal[int64])
	}
	var need int64
	for gap := range a.shifts.Gaps(a.granules(r)) {
		need += gap.Len()
	}
	if need == 0 {
		return nil
	}
	places, err := a.spill.take(need)
	if err != nil {
		return err
	}
	for gap := range a.shifts.Gaps(a.granules(r)) {
		for !gap.Empty() {
			place := &places[0]
			n := min(gap.Len(), place.Len())
			a.shifts.Set(region.Range{Lo: gap.Lo, Hi: gap.Lo + n}, place.Lo-gap.Lo)
			gap.Lo, place.Lo = gap.Lo+n, place.Lo+n
			if place.Empty() {
				places = places[1:]
			}
		}
	}
	return nil
}

func (a *area) read(p []byte, off int64) error {
	for _, e := range a.appendExtents(make([]extent, 0, 4), off, int64(len(p))) {
		if err := a.spill.read(p[e.Lo-off:e.Hi-off], e.inFile().Lo); err != nil {
			return err
		}
	}
	return nil
}

func (a *area) write(p []byte, off int64) error {
	for _, e := range a.appendExtents(make([]extent, 0, 4), off, int64(len(p))) {
		n, err := a.spill.file.WriteAt(p[e.Lo-off:e.Hi-off], e.inFile().Lo)
		if err != nil {
			return a.spill.failed("write", e.inFile().Lo+int64(n), err)
		}
		a.behind.wrote(a.spill, e.inFile())
	}
	return nil
}

func (a *area) mismatch(r region.Range) error {
	var inFile region.Range
	for _, e := range a.appendExtents(nil, r.Lo, r.Len()) {
		inFile = inFile.Hull(e.inFile())
	}
	return a.spill.mismatch(inFile)
}

// failed names no offset, as a call that is refused has no place in the file.
func (a *area) failed(op string, _ int64, cause error) error { return a.spill.failed(op, 0, cause) }

func (a *area) WriteAt(p []byte, off int64) (int, error) {
	if err := a.writeAt(p, off); err != nil {
		a.release(region.Range{Lo: off, Hi: off + int64(len(p))})
		return 0, err
	}
	return len(p), nil
}

func (*area) Sync() error { return nil }

func (a *area) Free(r region.Range) {
	a.ledger.forget(r)
	a.release(r)
}

// release gives back the space of those granules of r that have no written bytes.
func (a *area) release(r region.Range) {
	if r = r.Intersect(region.Range{Hi: a.size}); r.Empty() {
		return
	}
	r = a.granules(r)
	defer a.inUse.unlock(a.inUse.lock(r, true))
	var dead []extent
	for _, e := range a.appendExtents(nil, r.Lo, r.Len()) {
		for at := e.Lo; at < e.Hi; {
			whole := a.granules(region.Range{Lo: at, Hi: at + 1})
			part, last := whole.Intersect(e.Range), len(dead)-1
			switch {
			case a.ledger.anyWritten(whole):
			case last >= 0 && dead[last].Hi == at && dead[last].shift == e.shift:
				dead[last].Hi = part.Hi // one hole costs less than many
			default:
				dead = append(dead, extent{part, e.shift})
			}
			at = part.Hi
		}
	}
	for _, e := range dead {
		a.mu.Lock()
		a.shifts.Delete(e.Range)
		a.mu.Unlock()
		a.spill.give(e.inFile())
	}
}

func (a *area) Close() {
	a.closed.Store(true)
	a.Free(everything)
}
