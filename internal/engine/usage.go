package engine

import (
	"cmp"
	"slices"

	"github.com/residency/residency/internal/engine/fault"
	"github.com/residency/residency/internal/engine/ledger"
	"github.com/residency/residency/internal/engine/room"
)

// Usage returns where m's budget is, with Stats.Stranded and Stats.Peak.
func (m *Memory) Usage() (u fault.Usage, stranded, peak int64) {
	switch {
	case m.t == nil:
	case m.mem.IsDisk() && m.t.spill != nil:
		u.Budget, u.Held = m.t.config.SpillLimit, m.t.spill.Used()
		u.Free = max(0, u.Budget-u.Held)
	case !m.mem.IsDisk():
		in := m.mem.Room
		u = m.usage(nil)
		p := in.Pool.Stats()
		stranded, peak = min(p.Stranded, u.Cached), p.Peak
		if in.Share() != nil {
			_, peak = in.Share().Split()
		}
	}
	return u, stranded, peak
}

// Accounts yields m's totals by label, with the latest hits.
func (m *Memory) Accounts(yield func(string, *ledger.Account) bool) {
	if m.mem.Room != nil {
		m.mem.Room.Collect()
	}
	m.mem.Ledger.All(yield)
}

// usage returns where m's budget is. Unless inUse is nil, it also adds to it, by buffer
// name, the bytes that cannot be evicted.
func (m *Memory) usage(inUse map[string]int64) fault.Usage {
	u := m.mem.Room.Usage()
	if m.mem.IsHost() {
		u.Staging = m.staging.Load()
		u.Locked = max(0, u.Locked-u.Staging)
	}
	for _, r := range m.mem.Replicas() {
		cost, held, leased := r.Use()
		switch {
		case held:
		case leased:
			u.Leased += cost
		default:
			u.Idle += cost
		}
		if inUse != nil && (leased || held) {
			inUse[r.Owner().String()] += cost
		}
	}
	return u
}

// outOfMemory explains a shortage to the user.
func outOfMemory(short *room.Shortage) *fault.OutOfMemoryError {
	const maxHolders = 5
	m, inUse := short.Room.Owner.(*Memory), map[string]int64{}
	e := &fault.OutOfMemoryError{Device: m.mem.Name, Asked: short.Asked, MaxAlloc: m.mem.Info.MaxAlloc, Usage: m.usage(inUse), Err: short.Cause}
	for label, bytes := range inUse {
		e.Holders = append(e.Holders, fault.Holder{Label: label, Bytes: bytes})
	}
	slices.SortFunc(e.Holders, func(a, b fault.Holder) int {
		return cmp.Or(cmp.Compare(b.Bytes, a.Bytes), cmp.Compare(a.Label, b.Label))
	})
	e.Holders = slices.Clone(e.Holders[:min(len(e.Holders), maxHolders)])
	return e
}
