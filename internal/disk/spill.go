package disk

import (
	"cmp"
	"crypto/rand"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/residency/residency/region"
)

// noLimit is more than any file can hold.
const noLimit = 1 << 62

// A Spill is a temporary file that holds the bytes of many buffers, each in an area of its
// own. It is safe for concurrent use.
type Spill struct {
	// Immutable.
	files  *Files
	file   *os.File
	reader io.ReaderAt // file, unless a test has replaced it
	limit  int64

	used         atomic.Int64          // the bytes that areas hold; written under mu
	storeFailure atomic.Pointer[error] // that of the latest sync to fail
	closed       atomic.Bool

	// mu guards space. It is held while a hole is punched: if an area could take the place
	// meanwhile, the hole would wipe its bytes. Reads, and writes that have space, do not take it.
	mu    sync.Mutex
	space space
}

// NewSpill makes a spill file in dir that grows to at most limit bytes, or with zero as far
// as the disk allows. Only this user can read it, and it is gone once it is closed or the
// process ends.
func (all *Files) NewSpill(dir string, limit int64) (*Spill, error) {
	switch {
	case dir == "":
		return nil, newError("open", `""`, 0, causef(fs.ErrInvalid, "the spill directory has no name"))
	case limit < 0:
		return nil, newError("open", dir, 0, causef(fs.ErrInvalid, "the spill limit of %d B is negative", limit))
	}
	f, err := createPrivate(filepath.Join(dir, "residency-spill-"+rand.Text()))
	if err != nil {
		return nil, newError("open", dir, 0, err)
	}
	limit = min(cmp.Or(limit, noLimit), noLimit)
	return &Spill{files: all, file: f, reader: f, limit: limit, space: newSpace(limit)}, nil
}

// Used returns the bytes of the file that areas hold.
func (s *Spill) Used() int64 { return s.used.Load() }

// take returns places of n bytes in all, or none.
func (s *Spill) take(n int64) (places []region.Range, _ error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if n > s.space.free {
		return nil, s.failed("write", s.limit,
			causef(syscall.ENOSPC, "the spill file is at its limit of %d B: %d B are free and %d B needed", s.limit, s.space.free, n))
	}
	s.used.Add(n)
	for n > 0 {
		place := s.space.take(n)
		places, n = append(places, place), n-place.Len()
	}
	return places, nil
}

// give frees a place, and gives the disk back the pages that no area has a part of any more.
func (s *Spill) give(place region.Range) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if pages := s.space.give(place); !pages.Empty() {
		// Where there are no holes the file keeps the pages, for the next area that needs space.
		_ = control(s.file, func(fd uintptr) { _ = punchHole(fd, pages) })
	}
	s.used.Add(-place.Len())
}

// read fills p from the file. It gives zeros for bytes that are gone, and leaves it to the checksums
// to tell which of those matter.
func (s *Spill) read(p []byte, off int64) error {
	n, err := s.reader.ReadAt(p, off)
	switch all := (region.Range{Lo: off, Hi: off + int64(len(p))}); {
	case err == nil:
	case errors.Is(err, io.EOF): // truncated, or not yet grown to the end of its last granule
		clear(p[n:])
	case !errors.Is(err, syscall.EIO) || !s.hasFailedToStore():
		return s.failed("read", off+int64(n), err)
	default:
		// Some disks cannot read what they failed to store. Only those pages are gone.
		for at := off; at < all.Hi; at = roundUpToPage(at + 1) {
			page := within(p, all, region.Range{Lo: at, Hi: roundUpToPage(at + 1)})
			if _, err := s.reader.ReadAt(page, at); errors.Is(err, syscall.EIO) || errors.Is(err, io.EOF) {
				clear(page)
			} else if err != nil {
				return s.failed("read", at, err)
			}
		}
	}
	return nil
}

// hasFailedToStore syncs if need be, as the system may have tried by itself since the last sync.
// If nothing has failed, an I/O error of a read may pass, and should lose nothing.
func (s *Spill) hasFailedToStore() bool {
	if s.storeFailure.Load() == nil {
		s.store()
	}
	return s.storeFailure.Load() != nil
}

// store implements storer. A failure harms nothing while the cache has the pages, and the checksums
// find those that it drops. So the failure is kept for the reads of those.
func (s *Spill) store() {
	if err := s.files.Sync(s.file); err != nil {
		s.storeFailure.Store(&err)
	}
}

// mismatch returns the error for the bytes r of the file, which are not as they were written.
func (s *Spill) mismatch(r region.Range) error {
	why := errMismatch
	if info, err := s.file.Stat(); err == nil && info.Size() < r.Hi {
		why = errTruncated
	} else if failure := s.storeFailure.Load(); failure != nil {
		err := bare(*failure)
		why = causef(err, "%v, and the disk has failed to store some: %v", errMismatch, err)
	}
	return s.failed("read", r.Lo, why)
}

// Close deletes the file. Later reads and writes of its areas fail. A second call does nothing.
func (s *Spill) Close() error {
	if s.closed.Swap(true) {
		return nil
	}
	s.files.behind.forget(s)
	return s.failed("close", 0, s.file.Close())
}

func (s *Spill) failed(op string, offset int64, err error) error {
	return newError(op, s.file.Name(), offset, err)
}
