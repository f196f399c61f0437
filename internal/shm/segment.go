package shm

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"unsafe"
)

// A Segment is one handle on a mapped file. Its owner sets it up from one
// goroutine, and sees to it that nothing but Await overlaps or follows Close.
type Segment struct {
	// Immutable once Sit and Publish have returned.
	Header
	file *os.File
	path Path
	Mapping
	roster
	bell
}

// swept has the directories that this process has swept.
var swept sync.Map

// Draft makes a segment that has no name yet, in the directory of p. Its first
// backed bytes are reserved, and all read as zeros.
func (p Path) Draft(ctx context.Context, h Header, backed int64) (s *Segment, err error) {
	dir := filepath.Dir(string(p))
	attempt := func() error {
		s, err = draft(dir, h, backed)
		return err
	}
	// Sweeping is a courtesy here, so its errors are not the caller's.
	if _, done := swept.LoadOrStore(dir, true); !done {
		_ = Sweep(dir)
	}
	if err = retry(ctx, attempt); errors.Is(err, ErrNoSpace) {
		_ = Sweep(dir)
		err = retry(ctx, attempt)
	}
	return s, err
}

func draft(dir string, h Header, backed int64) (*Segment, error) {
	p := Path(filepath.Join(dir, draftPrefix()+rand.Text()))
	f, err := openFile(string(p), os.O_CREATE|os.O_EXCL)
	if err != nil {
		return nil, noSpace(err)
	}
	if ok, err := setLock(f, shared, holdLock, 1); !ok || !p.names(f) {
		return nil, errors.Join(cmp.Or(err, errAgain), p.release(f)) // a sweep came first
	}
	s := &Segment{Header: h, file: f, path: p}
	if err := s.format(backed); err != nil {
		return nil, errors.Join(err, p.release(f))
	}
	return s, nil
}

func (s *Segment) format(backed int64) error {
	// Filling the filesystem only to fail would make other programs fail too.
	if free := available(s.file); backed > free {
		return fmt.Errorf("%w: %d B needed, and %s has %d free", ErrNoSpace, backed, filepath.Dir(string(s.path)), free)
	}
	if err := s.file.Truncate(s.Size); err != nil {
		return noSpace(err)
	}
	if err := s.Reserve(0, backed); err != nil {
		return err
	}
	if _, err := s.WriteAt(s.encode(), 0); err != nil {
		return err
	}
	return s.attach()
}

func (s *Segment) attach() (err error) {
	if s.Mapping, err = mapFile(s.file, s.Size); err != nil {
		return noSpace(err)
	}
	s.members, s.seat = s.Word(membersAt), -1
	s.rings, s.sleepers = (*atomic.Uint32)(unsafe.Pointer(&s.Mapping[bellAt])), s.Word(sleepersAt)
	return nil
}

// Publish gives a draft the name p. If that is in use it gives fs.ErrExist, or
// with replace takes the name over. A second call does nothing.
func (s *Segment) Publish(ctx context.Context, p Path, replace bool) error {
	if s.path == p {
		return nil
	}
	return retry(ctx, func() error {
		err := renameNew(string(s.path), string(p))
		if err == nil {
			s.path = p
		}
		if !errors.Is(err, fs.ErrExist) {
			return noSpace(err)
		}
		if replace {
			if err = s.displace(p); s.path == p {
				return err
			}
		} else if f, _, holdErr := p.hold(); holdErr != nil {
			err = holdErr
		} else {
			return errors.Join(fs.ErrExist, p.release(f))
		}
		if err == nil || errors.Is(err, fs.ErrNotExist) {
			return errAgain
		}
		return err
	})
}

// displace renames a draft over the file at p, unless the name changes hands first.
// It is one step, so neither an opener nor a death finds the name missing.
func (s *Segment) displace(p Path) error {
	f, err := p.open()
	if err != nil {
		return err
	}
	err = p.change(f, nameLock, func() error {
		err := os.Rename(string(s.path), string(p))
		if err == nil {
			s.path = p
		}
		return noSpace(err)
	})
	return errors.Join(err, f.Close())
}

// Open returns a handle on the segment at p.
func (p Path) Open(ctx context.Context) (*Segment, error) {
	s := &Segment{path: p}
	err := retry(ctx, func() (err error) {
		s.file, s.Header, err = p.hold()
		return err
	})
	if err != nil {
		return nil, err
	}
	if err := s.attach(); err != nil {
		return nil, errors.Join(err, p.release(s.file))
	}
	return s, nil
}

// Ensure is Open, but makes a segment of zeros with the header h if there is none.
func (p Path) Ensure(ctx context.Context, h Header) (s *Segment, err error) {
	err = retry(ctx, func() (err error) {
		if s, err = p.Open(ctx); !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		if s, err = p.Draft(ctx, h, h.Size); err != nil {
			return err
		}
		if err = s.Publish(ctx, p, false); err == nil {
			return nil
		}
		if errors.Is(err, fs.ErrExist) {
			err = errAgain
		}
		return errors.Join(err, s.Close())
	})
	if err != nil {
		return nil, err
	}
	return s, nil
}

// Unlink takes away the segment's name, if it still has it.
func (s *Segment) Unlink(ctx context.Context) error {
	return retry(ctx, func() error { return s.path.unlink(s.file, nameLock) })
}

// Reserve backs n bytes with memory. Touching any others through the mapping,
// even to read, is fatal when the filesystem is full.
func (s *Segment) Reserve(at, n int64) error { return noSpace(allocate(s.file, at, n)) }

// ReadAt reads the file, which may go on past the mapping.
func (s *Segment) ReadAt(b []byte, at int64) (int, error) { return s.file.ReadAt(b, at) }

// WriteAt writes the file, and grows it as needed.
func (s *Segment) WriteAt(b []byte, at int64) (int, error) {
	n, err := s.file.WriteAt(b, at)
	return n, noSpace(err)
}

// Close ends the waits on this handle, gives up its seat, and reclaims the segment
// if no other handle is left. It is called once.
func (s *Segment) Close() error {
	s.dismiss()
	if s.seat >= 0 {
		s.vacate(s.seat)
	}
	return errors.Join(unmap(s.Mapping), s.path.release(s.file))
}

// Abandon leaves the segment as the death of this process would, for tests.
func (s *Segment) Abandon() error {
	s.dismiss()
	_, err := setLock(s.file, unlocked, 0, 0)
	return errors.Join(err, unmap(s.Mapping), s.file.Close())
}

// A Mapping is shared memory.
type Mapping []byte

// Bytes returns a part.
func (m Mapping) Bytes(at, n int64) []byte { return m[at : at+n : at+n] }

// Words returns n words, from an offset that is a multiple of 8.
func (m Mapping) Words(at, n int64) []atomic.Uint64 {
	return unsafe.Slice((*atomic.Uint64)(unsafe.Pointer(unsafe.SliceData(m.Bytes(at, 8*n)))), n)
}

// Word returns one word.
func (m Mapping) Word(at int64) *atomic.Uint64 { return &m.Words(at, 1)[0] }
