package transfer

import (
	"context"
	"sync"

	"github.com/residency/residency/internal/disk"
)

const (
	// fileWorkers is how many reads or writes one call has under way. They mostly wait, so a
	// disk needs this many however few cores there are.
	fileWorkers = 16
	// maxGap is the most bytes between rows that are read with them. Copying these takes
	// about as long as a system call, and they span no whole page, which would cost the disk a read.
	maxGap int64 = 4<<10 - 1
	// scratchSize is the most that ReadFile reads at once for rows that lie close together.
	scratchSize = 32 << 10
)

// A FilePart is one rectangle of a copy between a file and host memory.
type FilePart struct {
	File  disk.Store
	Bytes []byte
	Rect  Rect
}

// ReadFile copies parts from their files, where Rect.Src counts, straight into their
// slices. No two may write the same byte. After a failure, the bytes that they name are undefined.
// If ctx ends, it stops between pieces and returns a *Halt.
func ReadFile(ctx context.Context, parts []FilePart) error {
	return inParallel(ctx, parts, up, func(rows []hostRows) error {
		var r fileReader
		if wantScratch(rows) {
			scratch := spareScratch.Get().(*[scratchSize]byte)
			defer spareScratch.Put(scratch)
			r.scratch = scratch[:]
		}
		return r.read(rows, nil)
	})
}

// WriteFile is ReadFile the other way: Rect.Dst counts in the file. It writes no other byte.
func WriteFile(ctx context.Context, parts []FilePart) error {
	return inParallel(ctx, parts, down, func(rows []hostRows) error { return writeRows(rows, nil) })
}

// spareScratch spares ReadFile an allocation for each piece. It holds only bytes: a channel that
// trackers shared would belong to the synctest bubble that made it, and be fatal in the next.
var spareScratch = sync.Pool{New: func() any { return new([scratchSize]byte) }}

// inParallel cuts parts into pieces, oriented as reads, and gives each to do.
func inParallel(ctx context.Context, parts []FilePart, d direction, do func([]hostRows) error) error {
	var pieces [][]hostRows
	filled := fullPiece
	for _, p := range parts {
		if p.Rect.size() == 0 {
			continue
		}
		d.orient(&p.Rect)
		p.Rect.fold()
		for _, r := range p.Rect.split(max(1, fullPiece*p.Rect.Width/p.Rect.fileRowCost())) {
			cost := r.Rows * r.fileRowCost()
			if filled += cost; filled > fullPiece {
				pieces, filled = append(pieces, nil), cost
			}
			pieces[len(pieces)-1] = append(pieces[len(pieces)-1], hostRows{bytes: p.Bytes, file: p.File, rect: r})
		}
	}
	var cur cursor
	cur.init(len(pieces))
	h := newHalt(ctx)
	work := func() {
		for i, ok := cur.take(); ok; i, ok = cur.take() {
			if h.due() {
				for _, rows := range pieces[i] {
					h.skip(rows.file, rows.rect.bounds(false))
				}
			} else if err := do(pieces[i]); err != nil {
				cur.fail(err)
			}
		}
	}
	var wg sync.WaitGroup
	for range min(fileWorkers, len(pieces)) - 1 {
		wg.Go(work)
	}
	work()
	wg.Wait()
	return h.end(cur.err())
}

// fileRowCost returns the contiguous bytes that take as long to read as one row of r.
func (r *Rect) fileRowCost() int64 {
	if r.Rows == 1 {
		return r.Width
	}
	return max(r.Width, min(r.SrcPitch, r.Width+maxGap))
}

// close reports whether r has several short rows with only short gaps in its source.
func (r *Rect) close() bool {
	return r.Rows > 1 && r.Width <= maxGap && r.SrcPitch-r.Width <= maxGap
}

// mayShareRead reports whether r, the ith rect of a call, gains if a fileReader has scratch.
func (r *Rect) mayShareRead(i int) bool { return r.close() || i > 0 && r.Width <= maxGap }

