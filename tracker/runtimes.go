package tracker

import (
	"github.com/residency/residency/region"
)

// These hooks let package task say why a task has not run.

func (h trackerHooks) InTheWay(id uint64, s region.Shape, write bool) (buffer string, leases []string) {
	st := h.t.usedState(ID(id))
	if st == nil || s.Empty() {
		return "", nil
	}
	blocking := map[*grant]bool{}
	st.mu.Lock()
	for _, g := range st.conflictingLocked(nil, s, write) {
		if write && g.leased() || g.hasWriter() {
			blocking[g] = true
		}
	}
	st.mu.Unlock()
	if len(blocking) == 0 {
		return "", nil
	}
	return st.buf.name(), h.t.debug.held(func(g *grant) bool { return blocking[g] })
}

func (h memoryHooks) Leases() []string {
	return h.m.t.debug.held(func(g *grant) bool { return g.mem == h.m })
}
