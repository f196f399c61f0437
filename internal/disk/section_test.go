package disk

import (
	"errors"
	"io"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/residency/residency/internal/testdev"
	"github.com/residency/residency/region"
)

// digits returns the path of a new file of ten bytes.
func digits(t *testing.T) string {
	path := filepath.Join(t.TempDir(), "my données.bin")
	testdev.OK(t, os.WriteFile(path, []byte("0123456789"), 0o600))
	return path
}

func open(t *testing.T, path string, flag int) *os.File {
	f := testdev.Must(os.OpenFile(path, flag, 0))(t)
	t.Cleanup(func() { _ = f.Close() }) // some tests close it first
	return f
}

func newSection(f *os.File, offset, size int64, writable bool) (Store, error) {
	return NewFiles().Section(f, offset, size, writable, "test")
}

func holds(t *testing.T, path, want string) {
	t.Helper()
	if got := string(testdev.Must(os.ReadFile(path))(t)); got != want {
		t.Errorf("the file holds %q, want %q", got, want)
	}
}

func TestSectionTouchesOnlyItsBytes(t *testing.T) {
	path := digits(t)
	f := open(t, path, os.O_RDWR)
	testdev.Must(f.Seek(1, io.SeekStart))(t)
	s, got := testdev.Must(newSection(f, 3, 4, true))(t), make([]byte, 4)
	testdev.OK(t, errors.Join(write(s, []byte("ab"), 1), s.Sync(), read(s, got, 0)))
	testdev.Same(t, got, []byte("3ab6"))
	fails(t, write(s, []byte("xy"), 3), fs.ErrInvalid, path)
	fails(t, write(s, []byte("x"), -1), fs.ErrInvalid)
	fails(t, read(s, got, 1), fs.ErrInvalid)
	fails(t, write(testdev.Must(newSection(f, 0, 4, false))(t), got, 0), fs.ErrPermission)
	s.Free(everything)
	s.Close()
	fails(t, read(s, got, 0), os.ErrClosed)
	holds(t, path, "0123ab6789")
	if at := testdev.Must(f.Seek(0, io.SeekCurrent))(t); at != 1 {
		t.Errorf("the file's position moved from 1 to %d", at)
	}
}

func TestSectionRefusals(t *testing.T) {
	path := digits(t)
	closed, both := open(t, path, os.O_RDWR), open(t, path, os.O_RDWR)
	testdev.OK(t, closed.Close())
	pipe, other, err := os.Pipe()
	testdev.OK(t, err)
	defer func() { testdev.OK(t, errors.Join(pipe.Close(), other.Close())) }()
	for name, c := range map[string]struct {
		file         *os.File
		offset, size int64
		kind         error
		says         string
	}{
		"closed":     {closed, 0, 1, os.ErrClosed, "closed"},
		"directory":  {open(t, t.TempDir(), os.O_RDONLY), 0, 1, fs.ErrInvalid, "not a regular file"},
		"pipe":       {pipe, 0, 1, fs.ErrInvalid, "not a regular file"},
		"null":       {open(t, os.DevNull, os.O_RDWR), 0, 1, fs.ErrInvalid, "not a regular file"},
		"short":      {both, 7, 4, io.ErrUnexpectedEOF, "has 10 B"},
		"past":       {both, 11, 0, io.ErrUnexpectedEOF, "has 10 B"},
		"negative":   {both, -1, 1, fs.ErrInvalid, "offset -1"},
		"no size":    {both, 1, -1, fs.ErrInvalid, "-1 B"},
		"overflow":   {both, 1, math.MaxInt64, fs.ErrInvalid, "offset 1"},
		"write-only": {open(t, path, os.O_WRONLY), 0, 1, fs.ErrPermission, "not open for reading"},
		"read-only":  {open(t, path, os.O_RDONLY), 0, 1, fs.ErrPermission, "not open for writing"},
		"append":     {open(t, path, os.O_RDWR|os.O_APPEND), 0, 1, fs.ErrInvalid, "O_APPEND"},
	} {
		t.Run(name, func(t *testing.T) {
			_, err := newSection(c.file, c.offset, c.size, true)
			fails(t, err, c.kind, c.says, c.file.Name())
		})
	}
	_, err = newSection(nil, 0, 1, false)
	fails(t, err, fs.ErrInvalid, "nil")
}

func TestSectionsThatOnlyRead(t *testing.T) {
	path := digits(t)
	for _, flag := range []int{os.O_RDONLY, os.O_RDWR | os.O_APPEND} {
		s, got := testdev.Must(newSection(open(t, path, flag), 8, 2, false))(t), make([]byte, 2)
		testdev.OK(t, errors.Join(read(s, got, 0), s.Sync()))
		testdev.Same(t, got, []byte("89"))
	}
	testdev.Must(newSection(open(t, path, os.O_RDONLY), 10, 0, false))(t)
}

