package tracker

import (
	"errors"
	"fmt"

	"github.com/residency/residency/internal/alloc"
)

// Room returns the bytes that a set can have in m once all other leases end: the
// budget, less what is held or locked.
//
// A set past the largest allocation may also lose the rest of a unit for each
// allocation that it needs.
//
// Room leaves out the rest of the driver's units that held and locked bytes lie in. It
// also leaves out what other programs have taken, if the driver can report that and
// it came to light at Attach or in a request; while that lasts, Room asks the driver.
func (m *Memory) Room() int64 {
	if m == nil || m.isDisk() {
		return 0
	}
	_, room := m.pool.Room(m.reserved.Load())
	if m.crowded.Load() {
		if s, ok := m.measure(); ok {
			room = max(0, min(room, s.Ceiling-m.fixed()))
		}
	}
	return room
}

// fixed returns the bytes that no eviction frees.
func (m *Memory) fixed() int64 { return m.pool.Stats().Fixed + m.reserved.Load() }

// canFit reports whether the budget could ever hold blocks of total bytes, of which
// the largest is given.
func (m *Memory) canFit(total, largest int64) bool {
	all, inOne := m.pool.Room(m.reserved.Load())
	return total <= all && largest <= inOne
}

// measure asks the driver what it has left, if it can tell. The caller holds no lock.
func (m *Memory) measure() (alloc.Supply, bool) {
	s, ok := m.pool.Measure()
	m.crowded.Store(ok && s.Ceiling < m.pool.Budget())
	return s, ok
}

// checkSupply adds what is known of the driver to d, before anything is evicted for it.
// It refuses a request for need bytes in all that other programs leave no room for.
func (m *Memory) checkSupply(d *alloc.Demand, full *alloc.FullError, need int64) error {
	d.Refused = full.Driver != nil
	// A memory that has had nearly all its budget needs little more from the driver than
	// evictions give back, so it is spared the question.
	had := full.Stats.Allocated
	if !d.Refused && (d.Block.Size == 0 || !m.crowded.Load() && need <= had-m.fixed() && had >= full.Stats.Budget/8*7) {
		return nil
	}
	s, ok := m.measure()
	if !ok {
		return nil
	}
	if d.Supply = &s; need <= s.Ceiling-m.fixed() {
		return nil
	}
	others, _ := m.member.split()
	text := fmt.Sprintf("other programs and the driver have %d B of the device's %d", m.info.Capacity-s.Ceiling+others, m.info.Capacity)
	return &noFit{m, need, errors.Join(full.Driver, &causeError{text, ErrOutOfMemory})}
}
