package ranking

import (
	"cmp"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/residency/residency/evict"
)

// blind is a policy that knows nothing of priorities.
type blind struct{ evict.Policy }

func (p blind) Add(e evict.Entry) {
	e.Priority = 0
	p.Policy.Add(e)
}

func setPriority(l *List[*replica], e *Entry, priority int) {
	l.Rerank(e, evict.Entry{Key: evict.Key(e.id), Size: 1, Budget: 100, Priority: priority})
}

// A list of all entries, sorted by priority and then by when each was ranked, is the model.
func TestLowerPrioritiesComeFirstWhateverThePolicy(t *testing.T) {
	type ranked struct {
		r        *replica
		priority int
	}
	for name, p := range map[string]evict.Policy{"aware": evict.NewLRU(), "blind": blind{evict.NewLRU()}} {
		t.Run(name, func(t *testing.T) {
			l, _ := listOf(p, 0)
			random := rand.New(rand.NewPCG(1, 0))
			var model []ranked
			for n := range 2000 {
				r := &replica{n: n}
				if i := random.IntN(12); i < len(model) {
					r = model[i].r
					model = slices.Delete(model, i, i+1)
					l.Unrank(r.Entry(), true)
				} else {
					l.Add(r)
				}
				priority := []int{0, 1, -1, math.MinInt, math.MaxInt}[random.IntN(min(5, 1+n/20))] // all zero at first
				if random.IntN(3) == 0 {
					l.Remove(r.Entry(), false)
				} else {
					l.Rank(r.Entry(), evict.Entry{Key: evict.Key(r.n), Size: 1, Budget: 100, Priority: priority})
					model = append(model, ranked{r, priority})
				}
				slices.SortStableFunc(model, func(a, b ranked) int { return cmp.Compare(a.priority, b.priority) })
				var want []int
				for _, m := range model {
					want = append(want, m.r.n)
				}
				if wantOrder(t, l, want...); t.Failed() || len(model) > 0 && l.Lowest() != model[0].priority {
					t.Fatalf("after step %d the lowest priority is %d, of %v", n, l.Lowest(), model)
				}
			}
		})
	}
}

func TestFaultyPolicyHidesNoPriority(t *testing.T) {
	l, e := listOf(endless{evict.NewLRU()}, 4)
	setPriority(l, e[1], 2)
	setPriority(l, e[3], -1)
	wantOrder(t, l, 3, 0, 2, 1)
}

func TestTakeLeavesAHigherPriorityForLater(t *testing.T) {
	l, e := listOf(evict.NewLRU(), 1)
	setPriority(l, e[0], 3)
	s, r := l.NewSearch(), l.entries[0]
	if got := l.Take(s, r, 2, nil); len(got) != 0 {
		t.Errorf("got %v", got)
	}
	if got := l.Take(s, r, 3, nil); len(got) != 1 || got[0].Priority != 3 {
		t.Errorf("got %v", got)
	}
}

func TestNewPriorityKeepsTheHint(t *testing.T) {
	l, e := listOf(evict.NewLRU(), 3)
	l.Hint(e[2], evict.Never)
	l.SetWorth(e[1], false, true)
	for _, e := range e {
		setPriority(l, e, 1)
	}
	if got := l.Next(l.NewSearch(), 3, nil); got[2].Item.n != 0 {
		t.Errorf("got %v", got)
	}
}
