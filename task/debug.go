package task

import (
	"fmt"
	"slices"

	"github.com/residency/residency/internal/engine"

	"github.com/residency/residency/tracker"
)

// nameLeases tells debug mode which arguments f's leases serve, since a runner's call stack
// would tell the user nothing.
func (f *flight) nameLeases(leases tracker.Leases) {
	const most = 4
	names, part := make([][]string, len(leases)), 0
	for _, n := range f.nodes {
		for lease := range n.operands {
			name := fmt.Sprintf("argument %d of %s", n.operands[lease].arg, n.nameOn(f.queue.worker))
			if f.sharesLeases() {
				lease, part = int(f.parts[part].share), part+1
			}
			if len(names[lease]) < most && !slices.Contains(names[lease], name) {
				names[lease] = append(names[lease], name)
			}
		}
	}
	for i, lease := range leases {
		engineOf(f.queue.worker.rt.tracker).NameLease((*engine.Lease)(lease), names[i])
	}
}
