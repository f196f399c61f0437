package coherence

import (
	"errors"

	"github.com/residency/residency/internal/box"
	"github.com/residency/residency/internal/engine/fault"
	"github.com/residency/residency/internal/engine/validity"
	"github.com/residency/residency/region"
)

// Validity changes only in these places:
//
//	Moves.Publish           a copy has succeeded
//	applyLocked             a write lease has ended, and so have its events
//	withdrawLocked          a replica is evicted, or its device is lost
//	Eviction.slideLocked    a replica slides past some bytes
//	dropOverwrittenLocked   a replica is evicted under a Write on the host
//	withdrawDamagedLocked   a sync or a checksum has failed
//	KeepHost                a hold ends with that flag
//	changedElsewhereLocked  another process wrote or lost some bytes
//	ShareWrite              a shared write cannot reach the home

// A validSet says where some bytes are valid.
type validSet = validity.Set[*Replica]

// The ways in which users give bytes up.
var (
	aborted   = lost(errors.New("a write was aborted"), false)
	discarded = lost(errors.New("they were discarded"), false)
	purged    = lost(errors.New("they were purged"), false)
)

var droppedForHostWrite = lost(errors.New("they were evicted under a Write on the host, which then wrote nothing"), true)

// lost returns the set for lost bytes. An accident is a loss that nobody asked for, which Flush
// and teardowns report.
func lost(cause error, accident bool) validSet {
	return validity.Lost[*Replica](&validity.Loss{Cause: cause, Accident: accident})
}

// changeLocked edits the validity of every byte of s. The caller has shut the grants
// that the change could make wrong.
func (st *State) changeLocked(s region.Shape, f func(validSet) validSet) {
	box.Each(s, func(b box.Box) bool {
		st.changeBoxLocked(b, f)
		return true
	})
}

func (st *State) changeBoxLocked(b box.Box, f func(validSet) validSet) {
	assertLocked(&st.mu)
	live := st.liveLocked()
	for _, r := range st.valid.Update(b, f, make([]*Replica, 0, 8)) {
		if r.reportWorthLocked(); r.rows() != nil {
			r.freeEmptySlotsLocked(b)
		}
	}
	if grown := st.liveLocked() - live; grown != 0 {
		st.buf.Domain.Live.Add(grown)
	}
	st.forgetStaleJoinsLocked(b)
}

func (st *State) setLocked(s region.Shape, to validSet) {
	st.changeLocked(s, func(validSet) validSet { return to })
}

// withdrawLocked makes nothing valid in r. Bytes that only r had are lost, and some
// of them are returned.
func (st *State) withdrawLocked(r *Replica, why *validity.Loss) (gone *fault.LostError) {
	if r.totals.Valid == 0 {
		return nil
	}
	var ifLast validSet
	if r.totals.Sole > 0 {
		at, _ := st.valid.First(r.shape, func(c validSet) bool { return c.IsOnly(r) })
		gone, ifLast = &fault.LostError{Buffer: st.buf.String(), Range: at, Cause: why.Cause}, validity.Lost[*Replica](why)
	}
	st.changeLocked(r.shape, func(c validSet) validSet { return c.Without(r, ifLast) })
	return gone
}

// allValidInLocked reports whether every byte that has a place in r now is valid there.
func (st *State) allValidInLocked(r *Replica) bool {
	if t := r.rows(); t != nil {
		return r.totals.Valid == int64(t.Seated())*t.width
	}
	return r.totals.Valid == r.shape.Size()
}

// validInLocked reports whether all of s, which has a place in r, is valid in r.
func (st *State) validInLocked(s region.Shape, r *Replica) bool {
	return st.allValidInLocked(r) || r.totals.Valid >= s.Size() && st.valid.Has(s, r)
}

// onlyInLocked reports whether all of s, which r covers, is valid in r alone.
func (st *State) onlyInLocked(s region.Shape, r *Replica) bool {
	if n := r.totals.Sole; n == r.shape.Size() || n < s.Size() {
		return n >= s.Size()
	}
	return !st.valid.Any(s, func(c validSet) bool { return !c.IsOnly(r) })
}

// lossInLocked returns a *fault.LostError for lost bytes of s, if there are any.
func (st *State) lossInLocked(s region.Shape, accidentsOnly bool) error {
	if st.valid.LostBytes() == 0 {
		return nil
	}
	at, c := st.valid.First(s, func(c validSet) bool { return c.Loss() != nil && (c.Loss().Accident || !accidentsOnly) })
	if at.Empty() {
		return nil
	}
	return &fault.LostError{Buffer: st.buf.String(), Range: at, Cause: c.Loss().Cause}
}

// Accident returns a *LostError for bytes whose loss nobody asked for, if there are any. The
// owner of a purgeable buffer expects losses.
func (st *State) Accident() error {
	if st.buf.Purgeable {
		return nil
	}
	st.mu.Lock()
	defer st.mu.Unlock()
	return st.lossInLocked(st.home.shape, true)
}

// validOn reports whether a replica in m has the bytes.
func validOn(c validSet, m *Memory) bool {
	return c.Any(func(r *Replica) bool { return r.memory == m })
}
