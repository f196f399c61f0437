package disk

import (
	"sync"

	"github.com/residency/residency/region"
)

// sumsPerBlock is how many pages' checksums are allocated together. A page then costs little more
// than its 4 B, and a vast buffer costs nothing where it was not written.
const sumsPerBlock = 64

// A ledger knows which bytes of one buffer were written, the checksums of their pages, and which
// bytes are damaged. It is safe for concurrent use. Its zero value is ready.
type ledger struct {
	// skew is how far into a page of the file the buffer starts. Pages follow the file's, or a
	// page that the system drops would spoil two. Immutable.
	skew int64

	mu sync.Mutex
	// Guarded by mu. The maps are nil until the first write.
	written *region.Map[uint64]             // the bytes that are checked, and the epoch in which each write ended
	sums    map[int64]*[sumsPerBlock]uint32 // by page number over sumsPerBlock; for each page with written bytes
	damaged *region.Map[error]              // disjoint from written
	epoch   uint64
}

// pageAt returns the page that has the byte at off. It may reach past the end of the buffer.
func (l *ledger) pageAt(off int64) region.Range { return l.pageRange(l.pageNumber(off), 1) }

func (l *ledger) pageNumber(off int64) int64 { return (off + l.skew) / pageSize }

func (l *ledger) pageRange(first, count int64) region.Range {
	return region.Range{Lo: max(0, first*pageSize-l.skew), Hi: (first+count)*pageSize - l.skew}
}

// wrote records a write of r, with the checksum of each page that it touches.
func (l *ledger) wrote(r region.Range, sums []uint32) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.written == nil {
		l.written, l.damaged = region.NewMap(equal[uint64]), region.NewMap(equal[error])
		l.sums = map[int64]*[sumsPerBlock]uint32{}
	}
	for n := l.pageNumber(r.Lo); len(sums) > 0; {
		block := l.sums[n/sumsPerBlock]
		if block == nil {
			block = new([sumsPerBlock]uint32)
			l.sums[n/sumsPerBlock] = block
		}
		copied := copy(block[n%sumsPerBlock:], sums)
		n, sums = n+int64(copied), sums[copied:]
	}
	l.written.Set(r, l.epoch)
	l.damaged.Delete(r)
}

// failedWrite stops checking r, whose bytes are now undefined.
func (l *ledger) failedWrite(r region.Range) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.uncheckLocked(r)
}

// replaceSum changes the checksum of the page at off, if it needs one.
func (l *ledger) replaceSum(off int64, sum uint32) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if n := l.pageNumber(off); l.sums[n/sumsPerBlock] != nil {
		l.sums[n/sumsPerBlock][n%sumsPerBlock] = sum
	}
}

// forget drops all that is known of r.
func (l *ledger) forget(r region.Range) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.written != nil {
		l.uncheckLocked(r)
		l.damaged.Delete(r)
	}
}

// uncheckLocked takes r out of the written bytes, and frees the checksums that no others need.
func (l *ledger) uncheckLocked(r region.Range) {
	if l.written == nil {
		return
	}
	for part := range l.written.Segments(r) {
		l.written.Delete(part)
		for i := l.pageNumber(part.Lo) / sumsPerBlock; i <= l.pageNumber(part.Hi-1)/sumsPerBlock; i++ {
			if !anyIn(l.written, l.pageRange(i*sumsPerBlock, sumsPerBlock)) {
				delete(l.sums, i)
			}
		}
	}
}

func (l *ledger) anyWritten(r region.Range) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return anyIn(l.written, r)
}

// compare takes the checksums of pages as they were read, from the one at off. Where one differs,
// the written bytes of that page are damaged, with the error that mismatch gives for their span.
func (l *ledger) compare(off int64, sums []uint32, mismatch func(region.Range) error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for i, sum := range sums {
		n := l.pageNumber(off) + int64(i)
		if block := l.sums[n/sumsPerBlock]; block == nil || block[n%sumsPerBlock] == sum {
			continue
		}
		var span region.Range
		for part := range l.written.Segments(l.pageRange(n, 1)) {
			span = span.Hull(part)
		}
		if !span.Empty() {
			l.spoilLocked(span, mismatch(span))
		}
	}
}

// spoil makes the written bytes in r damaged, and reports whether there were any.
func (l *ledger) spoil(r region.Range, why error) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.spoilLocked(r, why)
}

func (l *ledger) spoilLocked(r region.Range, why error) bool {
	if !anyIn(l.written, r) {
		return false
	}
	for part := range l.written.Segments(r) {
		l.damaged.Set(part, why)
	}
	l.uncheckLocked(r)
	return true
}

// firstDamage returns why the lowest damaged byte of r is so, or nil.
func (l *ledger) firstDamage(r region.Range) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.damaged != nil {
		for _, why := range l.damaged.Segments(r) {
			return why
		}
	}
	return nil
}

func (l *ledger) damageIn(r region.Range) (all []Damage) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.damaged != nil {
		for part, why := range l.damaged.Segments(r) {
			all = append(all, Damage{part, why})
		}
	}
	return all
}

// beginSync starts a new epoch, which sets apart the writes that a sync about to begin may miss.
func (l *ledger) beginSync() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.epoch++
}

// synced stops checking the writes that ended before beginSync, and reports whether that was all.
func (l *ledger) synced() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.written == nil {
		return true
	}
	for part, epoch := range l.written.Segments(everything) {
		if epoch < l.epoch {
			l.uncheckLocked(part)
		}
	}
	return l.written.Len() == 0
}

func equal[V comparable](a, b V) bool { return a == b }

// anyIn reports whether m, which may be nil, has a byte of r.
func anyIn[V any](m *region.Map[V], r region.Range) bool {
	if m != nil {
		for range m.Segments(r) {
			return true
		}
	}
	return false
}
