package transfer

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/testdev"
)

var patterns = []struct {
	name  string
	parts func(*rig) []Part
}{
	{"rows", func(r *rig) []Part { return r.rows(10_000, 4096, 4096, false) }},
	{"rows-shuffled", func(r *rig) []Part { return shuffled(r.rows(10_000, 4096, 4096, false)) }},
	{"rows-pinned", func(r *rig) []Part { return r.rows(10_000, 4096, 4096, true) }},
	{"rows-100B", func(r *rig) []Part { return r.rows(10_000, 100, 256, false) }},
	{"rows-32KiB-pinned", func(r *rig) []Part { return r.rows(1000, 32<<10, 32<<10, true) }},
	{"rows-4", func(r *rig) []Part { return r.rows(4, 4096, 4096, false) }},
	{"rows-apart", func(r *rig) []Part {
		parts := r.rows(2000, 4096, 4096, false)
		for i := range parts {
			parts[i].Rect.Width -= 1 + int64(i%2)
		}
		return parts
	}},
	{"column", func(r *rig) []Part { return r.column(1<<18, 8, 512, false) }},
	{"column-pinned", func(r *rig) []Part { return r.column(1<<18, 8, 512, true) }},
	{"column-64x8B", func(r *rig) []Part { return r.column(64, 8, 512, false) }},
	{"tile-256B", func(r *rig) []Part { return r.column(4096, 256, 8192, false) }},
	{"tile-1KiB", func(r *rig) []Part { return r.column(1024, 1024, 8192, false) }},
	{"tile-4KiB", func(r *rig) []Part { return r.column(4096, 4096, 8192, false) }},
	{"4KiB", func(r *rig) []Part { return r.rows(1, 4096, 4096, false) }},
	{"128MiB", func(r *rig) []Part { return r.rows(1, 128<<20, 128<<20, false) }},
}

// BenchmarkLink times each pattern up and down, and with a driver call for each part
// ("direct", of the first thousand parts). It reports medians, and checks the bytes first.
func BenchmarkLink(b *testing.B) {
	onDrivers(b, func(b *testing.B, dev device.Device) {
		for _, pattern := range patterns {
			b.Run(pattern.name, func(b *testing.B) {
				r := newRig(b, dev, DefaultStaging, true)
				r.Warm(DefaultStaging)
				timePattern(b, r, pattern.parts(r))
			})
		}
	})
}

func onDrivers(b *testing.B, f func(*testing.B, device.Device)) {
	b.Run("cuda", func(b *testing.B) { f(b, testdev.CUDA(b, 1)[0]) })
	b.Run("opencl", func(b *testing.B) { f(b, testdev.OpenCL(b, 1)[0]) })
}

// BenchmarkStream uploads a gibibyte in calls of one size, all started at once, and then
// checks the bytes. The last size is a single call, to compare the others with.
func BenchmarkStream(b *testing.B) {
	const total = 1024 * mib
	onDrivers(b, func(b *testing.B, dev device.Device) {
		for _, pinned := range []bool{false, true} {
			for _, size := range []int64{4 * mib, 16 * mib, 64 * mib, total} {
				b.Run(fmt.Sprintf("pinned=%t/%dMiB", pinned, size/mib), func(b *testing.B) {
					r := newRig(b, dev, DefaultStaging, true)
					r.Warm(DefaultStaging)
					timeStream(b, r, r.host(total, pinned), size)
				})
			}
		}
	})
}

func timeStream(b *testing.B, r *rig, host Host, size int64) {
	total := int64(len(host.Bytes))
	mem := r.alloc(make([]byte, total))
	b.SetBytes(total)
	for b.Loop() {
		var wg sync.WaitGroup
		for at := int64(0); at < total; at += size {
			wg.Go(func() {
				if err := r.Upload(context.Background(), []Part{{Mem: mem, Host: host, Rect: Rect{Dst: at, Src: at, Width: size, Rows: 1}}}, uint64(1+at)); err != nil {
					b.Error(err)
				}
			})
		}
		wg.Wait()
	}
	testdev.Same(b, r.read(mem), host.Bytes)
}

func timePattern(b *testing.B, r *rig, parts []Part) {
	r.roundTrip(parts, 0)
	back := reversed(parts)
	median := func(unit string, f func() error) {
		times := make([]time.Duration, b.N)
		for i := range times {
			start := time.Now()
			testdev.OK(b, f())
			times[i] = time.Since(start)
		}
		slices.Sort(times)
		b.ReportMetric(float64(times[b.N/2])/1e3, unit)
	}
	b.ReportMetric(0, "ns/op")
	median("µs-up", func() error { return r.Upload(context.Background(), parts, 0) })
	median("µs-down", func() error { return r.Download(context.Background(), back, 0) })
	if len(parts) > 1000 {
		parts, back = parts[:1000], back[:1000]
	}
	median("µs-direct-up", func() error { return call{direction: up, queues: &r.up.bulk}.copyParts(parts) })
	median("µs-direct-down", func() error { return call{direction: down, queues: &r.down.bulk}.copyParts(back) })
}

// BenchmarkPlan times the serial part of a gather: the planning for 10,000 rows.
func BenchmarkPlan(b *testing.B) {
	parts := simRig(b, device.PinNone).rows(10_000, 4096, 4096, false)
	for name, parts := range map[string][]Part{"sorted": parts, "shuffled": shuffled(slices.Clone(parts))} {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				p := plans.Get().(*plan)
				p.packed = p.appendSorted(p.packed, parts, up)
				p.choose(up, true, true)
				bytes, _ := p.measure()
				p.cut(bytes / 32)
				p.recycle()
			}
		})
	}
}
