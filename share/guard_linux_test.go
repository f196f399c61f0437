package share

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/residency/residency/internal/engine/coherence"

	"github.com/residency/residency/internal/shm"
	"github.com/residency/residency/internal/testdev"
	"github.com/residency/residency/region"
	"github.com/residency/residency/tracker"
)

// guards returns a function that opens one buffer again and again. The buffer
// lasts as long as the test.
func guards(t *testing.T, elem, count int64) func() *guard {
	l, path := testdev.Must(layOut(shm.Buffer, elem, count))(t), testdev.Must(shm.Locate(t.TempDir(), "x"))(t)
	keeper := testdev.Must(path.Draft(t.Context(), l.Header, l.seatsAt))(t)
	testdev.OK(t, keeper.Publish(t.Context(), path, false))
	t.Cleanup(func() { testdev.OK(t, keeper.Close()) })
	return func() *guard {
		seg := testdev.Must(path.Open(t.Context()))(t)
		g := testdev.Must(newGuard(seg, l, inSegment{seg}))(t)
		t.Cleanup(g.End)
		return g
	}
}

func (g *guard) die(t *testing.T) {
	g.ended = true
	testdev.OK(t, g.seg.Abandon())
}

// A model is three guards, and what they should know of each element.
type model struct {
	*testing.T
	rng    *rand.Rand
	open   func() *guard
	lost   []bool
	actors [3]actor
}

type actor struct {
	*guard
	held  []coherence.Claim
	stale []bool
}

const modelElem, modelCount = 3, 4200

func (m *model) join(a *actor) {
	*a = actor{guard: m.open(), stale: slices.Repeat([]bool{true}, modelCount)}
}

func eachElement(s region.Shape, f func(i int64)) {
	for r := range s.Runs() {
		for i := r.Lo / modelElem; i < r.Hi/modelElem; i++ {
			f(i)
		}
	}
}

func (m *model) someShape() region.Shape {
	for {
		var dims []region.Dim
		for range m.rng.IntN(3) {
			dims = append(dims, region.Dim{Count: 1 + m.rng.Int64N(8), Stride: modelElem * m.rng.Int64N(200)})
		}
		width := 1 + m.rng.Int64N(1<<m.rng.IntN(12))
		s := testdev.Must(region.Strided(modelElem*m.rng.Int64N(modelCount), modelElem*width, dims...))(m.T)
		if s.Bounds().Hi <= modelElem*modelCount {
			return s
		}
	}
}

func (m *model) lock(a *actor) {
	c := coherence.Claim{Bytes: m.someShape(), Write: m.rng.IntN(2) == 0}
	want := true
	for _, o := range m.actors {
		for _, h := range o.held {
			want = want && (o.guard == a.guard || !c.Write && !h.Write || !h.Bytes.Overlaps(c.Bytes))
		}
	}
	if got := testdev.Must(a.TryLock(c))(m.T); got != want {
		m.Fatalf("TryLock(%v) = %v", c, got)
	} else if !got {
		return
	}
	a.held = append(a.held, c)
	a.Changes(c.Bytes, func(r region.Range, why error) {
		eachElement(region.Contiguous(r), func(i int64) {
			if !a.stale[i] || m.lost[i] != (why != nil) || !c.Bytes.Covers(region.Contiguous(r)) {
				m.Fatalf("under %v, element %d (stale %v, lost %v) was reported in %v with %v", c, i, a.stale[i], m.lost[i], r, why)
			}
			a.stale[i] = false
		})
	})
	eachElement(c.Bytes, func(i int64) {
		if a.stale[i] {
			m.Fatalf("under %v, element %d was not reported", c, i)
		}
	})
}

func (m *model) wrote(a *actor, s region.Shape, lost bool) {
	eachElement(s, func(i int64) {
		m.lost[i] = lost
		for _, o := range m.actors {
			o.stale[i] = o.guard != a.guard
		}
	})
}

func (m *model) unlock(a *actor) {
	i := m.rng.IntN(len(a.held))
	c := a.held[i]
	if how := m.rng.IntN(5); c.Write && how > 0 {
		a.Wrote(c.Bytes, how == 1)
		m.wrote(a, c.Bytes, how == 1)
	}
	a.Unlock(c)
	a.held = slices.Delete(a.held, i, i+1)
}

// kill has the death found by a survivor's lock or by a newcomer, whichever is first.
func (m *model) kill(a *actor) {
	a.die(m.T)
	for _, c := range a.held {
		if c.Write {
			m.wrote(a, c.Bytes, true)
		}
	}
	a.held = nil
	for range m.rng.IntN(4) {
		if o := &m.actors[m.rng.IntN(len(m.actors))]; o != a {
			m.lock(o)
		}
	}
	m.join(a)
}

func TestGuardsMatchAPerElementModel(t *testing.T) {
	m := &model{T: t, rng: rand.New(rand.NewPCG(2, 2)), open: guards(t, modelElem, modelCount), lost: make([]bool, modelCount)}
	for i := range m.actors {
		m.join(&m.actors[i])
	}
	for range 20000 {
		switch a := &m.actors[m.rng.IntN(len(m.actors))]; {
		case m.rng.IntN(100) == 0:
			m.kill(a)
		case m.rng.IntN(5) < len(a.held):
			m.unlock(a)
		default:
			m.lock(a)
		}
	}
}

