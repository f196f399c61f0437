package transfer

import (
	"context"
	"errors"

	"github.com/residency/residency/device"
)

// Rows is a copy of rows of one width, which may lie anywhere at both ends. It costs eight bytes a row
// and no sorting, where a Part for each would cost more time than the link.
type Rows struct {
	Width    int64
	Dst, Src List
}

// A List is one end of Rows. The ith lies at Origin + Rows[i]×Width. If Rows is nil they lie one after another.
type List struct {
	Origin int64
	Rows   []int32
}

const (
	// The dock costs about as much as so many calls of the driver.
	fewRuns = 8
	// A run of this size takes the link about as long as the call for it takes the driver.
	longRun = 128 << 10
)

func (l List) at(i int, width int64) int64 {
	if l.Rows == nil {
		return l.Origin + int64(i)*width
	}
	return l.Origin + int64(l.Rows[i])*width
}

// runEnd returns the index after the rows that lie one after another from lo on, and at most hi.
func (l List) runEnd(lo, hi int) int {
	for i := lo + 1; i < hi && l.Rows != nil; i++ {
		if l.Rows[i] != l.Rows[i-1]+1 {
			return i
		}
	}
	return hi
}

// scattered reports whether l is so many short runs that the dock pays.
func (l List) scattered(width int64) bool {
	runs := 0
	for i := 0; i < len(l.Rows); i = l.runEnd(i, len(l.Rows)) {
		runs++
	}
	return runs > fewRuns && int64(len(l.Rows))*width/int64(runs) < longRun
}

func (r Rows) len() int { return max(len(r.Dst.Rows), len(r.Src.Rows)) }

func (r Rows) part(lo, hi int) Rows {
	for _, l := range [...]*List{&r.Dst, &r.Src} {
		l.Rows = l.Rows[lo:hi]
	}
	return r
}

// Rects returns r as a rect for each run of rows that lie one after another at both ends.
func (r Rows) Rects() (rects []Rect) {
	for lo := 0; lo < r.len(); {
		hi := lo + 1
		for hi < r.len() && r.Dst.runEnd(hi-1, hi+1) > hi && r.Src.runEnd(hi-1, hi+1) > hi {
			hi++
		}
		rects, lo = append(rects, Rect{Dst: r.Dst.at(lo, r.Width), Src: r.Src.at(lo, r.Width), Width: int64(hi-lo) * r.Width, Rows: 1}), hi
	}
	return rects
}

// parts returns r, which is oriented as an upload, as parts in direction d: one for each run on the device.
func (r Rows) parts(mem device.Mem, host Host, d direction) (parts []Part) {
	add := func(rect Rect, rows []int32) {
		d.orient(&rect)
		parts = append(parts, Part{Mem: mem, Host: host, Rect: rect, hostRows: rows})
	}
	for lo := 0; lo < r.len(); {
		hi := r.Dst.runEnd(lo, r.len())
		run := Rows{r.Width, List{Origin: r.Dst.at(lo, r.Width)}, List{r.Src.Origin, r.Src.Rows[lo:hi]}}
		lo = hi
		if host.File == nil && r.Width <= maxShortPart && run.Src.scattered(r.Width) {
			add(Rect{Dst: run.Dst.Origin, Src: run.Src.Origin, Width: r.Width, Rows: int64(run.len()), DstPitch: r.Width}, run.Src.Rows)
			continue
		}
		for _, rect := range run.Rects() {
			add(rect, nil)
		}
	}
	return parts
}

// unlisted returns parts, which are in direction d, with a part for each run of those that have hostRows.
func unlisted(parts []Part, d direction) (plain []Part) {
	for _, p := range parts {
		if p.hostRows == nil {
			plain = append(plain, p)
			continue
		}
		d.orient(&p.Rect)
		for _, rect := range (Rows{p.Rect.Width, List{Origin: p.Rect.Dst}, List{p.Rect.Src, p.hostRows}}).Rects() {
			d.orient(&rect)
			plain = append(plain, Part{Mem: p.Mem, Host: p.Host, Rect: rect})
		}
	}
	return plain
}

// UploadRows is Upload for rows, both of whose lists are set. If ctx ends, none counts as arrived.
func (l *Link) UploadRows(ctx context.Context, mem device.Mem, host Host, r Rows, turn uint64) error {
	if r.Dst.scattered(r.Width) {
		err := l.dock.inLoads(ctx, r, func(load Rows) error {
			packed := Rows{r.Width, List{Origin: listBytes(load.len())}, load.Src}
			if err := l.Upload(ctx, packed.parts(l.dock.mem, host, up), turn); err != nil {
				return err
			}
			return l.dock.move(mem, load.Dst, r.Width, false)
		})
		if !errors.Is(err, errNoDock) {
			return err
		}
	}
	return l.Upload(ctx, r.parts(mem, host, up), turn)
}

// DownloadRows is UploadRows the other way.
func (l *Link) DownloadRows(ctx context.Context, mem device.Mem, host Host, r Rows, turn uint64) error {
	r.Dst, r.Src = r.Src, r.Dst
	if r.Dst.scattered(r.Width) {
		err := l.dock.inLoads(ctx, r, func(load Rows) error {
			if err := l.dock.move(mem, load.Dst, r.Width, true); err != nil {
				return err
			}
			packed := Rows{r.Width, List{Origin: listBytes(load.len())}, load.Src}
			return l.Download(ctx, packed.parts(l.dock.mem, host, down), turn)
		})
		if !errors.Is(err, errNoDock) {
			return err
		}
	}
	return l.Download(ctx, r.parts(mem, host, down), turn)
}

// CopyRows is Copy for rows within this device, both of whose lists are set. If src is nil, it is Zero.
func (l *Link) CopyRows(dst, src device.Mem, r Rows) error {
	if r.Dst.scattered(r.Width) || src != nil && r.Src.scattered(r.Width) {
		err := l.dock.inLoads(context.Background(), r, func(load Rows) (err error) {
			if src == nil {
				err = l.Zero(l.dock.mem, []Rect{{Dst: listBytes(load.len()), Width: int64(load.len()) * r.Width, Rows: 1}})
			} else {
				err = l.dock.move(src, load.Src, r.Width, true)
			}
			if err != nil {
				return err
			}
			return l.dock.move(dst, load.Dst, r.Width, false)
		})
		if !errors.Is(err, errNoDock) {
			return err
		}
	}
	if src == nil {
		return l.Zero(dst, Rows{Width: r.Width, Dst: r.Dst}.Rects())
	}
	return l.Copy(dst, src, r.Rects())
}
