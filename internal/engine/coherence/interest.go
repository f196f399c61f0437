package coherence

import (
	"slices"
	"sync/atomic"
)

// An Interest is that of the leases which a job fetches for.
type Interest struct {
	Parts     []*Part      // immutable
	cancelled atomic.Int64 // the parts before this index are known to be cancelled
}

// Ended reports whether every lease that has the job's event has been cancelled. That never holds
// for a prefetch, which cancels its lease at once.
func (in *Interest) Ended() bool {
	if in.Parts[0].q.Purpose == ForPrefetch {
		return false
	}
	for i := in.cancelled.Load(); i < int64(len(in.Parts)); i++ {
		if g := in.Parts[i].group; (i == 0 || g != in.Parts[i-1].group) && !g.isCancelled() {
			return false
		}
		in.cancelled.Store(i + 1)
	}
	return true
}

// isCancelled reports whether all the leases of g are. They overlap, and share their events.
func (g *group) isCancelled() bool {
	return !slices.ContainsFunc(g.parts, func(p *Part) bool { return !p.record.cancelled.Load() })
}
