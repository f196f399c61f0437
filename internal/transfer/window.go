package transfer

import (
	"sync"
	"time"
)

// windowSize is the cost in flight at which a window is full. It is over half a
// millisecond of a PCIe 5 link, which is time enough to wake the next call.
const windowSize int64 = 32 << 20

// A window admits the bulk copies of one direction by rank, a few at a time. With fewer
// the link would idle between calls. With more they would share it, and the one that is
// needed first would end late.
//
// A call enters whenever the window is not full, whatever its cost. Holding a large call
// back until it fits would leave the link or the cores idle meanwhile.
//
// A nil window admits everything.
type window struct {
	mu sync.Mutex
	// Guarded by mu.
	used     int64     // the cost of this epoch's passes
	epoch    uint64    // advances when the passes in flight are written off as stalled
	progress time.Time // when a pass was last given or returned
	line     line[uint64]
}

// A pass is one goroutine's part of a window.
type pass struct {
	cost  int64
	epoch uint64
}

// enter waits for n passes of the given cost. It returns one, for the caller to copy.
func (w *window) enter(r rank, cost int64, n int) pass {
	if w == nil {
		return pass{}
	}
	w.mu.Lock()
	if w.used < windowSize { // so nobody waits
		defer w.mu.Unlock()
		w.used, w.progress = w.used+cost*int64(n), time.Now()
		return pass{cost, w.epoch}
	}
	waiter := w.line.join(r)
	waiter.cost = cost * int64(n)
	w.mu.Unlock()
	epoch, _ := w.line.wait(waiter, &w.mu, nil, w.checkLocked)
	return pass{cost, epoch}
}

// leave returns n copies of p.
func (w *window) leave(p pass, n int) {
	if w == nil || n == 0 {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.leaveLocked(p, n)
}

func (w *window) leaveLocked(p pass, n int) {
	assertLocked(&w.mu)
	if p.epoch == w.epoch {
		w.used -= p.cost * int64(n)
	}
	w.admitLocked()
}

func (w *window) admitLocked() {
	assertLocked(&w.mu)
	w.progress = time.Now()
	for w.used < windowSize && !w.line.empty() {
		waiter := w.line.next()
		w.used += waiter.cost
		waiter.handed <- w.epoch
	}
}

// checkLocked writes off the passes in flight if none has moved for a long time, so that
// stalled copies do not stop the others.
func (w *window) checkLocked() (giveUp bool) {
	assertLocked(&w.mu)
	if time.Since(w.progress) >= patience {
		w.used = 0
		w.epoch++
		w.admitLocked()
	}
	return false
}

// wanted reports whether a waiter ranks before r, or with ties set, no later than r.
func (w *window) wanted(r rank, ties bool) bool {
	if w == nil {
		return false
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.line.ahead(r, ties)
}

// yield lets the waiters that rank no later than r go first, and returns the pass to use
// in place of p. That is an empty one if cancel is closed meanwhile.
func (w *window) yield(p pass, r rank, cancel <-chan struct{}) pass {
	if w == nil {
		return p
	}
	w.mu.Lock()
	if !w.line.ahead(r, true) {
		w.progress = time.Now()
		w.mu.Unlock()
		return p
	}
	// Joining first keeps later waiters from slipping in.
	waiter := w.line.join(r)
	waiter.cost = p.cost
	w.leaveLocked(p, 1)
	w.mu.Unlock()
	if epoch, ok := w.line.wait(waiter, &w.mu, cancel, w.checkLocked); ok {
		return pass{p.cost, epoch}
	}
	return pass{}
}
