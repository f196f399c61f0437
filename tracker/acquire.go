package tracker

import (
	"context"

	"github.com/residency/residency/internal/engine"
)

// Acquire returns a lease on the bytes of a, once they are in m. It waits for
// conflicting tasks that were submitted before it, for conflicting leases, for room and for
// copies, as long as ctx lasts. Later tasks that conflict wait until the lease ends. After an
// error, contents are as before.
//
// It gives the error of a task that should have written what it reads, if that fails meanwhile,
// or failed earlier and no call has returned its error yet.
//
// Repeating an acquire whose bytes are in place is a hit, unless the buffer has a queued task. A
// hit takes no lock, calls no driver, ignores ctx, and allocates nothing unless the lease escapes.
func (m *Memory) Acquire(ctx context.Context, a Access) (*Lease, error) {
	return m.acquire(ctx, a, new(Lease)) // inlined, so the lease can live on the caller's stack
}

func (m *Memory) acquire(ctx context.Context, a Access, l *Lease) (*Lease, error) {
	if m != nil {
		if g := a.core().Latest(m.core().Core()); g != nil && !a.core().FollowsTasks() && l.core().Hit(g, a.core()) {
			return l, nil
		}
	}
	if err := m.core().Acquire(ctx, a.core(), l.core()); err != nil {
		return nil, err
	}
	return l, nil
}

// MaxSet is the largest number of accesses in one set.
const MaxSet = engine.MaxSet

// AcquireAll is like Acquire for a set of accesses, and returns their leases in
// order. It grants all or nothing, and holds nothing while it waits.
//
// A set succeeds once other leases end, if its aligned sizes fit the budget less
// held and locked bytes, and each fits the device's largest allocation.
// Otherwise it fails at once with an *OutOfMemoryError.
//
// Accesses that overlap do not block each other. If one of them writes they lie
// in one allocation, or the set fails with ErrAlignment.
func (m *Memory) AcquireAll(ctx context.Context, as ...Access) (Leases, error) {
	if err := m.core().CheckSet(len(as)); err != nil {
		return nil, err
	}
	ls, store := newLeases(len(as))
	if err := m.core().AcquireAll(ctx, sameAs[engine.Access](as), store); err != nil {
		return nil, err
	}
	return ls, nil
}

// AcquireAll is like Memory.AcquireAll for accesses that each name their memory
// with On. A write cannot overlap an access on another memory.
func (t *Tracker) AcquireAll(ctx context.Context, as ...Access) (Leases, error) {
	if err := t.core().CheckSet(len(as)); err != nil {
		return nil, err
	}
	ls, store := newLeases(len(as))
	if err := t.core().AcquireAll(ctx, sameAs[engine.Access](as), store); err != nil {
		return nil, err
	}
	return ls, nil
}

// newLeases makes n leases, in one allocation if they are few.
func newLeases(n int) (ls Leases, store []engine.Lease) {
	const few = 3
	if n <= few {
		both := new(struct {
			ls    [few]*Lease
			store [few]engine.Lease
		})
		ls, store = both.ls[:n:n], both.store[:n]
	} else {
		ls, store = make(Leases, n), make([]engine.Lease, n)
	}
	for i := range ls {
		ls[i] = (*Lease)(&store[i])
	}
	return ls, store
}
