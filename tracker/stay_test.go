package tracker_test

import (
	"fmt"
	"testing"

	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/tracker"
)

// What fits stays: replicas move within the device before any is evicted.

// A growing is some buffers that each grow by steps, until together they take a part of the budget.
type growing struct {
	budget, unit   int64
	buffers, steps int
	part           float64
	spare          int    // how many times their final size they have
	how            string // "in turn", "as a set" or "one after another"
}

func (g growing) run(w *world) {
	m, bufs := w.d[0], make([]*buffer, g.buffers)
	step := int(float64(g.budget)*g.part) / g.buffers / g.steps &^ 127
	for i := range bufs {
		bufs[i] = w.allocate(g.spare * g.steps * step)
	}
	grow := func(n int, bufs ...*buffer) {
		var set []tracker.Access
		for _, b := range bufs {
			set = append(set, b.ReadWrite(0, n*step))
		}
		ls, err := m.AcquireAll(w.ctx, set...)
		w.ok(err)
		defer ls.Release()
		for i, b := range bufs {
			end := b.want[n*step-64 : n*step]
			copy(end, repeat(byte(n+i), 64))
			w.poke(m, b, ls[i], int64(n*step-64), end)
		}
	}
	for i := range g.steps * g.buffers {
		switch {
		case g.how == "in turn":
			grow(1+i/g.buffers, bufs[i%g.buffers])
		case g.how == "one after another":
			grow(1+i%g.steps, bufs[i/g.steps])
		case i < g.steps:
			grow(1+i, bufs...)
		}
	}
	s := m.Stats()
	w.Logf("%d B up, %d down, and %.1f times their size within the device", s.Uploaded, s.Downloaded, float64(s.Local)/float64(g.buffers*g.steps*step))
	for _, b := range bufs {
		w.read(w.h, b, 0, g.steps*step)
	}
	if s.Uploaded+s.Downloaded > 0 || s.Local > 20*g.budget {
		w.Fail()
	}
}

func TestBuffersThatGrowTogetherStayOnTheDevice(t *testing.T) {
	for _, how := range []string{"in turn", "as a set", "one after another"} {
		for _, g := range []growing{
			{16 * mib, 0, 16, 64, 0.8, 1, how}, {64 * mib, 2 * mib, 16, 50, 0.8, 1, how}, {16 * mib, 64 * kib, 16, 200, 0.8, 4, how},
			{8 * mib, 0, 3, 100, 0.9, 2, how}, {8 * mib, 0, 160, 20, 0.8, 1, how}, {32 * mib, 2 * mib, 5, 30, 0.8, 2, how}, {8 * mib, 0, 16, 7, 0.8, 1, how},
		} {
			t.Run(fmt.Sprint(g), func(t *testing.T) {
				g.run(simWorldOf(t, 1, sim.Config{Align: 128, Granularity: g.unit}, tracker.Budget(g.budget)))
			})
		}
	}
}

func TestFreeRoomInPiecesServesALargeRange(t *testing.T) {
	for _, c := range []struct{ unit, small int }{{0, kib}, {0, 48 * kib}, {64 * kib, 4 * kib}, {64 * kib, 100 * kib}, {2 * mib, 100 * kib}} {
		t.Run(fmt.Sprint(c), func(t *testing.T) {
			w := simWorldOf(t, 1, sim.Config{Align: 128, Granularity: int64(c.unit)}, tracker.Budget(8*mib))
			m, bufs := w.d[0], make([]*buffer, 7*mib/c.small)
			for i := range bufs {
				bufs[i] = w.register(c.small)
				w.write(m, bufs[i], 0, c.small, byte(i))
			}
			for i := 0; i < len(bufs); i += 2 {
				w.ok(bufs[i].Unregister(w.ctx))
			}
			w.moves(3*mib, 0, func() {
				w.read(m, w.register(3*mib), 0, 3*mib)
				for i := 1; i < len(bufs); i += 2 {
					w.read(m, bufs[i], 0, c.small)
				}
			})
		})
	}
}

// A slide over itself that fails half way leaves part of a replica at each place.
func TestAMoveThatFailsLosesNothing(t *testing.T) {
	for skip, fired := 0, true; fired; skip++ {
		for _, failures := range []int{1, 50} {
			w := simWorldOf(t, 1, sim.Config{Align: 128}, tracker.Budget(256*kib))
			m, bufs := w.d[0], []*buffer{w.register(80 * kib), w.register(80 * kib), w.register(80 * kib)}
			hasFired := w.sims[0].Fail(sim.Fault{Ops: sim.Local, Skip: skip, Late: true})
			for range failures - 1 {
				w.sims[0].Fail(sim.Fault{Ops: sim.Local, Skip: skip, Late: true})
			}
			for n := 8 * kib; n <= 80*kib; n += 8 * kib {
				for _, b := range bufs {
					if l, err := m.Acquire(w.ctx, b.ReadWrite(0, n)); err == nil {
						w.same(w.peek(m, b, l, 0, int64(n)), b.want[:n])
						w.store(m, b, l, 0, n, byte(n/kib))
						l.Release()
					} else {
						w.is(err, sim.ErrInjected)
					}
				}
			}
			fired = hasFired()
			w.sims[0].Heal()
			for _, b := range bufs {
				w.read(w.h, b, 0, b.Len())
			}
		}
	}
}

// One of the set grows in place, then moves for another, and then the acquire fails.
func TestAFailedSetTakesBackNoGrowthOfAReplicaThatHasMoved(t *testing.T) {
	const steps = 10
	for _, n := range []int{3, 5, 8} {
		for failing := 2; failing <= steps; failing++ {
			w := simWorldOf(t, 1, sim.Config{Align: 128}, tracker.Budget(512*kib))
			m, bufs, step := w.d[0], make([]*buffer, n), 440*kib/n/steps&^127
			for i := range bufs {
				bufs[i] = w.register(steps * step)
			}
			for hi := step; hi <= steps*step; hi += step {
				var set []tracker.Access
				for _, b := range bufs {
					set = append(set, b.ReadWrite(0, hi))
				}
				if hi == failing*step {
					w.sims[0].Fail(sim.Fault{Ops: sim.Upload})
					w.is(w.toucher(m, set...).wait(), sim.ErrInjected)
				}
				ls, err := m.AcquireAll(w.ctx, set...)
				w.ok(err)
				for i, b := range bufs {
					w.same(w.peek(m, b, ls[i], 0, int64(hi)), b.want[:hi])
					w.store(m, b, ls[i], 0, hi, byte(hi/step+i))
				}
				ls.Release()
			}
		}
	}
}
