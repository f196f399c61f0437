//go:build selfcheck

package task

import "fmt"

// selfcheck turns on checks that are too slow for every build.
const selfcheck = true

// assertLocked panics if nobody holds rt.mu.
func (rt *Runtime) assertLocked() {
	if rt.mu.TryLock() {
		panic("task: a Locked function was called without Runtime.mu")
	}
}

// assertDrainedLocked panics if a count has outlived the tasks of rt, which has none left.
func (rt *Runtime) assertDrainedLocked() {
	if l := &rt.live; l.growth != 0 || l.onHost != 0 || len(l.buffers) > 0 || len(l.releases.queued)+len(rt.partials[0].queued)+len(rt.partials[1].queued) > 0 {
		panic(fmt.Sprintf("task: no task is left, but the live bytes are %+v", *l))
	}
	for _, w := range rt.workers {
		if w.queued != 0 || w.need != 0 || w.window.flights != 0 || w.window.fetching != 0 || w.window.fetchers != 0 || len(w.releases.queued) > 0 {
			panic(fmt.Sprintf("task: no task is left, but %v counts %d that need %d B, in %+v", w.memory, w.queued, w.need, w.window))
		}
	}
}
