package share

import (
	"sync"
	"sync/atomic"
	"testing"

	"github.com/residency/residency/internal/engine/coherence"

	"github.com/residency/residency/internal/shm"
	"github.com/residency/residency/internal/testdev"
)

// race has two sides take one thing in tight loops, and fails if both ever have it.
func race(t *testing.T, take func(side int) bool, give func(side int)) {
	var owners, both, grants atomic.Int64
	var wg sync.WaitGroup
	for side := range 2 {
		wg.Go(func() {
			for range 100000 {
				if !take(side) {
					continue
				}
				if grants.Add(1); owners.Add(1) > 1 {
					both.Add(1)
				}
				owners.Add(-1)
				give(side)
			}
		})
	}
	if wg.Wait(); both.Load() > 0 || grants.Load() == 0 {
		t.Errorf("%d of %d grants overlapped another", both.Load(), grants.Load())
	}
}

func TestRacingForTheLastBytesOfABudget(t *testing.T) {
	path := testdev.Must(shm.Locate(t.TempDir(), "x"))(t)
	var sides [2]*member
	for i := range sides {
		sides[i] = testdev.Must(joinBudget(t.Context(), path, 100))(t)
		defer sides[i].End()
	}
	race(t, func(i int) bool { return sides[i].ledger.take(51) }, func(i int) { sides[i].ledger.give(51) })
}

func TestRacingForOneByte(t *testing.T) {
	open := guards(t, 1, 100)
	sides, claims := [2]*guard{open(), open()}, [2]coherence.Claim{write(0, 51), write(50, 100)}
	race(t, func(i int) bool {
		ok, err := sides[i].TryLock(claims[i])
		if err != nil {
			t.Error(err)
		}
		return ok
	}, func(i int) { sides[i].Unlock(claims[i]) })
}
