package transfer

import (
	"sync"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/disk"
	"github.com/residency/residency/internal/recycle"
)

// When packing pays. BenchmarkLink measures each of these choices.
const (
	maxShortPart   int64 = 32 << 10 // packing this much takes the host about as long as a driver call
	minLongPart    int64 = 64 << 10 // goroutines that each copy less for a call contend in the driver
	minRun               = 4        // fewer short parts than this go to the driver one by one
	minNarrowRows        = 64
	maxNarrowWidth int64 = 64 // drivers copy rectangles of wider rows about as fast as the host packs them
	minRowCost     int64 = 32 // packing a shorter row takes at least as long as packing this many bytes
)

// A plan divides the parts of one call into those that go straight to the driver, and
// pieces that are packed in a stage. Making it calls no driver.
type plan struct {
	sorter
	direct []Part // in the direction of the call
	packed []Part // oriented as uploads, like the rest

	pieces []piece
	host   []hostRows
	device []deviceRows
}

// A piece is what half a stage holds at one time.
type piece struct {
	host   []hostRows
	device []deviceRows
}

// hostRows is a copy from a host slice or a file into a piece. In ReadFile it is from file to bytes.
type hostRows struct {
	bytes []byte
	file  disk.Store
	rect  Rect

	// list, unless it is nil, has each row of rect start so many pitches further in bytes.
	list  []int32
	pitch int64
}

// deviceRows is a copy from a piece to the device: one driver call.
type deviceRows struct {
	mem  device.Mem
	rect Rect
}

// plans are reused because one for 10,000 parts takes megabytes.
var plans = sync.Pool{New: func() any { return new(plan) }}

// recycle drops p's references to the caller's memory, and pools it.
func (p *plan) recycle() {
	p.direct, p.packed, p.pieces = recycle.Emptied(p.direct), recycle.Emptied(p.packed), recycle.Emptied(p.pieces)
	p.host, p.device = recycle.Emptied(p.host), recycle.Emptied(p.device)
	plans.Put(p)
}

// choose leaves in p.packed the parts that are worth packing, and moves the others to
// p.direct. With large set, so is every long part in ordinary memory, and with narrow
// every narrow one. Parts of files and listed ones always stay.
func (p *plan) choose(d direction, large, narrow bool) {
	all := p.packed
	p.packed = all[:0]
	for rest := all; len(rest) > 0; {
		run := rest[:runLength(rest)]
		rest = rest[len(run):]
		if whole, ok := joined(run); ok {
			run[0], run = whole, run[:1]
		}
		for i := range run {
			part := &run[i]
			long := !part.Host.Pinned && part.Rect.size() >= minLongPart
			if part.Host.File != nil || part.hostRows != nil || len(run) >= minRun || narrow && part.narrow() || large && long {
				p.packed = append(p.packed, *part)
			} else {
				d.orient(&part.Rect)
				p.direct = append(p.direct, *part)
			}
		}
	}
	clear(all[len(p.packed):])
}

// runLength returns the length of the run that parts start with. A run is short parts
// that one driver call can copy once they are packed, or else a single part.
func runLength(parts []Part) int {
	first := &parts[0]
	if first.Rect.size() > maxShortPart || first.hostRows != nil {
		return 1
	}
	whole := first.Rect
	whole.packSrc(0)
	for n := 1; n < len(parts); n++ {
		next := parts[n].Rect
		next.packSrc(whole.size())
		if parts[n].Mem != first.Mem || next.size() > maxShortPart || parts[n].hostRows != nil || !whole.join(&next) {
			return n
		}
	}
	return len(parts)
}

// joined returns a run as one part, if it is a rectangle on the host too.
func joined(run []Part) (whole Part, ok bool) {
	whole = run[0]
	for _, next := range run[1:] {
		if !whole.Host.sameSlice(next.Host) || !whole.Rect.join(&next.Rect) {
			return whole, false
		}
	}
	return whole, true
}

// measure returns the bytes in p.packed, and the host's cost of packing them: the
// number of contiguous bytes that would take as long.
func (p *plan) measure() (bytes, cost int64) {
	for i := range p.packed {
		r := p.packed[i].Rect
		r.packDst(0)
		bytes += r.size()
		if p.packed[i].Host.File != nil {
			cost += r.Rows * r.fileRowCost()
		} else {
			cost += r.Rows * max(r.Width, minRowCost)
		}
	}
	return bytes, cost
}

// wantsScratch reports whether p.packed, which are parts of files, has rows to read together.
func (p *plan) wantsScratch() bool {
	for i := range p.packed {
		if p.packed[i].Rect.mayShareRead(i) {
			return true
		}
	}
	return false
}

// cut makes pieces of at most limit bytes out of p.packed.
func (p *plan) cut(limit int64) {
	var filled int64         // bytes in the open piece
	var hostAt, deviceAt int // where its rows start
	closePiece := func() {
		p.pieces = append(p.pieces, piece{p.host[hostAt:], p.device[deviceAt:]})
		filled, hostAt, deviceAt = 0, len(p.host), len(p.device)
	}
	add := func(part *Part, r *Rect) {
		if filled+r.size() > limit {
			closePiece()
		}
		p.host = append(p.host, hostRows{})
		in := &p.host[len(p.host)-1]
		in.bytes, in.file, in.rect = part.Host.Bytes, part.Host.File, *r
		if part.hostRows != nil {
			in.pitch = part.Rect.Width
			in.list = part.hostRows[(r.Dst-part.Rect.Dst)/in.pitch:][:r.Rows]
		}
		in.rect.packDst(filled)

		out, last := *r, len(p.device)-1
		out.packSrc(filled)
		if filled == 0 || p.device[last].mem != part.Mem || !p.device[last].rect.join(&out) {
			p.device = append(p.device, deviceRows{part.Mem, out})
		}
		filled += r.size()
	}
	for i := range p.packed {
		part := &p.packed[i]
		if part.Rect.size() <= limit {
			add(part, &part.Rect)
			continue
		}
		for _, r := range part.Rect.split(limit) {
			add(part, &r)
		}
	}
	closePiece()
}
