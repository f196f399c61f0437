package box

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/residency/residency/region"
)

type column struct {
	shape region.Shape
	order uint64
}

func (c *column) Place() (region.Shape, uint64) { return c.shape, c.order }

func TestAllYieldsViewsOfOnePitch(t *testing.T) {
	var x Index[*column]
	for i := range int64(3) {
		s, err := region.Strided(10+i, 1, region.Dim{Count: 40, Stride: 24})
		if err != nil {
			t.Fatal(err)
		}
		x.Add(&column{s, uint64(i) + 1})
	}
	if n := len(slices.Collect(x.All())); n != 3 {
		t.Errorf("got %d of 3", n)
	}
}

func TestGroupsFindWhatSinceDoesAndLoseTheirNotesWhenTheyChange(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	shape := func() region.Shape {
		s, _ := region.Strided(random.Int64N(500), 1+random.Int64N(200), region.Dim{Count: 1 + random.Int64N(8)/6, Stride: 256})
		return s
	}
	var x Index[*column]
	var all []*column
	for order := range uint64(2000) {
		all = append(all, &column{shape(), order + 1})
		x.Add(all[len(all)-1])
		if i := random.IntN(200); i < len(all) {
			x.Remove(all[i])
			all = slices.Delete(all, i, i+1)
		}
		var got []*column
		one := func(p *column) { got = append(got, p) }
		var many func(Group[*column])
		many = func(g Group[*column]) {
			first := len(got)
			g.Split(one, many)
			if note, ok := (*g.Note()).([]*column); len(got)-first != g.Len() || ok && !slices.Equal(note, got[first:]) {
				t.Fatal("a group has the length or the note of other items")
			}
			*g.Note() = slices.Clone(got[first:])
		}
		s, after := shape(), order*random.Uint64N(10)/10
		x.Groups(s, after, one, many)
		want := slices.Collect(x.Since(s, after))
		if len(got) != len(want) || slices.ContainsFunc(want, func(p *column) bool { return !slices.Contains(got, p) }) {
			t.Fatalf("found %d items in %v, want %d", len(got), s, len(want))
		}
	}
}
