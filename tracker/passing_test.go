package tracker_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"testing"
	"testing/synctest"

	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/tracker"
)

// lessee acquires in its own goroutine, and returns once that has gone as far as it can. The function
// returns the leases once they have been granted, and nil before.
func (w *world) lessee(ctx context.Context, m *tracker.Memory, as ...tracker.Access) func() tracker.Leases {
	result := make(chan tracker.Leases, 1)
	go func() {
		ls, err := m.AcquireAll(ctx, as...)
		if err != nil && ctx.Err() == nil {
			w.Error(err)
		}
		result <- ls
	}()
	synctest.Wait()
	var ls tracker.Leases
	return func() tracker.Leases {
		synctest.Wait()
		if len(result) > 0 {
			ls = <-result
		}
		return ls
	}
}

func (w *world) fresh(n int) tracker.Access { return w.register(n).Read(0, n) }

func (w *world) granted(lessee func() tracker.Leases) tracker.Leases {
	w.Helper()
	ls := lessee()
	if ls == nil {
		w.Fatal("the request still waits")
	}
	return ls
}

func (w *world) waits(lessee func() tracker.Leases) {
	w.Helper()
	if lessee() != nil {
		w.Fatal("the request has been granted")
	}
}

func TestSmallRequestsPassAWaitingOne(t *testing.T) {
	for _, unit := range []int64{0, 2 * mib} {
		inBubble(t, sim.Config{Granularity: unit}, mib, func(w *world, m *tracker.Memory) {
			own, hot := w.register(600*kib), w.fresh(kib)
			held := w.acquire(m, own.Read(0, own.Len()))
			w.touch(m, hot)
			waiter := w.lessee(w.ctx, m, w.fresh(600*kib))
			for range 600 { // more than the budget has room for
				w.touch(m, w.fresh(kib))
				w.touch(m, w.fresh(kib).Try())
				w.touch(m, hot)
				w.touch(m, hot.Try())
				ahead := w.fresh(kib)
				w.ok(m.Prefetch(w.ctx, ahead))
				synctest.Wait()
				w.moves(0, 0, func() { w.touch(m, ahead) })
			}
			part := w.acquire(m, own.Read(0, kib)) // which must not keep the large replica
			defer part.Release()
			w.waits(waiter)
			held.Release()
			w.granted(waiter).Release()
		})
	}
}

// Passers of every kind keep their leases, and the waiter is granted all the same.
func TestPassersNeverKeepAWaiterFromItsRoom(t *testing.T) {
	passed := 0
	for seed := range uint64(150) {
		random, unit, budget := rand.New(rand.NewPCG(seed, 0)), []int64{0, 64 * kib, 2 * mib}[seed%3], mib
		inBubble(t, sim.Config{Granularity: unit}, int64(budget), func(w *world, m *tracker.Memory) {
			small := func() tracker.Access { return w.fresh(1 + random.IntN(1<<(10+random.IntN(9)))) }
			var known []tracker.Access
			for range random.IntN(20) {
				known = append(known, small())
				w.touch(m, known[len(known)-1])
			}
			size := budget/4 + random.IntN(budget/2)
			held := w.acquire(m, w.fresh(size))
			need := budget - size + kib + random.IntN(size/2)
			set := []tracker.Access{w.fresh(need)}
			if seed%2 == 0 {
				set = []tracker.Access{w.fresh(need / 3), w.fresh(need / 3), w.fresh(need / 3)}
			}
			waiter := w.lessee(w.ctx, m, set...)
			var kept tracker.Leases
			defer func() { kept.Release() }()
			for range 60 {
				known = append(known, small())
				l, err := m.Acquire(w.ctx, known[random.IntN(len(known))].Try())
				if err != nil {
					w.is(err, tracker.ErrOutOfMemory)
				} else if passed++; random.IntN(2) == 0 {
					kept = append(kept, l)
				} else {
					l.Release()
				}
			}
			held.Release()
			if waiter() == nil {
				t.Errorf("seed %d: %d passers keep %d B from their room", seed, len(kept), need)
				kept.Release()
			}
			waiter().Release()
		})
	}
	if passed < 3000 {
		t.Errorf("only %d passed", passed)
	}
}

func TestQueuedRequestPassesOnceItCan(t *testing.T) {
	for name, passes := range map[string]bool{"a lease in the way has the room": false, "a passer has it": true} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, sim.Config{}, mib, func(w *world, m *tracker.Memory) {
				held := w.acquire(m, w.fresh(600*kib))
				var rest *tracker.Lease
				if !passes {
					rest = w.acquire(m, w.fresh(424*kib))
				}
				waiter := w.lessee(w.ctx, m, w.fresh(600*kib))
				if passes {
					rest = w.acquire(m, w.fresh(424*kib))
				}
				first, second := w.lessee(w.ctx, m, w.fresh(2*kib)), w.lessee(w.ctx, m, w.fresh(kib))
				w.waits(first)
				rest.Release()
				defer w.granted(first).Release()
				defer w.granted(second).Release()
				held.Release()
				w.granted(waiter).Release()
			})
		})
	}
}

