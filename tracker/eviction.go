package tracker

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/residency/residency/internal/hook"
	"github.com/residency/residency/tracker/internal/ledger"
)

// An eviction says how to get rid of a replica.
type eviction struct {
	forRoom bool
	wait    bool // for its leases, instead of giving errLeased
	force   bool // even if it is held or adopted
	idle    bool // only if it waits for no command or copy, as that copy may be the caller's
	abandon bool // its bytes are not wanted any more

	promise *promise // set if its block goes to an heir

	// With local set, bytes are kept on the device: they move to home, and with no
	// home the eviction gives errLeased unless the device has them twice.
	local bool
	home  *replica
}

var errLeased = errors.New("tracker: the replica is in use")

// wouldLose reports whether bytes with this set would be lost with r. It needs st.mu.
//
// Another copy counts only if whoever removes it will save it first. A replica that is being
// evicted or is sliding has made that check already, and may have counted on r.
func (r *replica) wouldLose(c validSet) bool {
	b := r.st.buf
	return !c.Zero() && c.Has(r) && !c.Any(func(o *replica) bool {
		return o != r && o.phase == live && o.memory.lasts() && (!b.purgedIn(o.memory) || b.purgedIn(r.memory))
	})
}

// onlyOnDeviceLocked reports whether bytes with this set would leave the device with r.
func (r *replica) onlyOnDeviceLocked(c validSet) bool {
	return c.Has(r) && !c.Any(func(o *replica) bool {
		return o != r && o.memory == r.memory && o.phase == live
	})
}

// evict saves what only r has, and frees it. After an error r is as it was.
func (r *replica) evict(ctx context.Context, e eviction) error {
	if begun, err := r.beginEviction(ctx, e); !begun {
		return err
	}
	return r.finishEviction(ctx, e, clock())
}

// evictAll evicts replicas of m, and skips those that turn out to be in use. Their
// write-backs cross the link together.
func (m *Memory) evictAll(ctx context.Context, victims []*replica, e eviction) (err error) {
	began := clock()
	for _, r := range victims {
		if err := r.awaitPromise(ctx); err != nil {
			return err
		}
	}
	victims = slices.DeleteFunc(victims, func(r *replica) bool {
		begun, _ := r.beginEviction(ctx, e)
		return !begun
	})
	if len(victims) > 1 {
		err = writeBackTogether(ctx, victims)
	}
	for _, r := range victims {
		if err != nil {
			r.st.mu.Lock()
			r.abortEvictionLocked()
			r.st.mu.Unlock()
			m.endChange(nil, false)
			continue
		}
		if err = r.finishEviction(ctx, e, began); errors.Is(err, errLeased) || errors.Is(err, errWriter) {
			err = nil
		}
		if m.t.observers.Any() {
			began = clock()
		}
	}
	return err
}

// writeBackTogether saves what it can of victims, whose evictions have begun, in one batch.
func writeBackTogether(ctx context.Context, victims []*replica) error {
	// Replicas that are being evicted do not grow, so their shapes need no lock.
	victims = slices.SortedFunc(slices.Values(victims), func(a, b *replica) int {
		if a.st != b.st {
			return cmp.Compare(a.st.buf.id, b.st.buf.id)
		}
		return cmp.Compare(a.shape.Bounds().Lo, b.shape.Bounds().Lo)
	})
	var b batch
	for len(victims) > 0 {
		st := victims[0].st
		st.mu.Lock()
		for ; len(victims) > 0 && victims[0].st == st; victims = victims[1:] {
			if r := victims[0]; r.totals.Sole > 0 && r.pending == nil && r.moves == 0 && !r.purgeableLocked() && !r.needsHostRoom() {
				n := r.writeBackNeed()
				_, _ = b.addLocked(ctx, st, &n) // finishEviction meets whatever is in the way again
			}
		}
		b.startLocked()
		st.mu.Unlock()
	}
	return b.run(ctx)
}

func (r *replica) writeBackNeed() need {
	return need{shape: r.shape, dst: &r.st.home, mode: reads, writeBack: r.wouldLose, only: r}
}

// beginEviction reports whether finishEviction has to follow. It returns no error if r is gone.
func (r *replica) beginEviction(ctx context.Context, e eviction) (bool, error) {
	r.st.mu.Lock()
	defer r.st.mu.Unlock()
	begun, err := r.beginEvictionLocked(ctx, e)
	if begun {
		r.memory.beginChange()
	}
	return begun, err
}

