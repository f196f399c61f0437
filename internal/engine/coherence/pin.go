package coherence

import (
	"maps"

	"github.com/residency/residency/device"
	"github.com/residency/residency/region"
)

// A driver pins and unpins a buffer's host bytes only while no copy uses them. The caller repeats
// PauseCopies and then Moving until each returns nil, calls the driver, and ends with ResumeCopies.

// PauseCopies stops new moves, unless another call has.
func (st *State) PauseCopies() *Obstacle {
	st.mu.Lock()
	defer st.mu.Unlock()
	if st.copiesPaused {
		return st.untilLocked(st, "the pinning")
	}
	st.rareLocked().copiesPaused = true
	return nil
}

// Moving returns nil if no move concerns s.
func (st *State) Moving(s region.Shape) *Obstacle {
	st.mu.Lock()
	defer st.mu.Unlock()
	if f := st.moveOnLocked(s); f != nil {
		return st.untilLocked(f, "a copy")
	}
	return nil
}

// ResumeCopies undoes PauseCopies.
func (st *State) ResumeCopies() {
	st.mu.Lock()
	defer st.mu.Unlock()
	st.copiesPaused = false
	st.changes.Fire(st)
}

// Pins returns the buffer's pins, and whether a call may be about to change them.
func (st *State) Pins() (_ map[*Memory]device.Pinned, changing bool) {
	st.mu.Lock()
	defer st.mu.Unlock()
	return maps.Clone(st.pinned), st.copiesPaused
}

// SetPin records the pin for m, or with nil that there is none. The caller has paused the copies.
func (st *State) SetPin(m *Memory, p device.Pinned) {
	st.mu.Lock()
	defer st.mu.Unlock()
	if p == nil {
		delete(st.pinned, m)
		return
	}
	if st.pinned == nil {
		st.pinned = map[*Memory]device.Pinned{}
	}
	st.pinned[m] = p
}

// Usable reports why st can serve no new lease on m.
func (st *State) Usable(m *Memory) error { return st.usable(m) }

// All returns all the buffer's bytes.
func (st *State) All() region.Shape { return region.Contiguous(st.buf.all()) }
