package sequence

import (
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/internal/testdev"
)

// The steps take as long as the bytes that cannot stay, so with no prefetch a pass would take twice that.
func TestUploadsOverlapTheSteps(t *testing.T) {
	const passes, floor = 4, 100 * time.Millisecond
	var weights []Weight
	total := 0
	for _, kib := range slices.Repeat([]int{16, 16, 16, 16, 43, 43, 43}, 32) {
		weights, total = append(weights, Weight{Data: make([]byte, kib<<10), Size: kib << 10}), total+kib<<10
	}
	for _, quarters := range []int{1, 2, 3} {
		synctest.Test(t, func(t *testing.T) {
			budget := total * quarters / 4
			link := sim.Link{Bandwidth: float64(total-budget) / floor.Seconds()}
			s := load(t, weights, budget, &sim.Timing{Upload: link}, 4)
			defer unload(t, s)
			run := func() time.Duration {
				start := time.Now()
				for i := range passes * len(weights) {
					i %= len(weights)
					testdev.OK(t, s.Begin(t.Context(), 0, []Use{{Weight: int64(i), Size: int64(weights[i].Size)}}))
					time.Sleep(floor / time.Duration(len(weights)))
				}
				return time.Since(start) / passes
			}
			run() // learns the order
			if took := run(); took > floor*3/2 {
				t.Errorf("with room for %d quarters, a pass takes %v, and the floor is %v", quarters, took, floor)
			}
		})
	}
}
