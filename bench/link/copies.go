package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"

	"github.com/residency/residency/device"
	"github.com/residency/residency/evict"
	"github.com/residency/residency/tracker"
)

// roundTrip times an upload and a download of all of xs. The bytes are new each
// time and wiped in between, so those that are verified have made both trips.
func (r *rig) roundTrip(t *tracker.Tracker, gpu *tracker.Memory, buf *tracker.Buffer[uint32], xs []uint32, up, down *samples) {
	r.generation++
	fill(xs, r.generation)
	up.time(func() { r.touch(gpu, buf.ReadWrite(0, len(xs))) })
	clear(xs)
	down.time(func() { r.touch(t.Host(), buf.ReadWrite(0, len(xs))) })
	verify(xs, r.generation)
}

func (r *rig) rawRoundTrip(xs []uint32, up, down *samples) {
	r.generation++
	fill(xs, r.generation)
	up.time(func() { r.raw.upload(bytesOf(xs)) })
	clear(xs)
	down.time(func() { r.raw.download(bytesOf(xs)) })
	verify(xs, r.generation)
}

// plain moves slices that nothing has pinned or seen before. The tracker's very
// first copy also allocates the replica and pins the staging.
func (r *rig) plain() {
	var coldUp, up, down, rawUp, rawDown samples
	for range r.runs {
		t, gpu, closeTracker := r.attach()
		for _, s := range []*samples{&coldUp, &up} {
			xs := make([]uint32, r.size/4)
			buf := get(tracker.Register(t, xs))
			r.roundTrip(t, gpu, buf, xs, s, &down)
			must(buf.Unregister(r.ctx))
			r.rawRoundTrip(xs, &rawUp, &rawDown)
		}
		closeTracker()
	}
	reportRate("plain slice, first use, up", r.size, up, rawUp)
	reportRate("plain slice, first use, down", r.size, down, rawDown)
	reportRate("the same up, as a tracker's first copy", r.size, coldUp, rawUp)
}

func (r *rig) pinned() {
	if r.dev.Info().Pinning == device.PinNone {
		return
	}
	t, gpu, closeTracker := r.attach()
	defer closeTracker()
	xs := make([]uint32, r.size/4)
	buf := get(tracker.Register(t, xs))
	must(gpu.Pin(r.ctx, buf))
	var up, down, rawUp, rawDown samples
	for range r.runs {
		r.roundTrip(t, gpu, buf, xs, &up, &down)
		r.rawRoundTrip(xs, &rawUp, &rawDown)
	}
	reportRate("pinned, up", r.size, up, rawUp)
	reportRate("pinned, down", r.size, down, rawDown)
}

// small times misses on a range whose replica exists, and on ranges that need one.
func (r *rig) small() {
	const n, rounds = 1024, 2000
	t, gpu, closeTracker := r.attach()
	defer closeTracker()
	xs := make([]uint32, n)
	buf := get(tracker.Register(t, xs))
	many := get(tracker.Register(t, fill(make([]uint32, n*rounds), 0)))
	ctx, cancel := context.WithCancel(r.ctx)
	defer cancel()
	var up, down, fresh, cancellable, backend, rawUp, rawDown samples
	for i := range rounds {
		r.roundTrip(t, gpu, buf, xs, &up, &down)
		r.rawRoundTrip(xs, &rawUp, &rawDown)
		fresh.time(func() { r.touch(gpu, many.Read(i*n, (i+1)*n)) })
		cancellable.time(func() { get(gpu.Acquire(ctx, buf.ReadWrite(0, n))).Release() })
		r.touch(t.Host(), buf.ReadWrite(0, n))
		backend.time(func() {
			get(r.dev.Queue().Copy(device.Copy{Dst: device.Place{Mem: r.mem}, Src: device.Place{Host: bytesOf(xs)}, Width: 4 * n, Block: true}))
		})
	}
	reportTime("4 KiB miss, up", up, rawUp)
	reportTime("4 KiB miss, down", down, rawDown)
	reportTime("4 KiB miss, up, with a new replica", fresh, rawUp)
	reportTime("4 KiB miss, up, with a context that can end", cancellable, rawUp)
	reportTime("4 KiB up through the backend alone", backend, rawUp)
}

// sizes times one miss from a plain slice, at several sizes. Each is of bytes that the processor's
// cache has not seen for a while, and takes the block of an earlier one.
func (r *rig) sizes() {
	xs := fill(make([]uint32, r.size/4), 1)
	for _, kib := range []int{64, 256, 1 << 10, 4 << 10, 16 << 10, 64 << 10} {
		n := min(kib<<10, r.size/8) / 4
		t, gpu, closeTracker := r.attach(tracker.Budget(int64(max(2*4*n, 4*mib))), tracker.Policy(evict.NewLRU()))
		buf, parts := get(tracker.Register(t, xs)), len(xs)/n
		var ours, raw samples
		for i := range min(200, 4*parts) {
			lo, other := i%parts*n, (i+parts/2)%parts*n
			ours.time(func() { r.touch(gpu, buf.Read(lo, lo+n)) })
			raw.time(func() { r.raw.upload(bytesOf(xs[other : other+n])) })
		}
		r.touch(gpu, buf.ReadWrite(0, n))
		clear(xs[:n])
		r.touch(t.Host(), buf.Read(0, n))
		verify(xs[:n], 1)
		reportRate(fmt.Sprintf("one miss of %d KiB from a plain slice", 4*n>>10), 4*n, ours, raw)
		closeTracker()
	}
}

// tile uploads square tiles of a matrix eight times as wide, each for the first time.
func (r *rig) tile() {
	const side, across = 4096, 8
	const pitch = side * across
	t, gpu, closeTracker := r.attach(tracker.Budget(1024 * mib))
	defer closeTracker()
	matrix := bytesOf(fill(make([]uint32, side*pitch/4), 1))
	got := make([]byte, side*side)
	var ours, raw samples
	for range r.runs {
		buf := get(tracker.Register(t, matrix))
		for x := 0; x < pitch; x += side {
			var l *tracker.Lease
			ours.time(func() {
				view := buf.View(x, tracker.Dim{Count: side, Stride: 1}, tracker.Dim{Count: side, Stride: pitch})
				l = get(gpu.Acquire(r.ctx, view.Read().Packed()))
			})
			get(r.dev.Queue().Copy(device.Copy{
				Dst: device.Place{Host: got}, Src: device.Place{Mem: l.Mem(), Offset: l.Offset()}, Width: l.Size(), Block: true,
			}))
			l.Release()
			for y := range side {
				if !bytes.Equal(got[y*side:][:side], matrix[y*pitch+x:][:side]) {
					must(errors.New("wrong bytes in a tile"))
				}
			}
			raw.time(func() { r.raw.uploadRect(matrix[x:], side, side, pitch) })
		}
		must(buf.Unregister(r.ctx))
	}
	reportTime("4096 × 4096 B tile, up", ours, raw)
}
