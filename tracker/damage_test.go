package tracker_test

import (
	"errors"
	"io"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"testing/synctest"

	"github.com/residency/residency/region"
	"github.com/residency/residency/tracker"
)

const diskPage = 4 * kib

func (w *world) emptyFile(size int64) *os.File {
	w.Helper()
	f, err := os.Create(filepath.Join(w.TempDir(), "data"))
	w.ok(err)
	w.Cleanup(func() { _ = f.Close() }) // the test may have closed it
	w.ok(f.Truncate(size))
	return f
}

// section registers n bytes of f, which are zeros.
func (w *world) section(f *os.File, offset int64, n int) *buffer {
	w.Helper()
	b, err := tracker.RegisterFile[byte](w.tr, f, offset, n)
	w.ok(err)
	w.Cleanup(func() { _ = b.Unregister(w.ctx) }) // the test may have ended it, or lost bytes
	return &buffer{Buffer: b, want: make([]byte, n)}
}

func (w *world) overwrite(f *os.File, offset int64, n int) {
	w.Helper()
	_, err := f.WriteAt(repeat(0xEE, n), offset)
	w.ok(err)
}

func (w *world) evictEverywhere(b *buffer) {
	w.Helper()
	for _, m := range append(slices.Clone(w.d), w.h) {
		w.ok(m.Evict(w.ctx, b))
	}
}

// lostOnDisk checks that the first lost bytes of a are want, and that a file is the cause.
func (w *world) lostOnDisk(m *tracker.Memory, a tracker.Access, want region.Range) error {
	w.Helper()
	err := w.refuses(m, a, tracker.ErrLost)
	var lost *tracker.LostError
	if !errors.As(err, &lost) || lost.Range != want || !errors.As(lost.Cause, new(*tracker.FileError)) {
		w.Fatalf("got %v, want bytes %v lost to a FileError", err, want)
	}
	return err
}

// Overwriting stands for a system that failed to store the page, and dropped it.
func TestUnsyncedBytesThatAFileDroppedAreLost(t *testing.T) {
	w := tieredWorld(t, mib, tracker.HostBudget(mib))
	f := w.emptyFile(2 * chunk)
	b := w.section(f, 100, chunk)
	w.write(w.h, b, diskPage, chunk, 1)
	w.evictEverywhere(b)
	w.overwrite(f, diskPage+100, diskPage-100)
	_ = w.lostOnDisk(w.d[0], b.Read(0, chunk), region.Range{Lo: diskPage, Hi: 2*diskPage - 100})
	w.read(w.d[0], b, 0, diskPage)
	w.read(w.d[0], b, 2*diskPage-100, chunk)
}

func TestBytesCutOffBeforeASyncAreLost(t *testing.T) {
	w := tieredWorld(t, mib, tracker.HostBudget(mib))
	f := w.emptyFile(2 * chunk)
	a, b := w.section(f, 0, chunk), w.section(f, chunk, chunk)
	w.write(w.h, a, 0, chunk, 1)
	w.write(w.h, b, 0, chunk, 2)
	w.evictEverywhere(b)
	w.ok(f.Truncate(chunk + 100))
	w.ok(a.Flush(w.ctx))
	w.ok(f.Truncate(2 * chunk))
	w.failsOn(b.Flush(w.ctx), f.Name(), io.ErrUnexpectedEOF)
	_ = w.lostOnDisk(w.h, b.Read(0, chunk), region.Range{Lo: 100, Hi: chunk})
	w.read(w.h, b, 0, 100)
}

func TestFlushedBufferOutlastsItsFile(t *testing.T) {
	w := tieredWorld(t, mib)
	f := w.file(chunk)
	w.write(w.d[0], f.buffer, 0, chunk, 1)
	w.ok(f.Flush(w.ctx))
	w.ok(f.f.Close())
	w.ok(f.Flush(w.ctx))
	w.ok(f.Unregister(w.ctx))
	w.stored(f)
}

func TestBubblesInTurnReadNarrowRowsOfAFile(t *testing.T) {
	for range 2 {
		synctest.Test(t, func(t *testing.T) {
			w := tieredWorld(t, mib)
			f := w.file(chunk)
			l := w.acquire(w.h, f.View(0, tracker.Dim{Count: 100, Stride: 64}, tracker.Dim{Count: 8, Stride: 1}).Read())
			defer l.Release()
			w.same(f.Slice(l)[640:648], f.want[640:648])
		})
	}
}
