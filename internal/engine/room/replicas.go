package room

import (
	"math/bits"
	"slices"

	"github.com/residency/residency/evict"
	"github.com/residency/residency/internal/alloc"
	"github.com/residency/residency/internal/engine/ledger"
	"github.com/residency/residency/internal/engine/ranking"
)

// This file lists a room's replicas, and tells the policy what happens to them. The caller of a
// method that takes a replica holds the lock of its buffer, unless the method says otherwise.

// A Replica is the place of some bytes in a room.
type Replica interface {
	// These take no lock. About needs that of the replica's buffer, and leaves the sizes to the room.
	Entry() *ranking.Entry
	Slot() *Slot
	Account() *ledger.Account
	About() evict.Entry

	// These take the lock of the replica's buffer.
	Standing() Standing
	// Await stops hits on a replica. If that is in use, its release will call Eased.
	Await() Standing
	// Tail is asked only of a table.
	Tail() Tail
}

// A Slot is the room's part of a replica.
type Slot struct {
	rank  ranking.Entry // guarded by Room.mu
	block alloc.Block   // written under Room.mu and the buffer's lock, so either is enough to read it
}

// Entry returns the slot's place in the ranking.
func (s *Slot) Entry() *ranking.Entry { return &s.rank }

// Block returns the replica's block. That is zero for adopted memory, and once it has been given up.
func (s *Slot) Block() alloc.Block { return s.block }

// Add lists and ranks a replica that has just got its block.
func (r *Room) Add(rep Replica, block alloc.Block) {
	r.lock()
	defer r.mu.Unlock()
	r.ranking.Add(rep)
	r.setBlockLocked(rep, block)
	r.rankLocked(rep)
	r.selfCheckLocked()
}

func (r *Room) setBlockLocked(rep Replica, block alloc.Block) {
	s := rep.Slot()
	rep.Account().Grow(block.Cost() - s.block.Cost())
	s.block = block
}

func (r *Room) rankLocked(rep Replica) {
	r.changes++ // a search under way may be past its place
	r.ranking.Rank(rep.Entry(), r.about(rep))
}

// unrankLocked makes a replica that is ranked or unsaved merely listed.
func (r *Room) unrankLocked(rep Replica, forRoom bool) {
	r.skipIfExpectedLocked(rep, forRoom)
	r.unsaved.remove(rep)
	r.ranking.Unrank(rep.Entry(), forRoom)
}

func (r *Room) about(rep Replica) evict.Entry {
	about := rep.About()
	about.Size, about.Budget = rep.Slot().block.Cost(), r.Pool.Budget()
	return about
}

// Remove takes a replica off the list. Free has to follow. forRoom tells the policy that the
// bytes may well come back.
func (r *Room) Remove(rep Replica, forRoom bool) {
	r.removed.Add(1)
	r.lock()
	defer r.mu.Unlock()
	r.unrankLocked(rep, forRoom)
	r.removeTableLocked(rep)
	if r.ranking.Remove(rep.Entry(), forRoom) {
		rep.Account().Add(ledger.PrefetchesWasted, 1)
	}
	rep.Account().Grow(-rep.Slot().block.Cost())
}

// Free frees the block of a removed replica, if it has one. It may call the driver, so the
// caller holds no lock.
func (r *Room) Free(rep Replica) {
	if b := rep.Slot().block; b.Cost() > 0 {
		r.FreeBlock(b)
	}
	r.freed.Add(1)
	r.WakeFirst(nil) // it may be waiting to look for a lower priority again
}

// GiveUp takes a replica from the policy, and returns its block. The replica stays listed, so that
// the loss of the device reaches its bytes.
func (r *Room) GiveUp(rep Replica, forRoom bool) alloc.Block {
	r.lock()
	defer r.mu.Unlock()
	block := rep.Slot().block
	r.unrankLocked(rep, forRoom)
	r.setBlockLocked(rep, alloc.Block{})
	return block
}

// Restore undoes GiveUp.
func (r *Room) Restore(rep Replica, block alloc.Block) {
	r.lock()
	defer r.mu.Unlock()
	r.setBlockLocked(rep, block)
	r.rankLocked(rep)
}

