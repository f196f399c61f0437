package task

import (
	"slices"

	"github.com/residency/residency/device"
)

// This file keeps the functions that run on the host within Config.Queues. The number of runners does
// not, since a task that has waited for its leases has a goroutine of its own.
//
// A function that calls the tracker may wait for an earlier one, which would never run if those
// that wait had every place and every runner. So meanwhile it lends its place to earlier tasks.

// hostCalls are the functions of one worker. Runtime.mu guards them.
type hostCalls struct {
	begun   int
	lenders []int64      // the seqs of those that wait for their turn
	queued  []queuedCall // those that have yet to begin, oldest first
}

type queuedCall struct {
	seq   int64
	begin chan struct{}
}

func (c *hostCalls) lendsTo(seq int64) bool {
	return slices.ContainsFunc(c.lenders, func(lender int64) bool { return seq < lender })
}

// beginCallsLocked lets as many queued functions begin as may.
func (w *worker) beginCallsLocked() {
	c, limit := &w.calls, w.rt.config.Queues
	for i := 0; i < len(c.queued) && c.begun-len(c.lenders) < limit; {
		if q := c.queued[i]; c.begun < limit || c.lendsTo(q.seq) {
			c.begun, c.queued = c.begun+1, slices.Delete(c.queued, i, i+1)
			close(q.begin)
		} else {
			i++
		}
	}
}

// callWithinLimit calls n's function once it has a place.
func (w *worker) callWithinLimit(n *node, c *device.Call) error {
	rt, begin := w.rt, make(chan struct{})
	rt.mu.Lock()
	w.calls.queued = append(w.calls.queued, queuedCall{n.seq, begin})
	w.beginCallsLocked()
	rt.mu.Unlock()
	<-begin
	defer func() {
		rt.mu.Lock()
		defer rt.mu.Unlock()
		w.calls.begun--
		w.beginCallsLocked()
	}()
	return callSafely(func() error {
		defer rt.hostFuncs().callers.enter(n.seq)()
		return n.host(c)
	})
}

// lendLocked lends the place of the function with a seq, until takeBackLocked is called. That does
// not wait for the borrower, which may need a mutex that the lender holds.
func (w *worker) lendLocked(seq int64) (takeBackLocked func()) {
	c := &w.calls
	c.lenders = append(c.lenders, seq)
	w.beginCallsLocked()
	w.rt.goroutines.Go((&runner{worker: w}).serveBorrowers)
	return func() {
		i := slices.Index(c.lenders, seq)
		c.lenders = slices.Delete(c.lenders, i, i+1)
	}
}

// serveBorrowers is serve for as long as some ready task may borrow a place.
func (r *runner) serveBorrowers() {
	w := r.worker
	w.rt.mu.Lock()
	defer w.rt.mu.Unlock()
	for at := w.rt.now(); ; {
		var n *node
		for _, e := range w.free.entries {
			if w.calls.lendsTo(e.node.seq) {
				n = e.node
				break
			}
		}
		if n == nil {
			w.wakeRunnerLocked() // for the tasks that r has made ready
			return
		}
		if w.takeLocked(n, at) {
			at = r.startLocked(n, at)
		}
	}
}
