package tracker

import (
	"context"

	"github.com/residency/residency/tracker/internal/validity"
)

// This file ends holds. Whatever can fail comes first, so that a hold still stands after
// an error.

// Release ends the hold. After an error it still stands, except that a second
// Release gives ErrClosed. Releasing a hold that something else has ended does
// nothing.
//
// The last release of adopted memory waits for its leases, and writes back what
// only it has.
func (h *Hold) Release(ctx context.Context, flags ...HoldFlag) error {
	f, err := combine(flags, WriteBack|Drop|Always|KeepHost)
	if err != nil {
		return err
	}
	if f&WriteBack != 0 && f&KeepHost != 0 {
		return fail(ErrInvalid, "WriteBack and KeepHost exclude each other")
	}
	return h.release(ctx, h.withDefault(f), false)
}

// Delete is Release with Drop that also ends every weak hold on the held range.
// Other firm holds survive it.
func (h *Hold) Delete(ctx context.Context) error { return h.release(ctx, h.withDefault(Drop), true) }

// withDefault adds KeepHost to f if h was taken with it, unless f has WriteBack.
func (h *Hold) withDefault(f HoldFlag) HoldFlag {
	if h != nil && h.keepHost && f&WriteBack == 0 {
		return f | KeepHost
	}
	return f
}

var errReleased = fail(ErrClosed, "the hold was released already")

func (h *Hold) release(ctx context.Context, f HoldFlag, weakToo bool) error {
	if err := checkContext(ctx); err != nil {
		return err
	}
	switch {
	case h == nil || h.r == nil && !h.empty:
		return fail(ErrInvalid, "nil hold")
	case h.empty && h.released.Swap(true):
		return errReleased
	case h.empty:
		return nil
	}
	for {
		step, err := h.step(f, weakToo)
		switch step {
		case mustUpdateHost:
			if err = h.updateHost(ctx, f); err == nil {
				f &^= WriteBack | KeepHost
				continue
			}
		case mustEvict:
			if err = h.r.evictHeld(ctx, h.counts); err == nil {
				h.released.Store(true)
			}
		}
		return err
	}
}

type releaseStep int

const (
	releaseDone releaseStep = iota
	mustUpdateHost
	mustEvict
)

// step ends h and returns releaseDone, or else returns what release has to do first. That
// can fail or wait, so it is done with no lock.
func (h *Hold) step(f HoldFlag, weakToo bool) (releaseStep, error) {
	r, counts := h.r, h.counts
	r.st.mu.Lock()
	defer r.st.mu.Unlock()
	if h.released.Load() {
		return releaseDone, errReleased
	}
	if !h.standsLocked() {
		h.released.Store(true)
		return releaseDone, nil
	}
	last := counts.firm+counts.weak == 1 || weakToo && (counts.firm == 0 || counts.firm == 1 && !h.weak)
	switch {
	case f&(WriteBack|KeepHost) != 0 && (last || f&Always != 0):
		return mustUpdateHost, nil
	case last && (f&Drop != 0 || counts.adoption != nil):
		counts.ending++
		return mustEvict, nil
	case h.weak:
		counts.weak--
	default:
		counts.firm--
	}
	h.released.Store(true)
	if weakToo {
		r.endWeakHoldsLocked()
	} else {
		r.releaseIfUnheldLocked()
	}
	return releaseDone, nil
}

// standsLocked reports whether h is among the holds of its replica.
func (h *Hold) standsLocked() bool {
	return !h.released.Load() && h.r.holds == h.counts && (!h.weak || h.generation == h.counts.generation)
}

// unmarkHeldLocked undoes markHeldLocked, except that it does not rank r.
func (r *replica) unmarkHeldLocked() {
	if r.holds != nil {
		r.st.held.Remove(r)
		r.memory.held.Add(-r.cost())
		r.holds = nil
		r.memory.holding.Add(-1)
		r.block.Fix(false)
	}
}

// releaseIfUnheldLocked makes r an ordinary replica again, if it has no hold left.
func (r *replica) releaseIfUnheldLocked() {
	if counts := r.holds; counts.firm+counts.weak > 0 || counts.adoption != nil || counts.ending > 0 {
		return
	}
	m := r.memory
	r.unmarkHeldLocked()
	m.mu.Lock()
	m.rankLocked(r, m.pool.Budget())
	m.mu.Unlock()
	m.roomGrew()
}

func (r *replica) endWeakHoldsLocked() {
	if counts := r.holds; counts != nil {
		counts.weak = 0
		counts.generation++
		r.releaseIfUnheldLocked()
	}
}

// evictWithWeakHolds evicts r unless it has a firm hold, which gives errLeased. Weak
// holds end in both cases, but not after any other error.
func (r *replica) evictWithWeakHolds(ctx context.Context) error {
	r.st.mu.Lock()
	counts := r.holds
	if counts != nil && counts.firm > 0 {
		r.endWeakHoldsLocked()
		counts = nil
	} else if counts != nil {
		counts.ending++
	}
	r.st.mu.Unlock()
	if counts == nil {
		return r.evict(ctx, eviction{wait: true})
	}
	return r.evictHeld(ctx, counts)
}

// evictHeld ends r's holds, which are counts, by evicting r. The caller has added one to
// counts.ending.
func (r *replica) evictHeld(ctx context.Context, counts *holdCounts) error {
	err := r.evict(ctx, eviction{wait: true, force: true})
	r.st.mu.Lock()
	defer r.st.mu.Unlock()
	if counts.ending--; r.holds == counts {
		r.releaseIfUnheldLocked() // in case its other holds have ended meanwhile
	}
	return err
}

// updateHost makes the host's copy valid, by WriteBack or by KeepHost: for the whole
// held range, or with Always for the part that h names.
func (h *Hold) updateHost(ctx context.Context, f HoldFlag) error {
	b, at := h.r.st.buf, h.at
	if all := h.counts.bytes; f&Always == 0 {
		at = elements{int(all.Lo / b.elem), int(all.Hi / b.elem)}
	}
	if f&KeepHost != 0 {
		return h.r.st.keepHost(ctx, h.r.memory, Access{src: &b.handle, at: at, flags: writes})
	}
	l, err := b.t.host.Acquire(ctx, Access{src: &b.handle, at: at, flags: reads})
	l.Release()
	return err
}

// keepHost makes the host's bytes of a the only valid ones, wherever m has newer ones. It
// copies nothing.
func (st *state) keepHost(ctx context.Context, m *Memory, a Access) error {
	b := st.buf
	if b.readOnly || b.guard() != nil { // no device has newer bytes of these
		return nil
	}
	if b.onDisk {
		return fail(ErrInvalid, "KeepHost for buffer %q, of which the host keeps no older bytes", b.name())
	}
	var l [1]Lease
	if _, err := b.t.lockInTurn(ctx, a, &l); err != nil {
		return err
	}
	defer l[0].Cancel()
	older := validity.Only(&st.home)
	st.mu.Lock()
	defer st.mu.Unlock()
	if b.bytes() == nil {
		older = validity.Zeros[*replica]()
	}
	st.changeLocked(l[0].g.shape, func(c validSet) validSet {
		if c.Zero() || c.Has(&st.home) || !validOn(c, m) {
			return c
		}
		return older
	})
	return nil
}
