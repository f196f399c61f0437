package ranking

import (
	"testing"

	"github.com/residency/residency/evict"
)

func TestSkipsEnd(t *testing.T) {
	const key, other = 1000, 2000
	add := func(l *List[*replica], key evict.Key) {
		r := new(replica)
		l.Add(r)
		l.Rank(r.Entry(), evict.Entry{Key: key})
		l.Remove(r.Entry(), true)
	}
	for name, end := range map[string]func(*List[*replica]){
		"its bytes come": func(l *List[*replica]) { add(l, key) },
		"many others come": func(l *List[*replica]) {
			for range maxSkips + 1 {
				add(l, other)
			}
		},
		"many others are skipped": func(l *List[*replica]) {
			for i := range maxSkips {
				l.Skip(evict.Key(i), 0)
			}
		},
	} {
		l, _ := listOf(evict.NewLRU(), 2)
		l.Skip(key, 100)
		own, before := l.LargestSkip(key), l.LargestSkip(other)
		if end(l); own != 0 || before != 100 || l.LargestSkip(other) != 0 {
			t.Errorf("%s: %d for itself, and %d and then %d for another", name, own, before, l.LargestSkip(other))
		}
	}
}
