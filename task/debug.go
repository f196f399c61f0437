package task

import (
	"fmt"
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

// nameLeases tells debug mode which arguments f's leases serve, since a runner's call stack
// would tell the user nothing.
func (f *flight) nameLeases(leases tracker.Leases) {
	const most = 4
	names, use := make([][]string, len(leases)), 0
	for _, n := range f.nodes {
		for lease := range n.operands {
			name := fmt.Sprintf("argument %d of %s", n.operands[lease].arg, n.nameOn(f.queue.worker))
			if f.sets != nil {
				lease, use = int(f.uses[use].set), use+1
			}
			if len(names[lease]) < most && !slices.Contains(names[lease], name) {
				names[lease] = append(names[lease], name)
			}
		}
	}
	for i, lease := range leases {
		hook.Open(f.queue.worker.rt.tracker).NameLease(lease, names[i])
	}
}
