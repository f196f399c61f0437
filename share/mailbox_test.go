package share

import (
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/residency/residency/internal/shm"
	"github.com/residency/residency/internal/testdev"
	"github.com/residency/residency/region"
)

func emptyMailbox(t *testing.T, count int64) mailbox {
	l := testdev.Must(layOut(shm.Buffer, 1, count))(t)
	return newMailbox(new(atomic.Uint64), make([]atomic.Uint64, (l.cellsAt-mailboxAt)/8), &l)
}

// someRange favours short ranges, and the edges of words.
func someRange(rng *rand.Rand, count int64) region.Range {
	edge := func(at int64) int64 {
		if rng.IntN(2) == 0 {
			at = at&^(1<<(6*rng.IntN(4))-1) + rng.Int64N(3) - 1
		}
		return at
	}
	lo := min(max(edge(rng.Int64N(count)), 0), count-1)
	return region.Range{Lo: lo, Hi: min(max(edge(lo+rng.Int64N(1<<rng.IntN(20))), lo+1), count)}
}

func mark(set []bool) func(region.Range) {
	return func(r region.Range) {
		for i := r.Lo; i < r.Hi; i++ {
			set[i] = true
		}
	}
}

func TestMailboxIsExact(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 1))
	for _, count := range []int64{1, 63, 64, 65, 4095, 4096, 4097, 9000, 1<<18 + 1} {
		m := emptyMailbox(t, count)
		for range min(300, 4<<20/count) {
			got, want := make([]bool, count), make([]bool, count)
			var posted []region.Range
			for range rng.IntN(4) {
				r := someRange(rng, count)
				posted = append(posted, r)
				m.post(r)
				mark(want)(r)
			}
			if m.drain(mark(got)); !slices.Equal(got, want) {
				t.Fatalf("%d elements: drained something other than %v", count, posted)
			}
		}
	}
}

func TestMailboxMissesNoPostDuringADrain(t *testing.T) {
	const count = 1 << 16
	m := emptyMailbox(t, count)
	var posted atomic.Int64
	go func() {
		for i := range int64(count) {
			m.post(region.Range{Lo: i, Hi: i + 1})
			posted.Store(i + 1)
		}
	}()
	got := make([]bool, count)
	for from := int64(0); from < count; {
		to := posted.Load()
		if m.drain(mark(got)); slices.Contains(got[from:to], false) {
			t.Fatalf("a post in [%d,%d) is missing", from, to)
		}
		from = to
	}
}

func TestScrubClearsWhatAnUnfinishedDrainLeft(t *testing.T) {
	m := emptyMailbox(t, 4096)
	m.post(region.Range{Lo: 1, Hi: 2})
	m.levels[1].some[0].Store(0)
	m.scrub()
	m.post(region.Range{Lo: 5, Hi: 6})
	var got []region.Range
	if m.drain(func(r region.Range) { got = append(got, r) }); !slices.Equal(got, []region.Range{{Lo: 5, Hi: 6}}) {
		t.Errorf("got %v", got)
	}
}
