package tracker

import (
	"log/slog"
	"maps"
	"slices"

	"github.com/residency/residency/region"
)

// These hooks let package task say why a task has not run.

func (h trackerHooks) Log() *slog.Logger { return h.t.log }

// A Tracker has its closeWatchers by pointer, since a map would keep it from being comparable.
type closeWatchers map[*func()]struct{}

func (h trackerHooks) WatchClose(closing func()) (stop func()) {
	t := h.t
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.closeWatchers == nil {
		t.closeWatchers = &closeWatchers{}
	}
	(*t.closeWatchers)[&closing] = struct{}{}
	return func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		delete(*t.closeWatchers, &closing)
	}
}

func (t *Tracker) tellCloseWatchers() {
	var watchers []*func()
	t.mu.Lock()
	if t.closeWatchers != nil {
		watchers = slices.Collect(maps.Keys(*t.closeWatchers))
	}
	t.mu.Unlock()
	for _, closing := range watchers {
		(*closing)()
	}
}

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
