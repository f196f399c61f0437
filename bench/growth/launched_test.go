package growth

import (
	"slices"
	"testing"
	"testing/synctest"

	"github.com/residency/residency/task"
)

// The later tasks each follow all the earlier ones, which are still on the device's queue. The cost must not be
// the product of their numbers. TestPatterns meets this case only when a goroutine happens to be late.
func TestTasksBehindManyLaunchedOnes(t *testing.T) {
	const parts, readers = 1000, 50 // so few that all can be launched at once
	whole := slices.Repeat([]partsAccess{{0, parts, false}}, readers)
	var touching, apart []partsAccess
	for i := range parts / 2 {
		touching, apart = append(touching, partsAccess{i, i + 1, true}), append(apart, partsAccess{2 * i, 2*i + 1, true})
	}
	for name, accesses := range map[string][]partsAccess{
		"writers that touch behind readers": slices.Concat(whole, touching),
		"writers apart behind readers":      slices.Concat(whole, apart),
		"readers behind writers that touch": slices.Concat(touching, whole),
		"readers behind writers apart":      slices.Concat(apart, whole),
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				r := measure(t, plain, parts, func(w *world, n int) int { return w.launchAllAtOnce(n, accesses) })
				events, each := r.counts[eventsFollowed], r.allocated/int64(r.units)
				if t.Logf("%d events, and %d B for each task", events, each); events > int64(2*r.units) || each > 14*kib && !instrumented {
					t.Errorf("want at most %d events, and 14 KiB", 2*r.units)
				}
			})
		})
	}
}

// launchAllAtOnce runs a task for each access to a resident buffer of n parts. No kernel ends until all are launched.
func (w *world) launchAllAtOnce(n int, accesses []partsAccess) int {
	gpu := w.attach(roomy)
	buf := w.resident(gpu, n*256)
	rt := w.runtime(1 + len(accesses))
	submit := func(accesses ...partsAccess) (last *task.Handle) {
		for _, a := range accesses {
			h, err := rt.Submit(w.ctx, task.Task{Kernel: nothing, Global: [3]int{1}, Args: []task.Arg{task.Data(a.of(buf))}})
			w.check(err)
			last = h
		}
		return last
	}
	submit(accesses[0], accesses[len(accesses)-1]) // only a kernel that has been measured joins a batch
	w.check(rt.Wait(w.ctx))

	all := partsAccess{0, n, true}
	lease := w.acquire(gpu, all.of(buf))
	counterOf(gpu).stallKernels()
	w.start()
	submit(all)     // it waits for the lease, and the others for it, so that they are gathered together
	synctest.Wait() // or it could be in their batch, which would find the lease in its way and fall apart
	last := submit(accesses...)
	lease.Release()
	synctest.Wait()
	if last.State() != task.Running {
		w.tb.Errorf("the last task is %v, want it launched", last.State())
	}
	w.resume()
	w.check(rt.Wait(w.ctx))
	return len(accesses)
}
