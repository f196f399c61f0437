package tracker

import (
	"context"
	"slices"

	"github.com/residency/residency/tracker/internal/gate"
	"github.com/residency/residency/tracker/internal/ledger"
)

// This file is the lock-free path. Nothing in it takes a lock or calls a driver,
// except to hand over to the slow path. Package gate says why a hit is safe.

// rules has the rule for each mode of access.
var rules = [modeBits + 1]gate.Rule{reads: gate.Read.Rule(), writes: gate.Write.Rule(), reads | writes: gate.Write.Rule()}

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
	if g, r := a.latest(m), &rules[a.flags&modeBits]; g != nil && !a.followsTasks() && g.gate.Hit(r) {
		l.g, l.mode = g, r.Mode
		return l, nil
	}
	return m.acquireOther(ctx, a, l)
}

// latest returns the latest grant of a's source, if that is the one for a on m.
func (a Access) latest(m *Memory) *grant {
	if a.src == nil {
		return nil
	}
	if g := a.src.last.Load(); g != nil && g.at == a.at && g.mem == m && g.layout == a.flags&^(modeBits|async|try|scheduled) {
		return g
	}
	return nil
}

func (m *Memory) acquireOther(ctx context.Context, a Access, l *Lease) (*Lease, error) {
	if m == nil || m.t == nil || m.isDisk() {
		return nil, m.check(ctx)
	}
	if !mayFollowTasks(a) {
		return m.take(ctx, a, l)
	}
	turn, err := m.t.takeTurn(ctx, m, []Access{a}, false)
	if err != nil {
		return nil, err
	}
	defer turn.end()
	l, err = m.take(ctx, a, l)
	turn.granted = err == nil
	return l, err
}

// take is acquire for a call that has no task left to follow.
func (m *Memory) take(ctx context.Context, a Access, l *Lease) (*Lease, error) {
	if g, r := m.t.lookup(m, a), &rules[a.flags&modeBits]; g != nil && g.enter(r, nil) {
		l.g, l.mode = g, r.Mode
		return l, nil
	}
	if m.t.empty(m, a) {
		l.g = emptyGrant(a)
		return l, nil
	}
	var one [1]Lease
	q, err := m.t.request(ctx, m, []Access{a}, one[:], forLease)
	if err != nil {
		return nil, err
	}
	q.recycle()
	l.g, l.mode, l.u = one[0].g, one[0].mode, one[0].u
	return l, nil
}


// MaxSet is the largest number of accesses in one set.
const MaxSet = 1<<16 - 1 // a gate counts that many writers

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
	if m == nil || m.t == nil || m.isDisk() {
		return nil, m.check(ctx)
	}
	return m.t.acquireAll(ctx, m, as)
}

// AcquireAll is like Memory.AcquireAll for accesses that each name their memory
// with On. A write cannot overlap an access on another memory.
func (t *Tracker) AcquireAll(ctx context.Context, as ...Access) (Leases, error) {
	if t.Host() == nil {
		return nil, t.check()
	}
	return t.acquireAll(ctx, nil, as)
}

func (t *Tracker) acquireAll(ctx context.Context, m *Memory, as []Access) (Leases, error) {
	if len(as) > MaxSet {
		return nil, fail(ErrRange, "a set of %d accesses is past the limit of %d", len(as), MaxSet)
	}
	if !slices.ContainsFunc(as, mayFollowTasks) {
		return t.takeAll(ctx, m, as)
	}
	turn, err := t.takeTurn(ctx, m, as, false)
	if err != nil {
		return nil, err
	}
	defer turn.end()
	ls, err := t.takeAll(ctx, m, as)
	turn.granted = err == nil
	return ls, err
}

// takeAll is acquireAll for a call that has no task left to follow.
func (t *Tracker) takeAll(ctx context.Context, m *Memory, as []Access) (Leases, error) {
	ls, store := newLeases(len(as))
	if len(as) > 0 && t.hitAll(m, as, store) {
		return ls, nil
	}
	q, err := t.request(ctx, m, as, store, forLease)
	if err != nil {
		return nil, err
	}
	q.recycle()
	return ls, nil
}

