package disk

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"

	"pgregory.net/rapid"

	"github.com/residency/residency/internal/testdev"
	"github.com/residency/residency/region"
)

func newSpill(t *testing.T, limit int64) *Spill {
	s := testdev.Must(NewFiles().NewSpill(t.TempDir(), limit))(t)
	t.Cleanup(func() { testdev.OK(t, s.Close()) })
	return s
}

func length(t *testing.T, s *Spill) int64 { return testdev.Must(s.file.Stat())(t).Size() }

// fails checks that err is an *Error of the given kind, whose message has the words.
func fails(t *testing.T, err, kind error, words ...string) {
	t.Helper()
	if e := (*Error)(nil); !errors.As(err, &e) || !errors.Is(err, kind) {
		t.Fatalf("got %v, want an *Error that matches %q", err, kind)
	}
	for _, w := range words {
		if !strings.Contains(err.Error(), w) {
			t.Errorf("%q does not say %q", err, w)
		}
	}
}

func write(s Store, p []byte, off int64) error { _, err := s.WriteAt(p, off); return err }
func read(s Store, p []byte, off int64) error  { _, err := s.ReadAt(p, off); return err }

// A modelArea is an area beside what it should hold. Its unit is a block of bytes.
type modelArea struct {
	Store
	blocks []byte // the value of each block's bytes, or zero if it is not live
}

const block = granule / 8

func (m *modelArea) size() int64 { return int64(len(m.blocks))*block - 100 }

func (m *modelArea) bytes(lo, hi int) region.Range {
	return region.Range{Lo: int64(lo) * block, Hi: min(int64(hi)*block, m.size())}
}

// used returns the space that m should have, were the blocks from lo to hi live too.
func (m *modelArea) used(lo, hi int) (n int64) {
	last := -1
	for i, b := range m.blocks {
		if g := i / 8; (b != 0 || lo <= i && i < hi) && g != last {
			n, last = n+m.bytes(g*8, g*8+8).Len(), g
		}
	}
	return n
}

func (m *modelArea) set(lo, hi int, value byte) {
	for i := lo; i < hi; i++ {
		m.blocks[i] = value
	}
}

func (m *modelArea) check(t *rapid.T) {
	got := make([]byte, m.size())
	if err := read(m, got, 0); err != nil {
		t.Fatal(err)
	}
	for i, b := range m.blocks {
		if r := m.bytes(i, i+1); b != 0 && strings.Count(string(got[r.Lo:r.Hi]), string(rune(b))) != int(r.Len()) {
			t.Fatalf("block %d is not all %d", i, b)
		}
	}
}

func TestSpillAgainstModel(t *testing.T) {
	rapid.Check(t, func(rt *rapid.T) {
		limit := rapid.Int64Range(1, 10*granule).Draw(rt, "limit")
		s := newSpill(t, limit)
		var areas []*modelArea
		for _, blocks := range []int{1, 3, 19, 40} {
			m := &modelArea{blocks: make([]byte, blocks)}
			m.Store = s.Area(m.size())
			areas = append(areas, m)
		}
		for step := range byte(30) {
			m := areas[rapid.IntRange(0, 3).Draw(rt, "area")]
			lo := rapid.IntRange(0, len(m.blocks)-1).Draw(rt, "lo")
			hi := rapid.IntRange(lo+1, len(m.blocks)).Draw(rt, "hi")
			r, want := m.bytes(lo, hi), s.Used()-m.used(0, 0)
			fits := want+m.used(lo, hi) <= limit
			if rapid.Bool().Draw(rt, "free") {
				m.Free(r)
				m.set(lo, hi, 0)
			} else if err := write(m, []byte(strings.Repeat(string(rune(step+1)), int(r.Len()))), r.Lo); (err == nil) != fits {
				rt.Fatalf("writing %v: %v; it fits: %v", r, err, fits)
			} else if fits {
				m.set(lo, hi, step+1)
			}
			if want += m.used(0, 0); s.Used() != want || length(t, s) > limit {
				rt.Fatalf("%d B used, want %d; the file has %d", s.Used(), want, length(t, s))
			}
		}
		for _, m := range areas {
			m.check(rt)
			m.Close()
		}
		if s.Used() != 0 || s.space.pages.Len() > 1 || s.space.parts.Len() > 1 {
			rt.Fatalf("%d B used at the end; the rest is in %d+%d pieces", s.Used(), s.space.pages.Len(), s.space.parts.Len())
		}
	})
}

func TestSpillErrors(t *testing.T) {
	missing := filepath.Join(t.TempDir(), "missing")
	_, err := NewFiles().NewSpill(missing, 0)
	fails(t, err, fs.ErrNotExist, missing)
	_, err = NewFiles().NewSpill("", 0)
	fails(t, err, fs.ErrInvalid)
	_, err = NewFiles().NewSpill(t.TempDir(), -1)
	fails(t, err, fs.ErrInvalid, "negative")

	s := newSpill(t, granule)
	a, b, p := s.Area(1<<20), s.Area(10), []byte("abc")
	testdev.OK(t, write(a, p, 10))
	fails(t, write(b, p, 0), syscall.ENOSPC, "limit", s.file.Name())
	fails(t, write(b, p, 8), fs.ErrInvalid)
	fails(t, read(b, p, -1), fs.ErrInvalid)
	testdev.OK(t, s.file.Truncate(11))
	fails(t, read(a, p, 10), io.ErrUnexpectedEOF)
	a.Close()
	fails(t, read(a, p, 10), os.ErrClosed)
	testdev.OK(t, write(b, p, 0))
	testdev.OK(t, s.Close())
	fails(t, read(b, p, 0), os.ErrClosed)
	fails(t, write(b, p, 0), os.ErrClosed)
}

