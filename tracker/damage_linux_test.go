package tracker_test

import (
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/residency/residency/region"
	"github.com/residency/residency/tracker"
)

// spilledWorld has a buffer of n bytes that only the spill file has, from its start. It returns
// that file too, which has no name and so is found among the process's descriptors.
func spilledWorld(t *testing.T, n int) (*world, *buffer, *os.File) {
	t.Helper()
	dir := t.TempDir()
	w := tieredWorld(t, mib, tracker.HostBudget(2*mib), tracker.SpillDir(dir))
	w.lossy = true
	b := w.allocate(n)
	for lo := 0; lo < n; lo += chunk {
		w.write(w.h, b, lo, lo+chunk, byte(1+lo/chunk))
		w.ok(w.h.Evict(w.ctx, b))
	}
	open, err := filepath.Glob("/proc/self/fd/*")
	w.ok(err)
	for _, path := range open {
		if target, _ := os.Readlink(path); strings.Contains(target, dir) {
			f, err := os.OpenFile(path, os.O_RDWR, 0)
			w.ok(err)
			t.Cleanup(func() { w.ok(f.Close()) })
			return w, b, f
		}
	}
	t.Fatal("the spill file is not open")
	return nil, nil, nil
}

func TestOverwrittenPageOfTheSpillFileIsLostAlone(t *testing.T) {
	for _, through := range []string{"host", "device"} {
		t.Run(through, func(t *testing.T) {
			w, b, spill := spilledWorld(t, 2*chunk)
			m := map[string]*tracker.Memory{"host": w.h, "device": w.d[0]}[through]
			w.overwrite(spill, 3*diskPage, diskPage)
			_ = w.lostOnDisk(m, b.Read(0, 2*chunk), region.Range{Lo: 3 * diskPage, Hi: 4 * diskPage})
			w.read(m, b, 0, 3*diskPage)
			w.read(m, b, 4*diskPage, 2*chunk)
			w.write(m, b, 3*diskPage, 4*diskPage, 9)
			w.evictEverywhere(b)
			w.read(m, b, 0, 2*chunk)
		})
	}
}

func TestTruncatedSpillFileLosesOnlyItsEnd(t *testing.T) {
	w, b, spill := spilledWorld(t, chunk)
	w.ok(spill.Truncate(chunk - diskPage))
	w.is(w.lostOnDisk(w.h, b.Read(0, chunk), region.Range{Lo: chunk - diskPage, Hi: chunk}), io.ErrUnexpectedEOF)
	w.read(w.h, b, 0, chunk-diskPage)
}

func TestDamagedSpilledBytesComeFromAnotherDevice(t *testing.T) {
	w, b, spill := spilledWorld(t, chunk)
	w.read(w.d[0], b, 0, chunk)
	w.overwrite(spill, 0, diskPage)
	w.read(w.d[1], b, 0, chunk)
	w.evictEverywhere(b)
	w.read(w.h, b, 0, chunk)
}

func TestColumnWrittenOverADamagedPageIsReadableAndMendsNoMore(t *testing.T) {
	w, b, spill := spilledWorld(t, chunk)
	w.overwrite(spill, 0, diskPage)
	column := b.View(0, tracker.Dim{Count: 128, Stride: 64}, tracker.Dim{Count: 8, Stride: 1})
	l := w.acquire(w.d[0], column.Write().Packed())
	w.poke(w.d[0], b, l, 0, pattern(128*8))
	l.Release()
	w.evictEverywhere(b)
	for range 2 { // before and after the tracker knows of the damage
		l = w.acquire(w.d[0], column.Read().Packed())
		w.same(w.peek(w.d[0], b, l, 0, 128*8), pattern(128*8))
		l.Release()
		w.evictEverywhere(b)
		_ = w.lostOnDisk(w.h, b.Read(0, 64), region.Range{Lo: 8, Hi: 64})
	}
	w.read(w.h, b, diskPage+8, diskPage+64)
}

func TestSpillFileGivesItsSpaceBack(t *testing.T) {
	w, b, spill := spilledWorld(t, 4*mib)
	if err := unix.Fallocate(int(spill.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, 4*mib, 1); errors.Is(err, errors.ErrUnsupported) {
		t.Skip("the file system has no holes")
	}
	takes := func(want int64) {
		t.Helper()
		var stat unix.Stat_t
		w.ok(unix.Fstat(int(spill.Fd()), &stat))
		w.equal("spill space in use", w.tr.Disk().Stats().Held, want)
		if got := stat.Blocks * 512; got > want+chunk {
			t.Errorf("the spill file takes %d B of the disk, want %d", got, want)
		}
	}
	w.ok(b.Discard(w.ctx, chunk, 3*mib+chunk))
	takes(mib)
	w.read(w.h, b, 0, chunk)
	w.read(w.h, b, 3*mib+chunk, 4*mib)
	w.ok(b.Unregister(w.ctx))
	takes(0)
}

func TestStreamingToAFileLeavesFewDirtyPages(t *testing.T) {
	const size = 128 * mib
	w := tieredWorld(t, mib, tracker.HostBudget(8*mib))
	f := w.emptyFile(size)
	dirty := func() int {
		var stat unix.Cachestat_t
		if err := unix.Cachestat(uint(f.Fd()), &unix.CachestatRange{}, &stat, 0); err != nil {
			t.Skip("the system does not count dirty pages:", err)
		}
		return int(stat.Dirty+stat.Writeback) * os.Getpagesize()
	}
	dirty()
	b, err := tracker.RegisterFile[byte](w.tr, f, 0, size)
	w.ok(err)
	most := 0
	for lo := 0; lo < size; lo += mib {
		w.touch(w.h, b.Write(lo, lo+mib))
		most = max(most, dirty())
	}
	w.ok(b.Unregister(w.ctx))
	if most > 40*mib {
		t.Errorf("%d MiB were dirty at once", most/mib)
	}
}
