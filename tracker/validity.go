package tracker

import (
	"errors"

	"github.com/residency/residency/internal/box"
	"github.com/residency/residency/region"
	"github.com/residency/residency/tracker/internal/validity"
)

// A validSet says where some bytes are valid.
type validSet = validity.Set[*replica]

// Totals implements validity.Replica.
func (r *replica) Totals() *validity.Totals { return &r.totals }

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
	return validity.Lost[*replica](&validity.Loss{Cause: cause, Accident: accident})
}

// changeLocked edits the validity of every byte of s. The caller has shut the grants
// that the change could make wrong.
func (st *state) changeLocked(s region.Shape, f func(validSet) validSet) {
	box.Each(s, func(b box.Box) bool {
		st.changeBoxLocked(b, f)
		return true
	})
}

func (st *state) changeBoxLocked(b box.Box, f func(validSet) validSet) {
	assertLocked(&st.mu)
	for _, r := range st.valid.Update(b, f, make([]*replica, 0, 8)) {
		r.reportWorthLocked()
	}
	st.forgetStaleJoinsLocked(b)
}

func (st *state) setLocked(s region.Shape, to validSet) {
	st.changeLocked(s, func(validSet) validSet { return to })
}

// withdrawLocked makes nothing valid in r. Bytes that only r had are lost, and some
// of them are returned.
func (st *state) withdrawLocked(r *replica, why *validity.Loss) (gone *LostError) {
	if r.totals.Valid == 0 {
		return nil
	}
	var ifLast validSet
	if r.totals.Sole > 0 {
		at, _ := st.valid.First(r.shape, func(c validSet) bool { return c.IsOnly(r) })
		gone, ifLast = &LostError{st.buf.name(), at, why.Cause}, validity.Lost[*replica](why)
	}
	st.changeLocked(r.shape, func(c validSet) validSet { return c.Without(r, ifLast) })
	return gone
}

func (st *state) allValidInLocked(r *replica) bool { return r.totals.Valid == r.shape.Size() }

// validInLocked reports whether all of s, which r covers, is valid in r.
func (st *state) validInLocked(s region.Shape, r *replica) bool {
	return st.allValidInLocked(r) || r.totals.Valid >= s.Size() && st.valid.Has(s, r)
}

// onlyInLocked reports whether all of s, which r covers, is valid in r alone.
func (st *state) onlyInLocked(s region.Shape, r *replica) bool {
	if n := r.totals.Sole; n == r.shape.Size() || n < s.Size() {
		return n >= s.Size()
	}
	return !st.valid.Any(s, func(c validSet) bool { return !c.IsOnly(r) })
}

// lossInLocked returns a *LostError for lost bytes of s, if there are any.
func (st *state) lossInLocked(s region.Shape, accidentsOnly bool) error {
	if st.valid.LostBytes() == 0 {
		return nil
	}
	at, c := st.valid.First(s, func(c validSet) bool { return c.Loss() != nil && (c.Loss().Accident || !accidentsOnly) })
	if at.Empty() {
		return nil
	}
	return &LostError{st.buf.name(), at, c.Loss().Cause}
}

// accidentLocked returns a *LostError for bytes whose loss nobody asked for, if there are any. The
// owner of a purgeable buffer expects losses.
func (st *state) accidentLocked() error {
	if st.buf.purgeable {
		return nil
	}
	return st.lossInLocked(st.home.shape, true)
}

// validOn reports whether a replica in m has the bytes.
func validOn(c validSet, m *Memory) bool {
	return c.Any(func(r *replica) bool { return r.memory == m })
}
