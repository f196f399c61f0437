//go:build selfcheck

package room

import (
	"fmt"
	"math/rand/v2"
)

// selfCheckLocked panics unless the room's accounts add up. It samples large rooms, so that no
// test becomes quadratic.
func (r *Room) selfCheckLocked() {
	if n := r.ranking.Len(); n > 64 && rand.IntN(n) >= 16 {
		return
	}
	var listed, labelled int64
	for rep := range r.ranking.All {
		listed += rep.Slot().block.Cost()
	}
	for _, all := range r.adopted {
		for _, a := range all {
			listed += a.Cost
		}
	}
	for _, account := range r.Ledger.All {
		n, _ := account.Bytes()
		labelled += n
	}
	if p := r.Pool.Stats(); labelled != listed || listed > p.InUse+p.Reserved || p.Cached < 0 || p.Allocated > p.Budget {
		panic(fmt.Sprintf("tracker: self-check of %q: replicas take %d B, labels %d B, and the pool has %+v", r.Name, listed, labelled, p))
	}
}
