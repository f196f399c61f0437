package share

import (
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/residency/residency/internal/engine/coherence"

	"github.com/residency/residency/region"
	"github.com/residency/residency/tracker"
)

// A claim is a range lock across processes. Each open handle of a segment has a seat,
// and each seat a table of claims. A process lists its claim, then looks through the
// other tables, and takes it back if one conflicts. Of two that race, at least one
// sees the other.
//
// The kernel's range locks would cost a system call for each row of a view, and
// vanish at death together with the knowledge of what was being written. A claim
// outlives its owner, and keeps others out until its bytes are marked lost.

const (
	maxCells  = 1 << 14
	cellWords = 5 // a state, then the fields of rows
)

// A mode is the low bits of a cell's state. The others count the cell's uses, so
// that a reader can tell if the fields changed under it.
type mode uint64

const (
	free mode = iota
	reading
	asking  // a write that is not granted yet, so its bytes are intact
	writing // a write whose bytes are lost if its owner dies

	modeMask = 3
)

// rows are evenly spaced runs of one width, in bytes.
type rows struct{ lo, width, count, stride int64 }

func (r rows) bounds() region.Range {
	return region.Range{Lo: r.lo, Hi: r.lo + (r.count-1)*r.stride + r.width}
}

// within reports whether r is well formed and lies in size bytes.
func (r rows) within(size int64) bool {
	if r.lo < 0 || r.width <= 0 || r.lo > size-r.width {
		return false
	}
	return r.count == 1 || r.count > 1 && r.stride >= r.width && r.count-1 <= (size-r.width-r.lo)/r.stride
}

// shape needs rows that are within the buffer.
func (r rows) shape() region.Shape {
	if r.count == 1 {
		return region.Contiguous(r.bounds())
	}
	s, _ := region.Strided(r.lo, r.width, region.Dim{Count: r.count, Stride: r.stride})
	return s
}

// appendRows covers s exactly. It gives up once dst is longer than maxCells.
func appendRows(dst []rows, s region.Shape) []rows {
	if b := s.Bounds(); s.IsContiguous() {
		return append(dst, rows{lo: b.Lo, width: b.Len(), count: 1})
	}
	return appendStrided(dst, s)
}

func appendStrided(dst []rows, s region.Shape) []rows {
	var r rows
	for run := range s.Runs() {
		if r.count == 1 && run.Len() == r.width {
			r.stride = run.Lo - r.lo
		}
		if run.Len() == r.width && run.Lo == r.lo+r.count*r.stride {
			r.count++
			continue
		}
		if r.count > 0 {
			if dst = append(dst, r); len(dst) > maxCells {
				return dst
			}
		}
		r = rows{lo: run.Lo, width: run.Len(), count: 1}
	}
	return append(dst, r)
}

// A table is the claims of one seat, in shared memory. An impossible cell is skipped,
// and marks the whole buffer damaged: nobody can tell which bytes it was locking.
type table struct {
	top     *atomic.Uint64 // no cell at or above it is in use
	words   []atomic.Uint64
	size    int64          // the buffer's bytes
	damaged *atomic.Uint64 // the buffer's; set once an impossible cell is found
}

func (t *table) len() int {
	n := t.top.Load()
	if n > maxCells {
		raise(t.damaged, 1)
		return 0
	}
	return int(n)
}

func (t *table) cell(i int) *[cellWords]atomic.Uint64 {
	return (*[cellWords]atomic.Uint64)(t.words[i*cellWords:])
}

// read reports a cell as free if it was freed during the read. A claim that took its
// place is newer than the reader's claims, so its owner will see those.
func (t *table) read(i int) (rows, mode) {
	c := t.cell(i)
	state := c[0].Load()
	if mode(state&modeMask) == free {
		return rows{}, free
	}
	r := rows{int64(c[1].Load()), int64(c[2].Load()), int64(c[3].Load()), int64(c[4].Load())}
	if c[0].Load()&^modeMask != state&^modeMask {
		return rows{}, free
	}
	if !r.within(t.size) {
		raise(t.damaged, 1)
		return rows{}, free
	}
	return r, mode(state & modeMask)
}

