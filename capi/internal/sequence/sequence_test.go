package sequence

import (
	"errors"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/residency/residency/capi/internal/place"
	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/internal/testdev"
	"github.com/residency/residency/tracker"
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
			tr, budget := tracker.New(), total*quarters/4
			link := sim.Link{Bandwidth: float64(total-budget) / floor.Seconds()}
			p := testdev.Must(place.Sim(tr, int64(budget), &sim.Timing{Upload: link}))(t)
			s := New(tr, p, 4)
			err := s.Load(t.Context(), weights)
			run := func() time.Duration {
				start := time.Now()
				for i := range passes * len(weights) {
					i %= len(weights)
					err = errors.Join(err, s.Begin(t.Context(), 0, []Use{{Weight: int64(i), Size: int64(weights[i].Size)}}))
					time.Sleep(floor / time.Duration(len(weights)))
				}
				return time.Since(start) / passes
			}
			run() // learns the order
			if took := run(); took > floor*3/2 {
				t.Errorf("with room for %d quarters, a pass takes %v, and the floor is %v", quarters, took, floor)
			}
			if err := errors.Join(err, s.End(), tr.Close(t.Context()), s.Close(), p.Close()); err != nil {
				t.Fatal(err)
			}
		})
	}
}

// If uses that need no upload counted, the link would idle whenever most weights were in place.
func TestPrefetchesReachPastWeightsThatAreInPlace(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const count, size, ahead = 300, 256, 2
		weights := make([]Weight, count)
		for i := range weights {
			weights[i] = Weight{Data: make([]byte, size), Size: size}
		}
		tr := tracker.New()
		p := testdev.Must(place.Sim(tr, 0, nil))(t)
		s := New(tr, p, ahead)
		err := s.Load(t.Context(), weights)
		uses := 0
		useUntil := func(end int) {
			for ; uses < end; uses++ {
				err = errors.Join(err, s.Begin(t.Context(), 0, []Use{{Weight: int64(uses % count), Size: size}}))
				synctest.Wait()
			}
		}
		useUntil(count)
		for _, i := range []int{200, 220, 240} {
			err = errors.Join(err, p.Memory.Evict(t.Context(), s.weights[i].plain))
		}
		for _, c := range []struct{ until, uploads int }{{200, ahead}, {201, ahead + 1}} {
			useUntil(count + c.until)
			if got := int(p.Memory.Stats().Uploaded)/size - count; got != c.uploads {
				t.Errorf("before weight %d is used, %d have been uploaded again, want %d", c.until, got, c.uploads)
			}
		}
		if err := errors.Join(err, s.End(), tr.Close(t.Context()), s.Close(), p.Close()); err != nil {
			t.Fatal(err)
		}
	})
}