func TestFailedWriteTakesNoSpace(t *testing.T) {
	s := testdev.Must(NewFiles().NewSpill(t.TempDir(), 0))(t)
	a := s.Area(1 << 20)
	testdev.OK(t, errors.Join(write(a, []byte{1}, 0), s.file.Close()))
	fails(t, write(a, make([]byte, 1<<20-pageSize), pageSize), os.ErrClosed)
	if s.Used() != granule {
		t.Errorf("%d B used, want the one granule that was written", s.Used())
	}
}

func TestHugeAreaCostsWhatIsWritten(t *testing.T) {
	s := newSpill(t, 0)
	testdev.OK(t, write(s.Area(100), []byte{1}, 0))
	a, p := s.Area(1<<40).(*area), make([]byte, 10_000)
	for i := range int64(200) {
		testdev.OK(t, write(a, p, 1<<39+i*10_000))
	}
	_, shift, _ := a.shifts.Get(1 << 39)
	if a.shifts.Len() != 1 || a.ledger.written.Len() != 1 || shift%pageSize != 0 || length(t, s) > 200*10_000+pageSize {
		t.Errorf("%d extents, %d live ranges, a shift of %d, and a file of %d B", a.shifts.Len(), a.ledger.written.Len(), shift, length(t, s))
	}
}

func TestNeighboursShareGranules(t *testing.T) {
	const workers, size = 8, 20_000
	a := newSpill(t, 0).Area(workers * size)
	var wg sync.WaitGroup
	for w := range int64(workers) {
		wg.Go(func() {
			for i := range 50 {
				want, got := testdev.Pattern(size, int(w)*100+i), make([]byte, size)
				testdev.OK(t, errors.Join(write(a, want, w*size), read(a, got, w*size)))
				testdev.Same(t, got, want)
				a.Free(region.Range{Lo: w * size, Hi: (w + 1) * size})
			}
		})
	}
	wg.Wait()
}

// TestSpillIsGoneAfterKill runs itself as a child, which spills and waits to be killed.
func TestSpillIsGoneAfterKill(t *testing.T) {
	const variable = "RESIDENCY_TEST_SPILL_DIR"
	if dir := os.Getenv(variable); dir != "" {
		s := testdev.Must(NewFiles().NewSpill(dir, 0))(t)
		testdev.OK(t, write(s.Area(10), []byte("x"), 0))
		testdev.Must(os.Stdout.WriteString("!"))(t)
		testdev.Must(io.ReadAll(os.Stdin))(t)
		testdev.OK(t, s.Close())
		return
	}
	dir := t.TempDir()
	child := exec.Command(testdev.Must(os.Executable())(t), "-test.run=^"+t.Name()+"$")
	child.Env = append(os.Environ(), variable+"="+dir)
	out := testdev.Must(child.StdoutPipe())(t)
	testdev.Must(child.StdinPipe())(t)
	if err := child.Start(); errors.Is(err, syscall.ENOEXEC) {
		t.Skip("an emulated process cannot start another:", err)
	} else {
		testdev.OK(t, err)
	}
	said := make([]byte, 1)
	testdev.Must(io.ReadFull(out, said))(t)
	testdev.OK(t, child.Process.Kill())
	if err := child.Wait(); err == nil || said[0] != '!' {
		t.Fatalf("the child said %q and ended with %v", said, err)
	}
	if left := testdev.Must(os.ReadDir(dir))(t); len(left) > 0 {
		t.Errorf("%v is left", left)
	}
}

func TestSmallAreasShareAPageThatIsPunchedLast(t *testing.T) {
	s := newSpill(t, 0)
	a, b, want := s.Area(pageSize/2), s.Area(pageSize/2), testdev.Pattern(pageSize/2, 1)
	testdev.OK(t, errors.Join(write(a, want, 0), write(b, want, 0)))
	a.Close()
	got := make([]byte, len(want))
	testdev.OK(t, read(b, got, 0))
	testdev.Same(t, got, want)
}

// A hole punched late would wipe the bytes of the area that has the place by then.
func TestAreasTakeOneAnothersPlaces(t *testing.T) {
	s := newSpill(t, 0)
	var wg sync.WaitGroup
	for w := range 8 {
		wg.Go(func() {
			for i := range 50 {
				want := testdev.Pattern(1000+w*10_000, w*100+i)
				a, got := s.Area(int64(len(want))), make([]byte, len(want))
				testdev.OK(t, errors.Join(write(a, want, 0), read(a, got, 0)))
				testdev.Same(t, got, want)
				a.Close()
			}
		})
	}
	wg.Wait()
}
