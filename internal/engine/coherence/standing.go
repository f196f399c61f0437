package coherence

import (
	"github.com/residency/residency/evict"
	"github.com/residency/residency/internal/engine/ranking"
	"github.com/residency/residency/internal/engine/room"
	"github.com/residency/residency/region"
)

// This file is what a room sees of a replica.

// Slot implements room.Replica.
func (r *Replica) Slot() *room.Slot { return &r.slot }

// Entry implements room.Replica.
func (r *Replica) Entry() *ranking.Entry { return r.slot.Entry() }

// About implements room.Replica.
func (r *Replica) About() evict.Entry {
	key := r.st.keyOf(r.shape)
	if r.table != nil {
		key = mix(key, uint64(r.table.width))
	}
	return evict.Entry{Key: evict.Key(key), Priority: r.st.priority, Label: r.st.buf.Label}
}

// keyOf returns a hash that is the same whenever s of this buffer comes back.
func (st *State) keyOf(s region.Shape) uint64 {
	b := s.Bounds()
	return mix(mix(mix(mix(0, st.buf.ID), uint64(b.Lo)), uint64(b.Hi)), uint64(s.Size()))
}

// Standing implements room.Replica.
func (r *Replica) Standing() room.Standing {
	r.st.mu.Lock()
	defer r.st.mu.Unlock()
	return r.standingLocked()
}

// Await implements room.Replica.
func (r *Replica) Await() room.Standing {
	r.st.mu.Lock()
	defer r.st.mu.Unlock()
	if r.phase != gone {
		r.setAwaitedLocked(true)
		r.shutLocked()
	}
	s := r.standingLocked()
	r.inTheWay = r.inTheWay || s.Leased || s.Evicting
	return s
}

func (r *Replica) standingLocked() room.Standing {
	s := room.Standing{
		Block: r.block(), Kept: r.phase == gone || r.holds != nil || r.cost() == 0,
		Referred: r.refs > 0, Leased: r.leasedLocked() || r.hostWriterLocked(), Evicting: r.phase == evicting || r.phase == moving,
		Busy: r.pending != nil || r.moves > 0, Sole: r.totals.Sole > 0, Dirty: r.dirtyLocked(), Doubtful: r.inDoubtLocked(),
	}
	// The host hears no hints from tasks, so its policy cannot tell a retained temporary from a spent one.
	s.Doomed = s.Dirty && (r.st.doomed.Any(r.shape) || r.memory.IsHost() && r.st.buf.purgedIn(r.memory))
	s.Copying = s.Dirty && r.st.movingLocked(r.shape)
	if p := r.pending; p != nil {
		s.Pending, s.Written, s.Newest = true, p.writes > 0, p.records[len(p.records)-1].seq
	}
	return s
}

// dirtyLocked reports whether r has to be written back before it goes.
func (r *Replica) dirtyLocked() bool { return r.totals.Sole > 0 && !r.purgeableLocked() }

// purgeableLocked reports whether r may be evicted with no write-back.
func (r *Replica) purgeableLocked() bool {
	return r.st.buf.purgedIn(r.memory) && !r.st.retained.Any(r.shape)
}

// hostWriterLocked reports whether a lease on the host stands in the way of r's
// write-back.
func (r *Replica) hostWriterLocked() bool {
	return r.totals.Valid > 0 && r.st.writers.Len() > 0 && !r.purgeableLocked() && r.st.writerInLocked(&r.st.home, r.shape, r.wouldLose)
}

// inDoubtLocked reports whether r's eviction may wait for an event that is not certain to end. It
// goes by all the pending leases of the buffer, so it may say so needlessly.
func (r *Replica) inDoubtLocked() bool {
	if p := r.promiseLocked(); p != nil && !p.Job.Certain {
		return true
	}
	st := r.st
	return st.pending != nil && st.pending.uncertain > 0 && (r.pending != nil || r.dirtyLocked() && st.awaitsWriteLocked(r.shape))
}

// addUncertainLocked counts n more of r's pending leases as not certain to settle.
func (r *Replica) addUncertainLocked(n int32) {
	was := r.pending.uncertain > 0
	r.pending.uncertain += n
	if is := r.pending.uncertain > 0; is != was && r.storage != nil {
		r.memory.Room.SetDoubtful(r, is)
	}
}

// reportWorthLocked tells the policy if r has become dirty, clean or worthless, or will
// once its pending leases have settled.
func (r *Replica) reportWorthLocked() {
	// What an eviction does to r must not change how the policy remembers it.
	if r.storage != nil && r.phase < evicting {
		written := r.pending != nil && r.pending.writes > 0
		r.memory.Room.SetWorth(r, (written || r.totals.Sole > 0) && !r.st.buf.purgedIn(r.memory), r.totals.Valid == 0 && r.pending == nil)
	}
}

// Hint tells the policy when the replicas that overlap t are next needed.
func (t *Target) Hint(next int64) {
	t.State.mu.Lock()
	defer t.State.mu.Unlock()
	for r := range t.State.onLocked(t.mem).replicas.Overlapping(t.Shape) {
		t.mem.Room.Hint(r, next)
	}
}

// SetPriority changes the priority of the buffer's replicas, and of those to come.
func (st *State) SetPriority(n int) {
	st.mu.Lock()
	defer st.mu.Unlock()
	if st.priority != n {
		st.rareLocked().priority = n
		for _, r := range st.replicasOnLocked(nil, st.home.shape) {
			r.memory.Room.Rerank(r)
		}
	}
}

// A retention is purgeable bytes that a queued task or a job will read.
type retention struct {
	shape  region.Shape
	serial uint64
}

// Place implements box.Item.
func (r *retention) Place() (region.Shape, uint64) { return r.shape, r.serial }

// Retain makes evictions write back s, which would be purged, until release is called. That is nil
// if there is nothing to retain.
func (st *State) Retain(s region.Shape) (release func()) {
	if !st.buf.Purgeable || s.Empty() {
		return nil
	}
	st.mu.Lock()
	defer st.mu.Unlock()
	kept := st.retainLocked(s)
	return func() { st.stopRetaining(kept) }
}

func (st *State) retainLocked(s region.Shape) *retention {
	kept := &retention{s, st.nextSerialLocked()}
	st.rareLocked().retained.Add(kept)
	return kept
}

func (st *State) stopRetaining(kept *retention) {
	st.mu.Lock()
	defer st.mu.Unlock()
	st.retained.Remove(kept)
}
