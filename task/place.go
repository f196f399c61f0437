package task

import (
	"slices"
	"sync/atomic"

	"github.com/residency/residency/task/internal/estimate"
)

// This file asks the policy where a task should go.

// placer is what placing tasks needs. Runtime.mu guards it.
type placer struct {
	rebalancer Rebalancer    // the policy, if it is one; immutable
	landings   atomic.Uint64 // counts the flights that have landed; read without the lock
	estimates  estimate.Model

	// Storage that is kept from one choice to the next.
	among      []*placement
	candidates []Candidate
}

// placeLocked puts n, which is being submitted, on one of its placements. Those were listed, with
// the error unsuitable, when so many flights had landed.
func (rt *Runtime) placeLocked(n *node, unsuitable error, landings uint64, at instant) error {
	if n.siblings != nil {
		n.placements = slices.DeleteFunc(n.placements, func(o placement) bool { return n.siblingOnLocked(o.worker) })
		if len(n.placements) == 0 {
			return n.noPlacement(unsuitable)
		}
	}
	if len(n.placements) > 1 && rt.landings.Load() != landings { // a producer may have left its bytes somewhere meanwhile
		rt.describeAgainLocked(n, anyPlacement)
	}
	switch several := len(n.placements) > 1; {
	case n.runsAnywhere() && several:
		n.mobility = tentative
	case n.kind == kernelKind:
		n.known = rt.kernels.findLocked(n.kernel, len(rt.workers))
		n.load.Timing = rt.estimates.Timing(&n.known.timings, n.global, n.bytes())
		if rt.rebalancer != nil && several {
			n.mobility = tentative
		}
	}
	o := &n.placements[0]
	if len(n.placements) > 1 {
		rt.among = rt.among[:0]
		for i := range n.placements {
			rt.among = append(rt.among, &n.placements[i])
		}
		var err error
		o, err = rt.chooseLocked(n, rt.among, n.mobility == pinned, at)
		if err != nil {
			return err
		}
	}
	n.place(o)
	for i := range n.operands {
		op := &n.operands[i]
		op.noLease = op.noLease || n.evictsOnly(op, o.worker)
	}
	return nil
}

func anyPlacement(*placement) bool { return true }

// chooseLocked returns one of among, which it reorders. See Choice for final.
func (rt *Runtime) chooseLocked(n *node, among []*placement, final bool, at instant) (*placement, error) {
	among = keepWillingLocked(among)
	if n.runsAnywhere() {
		among, final = n.keepNearestLocked(among, rt.choiceLocked(n, among, true, at)), true
		if n.seq == 0 { // a guess, which a policy that counts its calls must not hear of
			among = among[:1]
		}
	}
	c := rt.choiceLocked(n, among, final, at)
	if len(among) == 1 {
		return among[0], nil
	}
	i := rt.config.Policy.Place(c)
	if i < 0 || i >= len(among) {
		return nil, errorf(ErrInvalid, "the policy chose candidate %d of %d", i, len(among))
	}
	return among[i], nil
}

// describeAgainLocked returns the usable placements of n that wanted accepts,
// with what is there now. The result lasts until the next call.
func (rt *Runtime) describeAgainLocked(n *node, wanted func(*placement) bool) []*placement {
	among := rt.among[:0]
	for i := range n.placements {
		if o := &n.placements[i]; wanted(o) && o.describeAgainLocked(n) {
			among = append(among, o)
		}
	}
	rt.among = among
	return among
}

func (o *placement) describeAgainLocked(n *node) (usable bool) {
	w := o.worker
	for i := range n.operands {
		if op := &n.operands[i]; op.buffer != plainSlices {
			d, err := w.memory.Describe(*op.access())
			if err != nil {
				return false
			}
			n.resident[o.resident+i] = d.Resident
		}
	}
	return o.fits() && (w.device == nil || w.device.Err() == nil)
}

// moveLocked places n, which is in the graph and neither ready nor launched, on o's worker.
func (n *node) moveLocked(o *placement) {
	n.endPrefetchLocked()
	n.countOnWorkerLocked(-1)
	n.place(o)
	n.countOnWorkerLocked(1)
	n.handle.worker.Store(o.worker)
	if n.misses && n.worker.device != nil {
		n.worker.expectMissLocked()
	}
	n.relistLocked()
}
