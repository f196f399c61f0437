package disk

import (
	"hash/crc32"
	"os"
	"sync"
	"sync/atomic"

	"github.com/residency/residency/region"
)

// A system that fails to store a page drops it in time, and a later read gets older bytes with no
// error. So both kinds of Store keep a checksum of each page that has written bytes, and compare it
// at each read. This file does the reads and writes; ledger.go keeps what is known of them.
//
// A checksum covers the whole page as the file has it, with the bytes that nobody wrote. So
// forgetting some bytes needs no I/O. The price is that a write to part of a page has to read it.

// A medium is where a checked store keeps its bytes. Offsets count from the start of the buffer,
// and errors are *Errors.
type medium interface {
	// reserve precedes a write, and may refuse it. From then on, the pages of r change only
	// when they are written.
	reserve(r region.Range) error
	read(p []byte, off int64) error
	write(p []byte, off int64) error
	// mismatch returns the error for bytes whose page fails its checksum.
	mismatch(r region.Range) error
	failed(op string, off int64, cause error) error
}

// A checked store never answers a read with bytes other than those that were written.
type checked struct {
	// Immutable.
	medium medium
	size   int64
	behind *writeBehind

	closed atomic.Bool

	// inUse is held over whole pages for a read or write. Calls on disjoint bytes of one page
	// would otherwise see the page between a change and the change of its checksum.
	inUse  rangeLock
	ledger ledger
}

// castagnoli is the polynomial that processors have an instruction for.
var castagnoli = crc32.MakeTable(crc32.Castagnoli)

func checksum(page []byte) uint32 { return crc32.Checksum(page, castagnoli) }

// sparePages has room for the pages of which a call names only a part.
var sparePages = sync.Pool{New: func() any { return new([2][pageSize]byte) }}

// admit returns the bytes that a call names, or why it is refused.
func (c *checked) admit(op string, p []byte, off int64) (region.Range, error) {
	err := checkBounds(off, len(p), c.size)
	if c.closed.Load() {
		err = os.ErrClosed
	}
	if err != nil {
		return region.Range{}, c.medium.failed(op, off, err)
	}
	return region.Range{Lo: off, Hi: off + int64(len(p))}, nil
}

// pages returns the buffer's bytes in the pages that r, which is not empty, touches.
func (c *checked) pages(r region.Range) region.Range {
	return region.Range{Lo: c.ledger.pageAt(r.Lo).Lo, Hi: min(c.size, c.ledger.pageAt(r.Hi-1).Hi)}
}

// split divides the pages of r into those that lie wholly in it, and the edges that stick out on
// either side. Any of the three may be empty.
func (c *checked) split(r region.Range) (inner region.Range, edges [2]region.Range) {
	inner = r
	if first := c.pages(region.Range{Lo: r.Lo, Hi: r.Lo + 1}); !r.Contains(first) {
		edges[0], inner.Lo = first, min(first.Hi, r.Hi)
	}
	if last := c.pages(region.Range{Lo: r.Hi - 1, Hi: r.Hi}); !r.Contains(last) && !inner.Empty() {
		edges[1], inner.Hi = last, last.Lo
	}
	return inner, edges
}

// within returns the part of p, which holds the bytes all, that lies in r.
func within(p []byte, all, r region.Range) []byte {
	r = r.Intersect(all)
	if r.Empty() {
		return nil
	}
	return p[r.Lo-all.Lo : r.Hi-all.Lo]
}

// appendSums appends the checksum of each page of p, which holds the whole pages r.
func (c *checked) appendSums(sums []uint32, p []byte, r region.Range) []uint32 {
	for at := r.Lo; at < r.Hi; {
		page := c.ledger.pageAt(at)
		sums, at = append(sums, checksum(within(p, r, page))), page.Hi
	}
	return sums
}

// readPages fills p with the whole pages r, and records the damage that it finds.
func (c *checked) readPages(p []byte, r region.Range) error {
	if r.Empty() {
		return nil
	}
	err := c.medium.read(p, r.Lo)
	if err == nil {
		c.ledger.compare(r.Lo, c.appendSums(make([]uint32, 0, 64), p, r), c.medium.mismatch)
	}
	return err
}

// ReadAt implements Store.
func (c *checked) ReadAt(p []byte, off int64) (int, error) {
	r, err := c.admit("read", p, off)
	switch {
	case r.Empty():
		return 0, err
	case c.ledger.anyWritten(r):
		err = c.readChecked(p, r)
	default:
		err = c.medium.read(p, off)
	}
	// Known damage comes first: a file that cannot be read at all does not bring those bytes back.
	if damaged := c.ledger.firstDamage(r); damaged != nil {
		err = damageError{damaged}
	}
	if err != nil {
		return 0, err
	}
	return len(p), nil
}

func (c *checked) readChecked(p []byte, r region.Range) error {
	defer c.inUse.unlock(c.inUse.lock(c.pages(r), false))
	spare := sparePages.Get().(*[2][pageSize]byte)
	defer sparePages.Put(spare)
	inner, edges := c.split(r)
	err := c.readPages(within(p, r, inner), inner)
	for i := 0; i < len(edges) && err == nil; i++ {
		page := spare[i][:edges[i].Len()]
		err = c.readPages(page, edges[i])
		copy(within(p, r, edges[i]), within(page, edges[i], r))
	}
	return err
}

// writeAt is Store.WriteAt.
func (c *checked) writeAt(p []byte, off int64) error {
	r, err := c.admit("write", p, off)
	if r.Empty() {
		return err
	}
	c.behind.awaitRoom()
	defer c.inUse.unlock(c.inUse.lock(c.pages(r), true))
	if err := c.medium.reserve(r); err != nil {
		return err
	}
	spare := sparePages.Get().(*[2][pageSize]byte)
	defer sparePages.Put(spare)
	inner, edges := c.split(r)
	// The edges are checked first, or their new checksums would vouch for damage beside r.
	for i, edge := range edges {
		if err := c.readPages(spare[i][:edge.Len()], edge); err != nil {
			return err
		}
	}
	if err := c.medium.write(p, off); err != nil {
		c.ledger.failedWrite(r)
		for i, edge := range edges {
			c.resum(spare[i][:edge.Len()], edge, r)
		}
		return err
	}
	for i, edge := range edges {
		copy(within(spare[i][:], edge, r), within(p, r, edge))
	}
	sums := c.appendSums(make([]uint32, 0, 64), spare[0][:], edges[0])
	sums = c.appendSums(sums, within(p, r, inner), inner)
	c.ledger.wrote(r, c.appendSums(sums, spare[1][:], edges[1]))
	return nil
}

// resum follows a failed write of r, so that the bytes beside it in the page edge stay readable.
// page is what that held before. Only the file can tell how far the write came. If it cannot be
// read either, the old checksum stays, which holds if nothing was written.
func (c *checked) resum(page []byte, edge, r region.Range) {
	if !edge.Empty() && c.medium.read(within(page, edge, r), max(r.Lo, edge.Lo)) == nil {
		c.ledger.replaceSum(edge.Lo, checksum(page))
	}
}

// Damaged implements Store.
func (c *checked) Damaged(r region.Range) []Damage {
	if r = r.Intersect(region.Range{Hi: c.size}); r.Empty() {
		return nil
	}
	return c.ledger.damageIn(c.pages(r))
}
