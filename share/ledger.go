package share

import (
	"sync/atomic"
	"unsafe"

	"github.com/residency/residency/internal/shm"
)

// The offsets in a budget's segment.
const (
	ticketsAt  = shm.Body
	accountsAt = 256

	maxBudget = 1 << 56 // a sum over all seats does not overflow
)

// A ledger is a budget's segment. It keeps no total, which a death between two
// stores would leave wrong. The free bytes are the budget less all shares.
type ledger struct{ *shm.Segment }

// An account is one member's record in the ledger. Only that member writes it, until
// it leaves or dies and the account is cleared.
type account struct {
	share   atomic.Int64  // what it may take from its driver
	want    atomic.Int64  // what it waits for
	ticket  atomic.Uint64 // its place among those who wait, or zero
	evicted atomic.Uint64 // all that the seat's owners have evicted for lack of room
}

func (l ledger) account(seat int) *account {
	const size = int64(unsafe.Sizeof(account{}))
	return (*account)(unsafe.Pointer(&l.Bytes(accountsAt+size*int64(seat), size)[0]))
}

func (l ledger) own() *account { return l.account(l.Seat()) }

func (l ledger) clear(seat int) {
	a := l.account(seat)
	a.want.Store(0)
	a.ticket.Store(0)
	a.share.Store(0)
}

// A balance is the budget as one member sees it.
type balance struct {
	free    int64
	ahead   int64 // what those who go before this member wait for
	waiting bool  // whether any member has a ticket
}

// spare is what this member may take.
func (b balance) spare() int64 { return b.free - b.ahead }

// owed is what the waiters ahead of this member lack. With no such waiter nothing is
// owed, even if free is negative: that is a take that lost a race, and whose process
// may have stopped or died before undoing it.
func (b balance) owed() int64 {
	if b.ahead == 0 {
		return 0
	}
	return max(0, -b.spare())
}

func (l ledger) balance() balance {
	b, mine := balance{free: l.Count}, l.own().ticket.Load()
	for seat := range l.Members().All() {
		a := l.account(seat)
		b.free -= a.share.Load()
		if ticket := a.ticket.Load(); ticket != 0 {
			b.waiting = true
			if mine == 0 || ticket < mine {
				b.ahead += a.want.Load()
			}
		}
	}
	return b
}

// take raises the share first and checks the sum after, so of two that race for
// the last bytes at least one sees the other.
func (l ledger) take(n int64) bool {
	if l.balance().spare() < n {
		return false
	}
	l.own().share.Add(n)
	if l.balance().free < 0 {
		l.give(n)
		return false
	}
	return true
}

func (l ledger) give(n int64) {
	l.own().share.Add(-n)
	l.Ring()
}

// reap clears the accounts of dead members.
func (l ledger) reap() {
	for seat := range l.Others().All() {
		l.Reap(seat)
	}
}