// newLeases makes n leases, in one allocation if they are few.
func newLeases(n int) (ls Leases, store []Lease) {
	const few = 3
	if n <= few {
		both := new(struct {
			ls    [few]*Lease
			store [few]Lease
		})
		ls, store = both.ls[:n:n], both.store[:n]
	} else {
		ls, store = make(Leases, n), make([]Lease, n)
	}
	for i := range ls {
		ls[i] = &store[i]
	}
	return ls, store
}

func (t *Tracker) hitAll(m *Memory, as []Access, out []Lease) bool {
	for i := range as {
		a := as[i]
		r := &rules[a.flags&modeBits]
		if g := a.latest(m); g != nil && g.gate.Hit(r) {
			out[i].g, out[i].mode = g, r.Mode
			continue
		}
		g := t.lookup(m, a)
		if g == nil && t.empty(m, as[i]) {
			out[i].g = emptyGrant(a)
			continue
		}
		if g == nil || !g.enter(r, out[:i]) {
			for j := range out[:i] {
				if g := out[j].g; g.replica != nil {
					g.replica.count.Add(ledger.Undone, 1)
				}
				out[j].Release()
			}
			return false
		}
		out[i].g, out[i].mode = g, r.Mode
	}
	return true
}

// lookup returns the grant for a on m, or on the memory that a names if m is nil.
func (t *Tracker) lookup(m *Memory, a Access) *grant {
	if a.src == nil {
		return nil
	}
	if serial := a.flags >> serialShift; m == nil {
		if m = (*t.memories.Load())[serial]; m == nil {
			return nil
		}
	} else if serial != 0 && serial != m.serial {
		return nil
	}
	k := grantKey{a.at, m, a.flags & layoutBits}
	if g := a.src.last.Load(); g != nil && g.grantKey == k {
		return g
	}
	if b := a.src.buf; b != nil {
		if st := b.st.Load(); st != nil {
			return st.table.Load().find(k, a.src.view)
		}
	}
	return nil
}

// empty reports whether a is a sound access to no bytes.
func (t *Tracker) empty(m *Memory, a Access) bool {
	if a.src == nil || a.at.lo != a.at.hi && a.src.view == nil {
		return false
	}
	var p part
	return t.resolveAccess(m, a, &p) == nil && p.shape.Empty()
}

// enter adds a lease to g if that is a hit. The leases in own, which are of the same
// set, do not stand in its way.
func (g *grant) enter(r *gate.Rule, own []Lease) bool {
	if g.gate.Hit(r) {
		return true
	}
	entered, linked := g.gate.Enter(r.Mode, g.ownLeases(r.Mode, own))
	if !entered {
		return false
	}
	// Linked grants each enter and then look, so at least one sees the other. The last
	// look catches a lease that shut g, and ended, in between.
	if linked && (g.linkedLeased(r.Mode, own) || !g.gate.OpenFor(r.Mode)) {
		g.leave(r.Mode)
		return false
	}
	g.countAcquire()
	return true
}

// ownLeases adds up those of own that are leases of g, if they could matter to mode.
func (g *grant) ownLeases(mode gate.Mode, own []Lease) (sum gate.Mode) {
	const lookBack = 64 // beyond that, the slow path is quicker
	for i := len(own) - 1; i >= max(0, len(own)-lookBack) && g.gate.Blocks(mode, sum); i-- {
		if own[i].g == g {
			sum += own[i].mode
		}
	}
	return sum
}

func (g *grant) linkedLeased(mode gate.Mode, own []Lease) bool {
	for _, o := range g.linked() {
		if o.gate.Blocks(mode, o.ownLeases(mode, own)) {
			return true
		}
	}
	return false
}

// leave takes a lease off g.
func (g *grant) leave(mode gate.Mode) {
	if g.gate.Leave(mode) {
		g.leftWatched()
	}
}

// countAcquire counts an acquire of g. The first since the last collection puts g on
// the memory's stack, which is how the eviction policy and Stats learn of hits.
func (g *grant) countAcquire() {
	first, overflow := g.gate.Count()
	if overflow > 0 {
		g.replica.count.Add(ledger.Acquires, overflow)
	}
	for m, pushed := g.mem, !first; !pushed; {
		g.nextCounted = m.counted.Load()
		pushed = m.counted.CompareAndSwap(g.nextCounted, g)
	}
}
