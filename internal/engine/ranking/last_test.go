package ranking

import (
	"testing"

	"github.com/residency/residency/evict"
)

func TestWhatEndsPuttingLast(t *testing.T) {
	for name, c := range map[string]struct {
		end  func(*List[*replica], *Entry)
		want []int
	}{
		"put back":   {func(l *List[*replica], e *Entry) { l.PutBack(e) }, []int{0, 1, 2}},
		"acquired":   {func(l *List[*replica], e *Entry) { l.Acquired(e, 1) }, []int{0, 1, 2}},
		"prefetched": {func(l *List[*replica], e *Entry) { l.Prefetched(e, false) }, []int{0, 1, 2}},
		"hinted":     {func(l *List[*replica], e *Entry) { l.Hint(e, evict.Never) }, []int{1, 0, 2}},
		"worthless":  {func(l *List[*replica], e *Entry) { l.SetWorth(e, false, true) }, []int{1, 0, 2}},
		"removed":    {func(l *List[*replica], e *Entry) { l.Remove(e, true) }, []int{0, 2}},
	} {
		t.Run(name, func(t *testing.T) {
			l, e := listOf(evict.NewLRU(), 3)
			l.PutLast(e[1])
			wantOrder(t, l, 0, 2, 1)
			if got, ok := l.NextLast(); !ok || got.Item.n != 1 {
				t.Errorf("last: %v, %t", got, ok)
			}
			c.end(l, e[1])
			wantOrder(t, l, c.want...)
			if _, ok := l.NextLast(); ok || l.last != 0 {
				t.Errorf("%d are still last", l.last)
			}
		})
	}
}

func TestPuttingLastKeepsHintsAndWorth(t *testing.T) {
	l, e := listOf(evict.NewLRU(), 3)
	l.Hint(e[1], evict.Never)
	l.SetWorth(e[2], false, true)
	l.PutLast(e[1])
	l.PutLast(e[2])
	wantOrder(t, l, 1, 0, 2)
	l.PutBack(e[2])
	wantOrder(t, l, 1, 2, 0)
}
