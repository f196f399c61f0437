package bench

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/residency/residency/clmem"
	"github.com/residency/residency/device"
	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/evict"
	"github.com/residency/residency/internal/cl"
	"github.com/residency/residency/internal/testdev"
	"github.com/residency/residency/tracker"
)

// BenchmarkPingPong moves a buffer between two OpenCL devices, through the tracker
// and through the raw driver in alternation, and reports their medians.
func BenchmarkPingPong(b *testing.B) {
	for _, size := range []int{4 << 10, 64 << 20} {
		b.Run(fmt.Sprint(size>>10, "KiB"), func(b *testing.B) {
			devs := testdev.OpenCL(b, 2)
			t, mems := tracked(b, devs)
			xs, staging := testdev.Pattern(size, 1), testdev.Pattern(size, 1)
			buf := testdev.Must(tracker.Register(t, xs))(b)
			var queues [2]cl.Queue
			var raw [2]cl.Mem
			for i, dev := range devs {
				d, mem := dev.(*clmem.Device), testdev.Upload(b, dev, staging)
				queues[i] = cl.Queue(d.Handles().Queue)
				testdev.OK(b, d.Bind([]device.Arg{{Mem: mem, Size: int64(size)}}, func(whole []uintptr) error {
					raw[i] = cl.Mem(whole[0])
					return nil
				}))
				use(b, mems[i], buf.ReadWrite(0, size))
			}
			how := cl.Sync{Block: true}
			if size < 1<<20 {
				how = cl.Sync{Event: true} // polling is faster, so it is the one to match
			}
			var ours, theirs []time.Duration
			for i := 0; b.Loop(); i++ {
				start := time.Now()
				use(b, mems[i&1], buf.ReadWrite(0, size))
				middle := time.Now()
				readErr := await(queues[1-i&1].Read(raw[1-i&1], 0, staging, how))
				writeErr := await(queues[i&1].Write(raw[i&1], 0, staging, how))
				ours, theirs = append(ours, middle.Sub(start)), append(theirs, time.Since(middle))
				if readErr != nil || writeErr != nil {
					b.Fatal(readErr, writeErr)
				}
			}
			clear(xs) // the host's copy is stale, so the bytes have to come from a device
			use(b, t.Host(), buf.Read(0, size))
			testdev.Same(b, xs, staging)
			median := func(d []time.Duration) float64 { slices.Sort(d); return float64(d[len(d)/2]) }
			b.ReportMetric(median(ours), "ns/op")
			b.ReportMetric(median(theirs), "raw-ns/op")
			b.ReportMetric(median(ours)/median(theirs), "x-raw")
		})
	}
}

// await polls e, unless the command blocked.
func await(e cl.Event, err error) error {
	if e == 0 || err != nil {
		return err
	}
	for done := false; !done && err == nil; {
		done, err = e.Status()
	}
	return errors.Join(err, e.Release())
}

// BenchmarkMiss shows the tracker's own cost, on a device whose copies are cheap.
func BenchmarkMiss(b *testing.B) {
	const size = 256
	b.Run("in-place", func(b *testing.B) {
		t, mems := tracked(b, []device.Device{sim.New(sim.Config{})})
		buf := testdev.Must(tracker.Register(t, make([]byte, size)))(b)
		ends := [2]*tracker.Memory{mems[0], t.Host()}
		b.ReportAllocs()
		for i := range b.N {
			use(b, ends[i&1], buf.ReadWrite(0, size))
		}
	})
	b.Run("cancellable", func(b *testing.B) { // a context that can end must not cost a small copy a goroutine
		t, mems := tracked(b, []device.Device{sim.New(sim.Config{Timing: &sim.Timing{}})})
		buf := testdev.Must(tracker.Register(t, make([]byte, size)))(b)
		ends := [2]*tracker.Memory{mems[0], t.Host()}
		b.ReportAllocs()
		for i := range b.N {
			testdev.Must(ends[i&1].Acquire(b.Context(), buf.ReadWrite(0, size)))(b).Release()
		}
	})
	b.Run("evicting", func(b *testing.B) {
		t, mems := tracked(b, []device.Device{sim.New(sim.Config{})}, tracker.Budget(128*size))
		buf := testdev.Must(tracker.Register(t, make([]byte, size<<16)))(b)
		b.ReportAllocs()
		for i := range b.N {
			lo := i & (1<<16 - 1) * size
			use(b, mems[0], buf.Read(lo, lo+size))
		}
	})
	b.Run("tile", func(b *testing.B) {
		const rows, width, across = 2048, 64, 8
		t, mems := tracked(b, []device.Device{sim.New(sim.Config{})}, tracker.Budget(24*rows*width), tracker.Policy(evict.NewLRU()))
		buf := testdev.Must(tracker.Register(t, make([]byte, across*across*rows*width)))(b)
		var tiles []tracker.View
		for i := range across * across { // column by column
			origin := i%across*rows*across*width + i/across*width
			tiles = append(tiles, buf.View(origin, tracker.Dim{Count: rows, Stride: across * width}, tracker.Dim{Count: width, Stride: 1}))
		}
		b.ReportAllocs()
		for i := range b.N {
			use(b, mems[0], tiles[i%len(tiles)].Read().Packed())
		}
		b.ReportMetric(float64(b.Elapsed())/float64(b.N*rows), "ns/row")
	})
}
