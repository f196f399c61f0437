// Package queue orders the requests that wait, for bytes of a buffer or for room in
// a memory.
//
// A request takes one ticket, which is its place in every queue. So two requests are
// in the same order everywhere, and the oldest never waits for another.
package queue

import (
	"container/list"
	"iter"
	"sync"
	"sync/atomic"
)

// Tickets hands out tickets. The zero value is ready.
type Tickets struct{ last atomic.Uint64 }

// urgent goes before every ticket from Tickets.
const urgent = 1

// A Waiter is a request as the queues see it. The zero Waiter has no ticket, and so
// comes after all that have one.
type Waiter struct {
	// Set before it joins any queue, and then immutable.
	ticket uint64
	wake   chan struct{}
	// Alert makes WakeAlert wake it.
	Alert bool

	// NeedsRelease says that it waits for room which only the end of a lease can make.
	NeedsRelease atomic.Bool
}

// TakeTicket gives w a ticket, unless it has one.
func (w *Waiter) TakeTicket(from *Tickets) {
	if w.ticket == 0 {
		w.ticket, w.wake = urgent+from.last.Add(1), make(chan struct{}, 1)
	}
}

// TakeUrgentTicket puts w before all others. A queue may have one such waiter.
func (w *Waiter) TakeUrgentTicket() { w.ticket, w.wake = urgent, make(chan struct{}, 1) }

// Ticket returns zero if w has none. Lower goes first.
func (w *Waiter) Ticket() uint64 { return w.ticket }

// Urgent reports whether w has the urgent ticket.
func (w *Waiter) Urgent() bool { return w.ticket == urgent }

// before reports whether w, which has a ticket, goes before o.
func (w *Waiter) before(o *Waiter) bool { return o.ticket == 0 || w.ticket < o.ticket }

// Woken returns the channel that w sleeps on. A wake-up that comes early is kept.
func (w *Waiter) Woken() chan struct{} { return w.wake }

// Wake wakes w, which has a ticket.
func (w *Waiter) Wake() {
	select {
	case w.wake <- struct{}{}:
	default:
	}
}

// A Room is the queue for room in one memory. It is safe for concurrent use.
type Room struct {
	length atomic.Int32

	mu sync.Mutex
	// Guarded by mu.
	all, alert list.List // of *Waiter; all is by ticket
	elements   map[*Waiter][2]*list.Element
}

// Empty reports whether nobody waits. It takes no lock.
func (r *Room) Empty() bool { return r.length.Load() == 0 }

// Join adds w, which has a ticket. If w overtakes the oldest, that one is woken.
func (r *Room) Join(w *Waiter) {
	r.mu.Lock()
	defer r.mu.Unlock()
	var at [2]*list.Element
	if oldest := r.oldestLocked(); oldest != nil && w.before(oldest) {
		oldest.Wake()
	}
	after := r.all.Back()
	for after != nil && w.before(after.Value.(*Waiter)) {
		after = after.Prev()
	}
	if after == nil {
		at[0] = r.all.PushFront(w)
	} else {
		at[0] = r.all.InsertAfter(w, after)
	}
	if w.Alert {
		at[1] = r.alert.PushBack(w)
	}
	if r.elements == nil {
		r.elements = map[*Waiter][2]*list.Element{}
	}
	r.elements[w] = at
	r.length.Add(1)
}

// Leave removes w, and wakes whoever has become the first or the oldest.
func (r *Room) Leave(w *Waiter) {
	r.mu.Lock()
	defer r.mu.Unlock()
	at, ahead := r.elements[w], w.Urgent() || r.oldestLocked() == w
	delete(r.elements, w)
	if r.all.Remove(at[0]); at[1] != nil {
		r.alert.Remove(at[1])
	}
	r.length.Add(-1)
	if next := r.oldestLocked(); ahead && next != nil {
		next.Wake()
	}
}

func (r *Room) oldestLocked() *Waiter {
	for e := r.all.Front(); e != nil; e = e.Next() {
		if w := e.Value.(*Waiter); !w.Urgent() {
			return w
		}
	}
	return nil
}

// IsOldest reports whether only the urgent waiter is ahead of w.
func (r *Room) IsOldest(w *Waiter) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.oldestLocked() == w
}

// Ahead returns the first waiter, if that goes before w, and otherwise nil.
func (r *Room) Ahead(w *Waiter) *Waiter {
	if r.Empty() {
		return nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if e := r.all.Front(); e != nil && e.Value.(*Waiter).before(w) {
		return e.Value.(*Waiter)
	}
	return nil
}

// Before yields the waiters that go before w, in order. The caller must not use r meanwhile.
func (r *Room) Before(w *Waiter) iter.Seq[*Waiter] {
	return func(yield func(*Waiter) bool) {
		r.mu.Lock()
		defer r.mu.Unlock()
		for e := r.all.Front(); e != nil; e = e.Next() {
			if o := e.Value.(*Waiter); !o.before(w) || !yield(o) {
				return
			}
		}
	}
}

// WakeFirst wakes the first waiter, unless that is self.
func (r *Room) WakeFirst(self *Waiter) {
	if first := r.Ahead(new(Waiter)); first != nil && first != self {
		first.Wake()
	}
}

// WakeAlert wakes the waiters that are Alert and come after w, which may be nil.
func (r *Room) WakeAlert(w *Waiter) { r.wake(&r.alert, w) }

// WakeAll wakes every waiter.
func (r *Room) WakeAll() { r.wake(&r.all, nil) }

func (r *Room) wake(among *list.List, after *Waiter) {
	if r.Empty() {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	for e := among.Front(); e != nil; e = e.Next() {
		if w := e.Value.(*Waiter); after == nil || after.before(w) {
			w.Wake()
		}
	}
}
