package task

import (
	"context"
	"errors"
	"slices"

	"github.com/residency/residency/tracker"
)

// A worker refuses a task if anything keeps the task from starting there: the driver has no memory,
// an upload fails, the device is lost. The task then goes back to the graph, and when it is ready
// again it is diverted to the placement that has refused it least. It fails once all have.
//
// A device that refuses one task after another is avoided, by new tasks and by those queued there.
// Only a task can tell that it works again, so that lasts for a pause, which doubles with each refusal.

// A refusal is how firmly a worker has refused one task. A task first tries every placement without
// waiting, and then waits on one after another.
type refusal uint8

const (
	notRefused refusal = iota
	refusedTry         // it would have had to wait for room
	refusedForGood
)

// maxPause is how many tasks may end before an avoided device is tried again. With no limit, a
// device that failed for long would stay idle for as long again (TestADeviceThatKeepsRefusingIsAvoidedUntilItWorks).
const maxPause = 32

// health is a worker's recent refusals. Runtime.mu guards it.
type health struct {
	pause      int64 // zero once a task has run there
	avoidUntil int64 // of Runtime.ended
}

func (w *worker) avoidedLocked() bool { return w.rt.ended < w.health.avoidUntil }

// refuseLocked notes that n's worker has refused it with err, and reports whether n has another
// placement that is worth a try.
func (n *node) refuseLocked(how refusal, err error) bool {
	if len(n.placements) < 2 || n.err != nil || n.placed.refused >= how {
		return false
	}
	n.placed.refused, n.refusal = how, err
	if h, rt := &n.worker.health, n.worker.rt; n.worker.device != nil && !isFaultOfData(err) {
		pause := h.pause // so one refusal alone has no effect
		if errors.Is(err, tracker.ErrOutOfMemory) {
			pause = min(pause, int64(rt.tasks)) // memory comes and goes, and asking for it is cheap
		}
		h.avoidUntil, h.pause = rt.ended+pause, min(2*h.pause+2, maxPause)
	}
	return slices.ContainsFunc(n.placements, func(o placement) bool { return o.refused < how })
}

// isFaultOfData reports whether err is of a task's own bytes, and so says nothing of its device. A
// device that is lost or detached needs no avoiding, since it suits no task.
func isFaultOfData(err error) bool {
	var file *tracker.FileError
	return errors.Is(err, tracker.ErrLost) || errors.Is(err, tracker.ErrClosed) || errors.As(err, &file)
}

// driverRefused reports whether an acquire failed for lack of memory that the
// budget allowed. A driver that allocates at first use says so from the upload.
func driverRefused(err error) bool {
	var full *tracker.OutOfMemoryError
	return errors.Is(err, tracker.ErrOutOfMemory) && !errors.Is(err, tracker.ErrLost) && (!errors.As(err, &full) || full.Err != nil)
}

// triesElsewhere reports whether n, whose Try failed with err, should try another placement before it
// waits. It should not if its own worker's flights are about to make the room.
func (n *node) triesElsewhere(err error) bool {
	w := n.worker
	if len(n.placements) < 2 || !errors.Is(err, tracker.ErrOutOfMemory) {
		return false
	}
	w.rt.mu.Lock()
	defer w.rt.mu.Unlock()
	return (driverRefused(err) || w.leasing.Load() == 0) && n.refuseLocked(refusedTry, err)
}

// reluctanceLocked orders the placements of a task, lowest first.
func (o *placement) reluctanceLocked() int {
	if o.worker.avoidedLocked() {
		return 2*int(o.refused) + 1
	}
	return 2 * int(o.refused)
}

// keepWillingLocked drops all but the least reluctant of among.
func keepWillingLocked(among []*placement) []*placement {
	least := among[0].reluctanceLocked()
	for _, o := range among {
		least = min(least, o.reluctanceLocked())
	}
	return slices.DeleteFunc(among, func(o *placement) bool { return o.reluctanceLocked() > least })
}

// divertLocked takes n, which is ready, away from its worker if another is less reluctant. It reports
// whether n has left the ready tasks. See advanceLocked for self.
func (n *node) divertLocked(at instant, self *worker) bool {
	if len(n.placements) < 2 || n.placed.reluctanceLocked() == 0 {
		return false
	}
	rt := n.worker.rt
	o, err := n.diversionLocked(at)
	switch {
	case err != nil:
		rt.blameLocked(n, err)
	case o == nil && n.placed.refused == refusedForGood:
		n.setPhaseLocked(taken, at)
		rt.landLocked(n, n.refusal, at, self)
	case o == nil || o == n.placed:
		return false
	case n.kind == kernelKind && n.builtOn(o.worker) == nil:
		n.buildElsewhereLocked(o, at)
	default:
		n.setPhaseLocked(due, at)
		n.moveLocked(o)
		rt.advanceLocked(n, at, self)
	}
	return true
}

// diversionLocked returns the placement that n should try next, or nil if none is left.
func (n *node) diversionLocked(at instant) (*placement, error) {
	rt := n.worker.rt
	among := rt.describeAgainLocked(n, func(o *placement) bool {
		misreads := n.kind == kernelKind && n.builtOn(o.worker) != nil && !n.canRunOnLocked(o.worker)
		return o.refused != refusedForGood && !misreads && !n.siblingOnLocked(o.worker)
	})
	if len(among) == 0 {
		return nil, nil
	}
	if among = keepWillingLocked(among); slices.Contains(among, n.placed) {
		return n.placed, nil
	}
	return rt.chooseLocked(n, among, true, at)
}

// buildElsewhereLocked parks n while its kernel is built for o, and then has it diverted again.
func (n *node) buildElsewhereLocked(o *placement, at instant) {
	rt := n.worker.rt
	ctx, cancel := context.WithCancel(context.Background())
	n.interrupt = cancel
	n.setPhaseLocked(taken, at)
	n.setPhaseLocked(parked, at)
	rt.goroutines.Go(func() {
		defer cancel()
		err := o.worker.findKernel(ctx, n.known)
		rt.mu.Lock()
		defer rt.mu.Unlock()
		if err != nil {
			o.refused = refusedForGood // the task reports the refusal that came first
		}
		rt.landLocked(n, errAgain, rt.now(), nil)
	})
}
