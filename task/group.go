package task

import (
	"cmp"
	"context"
	"maps"
	"slices"
)

// A Group is some tasks of a runtime, such as those of one request, with a wait, an error
// and a cancellation of their own. They are ordered among all tasks as usual, but their
// errors do not surface in Runtime.Wait. A group needs no release.
type Group struct {
	rt    *Runtime // immutable
	tally *tally   // guarded by failures.mu

	// Guarded by Runtime.mu.
	unfinished map[*Handle]struct{}
	firstErr   error
	canceled   bool
}

// NewGroup returns a group with no tasks.
func (rt *Runtime) NewGroup() *Group { return &Group{rt: rt, unfinished: map[*Handle]struct{}{}} }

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
	for len(g.unfinished) > 0 {
		emptied := g.rt.changed.Fired(g)
		g.rt.mu.Unlock()
		err := await(ctx, emptied)
		g.rt.mu.Lock()
		if err != nil {
			return g.rt.waitErrorLocked(oldestLocked(g.nodesLocked), err)
		}
	}
	return g.rt.failures.collectAll(g.firstErr, g)
}

func (g *Group) nodesLocked(yield func(*node) bool) {
	for h := range g.unfinished {
		if !yield(h.node) {
			return
		}
	}
}

// Cancel cancels every task of g that is not yet Running, and refuses any more.
func (g *Group) Cancel() {
	if g.check(context.Background()) != nil {
		return
	}
	g.rt.mu.Lock()
	defer g.rt.mu.Unlock()
	g.canceled = true
	g.rt.changed.Fire(mayEnter{})
	// The newest go first, so that none fails as the dependant of another.
	for _, h := range slices.SortedFunc(maps.Keys(g.unfinished), func(a, b *Handle) int { return cmp.Compare(b.node.seq, a.node.seq) }) {
		h.cancelLocked()
	}
}

func (g *Group) removeLocked(h *Handle) {
	delete(g.unfinished, h)
	if len(g.unfinished) == 0 {
		g.rt.changed.Fire(g)
	}
}
