package slots_test

import (
	"maps"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/residency/residency/internal/engine/slots"
)

// A model is a table, and what it should have.
type model struct {
	*testing.T
	slots.Table
	rng    *rand.Rand
	slotOf map[int32]int32
	pinned map[int32]bool // by row
}

const rowCount = 200

// some returns up to n distinct rows.
func (m *model) some(n int) (rows []int32) {
	for _, row := range m.rng.Perm(rowCount)[:m.rng.IntN(min(n, rowCount)+1)] {
		rows = append(rows, int32(row))
	}
	return rows
}

func (m *model) seat(now uint64) {
	rows := m.some(m.Free())
	before, missing := m.Seated(), m.Missing(rows)
	m.Seat(missing, now)
	for _, row := range rows {
		if _, ok := m.slotOf[row]; !ok {
			m.slotOf[row] = m.Find(row)
		}
	}
	if m.Seated() != before+len(missing) {
		m.Fatalf("%d rows were missing, and %d were seated", len(missing), m.Seated()-before)
	}
}

func (m *model) drop(rows []int32) {
	m.Drop(rows)
	for _, row := range rows {
		if _, ok := m.slotOf[row]; !ok || m.pinned[row] {
			m.Fatalf("row %d is pinned, or was not seated", row)
		}
		delete(m.slotOf, row)
	}
}

func (m *model) togglePins() {
	for _, row := range m.some(10) {
		if slot, ok := m.slotOf[row]; ok && m.pinned[row] {
			m.Pin([]int32{slot, slots.None}, -1)
			delete(m.pinned, row)
		} else if ok {
			m.Pin([]int32{slot, slots.None}, 1)
			m.pinned[row] = true
		}
	}
}

func (m *model) resize() {
	n := max(1, m.Seated()) + m.rng.IntN(40)
	if n >= m.Len() {
		m.Resize(n, nil, nil)
		return
	}
	if m.PinnedFrom(n) {
		return
	}
	from, to := m.Moves(n)
	m.drop(m.Unpinned(m.some(5))) // as a write elsewhere may, while the rows are copied
	m.Resize(n, from, to)
	for row, slot := range m.slotOf {
		if i := slices.Index(from, slot); i >= 0 {
			m.slotOf[row] = to[i]
		}
	}
}

func (m *model) check() {
	taken := map[int32]bool{}
	for row := range int32(rowCount) {
		want, ok := m.slotOf[row]
		if !ok {
			want = slots.None
		}
		if got := m.Find(row); got != want || ok && (got < 0 || int(got) >= m.Len() || taken[got]) {
			m.Fatalf("row %d is in slot %d of %d, want %d and no other row there", row, got, m.Len(), want)
		}
		taken[want] = true
	}
	if m.Seated() != len(m.slotOf) {
		m.Fatalf("%d rows are seated, want %d", m.Seated(), len(m.slotOf))
	}
}

func TestATableAgreesWithAMap(t *testing.T) {
	for seed := range uint64(30) {
		m := &model{T: t, rng: rand.New(rand.NewPCG(seed, 1)), slotOf: map[int32]int32{}, pinned: map[int32]bool{}}
		m.Resize(1, nil, nil)
		var memo slots.Memo
		listed := []int32{3, 1, 3}
		for now := uint64(math.MaxUint32 - 200); now < math.MaxUint32+200; now++ { // slots keep 32 bits of it
			switch m.rng.IntN(7) {
			case 0, 1:
				m.seat(now)
			case 2:
				m.Use(m.FindAll(m.Unpinned(m.some(20))), now)
			case 3:
				m.togglePins()
			case 4:
				n := m.rng.IntN(20)
				rows := m.Stalest(n, now)
				if want := min(n, len(m.slotOf)-len(m.pinned)); len(rows) != want {
					t.Fatalf("%d victims, want %d", len(rows), want)
				}
				m.drop(rows)
			case 5:
				lo := m.rng.Int32N(rowCount)
				hi := lo + m.rng.Int32N(rowCount)
				want := slices.DeleteFunc(slices.Sorted(maps.Keys(m.slotOf)), func(row int32) bool { return row < lo || row >= hi || m.pinned[row] })
				if got := slices.Sorted(slices.Values(m.UnpinnedWithin(int64(lo), int64(hi)))); !slices.Equal(got, want) {
					t.Fatalf("unpinned rows are %v, want %v", got, want)
				}
			case 6:
				m.resize()
			}
			m.check()
			want := m.FindAll(listed)
			if slices.Contains(want, slots.None) {
				want = nil
			}
			if got := m.Recall(listed, &memo); !slices.Equal(got, want) {
				t.Fatalf("recalled %v, want %v", got, want)
			}
		}
	}
}

func TestTheStalestRowGoesFirst(t *testing.T) {
	for _, start := range []uint64{1, math.MaxUint32 - 150} {
		var table slots.Table
		table.Resize(5, nil, nil)
		for row := range int32(5) {
			table.Seat([]int32{row}, start+100*uint64(row))
		}
		for again := range uint64(3) {
			table.Use(table.FindAll([]int32{0}), start+1+again)
		}
		table.Refresh(table.FindAll([]int32{2, 7}), start+499)
		now := start + 500
		if got, want := table.Stalest(9, now), []int32{1, 3, 4, 0, 2}; !slices.Equal(got, want) {
			t.Errorf("the order is %v, want %v", got, want)
		}
		table.Use(table.FindAll([]int32{1}), now)
		if got := table.ColdAt(now); got != start+300 {
			t.Errorf("cold at %d, want %d", got, start+300)
		}
	}
}
