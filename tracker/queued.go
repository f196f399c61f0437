package tracker

import (
	"context"
	"slices"

	"github.com/residency/residency/internal/alloc"
)

// This file finds room for an Async lease or a prefetch without waiting. It also keeps them
// from giving memory back to the driver, which can wait for the whole device.

const (
	maxPromises = 256 // under way in one memory; past that, requests wait
	maxHeirs    = 64  // a larger set waits, and writes its victims back together

	// A substitute is evicted in place of the policy's victims, because its block has the right
	// size. It is among the first quarter of the policy's order, within these bounds.
	minSubstitutes, maxSubstitutes = 4, 32
	// A victim that substitutes have spared so often is evicted too.
	maxSpared = 8
	// Failing a substitute, a victim's block may be this many times too large, until the promise
	// is kept.
	maxOversize = 4
)

// queueFor makes room for q.heir with no wait, given the victims that s has found. It returns
// false if they have to be evicted now, or with q.err set.
func (q *request) queueFor(s *victimSearch, req alloc.Request, victims []*replica) bool {
	if q.heir == nil {
		return false
	}
	found := make([]victim, len(victims))
	for i, r := range victims {
		found[i] = r.asVictim()
	}
	anyBlockServes := req.Placement == alloc.Anywhere && req.MinHeadroom == 0
	if anyBlockServes && s.m.pool.Caches() && q.takeOverOne(s, found, s.m.aligned(req.Size)) {
		return true
	}
	q.postponeFor(s.m, found)
	return false
}

func anySlow(victims []victim) bool {
	return slices.ContainsFunc(victims, func(v victim) bool { return v.slow })
}

// takeOverOne gets one block of size bytes for q.heir: that of a victim, of a substitute, or of a
// victim that is too large. It does nothing if evicting the victims would be as quick.
func (q *request) takeOverOne(s *victimSearch, victims []victim, size int64) bool {
	i := slices.IndexFunc(victims, func(v victim) bool { return v.block.Suits(size) })
	if !anySlow(victims) && (i >= 0 || s.scan.InPlace()) {
		return false
	}
	if i >= 0 && q.takeOver(s, victims[i]) {
		return true
	}
	if v, ok := s.substitute(size); ok && q.takeOver(s, v) {
		s.spare(victims)
		return true
	}
	return slices.ContainsFunc(victims, func(v victim) bool {
		fits := size <= v.block.Cost() && v.block.Cost() <= maxOversize*size
		return v.slow && fits && v.block.Shrinks() && q.takeOver(s, v)
	})
}

// takeOver gets the block of v for q.heir: by a promise, or else through the pool.
func (q *request) takeOver(s *victimSearch, v victim) bool {
	switch {
	case q.err != nil:
		return false
	case v.slow && s.m.promises.Load() < maxPromises:
		return q.inherit(v.r)
	case v.busy && q.late:
		return false
	}
	return q.evictNow(s, []*replica{v.r})
}

// spare notes that a substitute went in place of victims. If the policy's first choice is spared
// again and again, nobody asks for blocks of its size any more, and it would stay for ever. So
// then a goroutine evicts it, and the other idle victims.
func (s *victimSearch) spare(victims []victim) {
	m := s.m
	m.mu.Lock()
	overdue := s.firstIdle != nil && s.firstIdle.rank.Spare() >= maxSpared
	m.mu.Unlock()
	if !overdue {
		return
	}
	idle := []*replica{s.firstIdle}
	for _, v := range victims {
		if !v.busy && v.r != s.firstIdle {
			idle = append(idle, v.r)
		}
	}
	m.t.jobs.Go(func() { _ = m.evictAll(context.Background(), idle, eviction{forRoom: true}) }) // after a failure they stay
}

// substitute returns a replica whose block suits size bytes, and that is nearly as good a victim
// as those that s has found.
func (s *victimSearch) substitute(size int64) (fallback victim, ok bool) {
	m := s.m
	m.mu.Lock()
	batch := m.ranking.Next(m.ranking.NewSearch(), min(max(m.ranking.Len()/4, minSubstitutes), maxSubstitutes))
	m.mu.Unlock()
	for _, c := range batch {
		if c.Priority > s.priority {
			break
		}
		switch v, class := s.classify(c); {
		case class != idleClass && class != busyClass || !v.block.Suits(size):
		case !v.young:
			return v, true
		case !ok:
			fallback, ok = v, true
		}
	}
	return fallback, ok
}
