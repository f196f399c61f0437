package box

import (
	"maps"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/residency/residency/region"
)

func drawDims(t *rapid.T) (dims []region.Dim) {
	for range rapid.IntRange(0, 3).Draw(t, "dims") {
		dims = append(dims, region.Dim{
			Count:  rapid.Int64Range(1, 9).Draw(t, "count"),
			Stride: rapid.SampledFrom([]int64{2, 8, 8, 8, 11, 16, 64, 64, 128}).Draw(t, "stride"),
		})
	}
	return dims
}

func drawShape(t *rapid.T) region.Shape {
	if width := rapid.SampledFrom([]int64{0, 0, 0, 8, 8, 3}).Draw(t, "row"); width > 0 {
		return ShapeOfRows(width, Listed(rapid.SliceOfN(rapid.Int32Range(0, 40), 1, 20).Draw(t, "rows")), false)
	}
	s, _ := region.Strided(rapid.Int64Range(0, 200).Draw(t, "lo"), rapid.Int64Range(1, 7).Draw(t, "width"), drawDims(t)...)
	return s
}

func addBytes(to map[int64]int, runs func(func(region.Range) bool)) map[int64]int {
	for r := range runs {
		for at := r.Lo; at < r.Hi; at++ {
			to[at]++
		}
	}
	return to
}

func TestBoxesMakeUpTheirShape(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		s, other := drawShape(t), drawShape(t)
		var boxes []Box
		Each(s, func(b Box) bool {
			if b.Size() > 1 {
				low, high := b.Cut(b.Size() / 2)
				if boxes = append(boxes, low); boxes[len(boxes)-1].Append(high) {
					return true
				}
				b = high
			}
			boxes = append(boxes, b)
			return true
		})
		got, overlaps := map[int64]int{}, false
		for _, b := range boxes {
			got, overlaps = addBytes(got, b.Runs), overlaps || b.Overlaps(other)
		}
		if !maps.Equal(got, addBytes(map[int64]int{}, s.Runs())) || overlaps != s.Overlaps(other) {
			t.Fatalf("%v became %v", s, boxes)
		}
	})
}

func TestAffineViewsStayStrided(t *testing.T) {
	tile, _ := region.Strided(100, 10, region.Dim{Count: 8, Stride: 64})
	if !Affine(tile, 100+64*7+1, region.Dim{Count: 8, Stride: 1}, region.Dim{Count: 4, Stride: -128}) {
		t.Error("a reversed part of a tile is not affine")
	}
	rapid.Check(t, func(t *rapid.T) {
		in, dims := drawShape(t), drawDims(t)
		origin := rapid.SampledFrom(slices.Sorted(maps.Keys(addBytes(map[int64]int{}, in.Runs())))).Draw(t, "origin")
		if !Affine(in, origin, dims...) {
			return
		}
		var check func(at, want int64, dims []region.Dim)
		check = func(at, want int64, dims []region.Dim) {
			if in.Rank(at) != want || in.Rank(at+1) != want+1 {
				t.Fatalf("byte %d is not at %d of %v", at, want, in)
			}
			for i := int64(0); len(dims) > 0 && i < dims[0].Count; i++ {
				check(at+i*dims[0].Stride, want+i*(in.Rank(origin+dims[0].Stride)-in.Rank(origin)), dims[1:])
			}
		}
		check(origin, in.Rank(origin), dims)
	})
}

type item struct {
	shape  region.Shape
	order  uint64
	looked *int
}

func (i *item) Place() (region.Shape, uint64) { *i.looked++; return i.shape, i.order }

func TestIndexMatchesAList(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var x Index[*item]
		var all []*item
		for order := range uint64(60) {
			if len(all) > 0 && rapid.IntRange(0, 2).Draw(t, "op") == 0 {
				i := rapid.IntRange(0, len(all)-1).Draw(t, "which")
				x.Remove(all[i])
				all = slices.Delete(all, i, i+1)
			} else {
				all = append(all, &item{drawShape(t), order + 1, new(int)})
				x.Add(all[len(all)-1])
			}
			s, mark := drawShape(t), rapid.Uint64Range(0, order+2).Draw(t, "mark")
			var since []*item
			var latest *item
			for _, o := range all {
				if o.order > mark && o.shape.Overlaps(s) {
					since = append(since, o)
				} else if o.order < mark && o.shape.Overlaps(s) {
					latest = o
				}
			}
			got := slices.SortedFunc(x.Since(s, mark), func(a, b *item) int { return int(a.order) - int(b.order) })
			if x.Len() != len(all) || !slices.Equal(got, since) || x.Latest(s, mark) != latest {
				t.Fatalf("%v finds %d items, want %d", s, len(got), len(since))
			}
		}
	})
}

func TestIndexTellsColumnsApart(t *testing.T) {
	const n = 1000
	var x Index[*item]
	looked := 0
	column := func(i int64) region.Shape {
		s, _ := region.Strided(4*i, 4, region.Dim{Count: 100, Stride: 4 * n})
		return s
	}
	for i := range int64(n) {
		x.Add(&item{column(i), uint64(i + 1), &looked})
	}
	looked = 0
	if got := slices.Collect(x.Overlapping(column(500))); len(got) != 1 || looked > 3 {
		t.Errorf("found %d columns, and looked at %d", len(got), looked)
	}
}
