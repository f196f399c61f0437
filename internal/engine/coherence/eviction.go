package coherence

import (
	"errors"
	"slices"
	"time"

	"github.com/residency/residency/evict"
	"github.com/residency/residency/internal/engine/event"
	"github.com/residency/residency/internal/engine/ledger"
	"github.com/residency/residency/internal/engine/room"
	"github.com/residency/residency/internal/observe"
)

// An Eviction empties one replica. Every replica that has had memory goes that way. One
// goroutine owns an eviction, and calls Step until it is Emptied or Failed:
//
//	Chosen   nothing has changed yet
//	Closing  the replica gives no new lease, and waits for those that it has
//	Saving   it waits for its commands and copies, and writes back what only it has
//	Emptied  no byte is valid there; the owner deals with the block, and calls End
//	Ended    the block has gone to the pool, to an heir, or back to the replica for other bytes
//	Failed   the replica is as it was, and Err says why; this can follow the first three
type Eviction struct {
	Replica *Replica
	Reason  Reason
	Since   room.Stamp // of the demand that it is for, if any
	into    *Replica   // for ToMerge
	slide   *slide     // for ToSlide
	promise *Promise   // for ForHeir
	need    Need       // the write-back, while it is Saving

	Stage    Stage
	Err      error
	Began    time.Duration  // when it reached Saving, if anyone observes that
	Bytes    int64          // of the budget that it frees
	Adoption *room.Adoption // that the replica lay in, once it is Emptied
}

// A Stage is a state of an eviction.
type Stage uint8

// Eviction describes them.
const (
	Chosen Stage = iota
	Closing
	Saving
	Emptied
	Ended
	Failed
)

// A Reason is why a replica is evicted, which decides what the eviction may wait for.
type Reason uint8

// The first four count as evictions in the statistics. The last three wait for leases; the others
// fail with ErrInUse instead.
const (
	ForRoom      Reason = iota
	ForRoomNow          // only if it waits for no command or copy, since that copy may be the caller's
	ForHeir             // its block has been promised to another replica
	ToSlide             // it keeps its block, for other bytes
	ToMerge             // its bytes stay on the device: they are there twice, or move into another replica
	UnwantedIdle        // the user has asked for it, and it is idle
	Unwanted            // the user has asked for it
	ToUnhold            // even if it is held or adopted
	ToAbandon           // likewise, and with no write-back
)

// Counts reports whether the reason is a lack of room.
func (r Reason) Counts() bool { return r <= ToSlide }

func (r Reason) waits() bool { return r >= Unwanted }

// ErrInUse ends an eviction or a write-back that may not wait for what is in its way.
var ErrInUse = errors.New("tracker: the replica is in use")

// Step takes e as far as it can, but not to Emptied unless mayEmpty is set. It may return something to
// wait for, or a write-back to meet, before the next step.
func (e *Eviction) Step(mayEmpty bool) (o *Obstacle, writeBack *Need) {
	st := e.Replica.st
	st.mu.Lock()
	defer st.mu.Unlock()
	var err error
	if e.Stage == Chosen {
		o, err = e.beginLocked()
	}
	if e.Stage == Closing {
		o, err = e.closeLocked()
	}
	if e.Stage == Saving {
		o, writeBack, err = e.saveLocked()
	}
	if e.Stage == Saving && o == nil && writeBack == nil && err == nil && mayEmpty {
		err = e.emptyLocked()
	}
	if err != nil {
		e.failLocked(err)
	}
	return o, writeBack
}

// beginLocked makes e Closing, if its replica can go.
func (e *Eviction) beginLocked() (*Obstacle, error) {
	r, st := e.Replica, e.Replica.st
	switch {
	case e.Reason.waits() && (r.phase < live || r.phase == evicting || r.promised):
		return st.untilLocked(r, "an allocation or eviction"), nil
	case r.phase == gone:
		e.Stage = Ended
		return nil, nil
	case !r.rests() || r.holds != nil && e.Reason < ToUnhold || r.promised && e.Reason != ForHeir:
		return nil, ErrInUse
	case !e.Reason.waits() && r.leasedLocked():
		return nil, ErrInUse
	case e.Reason == ForRoomNow && (!r.idleLocked() || r.dirtyLocked() && st.movingLocked(r.shape)):
		return nil, ErrInUse
	case e.Reason == UnwantedIdle && !r.idleLocked():
		return nil, ErrInUse
	case e.Reason == ToMerge && !e.mayMergeLocked():
		return nil, ErrInUse
	}
	r.phase, e.Stage = evicting, Closing
	return nil, nil
}

