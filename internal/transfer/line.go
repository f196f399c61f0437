package transfer

import (
	"slices"
	"sort"
	"sync"
	"time"
)

// A rank is a goroutine's place in a line. Lower turns go first. Within a turn, a call
// that has not started goes before more work for one that has.
type rank struct {
	turn    uint64
	started bool
}

func (r rank) before(other rank) bool {
	return r.turn < other.turn || r.turn == other.turn && !r.started && other.started
}

// maxOvertakes is how many waiters of turn zero are served in a row while others wait.
// New ones can keep coming, and a caller may by now be blocked on one of the others.
const maxOvertakes = 16

// A line is the goroutines that wait to be handed a T, by rank and then by arrival. Its
// owner's lock guards it, and its zero value is ready.
type line[T any] struct {
	waiters   []*waiter[T]
	spare     []*waiter[T] // so that waiting does not allocate
	overtakes int
}

type waiter[T any] struct {
	rank   rank
	cost   int64  // in a window's line
	handed chan T // with room for one
}

func (l *line[T]) empty() bool { return len(l.waiters) == 0 }

// ahead reports whether a waiter ranks before r, or with ties set, no later than r.
func (l *line[T]) ahead(r rank, ties bool) bool {
	return !l.empty() && (l.waiters[0].rank.before(r) || ties && l.waiters[0].rank == r)
}

// after returns the index of the first waiter that ranks after r.
func (l *line[T]) after(r rank) int {
	return sort.Search(len(l.waiters), func(i int) bool { return r.before(l.waiters[i].rank) })
}

// join adds a waiter, on which the caller must call wait.
func (l *line[T]) join(r rank) (w *waiter[T]) {
	if n := len(l.spare); n > 0 {
		w, l.spare = l.spare[n-1], l.spare[:n-1]
	} else {
		w = &waiter[T]{handed: make(chan T, 1)}
	}
	w.rank = r
	l.waiters = slices.Insert(l.waiters, l.after(r), w)
	return w
}

// next removes the waiter to serve next. The caller must send to it before it unlocks.
func (l *line[T]) next() *waiter[T] {
	i := l.after(rank{started: true})
	if 0 < i && i < len(l.waiters) && l.overtakes < maxOvertakes {
		i = 0
		l.overtakes++
	} else {
		i %= len(l.waiters)
		l.overtakes = 0
	}
	w := l.waiters[i]
	l.waiters = slices.Delete(l.waiters, i, i+1)
	return w
}

// patience is how long a wait lasts before those waited for are suspected of a stall.
// It is many times what a piece takes on a slow link.
const patience = 100 * time.Millisecond

// wait returns what w is handed, or gives up when cancel is closed. It takes mu, the lock of l's
// owner, so the caller must have unlocked it. If check is set it is called under mu each time
// that patience runs out, and reports whether to give up.
func (l *line[T]) wait(w *waiter[T], mu *sync.Mutex, cancel <-chan struct{}, check func() bool) (v T, ok bool) {
	var ticks <-chan time.Time
	if check != nil && len(w.handed) == 0 {
		ticker := time.NewTicker(patience)
		defer ticker.Stop()
		ticks = ticker.C
	}
	for giveUp := false; !ok && !giveUp; {
		select {
		case v = <-w.handed:
			ok = true
		case <-cancel:
			giveUp = true
		case <-ticks:
			mu.Lock()
			giveUp = check()
			mu.Unlock()
		}
	}
	mu.Lock()
	defer mu.Unlock()
	if !ok {
		if i := slices.Index(l.waiters, w); i >= 0 {
			l.waiters = slices.Delete(l.waiters, i, i+1)
		} else {
			v, ok = <-w.handed, true // it was served meanwhile
		}
	}
	l.spare = append(l.spare, w)
	return v, ok
}
