package tracker

import (
	"context"
	"slices"

	"github.com/residency/residency/internal/certain"
	"github.com/residency/residency/internal/hook"
	"github.com/residency/residency/region"
	"github.com/residency/residency/tracker/internal/gate"
)

// A lease is supervised if its buffer has a guard, or in debug mode. It is never a hit.
// Its end may copy bytes or call the guard, so it cannot be left to whichever request
// settles it next. If its events have not ended, a job waits for them and finishes the
// lease. Meanwhile a proxy record is pending, which only makes later leases wait for
// that job.

func (st *state) supervised() bool { return st.buf.guard() != nil || st.buf.t.debug != nil }

// endSupervised is endLease for a supervised lease.
func (st *state) endSupervised(u *record, mode gate.Mode) {
	g, t := u.g, st.buf.t
	t.debug.forget(u)
	if o, finished := u.poll(); finished && u.done == nil {
		st.finishSupervised(u, o)
		g.leave(mode) // g is always shut, so this wakes the waiters
		return
	}
	j := &job{ended: make(chan struct{})}
	j.Certain = certain.All(u.done) && certain.All(u.ready...)
	proxy := &record{g: g, mode: u.mode, admitted: u.admitted, done: j, ending: delegated}
	if u.ending == cancel {
		proxy.ending = cancel
	}
	st.mu.Lock()
	defer st.mu.Unlock()
	g.gate.Leave(mode)
	proxy.after, u.ended = u.after, true
	t.jobs.Go(func() {
		o, _ := u.wait(context.Background()) // that context never ends
		u.blameSet(&o)
		st.finishSupervised(u, o)
		close(j.ended)
	})
	st.addPendingLocked(proxy)
	st.boundPendingLocked()
}

// finishSupervised applies a supervised lease whose events have ended. On a guarded buffer
// it then brings what was written to the host, and gives up the claim.
//
// The pending leases before u have settled by now: needsJobLocked makes a supervised lease
// wait for them in a job, rather than on its device.
func (st *state) finishSupervised(u *record, o outcome) {
	g, guard := u.g, st.buf.guard()
	g.mem.checkLost()
	if u.snapshot != nil {
		st.checkUnwritten(u)
	}
	st.mu.Lock()
	st.applyLocked(u, o)
	if g.mem.isHost() && u.writes() {
		st.shadow.accept(st.buf, g.shape)
	}
	if guard == nil {
		st.mu.Unlock()
		return
	}
	var current, gone []region.Shape
	for _, s := range u.dueLocked(nil, u.writes() && (u.ending != commit || !u.skipped(o))) {
		current, gone = st.shareWriteLocked(s, current, gone)
	}
	st.mu.Unlock()
	for _, s := range current {
		guard.Wrote(s, false)
	}
	for _, s := range gone {
		guard.Wrote(s, true)
	}
	guard.Unlock(hook.Claim{Bytes: g.shape, Write: u.mode&writes != 0})
}

// needsJobLocked reports whether p is supervised, and needs a job to take its digest or to
// settle the pending leases before it.
func (p *part) needsJobLocked() bool {
	return p.st.supervised() && (p.watchesDevice() || slices.ContainsFunc(p.record.after, unsettled))
}
