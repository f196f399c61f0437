package task

import (
	"context"
)

// A Group is some tasks of a runtime, such as those of one request, with a wait, an error
// and a cancellation of their own. They are ordered among all tasks as usual, but their
// errors do not surface in Runtime.Wait. A group needs no release.
type Group struct {
	rt    *Runtime // immutable
	tally *tally   // immutable

	// Guarded by Runtime.mu.
	unfinished int // tasks
	canceled   bool
}

// NewGroup returns a group with no tasks.
func (rt *Runtime) NewGroup() *Group { return &Group{rt: rt, tally: new(tally)} }

func (g *Group) check(ctx context.Context) error {
	if g == nil {
		return errorf(ErrInvalid, "group is not from NewGroup")
	}
	return g.rt.check(ctx)
}

// Submit is Runtime.Submit for a task of g. After Cancel it gives ErrCanceled.
func (g *Group) Submit(ctx context.Context, t Task) (*Handle, error) {
	if err := g.check(ctx); err != nil {
		return nil, err
	}
	return g.rt.submit(ctx, &t, func(n *node) { n.group = g })
}

// Wait waits until g has no unfinished task, and returns the first error that any of its
// tasks has had. If ctx ends first, the tasks go on and it returns a *tracker.WaitError, which
// names the oldest of them and any lease that holds it up.
func (g *Group) Wait(ctx context.Context) error {
	if err := g.check(ctx); err != nil {
		return err
	}
	g.rt.mu.Lock()
	defer g.rt.mu.Unlock()
	g.rt.decideAllLocked(nil)
	for g.unfinished > 0 {
		emptied := g.rt.emptied.Fired(g)
		g.rt.mu.Unlock()
		err := await(ctx, emptied)
		g.rt.mu.Lock()
		if err != nil {
			return g.rt.waitErrorLocked(g.oldestLocked(), err)
		}
	}
	return g.rt.failures.collectAllLocked(g.tally)
}

func (g *Group) oldestLocked() *node {
	n := g.rt.unfinished.oldest
	for n != nil && (n.group != g || n.handle.State() >= Done) {
		n = n.newer
	}
	return n
}

// Cancel cancels every task of g that is not yet Running, and refuses any more.
func (g *Group) Cancel() {
	if g.check(context.Background()) != nil {
		return
	}
	g.rt.mu.Lock()
	defer g.rt.mu.Unlock()
	g.canceled = true
	g.rt.wakeSubmittersLocked()
	// The newest go first, so that none fails as the dependant of another. Cancelling edits the list.
	var tasks []*Handle
	for n := g.rt.unfinished.newest; n != nil && len(tasks) < g.unfinished; n = n.older {
		if n.group == g && n.handle.node == n && n.handle.State() < Done { // a task with a reduction has two nodes
			tasks = append(tasks, n.handle)
		}
	}
	for _, h := range tasks {
		h.cancelLocked()
	}
}

func (g *Group) taskEndedLocked() {
	g.unfinished--
	if g.unfinished == 0 {
		g.rt.emptied.Fire(g)
	}
}
