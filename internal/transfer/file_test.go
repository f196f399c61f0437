package transfer

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"

	"github.com/residency/residency/device"
	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/internal/disk"
	"github.com/residency/residency/internal/disk/disktest"
	"github.com/residency/residency/internal/testdev"
)

// A file is a store whose calls are counted.
type file struct {
	disktest.Faulty
	disk.Store
	path string
}

func newFile(t testing.TB, data []byte) *file {
	f := &file{path: filepath.Join(t.TempDir(), "data")}
	testdev.OK(t, os.WriteFile(f.path, data, 0o600))
	open := testdev.Must(os.OpenFile(f.path, os.O_RDWR, 0))(t)
	t.Cleanup(func() { testdev.OK(t, open.Close()) })
	f.Store = f.Wrap(testdev.Must(disk.NewFiles().Section(open, 0, int64(len(data)), true, "data"))(t))
	return f
}

func (f *file) contents(t testing.TB) []byte { return testdev.Must(os.ReadFile(f.path))(t) }

func boundedRig(t testing.TB, pinning device.Pinning, hostBytes int64, room bool) *rig {
	dev := sim.New(sim.Config{Pinning: pinning})
	r := newRig(t, dev, DefaultStaging, room)
	r.Link = New(dev, Config{Staging: DefaultStaging, HostBytes: hostBytes, Budget: fixedBudget(room), Log: slog.New(slog.DiscardHandler)})
	return r
}

// fileTrip uploads rects from a file, and downloads them into another. It checks every byte
// of the memory and of that file, and returns the number of reads and writes.
func (r *rig) fileTrip(size int64, rects ...Rect) (reads, writes int64) {
	r.Helper()
	data, onDevice, want := noise(size), noise(size+1), noise(size+2)
	from, to, mem := newFile(r, data), newFile(r, want), r.alloc(onDevice)
	var ups, downs []Part
	for _, rect := range rects {
		model(onDevice, data, rect)
		ups = append(ups, Part{Mem: mem, Host: Host{File: from.Store}, Rect: rect})
		rect.reverse()
		model(want, onDevice, rect)
		downs = append(downs, Part{Mem: mem, Host: Host{File: to.Store}, Rect: rect})
	}
	testdev.OK(r, r.Upload(context.Background(), ups, 0))
	testdev.Same(r, r.read(mem), onDevice)
	testdev.OK(r, r.Download(context.Background(), downs, 0))
	testdev.Same(r, to.contents(r), want)
	return from.Calls(), to.Calls()
}

func TestFileParts(t *testing.T) {
	everywhere(t, func(r *rig) {
		r.fileTrip(100, Rect{Dst: 3, Src: 7, Width: 1, Rows: 1}, Rect{})
		r.fileTrip(5<<20, Rect{Dst: 3, Src: 7, Width: 5<<20 - 9, Rows: 1})
		r.fileTrip(3<<20, Rect{Src: 1, Width: 9000, Rows: 100, DstPitch: 9001, SrcPitch: 30000})
	})
}

func TestCloseRowsShareReads(t *testing.T) {
	var uneven, touching []Rect
	for i := range int64(1000) {
		uneven = append(uneven, Rect{Dst: i * 100, Src: i*100 + i%7, Width: 20 + i%5, Rows: 1})
		touching = append(touching, Rect{Dst: i*100 + i%7, Src: i * 20, Width: 20, Rows: 1})
	}
	for name, c := range map[string]struct {
		rects         []Rect
		reads, writes int64
	}{
		"column":   {[]Rect{{Src: 5, Width: 8, Rows: 4000, DstPitch: 8, SrcPitch: 256}}, 4, 4000},
		"uneven":   {uneven, 2, 1000},
		"touching": {touching, 1, 1},
	} {
		reads, writes := simRig(t, device.PinHost).fileTrip(1<<20, c.rects...)
		if reads > c.reads || writes > c.writes {
			t.Errorf("%s: %d reads and %d writes, want at most %d and %d", name, reads, writes, c.reads, c.writes)
		}
	}
}