// fill needs a free cell, and leaves it free.
func (t *table) fill(i int, r rows) {
	c := t.cell(i)
	for j, v := range [...]int64{r.lo, r.width, r.count, r.stride} {
		if c[1+j].Load() != uint64(v) {
			c[1+j].Store(uint64(v))
		}
	}
}

func (t *table) setMode(i int, m mode) {
	state := &t.cell(i)[0]
	uses := state.Load() &^ modeMask
	if m == free {
		uses += modeMask + 1
	}
	state.Store(uses | uint64(m))
}

func (t *table) conflicts(c coherence.Claim) bool {
	for i := range t.len() {
		r, m := t.read(i)
		if m != free && (c.Write || m != reading) && r.bounds().Overlaps(c.Bytes.Bounds()) && r.shape().Overlaps(c.Bytes) {
			return true
		}
	}
	return false
}

// ownClaims is the owner's side of a table.
type ownClaims struct {
	table
	reserve func(cells int) error // backs that many cells with memory
	backed  int

	held    []heldClaim
	next    []int32 // for each cell below top: the next of its claim, lastCell or freeCell
	low     int     // no cell below it is free
	scratch []rows
}

type heldClaim struct {
	coherence.Claim
	first int32
}

const lastCell, freeCell = -1, -2

// add lists c, as reading or asking, and returns its index in held.
func (o *ownClaims) add(c coherence.Claim) (int, error) {
	o.scratch = appendRows(o.scratch[:0], c.Bytes)
	m := reading
	if c.Write {
		m = asking
	}
	at := len(o.held)
	o.held = append(o.held, heldClaim{c, lastCell})
	for _, r := range o.scratch {
		i, err := o.takeCell()
		if err != nil {
			o.remove(at)
			return 0, err
		}
		o.next[i], o.held[at].first = o.held[at].first, int32(i)
		o.fill(i, r)
		o.setMode(i, m)
	}
	return at, nil
}

func (o *ownClaims) takeCell() (int, error) {
	for o.low < len(o.next) && o.next[o.low] != freeCell {
		o.low++
	}
	if o.low < len(o.next) {
		return o.low, nil
	}
	if o.low == maxCells {
		return 0, fmt.Errorf("%w: one process's leases on a shared buffer would pass %d groups of rows", tracker.ErrRange, maxCells)
	}
	if o.low == o.backed {
		n := min(max(2*o.backed, 64), maxCells)
		if err := o.reserve(n); err != nil {
			return 0, err
		}
		o.backed = n
	}
	o.next = append(o.next, freeCell)
	o.top.Store(uint64(len(o.next)))
	return o.low, nil
}

// grant turns a write from asking to writing.
func (o *ownClaims) grant(at int) {
	for i := o.held[at].first; i != lastCell; i = o.next[i] {
		o.setMode(int(i), writing)
	}
}

// find returns the index in held of a claim like c, or -1.
func (o *ownClaims) find(c coherence.Claim) int {
	for at, h := range slices.Backward(o.held) {
		if h.Write == c.Write && h.Bytes.Equal(c.Bytes) {
			return at
		}
	}
	return -1
}

func (o *ownClaims) remove(at int) {
	for i := int(o.held[at].first); i != lastCell; {
		o.setMode(i, free)
		o.low = min(o.low, i)
		i, o.next[i] = int(o.next[i]), freeCell
	}
	last := len(o.held) - 1
	o.held[at], o.held[last] = o.held[last], heldClaim{}
	o.held = o.held[:last]

	// The first cell stays below top, which saves a lone lease two stores.
	top := len(o.next)
	for top > 1 && o.next[top-1] == freeCell {
		top--
	}
	if top < len(o.next) {
		o.next = o.next[:top]
		o.top.Store(uint64(top))
	}
}