// Extend is Block.Extend for a replica. Resize has to follow, before the buffer's lock is dropped.
func (r *Room) Extend(rep Replica, before, size int64) (alloc.Block, bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	block, ok := rep.Slot().block.Extend(before, size)
	if ok {
		r.changes++ // a search under way has the old block, and would find the new one impossible to free
	}
	return block, ok
}

// Resize gives a replica the larger or smaller block that resize makes of its own. A policy cannot
// be told of a new size, so the replica is ranked afresh if it shrinks or passes a power of two.
func (r *Room) Resize(rep Replica, resize func(alloc.Block) alloc.Block) {
	r.lock() // before the pool has any room back, or that could be counted twice
	defer r.mu.Unlock()
	before := rep.Slot().block.Cost()
	r.setBlockLocked(rep, resize(rep.Slot().block))
	if now := rep.Slot().block.Cost(); now < before || bits.Len64(uint64(now)) != bits.Len64(uint64(before)) {
		r.ranking.Rerank(rep.Entry(), r.about(rep))
	}
}

// Rerank follows a change to what About returns.
func (r *Room) Rerank(rep Replica) {
	r.lock()
	defer r.mu.Unlock()
	r.ranking.Rerank(rep.Entry(), r.about(rep))
}

// Hold takes a replica that costs some bytes away from the policy.
func (r *Room) Hold(rep Replica, cost int64) {
	r.held.Add(cost)
	r.holding.Add(1)
	rep.Slot().block.Fix(true)
	r.lock()
	r.unrankLocked(rep, false)
	r.mu.Unlock()
	r.queue.WakeAll() // some may never fit now
}

// Unhold undoes Hold. The policy gets the replica back if it stays.
func (r *Room) Unhold(rep Replica, cost int64, stays bool) {
	r.held.Add(-cost)
	r.holding.Add(-1)
	rep.Slot().block.Fix(false)
	if stays {
		r.lock()
		r.rankLocked(rep)
		r.mu.Unlock()
		r.Grew()
	}
}

// HasHolds reports whether any replica is held or adopted. It needs no lock.
func (r *Room) HasHolds() bool { return r.holding.Load() != 0 }

// Replicas returns the listed replicas. It needs no lock.
func (r *Room) Replicas() []Replica {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Collect(r.ranking.All)
}

// Uses tells the policy of acquires, while the room is locked.
type Uses struct{ r *Room }

// Add reports n acquires of a replica.
func (u Uses) Add(rep Replica, n int) {
	if u.r.ranking.Acquired(rep.Entry(), n) {
		rep.Account().Add(ledger.PrefetchesUsed, 1)
	}
}

// Use reports a use of a replica that is no acquire.
func (r *Room) Use(rep Replica) {
	r.lock()
	defer r.mu.Unlock()
	Uses{r}.Add(rep, 1)
}

// Prefetched reports a prefetch of a replica, and whether that allocated or copies.
func (r *Room) Prefetched(rep Replica, missed bool) {
	r.lock()
	defer r.mu.Unlock()
	r.ranking.Prefetched(rep.Entry(), missed)
}

// Hint reports when a replica is next needed.
func (r *Room) Hint(rep Replica, next int64) {
	r.lock()
	defer r.mu.Unlock()
	r.ranking.Hint(rep.Entry(), next)
}

// SetWorth reports whether evicting a replica costs a write-back, and whether it has no valid byte.
func (r *Room) SetWorth(rep Replica, dirty, worthless bool) {
	if rep.Entry().HasWorth(dirty, worthless) {
		return
	}
	r.lock()
	saved := !dirty && r.unsaved.remove(rep)
	if saved {
		r.rankLocked(rep)
	}
	r.ranking.SetWorth(rep.Entry(), dirty, worthless)
	r.mu.Unlock()
	if saved {
		r.Grew()
	}
}

// SetDoubtful reports whether a replica has a pending lease that is not certain to settle.
func (r *Room) SetDoubtful(rep Replica, is bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.ranking.SetDoubtful(rep.Entry(), is)
}

// Now returns a time after every use so far, for Cold.Before. It needs no lock.
func (r *Room) Now() uint64 {
	r.lock()
	defer r.mu.Unlock()
	return r.ranking.Now()
}
