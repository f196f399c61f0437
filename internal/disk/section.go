package disk

import (
	"cmp"
	"errors"
	"io"
	"io/fs"
	"math"
	"os"

	"github.com/residency/residency/region"
)

// A section is a Store over some bytes of a user's file. It touches no other byte, and neither
// closes the file nor moves its position. It checks the bytes that were written and not yet synced.
type section struct {
	checked

	// Immutable.
	file     *os.File
	in       *userFile
	serial   uint64
	owner    string
	bytes    region.Range // in the file
	writable bool

	unreported error // a failed sync that the next Sync returns; guarded by in.mu
}

// Section returns the size bytes of f that start at offset, for the buffer named owner. It refuses
// a file on which a read, or with writable set a write, would fail or land elsewhere. Bytes that
// another section has give an *OverlapError, unless neither is writable.
func (all *Files) Section(f *os.File, offset, size int64, writable bool, owner string) (Store, error) {
	if f == nil {
		return nil, newError("open", "<nil>", offset, causef(fs.ErrInvalid, "the file is nil"))
	}
	s := &section{file: f, owner: owner, bytes: region.Range{Lo: offset, Hi: offset + size}, writable: writable}
	if offset < 0 || size < 0 || size > math.MaxInt64-offset {
		return nil, s.failed("open", 0, causef(fs.ErrInvalid, "no file has %d B at offset %d", size, offset))
	}
	s.medium, s.size, s.behind, s.ledger.skew = s, size, all.behind, offset%pageSize
	id, err := s.check()
	if err != nil {
		return nil, s.failed("open", 0, err)
	}
	if err := all.add(s, id); err != nil {
		return nil, err
	}
	return s, nil
}

// An access says how a file was opened.
type access struct{ read, write, appends, direct bool }

// check identifies the file, or returns why it cannot serve.
func (s *section) check() (id fileID, err error) {
	info, err := s.stat()
	if err != nil {
		return id, err
	}
	if kind := info.Mode().Type(); kind != 0 && kind != fs.ModeDevice {
		return id, causef(fs.ErrInvalid, "not a regular file or a block device (its mode is %v)", info.Mode())
	}
	var a access
	var idErr error
	closed := control(s.file, func(fd uintptr) {
		a, err = accessOf(fd)
		id, idErr = identify(fd)
	})
	if err := cmp.Or(closed, err, idErr, s.checkAccess(a)); err != nil {
		return id, err
	}
	return id, s.checkLength(info)
}

func (s *section) checkAccess(a access) error {
	switch {
	case !a.read:
		return causef(fs.ErrPermission, "not open for reading")
	case s.writable && a.appends:
		return causef(fs.ErrInvalid, "opened with O_APPEND, which sends every write to the end of the file")
	case s.writable && !a.write:
		return causef(fs.ErrPermission, "not open for writing: open it with O_RDWR, or register it as read-only")
	case a.direct:
		return causef(fs.ErrInvalid, "opened for direct I/O (O_DIRECT), which allows only aligned reads and writes")
	}
	return nil
}

func (s *section) checkLength(info fs.FileInfo) error {
	if info.Mode().IsRegular() {
		if info.Size() < s.bytes.Hi {
			return causef(io.ErrUnexpectedEOF, "the file has %d B, too few for %d B at offset %d", info.Size(), s.bytes.Len(), s.bytes.Lo)
		}
		return nil
	}
	// Stat does not tell the size of a block device.
	_, err := s.file.ReadAt(make([]byte, 1), max(0, s.bytes.Hi-1))
	if errors.Is(err, io.EOF) {
		return causef(io.ErrUnexpectedEOF, "the device is too small for %d B at offset %d", s.bytes.Len(), s.bytes.Lo)
	}
	return err
}

// stat is Stat, but returns os.ErrClosed for a closed file on Windows too.
func (s *section) stat() (info fs.FileInfo, err error) {
	closed := control(s.file, func(uintptr) { info, err = s.file.Stat() })
	return info, cmp.Or(closed, err)
}

// length returns where the file now ends. A block device cannot be truncated, and counts as endless.
func (s *section) length() (int64, error) {
	info, err := s.stat()
	if err != nil || !info.Mode().IsRegular() {
		return math.MaxInt64, err
	}
	return info.Size(), nil
}

func (s *section) failed(op string, off int64, cause error) error {
	return newError(op, s.file.Name(), s.bytes.Lo+off, cause)
}

// reserve refuses a write for which the file has become too short. Extending the file would
// turn the bytes that were cut off into zeros, which later reads would take for data. No system
// checks and writes in one step, so a truncation during the write can go unnoticed.
func (s *section) reserve(r region.Range) error {
	length, err := s.length()
	switch {
	case !s.writable:
		err = causef(fs.ErrPermission, "the buffer is read-only")
	case length < s.bytes.Lo+r.Hi:
		err = errTruncated
	}
	return s.failed("write", r.Lo, err)
}

func (s *section) read(p []byte, off int64) error {
	n, err := s.file.ReadAt(p, s.bytes.Lo+off)
	return s.failed("read", off+int64(n), err)
}

func (s *section) write(p []byte, off int64) error {
	n, err := s.file.WriteAt(p, s.bytes.Lo+off)
	return s.failed("write", off+int64(n), err)
}

func (s *section) mismatch(r region.Range) error { return s.failed("read", r.Lo, errMismatch) }

// WriteAt implements Store.
func (s *section) WriteAt(p []byte, off int64) (int, error) {
	before := s.in.latestFailure()
	if err := s.writeAt(p, off); err != nil || len(p) == 0 {
		return 0, err
	}
	err := s.in.wrote(s, before)
	// Only now: a sync in the background passes over a file with no section listed as unsynced.
	s.behind.wrote(s.in, region.Range{Lo: s.bytes.Lo + off, Hi: s.bytes.Lo + off + int64(len(p))})
	if err != nil {
		return 0, err
	}
	return len(p), nil
}

// Free stops checking the bytes, so that they need no sync. They stay in the file, which is the user's.
// A failed sync is no news any more once all the bytes that it damaged have been given up.
func (s *section) Free(r region.Range) {
	s.ledger.forget(r)
	s.in.mu.Lock()
	defer s.in.mu.Unlock()
	if s.unreported != nil && s.ledger.firstDamage(everything) == nil {
		s.unreported = nil
	}
}

// Close makes later reads and writes fail, and lets another section have the bytes. The file
// stays open.
func (s *section) Close() {
	if !s.closed.Swap(true) {
		s.in.leave(s)
		s.in.files.remove(s)
		s.ledger.forget(everything)
	}
}
