package room

import (
	"cmp"
	"sync"

	"github.com/google/btree"

	"github.com/residency/residency/internal/engine/queue"
)

// A request may pass the calls that wait for room, if it does not delay them:
//
//   - The first of them is stuck: it needs a release, and there has been none since it looked. So
//     a passer never takes what a release has just freed.
//   - The request is smaller than that one. Equals keep their order.
//   - All the replicas that passers use, its own included, fit beside the claims of those ahead. So
//     these are granted once the leases that were in their way have ended, whatever passers do.
//
// Hits would escape that count, so a stuck call awaits the idle replicas too.

// A Claim is the room that a waiting call needs in all. Nothing passes the zero Claim.
type Claim struct {
	Bytes int64
	Apart bool // it cannot count on a gap in a chunk that passers use
}

// passing is what a room knows of that. Its lock is taken before those of the queue and the pool.
type passing struct {
	mu sync.Mutex
	// Guarded by mu.
	claims  map[*queue.Waiter]Claim // of those in the queue
	bySize  *btree.BTreeG[sized]    // the same, less the zero ones
	stuck   *queue.Waiter           // the first, while it is stuck
	early   map[*queue.Waiter]bool  // those that would pass if it were
	passers footprint               // until they are idle, or nobody waits
}

type sized struct {
	bytes int64
	*queue.Waiter
}

func smaller(a, b sized) bool {
	return cmp.Or(cmp.Compare(a.bytes, b.bytes), cmp.Compare(a.Ticket(), b.Ticket())) < 0
}

