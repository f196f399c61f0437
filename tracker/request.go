package tracker

import (
	"context"
	"math/bits"
	"slices"
	"sync"

	"github.com/residency/residency/internal/recycle"
	"github.com/residency/residency/region"
	"github.com/residency/residency/tracker/internal/queue"
)

// A request is one call that takes the slow path. Its goroutine owns it.
type request struct {
	t       *Tracker
	ctx     context.Context
	purpose purpose
	try     bool

	parts  []*part  // by buffer id, then by lowest byte; none is empty
	groups []*group // largest first, so that smaller ones can share their replicas
	states []*state // by buffer id: the order of their locks

	// Why the latest step returned false: err if that is set, and otherwise wait.
	wait wait
	err  error

	exact     bool               // it takes no more room than it needs, and staging gives way to it
	merged    bool               // its reads that overlap share replicas
	allocated []*replica         // all that it has, in any attempt
	extended  []extension        // likewise
	sources   map[*replica]int64 // the bytes that its new replicas may get from each
	heir      *group             // that it is allocating for, if that may be promised a block
	evicted   bool               // it had to make room
	late      bool               // it is a prefetch that has moved to a goroutine, and may wait
	coldAt    uint64             // of the growth that it is allocating for

	prepaid      int64  // bytes of the host's budget that it has reserved for pages
	lateAttempts uint64 // latePrefetches.attempts, before it last looked

	waiter  queue.Waiter
	entries []queue.Entry // one for each part, while it is in its buffers' queues
	rooms   []*Memory     // whose queues for room it is in
	counted bool          // as a wait, in the statistics
	inJob   bool          // a job has its parts

	partStore  []part
	groupStore []group
}

// spareRequests keeps requests of a few accesses for their slices, which spares a small
// miss half of its allocations. BenchmarkMiss and BenchmarkTaskChain measure it.
var spareRequests = sync.Pool{New: func() any { return new(request) }}

const maxRecycled = 8 // accesses

// recycle ends the use of q, which has succeeded.
func (q *request) recycle() {
	if q.inJob || q.waiter.Woken() != nil || len(q.partStore) > maxRecycled || len(q.groups) != len(q.parts) {
		return
	}
	*q = request{
		parts: recycle.Emptied(q.parts), groups: recycle.Emptied(q.groups), states: recycle.Emptied(q.states),
		allocated: recycle.Emptied(q.allocated), partStore: recycle.Emptied(q.partStore), groupStore: recycle.Emptied(q.groupStore),
	}
	spareRequests.Put(q)
}

// A purpose is what a request is made for.
type purpose uint8

const (
	forLease     purpose = iota
	forPrefetch          // a lease that is not counted as an acquire
	forLock              // a range lock, with no need for the bytes
	forReplica           // a replica of exactly the bytes, with no range lock
	forGathering         // any replica that has them, in free room, with no range lock
)

func (p purpose) locksRange() bool { return p < forReplica }

// A part is one access of a request.
type part struct {
	grantKey
	q      *request
	src    *handle
	st     *state
	shape  region.Shape
	flags  flags
	index  int // among the accesses
	group  *group
	record *record    // set once granted
	kept   *retention // while its job has yet to fetch purgeable bytes
	missed bool       // it needed an allocation or a copy
}

func (p *part) writes() bool { return p.flags&writes != 0 }

func (p *part) String() string {
	return "bytes " + p.shape.String() + " of buffer " + quote(p.st.buf.name())
}

