package estimate

import (
	"testing"
	"time"
)

func TestAMeasurementCorrectsTheLoadsOfQueuedTasks(t *testing.T) {
	var m Model
	a, b := m.NewDevice(), m.NewDevice()
	timing := m.Timing(new(Kernel), [3]int{1}, 64)
	tasks := make([]Task, 3)
	for i, d := range []*Device{a, a, b} {
		tasks[i].Timing = timing
		tasks[i].Place(d, 64, 0)
		tasks[i].SetStage(Near)
	}
	want := func(onA, onB time.Duration) {
		t.Helper()
		if gotA, gotB := a.Backlog(Near, 0), b.Backlog(Placed, 0); gotA != onA || gotB != onB {
			t.Fatalf("the backlogs are %v and %v, want %v and %v", gotA, gotB, onA, onB)
		}
	}
	want(2*unknownRun, unknownRun)
	timing.Observe(a, time.Second)
	want(2*time.Second, time.Second) // b has no measurement of its own
	timing.Observe(b, time.Minute)
	want(2*time.Second, time.Minute)
	tasks[1].Place(b, 64, time.Hour)
	want(time.Second, time.Hour+2*time.Minute)
	for i := range tasks {
		tasks[i].SetStage(Idle)
	}
	if a.loads != [stages]Load{} || b.loads != [stages]Load{} {
		t.Errorf("loads are left: %v and %v", a.loads, b.loads)
	}
}
