package tracker

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/residency/residency/internal/alloc"
	"github.com/residency/residency/tracker/internal/queue"
)

// A request that finds no room joins the memory's queue. While it is first there,
// later requests allocate nothing, and each leased replica that it finds is marked
// awaited, which stops hits on it. So room can only grow until the request fits.

// hasTurn reports whether q may allocate in m: no earlier request waits for room there.
func (q *request) hasTurn(m *Memory, asked int64) bool {
	first := m.queue.Ahead(&q.waiter)
	return first == nil || q.block(wait{kind: waitTurn, memory: m, asked: asked, needsRelease: first.NeedsRelease.Load()})
}

// beginChange announces an allocation or an eviction. Until endChange, a search for
// victims sees its bytes neither as free nor as a replica. It returns m.changes.
func (m *Memory) beginChange() uint64 {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.changing++
	return m.changes
}

// endChange wakes the first request for room, unless that is self, which may be nil.
func (m *Memory) endChange(self *queue.Waiter, changed bool) {
	m.mu.Lock()
	if m.changing--; changed {
		m.changes++
	}
	m.mu.Unlock()
	m.queue.WakeFirst(self)
}

// roomGrew follows a change that has freed room at once.
func (m *Memory) roomGrew() {
	m.beginChange()
	m.endChange(nil, true)
}

// makeRoom calls take with d.Block, and evicts as long as that fails for lack of room.
func (q *request) makeRoom(m *Memory, d alloc.Demand, take func(alloc.Request) error) bool {
	for evictions := 0; ; {
		changes := m.beginChange()
		err := take(d.Block)
		m.endChange(&q.waiter, err == nil)
		if err == nil {
			m.member.split()
			return true
		}
		var full *alloc.FullError
		switch {
		case !errors.As(err, &full):
			return q.fail(m.allocationError(q.ctx, err))
		case q.purpose == forGathering && d.Block.MinHeadroom == 0:
			return q.fail(err)
		case q.purpose == forGathering:
			d.Block.MinHeadroom = 0
		case evictions > 2 && !slices.Contains(q.rooms, m): // others keep taking what it frees
			return q.block(wait{kind: waitTurn, memory: m, asked: d.Block.Size + d.Less})
		case q.evictFor(m, d, full, changes):
			evictions, q.evicted = evictions+1, true
		case d.Block.MinHeadroom > 0 && q.err == nil:
			d.Block.MinHeadroom = 0
		case d.Block.Placement > alloc.Snug && (q.err == nil || errors.As(q.err, new(*noFit))):
			d.Block.Placement = alloc.Snug // any gap is better than a wait
		default:
			return false
		}
	}
}

func (m *Memory) allocationError(ctx context.Context, err error) error {
	m.checkLost()
	if why := m.usable(); why != nil {
		return why
	}
	if cutShort(ctx, err) {
		return &WaitError{For: "freed memory of " + quote(m.name), Err: ctx.Err()}
	}
	return fmt.Errorf("tracker: allocating on %q: %w", m.name, err)
}

// evictFor frees what d lacks, and reports whether the allocation is worth another
// try. It evicts only if that is enough, so a request that has to wait, or fails,
// leaves the cache as it was.
func (q *request) evictFor(m *Memory, d alloc.Demand, full *alloc.FullError, changes uint64) bool {
	w := wait{kind: waitRoom, memory: m, asked: d.Block.Size + d.Less, cause: full.Driver}
	if err := m.checkSupply(&d, full, max(q.need(m), w.asked)); err != nil {
		return q.fail(err)
	}
	freed := m.freed.Load()
	s := victimSearch{m: m, q: q, scan: m.pool.Scan(d), mark: d.Block.MinHeadroom == 0 && slices.Contains(q.rooms, m)}
	if d.Block.MinHeadroom > 0 && q.coldAt != 0 {
		s.takes, s.coldAt = onlyCold, q.coldAt
	} else if m.stalled.Load() {
		s.takes = idleFirst
	}
	lack, shared := max(1, s.scan.Lack()), m.member != nil && !d.Refused
	if shared && m.member.grow(lack, d.Block) {
		return true
	}
	if s.run(); s.scan.Done() {
		if m.mayHaveMissedALowerPriority(freed) {
			return m.freed.Load() != freed || q.block(w)
		}
		if shared {
			m.member.reportLack(lack)
		}
		victims := s.victims()
		if q.err = nil; q.slideFor(victims) {
			return false
		}
		return q.queueFor(&s, d.Block, victims) || q.err == nil && q.evictNow(&s, victims)
	}
	if d.Block.MinHeadroom > 0 {
		return q.block(wait{kind: tryAgain})
	}
	return q.afterFailedSearch(&s, w, changes, shared)
}

