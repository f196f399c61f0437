package coherence

import (
	"context"
	"math/bits"
	"slices"

	"github.com/residency/residency/internal/engine/event"
	"github.com/residency/residency/internal/engine/queue"
	"github.com/residency/residency/internal/engine/room"
	"github.com/residency/residency/internal/recycle"
)

// A Request is one call that takes the slow path, as its buffers see it. Its goroutine owns it.
// The engine calls Add for each access, and Arrange. Then it repeats Attempt until that grants the
// leases, and ends with HandOver once their bytes are in place.
type Request struct {
	Purpose Purpose
	Try     bool
	Exact   bool // it takes no more room than it needs, and staging gives way to it
	Evicted bool // it has had to make room
	Asker   room.Asker

	Parts  []*Part  // by buffer id, then by lowest byte; none is empty
	groups []*group // largest first, so that smaller ones can share their replicas
	states []*State // by buffer id: the order of their locks

	merged  bool          // its reads that overlap share replicas
	entries []queue.Entry // one for each part, while it is in its buffers' queues
	pages   int64         // the bytes of the host that it last had to pay for
	inJob   bool          // a job has its parts
	allocation

	partStore  []Part
	groupStore []group
}

// A Purpose is what a request is made for.
type Purpose uint8

// The purposes.
const (
	ForLease    Purpose = iota
	ForPrefetch         // a lease that is not counted as an acquire
	ForLock             // a range lock, with no need for the bytes
	ForHold             // a replica of exactly the bytes, with no range lock
)

// A Part is one access of a request.
type Part struct {
	Target
	q     *Request
	index int // among the accesses
	group *group

	// Set once it is granted.
	record  *Record
	Earlier []*Record  // the pending leases that it follows
	Promise *event.Job // that its replica waits for, if any
	Need    Need
	Job     *event.Job // that fetches its bytes, if any

	kept   *retention // while its job has yet to fetch purgeable bytes
	missed bool       // it needed an allocation or a copy
}

// Record returns the record of a granted part.
func (p *Part) Record() *Record { return p.record }

// Begin readies q, which is zero or has been Reset, for n accesses.
func (q *Request) Begin(why Purpose, n int) {
	q.Purpose, q.Exact = why, why == ForHold
	q.partStore, q.Parts = slices.Grow(q.partStore, n), slices.Grow(q.Parts, n)
}

// Add checks the next access, which has a buffer.
func (q *Request) Add(m *Memory, a Access) error {
	q.partStore = q.partStore[:len(q.partStore)+1]
	p := &q.partStore[len(q.partStore)-1]
	if err := p.Resolve(m, a); err != nil {
		return err
	}
	p.q, p.index, q.Try = q, len(q.partStore)-1, q.Try || a.Has(Try)
	if !p.Shape.Empty() {
		q.Parts = append(q.Parts, p)
	}
	return nil
}

// Arrange orders the parts, and groups those that have to share a replica.
func (q *Request) Arrange() error {
	if len(q.Parts) >= LargeSet {
		q.moveIntoOrder()
	}
	slices.SortFunc(q.Parts, byPlace)
	// A waiter that is in no buffer's queue, or waits in one memory while it uses another, has no
	// other way to hear of a teardown.
	q.Asker.Alert = q.Try || q.Purpose == ForHold
	for i, p := range q.Parts {
		if i == 0 || p.State != q.Parts[i-1].State {
			q.states = append(q.states, p.State)
		}
		q.Asker.Alert = q.Asker.Alert || p.mem != q.Parts[0].mem
	}
	return q.formGroups()
}

// LargeSet is the number of accesses from which the processor's cache decides what a set costs. Such
// a set goes through its bytes in order. Otherwise the scattered rows of bench/link take half as long again.
const LargeSet = 256

// moveIntoOrder moves the parts into the order of their lowest bytes, as every step goes through them.
// Integers sort several times faster than parts, and nearly always decide the order.
func (q *Request) moveIntoOrder() {
	const indexBits = 16 // enough for any set
	keys, shift := make([]uint64, len(q.Parts)), 0
	for _, p := range q.Parts {
		shift = max(shift, bits.Len64(uint64(p.Shape.Bounds().Lo))+indexBits-64)
	}
	for i, p := range q.Parts {
		keys[i] = uint64(p.Shape.Bounds().Lo)>>shift<<indexBits | uint64(i)
	}
	slices.Sort(keys)
	sorted := make([]Part, len(keys))
	for i, key := range keys {
		sorted[i] = *q.Parts[uint16(key)]
	}
	for i := range sorted {
		q.Parts[i] = &sorted[i]
	}
}

// maxReused is the number of accesses up to which a request's slices are worth keeping.
const maxReused = 8

// Reset readies q, which has succeeded, for another call, and reports whether it could. That spares
// a small miss half of its allocations: BenchmarkMiss.
func (q *Request) Reset() bool {
	if q.inJob || q.Asker.Woken() != nil || len(q.partStore) > maxReused || len(q.groups) != len(q.Parts) {
		return false
	}
	q.Purpose, q.Try, q.Evicted, q.merged = 0, false, false, false
	q.Parts, q.groups, q.states = recycle.Emptied(q.Parts), recycle.Emptied(q.groups), recycle.Emptied(q.states)
	q.partStore, q.groupStore = recycle.Emptied(q.partStore), recycle.Emptied(q.groupStore)
	q.resetAllocation()
	q.Asker.Reset()
	return true
}

// Uses reports whether q has an access to b.
func (q *Request) Uses(b *Buffer) bool { return slices.Contains(q.states, b.Used()) }

// Covers reports whether one part of q has all the bytes of a, in m.
func (q *Request) Covers(m *Memory, a Access) bool {
	var t Target
	return q.Uses(a.Buffer()) && t.Resolve(m, a) == nil &&
		slices.ContainsFunc(q.Parts, func(p *Part) bool { return p.State == t.State && p.mem == m && p.Shape.Covers(t.Shape) })
}

// On returns the first of q's parts in m, or nil.
func (q *Request) On(m *Memory) *Part {
	if i := slices.IndexFunc(q.Parts, func(p *Part) bool { return p.mem == m }); i >= 0 {
		return q.Parts[i]
	}
	return nil
}

// CheckDeadline returns the error of ctx once in many steps of a loop, so that a large set
// notices its end.
func CheckDeadline(ctx context.Context, step int) error {
	if step%512 == 511 {
		return ctx.Err()
	}
	return nil
}

func (q *Request) lock() {
	for _, st := range q.states {
		st.mu.Lock()
	}
}

func (q *Request) unlock() {
	for _, st := range q.states {
		st.mu.Unlock()
	}
}
