package room

import (
	"context"
	"os"
	"sync"

	"github.com/residency/residency/internal/alloc"
)

// A room under a shared budget may take only its share from the driver. Its pool is given the
// whole budget, with all but that share reserved. To raise the share, the room ends part of the
// reservation. To lower it, the room reserves more, which succeeds only once those bytes are freed.

// A Share is a room's part of a shared budget. A nil Share stands for a budget that is not shared,
// in the methods that say so.
type Share struct {
	// Immutable.
	r      *Room
	budget SharedBudget

	ended sync.Once

	mu sync.Mutex // taken before the room's
	// Guarded by mu.
	others int64  // the budget less the share; it is reserved in the pool
	peak   int64  // the most that the room has allocated; the pool's peak includes others
	placed *Asker // the one that has a place in the queue among processes, if any
}

// JoinBudget puts r under budget, with a share of zero.
func (r *Room) JoinBudget(budget SharedBudget, member Member) error {
	total := r.Pool.Budget()
	if err := r.Pool.Reserve(NoWait, total); err != nil {
		return err
	}
	r.share = &Share{r: r, budget: budget, others: total}
	budget.Begin(member)
	return nil
}

// Share returns nil unless the budget is shared.
func (r *Room) Share() *Share { return r.share }

// Name is the same in every process that shares the budget. It is empty for a nil Share.
func (s *Share) Name() string {
	if s == nil {
		return ""
	}
	return s.budget.Name()
}

// End leaves the shared budget, if there is one.
func (s *Share) End() {
	if s != nil {
		s.ended.Do(s.budget.End)
	}
}

// Split returns the part of the budget that is outside the share, and the most that the room has
// allocated; both are zero for a nil Share. It samples that peak, so it follows each allocation.
func (s *Share) Split() (others, peak int64) {
	if s == nil {
		return 0, 0
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.peak = max(s.peak, s.r.Pool.Stats().Allocated-s.others)
	return s.others, s.peak
}

// Budget returns the shared budget, or nil for a nil Share.
func (s *Share) Budget() SharedBudget {
	if s == nil {
		return nil
	}
	return s.budget
}

// Pledge is SharedBudget.Pledge, for bytes that ForBytes has taken. It takes the place of their Refund.
func (s *Share) Pledge(ctx context.Context, n int64) (*os.File, error) {
	s.Split() // they were part of the peak
	s.r.reserved.Add(-n)
	s.addOthers(n)
	return s.budget.Pledge(ctx, n)
}

// pledged is SharedBudget.Pledged, and zero for a nil Share.
func (s *Share) pledged(fresh bool) int64 {
	if s == nil {
		return 0
	}
	return s.budget.Pledged(fresh)
}

// raise raises the share by n, if nobody else has those bytes.
func (s *Share) raise(n int64) bool {
	if !s.budget.Take(n) {
		return false
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.others -= n
	s.r.Unreserve(n)
	return true
}

// grow is raise for a demand that lacks n bytes for a block. Where the driver allocates in units,
// the share grows by whole units. It first tries to double, up to the size of a chunk, so that
// later blocks can lie in the same chunk.
func (s *Share) grow(n int64, block alloc.Request) bool {
	p := s.r.Pool
	if !p.HasUnits() {
		return s.raise(n)
	}
	n = p.WholeUnits(n)
	others, _ := s.Split()
	if block.Size > 0 && block.Placement == alloc.Anywhere {
		if ample := min(p.ChunkSize(block.Size), p.WholeUnits(s.budget.Total()-others)); ample > n && s.raise(ample) {
			return true
		}
	}
	return others > 0 && s.raise(s.step(n))
}

// step returns by how much the share has to grow for n more bytes: by whole units, or else by all
// that other members could give. Pledged bytes are not theirs, so a wait for those would not end.
func (s *Share) step(n int64) int64 {
	others, _ := s.Split()
	if left := others - s.pledged(false); left > 0 { // otherwise Check refuses, or a pledge has just ended
		others = left
	}
	return min(s.r.Pool.WholeUnits(n), others)
}

// give lowers the share by as much of n as needs no eviction, and returns by how much.
func (s *Share) give(ctx context.Context, n int64) int64 {
	n = min(s.r.Pool.WholeUnits(n), s.r.Pool.Reservable())
	if n <= 0 {
		return 0
	}
	s.addOthers(n) // first, so that Split never counts these bytes in the peak
	if s.r.Pool.Reserve(ctx, n) != nil {
		s.addOthers(-n)
		return 0
	}
	return n
}

func (s *Share) addOthers(n int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.others += n
}

// reportLack asks the processes that have more than they need for n bytes. It does not wait.
func (s *Share) reportLack(n int64) {
	if s != nil && n > 0 {
		s.budget.Lack(n)
	}
}

// want tells the other processes that a waits for n bytes, if a is the oldest here. Zero ends the wait.
func (s *Share) want(a *Asker, n int64) {
	if s == nil {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case n > 0 && s.r.queue.IsOldest(&a.Waiter):
		s.placed = a
		s.budget.Want(n)
	case n == 0 && s.placed == a:
		s.placed = nil
		s.budget.Want(0)
	}
}

// tellProcesses is called before a sleeps. If a is the oldest in a room under a shared budget, it
// takes a place in the queue among processes. It gives up the places that it must not keep meanwhile.
func (a *Asker) tellProcesses(short *Shortage) {
	r := short.Room
	switch oldest := r.share != nil && r.queue.IsOldest(&a.Waiter); {
	case oldest && short.fromOthers > 0:
		a.keepPlaces(r.share)
		r.share.want(a, short.fromOthers)
	case oldest && r.queue.Ahead(&a.Waiter) != nil:
		a.keepPlaces(r.share)
		r.share.takePlace(a)
	default:
		a.keepPlaces(nil)
	}
}

// keepPlaces gives up a's places among processes, except in next and in the budgets whose names
// sort before it. next is where a is about to wait with a place, or nil.
//
// A call with a place keeps other processes from its part of that budget. Taking budgets in the
// order of their names means that two calls cannot wait for each other.
func (a *Asker) keepPlaces(next *Share) {
	for _, r := range a.rooms {
		s := r.share
		if s == nil || s == next || next != nil && s.Name() < next.Name() {
			continue
		}
		s.mu.Lock()
		if s.placed == a || s.placed != nil && r.queue.IsOldest(&a.Waiter) {
			s.placed = nil
			s.budget.Want(0)
		}
		s.mu.Unlock()
	}
}

// takePlace gets a, which waits behind a GiveBack, a place among processes. Without one, this
// process would have to give room to others that began to wait after a, and the GiveBack might
// never end.
func (s *Share) takePlace(a *Asker) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.placed == nil && s.r.queue.IsOldest(&a.Waiter) {
		s.placed = a
		s.budget.Want(1)
	}
}
