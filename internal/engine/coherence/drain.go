package coherence

import "slices"

// This file has the steps of a teardown. Each concerns the buffer in m, or everywhere if m is nil.

// Scope returns the replicas that a teardown concerns.
func (st *State) Scope(m *Memory) []*Replica {
	st.mu.Lock()
	defer st.mu.Unlock()
	return st.scopeLocked(m)
}

func (st *State) scopeLocked(m *Memory) []*Replica {
	all := st.replicasOnLocked(m, st.home.shape)
	if m == nil {
		all = append(all, &st.home)
	}
	return all
}

// StopHits shuts the grants, and wakes the buffer's waiters so that they notice the teardown.
func (st *State) StopHits(m *Memory) {
	st.mu.Lock()
	defer st.mu.Unlock()
	for _, r := range st.scopeLocked(m) {
		r.shutLocked()
	}
	st.waiters.WakeAll()
}

// InUse reports whether a teardown would have to wait for a lease, a command or a copy.
func (st *State) InUse(m *Memory) bool {
	st.mu.Lock()
	defer st.mu.Unlock()
	return slices.ContainsFunc(st.scopeLocked(m), func(r *Replica) bool { return r.leasedLocked() || r.pending != nil || r.moves > 0 })
}

// Busy returns nil once r is gone, or has no lease, pending lease or move.
func (r *Replica) Busy() *Obstacle {
	st := r.st
	st.mu.Lock()
	defer st.mu.Unlock()
	switch {
	case r.phase == gone:
	case r.shutLocked():
		return st.untilLocked(r, ALease)
	case r.pending != nil:
		return st.behindLocked(r.pending.records)
	case r.moves > 0 || !r.rests():
		return st.untilLocked(r, "a copy")
	case st.copiesPaused:
		return st.untilLocked(st, "the pinning")
	}
	return nil
}

// Unsaved returns the needs that save the bytes which the teardown would lose. Of a purgeable
// buffer, that is only what the host has.
func (st *State) Unsaved(m *Memory) (needs []*Need) {
	b := st.buf
	st.mu.Lock()
	defer st.mu.Unlock()
	switch {
	case m != nil && b.Purgeable:
	case m != nil && b.OnDisk: // each replica may make a stop on the host
		for _, r := range st.replicasOnLocked(m, st.home.shape) {
			n := r.writeBack(true)
			needs = append(needs, &n)
		}
	default:
		needs = append(needs, &Need{shape: st.home.shape, dst: &st.home, mode: Reads, saves: allAway, leaving: m, patient: true})
	}
	return needs
}

// Forget drops the grants of a buffer that has no replica left. It returns nil once no racing
// teardown is still unpinning the host bytes.
func (st *State) Forget() *Obstacle {
	st.mu.Lock()
	defer st.mu.Unlock()
	st.removeGrantsLocked(&st.home)
	st.endLiveLocked()
	if st.copiesPaused {
		return st.untilLocked(st, "the pinning")
	}
	return nil
}
