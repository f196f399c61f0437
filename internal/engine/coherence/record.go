package coherence

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/engine/fault"
	"github.com/residency/residency/internal/engine/gate"
	"github.com/residency/residency/internal/engine/validity"
	"github.com/residency/residency/region"
)

// A Record is what is known of a lease whose end has work to do. It goes through these states:
//
//	held     the user has the lease
//	pending  the lease has ended, but its events have not; the record keeps the replica, and orders whoever comes next
//	settled  its events have been seen to end, and it has had its effect
//
// A lease whose events have ended skips the second.
//
// A write changes validity only when it settles, after the leases before it. So the map
// always tells what is really there, and a failure has nothing to undo. Changing it
// early and withdrawing on failure would lose bytes whose source was invalidated on the
// strength of a command that then failed.
type Record struct {
	// Immutable once the lease is granted. Its job may read these, and no others, while the user ends it.
	Ready    []device.Event // Lease.Events
	g        *Grant
	admitted uint64 // st.serial when it was granted
	mode     Flags
	rank     uint16 // among the parts of its request
	inJob    bool   // a job fetches its bytes
	joined   bool   // the record is no lease's, and stands for all that it comes after

	// Set by the time the lease ends, and then immutable.
	ending Ending
	Blamed []device.Event // see Lease.Blame
	Done   device.Event   // from ReleaseAfter
	loss   *validity.Loss // of an abort that nobody asked for

	cancelled atomic.Bool // its lease has ended with Cancel; see Interest

	// Guarded by st.mu.
	ended   bool // its lease has
	settled bool
	certain bool      // it will settle whatever the program does next; set as it becomes pending
	seen    bool      // by the Ancestry under way
	after   []*Record // the pending leases that it conflicted with; nil once settled
	serial  uint64    // from when it became pending
	seq     uint64    // likewise, among all those of its memory
	marker  *marker
	shared  *sharedWrites // set for some writes of a shared buffer
}

// An Ending is how a lease ended.
type Ending uint8

// Package tracker describes the first four.
const (
	Commit Ending = iota
	Cancel
	Abort
	Discard
	delegated // the record is a proxy for a supervised lease, which has the effect
)

// Grant returns the lease's grant, or nil if u stands for many leases.
func (u *Record) Grant() *Grant {
	if u.joined {
		return nil
	}
	return u.g
}

// MayWrite reports whether u's access was a write.
func (u *Record) MayWrite() bool { return u.mode&Writes != 0 }

// writes reports whether u may change its bytes.
func (u *Record) writes() bool { return u.MayWrite() && u.ending != Cancel }

// lockMode returns the mode in which u keeps hits out while it is pending.
func (u *Record) lockMode() gate.Mode {
	if u.writes() {
		return gate.Write
	}
	return gate.Read
}

func unsettled(u *Record) bool { return !u.settled }

func inDoubt(u *Record) bool { return !u.settled && !u.certain }

func oldestFirst(a, b *Record) int { return cmp.Compare(a.serial, b.serial) }

// An Outcome is how the events of a lease ended.
type Outcome struct {
	Ready, Done error
	Spoiled     []region.Range // unless it is nil, the only bytes that a failure of Done loses
}

// skipped reports whether the bytes never became ready, so that nothing ran.
func (u *Record) skipped(o Outcome) bool {
	return o.Ready != nil && (u.Done == nil || errors.Is(o.Done, device.ErrSkipped))
}

// EndLease ends the lease of u. Unless o is nil, its events have been seen to end so. Otherwise the
// lease may become pending, and then the caller has chores.
func (st *State) EndLease(u *Record, o *Outcome) (c Chores) {
	st.mu.Lock()
	defer st.mu.Unlock()
	finished := u.Done == nil
	if finished && len(u.Ready) > 0 {
		unused := !u.writes() && (!u.inJob || o != nil)
		finished = unused || o != nil && !slices.ContainsFunc(u.after, unsettled)
	}
	if !finished || u.writes() && u.ending != Commit {
		st.excludeLocked(u.g.shape, u.lockMode()) // before the lease goes, or a hit could slip in
	}
	u.g.gate.Leave(u.mode.mode())
	switch {
	case !finished:
		st.addPendingLocked(u)
		return st.choresLocked()
	case o != nil:
		st.applyLocked(u, *o)
	default:
		st.applyLocked(u, Outcome{})
	}
	return c
}

// applyLocked gives a lease whose events have ended its effect.
func (st *State) applyLocked(u *Record, o Outcome) {
	g, r := u.g, u.g.replica
	u.after, g.overwriting = nil, g.overwriting && u.mode != Writes
	gone, failure := g.mem.lost.Load(), o.Done
	if o.Spoiled != nil {
		o.Done = nil // for the other bytes
	}
	switch {
	case !u.writes() || u.ending == delegated:
	case u.ending == Abort:
		st.setLocked(g.shape, validity.Lost[*Replica](cmp.Or(u.loss, aborted.Loss())))
	case u.ending == Discard:
		st.setLocked(g.shape, discarded)
	case u.skipped(o):
	case o.Ready != nil || o.Done != nil:
		st.setLocked(g.shape, validity.Lost[*Replica](writeFailure(cmp.Or(o.Done, o.Ready))))
	case gone != nil:
		st.setLocked(g.shape, validity.Lost[*Replica](gone))
		g.mem.noteDropped(st.buf, &fault.LostError{Buffer: st.buf.String(), Range: g.shape.Bounds(), Cause: gone.Cause})
	case st.onlyInLocked(g.shape, r):
	case u.mode == Writes:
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
	for _, bytes := range o.Spoiled {
		st.setLocked(region.Contiguous(bytes), validity.Lost[*Replica](writeFailure(failure)))
	}
	st.reopenLocked(g)
	st.leaseEndedLocked(g)
}

func writeFailure(cause error) *validity.Loss {
	return &validity.Loss{Cause: fmt.Errorf("a write failed: %w", cause), Accident: true}
}
