package task_test

import (
	"errors"
	"sync"
	"testing"

	"github.com/residency/residency/internal/engine"
	"github.com/residency/residency/internal/observe"

	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/internal/testdev"
	"github.com/residency/residency/task"
)

func TestObserversSeeEachKernelOnce(t *testing.T) {
	const chain = 100
	w := simWorld(t, 2, task.Config{})
	w.lossy = true
	var mu sync.Mutex // guards seen and brief
	var seen []observe.Record
	brief := 0
	observeKernels := func(f func(observe.Record)) (stop func()) {
		return (*engine.Tracker)(w.tr).Observers().Add(func(r observe.Record) {
			mu.Lock()
			defer mu.Unlock()
			if r.Runtime == w.rt {
				f(r)
			}
		})
	}
	stop := observeKernels(func(observe.Record) { brief++ })
	defer observeKernels(func(r observe.Record) { seen = append(seen, r) })()

	x := register(w, make([]uint32, 8))
	gate := w.stall(1, sim.Launch) // so that the chain is launched in batches
	for range chain {
		w.on(1, kernel("check", 1, update(x), word(0)))
	}
	testdev.Must(w.rt.Fetch(w.ctx, x.Read(0, 8)))(t)
	gate.Resume()
	w.wait()
	stop()
	stop()
	w.on(1, kernel("check", 1, update(x), word(1)))
	testdev.Is(t, "the last kernel", w.rt.Wait(w.ctx), errKernel)

	if brief != chain || len(seen) != chain+1 {
		t.Fatalf("the observers saw %d and %d kernels", brief, len(seen))
	}
	for i, r := range seen {
		if r.Kind != observe.Kernel || r.Name != "check" || r.Bytes != 32 || r.Memory != (*engine.Memory)(w.mems[1]).ID() ||
			errors.Is(r.Err, errKernel) != (i == chain) {
			t.Fatalf("record %d is %+v", i, r)
		}
		if i > 0 && r.Start.Before(seen[i-1].Start.Add(seen[i-1].Duration)) {
			t.Fatalf("kernel %d overlaps the one that it follows", i)
		}
	}
}
