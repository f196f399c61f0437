package disk

import (
	"io"
	"os"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"

	"github.com/residency/residency/internal/testdev"
	"github.com/residency/residency/region"
)

// No file has enough dirty pages by itself, and each write is of one byte.
func TestWritesWaitForASlowDisk(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const size = storeAt / 2
		files, resume := NewFiles(), make(chan struct{})
		files.Sync = func(*os.File) error { <-resume; return nil }
		spill := testdev.Must(files.NewSpill(t.TempDir(), 0))(t)
		stores := []Store{spill.Area(size)}
		for range maxDirty / size {
			stores = append(stores, testdev.Must(files.Section(zeroFile(t, size), 0, size, true, "s"))(t))
		}
		var dirtied atomic.Int64
		go func() {
			for _, s := range stores {
				for off := int64(0); off < size; off += pageSize {
					testdev.OK(t, write(s, []byte{1}, off))
					dirtied.Add(pageSize)
				}
			}
		}()
		if synctest.Wait(); dirtied.Load() != maxDirty {
			t.Errorf("%d B were dirtied while the disk stalled, want %d", dirtied.Load(), maxDirty)
		}
		close(resume)
		if synctest.Wait(); dirtied.Load() != maxDirty+size {
			t.Errorf("%d B were dirtied in all, want %d", dirtied.Load(), maxDirty+size)
		}
		testdev.OK(t, spill.Close())
	})
}

func TestFailureToStoreSpilledBytesLosesOnlyWhatIsDropped(t *testing.T) {
	s := newSpill(t, 0)
	s.files.Sync = func(*os.File) error { return syscall.EIO }
	a, p := s.Area(storeAt), testdev.Pattern(storeAt, 1)
	testdev.OK(t, write(a, p, 0))
	s.files.Wait()
	testdev.OK(t, read(a, p, 0))
	testdev.Must(s.file.WriteAt(make([]byte, pageSize), pageSize))(t)
	fails(t, read(a, p, 0), syscall.EIO, s.file.Name(), "failed to store")
	damaged(t, a, region.Range{Lo: pageSize, Hi: 2 * pageSize})
}

// A badSector fails the reads that touch its bytes.
type badSector struct {
	io.ReaderAt
	bad region.Range
}

func (b badSector) ReadAt(p []byte, off int64) (int, error) {
	if b.bad.Overlaps(region.Range{Lo: off, Hi: off + int64(len(p))}) {
		return 0, syscall.EIO
	}
	return b.ReaderAt.ReadAt(p, off)
}

func TestUnreadableSpilledPageIsDamageOnlyIfStoringFailed(t *testing.T) {
	s, bad := newSpill(t, 0), region.Range{Lo: pageSize, Hi: 2 * pageSize}
	a, p := s.Area(granule), testdev.Pattern(granule, 1)
	testdev.OK(t, write(a, p, 0))
	s.reader = badSector{s.file, bad}
	fails(t, read(a, p, 0), syscall.EIO)
	damaged(t, a)
	s.files.Sync = func(*os.File) error { return syscall.ENOSPC }
	fails(t, read(a, p, 0), syscall.ENOSPC)
	damaged(t, a, bad)
}