func (r *replica) finishEviction(ctx context.Context, e eviction, began time.Duration) error {
	st, m := r.st, r.memory
	st.mu.Lock()
	err, cost, holds := r.emptyLocked(ctx, e), r.cost(), r.holds
	if err != nil {
		r.abortEvictionLocked()
	} else {
		_ = st.withdrawLocked(r, purged.Loss()) // only what is purgeable or abandoned can be lost
		m.unlisted.Add(1)
		m.unlist(r, e.forRoom)
		r.unmarkHeldLocked()
	}
	st.mu.Unlock()
	if err == nil {
		if holds != nil && holds.adoption != nil {
			holds.adoption.giveBack()
		} else {
			m.free(r.block)
		}
		m.freed.Add(1)
		if e.forRoom {
			r.count.Add(ledger.Evictions, 1)
		}
		st.mu.Lock()
		st.removeReplicaLocked(r) // last, so that a teardown waits for the memory too
		st.mu.Unlock()
	}
	m.endChange(nil, err == nil)
	if e.forRoom && m.t.observers.Any() {
		r.tell(hook.Record{Kind: hook.Eviction, Bytes: cost, Duration: clock() - began, Err: err}, began)
	}
	return err
}

// beginEvictionLocked moves r to the phase evicting, once it has no lease.
func (r *replica) beginEvictionLocked(ctx context.Context, e eviction) (bool, error) {
	for e.wait && (r.phase == planned || r.phase == evicting || r.promised) {
		if err := r.st.waitLocked(ctx, r, "an allocation or eviction"); err != nil {
			return false, err
		}
	}
	switch {
	case r.phase == gone:
		return false, nil
	case r.phase != live || r.holds != nil && !e.force || r.promised && e.promise == nil:
		return false, errLeased
	case !e.wait && r.leasedLocked():
		return false, errLeased
	case e.idle && !r.goesAtOnceLocked():
		return false, errLeased
	case e.local && (r.pending != nil || r.st.movingLocked(r.shape) || r.st.awaitsWriteLocked(r.shape)):
		return false, errLeased
	case e.home != nil && !e.home.shape.Covers(r.shape): // r has grown since home was chosen
		return false, errLeased
	case e.local && e.home == nil && r.st.valid.Any(r.shape, r.onlyOnDeviceLocked):
		return false, errLeased
	}
	r.phase = evicting
	for r.shutLocked() {
		err := errLeased
		if e.wait {
			err = r.st.waitLocked(ctx, r, aLease)
		}
		if err != nil {
			r.abortEvictionLocked()
			return false, err
		}
	}
	return true, nil
}

func (r *replica) abortEvictionLocked() {
	r.setPhaseLocked(live)
	r.reportWorthLocked()
}

// emptyLocked waits until nothing uses r, which is being evicted, and nothing needs it.
func (r *replica) emptyLocked(ctx context.Context, e eviction) error {
	st := r.st
	n := r.writeBackNeed()
	if e.local {
		n.dst, n.writeBack = e.home, r.onlyOnDeviceLocked
	}
	if n.promise = e.promise; e.promise != nil {
		n.turn = e.promise.turn
	}
	for {
		var err error
		switch {
		case r.pending != nil:
			err = st.settleLocked(ctx, slices.Clone(r.pending.records))
		case r.moves > 0:
			err = st.waitLocked(ctx, r, "a copy")
		case r.totals.Valid == 0 || e.abandon || r.purgeableLocked() && !e.local || !st.valid.Any(r.shape, n.writeBack):
			return nil
		case n.dst == nil || n.dst.phase != live:
			err = errLeased
		default:
			if err = st.writeBackLocked(ctx, &n); e.wait && errors.Is(err, errWriter) {
				err = st.waitLocked(ctx, n.dst, aLease)
			}
		}
		if err != nil {
			return err
		}
	}
}

// Evict frees the buffer's replicas in m, after writing back what only they
// have. It waits for their leases. A held range stays and gives ErrBusy, once the
// rest is gone; but weak holds end.
func (m *Memory) Evict(ctx context.Context, buf Ref) error {
	if err := m.check(ctx); err != nil {
		return err
	}
	st, err := m.t.stateOf(buf)
	if err != nil {
		return err
	}
	if err := m.dropLatePrefetches(ctx, st.buf); err != nil {
		return err
	}
	st.mu.Lock()
	all := st.replicasOnLocked(m, st.home.shape)
	idle := slices.DeleteFunc(slices.Clone(all), func(r *replica) bool { return !r.idleLocked() })
	st.mu.Unlock()
	if err := m.evictAll(ctx, idle, eviction{}); err != nil {
		return err
	}
	var held error
	for _, r := range all {
		if err := r.evictWithWeakHolds(ctx); errors.Is(err, errLeased) {
			st.mu.Lock()
			held = fail(ErrBusy, "bytes %v of buffer %q are held on %q", r.shape, st.buf.name(), m)
			st.mu.Unlock()
		} else if err != nil {
			return err
		}
	}
	return held
}
