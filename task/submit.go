package task

import (
	"cmp"
	"context"
	"slices"

	"github.com/residency/residency/tracker"
)

// Submit checks t, places it and queues it. It waits, as long as ctx lasts, while
// the runtime is at its limit and while the program is built for the chosen device,
// or under a Rebalancer for all that suit the task.
// The task does not depend on ctx afterwards. After an error nothing was queued.
func (rt *Runtime) Submit(ctx context.Context, t Task) (*Handle, error) {
	return rt.submit(ctx, &t, nil)
}

// submit is Submit for a task whose node prepare, unless it is nil, has more to say about.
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
	n := nodes.Get().(*node)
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

// queue places n, which is a copy of t, and adds it to the graph.
func (rt *Runtime) queue(ctx context.Context, t *Task, n *node) (*Handle, error) {
	var combiner *node
	if n.copiesBack {
		var err error
		if combiner, err = rt.combinerOf(n); err != nil {
			return nil, err
		}
	}
	landings := rt.landings.Load()
	reason := rt.listPlacements(t, n)
	noPlacement := func() error { return cmp.Or(reason, errorf(ErrNoDevice, "kernel %q", t.Kernel.name)) }
	if len(n.placements) == 0 {
		return nil, noPlacement()
	}
	if n.hasLayout && n.host != nil {
		if err := n.checkStrides(rt.tracker); err != nil {
			return nil, err
		}
	}
	h := &Handle{node: n}
	h.entered[Waiting] = rt.now()

	rt.mu.Lock()
	defer rt.mu.Unlock()
	if err := rt.awaitLimitLocked(ctx, n); err != nil {
		return nil, err
	}
	if n.siblings != nil {
		if n.placements = slices.DeleteFunc(n.placements, func(o placement) bool { return n.siblingOnLocked(o.worker) }); len(n.placements) == 0 {
			return nil, noPlacement()
		}
	}
	if len(n.placements) > 1 && rt.landings.Load() != landings { // a producer may have left its bytes somewhere meanwhile
		rt.describeAgainLocked(n, func(*placement) bool { return true })
	}
	if err := rt.placeLocked(n, h.entered[Waiting]); err != nil {
		return nil, err
	}
	if t.Kernel.program != nil {
		if err := rt.findKernelLocked(ctx, n); err != nil {
			return nil, err
		}
	}
	n.handle = h
	h.worker.Store(n.worker)
	if n.siblings != nil {
		*n.siblings = append(*n.siblings, h)
	}
	if n.group != nil {
		n.group.unfinished[h] = struct{}{}
	}
	if combiner != nil {
		rt.addWithCombinerLocked(n, combiner, t.After)
	} else {
		rt.addLocked(n, t.After)
		rt.startLocked(n)
	}
	return h, nil
}

// findKernelLocked sets n.built. It unlocks rt.mu while it waits for a build.
func (rt *Runtime) findKernelLocked(ctx context.Context, n *node) (err error) {
	known := &n.timing.on[n.worker.index]
	if n.built = known.built; n.built != nil && n.built.admit(n) == nil && (!n.movable || n.timing.sought == len(rt.devices())) {
		return nil
	}
	if n.movable {
		if err := rt.buildEverywhereLocked(ctx, n); err != nil {
			return err
		}
		if err := rt.awaitLimitLocked(ctx, n); err != nil {
			return err
		}
	}
	if n.built, err = rt.kernelLocked(ctx, n.worker, n.kernel); err != nil {
		return err
	}
	known.built = n.built
	if err := n.built.admit(n); err != nil {
		return err
	}
	return rt.awaitLimitLocked(ctx, n) // again, as a build drops the lock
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
		case a.kind == strideArg || a.kind == originArg:
			if a.dim < 0 || a.n < 0 || a.n >= int64(len(t.Args)) || t.Args[a.n].kind != dataArg {
				return errorf(ErrInvalid, "argument %d asks for the layout of no Data", i)
			}
		}
	}
	return nil
}