func TestFarRowsAreReadAlone(t *testing.T) {
	f, got := newFile(t, noise(1<<20)), make([]byte, 800)
	testdev.OK(t, ReadFile(context.Background(), []FilePart{{f.Store, got, Rect{Width: 8, Rows: 100, DstPitch: 8, SrcPitch: 10000}}}))
	if read, _ := f.Bytes(); read != 800 {
		t.Errorf("read %d B for 800", read)
	}
}

func TestFilesAndSlicesInOneCall(t *testing.T) {
	r := simRig(t, device.PinHost)
	a, b, c := noise(100), noise(101), noise(102)
	mem := r.alloc(make([]byte, 300))
	testdev.OK(t, r.Upload(context.Background(), []Part{
		{Mem: mem, Host: Host{File: newFile(t, a).Store}, Rect: Rect{Width: 50, Rows: 1}},
		{Mem: mem, Host: Host{Bytes: c}, Rect: Rect{Dst: 100, Width: 100, Rows: 1}},
		{Mem: mem, Host: Host{File: newFile(t, b).Store}, Rect: Rect{Dst: 50, Src: 50, Width: 50, Rows: 1}},
	}, 0))
	testdev.Same(t, r.read(mem)[:200], slices.Concat(a[:50], b[50:100], c[:100]))
}

// drawRects returns rects that overlap at neither end, and the size that holds them.
func drawRects(t *rapid.T) (rects []Rect, size int64) {
	length := rapid.OneOf(rapid.Int64Range(0, 20), rapid.Int64Range(0, 6000))
	var dst, src int64
	for range rapid.IntRange(0, 12).Draw(t, "rects") {
		r := Rect{Dst: dst + length.Draw(t, "gap"), Src: src + length.Draw(t, "gap"), Width: length.Draw(t, "width"), Rows: rapid.Int64Range(1, 20).Draw(t, "rows")}
		r.DstPitch, r.SrcPitch = r.Width+length.Draw(t, "gap"), r.Width+length.Draw(t, "gap")
		dstSpan, srcSpan := r.spans()
		rects, dst, src = append(rects, r), r.Dst+dstSpan, r.Src+srcSpan
	}
	return rapid.Permutation(rects).Draw(t, "order"), max(dst, src) + 1
}

func TestRandomRectsOfFiles(t *testing.T) {
	rapid.Check(t, func(rt *rapid.T) {
		rects, size := drawRects(rt)
		hostBytes := rapid.SampledFrom([]int64{0, MinHostBytes, 100_000}).Draw(rt, "HostBytes")
		boundedRig(t, device.PinHost, hostBytes, true).fileTrip(size, rects...)

		data, got, want := noise(size), noise(size+1), noise(size+1)
		from, to, wantFile := newFile(t, data), newFile(t, noise(size+2)), noise(size+2)
		var reads, writes []FilePart
		for _, r := range rects {
			model(want, data, r)
			reads = append(reads, FilePart{from.Store, got, r})
			r.reverse()
			model(wantFile, want, r)
			writes = append(writes, FilePart{to.Store, got, r})
		}
		testdev.OK(t, errors.Join(ReadFile(context.Background(), reads), WriteFile(context.Background(), writes)))
		testdev.Same(t, got, want)
		testdev.Same(t, to.contents(t), wantFile)
	})
}

// fileCalls returns the four ways to copy all of f.
func fileCalls(r *rig, f *file, host []byte) map[string]func() error {
	rect := Rect{Width: int64(len(host)), Rows: 1}
	parts, fileParts := []Part{{Mem: r.alloc(host), Host: Host{File: f.Store}, Rect: rect}}, []FilePart{{f.Store, host, rect}}
	return map[string]func() error{
		"Upload":    func() error { return r.Upload(context.Background(), parts, 0) },
		"Download":  func() error { return r.Download(context.Background(), parts, 0) },
		"ReadFile":  func() error { return ReadFile(context.Background(), fileParts) },
		"WriteFile": func() error { return WriteFile(context.Background(), fileParts) },
	}
}

