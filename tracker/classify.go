package tracker

import (
	"context"
	"slices"

	"github.com/residency/residency/internal/alloc"
)

// This file says whether one replica can be evicted, and what that would wait for. A
// victimSearch puts the answers in order.

// A victim is a replica as a search saw it.
type victim struct {
	r        *replica
	block    alloc.Block
	order    uint64 // among second choices, the lowest goes first
	acquired uint64
	busy     bool
	young    bool // it is busy, and few misses have come since it was acquired
	slow     bool // it is busy, or needs a write-back
	inDoubt  bool // its eviction may wait for an event that is not certain to end
}

// A victimClass is what a search makes of a candidate.
type victimClass uint8

const (
	keptClass     victimClass = iota // it is held, is the request's own, or has no block
	warmClass                        // it was used too recently to make way for headroom
	leasedClass                      // a lease keeps it
	leavingClass                     // another call is evicting it
	sourceClass                      // the request is about to copy from it
	expectedClass                    // it was prefetched, and is not used yet
	doubtfulClass                    // it can go after an event that is not certain to end
	busyClass                        // it can go once its events or copies have ended
	idleClass                        // it can go now
)

// The link needs several small copies under way. So a replica is young until the misses
// since it add up to youthBytes, or to one part in youthShare of the budget if that is less.
// None is young for more than maxYouth misses.
const maxYouth, youthShare, youthBytes = 32, 128, 32 << 20

// belongsLast reports whether a search would take any idle replica before c.
func belongsLast(c candidate) bool {
	r := c.Item
	r.st.mu.Lock()
	defer r.st.mu.Unlock()
	return c.Expected || r.leasedLocked() || r.hostWriterLocked() || r.inDoubtLocked() || r.pending != nil && r.memory.stalled.Load()
}

func (s *victimSearch) classify(c candidate) (victim, victimClass) {
	r, st := c.Item, c.Item.st
	st.mu.Lock()
	defer st.mu.Unlock()
	if r.pending != nil && !r.leasedLocked() {
		st.settleReplicaLocked(r)
	}
	v := r.asVictimLocked()
	if v.acquired, v.inDoubt = c.Acquired, r.inDoubtLocked(); v.inDoubt {
		v.order = r.lastTurnLocked()
	}
	if r.sureLocked() {
		s.sure++
	}
	switch {
	case r.phase == gone || r.holds != nil || r.refs > 0 && s.refers(r) || r.cost() == 0:
		return v, keptClass
	case s.takes == onlyIdle && !r.goesAtOnceLocked():
		return v, keptClass
	case s.takes == onlyCold && (c.Acquired >= s.coldAt || c.Expected || !r.idleLocked()):
		return v, warmClass
	case s.inUseLocked(r):
		if r.phase == evicting && !r.leasedLocked() && !r.hostWriterLocked() {
			return v, leavingClass
		}
		return v, leasedClass
	case s.q.sources[r] > 0 && s.takes != onlyCold:
		if !v.inDoubt {
			v.order = uint64(s.q.sources[r])
		}
		return v, sourceClass
	case c.Expected || s.q.purpose == forPrefetch && r.expectedLocked():
		return v, expectedClass
	case v.inDoubt:
		return v, doubtfulClass
	case !v.busy && (s.takes != onlyClean || r.totals.Sole == 0):
		return v, idleClass
	}
	if v.young = c.Age < s.youthLocked(r); v.young || s.takes == idleFirst {
		v.order = c.Acquired
	}
	return v, busyClass
}

// expectedLocked reports whether r is prefetched and unused now. A candidate's own flag can be
// too old: a search may list r before the prefetch that brings it has ended. Only a prefetch
// must never evict such a replica, so other misses spare themselves this lock.
func (r *replica) expectedLocked() bool {
	r.memory.mu.Lock()
	defer r.memory.mu.Unlock()
	return r.memory.ranking.Expected(&r.rank)
}

