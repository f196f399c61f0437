package tracker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/hook"
	"github.com/residency/residency/region"
	"github.com/residency/residency/tracker/internal/gate"
	"github.com/residency/residency/tracker/internal/validity"
)

// A record is what the tracker knows of a lease whose end has work to do. A lease that
// ends before its events do is pending: its record keeps the replica, and orders whoever
// comes next, until it settles.
//
// A write changes validity only when it settles, after the leases before it. So the map
// always tells what is really there, and a failure has nothing to undo. Changing it
// early and withdrawing on failure would lose bytes whose source was invalidated on the
// strength of a command that then failed.
type record struct {
	// Set by the time the lease ends, and then immutable.
	g        *grant
	mode     flags
	admitted uint64         // st.serial when it was granted
	job      *job           // that fetches its bytes, if any
	ready    []device.Event // Lease.Events
	ofSet    []device.Event // Leases.Events, if it was released with others
	done     device.Event   // from ReleaseAfter
	taken    *callStack     // in debug mode
	snapshot *uint64        // likewise: the digest of a device read; its job may set it later
	loss     *validity.Loss // of an abort that nobody asked for
	ending   ending
	ofTasks  bool   // a runtime ended it, so done may be a hook.PartialWrite
	place    uint16 // among the parts of its request

	// Guarded by st.mu.
	ended   bool // its lease has
	settled bool
	certain bool      // it will settle whatever the program does next; set as it becomes pending
	seen    bool      // by the ancestry under way
	after   []*record // the pending leases that it conflicted with; nil once settled
	serial  uint64    // from when it became pending
	turn    uint64    // likewise, among all those of its memory
	marker  *marker
	shared  *sharedWrites // set for some writes of a shared buffer
}

// An ending is how a lease ended.
type ending uint8

const (
	commit ending = iota
	cancel
	abort
	discard
	delegated // the record is a proxy for a supervised lease, which has the effect
	joined    // the record is no lease's, and stands for all that it comes after
)

// writes reports whether u may change its bytes.
func (u *record) writes() bool { return u.mode&writes != 0 && u.ending != cancel }

// lockMode returns the mode in which u keeps hits out while it is pending.
func (u *record) lockMode() gate.Mode {
	if u.writes() {
		return gate.Write
	}
	return gate.Read
}

func unsettled(u *record) bool { return !u.settled }

func inDoubt(u *record) bool { return !u.settled && !u.certain }

func oldestFirst(a, b *record) int { return cmp.Compare(a.serial, b.serial) }

// endLease ends a lease that has a record.
func (st *state) endLease(u *record, mode gate.Mode) {
	if st.supervised() {
		st.endSupervised(u, mode)
		return
	}
	g := u.g
	if u.mode&writes != 0 {
		g.mem.checkLost()
	}
	st.mu.Lock()
	defer st.mu.Unlock()
	outcome, finished := outcome{}, u.done == nil
	if finished && len(u.ready) > 0 {
		_ = st.unlocked(func() error {
			outcome, finished = u.poll()
			return nil
		})
		st.settleFinishedLocked(u.after)
		idle := !u.writes() && (u.job == nil || finished)
		finished = idle || finished && !slices.ContainsFunc(u.after, unsettled)
	}
	if !finished || u.writes() && u.ending != commit {
		st.excludeLocked(g.shape, u.lockMode()) // before the lease goes, or a hit could slip in
	}
	g.gate.Leave(mode)
	if finished {
		st.applyLocked(u, outcome)
		return
	}
	st.addPendingLocked(u)
	st.boundPendingLocked()
}

// An outcome is how the events of a lease ended.
type outcome struct{ ready, done error }

// blameSet puts a skipped command down to its set's events, if one of those failed.
func (u *record) blameSet(o *outcome) {
	for i := 0; i < len(u.ofSet) && o.ready == nil && errors.Is(o.done, device.ErrSkipped); i++ {
		_, o.ready = u.ofSet[i].Poll()
	}
}

// skipped reports whether the bytes never became ready, so that nothing ran.
func (u *record) skipped(o outcome) bool {
	return o.ready != nil && (u.done == nil || errors.Is(o.done, device.ErrSkipped))
}

func (u *record) poll() (o outcome, finished bool) {
	if u.done != nil {
		if finished, o.done = u.done.Poll(); !finished {
			return o, false
		}
	}
	for _, ev := range u.ready {
		finished, err := ev.Poll()
		if !finished {
			return o, false
		}
		o.ready = cmp.Or(o.ready, err)
	}
	return o, true
}

// wait returns how u's events ended, or the error of ctx.
func (u *record) wait(ctx context.Context) (o outcome, err error) {
	if u.done != nil {
		if o.done, err = awaitEvent(ctx, u.done); err != nil {
			return o, err
		}
	}
	for _, ev := range u.ready {
		failure, err := awaitEvent(ctx, ev)
		if err != nil {
			return o, err
		}
		o.ready = cmp.Or(o.ready, failure)
	}
	return o, nil
}

// awaitEvent tells the failure of an event from the end of ctx.
func awaitEvent(ctx context.Context, ev device.Event) (failure, cutShort error) {
	if j, ok := ev.(*job); ok { // its Wait would count a wait that is not the user's
		failure = j.await(ctx)
	} else {
		failure = ev.Wait(ctx)
	}
	if failure != nil && ctx.Err() != nil {
		var finished bool
		if finished, failure = ev.Poll(); !finished {
			return nil, ctx.Err()
		}
	}
	return failure, nil
}

// applyLocked gives a lease whose events have ended its effect.
func (st *state) applyLocked(u *record, o outcome) {
	g, r := u.g, u.g.replica
	u.after, g.overwriting = nil, g.overwriting && u.mode != writes
	gone := g.mem.lost.Load()
	spoiled, cause := u.spoiled(o), o.done
	if spoiled != nil {
		o.done = nil // for the other bytes
	}
	switch {
	case !u.writes() || u.ending == delegated:
	case u.ending == abort:
		st.setLocked(g.shape, validity.Lost[*replica](cmp.Or(u.loss, aborted.Loss())))
	case u.ending == discard:
		st.setLocked(g.shape, discarded)
	case u.skipped(o):
	case o.ready != nil || o.done != nil:
		st.setLocked(g.shape, validity.Lost[*replica](writeFailure(cmp.Or(o.done, o.ready))))
	case gone != nil:
		st.setLocked(g.shape, validity.Lost[*replica](gone))
		g.mem.noteDropped(st.buf, &LostError{st.buf.name(), g.shape.Bounds(), gone.Cause})
	case st.onlyInLocked(g.shape, r):
	case u.mode == writes:
		st.setLocked(g.shape, validity.Only(r))
	default:
		// What it read and is now lost was aborted by another lease of its set.
		st.changeLocked(g.shape, func(c validSet) validSet {
			if c.Loss() != nil {
				return c
			}
			return validity.Only(r)
		})
	}
	for _, bytes := range spoiled {
		st.setLocked(region.Contiguous(bytes), validity.Lost[*replica](writeFailure(cause)))
	}
	st.reopenLocked(g)
	st.leaseEndedLocked(g)
}

// spoiled returns the bytes that u loses if those may not be all, and otherwise nil.
func (u *record) spoiled(o outcome) []region.Range {
	if o.done == nil || o.ready != nil || !u.ofTasks {
		return nil
	}
	if partial, ok := u.done.(hook.PartialWrite); ok {
		return partial.Spoiled()
	}
	return nil
}

func writeFailure(cause error) *validity.Loss {
	return &validity.Loss{Cause: fmt.Errorf("a write failed: %w", cause), Accident: true}
}
