package engine

import (
	"context"

	"github.com/residency/residency/internal/alloc"
	"github.com/residency/residency/internal/engine/room"
	"github.com/residency/residency/internal/transfer"
)

// Staging takes at most one part in stagingShare of a budget, or it would crowd out the data of a
// small one.
const stagingShare = 8

// stagingLimit returns the host memory that the next device's link may take, or zero for any.
// It is set aside for good, so that a write-back to the disk never waits for room.
func (t *Tracker) stagingLimit() int64 {
	if !t.domain.HostBudgeted {
		return 0
	}
	return max(transfer.MinHostBytes, t.domain.Host.Room.Available()/stagingShare)
}

func (m *Memory) chargeStaging() error {
	host := m.t.host
	if !m.t.domain.HostBudgeted {
		return nil
	}
	n := host.mem.Room.Pool.WholeUnits(m.mem.Link.HostBytes())
	err := host.reserveBytes(context.Background(), n, true)
	if err == nil {
		m.staging.Store(n)
		host.staging.Add(n)
	}
	return err
}

func (m *Memory) refundStaging() {
	n := m.staging.Swap(0)
	m.t.host.staging.Add(-n)
	m.t.host.mem.Room.Refund(n)
}

// stagingBudget charges a memory for the staging that lies on its device.
type stagingBudget struct{ m *Memory }

func (s stagingBudget) Limit() int64 { return s.m.mem.Room.Pool.Budget() / stagingShare }

// Reserve implements transfer.Budget. A copy calls it, so it takes only victims that need no copy. It
// refuses while any demand waits for room.
func (s stagingBudget) Reserve(n int64) bool {
	in := s.m.mem.Room
	d := room.Demand{For: room.ForStaging, Reach: room.CleanVictim, Demand: alloc.Demand{Less: n}}
	return !in.HasWaiters() && reserveNow(room.NoWait, in, &d) == nil
}

func (s stagingBudget) Unreserve(n int64) { s.m.mem.Room.Unreserve(n) }
