package sequence

import (
	"errors"
	"math"
	"testing"
	"testing/synctest"

	"github.com/residency/residency/capi/internal/place"
	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/internal/testdev"
	"github.com/residency/residency/tracker"
)

const weightBytes = 256

// loaded returns a sequence of count weights, on a device that holds room of them.
func loaded(t *testing.T, count, room, ahead int) *Sequence {
	weights := make([]Weight, count)
	for i := range weights {
		weights[i] = Weight{Data: make([]byte, weightBytes), Size: weightBytes}
	}
	return load(t, weights, room*weightBytes, nil, ahead)
}

func load(t *testing.T, weights []Weight, budget int, timing *sim.Timing, ahead int) *Sequence {
	tr := tracker.New()
	p := testdev.Must(place.Sim(tr, int64(budget), timing))(t)
	s := New(tr, p, ahead)
	testdev.OK(t, s.Load(t.Context(), weights))
	return s
}

func unload(t *testing.T, s *Sequence) {
	testdev.OK(t, errors.Join(s.End(), s.tracker.Close(t.Context()), s.Close(), s.place.Close()))
}

// useFirst uses the first n weights in turn, and lets the prefetches of each step end.
func useFirst(t *testing.T, s *Sequence, n int) {
	for i := range n {
		testdev.OK(t, s.Begin(t.Context(), 0, []Use{{Weight: int64(i), Size: weightBytes}}))
		synctest.Wait()
	}
}

func evict(t *testing.T, s *Sequence, weights ...stored) {
	err := s.End()
	for _, w := range weights {
		err = errors.Join(err, s.place.Memory.Evict(t.Context(), w.plain))
	}
	testdev.OK(t, err)
}

func TestWhatBoundsThePrefetches(t *testing.T) {
	const count, used = 400, 200
	for name, c := range map[string]struct{ room, ahead, want int }{
		"a negative ahead": {1000, -1, 0},
		"an ahead of zero": {1000, 0, 0},
		"ahead":            {1000, 3, 3},
		"the window":       {10 * windowShare, math.MaxInt, 10},
		"the predictions":  {1000, math.MaxInt, maxPredictions},
	} {
		synctest.Test(t, func(t *testing.T) {
			s := loaded(t, count, c.room, c.ahead)
			defer unload(t, s)
			useFirst(t, s, used)
			if got := int(s.place.Memory.Stats().Uploaded)/weightBytes - used; got != c.want {
				t.Errorf("bound by %s, %d weights are copied before their use, want %d", name, got, c.want)
			}
		})
	}
}

func TestPredictedWeightsInPlaceOutlastOtherPrefetches(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const room = 40
		s := loaded(t, 2*room, room, 1)
		defer unload(t, s)
		for range 3 {
			useFirst(t, s, room)
		}
		m := s.place.Memory
		for _, w := range s.weights[room:] {
			_ = m.Prefetch(t.Context(), w.plain.Read(0, weightBytes)) // the last ones find no room
			synctest.Wait()
		}
		for i, w := range s.weights[:room/windowShare] {
			if d := testdev.Must(m.Describe(w.plain.Read(0, weightBytes)))(t); d.Resident != weightBytes {
				t.Errorf("weight %d was evicted", i)
			}
		}
	})
}

// If uses that need no copy counted, the link would idle whenever most weights were in place.
func TestPrefetchesReachPastWeightsThatAreInPlace(t *testing.T) {
	for used, want := range map[int]int{200: 2, 201: 3} {
		synctest.Test(t, func(t *testing.T) {
			const count = 300
			s := loaded(t, count, 1000, 2)
			defer unload(t, s)
			useFirst(t, s, count)
			evict(t, s, s.weights[200], s.weights[210], s.weights[220])
			useFirst(t, s, used)
			if got := int(s.place.Memory.Stats().Uploaded)/weightBytes - count; got != want {
				t.Errorf("after %d uses, %d weights have been copied again, want %d", used, got, want)
			}
		})
	}
}

func TestPredictedWeightsThatAreEvictedAreFetchedAhead(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const count, ahead = 100, 3
		s := loaded(t, count, 1000, ahead)
		defer unload(t, s)
		for range 3 {
			useFirst(t, s, count)
		}
		evict(t, s, s.weights...)
		useFirst(t, s, 1)
		if got := int(s.place.Memory.Stats().Uploaded)/weightBytes - count - 1; got != ahead {
			t.Errorf("%d weights are copied before their use, want %d", got, ahead)
		}
	})
}
