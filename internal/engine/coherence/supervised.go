package coherence

import (
	"fmt"
	"slices"

	"github.com/residency/residency/internal/box"
	"github.com/residency/residency/internal/engine/event"
	"github.com/residency/residency/region"
)

// The end of a supervised lease may copy bytes or call the guard, so it cannot be left to whichever
// call settles it next. If its events have ended, the caller uses Apply, ShareWrite and Leave.
// Otherwise it uses Delegate, and a job does the first two once they have.

// Leave ends a supervised lease that has had its effect. Its grant is always shut, so this wakes the waiters.
func (u *Record) Leave() { u.g.leave(u.mode.mode()) }

// Delegate ends a supervised lease, and leaves a proxy pending, which only makes later leases wait for j.
func (st *State) Delegate(u *Record, j *event.Job) Chores {
	proxy := &Record{g: u.g, mode: u.mode, admitted: u.admitted, Done: j, ending: delegated}
	if u.ending == Cancel {
		proxy.ending = Cancel
	}
	st.mu.Lock()
	defer st.mu.Unlock()
	u.g.gate.Leave(u.mode.mode())
	proxy.after, u.ended = u.after, true
	st.addPendingLocked(proxy)
	return st.choresLocked()
}

// Apply gives a supervised lease its effect. It returns the bytes of a guarded buffer that now have to
// go to the home.
func (st *State) Apply(u *Record, o Outcome) (due []region.Shape) {
	st.mu.Lock()
	defer st.mu.Unlock()
	st.applyLocked(u, o)
	if u.g.mem.IsHost() && u.writes() {
		st.shadow.accept(st.buf, u.g.shape)
	}
	if st.buf.Guard == nil {
		return nil
	}
	return u.toShareLocked(u.writes() && (u.ending != Commit || !u.skipped(o)))
}

// sharedWrites are the overlapping writes of one set. They can end at different times, so
// each byte goes to the home when the last of them that covers it ends.
type sharedWrites struct {
	open    []*Record // those that have not ended
	written rangeSet  // by those that have, and not yet brought to the home
}

// linkSharedWritesLocked gives the writes of a granted group one sharedWrites, if it has
// several on a guarded buffer.
func (g *group) linkSharedWritesLocked() {
	if len(g.parts) == 1 || g.first().State.buf.Guard == nil {
		return
	}
	all := &sharedWrites{written: newRangeSet()}
	for _, p := range g.parts {
		if p.writes() {
			all.open = append(all.open, p.record)
		}
	}
	if len(all.open) < 2 {
		return
	}
	for _, u := range all.open {
		u.shared = all
	}
}

// toShareLocked returns the bytes that have to go to the home now that u has ended: those that
// its set has written, and that no other write of the set still covers.
func (u *Record) toShareLocked(wrote bool) (pieces []region.Shape) {
	set := u.shared
	if set == nil {
		if wrote {
			pieces = append(pieces, u.g.shape)
		}
		return pieces
	}
	set.open = slices.DeleteFunc(set.open, func(o *Record) bool { return o == u })
	busy := newRangeSet()
	for _, o := range set.open {
		busy.add(o.g.shape)
	}
	if wrote {
		set.written.add(u.g.shape)
	}
	for run := range u.g.shape.Runs() {
		for free := range busy.Gaps(run) {
			for r := range set.written.Segments(free) {
				pieces = append(pieces, region.Contiguous(r))
			}
			set.written.Delete(free)
		}
	}
	return pieces
}

// ShareWrite follows the try to bring s to the home, whose error it takes. It returns the parts of s
// that are current there, and those that are lost. A byte that could not be copied is lost, because
// other processes cannot be kept waiting until a driver recovers.
func (st *State) ShareWrite(s region.Shape, err error) (current, gone []region.Shape) {
	st.mu.Lock()
	defer st.mu.Unlock()
	if st.validInLocked(s, &st.home) {
		return []region.Shape{s}, nil
	}
	if err != nil {
		failed := lost(fmt.Errorf("a shared write did not reach %q: %w", st.home.memory, err), true)
		st.changeLocked(s, func(c validSet) validSet {
			if c.Loss() != nil || c.Has(&st.home) {
				return c
			}
			return failed
		})
	}
	if !st.valid.Any(s, func(c validSet) bool { return c.Loss() == nil }) {
		return nil, []region.Shape{s}
	}
	st.valid.Each(s, func(b box.Box, c validSet) bool {
		for run := range b.Runs {
			if c.Loss() == nil {
				current = append(current, region.Contiguous(run))
			} else {
				gone = append(gone, region.Contiguous(run))
			}
		}
		return true
	})
	return current, gone
}
