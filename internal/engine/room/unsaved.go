package room

import (
	"cmp"
	"container/list"
	"sync/atomic"
)

// A replica whose write-back has failed is unsaved, until it is clean, held or evicted. It leaves the
// ranking, so that searches do not pass it again and again. A search takes it only after the replicas
// of every priority, and only if it has not failed since the first failure of the search's own call.
// So each call tries it at most once, and gives up only if nothing else could make the room.

// A Stamp orders calls and failed write-backs. Zero is none.
type Stamp uint64

// failures counts failed write-backs. One call may evict in several rooms, so they all share it.
var failures atomic.Uint64

// A failure is the latest write-back of an unsaved replica. It is immutable.
type failure struct {
	rep Replica
	at  Stamp
	err error
}

// unsavedList is the unsaved replicas of a room. Room.mu guards it.
type unsavedList struct {
	order    list.List // of *failure, oldest first
	elements map[Replica]*list.Element
}

func (l *unsavedList) remove(rep Replica) (was bool) {
	e := l.elements[rep]
	if e != nil {
		l.order.Remove(e)
		delete(l.elements, rep)
	}
	return e != nil
}

// SetUnsaved reports that the write-back of a replica, which is not held, has failed with err. The
// caller holds the lock of its buffer.
func (r *Room) SetUnsaved(rep Replica, err error) {
	r.lock()
	defer r.mu.Unlock()
	r.unrankLocked(rep, false)
	l := &r.unsaved
	if l.elements == nil {
		l.elements = map[Replica]*list.Element{}
	}
	l.elements[rep] = l.order.PushBack(&failure{rep, Stamp(failures.Add(1)), err})
}

// VictimFailed follows an eviction for d whose write-back has failed, and comes before SetUnsaved.
func (d *Demand) VictimFailed() {
	d.tries = 0 // nobody took that room
	if d.Since == 0 {
		d.Since = Stamp(failures.Add(1))
	}
	if d.Asker != nil {
		d.Asker.since = d.Since
	}
}

// takeUnsaved ends a search that the ranking could not satisfy. It takes the unsaved replicas that
// its call may try, and adds up the others.
func (s *search) takeUnsaved() {
	if s.d.Cold.Before != 0 || s.d.Reach > IdleVictim { // such a demand has another way
		return
	}
	for n := 1; ; n *= 4 { // the list may change between batches, so each starts at its head
		batch := s.r.oldestUnsaved(n)
		for _, f := range batch {
			if !s.seen[f.rep] {
				s.see(f.rep)
				s.considerUnsaved(f)
			}
			if s.scan.Done() {
				return
			}
		}
		if len(batch) < n {
			return
		}
	}
}

func (r *Room) oldestUnsaved(n int) (batch []*failure) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for e := r.unsaved.order.Front(); e != nil && len(batch) < n; e = e.Next() {
		batch = append(batch, e.Value.(*failure))
	}
	return batch
}

func (s *search) considerUnsaved(f *failure) {
	v := s.look(candidate{Item: f.rep, Priority: s.priority})
	purged := v.Sole && !v.Dirty // it needs no write-back any more
	switch {
	case v.cost >= spared:
	case s.d.Since == 0 || f.at < s.d.Since || purged:
		v.unsaved = true
		s.take(v)
	default:
		s.failed.err = cmp.Or(s.failed.err, f.err)
		s.failed.add(f.rep, v.Block, s.r.Pool)
	}
}

// A failedSum is the unsaved replicas that a call may not try again.
type failedSum struct {
	err error // the first one's
	footprint
}

// fitsBeside reports whether the call of d could ever have its room, if some bytes stay.
func (r *Room) fitsBeside(d *Demand, staying int64) bool {
	need := r.Aligned(d.Block.Size) + d.Less
	switch {
	case d.For == ForBudget:
		need = r.Pool.Budget() - d.Limit
	case d.For == ForOthers:
		return true // they are glad of any part
	case d.Set != nil:
		need = d.Set.Need(r)
	}
	return need+staying <= r.Capacity()
}
