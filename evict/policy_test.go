package evict_test

import (
	"cmp"
	"maps"
	"math"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/residency/residency/evict"
)

func eachPolicy(t *testing.T, f func(*testing.T, func() evict.Policy)) {
	t.Run("default", func(t *testing.T) { f(t, evict.New) })
	t.Run("lru", func(t *testing.T) { f(t, evict.NewLRU) })
}

func fill(p evict.Policy, n int) evict.Policy {
	for i := range n {
		p.Add(evict.Entry{ID: evict.ID(i), Key: evict.Key(i), Size: unit, Budget: 1 << 30})
	}
	return p
}

func wantOrder(t *testing.T, p evict.Policy, want ...evict.ID) {
	t.Helper()
	if got := slices.Collect(p.Victims); !slices.Equal(got, want) {
		t.Errorf("victims %v, want %v", got, want)
	}
}

func TestHints(t *testing.T) {
	eachPolicy(t, func(t *testing.T, newPolicy func() evict.Policy) {
		p := fill(newPolicy(), 6)
		p.Hint(evict.Hint{ID: 0, Next: 10})
		p.Hint(evict.Hint{ID: 1, Next: 30})
		p.Hint(evict.Hint{ID: 3, Next: 20})
		p.Hint(evict.Hint{ID: 5, Next: evict.Never})
		wantOrder(t, p, 5, 2, 4, 1, 3, 0)

		p.Hint(evict.Hint{ID: 3, Next: evict.Unknown}) // back to its old place
		p.Use(evict.Use{ID: 5, Count: 1})              // ends the hint
		p.Use(evict.Use{ID: 1, Dirty: true})           // is no use
		p.Hint(evict.Hint{ID: 0, Next: 40})
		wantOrder(t, p, 2, 3, 4, 5, 0, 1)
	})
}

func TestBadInput(t *testing.T) {
	eachPolicy(t, func(t *testing.T, newPolicy func() evict.Policy) {
		p := fill(newPolicy(), 2)
		for _, id := range []evict.ID{-1, 2, math.MinInt32, math.MaxInt32} {
			p.Use(evict.Use{ID: id, Count: 1})
			p.Hint(evict.Hint{ID: id, Next: 1})
			p.Remove(evict.Removal{ID: id, Evicted: true})
		}
		p.Add(evict.Entry{ID: -1})
		p.Add(evict.Entry{ID: math.MaxInt32})
		p.Victims(nil)
		wantOrder(t, p, 0, 1)
	})
}

// checkVictims compares a policy with the hints and priorities of its replicas.
func checkVictims(t *rapid.T, p evict.Policy, hints map[evict.ID]int64, priorities map[evict.ID]int) {
	got := slices.Collect(p.Victims)
	if !slices.Equal(slices.Sorted(slices.Values(got)), slices.Sorted(maps.Keys(hints))) {
		t.Fatalf("victims %v of %v", got, hints)
	}
	distance := func(id evict.ID) int64 {
		if hints[id] <= evict.Unknown {
			return evict.Never - 1
		}
		return hints[id]
	}
	if !slices.IsSortedFunc(got, func(a, b evict.ID) int {
		return cmp.Or(cmp.Compare(priorities[a], priorities[b]), cmp.Compare(distance(b), distance(a)))
	}) {
		t.Fatalf("victims %v ignore the priorities %v or the hints %v", got, priorities, hints)
	}
	for id := range p.Victims { // stopping early must work, and change nothing
		if id != got[0] {
			t.Fatalf("first victim %d, then %d", got[0], id)
		}
		break
	}
}

