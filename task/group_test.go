package task_test

import (
	"context"
	"testing"
	"time"

	"github.com/residency/residency/internal/testdev"
	"github.com/residency/residency/task"
)

func TestAGroupHasItsOwnWaitErrorAndCancellation(t *testing.T) {
	machine{slowness: oneDevice}.run(t, func(w *world) {
		w.lossy = true
		data := w.blocks(4, 4)
		long, short, broken := w.rt.NewGroup(), w.rt.NewGroup(), w.rt.NewGroup()
		var handles []*task.Handle
		for range 100 {
			handles = append(handles, testdev.Must(long.Submit(w.ctx, lasting("a", 10*ms, update(data[0]))))(w))
		}
		testdev.Must(broken.Submit(w.ctx, kernel("check", 1, update(data[1]), word(1), task.Value(int64(ms)))))(w)
		testdev.Must(short.Submit(w.ctx, lasting("a", 10*ms, update(data[2]))))(w)
		w.submit(lasting("a", 10*ms, update(data[3])))

		began := time.Now()
		testdev.OK(w, short.Wait(w.ctx))
		atMost(w, "the short request", time.Since(began), 10*ms, 5)
		testdev.Is(w, "the long request", long.Wait(w.briefly()), context.DeadlineExceeded)
		long.Cancel()
		for range 2 {
			testdev.Is(w, "the cancelled request", long.Wait(w.ctx), task.ErrCanceled)
			testdev.Is(w, "the broken request", broken.Wait(w.ctx), errKernel)
		}
		_, err := long.Submit(w.ctx, task.Task{})
		testdev.Is(w, "Submit after Cancel", err, task.ErrCanceled)
		w.wait()

		ran := uint32(0)
		for _, h := range handles {
			if h.Err() == nil {
				ran++
			}
		}
		if equal(w, contents(w, data[0]), []uint32{ran}); ran > 8 {
			t.Errorf("%d tasks were past cancelling", ran)
		}
	})
}

func TestAFailureThatLeavesItsGroupSurfacesThereToo(t *testing.T) {
	machine{slowness: oneDevice}.run(t, func(w *world) {
		x := w.blocks(1, 4)[0]
		slow := w.submit(task.Task{After: []*task.Handle{w.submit(lasting("a", time.Second, task.Scratch(4)))}})
		g, other := w.rt.NewGroup(), w.rt.NewGroup()
		writer := lasting("a", ms, update(x))
		writer.After = []*task.Handle{slow}
		testdev.Must(g.Submit(w.ctx, writer))(w)
		testdev.Must(other.Submit(w.ctx, lasting("a", ms, update(x))))(w)
		w.submit(lasting("a", ms, update(x)))
		g.Cancel()
		testdev.Is(w, "its own group, at once", g.Wait(w.briefly()), task.ErrCanceled)
		testdev.Is(w, "another group", other.Wait(w.ctx), task.ErrDependency)
		testdev.Is(w, "the runtime", w.rt.Wait(w.ctx), task.ErrDependency)
	})
}

func TestCancelEndsASubmitThatWaitsAtTheLimit(t *testing.T) {
	machine{slowness: oneDevice, config: task.Config{Limit: 1}}.run(t, func(w *world) {
		w.submit(lasting("a", time.Second, task.Scratch(4)))
		g := w.rt.NewGroup()
		time.AfterFunc(ms, g.Cancel)
		_, err := g.Submit(w.briefly(), task.Task{})
		testdev.Is(w, "Submit", err, task.ErrCanceled)
		testdev.OK(w, g.Wait(w.ctx))
	})
}

func TestBadGroups(t *testing.T) {
	var noRuntime *task.Runtime
	for _, g := range []*task.Group{nil, {}, noRuntime.NewGroup()} {
		_, err := g.Submit(t.Context(), task.Task{})
		testdev.Is(t, "Submit", err, task.ErrInvalid)
		testdev.Is(t, "Wait", g.Wait(t.Context()), task.ErrInvalid)
		g.Cancel()
	}
}
