package box

import (
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"pgregory.net/rapid"
)

func TestListedSortsAndDropsRepeats(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 2))
	for range 500 {
		indexes, below := make([]int32, rng.IntN(2000>>rng.IntN(10))), int32(1<<31-1)>>rng.IntN(31)
		for i := range indexes {
			indexes[i] = rng.Int32N(below)
		}
		given := slices.Clone(indexes)
		if got := Listed(given); !slices.Equal(given, indexes) || !slices.Equal(got, slices.Compact(slices.Sorted(slices.Values(indexes)))) {
			t.Fatalf("%v became %v", indexes, got)
		}
	}
}

func TestShapesOfRowsMatchTheirBytes(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		s, o := drawShape(t), drawShape(t)
		if rapid.Bool().Draw(t, "shifted") {
			s = s.Shift(8)
		}
		mine, theirs := addBytes(map[int64]int{}, s.Runs()), addBytes(map[int64]int{}, o.Runs())
		var shared, below int64
		for at := range s.Bounds().Hi + 1 {
			if s.Rank(at) != below {
				t.Fatalf("%v has %d bytes below %d, not %d", s, below, at, s.Rank(at))
			}
			below, shared = below+int64(mine[at]), shared+int64(mine[at]*theirs[at])
		}
		if s.Size() != below || s.Overlaps(o) != (shared > 0) || s.Covers(o) != (shared == o.Size()) || s.Equal(o) != maps.Equal(mine, theirs) {
			t.Fatalf("%v and %v share %d bytes", s, o, shared)
		}
	})
}
