package validity

import (
	"errors"
	"math/rand/v2"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/residency/residency/internal/box"
	"github.com/residency/residency/region"
)

type replica struct{ totals Totals }

func (r *replica) Totals() *Totals { return &r.totals }

type set = Set[*replica]

func update(m *Map[*replica], s region.Shape, f func(set) set) {
	box.Each(s, func(b box.Box) bool {
		m.Update(b, f, nil)
		return true
	})
}

func TestSetsAreEqualInAnyOrder(t *testing.T) {
	a, b, c := new(replica), new(replica), new(replica)
	gone := Lost[*replica](&Loss{Cause: errors.New("gone")})
	for i, pair := range [][2]set{
		{Only(a).With(b), Only(b).With(a).With(b)},
		{Only(a).With(b).With(c), Only(c).With(b).With(a)},
		{Only(a).With(b).With(c).Without(a, gone), Only(c).With(b)},
		{Only(a).Without(a, gone), gone.With(a)},
		{Zeros[*replica]().With(a).Without(a, gone), Zeros[*replica]()},
	} {
		if !pair[0].Equal(pair[1]) || pair[0].Equal(Only(a)) || pair[0].Equal(Only(a).With(c)) {
			t.Errorf("case %d", i)
		}
	}
}

func drawShape(t *rapid.T, size int64) region.Shape {
	if width := rapid.SampledFrom([]int64{0, 0, 0, 0, 4, 4, 4, 5}).Draw(t, "row"); width > 0 {
		rows := rapid.SliceOfN(rapid.Int32Range(0, int32(size/width)-1), 1, 30).Draw(t, "rows")
		return box.ShapeOfRows(width, box.Listed(rows), false)
	}
	for {
		var dims []region.Dim
		for range rapid.SampledFrom([]int{0, 1, 1, 1, 2}).Draw(t, "dims") {
			stride := rapid.SampledFrom([]int64{16, 16, 16, 16, 64, 4, 7}).Draw(t, "stride")
			dims = append(dims, region.Dim{Count: rapid.Int64Range(1, 20).Draw(t, "count"), Stride: stride})
		}
		width := rapid.Int64Range(1, 15).Draw(t, "width")
		if dims == nil {
			width = rapid.Int64Range(1, size).Draw(t, "length")
		}
		if s, _ := region.Strided(0, width, dims...); s.Bounds().Hi <= size {
			return s.Shift(rapid.Int64Range(0, size-s.Bounds().Hi).Draw(t, "lo"))
		}
	}
}

func TestMapMatchesASetForEachByte(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		replicas, gone := []*replica{{}, {}, {}, {}}, Lost[*replica](new(Loss))
		want := make([]set, rapid.SampledFrom([]int{512, 501}).Draw(t, "size"))
		for i := range want {
			want[i] = Only(replicas[0])
		}
		m := New(int64(len(want)), want[0])
		for range 40 {
			s, r := drawShape(t, m.size), rapid.SampledFrom(replicas).Draw(t, "replica")
			f := rapid.SampledFrom([]func(set) set{
				func(set) set { return Only(r) },
				func(s set) set { return s.With(r) },
				func(s set) set { return s.Without(r, gone) },
			}).Draw(t, "edit")
			update(&m, s, f)
			for run := range s.Runs() {
				for i := run.Lo; i < run.Hi; i++ {
					want[i] = f(want[i])
				}
			}
			compare(t, &m, want, drawShape(t, m.size), r)
			compare(t, &m, want, region.Contiguous(region.Range{Hi: m.size}), r)
		}
	})
}

