package tracker_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/residency/residency/tracker"
)

// Every other buffer of a loop has a priority, and the budget holds those and eight large ones. Blocks
// are rounded up and leave gaps, so there is room for fewer prefetches than the loop makes.
func TestPrefetchesOfALoopDoNotEvictOneAnother(t *testing.T) {
	const n, small, large, ahead = 224, 8192, 22016, 7
	for name, isLarge := range map[string]func(int) bool{
		"layers": func(i int) bool { return i%7 >= 4 },
		"thirds": func(i int) bool { return i%3 == 0 },
	} {
		sizes, total := make([]int, n), [2]int64{}
		for i := range sizes {
			if sizes[i] = small; isLarge(i) {
				sizes[i] = large
			}
			total[i%2] += int64(sizes[i])
		}
		for _, unit := range []int64{0, 4 * kib} {
			for _, s := range []style{{inFlight: 1}, {async: true}} {
				s.prefetch, s.tight = ahead, true
				t.Run(fmt.Sprint(name, ",unit=", unit, ",", s), func(t *testing.T) {
					inPipeline(t, time.Millisecond, unit, total[0]+8*large, func(p *pipeline) {
						bufs := make([]*buffer, n)
						for i, size := range sizes {
							bufs[i] = p.register(size, tracker.Priority(1-i%2))
						}
						if each := float64(p.loop(bufs, s, false).uploaded) / float64(total[1]); each > 1.02 {
							t.Errorf("%.2f uploads for each use", each)
						}
					})
				})
			}
		}
	}
}

func TestPrefetchingFurtherThanTheBudgetHoldsCostsNoUploads(t *testing.T) {
	for _, s := range []style{{inFlight: 1}, {async: true}} {
		for _, slots := range []int64{1, 2, 5} {
			s.prefetch, s.tight = 7, true
			inPipeline(t, time.Millisecond, 0, slots*pipeUnit, func(p *pipeline) {
				bufs, total := p.buffers(40, pipeUnit)
				if c := p.loop(bufs, s, false); c.uploaded > total+total/50 {
					t.Errorf("%v with room for %d: uploaded %d B of %d", s, slots, c.uploaded, total)
				}
			})
		}
	}
}
