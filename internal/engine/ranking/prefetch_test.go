package ranking

import (
	"testing"

	"github.com/residency/residency/evict"
)

func candidateOf(l *List[*replica], e *Entry) Candidate[*replica] {
	return l.Take(l.NewSearch(), l.entries[e.id], 0, nil)[0]
}

// counting adds up the uses that it hears of.
type counting struct {
	evict.Policy
	uses int
}

func (p *counting) Use(u evict.Use) {
	p.uses += u.Count
	p.Policy.Use(u)
}

func TestPrefetchAndAcquireAreOneUse(t *testing.T) {
	p := &counting{Policy: evict.NewLRU()}
	l, e := listOf(p, 1)
	for want := range 3 { // adding the entry was the first use
		l.Prefetched(e[0], want == 0)
		l.Prefetched(e[0], false)
		early := p.uses
		if l.Acquired(e[0], 1); early != want || p.uses != want {
			t.Errorf("%d uses before the acquire and %d after, want %d", early, p.uses, want)
		}
	}
}

func TestPrefetchThatBroughtBytesIsUsedOrWastedOnce(t *testing.T) {
	for _, missed := range []bool{false, true} {
		l, e := listOf(evict.NewLRU(), 3)
		for _, e := range e {
			l.Prefetched(e, missed)
		}
		l.Unrank(e[1], false) // it is held
		for _, e := range e[:2] {
			if l.Acquired(e, 1) != missed || l.Acquired(e, 1) || l.Remove(e, true) {
				t.Errorf("missed %t: entry %d is counted wrongly", missed, e.id)
			}
		}
		if wasted := l.Remove(e[2], true); wasted != missed {
			t.Errorf("missed %t, wasted %t", missed, wasted)
		}
	}
}

func TestPrefetchIsExpectedUntilTheListHasTurnedOver(t *testing.T) {
	const n = 3
	l, e := listOf(evict.NewLRU(), n)
	l.Prefetched(e[0], true)
	for age := range n + 1 {
		if c := candidateOf(l, e[0]); c.Age != age || c.Expected != (age < n) {
			t.Errorf("after %d others: %+v", age, c)
		}
		passing := new(replica)
		l.Add(passing)
		l.Remove(passing.Entry(), true)
	}
}

func TestRefusalsEndExpectationsUnlessOneIsMet(t *testing.T) {
	l, e := listOf(evict.NewLRU(), 2)
	refuse := func(n int, want bool) {
		t.Helper()
		for range n {
			l.Refused()
		}
		if got := candidateOf(l, e[0]).Expected; got != want {
			t.Errorf("expected is %t", got)
		}
	}
	l.Prefetched(e[0], true)
	l.Prefetched(e[1], true)
	refuse(4, true)
	l.Acquired(e[1], 1)
	refuse(4, true)
	refuse(1, false)
	if !l.Remove(e[0], true) {
		t.Error("the prefetch was not wasted")
	}
}

func TestSpareCountsSinceTheLastAcquire(t *testing.T) {
	l, e := listOf(evict.NewLRU(), 1)
	for i := 1; i < 300; i++ {
		if got := e[0].Spare(); got != min(i, 255) {
			t.Fatalf("got %d, want %d", got, min(i, 255))
		}
	}
	if l.Acquired(e[0], 1); e[0].Spare() != 1 {
		t.Error("an acquire did not reset the count")
	}
}