// youthLocked returns for how many misses r is young: those of one request like q, which its
// kernel can overlap, and as many again if it needs a write-back.
func (s *victimSearch) youthLocked(r *replica) int {
	if s.uploads == 0 {
		for _, g := range s.q.groups {
			if g.planned || g.first().missed {
				s.uploads++
			}
		}
	}
	n := max(1, s.uploads)
	if r.dirtyLocked() || r.pending != nil && r.pending.writes > 0 {
		n *= 2
	}
	return min(max(n, int(min(s.m.pool.Budget()/youthShare, youthBytes)/r.cost())), maxYouth)
}

func (r *replica) asVictim() victim {
	r.st.mu.Lock()
	defer r.st.mu.Unlock()
	return r.asVictimLocked()
}

func (r *replica) asVictimLocked() victim {
	busy := r.pending != nil || r.moves > 0
	return victim{r: r, block: r.block, busy: busy, slow: busy || r.dirtyLocked()}
}

// lastTurnLocked returns the turn of r's newest pending lease, or zero.
func (r *replica) lastTurnLocked() uint64 {
	if r.pending == nil {
		return 0
	}
	return r.pending.records[len(r.pending.records)-1].turn
}

// inDoubtLocked reports whether r's eviction may wait for an event that is not certain to end. It
// goes by all the pending leases of the buffer, so it may say so needlessly.
func (r *replica) inDoubtLocked() bool {
	if p := r.promiseLocked(); p != nil && !p.Certain {
		return true
	}
	st := r.st
	return st.pending != nil && st.pending.uncertain > 0 && (r.pending != nil || r.dirtyLocked() && st.awaitsWriteLocked(r.shape))
}

// sureLocked reports whether all of r's own pending leases are certain to settle.
func (r *replica) sureLocked() bool { return r.pending == nil || r.pending.uncertain == 0 }

// goesAtOnceLocked reports whether r is idle, and its write-back would wait for no other copy.
func (r *replica) goesAtOnceLocked() bool {
	return r.idleLocked() && (!r.dirtyLocked() || !r.st.movingLocked(r.shape))
}

// dirtyLocked reports whether r has to be written back before it goes.
func (r *replica) dirtyLocked() bool { return r.totals.Sole > 0 && !r.purgeableLocked() }

// awaitEvents waits for r's promise, and for the leases that are pending on it now. It notes
// in s what evicting r takes.
func (r *replica) awaitEvents(ctx context.Context, s *stall) (err error) {
	r.st.mu.Lock()
	defer r.st.mu.Unlock()
	if p := r.promiseLocked(); p != nil {
		err = p.awaitLocked(ctx, s)
	}
	if err == nil && r.pending != nil {
		err = r.st.awaitLeasesLocked(ctx, slices.Clone(r.pending.records), s)
	}
	if err == nil && (r.moves > 0 || r.dirtyLocked()) {
		s.beginCopies()
	}
	return err
}

// inUseLocked reports whether a lease keeps r from being evicted.
func (s *victimSearch) inUseLocked(r *replica) bool {
	inUse := func() bool { return r.phase == evicting || r.leasedLocked() || r.hostWriterLocked() }
	if !inUse() {
		return false
	}
	if s.mark {
		r.setAwaitedLocked(true)
		r.shutLocked()
	}
	return inUse() // again, as a lease that ended before the grants were shut wakes nobody
}

func (s *victimSearch) refers(r *replica) bool {
	if s.own == nil {
		s.own = map[*replica]bool{}
		for _, g := range s.q.groups {
			if !g.planned {
				s.own[g.replica] = true
			}
		}
	}
	return s.own[r]
}

// hostWriterLocked reports whether a lease on the host stands in the way of r's
// write-back.
func (r *replica) hostWriterLocked() bool {
	return r.totals.Valid > 0 && r.st.writers.Len() > 0 && !r.purgeableLocked() && r.st.writerInLocked(&r.st.home, r.shape, r.wouldLose)
}