func TestTruncatedFile(t *testing.T) {
	path := digits(t)
	f := open(t, path, os.O_RDWR)
	s := testdev.Must(newSection(f, 2, 8, true))(t)
	testdev.OK(t, errors.Join(write(s, []byte("x"), 7), f.Truncate(5)))
	err := read(s, make([]byte, 8), 0)
	fails(t, err, io.ErrUnexpectedEOF, path, "truncated", "offset 5")
	fails(t, write(s, []byte("abcd"), 0), io.ErrUnexpectedEOF, path)
	fails(t, s.Sync(), io.ErrUnexpectedEOF, path)
	holds(t, path, "01234")

	testdev.OK(t, errors.Join(f.Truncate(10), write(s, []byte("abcdefgh"), 0), s.Sync()))
	holds(t, path, "01abcdefgh")
}

func TestClosedFile(t *testing.T) {
	path := digits(t)
	f := open(t, path, os.O_RDWR)
	s, p := testdev.Must(newSection(f, 0, 10, true))(t), []byte("x")
	testdev.OK(t, errors.Join(write(s, p, 0), f.Close()))
	for _, err := range []error{read(s, p, 0), write(s, p, 0), s.Sync()} {
		fails(t, err, os.ErrClosed, path)
	}
}

func TestOverlaps(t *testing.T) {
	path := digits(t)
	link := filepath.Join(filepath.Dir(path), "link")
	testdev.OK(t, os.Link(path, link))
	files := NewFiles()
	first := testdev.Must(files.Section(open(t, path, os.O_RDWR), 2, 4, true, "first"))(t)
	for _, c := range []struct {
		path         string
		offset, size int64
		overlaps     bool
	}{{path, 5, 1, true}, {link, 0, 3, true}, {path, 6, 4, false}, {path, 3, 0, false}, {digits(t), 2, 4, false}} {
		_, err := files.Section(open(t, c.path, os.O_RDONLY), c.offset, c.size, false, "second")
		if e := (*OverlapError)(nil); (err != nil) != c.overlaps || c.overlaps && (!errors.As(err, &e) || e.Owner != "first") {
			t.Errorf("%+v gave %v", c, err)
		}
	}
	first.Close()
	testdev.Must(files.Section(open(t, link, os.O_RDWR), 2, 4, true, "third"))(t)
}

func TestClosedFileFailsOnlyItsOwnSections(t *testing.T) {
	path, files := digits(t), NewFiles()
	f := open(t, path, os.O_RDWR)
	a := testdev.Must(files.Section(f, 0, 5, true, "a"))(t)
	b := testdev.Must(files.Section(open(t, path, os.O_RDWR), 5, 5, true, "b"))(t)
	testdev.OK(t, errors.Join(write(a, []byte("a"), 0), write(b, []byte("b"), 0), f.Close()))
	fails(t, a.Sync(), os.ErrClosed)
	testdev.OK(t, errors.Join(b.Sync(), read(b, make([]byte, 5), 0)))
}

// The failure may be that of the very page, and a second sync would not report it.
func TestWriteDuringAFailedSyncIsInDoubt(t *testing.T) {
	f, files := open(t, digits(t), os.O_RDWR), NewFiles()
	a, b := testdev.Must(files.Section(f, 0, 5, true, "a"))(t), testdev.Must(files.Section(f, 5, 5, true, "b"))(t)
	files.Sync = func(*os.File) error { return errors.Join(write(b, []byte("b"), 0), syscall.EIO) }
	testdev.OK(t, write(a, []byte("a"), 0))
	fails(t, a.Sync(), syscall.EIO)
	fails(t, b.Sync(), syscall.EIO)
	damaged(t, b, region.Range{Hi: 1})
}

func TestSyncVouchesOnlyForEarlierWrites(t *testing.T) {
	files := NewFiles()
	s := testdev.Must(files.Section(open(t, digits(t), os.O_RDWR), 0, 10, true, "s"))(t)
	files.Sync = func(*os.File) error {
		files.Sync = func(*os.File) error { return syscall.EIO }
		return write(s, []byte("b"), 1)
	}
	testdev.OK(t, errors.Join(write(s, []byte("a"), 0), s.Sync()))
	fails(t, s.Sync(), syscall.EIO)
	damaged(t, s, region.Range{Lo: 1, Hi: 2})
}
