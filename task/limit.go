package task

import (
	"slices"

	"github.com/residency/residency/device"
)

// This file keeps the functions that run on the host within Config.Queues. The number of runners does
// not, since a parked task has a goroutine of its own.
//
// A function that calls the tracker may wait for an earlier one, which would never run if those
// that wait had every place and every runner. So meanwhile it lends its place to earlier tasks.

// hostFunctions are the functions of one worker. Runtime.mu guards them.
type hostFunctions struct {
	begun   int
	lenders []int64          // the seqs of those that wait for their turn
	queued  []queuedFunction // those that have yet to begin, oldest first
}

type queuedFunction struct {
	seq   int64
	begin chan struct{}
}

func (f *hostFunctions) lendsTo(seq int64) bool {
	return slices.ContainsFunc(f.lenders, func(lender int64) bool { return seq < lender })
}

// beginFunctionsLocked lets as many queued functions begin as may.
func (w *worker) beginFunctionsLocked() {
	f, limit := &w.functions, w.rt.config.Queues
	for i := 0; i < len(f.queued) && f.begun-len(f.lenders) < limit; {
		if q := f.queued[i]; f.begun < limit || f.lendsTo(q.seq) {
			f.begun, f.queued = f.begun+1, slices.Delete(f.queued, i, i+1)
			close(q.begin)
		} else {
			i++
		}
	}
}

// callWithinLimit calls n's function on this goroutine, once it has a place.
func (w *worker) callWithinLimit(n *node, c *device.Call) error {
	rt, begin, goroutine := w.rt, make(chan struct{}), thisGoroutine()
	rt.mu.Lock()
	rt.callers[goroutine] = n.seq
	w.functions.queued = append(w.functions.queued, queuedFunction{n.seq, begin})
	w.beginFunctionsLocked()
	rt.mu.Unlock()
	<-begin
	defer func() {
		rt.mu.Lock()
		defer rt.mu.Unlock()
		delete(rt.callers, goroutine)
		w.functions.begun--
		w.beginFunctionsLocked()
	}()
	return n.function(c)
}

// lendLocked lends the place of the function with a seq.
func (w *worker) lendLocked(seq int64) {
	w.functions.lenders = append(w.functions.lenders, seq)
	w.beginFunctionsLocked()
	w.startBorrowerLocked()
}

// takeBackLocked undoes lendLocked. It does not wait for the borrower, which may need a mutex that
// the lender holds.
func (w *worker) takeBackLocked(seq int64) {
	i := slices.Index(w.functions.lenders, seq)
	w.functions.lenders = slices.Delete(w.functions.lenders, i, i+1)
}

func (w *worker) startBorrowerLocked() { w.rt.goroutines.Go(func() { w.serve(true) }) }

// pickBorrowerLocked returns a ready task that may borrow a place, or nil.
func (w *worker) pickBorrowerLocked() *node {
	for _, e := range w.ready.free.entries {
		if w.functions.lendsTo(e.seq) {
			return e.node
		}
	}
	return nil
}
