package ranking

import (
	"slices"
	"testing"

	"github.com/residency/residency/evict"
)

type replica struct {
	entry Entry
	n     int
}

func (r *replica) Entry() *Entry { return &r.entry }

func listOf(p evict.Policy, n int) (*List[*replica], []*Entry) {
	l, entries := New[*replica](p), make([]*Entry, n)
	for i := range entries {
		r := &replica{n: i}
		entries[i] = r.Entry()
		l.Add(r)
		l.Rank(entries[i], evict.Entry{Key: evict.Key(i), Size: 1, Budget: 100})
	}
	return &l, entries
}

func wantOrder(t *testing.T, l *List[*replica], want ...int) {
	t.Helper()
	var got []int
	s := l.NewSearch()
	for batch := l.Next(s, 2, nil); len(batch) > 0; batch = l.Next(s, 2, nil) {
		for _, c := range batch {
			got = append(got, c.Item.n)
		}
	}
	if !slices.Equal(got, want) {
		t.Errorf("victims %v, want %v", got, want)
	}
}

func TestOrderFollowsWhatIsReported(t *testing.T) {
	l, e := listOf(evict.NewLRU(), 5)
	l.Acquired(e[0], 1) // the one that Add stood for
	l.Acquired(e[1], 2)
	wantOrder(t, l, 0, 2, 3, 4, 1)
	l.SetWorth(e[3], false, true)
	l.Unrank(e[2], false)
	l.Remove(e[4], true)
	wantOrder(t, l, 3, 0, 1)
	if got := slices.Collect(l.All); l.Len() != 4 || !slices.EqualFunc(got, e[:4], func(r *replica, e *Entry) bool { return r.Entry() == e }) {
		t.Errorf("listed %v", got)
	}
}

type endless struct{ evict.Policy }

func (endless) Victims(yield func(evict.ID) bool) {
	for yield(1) && yield(-5) {
		continue
	}
}

func TestFaultyPolicyHidesNothing(t *testing.T) {
	l, _ := listOf(endless{evict.NewLRU()}, 3)
	wantOrder(t, l, 1, 0, 2)
}

func TestPrefetchIsExpectedUntilItIsAcquired(t *testing.T) {
	l, e := listOf(evict.NewLRU(), 1)
	l.Prefetched(e[0], true)
	for _, want := range []bool{true, false} {
		if got := l.Next(l.NewSearch(), 1, nil)[0].Expected; got != want {
			t.Errorf("expected is %v", got)
		}
		l.Acquired(e[0], 1)
	}
}