func TestEveryReplicaIsYieldedOnce(t *testing.T) {
	ids := rapid.Map(rapid.IntRange(0, 40), func(i int) evict.ID { return evict.ID(i) })
	sizes := rapid.SampledFrom([]int64{unit, unit, 64, 20 * unit, 0, -1, math.MaxInt64})
	times := rapid.OneOf(rapid.Int64Range(-1, 20), rapid.Just(evict.Never))
	eachPolicy(t, func(t *testing.T, newPolicy func() evict.Policy) {
		rapid.Check(t, func(t *rapid.T) {
			p, hints := fill(newPolicy(), 30), map[evict.ID]int64{}
			priorities := map[evict.ID]int{}
			levels := rapid.SampledFrom([]int{0, 1, -1, 7, math.MinInt, math.MaxInt}[:rapid.IntRange(1, 6).Draw(t, "levels")])
			for id := range p.Victims {
				hints[id] = evict.Unknown
			}
			set := func(id evict.ID, next int64) {
				if _, ok := hints[id]; ok {
					hints[id] = next
				}
			}
			t.Repeat(map[string]func(*rapid.T){
				"add": func(t *rapid.T) {
					id := ids.Draw(t, "id")
					priorities[id] = levels.Draw(t, "priority")
					p.Add(evict.Entry{
						ID: id, Key: evict.Key(ids.Draw(t, "key")), Size: sizes.Draw(t, "size"), Budget: sizes.Draw(t, "budget"),
						Priority: priorities[id],
					})
					hints[id] = evict.Unknown
				},
				"use": func(t *rapid.T) {
					u := evict.Use{ID: ids.Draw(t, "id"), Count: rapid.IntRange(-1, 2).Draw(t, "count"), Dirty: rapid.Bool().Draw(t, "dirty")}
					p.Use(u)
					if u.Count > 0 {
						set(u.ID, evict.Unknown)
					}
				},
				"hint": func(t *rapid.T) {
					h := evict.Hint{ID: ids.Draw(t, "id"), Next: times.Draw(t, "next")}
					p.Hint(h)
					set(h.ID, h.Next)
				},
				"remove": func(t *rapid.T) {
					id := ids.Draw(t, "id")
					p.Remove(evict.Removal{ID: id, Evicted: rapid.Bool().Draw(t, "evicted")})
					delete(hints, id)
				},
				"empty a priority": func(t *rapid.T) {
					priority := levels.Draw(t, "priority")
					maps.DeleteFunc(hints, func(id evict.ID, _ int64) bool {
						if priorities[id] == priority {
							p.Remove(evict.Removal{ID: id, Evicted: true})
						}
						return priorities[id] == priority
					})
				},
				"": func(t *rapid.T) { checkVictims(t, p, hints, priorities) },
			})
		})
	})
}

// The count covers the whole process, and the Go runtime allocates now and then. A policy is
// deterministic, so what it allocates shows in every try.
func TestSteadyStateAllocatesNothing(t *testing.T) {
	eachPolicy(t, func(t *testing.T, newPolicy func() evict.Policy) {
		if got := min(steadyAllocs(newPolicy()), steadyAllocs(newPolicy()), steadyAllocs(newPolicy())); got != 0 {
			t.Errorf("%v allocations", got)
		}
	})
}

// steadyAllocs counts the allocations of a thousand evictions from p, after a warm-up.
func steadyAllocs(p evict.Policy) float64 {
	const n = 100
	p = fill(p, n)
	var victim evict.ID
	last := func(id evict.ID) bool { victim = id; return true }
	key := evict.Key(n)
	churn := func() {
		for range 10 * n {
			key++ // always new, so that unbounded ghosts would show
			p.Use(evict.Use{ID: evict.ID(key * 7 % n), Count: 1, Dirty: key%3 == 0})
			p.Hint(evict.Hint{ID: evict.ID(key * 3 % n), Next: int64(key % 50)})
			p.Victims(last)
			p.Remove(evict.Removal{ID: victim, Evicted: true})
			p.Add(evict.Entry{ID: victim, Key: key, Size: unit, Budget: n * unit})
		}
	}
	churn()
	return testing.AllocsPerRun(1, churn)
}
