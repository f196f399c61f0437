//go:build selfcheck

package coherence

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"

	"github.com/residency/residency/internal/box"
	"github.com/residency/residency/internal/engine/gate"
	"github.com/residency/residency/internal/engine/slots"
)

// With the build tag selfcheck, the tracker panics when an invariant is broken.

// assertLocked panics if nobody holds mu.
func assertLocked(mu *sync.Mutex) {
	if mu.TryLock() {
		panic("tracker: a Locked function was called without its lock")
	}
}

// due reports whether to run a check that takes n steps. Large ones are sampled,
// so that no test becomes quadratic.
func due(n int) bool { return n <= 64 || rand.IntN(n) < 16 }

// selfCheckLocked checks the buffer's validity and its grants.
func (st *State) selfCheckLocked() {
	replicas := 0
	for on := &st.devices; on != nil; on = on.next {
		replicas += on.replicas.Len()
	}
	if !due(st.valid.Len() + st.grants.Len() + replicas) {
		return
	}
	for _, err := range []error{st.checkValidity(), st.checkGrants()} {
		if err != nil {
			panic(fmt.Sprintf("tracker: self-check of buffer %q: %v", st.buf.String(), err))
		}
	}
}

// checkValidity checks that what is valid is allocated, and the running totals.
func (st *State) checkValidity() error {
	sums := map[*Replica][2]int64{}
	var covered, lost int64
	var err error
	st.valid.Each(st.home.shape, func(b box.Box, c validSet) bool {
		part := b.Shape()
		if covered += b.Size(); c.Loss() != nil {
			lost += b.Size()
		}
		if (c.Loss() != nil) == (c.Zero() || c.Any(func(*Replica) bool { return true })) {
			err = fmt.Errorf("bytes %v are not either valid or lost", part)
		}
		for r := range c.All {
			if r.phase == planned || r.phase == gone || !r.shape.Covers(part) || !r.seats(b) {
				err = fmt.Errorf("bytes %v are valid on %q, but not allocated in replica %v", part, r.memory, r.shape)
			}
			sum := sums[r]
			if sum[0] += b.Size(); c.IsOnly(r) {
				sum[1] += b.Size()
			}
			sums[r] = sum
		}
		return err == nil
	})
	if err == nil && (covered != st.buf.Size() || lost != st.valid.LostBytes()) {
		err = fmt.Errorf("%d B are covered and %d lost, not %d and %d", covered, lost, st.buf.Size(), st.valid.LostBytes())
	}
	for _, r := range st.scopeLocked(nil) {
		if got := [2]int64{r.totals.Valid, r.totals.Sole}; err == nil && got != sums[r] {
			err = fmt.Errorf("replica %v on %q counts %v valid and sole bytes, not %v", r.shape, r.memory, got, sums[r])
		}
	}
	return err
}

// seats reports false if r is a table, and a row of b has no slot there.
func (r *Replica) seats(b box.Box) bool {
	t := r.rows()
	for run := range b.Runs {
		if t == nil {
			break
		}
		for row := run.Lo / t.width; row*t.width < run.Hi; row++ {
			if t.Find(int32(row)) == slots.None {
				return false
			}
		}
	}
	return true
}

// checkGrants checks that no hit could see stale bytes or pass a conflict.
func (st *State) checkGrants() error {
	for g := range st.grants.All() {
		switch {
		case !g.gate.OpenFor(gate.Read):
			continue
		case !g.listed || g.replica.phase != live || !st.validInLocked(g.shape, g.replica):
			return fmt.Errorf("grant %v on %q is open, but its bytes are not in place", g.shape, g.mem)
		case !g.gate.OpenFor(gate.Write):
			continue
		case !st.onlyInLocked(g.shape, g.replica):
			return fmt.Errorf("grant %v on %q is open for writes, but its bytes have other copies", g.shape, g.mem)
		}
		for o := range st.grants.Overlapping(g.shape) {
			if o != g && o.gate.OpenFor(gate.Read) && !slices.Contains(g.linked(), o) && o.shape.Overlaps(g.shape) {
				return fmt.Errorf("grants %v on %q and %v on %q are both open", g.shape, g.mem, o.shape, o.mem)
			}
		}
	}
	return nil
}
