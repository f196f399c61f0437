package tracker

import (
	"context"
	"errors"
	"slices"

	"github.com/residency/residency/device"
	"github.com/residency/residency/region"
	"github.com/residency/residency/tracker/internal/gate"
)

// This file is what package task needs beyond the exported API. Package hook
// describes the calls.

// usedState returns the state of a buffer, even during a teardown. It returns nil
// if the buffer has ended or was never used.
func (t *Tracker) usedState(id ID) *state {
	if b, ok := t.buffers.byID.Load(id); ok && b.st.Load() != endedState {
		return b.st.Load()
	}
	return nil
}

func (h trackerHooks) Retain(id uint64, s region.Shape) (release func()) {
	st := h.t.usedState(ID(id))
	if st == nil || !st.buf.purgeable || s.Empty() {
		return nil
	}
	st.mu.Lock()
	defer st.mu.Unlock()
	kept := &retention{s, st.nextSerialLocked()}
	st.rareLocked().retained.Add(kept)
	return func() {
		st.mu.Lock()
		defer st.mu.Unlock()
		st.retained.Remove(kept)
	}
}

// A retention is purgeable bytes that a queued task or a job will read.
type retention struct {
	shape  region.Shape
	serial uint64
}

// Place implements box.Item.
func (r *retention) Place() (region.Shape, uint64) { return r.shape, r.serial }

// retainLocked keeps the bytes that p's job will fetch from being purged, until stopRetaining.
// The job may wait a long time, and an acquire that did the fetching itself would get them.
func (p *part) retainLocked() {
	if st := p.st; st.buf.purgeable && p.flags&reads != 0 && p.q.purpose == forLease {
		p.kept = &retention{p.shape, st.nextSerialLocked()}
		st.rareLocked().retained.Add(p.kept)
	}
}

func (p *part) stopRetaining() {
	if p.kept != nil {
		p.st.mu.Lock()
		defer p.st.mu.Unlock()
		p.st.retained.Remove(p.kept)
	}
}

// purgeableLocked reports whether r may be evicted with no write-back.
func (r *replica) purgeableLocked() bool {
	return r.st.buf.purgedIn(r.memory) && !r.st.retained.Any(r.shape)
}

// purgedIn reports whether m drops b's bytes instead of saving them. What the host has of a file
// is saved, as it would be in a slice.
func (b *buffer) purgedIn(m *Memory) bool {
	return b.purgeable && (m.isDevice() || b.owned && b.onDisk && m.isHost())
}

func (h trackerHooks) Resolve(ref, access any) (uint64, region.Shape, func(context.Context) error, error) {
	r, ok := ref.(Ref)
	if !ok {
		return 0, region.Shape{}, nil, fail(ErrInvalid, "nil buffer")
	}
	b, err := r.resolve(h.t)
	if err != nil {
		return 0, region.Shape{}, nil, err
	}
	if _, ok := h.t.buffers.byID.Load(b.id); !ok {
		return 0, region.Shape{}, nil, b.closed()
	}
	all := Access{src: &b.handle, at: elements{0, b.count}, flags: writes | scheduled}
	*access.(*Access) = all
	return uint64(b.id), region.Contiguous(b.all()), func(ctx context.Context) error {
		if b.owned && b.st.Load() != nil {
			_ = b.discard(ctx, all) // a temporary's loss is no news; unregister meets any other error again
		}
		return b.unregister(ctx)
	}, nil
}

func (trackerHooks) Discard(ctx context.Context, access any) error {
	a := access.(Access)
	a.flags = a.flags&^(reads|try|async) | scheduled
	return a.src.buf.discard(ctx, a.On(nil))
}

func (trackerHooks) Lost(access any, bytes region.Shape, cause error) error {
	return &LostError{access.(*Access).src.buf.name(), bytes.Bounds(), cause}
}

func (trackerHooks) Fail(leases any, cause error) {
	loss := writeFailure(cause)
	for _, l := range leases.(Leases) {
		if l.hasBytes() && l.mode == gate.Write {
			l.needRecord().loss = loss
		}
		l.Abort()
	}
}