// setClaim gives a, which is in the queue and about to wait out s, its claim.
func (r *Room) setClaim(a *Asker, s *Shortage) {
	p, c := &r.passing, a.Claim
	switch {
	case !r.mayBePassed(a, s):
		c = Claim{}
	case s.Unsaved != nil:
		c = Claim{c.Bytes + s.unsavedChunks, true}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.setClaimLocked(&a.Waiter, c)
}

// mayBePassed reports whether the budget alone decides when a has its room.
func (r *Room) mayBePassed(a *Asker, s *Shortage) bool {
	severalChunks := r.Pool.HasUnits() && a.Claim.Bytes > r.Info.MaxAlloc // each may lose the rest of a unit
	return a.Claim.Bytes > 0 && r.share == nil && s.Cause == nil && !r.crowded.Load() && !severalChunks
}

func (p *passing) setClaimLocked(w *queue.Waiter, c Claim) {
	if p.claims == nil {
		p.claims, p.early, p.bySize = map[*queue.Waiter]Claim{}, map[*queue.Waiter]bool{}, btree.NewG(16, smaller)
	}
	p.bySize.Delete(sized{p.claims[w].Bytes, w})
	delete(p.claims, w)
	if c.Bytes > 0 {
		p.claims[w] = c
		p.bySize.ReplaceOrInsert(sized{c.Bytes, w})
	}
}

// leave takes w out of the queue.
func (r *Room) leave(w *queue.Waiter) {
	p := &r.passing
	p.mu.Lock()
	defer p.mu.Unlock()
	p.setClaimLocked(w, Claim{})
	delete(p.early, w)
	r.queue.Leave(w)
	if p.stuck == w {
		p.stuck = nil
	}
	if r.queue.Empty() { // hits are allowed again, and their releases tell nobody
		p.passers = footprint{}
	}
	p.wakeSmallestLocked(nil)
}

// setStuck lets others pass w, which needs a release, if it is first and has not been woken again.
func (r *Room) setStuck(w *queue.Waiter) {
	p := &r.passing
	p.mu.Lock()
	defer p.mu.Unlock()
	if r.queue.Ahead(w) != nil || len(w.Woken()) > 0 || p.stuck == w {
		return
	}
	p.stuck = w
	p.wakeSmallestLocked(nil)
	for o := range p.early {
		o.Wake()
	}
	clear(p.early)
}

// wakeSmallestLocked wakes the waiter that is likeliest to pass now, unless that is self. If it
// does pass, its leaving wakes the next.
func (p *passing) wakeSmallestLocked(self *queue.Waiter) {
	if p.stuck == nil {
		return
	}
	if least, ok := p.bySize.Min(); ok && least.bytes < p.claims[p.stuck].Bytes && least.Waiter != self {
		least.Wake()
	}
}

// wakeSmallest follows a change that may have left room at hand.
func (r *Room) wakeSmallest(self *Asker) {
	if r.HasWaiters() {
		r.passing.mu.Lock()
		defer r.passing.mu.Unlock()
		r.passing.wakeSmallestLocked(self.waiter())
	}
}

// Eased follows a change that the first in the queue may be waiting for. It wakes that one, unless it
// is self, and nothing passes until it has looked again.
func (r *Room) Eased(self *Asker) {
	if r.HasWaiters() {
		p := &r.passing
		p.mu.Lock()
		defer p.mu.Unlock()
		if p.stuck != self.waiter() {
			p.stuck = nil
		}
		r.WakeFirst(self)
	}
}

// unstick follows a search for a, which may be nil, that has found victims.
func (r *Room) unstick(a *Asker) {
	if a.In(r) {
		p := &r.passing
		p.mu.Lock()
		defer p.mu.Unlock()
		if p.stuck == &a.Waiter {
			p.stuck = nil
		}
	}
}

// A Pass is what a request wants ahead of the calls that wait in one room.
type Pass struct {
	Replicas []Replica // that have their blocks; the caller holds the locks of their buffers
	More     int64     // the aligned bytes of those that have none yet
	Begun    bool      // it has been let pass before, and still has all those replicas
}

// Pass returns a *Shortage unless a may have p now. If p has all its blocks, they count as a passer's
// until Idle.
func (r *Room) Pass(a *Asker, p Pass) error {
	in := &r.passing
	in.mu.Lock()
	defer in.mu.Unlock()
	first := r.queue.Ahead(&a.Waiter)
	if first == nil {
		return nil
	}
	added := r.addPassersLocked(p.Replicas)
	size := p.More
	for _, rep := range p.Replicas {
		size += r.Aligned(rep.Slot().block.Size())
	}
	fits := size < in.claims[first].Bytes && r.fitsAheadLocked(a, p.More)
	passes := fits && (p.Begun || in.stuck == first)
	if !passes || p.More > 0 {
		for _, rep := range added {
			in.passers.remove(rep)
		}
	}
	if passes {
		return nil
	}
	if fits && a.In(r) {
		in.early[&a.Waiter] = true
	}
	return &Shortage{Room: r, Asked: size, NeedsRelease: !fits && first.NeedsRelease.Load()}
}

// MayUse reports whether a's lease of rep would keep no earlier call from its room. The caller holds
// the lock of its buffer.
func (r *Room) MayUse(a *Asker, rep Replica) bool {
	in := &r.passing
	in.mu.Lock()
	defer in.mu.Unlock()
	first := r.queue.Ahead(&a.Waiter)
	if first == nil {
		return true
	}
	if len(r.addPassersLocked([]Replica{rep})) > 0 {
		defer in.passers.remove(rep)
	}
	return r.Aligned(rep.Slot().block.Size()) < in.claims[first].Bytes && r.fitsAheadLocked(a, 0)
}

func (r *Room) addPassersLocked(all []Replica) (added []Replica) {
	for _, rep := range all {
		if b := rep.Slot().block; b.Cost() > 0 && r.passing.passers.add(rep, b, r.Pool) {
			added = append(added, rep)
		}
	}
	return added
}

// fitsAheadLocked reports whether the passers, and more bytes, leave room for the waiters ahead of a.
// Those are granted in rounds, each of as many as fit together.
func (r *Room) fitsAheadLocked(a *Asker, more int64) bool {
	passers, capacity := &r.passing.passers, r.Capacity()
	var round, need int64
	apart := !r.Pool.HasUnits() // only with units is every chunk an arena
	for w := range r.queue.Before(&a.Waiter) {
		c := r.passing.claims[w]
		if round += c.Bytes; round > capacity {
			round = c.Bytes
		}
		need, apart = max(need, round), apart || c.Apart
		if c.Bytes == 0 || need+passers.bytes+more > capacity {
			return false
		}
	}
	_, lessFixed := r.Pool.Room(r.Pool.Budget()) // a budget of nothing falls short by the chunks of fixed blocks
	inNewChunks := r.Pool.WholeUnits(r.Pool.Budget()-r.reserved.Load()) + lessFixed - passers.chunks
	return need <= inNewChunks || !apart && lessFixed == 0 && passers.leavesGap(need)
}

// Idle reports that an awaited replica has no lease, pending or not. The caller holds the lock of its buffer.
func (r *Room) Idle(rep Replica, self *Asker) {
	p := &r.passing
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.passers.remove(rep) {
		p.wakeSmallestLocked(self.waiter())
	}
}

// isPasser reports whether rep counts as a passer's.
func (r *Room) isPasser(rep Replica) bool {
	r.passing.mu.Lock()
	defer r.passing.mu.Unlock()
	_, is := r.passing.passers.places[rep]
	return is
}

// awaitIdle stops hits on the replicas that s, which has failed, would have taken.
func (s *search) awaitIdle(short *Shortage) {
	if a := s.d.Asker; short.NeedsRelease && a.In(s.r) && s.r.mayBePassed(a, short) && !s.r.IsBehind(a) {
		for _, v := range s.taken {
			v.Item.Await()
		}
	}
}