// closeLocked makes e Saving, once its replica has no lease.
func (e *Eviction) closeLocked() (*Obstacle, error) {
	r := e.Replica
	if r.shutLocked() {
		if e.Reason.waits() {
			return r.st.untilLocked(r, ALease), nil
		}
		return nil, ErrInUse
	}
	if e.Reason != ForHeir { // which frees nothing
		r.memory.Room.BeginChange()
		e.Bytes = r.cost()
	}
	if r.memory.Observers.Any() {
		e.Began = max(1, observe.Now())
	}
	e.Stage, e.need = Saving, r.writeBack(e.Reason.waits())
	switch e.Reason {
	case ToMerge:
		e.need.dst, e.need.saves, e.need.stop = e.into, onlyOnDevice, noStop
	case ForHeir:
		e.need.promise = e.promise
	}
	return nil, nil
}

// saveLocked returns nothing once nothing uses e's replica, and nothing needs it.
func (e *Eviction) saveLocked() (*Obstacle, *Need, error) {
	r, st, n := e.Replica, e.Replica.st, &e.need
	mayDrop := r.totals.Valid == 0 || e.Reason == ToAbandon || e.Reason != ToMerge && r.purgeableLocked()
	switch {
	case n.gaveUp:
		return nil, nil, ErrInUse
	case r.pending != nil:
		return st.behindLocked(r.pending.records), nil, nil
	case r.moves > 0:
		return st.untilLocked(r, "a copy"), nil, nil
	case mayDrop || !st.valid.Any(r.shape, n.picks):
		return nil, nil, nil
	case n.dst == nil || n.dst.phase != live:
		return nil, nil, ErrInUse
	}
	return nil, n, nil
}

// emptyLocked makes e, whose replica is saved, Emptied.
func (e *Eviction) emptyLocked() error {
	r, st := e.Replica, e.Replica.st
	e.need.releaseLocked()
	if e.Reason == ToSlide {
		return e.slideLocked()
	}
	_ = st.withdrawLocked(r, purged.Loss()) // only what is purgeable or abandoned can be lost
	r.memory.Room.Remove(r, e.Reason.Counts())
	if r.holds != nil {
		e.Adoption = r.holds.adoption
		r.unholdLocked(false)
	}
	if e.Adoption != nil {
		r.memory.Room.Unadopt(r, e.Adoption)
	}
	e.Stage = Emptied
	return nil
}

// End follows the freeing of an Emptied replica's block. For a slide it follows the shift, and
// takes its error.
func (e *Eviction) End(err error) {
	r := e.Replica
	r.st.mu.Lock()
	defer r.st.mu.Unlock()
	if e.Reason.Counts() {
		r.count.Add(ledger.Evictions, 1)
	}
	if e.Reason == ToSlide {
		e.endSlideLocked(err)
	} else {
		r.st.removeReplicaLocked(r) // only now, so that a teardown waits for the memory too
	}
	if e.Reason != ForHeir {
		r.memory.Room.EndChange(nil, true)
	}
	e.Stage, e.Err = Ended, err
}

// Fail gives e up, unless it is Emptied or past that.
func (e *Eviction) Fail(err error) {
	if e.Stage < Emptied {
		e.Replica.st.mu.Lock()
		defer e.Replica.st.mu.Unlock()
		e.failLocked(err)
	}
}

func (e *Eviction) failLocked(err error) {
	r := e.Replica
	e.need.releaseLocked()
	if e.Stage > Chosen && e.Reason != ForHeir { // that one has no block; see Promise.Break
		r.reviveLocked()
		if e.Stage == Saving {
			r.memory.Room.EndChange(nil, false)
		}
	}
	e.Stage, e.Err = Failed, err
}

// SetUnsaved tells r's room that an eviction has failed with err to write r back.
func (r *Replica) SetUnsaved(err error) {
	r.st.mu.Lock()
	defer r.st.mu.Unlock()
	r.setUnsavedLocked(err)
}

// setUnsavedLocked does nothing if r is no longer a victim that needs a write-back.
func (r *Replica) setUnsavedLocked(err error) {
	if r.rests() && r.holds == nil && r.st.valid.Any(r.shape, r.wouldLose) {
		r.memory.Room.SetUnsaved(r, err)
	}
}

// reviveLocked follows a move of r, or an eviction that has left it.
func (r *Replica) reviveLocked() {
	if r.setPhaseLocked(live); r.tear() != nil {
		r.phase = torn
		r.memory.Room.Hint(r, evict.Never)
	}
	r.reportWorthLocked()
}

// Commitments returns what an eviction of r would wait for now, other than copies: its promise, which
// may be nil, and its pending leases. It also reports whether it would wait for copies.
func (r *Replica) Commitments() (promise *event.Job, pending []*Record, copies bool) {
	r.st.mu.Lock()
	defer r.st.mu.Unlock()
	if p := r.promiseLocked(); p != nil {
		promise = p.Job
	}
	if r.pending != nil {
		pending = slices.Clone(r.pending.records)
	}
	return promise, pending, r.moves > 0 || r.dirtyLocked()
}

// Copying returns nil once r has no copy under way.
func (r *Replica) Copying() *Obstacle {
	r.st.mu.Lock()
	defer r.st.mu.Unlock()
	if r.moves > 0 && !r.promised {
		return r.st.untilLocked(r, "a copy")
	}
	return nil
}
