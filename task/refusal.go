package task

import (
	"context"
	"errors"

	"github.com/residency/residency/tracker"
)

// A driver refuses memory within the budget when another program has taken it. The
// task then moves to another of its placements. The runtime remembers nothing of that:
// some drivers tell that they have room again only by granting an allocation.

// A refusal is how firmly a driver has refused memory to one task. A task first
// tries every placement without waiting, and then waits on one after another.
type refusal uint8

const (
	notRefused  refusal = iota
	refusedTry          // other leases on the device may have been in the way
	refusedWait         // final
)

// driverRefused reports whether an acquire failed for lack of memory that the
// budget allowed. A driver that allocates at first use says so from the upload.
func driverRefused(err error) bool {
	var full *tracker.OutOfMemoryError
	return errors.Is(err, tracker.ErrOutOfMemory) && !errors.Is(err, tracker.ErrLost) && (!errors.As(err, &full) || full.Err != nil)
}

// moveIfRefused makes n ready on another device if err is a driver's refusal, and
// reports whether it did. After that, n is no longer r's.
func (r *runner) moveIfRefused(ctx context.Context, n *node, err error, how refusal) bool {
	if len(n.placements) < 2 || !driverRefused(err) {
		return false
	}
	r.dropAccesses()
	rt := r.worker.rt
	rt.mu.Lock()
	defer rt.mu.Unlock()
	n.placed.refused = how
	for n.err == nil {
		o := rt.placeAgainLocked(n, how)
		if o == nil {
			break
		}
		if n.kind == kernelKind && n.builtOn(o.worker) == nil {
			rt.mu.Unlock()
			err := o.worker.findKernel(ctx, n.known)
			rt.mu.Lock()
			if err != nil || n.err != nil {
				o.refused = refusedWait // the task reports the lack of memory, which came first
				continue
			}
		}
		at := rt.now()
		n.moveLocked(o)
		n.misses, n.mobility = true, pinned
		n.worker.expectMissLocked()
		n.setPhaseLocked(due, at)
		rt.advanceLocked(n, at, nil)
		return true
	}
	return false
}

// placeAgainLocked picks among the placements that have refused n least, and less
// than how. It returns nil if there are none, and fails n if the policy is at fault.
func (rt *Runtime) placeAgainLocked(n *node, how refusal) *placement {
	for level := range how {
		among := rt.describeAgainLocked(n, func(o *placement) bool { return o.refused == level && !n.siblingOnLocked(o.worker) })
		if len(among) == 0 {
			continue
		}
		o, err := rt.askPolicyLocked(n, among, true, rt.now())
		if err != nil {
			rt.blameLocked(n, err)
			return nil
		}
		return o
	}
	return nil
}