func write(lo, hi int64) coherence.Claim {
	return coherence.Claim{Bytes: region.Contiguous(region.Range{Lo: lo, Hi: hi}), Write: true}
}

func lostUnder(t *testing.T, g *guard, c coherence.Claim) (lost []region.Range) {
	t.Helper()
	if !testdev.Must(g.TryLock(c))(t) {
		t.Fatalf("%v is taken", c)
	}
	defer g.Unlock(c)
	g.Changes(c.Bytes, func(r region.Range, why error) {
		if why != nil {
			lost = append(lost, r)
		}
	})
	return lost
}

func TestDeathBeforeTheGrantLosesNothing(t *testing.T) {
	open := guards(t, 1, 100)
	a, b := open(), open()
	testdev.Must(a.own.add(write(0, 100)))(t)
	a.die(t)
	if lost := lostUnder(t, b, write(0, 100)); lost != nil {
		t.Errorf("lost %v", lost)
	}
}

func TestACleanersDeathIsCleanedUpToo(t *testing.T) {
	open := guards(t, 1, 100)
	writer, cleaner, last := open(), open(), open()
	lostUnder(t, last, write(0, 100))
	testdev.Must(writer.TryLock(write(10, 20)))(t)
	writer.die(t)
	cleaner.lostMap.set(region.Range{Lo: 10, Hi: 15}, true)
	cleaner.die(t)
	if lost := lostUnder(t, last, write(0, 100)); !slices.Equal(lost, []region.Range{{Lo: 10, Hi: 20}}) {
		t.Errorf("lost %v", lost)
	}
}

func TestClaimsPastTheLimitAreRefusedAndLeaveNothing(t *testing.T) {
	open := guards(t, 1, 1<<20)
	a, b := open(), open()
	planes := func(n int64) coherence.Claim {
		s, err := region.Strided(0, 1, region.Dim{Count: 3, Stride: 2}, region.Dim{Count: n, Stride: 16})
		return coherence.Claim{Bytes: testdev.Must(s, err)(t), Write: true}
	}
	_, err := a.TryLock(planes(maxCells + 1))
	testdev.Is(t, "one plane too many", err, tracker.ErrRange)
	lostUnder(t, b, write(0, 1<<20))

	if !testdev.Must(a.TryLock(planes(maxCells)))(t) {
		t.Fatal("the largest claim was not granted")
	}
	last := int64(16*(maxCells-1) + 4)
	if testdev.Must(b.TryLock(write(last, last+1)))(t) {
		t.Error("its last byte was granted twice")
	}
	lostUnder(t, b, write(last-1, last))
}

func TestADamagedTableIsAnError(t *testing.T) {
	for name, damage := range map[string]func(table){
		"top":         func(a table) { a.top.Store(maxCells + 1) },
		"before":      func(a table) { a.fill(0, rows{-8, 4, 1, 0}) },
		"past":        func(a table) { a.fill(0, rows{19997, 4, 1, 0}) },
		"no width":    func(a table) { a.fill(0, rows{0, 0, 1, 0}) },
		"no rows":     func(a table) { a.fill(0, rows{0, 4, 0, 8}) },
		"no stride":   func(a table) { a.fill(0, rows{0, 4, 2, 0}) },
		"a row more":  func(a table) { a.fill(0, rows{0, 4, 2501, 8}) },
		"endless":     func(a table) { a.fill(0, rows{0, 4, 1 << 50, 8}) },
		"overflowing": func(a table) { a.fill(0, rows{0, 4, 1<<32 + 1, 1 << 32}) },
	} {
		t.Run(name, func(t *testing.T) {
			open := guards(t, 4, 5000)
			a, b := open(), open()
			testdev.Must(a.TryLock(write(0, 4)))(t)
			damage(a.own.table)
			a.die(t)
			_, err := b.TryLock(write(0, 20000))
			testdev.Is(t, "a survivor", err, ErrFormat)
			_, err = open().TryLock(write(0, 20000))
			testdev.Is(t, "a newcomer, once the seat is cleaned", err, ErrFormat)
		})
	}
}

func TestADamagedMailboxCausesNoCrash(t *testing.T) {
	g, rng := guards(t, 4, 5000)(), rand.New(rand.NewPCG(3, 3))
	for range 40 {
		for _, lv := range g.area(g.seg.Seat()).levels[1:] {
			lv.all[len(lv.all)-1].Store(rng.Uint64())
			lv.some[len(lv.some)-1].Store(rng.Uint64())
		}
		lostUnder(t, g, write(0, 20000))
	}
}

// While a seat counts as waiting, every release is a system call.
func TestADeadWaiterIsForgotten(t *testing.T) {
	const sleepersAt = 136
	open := guards(t, 1, 100)
	a, waiter := open(), open()
	seat := waiter.seg.Seat()
	waiter.die(t)
	sleepers := a.seg.Word(sleepersAt)
	sleepers.Or(1 << seat)
	for range 1000 {
		lostUnder(t, a, write(0, 100))
	}
	if got := sleepers.Load(); got != 0 {
		t.Errorf("seats %b wait", got)
	}
}