func (trackerHooks) Ascending(access any) bool {
	v, want := access.(Access).src.view, 1
	for i := 0; v != nil && !v.shape.Empty() && i < len(v.dims); i++ {
		if d := v.dims[len(v.dims)-1-i]; d.Count > 1 {
			if d.Stride != want {
				return false
			}
			want *= d.Count
		}
	}
	return true
}

func (trackerHooks) MakeReadWrite(access any) { access.(*Access).flags |= reads | writes }

func (h memoryHooks) Widen(access any, bytes region.Range) bool {
	a := access.(*Access)
	b, s := a.src.buf, region.Contiguous(bytes)
	a.src, a.at, a.flags = &b.handle, elements{int(bytes.Lo / b.elem), int(bytes.Hi / b.elem)}, a.flags&^layoutBits
	st, err := b.state()
	if err != nil {
		return false
	}
	st.mu.Lock()
	defer st.mu.Unlock()
	if st.supervised() {
		return false
	}
	for r := range st.onLocked(h.m).replicas.Overlapping(byteAt(bytes.Lo)) {
		if r.phase == live && r.shape.Covers(s) && r.offsetOfLocked(bytes.Lo)&(h.m.info.Align-1) == 0 && st.validInLocked(s, r) {
			return true
		}
	}
	return false
}

func (trackerHooks) Dimensions(access any) int {
	if v := access.(Access).src.view; v != nil {
		return len(v.dims)
	}
	return 1
}

func (h trackerHooks) HasHostBudget() bool { return h.t.hostBudgeted }

func (trackerHooks) HostBytes(lease any) []byte {
	l := lease.(*Lease)
	if !l.hasBytes() {
		return nil
	}
	return l.g.hostBytes()
}

func (trackerHooks) AppendEvents(events []device.Event, lease any) []device.Event {
	first := len(events)
	events = append(events, lease.(*Lease).Events()...)
	var opened []*allOf
	for i := first; i < len(events); {
		if a, ok := events[i].(*allOf); !ok {
			i++
		} else if slices.Contains(opened, a) {
			events = slices.Delete(events, i, i+1)
		} else if events, ok = a.appendLeft(events); ok {
			opened = append(opened, a)
		} else {
			i++
		}
	}
	return events
}

// appendLeft appends the events that a still waits for, unless one has failed.
func (a *allOf) appendLeft(events []device.Event) (_ []device.Event, ok bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.err != nil {
		return events, false
	}
	return append(events, a.events...), true
}

func (trackerHooks) ReleaseAfter(lease any, first, last device.Event) {
	l := lease.(*Lease)
	if l.hasBytes() && l.mode == gate.Write {
		if first != last {
			first = failsIfSkipped{first}
		}
		u := l.needRecord()
		u.ofSet, u.ofTasks = []device.Event{first}, true
	}
	l.ReleaseAfter(last)
}

// failsIfSkipped is an event whose Poll hides every other failure.
type failsIfSkipped struct{ device.Event }

func (e failsIfSkipped) Poll() (bool, error) {
	done, err := e.Event.Poll()
	if !errors.Is(err, device.ErrSkipped) {
		err = nil
	}
	return done, err
}

func (h memoryHooks) OutlastTeardowns(ctx context.Context, ids []uint64, call func() error) error {
	m, t := h.m, h.m.t
	for {
		t.mu.Lock()
		failedBefore := t.failedTeardowns
		t.mu.Unlock()
		err := call()
		if !errors.Is(err, ErrClosed) {
			return err
		}
		lives := []*lifetime{&t.life, &m.life}
		for _, id := range ids {
			st := t.usedState(ID(id))
			if st == nil {
				return err
			}
			lives = append(lives, &st.life)
		}
		if !t.survive(ctx, lives, failedBefore) {
			return err
		}
	}
}

// survive waits for the teardowns of lives. It reports whether they are all usable again,
// and a teardown has failed since the count was failedBefore. If none has, the caller's
// ErrClosed had another cause.
func (t *Tracker) survive(ctx context.Context, lives []*lifetime, failedBefore uint64) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	for slices.ContainsFunc(lives, (*lifetime).ending) {
		ended := slices.ContainsFunc(lives, func(l *lifetime) bool { return l.ended.Load() })
		if ended || t.teardownEnded.Wait(ctx, &t.mu) != nil {
			return false
		}
	}
	return t.failedTeardowns != failedBefore
}
