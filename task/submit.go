package task

import (
	"context"

	"github.com/residency/residency/tracker"
)

// Submit checks t, places it and queues it. It waits, as long as ctx lasts, while
// the runtime is at its limit and while the program is built for the chosen device,
// or under a Rebalancer for all that suit the task.
// The task does not depend on ctx afterwards. After an error nothing was queued.
func (rt *Runtime) Submit(ctx context.Context, t Task) (*Handle, error) {
	return rt.submit(ctx, &t, nil)
}

// submit is Submit. Unless prepare is nil, it is called to set what a Task cannot say.
func (rt *Runtime) submit(ctx context.Context, t *Task, prepare func(*node)) (*Handle, error) {
	if err := rt.check(ctx); err != nil {
		return nil, err
	}
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	if err := rt.checkTask(t); err != nil {
		return nil, err
	}
	n := newNode()
	err := n.copyFrom(t, rt.tracker)
	if err == nil && prepare != nil {
		prepare(n)
	}
	var h *Handle
	if err == nil {
		h, err = rt.queue(ctx, t, n)
	}
	if err != nil {
		n.recycle()
	}
	return h, err
}

// wakeSubmittersLocked makes those that wait at the limit look again.
func (rt *Runtime) wakeSubmittersLocked() {
	if rt.mayEnter != nil {
		close(rt.mayEnter)
		rt.mayEnter = nil
	}
}

// queue places n, which is a copy of t, and adds it to the graph.
func (rt *Runtime) queue(ctx context.Context, t *Task, n *node) (*Handle, error) {
	combiner, err := rt.combinerOf(n)
	if err != nil {
		return nil, err
	}
	landings := rt.landings.Load()
	unsuitable := rt.listPlacements(t, n)
	if len(n.placements) == 0 {
		return nil, n.noPlacement(unsuitable)
	}
	if err := n.checkStrides(); err != nil {
		return nil, err
	}
	h := &Handle{node: n}
	h.entered[Waiting] = rt.now()

	rt.mu.Lock()
	defer rt.mu.Unlock()
	for err == nil { // after each wait, everything has to be checked again
		switch {
		case rt.openErrLocked() != nil:
			err = rt.openErrLocked()
		case n.group != nil && n.group.canceled:
			err = errorf(ErrCanceled, "group")
		case rt.tasks >= rt.config.Limit && rt.destinations.timer != nil:
			rt.decideAllLocked(nil)
		case rt.tasks >= rt.config.Limit && n.kind != unregisterKind:
			if rt.mayEnter == nil {
				rt.mayEnter = make(chan struct{})
			}
			changed := rt.mayEnter
			rt.mu.Unlock()
			err = await(ctx, changed)
			rt.mu.Lock()
			if err != nil {
				err = rt.waitErrorLocked(rt.unfinished.oldest, err)
			}
		case n.worker == nil:
			err = rt.placeLocked(n, unsuitable, landings, h.entered[Waiting])
		case n.needsBuildLocked():
			rt.destinations.building++
			rt.mu.Unlock()
			err = n.awaitBuilds(ctx)
			rt.mu.Lock()
			rt.destinations.building--
			if err != nil && ctx.Err() == nil && !isFaultOfProgram(err) && n.refuseLocked(refusedForGood, err) {
				n.worker, err = nil, nil // so that it is placed again
			}
		default:
			return rt.enterLocked(h, combiner, t.After)
		}
	}
	return nil, err
}

// enterLocked adds the task of h, which is placed and built, to the graph.
func (rt *Runtime) enterLocked(h *Handle, combiner *node, after []*Handle) (*Handle, error) {
	n := h.node
	if n.kind == kernelKind {
		if err := n.builtOn(n.worker).admit(n); err != nil {
			return nil, err
		}
	}
	n.handle = h
	h.worker.Store(n.worker)
	if n.siblings != nil {
		*n.siblings = append(*n.siblings, h)
	}
	if n.group != nil {
		n.group.unfinished++
	}
	if combiner != nil {
		rt.addWithCombinerLocked(n, combiner, after)
	} else {
		rt.addLocked(n, after)
		rt.beginLocked(n)
	}
	return h, nil
}

func (rt *Runtime) checkTask(t *Task) error {
	if t.Host != nil && t.Kernel != (Kernel{}) {
		return errorf(ErrInvalid, "a task has both Host and Kernel")
	}
	hasCode := t.Kernel.program != nil || t.Host != nil
	if !hasCode && (t.Kernel.name != "" || t.Global != [3]int{} || t.Local != [3]int{} || t.Offset != [3]int{}) {
		return errorf(ErrNoKernel, "no program")
	}
	if p := t.Kernel.program; p != nil && p.languages == 0 && len(p.source.Native) > 0 && p.source.Native[t.Kernel.name] == nil {
		return errorf(ErrNoKernel, "kernel %q", t.Kernel.name)
	}
	if len(t.Args) > tracker.MaxSet {
		return errorf(ErrInvalid, "%d arguments", len(t.Args))
	}
	for i, h := range t.After {
		if !h.valid() || h.runtime() != rt {
			return errorf(ErrInvalid, "After[%d] is not a task of this runtime", i)
		}
	}
	return t.checkArgs(hasCode)
}

func (t *Task) checkArgs(hasCode bool) error {
	for i := range t.Args {
		switch a := &t.Args[i]; {
		case a.kind == 0:
			return errorf(ErrInvalid, "argument %d is the zero Arg", i)
		case a.kind == badTypeArg:
			return errorf(tracker.ErrType, "argument %d: %s has pointers or no size", i, a.host)
		case a.kind != dataArg && !hasCode:
			return errorf(ErrNoKernel, "argument %d needs a kernel", i)
		case (a.kind == localArg || a.kind == scratchArg) && a.n <= 0:
			return errorf(ErrInvalid, "argument %d has no size", i)
		case a.kind == localArg && t.Host != nil:
			return errorf(ErrInvalid, "argument %d is local memory, which the host lacks", i)
		case a.kind == reduceArg && a.reduction == nil:
			return errorf(ErrInvalid, "argument %d has no function that combines", i)
		case a.kind == slotsArg && (a.dim < 0 || int(a.dim) >= len(t.Args) || !t.Args[a.dim].ofRows()):
			return errorf(ErrInvalid, "argument %d asks for the slots of no Data of rows", i)
		case a.kind == strideArg || a.kind == originArg:
			if a.dim < 0 || a.n < 0 || a.n >= int64(len(t.Args)) || t.Args[a.n].kind != dataArg {
				return errorf(ErrInvalid, "argument %d asks for the layout of no Data", i)
			}
		}
	}
	return nil
}
