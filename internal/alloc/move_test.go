package alloc_test

import (
	"errors"
	"math/rand/v2"
	"testing"

	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/internal/alloc"
)

// A layout is a pool that has been filled with random blocks, of which some have been freed again.
type layout struct {
	*testing.T
	*alloc.Pool
	rng    *rand.Rand
	owners []*owner
}

type owner struct {
	block   alloc.Block
	movable bool
}

func isMovable(o any) bool { return o.(*owner).movable }

func newLayout(t *testing.T, seed uint64) *layout {
	const budget = 4096 * kib
	l := &layout{T: t, rng: rand.New(rand.NewPCG(seed, 1))}
	var err error
	l.Pool, err = alloc.New(sim.New(sim.Config{Align: 128, Granularity: int64(seed%3) * 256 * kib}), alloc.Config{Budget: budget})
	want(t, "New", err, nil)
	var all []*owner
	for err == nil {
		o := &owner{movable: l.rng.IntN(20) > 0}
		req := alloc.Request{Size: 1 + l.rng.Int64N(200*kib>>l.rng.IntN(5)), Owner: o}
		if seed%2 == 0 && (all == nil || l.rng.IntN(3) == 0) {
			req.Headroom, req.Final = []int64{-300 * kib, 300 * kib}[l.rng.IntN(2)], budget
		}
		if o.block, err = l.Alloc(t.Context(), &req); err == nil {
			all = append(all, o)
		}
	}
	for _, o := range all {
		if l.rng.IntN(3) == 0 {
			want(t, "Free", o.block.Free(), nil)
		} else {
			l.owners = append(l.owners, o)
		}
	}
	return l
}

// apply makes moves as the engine does, and reports whether they all were slides.
func (l *layout) apply(moves []alloc.Move) (slides bool) {
	slides = true
	for _, m := range moves {
		o := m.Owner.(*owner)
		want(l.T, "the owner is movable, and has that block", o.movable && o.block.Is(m.From), true)
		if m.By != 0 {
			to := m.From.Offset() + m.By
			wide, ok := m.From.Span(m.By)
			want(l.T, "a slide is aligned, and its way is free", ok && m.By%128 == 0, true)
			o.block = wide.Part(to-wide.Offset(), m.From.Size())
		} else {
			if slides = false; m.To.Cost() == 0 {
				m.To = get(l.T, l.Pool, alloc.Request{Size: m.From.Size(), Placement: alloc.Alone, Owner: o})
			}
			want(l.T, "the new block is large enough", m.To.Cost() >= m.From.Size(), true)
			o.block = m.To
			want(l.T, "Free", m.From.Free(), nil)
		}
		for _, other := range l.owners {
			a, b := o.block, other.block
			overlap := a.Mem() == b.Mem() && a.Offset() < b.Offset()+b.Cost() && b.Offset() < a.Offset()+a.Cost()
			want(l.T, "overlap", overlap, other == o)
		}
	}
	return slides
}

func (l *layout) close() {
	want(l.T, "within the budget", l.Stats().Peak <= l.Budget(), true)
	for _, o := range l.owners {
		want(l.T, "Free", o.block.Free(), nil)
	}
	s := l.Stats()
	want(l.T, "blocks and bytes left", [2]int64{s.Blocks, s.InUse}, [2]int64{})
	want(l.T, "Close", l.Close(l.Context()), nil)
	want(l.T, "allocated after Close", l.Stats().Allocated, 0)
}

func TestMovesMakeRoomForABlock(t *testing.T) {
	helped := 0
	for seed := range uint64(300) {
		l := newLayout(t, seed)
		req := alloc.Request{Size: 1 + l.rng.Int64N(1024*kib)}
		for promised, plans := false, 0; ; plans++ {
			b, err := l.Alloc(t.Context(), &req)
			if err == nil {
				want(t, "Free", b.Free(), nil)
				helped += min(plans, 1)
				break
			}
			want(t, "the pool is full", errors.As(err, new(*alloc.FullError)), true)
			want(t, "slides have left no gap, or plans do not end", promised || plans == 8, false)
			scan := l.Scan(alloc.Demand{Block: req})
			if !scan.Scattered() {
				break
			}
			moves := scan.Moves(isMovable)
			if moves == nil {
				break
			}
			promised = l.apply(moves)
		}
		l.close()
	}
	if helped < 25 {
		t.Errorf("moves helped in only %d layouts", helped)
	}
}

func TestMovesMakeRoomForAGrowth(t *testing.T) {
	helped := 0
	for seed := range uint64(300) {
		l := newLayout(t, seed)
		o, more := l.owners[l.rng.IntN(len(l.owners))], 128*(1+l.rng.Int64N(2000))
		g := alloc.Growth{After: more}
		if l.rng.IntN(2) == 0 {
			g = alloc.Growth{Before: more}
		}
		for promised, plans := false, 0; ; plans++ {
			if g.Block = o.block; g.Met() {
				var ok bool
				o.block, ok = o.block.Extend(g.Before, o.block.Cost()+more)
				want(t, "Extend", ok, true)
				helped += min(plans, 1)
				break
			}
			want(t, "slides have left no gap, or plans do not end", promised || plans == 8, false)
			if lack, possible := g.Lack(); lack > 0 || !possible {
				break
			}
			moves := g.Moves(isMovable)
			if moves == nil {
				break
			}
			promised = l.apply(moves)
		}
		l.close()
	}
	if helped < 25 {
		t.Errorf("moves helped in only %d layouts", helped)
	}
}
