package main

import (
	"context"
	"fmt"
	"log/slog"
	"math"
	"math/rand/v2"

	"github.com/residency/residency/internal/transfer"
	"github.com/residency/residency/tracker"
)

// A gather is scattered elements of a plain slice, described both to the tracker and
// to the package that it copies through.
type gather struct {
	name     string
	size     int // elements in the slice
	accesses func(buf *tracker.Buffer[uint32], write bool) []tracker.Access
	rects    []transfer.Rect // the same bytes, as an upload to packed rows
}

// rows moves 10,000 random rows of a table as one set.
func (r *rig) rows() {
	const n, table, width = 10_000, 40_000, 1024
	chosen := rand.New(rand.NewPCG(1, 2)).Perm(table)[:n]
	g := gather{name: "10,000 scattered rows of 4 KiB", size: table * width}
	for i, row := range chosen {
		g.rects = append(g.rects, transfer.Rect{Dst: int64(4 * i * width), Src: int64(4 * row * width), Width: 4 * width, Rows: 1})
	}
	g.accesses = func(buf *tracker.Buffer[uint32], write bool) (set []tracker.Access) {
		access := buf.Read
		if write {
			access = buf.ReadWrite
		}
		for _, row := range chosen {
			set = append(set, access(row*width, (row+1)*width))
		}
		return set
	}
	r.gather(g)
}

// column moves one column of 8 B from a matrix with rows of 512 B.
func (r *rig) column() {
	const rows, width, pitch = 1 << 18, 2, 128
	r.gather(gather{
		name: "a packed column of 262,144 × 8 B", size: rows * pitch,
		rects: []transfer.Rect{{Width: 4 * width, Rows: rows, DstPitch: 4 * width, SrcPitch: 4 * pitch}},
		accesses: func(buf *tracker.Buffer[uint32], write bool) []tracker.Access {
			view := buf.View(0, tracker.Dim{Count: width, Stride: 1}, tracker.Dim{Count: rows, Stride: pitch})
			if write {
				return []tracker.Access{view.ReadWrite().Packed()}
			}
			return []tracker.Access{view.Read().Packed()}
		},
	})
}

// gather times g through the tracker: as reads, and then as writes that go up and down.
// Its raw side is the packing and copying alone.
func (r *rig) gather(g gather) {
	t, gpu, closeTracker := r.attach()
	defer closeTracker()
	xs := make([]uint32, g.size)
	fill(xs, r.generation)
	buf := get(tracker.Register(t, xs))
	reads, set := g.accesses(buf, false), g.accesses(buf, true)

	link := transfer.New(r.dev, transfer.Config{Staging: transfer.DefaultStaging, Budget: noBudget{}, Log: slog.Default()})
	defer func() { must(link.Close()) }()
	link.Warm(transfer.DefaultStaging)
	var ups, downs []transfer.Part
	for _, rect := range g.rects {
		part := transfer.Part{Mem: r.mem, Host: transfer.Host{Bytes: bytesOf(xs)}, Rect: rect}
		ups = append(ups, part)
		part.Rect.Dst, part.Rect.Src, part.Rect.DstPitch, part.Rect.SrcPitch = rect.Src, rect.Dst, rect.SrcPitch, rect.DstPitch
		downs = append(downs, part)
	}

	var read, up, down, rawUp, rawDown samples
	for range r.runs {
		read.time(func() { get(gpu.AcquireAll(r.ctx, reads...)).Release() })
		must(gpu.Evict(r.ctx, buf))
	}
	for range r.runs {
		r.gatherTrip(g, xs,
			func() { up.time(func() { get(gpu.AcquireAll(r.ctx, set...)).Release() }) },
			func() { down.time(func() { get(t.Host().AcquireAll(r.ctx, set...)).Release() }) })
		must(gpu.Evict(r.ctx, buf))
		r.gatherTrip(g, xs,
			func() { rawUp.time(func() { must(link.Upload(context.Background(), ups, 0)) }) },
			func() { rawDown.time(func() { must(link.Download(context.Background(), downs, 0)) }) })
	}
	reportTime(g.name+", read", read, rawUp)
	reportTime(g.name+", up", up, rawUp)
	reportTime(g.name+", down", down, rawDown)
}

// gatherTrip wipes xs between an upload and a download, and checks that exactly g's
// elements come back.
func (r *rig) gatherTrip(g gather, xs []uint32, upload, download func()) {
	r.generation++
	fill(xs, r.generation)
	upload()
	clear(xs)
	download()
	for _, rect := range g.rects {
		for row := range rect.Rows {
			first := int(rect.Src+row*rect.SrcPitch) / 4
			for i := first; i < first+int(rect.Width)/4; i++ {
				xs[i] ^= word(i, r.generation)
			}
		}
	}
	for i, x := range xs {
		if x != 0 {
			must(fmt.Errorf("%s: wrong bytes at element %d", g.name, i))
		}
	}
}

// noBudget lets a link take what staging it likes.
type noBudget struct{}

func (noBudget) Limit() int64       { return math.MaxInt64 }
func (noBudget) Reserve(int64) bool { return true }
func (noBudget) Unreserve(int64)    {}
