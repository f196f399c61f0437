package tracker

import (
	"context"
	"errors"
	"slices"
)

// miss is the slow path of every acquire. It fills out with a lease for each of the
// accesses, which were given to m, or to the tracker if m is nil.
func (q *request) miss(m *Memory, as []Access, out []Lease) error {
	// Check the accesses, and group those that have to share a replica.
	if err := q.resolve(m, as); err != nil {
		return err
	}

	// Take the leases, all or none. A step that returns false has said why in q.
	for {
		q.lock()
		granted := q.admitLocked() && // no lease or earlier request is in the way
			q.placeLocked() && // each group has a replica, or a plan for a new one
			q.allocateLocked() && // the new ones have memory; this may evict
			q.grantLocked()
		if !granted {
			q.unrefLocked() // so that it holds nothing while it waits
		}
		q.unlock()
		if granted {
			break
		}
		if err := q.backOff(); err != nil {
			q.leaveQueues()
			return err
		}
	}
	q.leaveQueues()
	if !q.purpose.locksRange() {
		return nil
	}

	// Bring the bytes: plan the copies, issue them, and publish those that succeed.
	// Async groups do that in a job, unless their device can do the waiting.
	q.fillLeases(as, out)
	err := q.chargeHost()
	if err == nil {
		err = q.fetchNow()
	}
	if err != nil {
		for i := range out {
			out[i].Cancel()
		}
		return err
	}
	q.fetchLater()

	// Open the grants, so that the same acquire is a hit next time, and free the replicas
	// that the new ones make needless.
	for parts := q.parts; len(parts) > 0; {
		st := parts[0].st
		st.mu.Lock()
		for ; len(parts) > 0 && parts[0].st == st; parts = parts[1:] {
			parts[0].handOverLocked(&out[parts[0].index])
		}
		st.dropCoveredLocked()
		st.mu.Unlock()
	}
	q.tidy()
	return nil
}

// request runs a miss, and cleans up after one that fails.
func (t *Tracker) request(ctx context.Context, m *Memory, as []Access, out []Lease, why purpose) (*request, error) {
	for prepaid := int64(0); ; {
		q := spareRequests.Get().(*request)
		q.t, q.ctx, q.purpose, q.exact, q.prepaid = t, ctx, why, why == forReplica, prepaid
		done, err := q.run(m, as, out)
		t.host.refund(q.prepaid)
		lack, ok := err.(*lackOfPages) //nolint:errorlint // it is never wrapped
		if !ok {
			return done, err
		}
		// Its leases are cancelled, so now it can wait for room.
		if err := t.host.reserve(ctx, lack.bytes, q.try); err != nil {
			return nil, err
		}
		prepaid = lack.bytes
	}
}

func (q *request) run(m *Memory, as []Access, out []Lease) (*request, error) {
	q.lateAttempts = q.t.late.attempts.Load()
	err := q.miss(m, as, out)
	if err == nil {
		return q, nil
	}
	for _, r := range q.allocated {
		_ = r.evict(noWait, eviction{local: true}) // one that has come into use, or is promised, stays
	}
	for _, e := range slices.Backward(q.extended) {
		e.undo()
	}
	if errors.Is(err, ErrClosed) {
		q.t.refuseHits(m, as)
	}
	return nil, err
}

// lockRange takes the range lock of a in l, and moves nothing. It follows no task.
func (t *Tracker) lockRange(ctx context.Context, a Access, l *[1]Lease) error {
	_, err := t.request(ctx, a.src.buf.homeMemory(), []Access{a}, l[:], forLock)
	return err
}

// lockInTurn is lockRange after the tasks that conflict with a. If a reads, it also returns the
// bytes that failed tasks never wrote.
func (t *Tracker) lockInTurn(ctx context.Context, a Access, l *[1]Lease) (unwritten, err error) {
	turn, err := t.takeTurn(ctx, t.host, []Access{a}, true)
	if err != nil {
		return nil, err
	}
	defer turn.end()
	err = t.lockRange(ctx, a, l)
	turn.granted = err == nil
	return turn.unwritten, err
}

// refReplica returns a replica in m for the bytes of a, which stays until unref is called.
// It takes no range lock and copies nothing.
func (m *Memory) refReplica(ctx context.Context, a Access, why purpose) (r *replica, unref func(), err error) {
	q, err := m.t.request(ctx, m, []Access{a.Unaligned()}, nil, why)
	if err != nil {
		return nil, nil, err
	}
	return q.groups[0].replica, func() {
		q.lock()
		defer q.unlock()
		q.unrefLocked()
	}, nil
}
