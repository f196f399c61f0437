package tracker

import (
	"context"
	"errors"
	"slices"

	"github.com/residency/residency/region"
)

// This file has the steps that Unregister, Detach and Close share.
//
// A teardown first refuses new acquires, waits for leases and writes back. That destroys
// nothing, so after a timeout or a failure everything becomes usable again. Only then does
// it end holds and free memory. Teardowns that overlap in time share the work, and each
// returns the result.

// scopeLocked returns the replicas on m, or in every memory if m is nil.
func (st *state) scopeLocked(m *Memory) []*replica {
	all := st.replicasOnLocked(m, st.home.shape)
	if m == nil {
		all = append(all, &st.home)
	}
	return all
}

// stopHits shuts the buffer's grants on m, or everywhere if m is nil. It wakes the
// buffer's waiters, so that they notice the teardown.
func (st *state) stopHits(m *Memory) {
	st.mu.Lock()
	defer st.mu.Unlock()
	for _, r := range st.scopeLocked(m) {
		r.shutLocked()
	}
	st.waiters.WakeAll()
}

// refuseHits shuts the grants of an acquire that got ErrClosed. The teardown may not have
// reached these buffers yet, and then the caller's next acquire could still be a hit.
func (t *Tracker) refuseHits(m *Memory, as []Access) {
	for _, a := range as {
		b, err := a.src.bufferOf(t)
		if err != nil {
			continue
		}
		switch st := b.st.Load(); {
		case st == nil || st == endedState:
		case st.life.ending() || t.life.ending():
			st.stopHits(nil)
		default:
			st.stopHits(m)
		}
	}
}

// drain waits until nothing uses the buffer on m, or on any memory if m is nil. Then it
// writes back the bytes that freeing those replicas would lose.
func (st *state) drain(ctx context.Context, m *Memory) error {
	if st.buf.t.debug != nil {
		st.warnOfLeases(m)
	}
	st.mu.Lock()
	defer st.mu.Unlock()
	all := st.scopeLocked(m)
	for _, r := range all {
		if err := r.awaitIdleLocked(ctx); err != nil {
			return err
		}
	}
	switch {
	case len(all) == 0 || st.buf.owned && m == nil:
		return nil
	case st.buf.purgeable && m != nil:
	case st.buf.onDisk && m != nil:
		return st.saveEachLocked(ctx, all)
	default:
		if err := st.saveAllLocked(ctx, m); err != nil {
			return err
		}
	}
	if m == nil {
		return st.syncLocked()
	}
	return nil
}

// saveEachLocked writes back what only replicas have, which are idle.
func (st *state) saveEachLocked(ctx context.Context, replicas []*replica) error {
	for _, r := range replicas {
		for n := r.writeBackNeed(); r.phase != gone && st.valid.Any(r.shape, r.wouldLose); {
			err := st.writeBackLocked(ctx, &n)
			if errors.Is(err, errWriter) {
				err = st.waitLocked(ctx, &st.home, aLease)
			}
			if err != nil {
				return err
			}
		}
	}
	return nil
}

// saveAllLocked brings home what only m has, or with no m all that is not there. Of a purgeable
// buffer it brings only what the host has.
func (st *state) saveAllLocked(ctx context.Context, m *Memory) error {
	n := need{shape: region.Contiguous(st.buf.all()), dst: &st.home, mode: reads, near: m, writeBack: func(c validSet) bool {
		switch {
		case c.Loss() != nil || c.Zero():
			return false
		case m == nil:
			return !st.buf.purgeable || validOn(c, st.buf.t.host)
		}
		return validOn(c, m) && !c.Any(func(r *replica) bool { return r.memory.lasts() })
	}}
	for {
		_, err := st.fetchLocked(ctx, &n)
		if !errors.Is(err, errWriter) {
			return err
		}
		if err := st.waitLocked(ctx, &st.home, aLease); err != nil {
			return err
		}
	}
}

// awaitIdleLocked waits until r is gone, or has no lease, pending lease or move. It
// unlocks st.mu meanwhile.
func (r *replica) awaitIdleLocked(ctx context.Context) (err error) {
	for err == nil && r.phase != gone {
		switch {
		case r.shutLocked():
			err = r.st.waitLocked(ctx, r, aLease)
		case r.pending != nil:
			err = r.st.settleLocked(ctx, slices.Clone(r.pending.records))
		case r.moves > 0 || r.phase != live:
			err = r.st.waitLocked(ctx, r, "a copy")
		case r.st.copiesPaused:
			err = r.st.waitLocked(ctx, r.st, "the pinning")
		default:
			return nil
		}
	}
	return err
}

// states returns the states of the buffers that have been used.
func (t *Tracker) states() []*state {
	var all []*state
	for _, b := range t.buffers.all() {
		if st := b.st.Load(); st != nil && st != endedState {
			all = append(all, st)
		}
	}
	return all
}

// drain drains every buffer for the end of m, or of the whole tracker if m is nil, and
// waits until the blocks from Alloc on memories are freed. It destroys nothing.
func (t *Tracker) drain(ctx context.Context, m *Memory, memories []*Memory) ([]*state, error) {
	states := t.states()
	for _, st := range states {
		st.stopHits(m)
	}
	for _, m := range slices.Concat(memories, []*Memory{t.host}) {
		m.queue.WakeAll()
	}
	if err := drainAll(ctx, states, m); err != nil {
		return nil, err
	}
	for _, m := range memories {
		if err := m.awaitBlocks(ctx); err != nil {
			return nil, &WaitError{For: "blocks from Alloc on " + quote(m.name), Err: err}
		}
	}
	return states, nil
}

// drainAll drains as many of states as it can, and returns every failure. The buffers that are in
// use go last, so that a lease which never ends keeps no other buffer from being saved.
func drainAll(ctx context.Context, states []*state, m *Memory) error {
	var idle, inUse []*state
	for _, st := range states {
		if st.inUse(m) {
			inUse = append(inUse, st)
		} else {
			idle = append(idle, st)
		}
	}
	var failures []error
	for _, st := range append(idle, inUse...) {
		if err := st.drain(ctx, m); err != nil {
			if failures = append(failures, err); ctx.Err() != nil {
				break
			}
		}
	}
	return errors.Join(failures...)
}

// inUse reports whether drain would have to wait for a lease, a command or a copy.
func (st *state) inUse(m *Memory) bool {
	st.mu.Lock()
	defer st.mu.Unlock()
	return slices.ContainsFunc(st.scopeLocked(m), func(r *replica) bool { return r.leasedLocked() || r.pending != nil || r.moves > 0 })
}

func (m *Memory) awaitBlocks(ctx context.Context) (err error) {
	m.mu.Lock()
	for m.blocks > 0 && err == nil {
		err = m.blockFreed.Wait(ctx, &m.mu)
	}
	m.mu.Unlock()
	if err == nil && m.pool.Trim(ctx) != nil { // Trim waits for their events; only ctx fails the teardown
		return ctx.Err()
	}
	return err
}

// failTeardown ends a teardown of l that has destroyed nothing.
func (t *Tracker) failTeardown(l *lifetime) {
	t.mu.Lock()
	defer t.mu.Unlock()
	l.teardowns.Add(-1)
	t.failedTeardowns++
	t.teardownEnded.Fire()
}

// finishTeardown ends l for good.
func (t *Tracker) finishTeardown(l *lifetime) {
	t.mu.Lock()
	defer t.mu.Unlock()
	l.ended.Store(true)
	t.teardownEnded.Fire()
}