func compare(t *rapid.T, m *Map[*replica], want []set, s region.Shape, r *replica) {
	seen := map[int64]bool{}
	var valid, sole, lost, missing int64
	m.Each(s, func(b box.Box, got set) bool {
		for run := range b.Runs {
			for i := run.Lo; i < run.Hi; i++ {
				if seen[i] || s.Rank(i+1) == s.Rank(i) || !got.Equal(want[i]) {
					t.Fatalf("byte %d of %v is wrong, or comes twice", i, s)
				}
				seen[i] = true
			}
		}
		return true
	})
	m.EachMissing(s, r, func(b box.Box, _ set) bool { missing += b.Size(); return true })
	valid, sole = m.Count(s, func(s set) bool { return s.Has(r) }), m.Count(s, func(s set) bool { return s.IsOnly(r) })
	lost = m.Count(s, func(s set) bool { return s.Loss() != nil })
	if int64(len(seen)) != s.Size() || missing != s.Size()-valid ||
		s.Size() == m.size && (valid != r.totals.Valid || sole != r.totals.Sole || lost != m.LostBytes()) {
		t.Fatalf("%v: saw %d bytes, %d valid, %d missing; totals %+v", s, len(seen), valid, missing, r.totals)
	}
}

func TestCostDoesNotFollowRowsOrHistory(t *testing.T) {
	const rows, pitch = 1 << 20, 4096
	host, gpu := new(replica), new(replica)
	m := New(rows*pitch, Only(host))
	to := func(r *replica) func(set) set { return func(set) set { return Only(r) } }
	update(&m, region.Contiguous(region.Range{Lo: 5*pitch + 8, Hi: 5*pitch + 12}), to(gpu))
	m.Update(box.Box{Lo: 8, Width: 8, Rows: rows, Pitch: pitch}, to(gpu), nil)
	for i := range int64(100) {
		tile := box.Box{Lo: i*7*pitch + 100, Width: 50, Rows: 3, Pitch: pitch}
		m.Update(tile, to(gpu), nil)
		m.Update(tile, to(host), nil)
	}
	if m.Len() > 4 {
		t.Errorf("a column takes %d parts", m.Len())
	}
}

func TestMissingBytesAreFoundAmongManyBoxes(t *testing.T) {
	host := new(replica)
	m, all := New(1000, Only(host)), region.Contiguous(region.Range{Hi: 1000})
	for i := range int64(100) {
		m.Update(box.Box{Lo: 10 * i, Width: 10, Rows: 1}, func(s set) set { return s.With(new(replica)) }, nil)
	}
	if !m.Has(all, host) || host.totals.known == nil {
		t.Fatal("the host's bytes are not remembered")
	}
	m.Update(box.Box{Lo: 500, Width: 3, Rows: 1}, func(set) set { return Only(new(replica)) }, nil)
	if m.Has(all, host) || !m.Has(region.Contiguous(region.Range{Hi: 500}), host) {
		t.Error("a write went unseen")
	}
}

// The rows fill many leaves, and have more sets than there are codes.
func TestManyRowsMatchASetForEach(t *testing.T) {
	const count, width = 5000, 8
	home, rng := new(replica), rand.New(rand.NewPCG(1, 2))
	m, want := New(count*width, Only(home)), slices.Repeat([]set{Only(home)}, count)
	for step := range 1500 {
		to, rows := Only(home), make([]int32, 1+rng.IntN(2000>>rng.IntN(10)))
		if step%500 < 400 {
			to, rows = Only(new(replica)), rows[:min(len(rows), 5+2000*(step/500))]
		}
		for i := range rows {
			rows[i] = rng.Int32N(count)
			want[rows[i]] = to
		}
		update(&m, box.ShapeOfRows(width, box.Listed(rows), false), func(set) set { return to })
		got := make([]set, count)
		m.Each(region.Contiguous(region.Range{Hi: count * width}), func(b box.Box, s set) bool {
			for run := range b.Runs {
				for row := run.Lo / width; row < run.Hi/width; row++ {
					got[row] = s
				}
			}
			return true
		})
		if !slices.Equal(got, want) {
			t.Fatalf("step %d", step)
		}
	}
	update(&m, region.Contiguous(region.Range{Hi: count * width}), func(set) set { return Only(home) })
	if m.Len() != 1 || home.totals.Sole != count*width {
		t.Errorf("%d parts, and totals of %+v", m.Len(), home.totals)
	}
}
