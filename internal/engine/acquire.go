package engine

import (
	"context"
	"slices"

	"github.com/residency/residency/internal/engine/coherence"
	"github.com/residency/residency/internal/engine/fault"
)

// Acquire makes l a lease for a on m.
func (m *Memory) Acquire(ctx context.Context, a Access, l *Lease) error {
	if err := m.checkKind(); err != nil {
		return err
	}
	var one [1]Lease
	var err error
	switch {
	case a.FollowsTasks():
		err = m.t.acquire(ctx, m, []Access{a}, one[:])
	case m.t.memoryFor(m, a) == m && l.Enter(&m.mem, a, nil) || m.t.takeEmpty(m, a, l):
		return nil
	default:
		err = m.t.newRequest(ctx, coherence.ForLease).miss(m, []Access{a}, one[:])
	}
	l.Take(&one[0])
	return err
}

// MaxSet is tracker.MaxSet.
const MaxSet = 1<<16 - 1 // a gate counts that many writers

// CheckSet refuses a set of n accesses for m.
func (m *Memory) CheckSet(n int) error {
	if n > MaxSet {
		return fault.New(fault.ErrRange, "a set of %d accesses is past the limit of %d", n, MaxSet)
	}
	return m.checkKind()
}

// CheckSet refuses a set of n accesses for t.
func (t *Tracker) CheckSet(n int) error {
	if t.Host() == nil {
		return t.check()
	}
	return t.host.CheckSet(n)
}

// AcquireAll fills out with a lease for each access, once CheckSet has accepted them.
func (m *Memory) AcquireAll(ctx context.Context, as []Access, out []Lease) error {
	return m.t.acquire(ctx, m, as, out)
}

// AcquireAll is Memory.AcquireAll for accesses that each name their memory.
func (t *Tracker) AcquireAll(ctx context.Context, as []Access, out []Lease) error {
	return t.acquire(ctx, nil, as, out)
}

// acquire takes the leases for accesses that were given to m, or to the tracker if m is nil.
func (t *Tracker) acquire(ctx context.Context, m *Memory, as []Access, out []Lease) error {
	if !slices.ContainsFunc(as, Access.FollowsTasks) {
		return t.take(ctx, m, as, out)
	}
	place, err := t.follow(ctx, m, as, false)
	if err != nil {
		return err
	}
	err = t.take(ctx, m, as, out)
	place.end(err == nil)
	return err
}

// take is acquire for a call that has no task left to follow.
func (t *Tracker) take(ctx context.Context, m *Memory, as []Access, out []Lease) error {
	if len(as) > 0 && t.hitAll(m, as, out) {
		return nil
	}
	return t.newRequest(ctx, coherence.ForLease).miss(m, as, out)
}

// hitAll enters the gates of a set one by one, and backs out of all if one is shut.
func (t *Tracker) hitAll(m *Memory, as []Access, out []Lease) bool {
	for i, a := range as {
		on := t.memoryFor(m, a)
		if on == nil || !out[i].Enter(&on.mem, a, out[:i]) && !t.takeEmpty(m, a, &out[i]) {
			coherence.BackOut(out[:i])
			return false
		}
	}
	return true
}

// takeEmpty makes l the lease for a, if that is a sound access to no bytes.
func (t *Tracker) takeEmpty(m *Memory, a Access, l *Lease) bool {
	if !a.MayBeEmpty() {
		return false
	}
	var target coherence.Target
	if t.resolve(m, a, &target) != nil || !target.Shape.Empty() {
		return false
	}
	l.SetEmpty(a)
	return true
}

// lockRange takes the range lock of a in l, and moves nothing. It follows no task.
func (t *Tracker) lockRange(ctx context.Context, a Access, l *[1]Lease) error {
	return t.newRequest(ctx, coherence.ForLock).miss(memoryOf(a.Buffer().Home()), []Access{a}, l[:])
}

// lockInOrder is lockRange after the tasks that conflict with a. If a reads, it also returns the
// bytes that failed tasks never wrote.
func (t *Tracker) lockInOrder(ctx context.Context, a Access, l *[1]Lease) (unwritten, err error) {
	if !a.FollowsTasks() {
		return nil, t.lockRange(ctx, a, l)
	}
	place, err := t.follow(ctx, t.host, []Access{a}, true)
	if err != nil {
		return nil, err
	}
	err = t.lockRange(ctx, a, l)
	place.end(err == nil)
	return place.unwritten, err
}
