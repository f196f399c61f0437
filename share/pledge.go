package share

import (
	"context"
	"os"
	"time"

	"github.com/residency/residency/internal/shm"
)

// A buffer on a device counts against a budget by a pledge; see package shm. The ledger shows the
// sum of the pledges as the share of one seat. A maker raises that at once. The end of a pledge
// tells nobody, so members make a tally before they refuse a request, and otherwise now and then.

// tallyEvery bounds how long an ended pledge can cost evictions, and what tallies cost.
const tallyEvery = 250 * time.Millisecond

func (m *member) Pledge(ctx context.Context, n int64) (*os.File, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.ended {
		return nil, ErrClosed
	}
	defer m.ledger.give(n) // last, so that a death counts them twice and not never
	f, err := m.ledger.Pledge(ctx, n)
	if err == nil {
		a := m.ledger.account(shm.PledgeSeat)
		a.want.Store(0) // a dead member may have had the seat
		a.ticket.Store(0)
		a.share.Add(n)
	}
	return f, err
}

func (m *member) Pledged(fresh bool) int64 {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.ended {
		return 0
	}
	return m.pledgedLocked(fresh)
}

func (m *member) pledgedLocked(fresh bool) int64 {
	assertLocked(&m.mu)
	share := &m.ledger.account(shm.PledgeSeat).share
	switch shown := share.Load(); {
	case shown == 0 || m.ledger.Seat() == shm.PledgeSeat:
		return 0
	case fresh || time.Since(m.tallied) > tallyEvery:
		m.tallied = time.Now()
		return m.ledger.Tally(share)
	default:
		return shown
	}
}

// pledgeClosed follows the closing of a pledge's descriptor, which may have been the last.
func (m *member) pledgeClosed() {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.tallied = (time.Time{}); !m.ended {
		m.ledger.Reap(shm.PledgeSeat)
	}
}

// owns reports whether a pledge is on this budget.
func (m *member) owns(pledge *os.File) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return !m.ended && m.ledger.IsFile(pledge)
}
