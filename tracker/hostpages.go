package tracker

import (
	"fmt"
	"runtime"
	"unsafe"

	"github.com/residency/residency/internal/hostmem"
	"github.com/residency/residency/region"
)

// A buffer from Allocate that cannot be spilled has its home on the host. This file gives that
// memory, page by page if it is large or there is a budget, and takes it back. hostcharge.go
// charges the budget for the pages.

// minMapped is the size from which such a home is mapped from the system. Smaller ones are
// cheaper on the heap.
const minMapped = 1 << 20

func (b *buffer) isMapped() bool {
	return b.owned && !b.onDisk && (b.t.hostBudgeted || b.size() >= minMapped)
}

// needBytes gives an owned buffer its host bytes.
func (b *buffer) needBytes() error {
	if b.base.Load() != nil || b.count == 0 {
		return nil
	}
	get := hostmem.Alloc
	if b.isMapped() {
		get = b.t.homes.Alloc
	}
	mem, err := get(b.size())
	if err != nil {
		return &causeError{fmt.Sprintf("tracker: out of host memory: %d B for buffer %q: %v", b.size(), b.name(), err), ErrOutOfMemory}
	}
	if !b.t.buffers.locate(b, &mem[0]) && b.isMapped() {
		b.t.homes.Free(mem)
	}
	return nil
}

// freeBytes gives up mem, which b had until it ended. The addresses stay mapped as long as b is
// reachable, so that a slice which outlives its lease is stale and not fatal.
func (b *buffer) freeBytes(mem []byte) {
	if mem != nil && b.isMapped() {
		hostmem.Release(b.wholePages(mem, b.all()))
		runtime.AddCleanup(b, b.t.homes.Free, mem)
	}
}

// wholePages returns the part of mem, which is b's, that is the pages wholly within r.
func (b *buffer) wholePages(mem []byte, r region.Range) []byte {
	r = b.pagesWithin(r)
	return unsafe.Slice(&mem[0], r.Hi)[r.Lo:] // the last page is mapped to its end
}

// pagesWithin returns the pages that have no byte of b outside r.
func (b *buffer) pagesWithin(r region.Range) region.Range {
	page := b.t.host.info.Granularity
	if r.Hi == b.size() {
		r.Hi += page - 1
	}
	lo := (r.Lo + page - 1) &^ (page - 1)
	return region.Range{Lo: lo, Hi: max(lo, r.Hi&^(page-1))}
}

// freeHome gives back what an owned buffer's home takes for r, which the caller has locked for
// writing and is about to discard.
func (st *state) freeHome(r region.Range) {
	b := st.buf
	if b.onDisk {
		st.store.Free(r)
		return
	}
	st.mu.Lock()
	var freed int64
	// A driver goes on using the pages that it has pinned.
	if mem := b.bytes(); mem != nil && b.isMapped() && len(st.pinned) == 0 && !st.copiesPaused {
		hostmem.Release(b.wholePages(mem, r))
		freed = st.unchargeLocked(b.pagesWithin(r))
	}
	st.mu.Unlock()
	b.t.host.refund(freed)
}

func (st *state) unchargeLocked(pages region.Range) (n int64) {
	if st.charged.Map != nil && !pages.Empty() {
		for run := range st.charged.Segments(pages) {
			n += run.Intersect(pages).Len()
		}
		st.charged.Delete(pages)
	}
	return n
}

// endHome gives back what the home of a buffer that has ended takes.
func (st *state) endHome() {
	st.mu.Lock()
	freed := st.unchargeLocked(st.buf.pagesWithin(st.buf.all()))
	if st.buf.paysForPages() {
		st.rareLocked().homeEnded = true
	}
	st.mu.Unlock()
	if st.buf.t.host.refund(freed); st.buf.onDisk {
		st.store.Close()
	}
}
