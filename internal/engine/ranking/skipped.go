package ranking

import (
	"slices"

	"github.com/residency/residency/evict"
)

// A skip is a prefetch that found no room or was evicted, and whose bytes have not come since.
type skip struct {
	key    evict.Key
	size   int64
	serial uint32 // List.added at the time
}

// maxSkips is how many skips are remembered. Each miss looks at them all, so with no limit
// prefetches that keep failing would be quadratic. The oldest is forgotten: TestSkipsEnd.
const maxSkips = 64

// Skip reports a prefetch that found no room. It is remembered until an entry with its key is
// ranked, or many others have been added.
func (l *List[R]) Skip(key evict.Key, size int64) {
	l.endSkips(key)
	if len(l.skips) == maxSkips {
		l.skips = slices.Delete(l.skips, 0, 1)
	}
	l.skips = append(l.skips, skip{key, size, l.added})
}

// endSkips forgets the skip of key, and those that are old. It reports whether key had one.
func (l *List[R]) endSkips(key evict.Key) (found bool) {
	l.skips = slices.DeleteFunc(l.skips, func(s skip) bool {
		found = found || s.key == key
		return s.key == key || int(l.added-s.serial) > max(l.Len(), maxSkips)
	})
	return found
}

// LargestSkip returns the size of the largest skip before that of key, if it has one, or zero.
func (l *List[R]) LargestSkip(key evict.Key) (size int64) {
	for i := 0; i < len(l.skips) && l.skips[i].key != key; i++ {
		size = max(size, l.skips[i].size)
	}
	return size
}
