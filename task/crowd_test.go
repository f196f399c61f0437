package task_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/residency/residency/device"
	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/task"
	"github.com/residency/residency/tracker"
)

// Tiny kernels on resident, aligned ranges run in batches, which the other random
// graphs seldom form. Meanwhile other goroutines take leases in their turn, or give up.
func TestRandomTinyKernelsAmongAcquiresEqualSequentialExecution(t *testing.T) {
	for seed := range *seeds {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				c := sim.Config{Timing: &sim.Timing{Kernel: func(string, *device.Call) time.Duration { return 5 * us }}}
				devices := []device.Device{sim.New(c), sim.New(c)}[:1+seed%2]
				g := newGraph(newWorld(t, devices, task.Config{Queues: int(seed % 3)}), seed, true)
				if seed%4 < 2 { // then ranges that touch lie in one replica, and share leases
					for _, b := range g.bufs[:2] {
						g.lease(g.mems[0], b.Read(0, b.Len())).Release()
					}
				}
				var readers sync.WaitGroup
				for i := range uint64(2) {
					readers.Go(func() { g.acquireAtRandom(rand.New(rand.NewPCG(seed, 2+i))) })
				}
				for range 200 {
					g.addTinyKernel()
				}
				readers.Wait()
				g.check()
			})
		})
	}
}

func (g *graph) addTinyKernel() {
	const part = 32 // elements, which is the device's alignment
	rng, id := g.rng, int32(len(g.steps))
	i, n, k := rng.IntN(2), part<<rng.IntN(2), 1+2*rng.IntN(50)
	lo, from := part*rng.IntN(2), part*rng.IntN(2)
	x, v, read := g.model(i, lo, n), g.model(1-i, from, n), task.Data(g.bufs[1-i].Read(from, from+n))
	s := &step{writes: elements(i, lo, n), marks: true, fails: rng.IntN(100) == 0, apply: func() { set(x, k) }}
	t := task.Task{Kernel: g.marking.Kernel("set"), Global: [3]int{n}, Args: []task.Arg{task.Data(g.bufs[i].Write(lo, lo+n)), word(k)}}
	if rng.IntN(2) == 0 {
		s.reads, s.apply = slices.Concat(s.writes, elements(1-i, from, n)), func() { blend(x, v, k) }
		t.Kernel, t.Args = g.marking.Kernel("blend"), []task.Arg{task.Data(g.bufs[i].ReadWrite(lo, lo+n)), read, word(k)}
	}
	if s.fails {
		id = ^id
	}
	t.Args = append(t.Args, task.Value(id))
	if g.add(t, s); rng.IntN(40) == 0 {
		time.Sleep(100 * us)
	}
}

// acquireAtRandom takes exclusive leases, some with a deadline that is too short, and changes nothing.
func (g *graph) acquireAtRandom(rng *rand.Rand) {
	for range 8 {
		time.Sleep(time.Duration(rng.IntN(100)) * us)
		ctx, cancel := context.WithTimeout(g.ctx, time.Duration(rng.IntN(100))*us)
		leases, err := g.rt.Acquire(ctx, g.tr.Host(), g.bufs[rng.IntN(2)].ReadWrite(0, 64))
		leases.Release()
		cancel()
		expected := []error{nil, context.DeadlineExceeded, task.ErrDependency, tracker.ErrLost, sim.ErrInjected}
		if !slices.ContainsFunc(expected, func(e error) bool { return errors.Is(err, e) }) {
			g.Errorf("Acquire: %v", err)
		}
	}
}
