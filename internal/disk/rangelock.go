package disk

import (
	"slices"
	"sync"

	"github.com/residency/residency/region"
)

// A rangeLock is a readers-writer lock for each byte. Calls get it in the order in which they
// came, so readers cannot starve a writer. Its zero value is ready.
type rangeLock struct {
	mu       sync.Mutex
	released sync.Cond
	// Guarded by mu.
	turns  []turn // those that hold the lock or wait for it, oldest first; one for each call under way
	serial uint64 // of the latest turn
}

type turn struct {
	region.Range
	exclusive bool
	serial    uint64
}

// lock waits for the earlier calls that conflict, and returns what to pass to unlock.
func (l *rangeLock) lock(r region.Range, exclusive bool) turn {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.serial++; l.released.L == nil {
		l.released.L = &l.mu
	}
	t := turn{r, exclusive, l.serial}
	l.turns = append(l.turns, t)
	for slices.ContainsFunc(l.turns, t.follows) {
		l.released.Wait()
	}
	return t
}

func (t turn) follows(o turn) bool {
	return o.serial < t.serial && (o.exclusive || t.exclusive) && o.Overlaps(t.Range)
}

func (l *rangeLock) unlock(t turn) {
	l.mu.Lock()
	defer l.mu.Unlock()
	i := slices.Index(l.turns, t)
	l.turns = slices.Delete(l.turns, i, i+1)
	l.released.Broadcast()
}