func wantScratch(rows []hostRows) bool {
	for i := range rows {
		if rows[i].rect.mayShareRead(i) {
			return true
		}
	}
	return false
}

// memory returns the end of h that is not its file: stage, or without one h's own bytes.
func (h *hostRows) memory(stage []byte) []byte {
	if stage != nil {
		return stage
	}
	return h.bytes
}

// A fileReader reads rows from files. Short rows that lie close together take one read, of
// their span into scratch.
type fileReader struct {
	scratch []byte // may be empty

	held   []hostRows // rows of one file that are still to be read
	lo, hi int64      // their span
}

// read copies rows from their files into stage, or if that is nil into their own bytes.
func (f *fileReader) read(rows []hostRows, stage []byte) error {
	f.held = f.held[:0]
	room := int64(len(f.scratch))
	for _, h := range rows {
		h.bytes = h.memory(stage)
		all, step := h.rect, int64(1)
		if all.close() && all.Width <= room {
			step += (room - all.Width) / max(1, all.SrcPitch)
		}
		for row := int64(0); row < all.Rows; row += step {
			h.rect.Dst, h.rect.Src = all.Dst+row*all.DstPitch, all.Src+row*all.SrcPitch
			h.rect.Rows = min(step, all.Rows-row)
			if err := f.add(&h); err != nil {
				return err
			}
		}
	}
	return f.flush()
}

// add holds h, which is one row or fits the scratch. It first reads the rows that h cannot join.
func (f *fileReader) add(h *hostRows) error {
	_, span := h.rect.spans()
	lo, hi := h.rect.Src, h.rect.Src+span
	if len(f.held) > 0 {
		first := &f.held[0]
		near := first.file == h.file && lo-f.hi <= maxGap && f.lo-hi <= maxGap
		short := max(first.rect.Width, h.rect.Width) <= maxGap
		if near && short && max(hi, f.hi)-min(lo, f.lo) <= int64(len(f.scratch)) {
			lo, hi = min(lo, f.lo), max(hi, f.hi)
		} else if err := f.flush(); err != nil {
			return err
		}
	}
	f.held, f.lo, f.hi = append(f.held, *h), lo, hi
	return nil
}

func (f *fileReader) flush() error {
	held := f.held
	f.held = held[:0]
	if len(held) == 0 {
		return nil
	}
	if len(held) == 1 && held[0].rect.Rows == 1 {
		return readEachRow(held)
	}
	_, err := held[0].file.ReadAt(f.scratch[:f.hi-f.lo], f.lo)
	if disk.IsDamage(err) { // it may lie between the rows, in bytes that nobody has asked for
		return readEachRow(held)
	}
	if err != nil {
		return err
	}
	for _, h := range held {
		h.rect.Src -= f.lo
		h.rect.copyHost(h.bytes, f.scratch)
	}
	return nil
}

func readEachRow(rows []hostRows) error {
	for _, h := range rows {
		r := &h.rect
		for row := range r.Rows {
			if _, err := h.file.ReadAt(h.bytes[r.Dst+row*r.DstPitch:][:r.Width], r.Src+row*r.SrcPitch); err != nil {
				return err
			}
		}
	}
	return nil
}

// writeRows undoes fileReader.read. The bytes between rows are not its to write, so only
// rows that touch at both ends share a write.
func writeRows(rows []hostRows, stage []byte) error {
	for i := 0; i < len(rows); {
		h := rows[i]
		from, r := h.memory(stage), &h.rect
		for i++; i < len(rows) && r.Rows == 1; i++ {
			next := &rows[i]
			touches := next.rect.Rows == 1 && next.rect.Src == r.Src+r.Width && next.rect.Dst == r.Dst+r.Width
			if !touches || next.file != h.file || !sameBytes(next.memory(stage), from) {
				break
			}
			r.Width += next.rect.Width
		}
		for row := range r.Rows {
			if _, err := h.file.WriteAt(from[r.Dst+row*r.DstPitch:][:r.Width], r.Src+row*r.SrcPitch); err != nil {
				return err
			}
		}
	}
	return nil
}
