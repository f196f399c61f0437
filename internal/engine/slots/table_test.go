package slots_test

import (
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/residency/residency/internal/engine/slots"
)

// tableOf returns a table of n slots, with some rows that were seated at time 1.
func tableOf(n int, rows ...int32) *slots.Table {
	t := new(slots.Table)
	t.Resize(n, nil, nil)
	t.Seat(rows, 1)
	return t
}

func wantList(t *testing.T, what string, got []int32, want ...int32) {
	t.Helper()
	if !slices.Equal(got, want) {
		t.Fatalf("%s: got %v, want %v", what, got, want)
	}
}

func TestRowsKeepTheirSlotsAsOthersComeAndGo(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 2))
	for _, n := range []int{1, 2, 7, 300, 1000} {
		table, model, all := tableOf(n), map[int32]int32{}, make([]int32, 4*n)
		for i := range all {
			all[i] = int32(i * 1021)
		}
		for range 100 {
			rng.Shuffle(len(all), func(i, j int) { all[i], all[j] = all[j], all[i] })
			for _, row := range all[:1+rng.IntN(len(all))] {
				if _, seated := model[row]; seated {
					table.Drop([]int32{row})
					delete(model, row)
				} else if table.Free() > 0 {
					table.Seat([]int32{row}, 1)
					model[row] = table.Find(row)
				}
			}
			want := slices.Repeat([]int32{slots.None}, len(all))
			for i, row := range all {
				if slot, seated := model[row]; seated {
					want[i] = slot
				}
			}
			wantList(t, "slots", table.FindAll(all), want...)
			taken := slices.Compact(slices.Sorted(maps.Values(model)))
			if len(taken) != len(model) || table.Seated() != len(model) || slices.Contains(taken, slots.None) {
				t.Fatalf("%d rows have the slots %v, and %d count as seated", len(model), taken, table.Seated())
			}
		}
	}
}

func TestAMemoEndsWhenARowLeavesItsSlot(t *testing.T) {
	table, rows := tableOf(3, 10, 20, 30), []int32{30, 20, 30}
	var memo slots.Memo
	wantList(t, "at first", table.Recall(rows, &memo), 2, 1, 2)
	wantList(t, "in another table", tableOf(2, 30, 20).Recall(rows, &memo), 0, 1, 0)
	wantList(t, "back in the first", table.Recall(rows, &memo), 2, 1, 2)
	table.Drop([]int32{20, 10})
	wantList(t, "after a drop", table.Recall(rows, &memo))
	table.Seat([]int32{20}, 2)
	wantList(t, "once seated again", table.Recall(rows, &memo), 2, 0, 2)
	from, to := table.Moves(2)
	table.Resize(2, from, to)
	wantList(t, "after a shrink", table.Recall(rows, &memo), 1, 0, 1)
}

func TestVictimsGoByStalenessAndAreNeverPinned(t *testing.T) {
	table := tableOf(4, 10)
	table.Use([]int32{0}, 2)
	table.Use([]int32{0}, 3)
	for i, row := range []int32{20, 30, 40} {
		table.Seat([]int32{row}, uint64(10+20*i))
	}
	wantList(t, "with the oldest popular", table.Stalest(4, 100), 20, 30, 40, 10)
	table.Use([]int32{1}, 100)
	wantList(t, "after a use", table.Stalest(1, 100), 30)
	table.Pin([]int32{2, 2, slots.None}, 1)
	table.Pin([]int32{2}, -1)
	wantList(t, "with one pin left", table.Stalest(4, 100), 40, 10, 20)
	wantList(t, "unpinned", table.Unpinned([]int32{20, 25, 30}), 20)
	wantList(t, "unpinned within many", table.UnpinnedWithin(11, 41), 20, 40)
	wantList(t, "unpinned within few", table.UnpinnedWithin(39, 41), 40)
	if !table.PinnedFrom(2) || table.PinnedFrom(3) {
		t.Error("slot 2 is not the last that is pinned")
	}
}

func TestStalenessSurvivesTheWrapOfTheClock(t *testing.T) {
	const wrap = 1 << 32
	table := tableOf(2)
	table.Seat([]int32{10}, wrap+5)
	table.Seat([]int32{20}, wrap-5)
	wantList(t, "victims", table.Stalest(2, wrap+10), 20, 10)
	if got := table.ColdAt(wrap + 10); got != wrap-5 {
		t.Errorf("cold at %d", got)
	}
}

func TestARowThatIsDroppedDuringAShrinkLeavesAFreeSlot(t *testing.T) {
	table := tableOf(5, 10, 20, 30, 40, 50)
	table.Drop([]int32{10, 30})
	from, to := table.Moves(3)
	table.Drop([]int32{40})
	table.Resize(3, from, to)
	table.Seat([]int32{60}, 2)
	wantList(t, "slots", table.FindAll([]int32{20, 40, 50, 60}), 1, slots.None, 2, 0)
}