// afterFailedSearch is the rest of evictFor when s has not found enough. It tries for room in the
// shared budget and in staging, and otherwise makes q wait with w, become exact, or fail.
func (q *request) afterFailedSearch(s *victimSearch, w wait, changes uint64, shared bool) bool {
	m, lack := s.m, s.scan.Lack()
	if shared && m.member.grow(lack, alloc.Request{}) {
		return true
	}
	staging := m.link.Reserved()
	if q.exact && staging > 0 && (staging >= lack || !s.leased) {
		err := m.shedStaging(q.ctx)
		return err == nil || q.fail(err)
	}
	m.mu.Lock()
	changing, changed := m.changing > 0, m.changes != changes
	m.mu.Unlock()
	if others, _ := m.member.split(); shared {
		w.lacks = min(m.pool.WholeUnits(lack), others)
	}
	switch alone := !s.leased && !changing; {
	case changed:
		return true
	case alone && q.exact && w.lacks == 0:
		return q.fail(&noFit{m, w.asked, w.cause})
	case !q.exact && (alone || staging+q.excess(m) >= lack):
		q.exact, w.kind = true, tryAgain
	}
	if w.needsRelease = !changing; s.sparedExpected && w.kind == waitRoom {
		m.mu.Lock()
		m.ranking.Refused()
		m.mu.Unlock()
	}
	return q.block(w)
}

// mayHaveMissedALowerPriority follows a search that began when m.freed had the given value. A
// search does not see the room of a replica that is out of the ranking and not yet freed.
func (m *Memory) mayHaveMissedALowerPriority(freed uint64) bool {
	if m.unlisted.Load() == freed {
		return false
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.ranking.HasPriorities()
}

// eventPatience is how long a request waits for a victim's events when it could have taken an
// idle one. A kernel can run for any time.
const eventPatience = 100 * time.Millisecond

// evictNow evicts what s has found, and waits for that.
func (q *request) evictNow(s *victimSearch, victims []*replica) bool {
	m, ctx := s.m, q.ctx
	if s.passedIdle {
		var stop func()
		ctx, stop = context.WithTimeout(ctx, eventPatience)
		defer stop()
	}
	var st stall
	if !q.late { // nobody waits for a late prefetch
		defer func() { st.count(q.chargedOn(m)) }()
	}
	for _, r := range victims {
		switch err := r.awaitEvents(ctx, &st); {
		case err != nil && q.ctx.Err() == nil:
			m.stalled.Store(true)
			return true
		case err != nil:
			return q.fail(err)
		}
	}
	err := m.evictAll(q.ctx, victims, eviction{forRoom: true})
	return err == nil || q.fail(err)
}

// need returns the bytes of m that q's replicas take, leaving out held ones.
func (q *request) need(m *Memory) (n int64) {
	for _, g := range q.groups {
		if g.first().mem == m && !g.mandatory {
			n += m.aligned(g.size())
		}
	}
	return n
}

// excess returns how much more of m q refers to than it needs.
func (q *request) excess(m *Memory) (n int64) {
	q.lock()
	defer q.unlock()
	for _, g := range q.groups {
		if r := g.replica; r != nil && r.memory == m && !g.mandatory {
			if n += max(r.cost(), m.aligned(r.size())) - m.aligned(g.size()); r.phase != planned && !r.exact {
				n++
			}
		}
	}
	return n
}

// withRoom is makeRoom for a request with no accesses. It waits as a miss does.
func (m *Memory) withRoom(q *request, d alloc.Demand, take func(alloc.Request) error) error {
	defer q.leaveRooms()
	size := d.Block.Size + d.Less
	for {
		if err := m.usable(); err != nil {
			return err
		}
		if size > maxSize || size > 0 && !m.canFit(m.aligned(size), m.aligned(d.Block.Size)) {
			return m.outOfMemory(size, nil)
		}
		if q.hasTurn(m, size) && q.makeRoom(m, d, take) {
			return nil
		}
		if err := q.backOff(); err != nil {
			return err
		}
	}
}

func (m *Memory) free(b alloc.Block) { m.warnOfFree(b.Free()) }

func (m *Memory) warnOfFree(err error) {
	if err != nil {
		m.t.log.Warn("freeing device memory failed", "memory", m.name, "error", err)
	}
}

// noWait is a context that has ended, for calls that must do only what they can
// do at once.
var noWait = func() context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return ctx
}()

// evictIdle meets d with replicas that have no lease, if it can. With noWait, it takes only
// those that need no wait and no write-back.
func (m *Memory) evictIdle(ctx context.Context, d alloc.Demand) {
	s := victimSearch{m: m, q: &request{}, scan: m.pool.Scan(d)}
	if ctx == noWait {
		s.takes = onlyClean
	}
	if s.run(); s.scan.Done() {
		_ = m.evictAll(ctx, s.victims(), eviction{forRoom: true}) // the caller sees whether it helped
	}
}

// freeForDriver gives some memory back to a driver that has run out, and reports whether it
// could. With noWait, it evicts only clean replicas.
func (m *Memory) freeForDriver(ctx context.Context) bool {
	before := m.pool.Stats().Allocated
	trim := func() bool {
		_ = m.pool.Trim(ctx) // judged by its effect
		return m.pool.Stats().Allocated < before
	}
	if trim() {
		return true
	}
	m.evictIdle(ctx, alloc.Demand{Refused: true})
	return trim()
}
