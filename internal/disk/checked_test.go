package disk

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"sync"
	"syscall"
	"testing"

	"pgregory.net/rapid"

	"github.com/residency/residency/internal/testdev"
	"github.com/residency/residency/region"
)

// damaged checks that want is all the damage that s knows of.
func damaged(t *testing.T, s Store, want ...region.Range) {
	t.Helper()
	if got := s.Damaged(everything); !slices.EqualFunc(got, want, func(d Damage, r region.Range) bool { return d.Range == r }) {
		t.Errorf("%v is damaged, want %v", got, want)
	}
}

func zeroFile(t testing.TB, size int64) *os.File {
	f := testdev.Must(os.Create(filepath.Join(t.TempDir(), "data")))(t)
	t.Cleanup(func() { testdev.OK(t, f.Close()) })
	testdev.OK(t, f.Truncate(size))
	return f
}

// A subject is a store that lies in one piece in its file, from start.
type subject struct {
	Store
	checked *checked
	file    *os.File
	start   int64
}

// eachKind runs test for an area and for a section that starts inside a page.
func eachKind(t *testing.T, test func(t *testing.T, create func(size int64) subject)) {
	t.Run("area", func(t *testing.T) {
		test(t, func(size int64) subject {
			s := newSpill(t, 0)
			a := s.Area(size).(*area)
			return subject{a, &a.checked, s.file, 0}
		})
	})
	t.Run("section", func(t *testing.T) {
		test(t, func(size int64) subject {
			f := zeroFile(t, size+13)
			s := testdev.Must(newSection(f, 13, size, true))(t).(*section)
			return subject{s, &s.checked, f, 13}
		})
	})
}

// A tearingMedium fails a write after some of its bytes, if tearAt is not negative.
type tearingMedium struct {
	medium
	tearAt int
}

func (m *tearingMedium) write(p []byte, off int64) error {
	if m.tearAt < 0 {
		return m.medium.write(p, off)
	}
	return errors.Join(m.medium.write(p[:m.tearAt], off), m.failed("write", off, syscall.ENOSPC))
}

// The states of a byte in a damageModel.
const (
	undefined = iota // a read gets any value, and no error
	sound            // a read gets its value
	suspect          // its page was changed behind the store's back: a read gets its value, or fails
	spoiled          // a write of it has failed: a read gets any value, or fails if it did before
)

type damageModel struct {
	subject
	tearing       *tearingMedium
	values, state []byte
}

func (m *damageModel) draw(t *rapid.T) (lo, hi int) {
	lo = rapid.IntRange(0, len(m.values)-1).Draw(t, "lo")
	return lo, min(len(m.values), lo+rapid.SampledFrom([]int{1, 100, pageSize, 2*pageSize + 1}).Draw(t, "n"))
}

func (m *damageModel) write(t *rapid.T) {
	lo, hi := m.draw(t)
	p, state := testdev.Pattern(hi-lo, rapid.IntRange(0, 1000).Draw(t, "seed")), byte(sound)
	if m.tearing.tearAt = -1; rapid.IntRange(0, 3).Draw(t, "tear") == 3 {
		m.tearing.tearAt, state = rapid.IntRange(0, len(p)).Draw(t, "at"), spoiled
	}
	if err := write(m, p, int64(lo)); (err == nil) != (state == sound) {
		t.Fatalf("the write gave %v", err)
	}
	copy(m.values[lo:], p)
	copy(m.state[lo:], bytes.Repeat([]byte{state}, len(p)))
}

func (m *damageModel) free(t *rapid.T) {
	lo, hi := m.draw(t)
	m.Free(region.Range{Lo: int64(lo), Hi: int64(hi)})
	clear(m.state[lo:hi])
}

func (m *damageModel) corrupt(t *rapid.T) {
	at, _ := m.draw(t)
	if _, err := m.file.WriteAt([]byte{rapid.Byte().Draw(t, "value")}, m.start+int64(at)); err != nil {
		t.Fatal(err)
	}
	page := m.checked.pages(region.Range{Lo: int64(at), Hi: int64(at) + 1})
	for i := page.Lo; i < page.Hi; i++ {
		if m.state[i] == sound {
			m.state[i] = suspect
		}
	}
}

func (m *damageModel) read(t *rapid.T) {
	lo, hi := m.draw(t)
	got := make([]byte, hi-lo)
	err := read(m, got, int64(lo))
	if mayFail := slices.Max(m.state[lo:hi]) >= suspect; err != nil && (!mayFail || !IsDamage(err)) {
		t.Fatal(err)
	}
	for i := lo; i < hi && err == nil; i++ {
		if (m.state[i] == sound || m.state[i] == suspect) && got[i-lo] != m.values[i] {
			t.Fatalf("byte %d is %d, want %d", i, got[i-lo], m.values[i])
		}
	}
	for _, d := range m.Damaged(everything) {
		if slices.Min(m.state[d.Lo:d.Hi]) < suspect {
			t.Fatalf("%v is damaged for no reason", d.Range)
		}
	}
}

func TestReadsAreRightOrDamaged(t *testing.T) {
	const size = 3*pageSize + 100
	eachKind(t, func(t *testing.T, create func(int64) subject) {
		rapid.Check(t, func(rt *rapid.T) {
			m := &damageModel{subject: create(size), values: make([]byte, size), state: make([]byte, size)}
			m.tearing = &tearingMedium{medium: m.checked.medium}
			m.checked.medium = m.tearing
			rt.Repeat(map[string]func(*rapid.T){"write": m.write, "free": m.free, "corrupt": m.corrupt, "read": m.read})
		})
	})
}

func TestCallsOnOnePageRaiseNoFalseAlarm(t *testing.T) {
	const workers, width = 8, 700
	eachKind(t, func(t *testing.T, create func(int64) subject) {
		s := create(workers * width)
		var wg sync.WaitGroup
		for w := range int64(workers) {
			wg.Go(func() {
				for i := range 100 {
					want, all := testdev.Pattern(width, int(w)*100+i), make([]byte, workers*width)
					testdev.OK(t, errors.Join(write(s, want, w*width), read(s, all, 0)))
					testdev.Same(t, all[w*width:][:width], want)
					s.Free(region.Range{Lo: w * width, Hi: (w + 1) * width})
				}
			})
		}
		wg.Wait()
	})
}

func TestOlderContentsOfAPageAreDamage(t *testing.T) {
	eachKind(t, func(t *testing.T, create func(int64) subject) {
		s, old := create(100), testdev.Pattern(100, 1)
		testdev.OK(t, write(s, old, 0))
		s.Free(everything)
		testdev.OK(t, write(s, testdev.Pattern(100, 2), 0))
		testdev.Must(s.file.WriteAt(old, s.start))(t)
		fails(t, read(s, old, 0), errMismatch, s.file.Name())
		damaged(t, s, region.Range{Hi: 100})
	})
}

func TestLedgerTakesAFewBytesForEachPage(t *testing.T) {
	const pages = 1 << 20
	heap := func() int64 {
		var m runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&m)
		return int64(m.HeapAlloc)
	}
	var l ledger
	sums, before := make([]uint32, 256), heap()
	for n := int64(0); n < pages; n += 256 {
		l.wrote(l.pageRange(n, 256), sums)
	}
	if grew := heap() - before; grew > 5*pages {
		t.Errorf("%d pages take %d B", pages, grew)
	}
	if l.beginSync(); !l.synced() || len(l.sums) > 0 {
		t.Errorf("%d blocks of checksums outlast a sync", len(l.sums))
	}
}
