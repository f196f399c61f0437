package tracker

import (
	"context"
	"slices"

	"github.com/residency/residency/tracker/internal/ledger"
)

// The steps of a miss that follow its grant.

// fillLeases makes the leases of a granted request. Its empty accesses have no part.
func (q *request) fillLeases(as []Access, out []Lease) {
	for i := range out {
		out[i] = Lease{g: emptyGrant(as[i])}
	}
	for _, p := range q.parts {
		out[p.index] = Lease{g: p.record.g, mode: p.flags.mode(), u: p.record}
	}
}

// fetchNow brings the bytes that the acquire waits for.
func (q *request) fetchNow() error {
	if q.t.debug != nil {
		if err := q.examine(); err != nil {
			return err
		}
	}
	parts := q.parts
	if slices.ContainsFunc(q.groups, func(g *group) bool { return g.async }) {
		parts = slices.DeleteFunc(slices.Clone(parts), func(p *part) bool { return p.group.async })
	}
	if len(parts) == 0 {
		return nil
	}
	var s stall
	err := fetchParts(q.ctx, parts, &s)
	if i := slices.IndexFunc(parts, func(p *part) bool { return p.missed }); i >= 0 {
		parts = parts[i:]
	}
	s.count(parts[0])
	return err
}

// fetchParts waits for what came before parts, and then fetches what they lack.
func fetchParts(ctx context.Context, parts []*part, s *stall) error {
	err := eachLocked(parts, func(p *part) error { return p.awaitEarlierLocked(ctx, s) }, nil)
	if err != nil {
		return err
	}
	if len(parts) > 1 {
		if err := fetchTogether(ctx, parts); err != nil {
			return err
		}
	}
	return eachLocked(parts, func(p *part) error { return p.deliverLocked(ctx) }, nil)
}

// awaitEarlierLocked waits for the pending leases before p, and for its replica's promise. It
// unlocks the buffer meanwhile.
func (p *part) awaitEarlierLocked(ctx context.Context, s *stall) error {
	st, u := p.st, p.record
	if err := st.awaitLeasesLocked(ctx, u.after, s); err != nil {
		return err
	}
	if promise := u.g.replica.promiseLocked(); promise != nil {
		if err := promise.awaitLocked(ctx, s); err != nil {
			return err
		}
		if promise.err != nil {
			return promise.err
		}
	}
	if p.need().mode&reads != 0 && !st.validInLocked(p.shape, u.g.replica) || p.writes() && st.movingLocked(p.shape) {
		s.beginCopies()
		p.cacheOnHostLocked(ctx)
	}
	return nil
}

// eachLocked calls f for each part under the lock of its buffer, until one fails. Unless
// it is nil, last is called before each unlock.
func eachLocked(parts []*part, f func(*part) error, last func()) (err error) {
	for len(parts) > 0 && err == nil {
		st := parts[0].st
		st.mu.Lock()
		for ; len(parts) > 0 && parts[0].st == st && err == nil; parts = parts[1:] {
			err = f(parts[0])
		}
		if last != nil {
			last()
		}
		st.mu.Unlock()
	}
	return err
}

// fetchTogether fetches in batches for the parts that nothing holds up. Parts that overlap
// have to take turns, so it goes on while batches are worth it.
func fetchTogether(ctx context.Context, parts []*part) (err error) {
	for err == nil && len(parts) > 1 {
		b := batch{spare: make([]copyOp, 0, len(parts))}
		var later []*part
		err = eachLocked(parts, func(p *part) error {
			n, before := p.need(), b.needs
			w, err := b.addLocked(ctx, p.st, &n)
			if w.move != nil {
				later = append(later, p)
			}
			if p.record.job == nil {
				p.missed = p.missed || b.needs > before
			}
			return err
		}, b.startLocked)
		if runErr := b.run(ctx); err == nil {
			err = runErr
		}
		if len(later) > len(parts)*15/16 {
			break
		}
		parts = later
	}
	return err
}

func (p *part) need() need {
	n := need{shape: p.shape, dst: p.record.g.replica, mode: p.record.mode}
	if p.q.purpose == forLock {
		n.mode &^= reads
	}
	if j := p.record.job; j != nil {
		n.turn = j.turn
	}
	return n
}

func (p *part) deliverLocked(ctx context.Context) error {
	st, u, n := p.st, p.record, p.need()
	moved, err := st.fetchLocked(ctx, &n)
	switch {
	case u.job == nil:
		p.missed = p.missed || moved
	case err == nil && !u.ended && len(p.group.parts) == 1: // the lease is still held, and no reader shares it
		st.noteOverwriteLocked(p)
	}
	if err == nil && p.watchesDevice() {
		_ = st.unlocked(func() error {
			u.snapshot = u.g.digest()
			return nil
		})
	}
	return err
}

// handOverLocked finishes the lease of p, and lets the next such acquire be a hit.
func (p *part) handOverLocked(l *Lease) {
	st, u := p.st, p.record
	if p.q.purpose == forLease {
		if p.missed {
			u.g.replica.count.Add(ledger.Misses, 1)
		}
		u.g.countAcquire()
	} else if p.q.purpose == forPrefetch && (p.missed || !p.q.late) { // a late one may come after its acquire
		p.mem.notePrefetch(u.g.replica, p.missed)
	}
	if len(u.ready) > 0 {
		return
	}
	u.after = nil
	if p.writes() {
		st.noteOverwriteLocked(p)
	} else if !st.supervised() {
		l.u = nil
		st.reopenLocked(u.g)
	}
}

// noteOverwriteLocked marks the grant of p, if p is a Write to a home on the host whose caller may
// write from now on.
func (st *state) noteOverwriteLocked(p *part) {
	if g := p.record.g; p.record.mode == writes && g.replica == &st.home && p.q.purpose == forLease {
		g.overwriting = true
		st.leaseEndedLocked(g) // as far as write-backs are concerned
	}
}

// dropOverwrittenLocked gives up the bytes of n, a write-back, that lie under such a Write.
// Saving them would overwrite what the caller is writing, and waiting for the caller would keep
// the device's room for bytes that are about to be replaced.
func (st *state) dropOverwrittenLocked(n *need) {
	for g := range st.writers.Overlapping(n.shape) {
		if g.overwriting && g.replica == n.dst {
			st.changeLocked(g.shape, func(c validSet) validSet {
				if c.Has(n.dst) || !n.writeBack(c) {
					return c
				}
				return droppedForHostWrite
			})
		}
	}
}