// resolveAccess checks an access given to m, or to the tracker if m is nil.
func (t *Tracker) resolveAccess(m *Memory, a Access, p *part) error {
	b, err := a.src.bufferOf(t)
	if err != nil {
		return err
	}
	if m, err = t.memoryFor(m, a.flags); err != nil {
		return err
	}
	if err := m.open(); err != nil {
		return err
	}
	st, err := b.state()
	if err != nil {
		return err
	}
	*p = part{grantKey: grantKey{a.at, m, a.flags & layoutBits}, src: a.src, st: st, flags: a.flags & optionBits}
	if v := a.src.view; v != nil {
		p.shape, err = v.shape, v.err
	} else if a.at.lo < 0 || a.at.lo > a.at.hi || a.at.hi > b.count {
		err = fail(ErrRange, "[%d,%d) of buffer %q with %d elements", a.at.lo, a.at.hi, b.name(), b.count)
	} else {
		p.shape = region.Contiguous(region.Range{Lo: int64(a.at.lo) * b.elem, Hi: int64(a.at.hi) * b.elem})
	}
	switch {
	case err != nil || !p.writes():
		return err
	case b.readOnly:
		return fail(ErrReadOnly, "a write to buffer %q", b.name())
	case p.shape.Aliased():
		return fail(ErrOverlap, "a write through a view of buffer %q that names an element twice", b.name())
	}
	return nil
}

// resolve turns accesses given to m, or to the tracker if m is nil, into q's parts
// and groups.
func (q *request) resolve(m *Memory, as []Access) error {
	checked := m
	if m == nil || q.purpose == forLock { // which may be on the disk
		checked = q.t.host
	}
	if err := checked.check(q.ctx); err != nil {
		return err
	}
	q.partStore, q.parts = slices.Grow(q.partStore, len(as))[:len(as)], slices.Grow(q.parts, len(as))
	for i, a := range as {
		p := &q.partStore[i]
		if err := q.t.resolveAccess(m, a, p); err != nil {
			return err
		}
		if err := q.checkDeadline(i); err != nil {
			return err
		}
		p.q, p.index = q, i
		q.try = q.try || a.flags&try != 0
		if !p.shape.Empty() {
			q.parts = append(q.parts, p)
		}
	}
	q.sortParts()
	for i, p := range q.parts {
		if i == 0 || p.st != q.parts[i-1].st {
			q.states = append(q.states, p.st)
		}
	}
	if err := q.ctx.Err(); err != nil {
		return err
	}
	if err := q.formGroups(); err != nil {
		return err
	}
	return q.prepareMemories()
}

// largeSet is the number of accesses from which the processor's cache decides what a set costs.
const largeSet = 256

// sortParts orders q.parts. Those of a large set are also moved into that order, as every
// step of a miss goes through them.
func (q *request) sortParts() {
	if len(q.parts) < largeSet {
		slices.SortFunc(q.parts, byPlace)
		return
	}
	// Integers sort several times faster than parts, and nearly always decide the order.
	const indexBits = 16 // enough for MaxSet
	keys, shift := make([]uint64, len(q.parts)), 0
	for _, p := range q.parts {
		shift = max(shift, bits.Len64(uint64(p.shape.Bounds().Lo))+indexBits-64)
	}
	for i, p := range q.parts {
		keys[i] = uint64(p.shape.Bounds().Lo)>>shift<<indexBits | uint64(i)
	}
	slices.Sort(keys)
	sorted := make([]part, len(keys))
	for i, key := range keys {
		sorted[i] = *q.parts[uint16(key)]
	}
	for i := range sorted {
		q.parts[i] = &sorted[i]
	}
	slices.SortFunc(q.parts, byPlace)
}

// prepareMemories notices lost devices, and gives buffers from Allocate their host
// bytes. Neither can be done under a lock.
func (q *request) prepareMemories() error {
	for i, p := range q.parts {
		if (i == 0 || p.mem != q.parts[i-1].mem) && p.mem.checkLost() {
			return p.mem.usable()
		}
		if p.mem.isHost() && q.purpose != forLock && !p.st.buf.onDisk {
			if err := p.st.buf.needBytes(); err != nil {
				return err
			}
		}
	}
	return nil
}

// checkDeadline returns the error of q's context, once in many steps of a loop.
func (q *request) checkDeadline(step int) error {
	if step%512 == 511 {
		return q.ctx.Err()
	}
	return nil
}

func (q *request) lock() {
	for _, st := range q.states {
		st.mu.Lock()
	}
}

func (q *request) unlock() {
	for _, st := range q.states {
		st.mu.Unlock()
	}
}
