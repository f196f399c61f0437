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
// tries every placement without waiting, and then waits on each in turn.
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
	n.placementOn(n.worker).refused = how
	for n.err == nil {
		o := rt.placeAgainLocked(n, how)
		if o == nil {
			break
		}
		var e *builtKernel
		if n.built != nil {
			if e, err = rt.kernelLocked(ctx, o.worker, n.kernel); err != nil {
				o.refused = refusedWait // the task reports the lack of memory, which came first
				continue
			}
		}
		if n.err == nil && !n.siblingOnLocked(o.worker) { // a build drops the lock
			n.moveLocked(o, e)
			n.misses, n.movable, n.phase = true, false, waiting
			n.worker.expectMissLocked()
			rt.advanceLocked(n, rt.now(), nil)
			return true
		}
	}
	return false
}

// placementOn returns nil if n cannot run on w.
func (n *node) placementOn(w *worker) *placement {
	for i := range n.placements {
		if n.placements[i].worker == w {
			return &n.placements[i]
		}
	}
	return nil
}

// placeAgainLocked picks among the placements that have refused n least, and less
// than how. It returns nil if there are none, and fails n if the policy is at fault.
func (rt *Runtime) placeAgainLocked(n *node, how refusal) *placement {
	rt.assertLocked()
	for level := range how {
		among := rt.describeAgainLocked(n, func(o *placement) bool { return o.refused == level && !n.siblingOnLocked(o.worker) })
		if len(among) == 0 {
			continue
		}
		o, err := rt.askPolicyLocked(among, rt.choiceLocked(n, among, true, rt.now()))
		if err != nil {
			rt.blameLocked(n, err)
			return nil
		}
		return o
	}
	return nil
}

// moveLocked places n, which is neither ready nor launched, on o's worker, where its
// kernel is e.
func (n *node) moveLocked(o *placement, e *builtKernel) {
	n.worker.rt.assertLocked()
	stage := n.stage
	n.setStageLocked(noStage)
	n.worker.queued--
	n.worker.need -= n.need
	n.handle.worker.Store(o.worker)
	n.built = e
	n.take(o)
	n.worker.queued++
	n.worker.need += n.need
	n.setStageLocked(stage)
	if n.misses {
		n.worker.expectMissLocked()
	}
	n.relistLocked()
}
