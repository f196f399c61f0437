package task

import (
	"slices"

	"github.com/residency/residency/internal/hook"
	"github.com/residency/residency/region"
	"github.com/residency/residency/tracker"
)

// watchLeases lets a tracker in debug mode report the leases that overtake rt's tasks.
func (rt *Runtime) watchLeases() {
	rt.mu.Lock()
	defer rt.mu.Unlock()
	if rt.stopWatching = hook.Open(rt.tracker).WatchLeases(rt.overtaken); rt.stopWatching != nil {
		rt.watched = map[*node]struct{}{}
	}
}

func (rt *Runtime) debugging() bool { return rt.stopWatching != nil }

// overtaken names the oldest task that conflicts with a lease and has yet to take its own.
// It returns "" if there is none.
func (rt *Runtime) overtaken(buffer uint64, bytes region.Shape, write bool) string {
	conflicts := func(op operand) bool {
		return op.buffer == tracker.ID(buffer) && (write || op.writes) && op.shape.Overlaps(bytes)
	}
	rt.mu.Lock()
	defer rt.mu.Unlock()
	var oldest *node
	for n := range rt.watched {
		if n.phase < started && n.err == nil && (oldest == nil || n.seq < oldest.seq) && slices.ContainsFunc(n.operands, conflicts) {
			oldest = n
		}
	}
	if oldest == nil {
		return ""
	}
	return oldest.String()
}