func TestFailedFileCallCanBeRepeated(t *testing.T) {
	const size = 3 << 20
	r, data := boundedRig(t, device.PinHost, 2<<20, true), noise(size)
	for name := range fileCalls(r, newFile(t, nil), data) {
		f, host := newFile(t, data), slices.Clone(data)
		call := fileCalls(r, f, host)[name]
		for n := int64(1); ; n++ {
			before := f.Calls()
			f.Before = disktest.FailAt(before+n, syscall.EIO)
			err := call()
			if err == nil && n > 1 && f.Calls() < before+n {
				break
			}
			if e := (*disk.Error)(nil); !errors.As(err, &e) || !errors.Is(err, syscall.EIO) {
				t.Fatalf("%s with a fault at call %d: %v", name, n, err)
			}
		}
		testdev.Same(t, f.contents(t), data)
		testdev.Same(t, host, data)
	}
}

func TestManyFileCallsAreUnderWay(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const size = 16 << 20
		f := newFile(t, make([]byte, size))
		for name, call := range fileCalls(simRig(t, device.PinHost), f, make([]byte, size)) {
			f.Before = func(disktest.Call) error { time.Sleep(time.Millisecond); return nil }
			start, before := time.Now(), f.Calls()
			testdev.OK(t, call())
			if depth := (f.Calls() - before) / time.Since(start).Milliseconds(); depth < fileWorkers {
				t.Errorf("%s had %d calls under way, want %d", name, depth, fileWorkers)
			}
		}
	})
}

func TestSizesStayWithinHostBytes(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		c := Config{
			HostBytes: rapid.Int64Range(MinHostBytes, 1<<30).Draw(t, "HostBytes"),
			Staging:   rapid.Int64Range(0, 1<<28).Draw(t, "Staging"),
		}
		l := New(sim.New(sim.Config{Pinning: device.Pinning(rapid.IntRange(0, 2).Draw(t, "Pinning"))}), c)
		if s := l.sizes; l.HostBytes() > c.HostBytes || s.pinned*s.pinnedCount > c.Staging || s.plainCount < 1 || s.plain < MinHostBytes/2 {
			t.Fatalf("%+v, %d B in all", s, l.HostBytes())
		}
	})
}

// held returns the bytes of r's stages, all of which are idle.
func (r *rig) held() (n int64) {
	for _, s := range slices.Concat(r.staging.idle, r.up.plain.idle, r.down.plain.idle) {
		n += int64(len(s.bytes))
	}
	return n
}

func TestBothDirectionsWithinHostBytes(t *testing.T) {
	for _, hostBytes := range []int64{MinHostBytes, 70_000, 600 << 10, 5 << 20} {
		for _, pinning := range []device.Pinning{device.PinNone, device.PinHost, device.PinMirrored} {
			t.Run(fmt.Sprint(hostBytes, "/", pinning), func(t *testing.T) {
				r := boundedRig(t, pinning, hostBytes, false)
				var wg sync.WaitGroup
				for range 3 {
					wg.Go(func() { r.fileTrip(2<<20, Rect{Width: 2 << 20, Rows: 1}) })
					wg.Go(func() { r.roundTrip(r.column(500, 8, 100, false), 1<<30) })
				}
				wg.Wait()
				if held := r.held(); held == 0 || held > r.HostBytes() || r.HostBytes() > hostBytes {
					t.Errorf("holds %d B, and reports at most %d", held, r.HostBytes())
				}
			})
		}
	}
}

func TestStalledFileSparesOtherCopies(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, f := boundedRig(t, device.PinHost, MinHostBytes, true), newFile(t, noise(100))
		var stalled atomic.Bool
		resume := make(chan struct{})
		f.Before = func(c disktest.Call) error {
			if c.Op == "read" {
				stalled.Store(true)
				<-resume
			}
			return nil
		}
		calls := fileCalls(r, f, noise(100))
		var wg sync.WaitGroup
		wg.Go(func() { testdev.OK(t, calls["Upload"]()) })
		synctest.Wait()
		if !stalled.Load() {
			t.Error("the upload did not read")
		}
		r.roundTrip(r.column(200, 8, 100, false), 1)
		testdev.OK(t, fileCalls(r, f, noise(100))["Download"]())
		close(resume)
		wg.Wait()
	})
}