func TestPasserFitsBesideAllThatWouldBeGrantedTogether(t *testing.T) {
	for second, room := range map[int]int{400: 24, 600: 424, 1024: 0} {
		t.Run(fmt.Sprint(second), func(t *testing.T) {
			inBubble(t, sim.Config{}, mib, func(w *world, m *tracker.Memory) {
				held := tracker.Leases{w.acquire(m, w.fresh(500*kib)), w.acquire(m, w.fresh(200*kib))}
				waiters := []actor{w.toucher(m, w.fresh(600*kib))}
				synctest.Wait()
				waiters = append(waiters, w.toucher(m, w.fresh(second*kib)))
				synctest.Wait()
				_ = w.refuses(m, w.fresh((room+1)*kib).Try(), tracker.ErrOutOfMemory)
				defer w.acquire(m, w.fresh(min(room, 324)*kib).Try()).Release()
				held.Release()
				w.ok(errors.Join(waiters[0].wait(), waiters[1].wait()))
			})
		})
	}
}

// The other leases last, so the waiter needs the room that the small one keeps taking.
func TestPasserDoesNotTakeTheRoomThatAReleaseHasMade(t *testing.T) {
	inBubble(t, sim.Config{}, mib, func(w *world, m *tracker.Memory) {
		defer w.acquire(m, w.fresh(600*kib)).Release()
		hot := w.fresh(200 * kib)
		held := w.acquire(m, hot)
		waiter := w.lessee(w.ctx, m, w.fresh(300*kib))
		held.Release()
		_ = w.refuses(m, hot.Try(), tracker.ErrOutOfMemory)
		w.granted(waiter).Release()
	})
}

func TestNothingPassesALoweringOfTheBudget(t *testing.T) {
	inBubble(t, sim.Config{}, mib, func(w *world, m *tracker.Memory) {
		held := w.acquire(m, w.fresh(600*kib))
		lower := w.spawn(func() error { return m.SetBudget(w.ctx, 500*kib) })
		synctest.Wait()
		_ = w.refuses(m, w.fresh(kib).Try(), tracker.ErrOutOfMemory)
		held.Release()
		w.ok(lower.wait())
	})
}

func TestSmallRequestPassesAWaitingAllocOrHold(t *testing.T) {
	for name, wait := range map[string]func(*world, *tracker.Memory) error{
		"Alloc": func(w *world, m *tracker.Memory) error {
			b, err := m.Alloc(w.ctx, 600*kib)
			return errors.Join(err, b.Free())
		},
		"Hold": func(w *world, m *tracker.Memory) error {
			h, err := m.Hold(w.ctx, w.fresh(600*kib))
			return errors.Join(err, h.Release(w.ctx))
		},
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, sim.Config{}, mib, func(w *world, m *tracker.Memory) {
				held := w.acquire(m, w.fresh(600*kib))
				waiter := w.spawn(func() error { return wait(w, m) })
				synctest.Wait()
				defer w.acquire(m, w.fresh(kib).Try()).Release()
				held.Release()
				w.ok(waiter.wait())
			})
		})
	}
}

// A request that spun would keep synctest.Wait from returning, here and in the next test.
func TestPasserThatLacksRoomSleeps(t *testing.T) {
	inBubble(t, sim.Config{}, mib, func(w *world, m *tracker.Memory) {
		shared := w.fresh(24 * kib)
		held := tracker.Leases{w.acquire(m, shared), w.acquire(m, w.fresh(1000*kib))}
		waiter := w.lessee(w.ctx, m, w.fresh(600*kib))
		passer := w.lessee(w.ctx, m, shared, w.fresh(kib))
		w.waits(passer)
		held.Release()
		w.granted(waiter).Release()
		w.granted(passer).Release()
	})
}

func TestPasserInTheMiddleOfAWaitersRoomSleeps(t *testing.T) {
	inBubble(t, sim.Config{Granularity: 2 * mib}, 2*mib, func(w *world, m *tracker.Memory) {
		held := w.acquire(m, w.fresh(mib))
		waiter := w.lessee(w.ctx, m, w.fresh(3*mib/2))
		passer := w.lessee(w.ctx, m, w.fresh(400*kib))
		w.waits(passer)
		held.Release()
		w.granted(waiter).Release()
		w.granted(passer).Release()
	})
}
