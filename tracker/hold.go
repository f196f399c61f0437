package tracker

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync/atomic"

	"github.com/residency/residency/device"
	"github.com/residency/residency/region"
)

// This file takes holds and lists them. holdend.go ends them.

// A Hold keeps a range allocated at a fixed address in one memory. It excludes
// nobody, and fixes the allocation, not its validity: use the address only under
// a lease. Leases inside the range use that allocation, or fail with ErrAlignment.
// It must not be copied.
type Hold struct {
	// Immutable.
	r          *replica // nil for a hold of no bytes
	counts     *holdCounts
	at         elements
	offset     int64
	weak       bool
	keepHost   bool
	empty      bool
	generation int // of counts, when it was taken; a weak hold of an earlier one has ended

	released atomic.Bool // set under st.mu, if it has bytes
}

// A holdCounts counts the holds on one replica. It is guarded by st.mu.
type holdCounts struct {
	bytes      region.Range // immutable
	firm, weak int
	generation int       // rises each time that all its weak holds are ended
	adoption   *adoption // nil unless the memory is adopted
	ending     int       // calls that are evicting it, to end its last holds
}

// A HoldFlag changes what Hold or Hold.Release does.
type HoldFlag uint8

const (
	// Present makes Hold fail with ErrNotFound unless the range is held already.
	Present HoldFlag = 1 << iota
	// Weak makes a hold that Memory.Evict and Hold.Delete end.
	Weak
	// WriteBack makes the last Release bring the host's copy up to date.
	WriteBack
	// Drop makes the last Release evict the range, which otherwise stays cached.
	Drop
	// Always makes Hold fetch even if the range was held already, and WriteBack and
	// KeepHost act even if other holds remain.
	Always
	// KeepHost makes the last Release give up the device's contents of the range
	// with no copy: what the slice has there becomes the buffer's value again. Given
	// to Hold, it applies to that hold's Delete, and to its Release unless that has
	// WriteBack.
	KeepHost
)

func combine(flags []HoldFlag, allowed HoldFlag) (HoldFlag, error) {
	var all HoldFlag
	for _, f := range flags {
		all |= f
	}
	if all&^allowed != 0 {
		return 0, fail(ErrInvalid, "hold flags %#x do not apply here", uint8(all&^allowed))
	}
	return all, nil
}

// holdable resolves an access that is to be held.
func (m *Memory) holdable(ctx context.Context, a Access) (*part, error) {
	if err := m.checkDevice(ctx); err != nil {
		return nil, err
	}
	p := new(part)
	if err := m.t.resolveAccess(m, a.reading(), p); err != nil {
		return nil, err
	}
	if !p.shape.Empty() && a.src.view != nil {
		return nil, fail(ErrRange, "only a plain range can be held, not %s", p)
	}
	return p, nil
}

// Hold holds the range of a in m. Holds are counted: one inside a held range adds
// to that range's count, and one that overlaps it otherwise gives ErrOverlap. The
// first also fetches the bytes, unless a is a Write. A hold of no bytes always
// succeeds, and has no memory.
func (m *Memory) Hold(ctx context.Context, a Access, flags ...HoldFlag) (*Hold, error) {
	p, err := m.holdable(ctx, a)
	if err != nil {
		return nil, err
	}
	f, err := combine(flags, Present|Weak|Always|KeepHost)
	if err != nil {
		return nil, err
	}
	if p.shape.Empty() {
		return &Hold{empty: true}, nil
	}
	// A hold that is counted while its call waits could become the last, and then the release of
	// adopted memory would be left to a caller that has no Hold. So fetch first where there is one.
	fetches, fetched := a.flags&reads != 0, false
	if fetches && f&Always != 0 && p.isHeld() {
		if err := m.fetchHeld(ctx, a); err != nil {
			return nil, err
		}
		fetched = true
	}
	h, first, err := p.hold(nil, f)
	if h == nil && err == nil {
		fresh, unref, refused := m.refReplica(ctx, a.reading(), forReplica)
		if refused != nil {
			return nil, refused
		}
		h, first, err = p.hold(fresh, f)
		unref()
	}
	if err != nil {
		return nil, err
	}
	if fetches && (first || f&Always != 0 && !fetched) {
		if err := m.fetchHeld(ctx, a); err != nil {
			return nil, errors.Join(err, h.release(context.WithoutCancel(ctx), 0, false))
		}
	}
	return h, nil
}

func (m *Memory) fetchHeld(ctx context.Context, a Access) error {
	a.flags &^= async
	l, err := m.Acquire(ctx, a.reading().Unaligned())
	l.Release()
	return err
}

// isHeld reports whether a held range contains p.
func (p *part) isHeld() bool {
	p.st.mu.Lock()
	defer p.st.mu.Unlock()
	r := p.st.heldOnLocked(p.mem, p.shape.Bounds())
	return r != nil && r.shape.Covers(p.shape)
}

// hold adds a hold to the held replica that contains p. If there is none, it makes fresh
// the held one, and reports first. If fresh is nil too, it returns no hold and no error.
func (p *part) hold(fresh *replica, f HoldFlag) (h *Hold, first bool, err error) {
	st, bounds := p.st, p.shape.Bounds()
	st.mu.Lock()
	defer st.mu.Unlock()
	if err := st.usable(p.mem); err != nil {
		return nil, false, err
	}
	r := st.heldOnLocked(p.mem, bounds)
	switch {
	case r != nil && !r.shape.Bounds().Contains(bounds):
		return nil, false, fail(ErrOverlap, "%s extend held bytes %v", p, r.shape)
	case r != nil && (r.phase != live || r.holds.ending > 0), r == nil && fresh != nil && fresh.phase != live:
		return nil, false, fail(ErrBusy, "%s are being evicted", p)
	case r == nil && f&Present != 0:
		return nil, false, fail(ErrNotFound, "%s are not held on %q", p, p.mem)
	case r == nil && fresh == nil:
		return nil, false, nil
	case r == nil:
		r, first = fresh, true
		r.holds = &holdCounts{bytes: r.shape.Bounds()}
		r.markHeldLocked()
	}
	return r.addHoldLocked(p.at, f), first, nil
}

func (r *replica) addHoldLocked(at elements, f HoldFlag) *Hold {
	weak := f&Weak != 0
	if weak {
		r.holds.weak++
	} else {
		r.holds.firm++
	}
	return &Hold{r: r, counts: r.holds, at: at, offset: r.offsetOfLocked(int64(at.lo) * r.st.buf.elem), weak: weak, keepHost: f&KeepHost != 0, generation: r.holds.generation}
}

// markHeldLocked makes r, whose holds field is set, the replica for every lease inside it,
// and takes it away from the eviction policy.
func (r *replica) markHeldLocked() {
	st, m, bounds := r.st, r.memory, r.shape.Bounds()
	st.rareLocked().held.Add(r)
	for g := range st.grants.Overlapping(r.shape) {
		if g.mem == m && g.replica != r && bounds.Contains(g.shape.Bounds()) {
			st.unlistLocked(g)
		}
	}
	m.held.Add(r.cost())
	m.holding.Add(1)
	r.block.Fix(true)
	m.mu.Lock()
	m.ranking.Unrank(&r.rank, false)
	m.countSureLocked(r)
	m.mu.Unlock()
	m.queue.WakeAll() // some may never fit now
}

// Mem returns the allocation that the held range lies in.
func (h *Hold) Mem() device.Mem {
	if h == nil || h.r == nil {
		return nil
	}
	return h.r.mem
}

// Offset returns where in Mem the first held element is.
func (h *Hold) Offset() int64 {
	if h == nil || h.r == nil {
		return 0
	}
	return h.offset
}

// A HeldRange is one held range of a memory, in elements.
type HeldRange struct {
	Buffer     ID
	Lo, Hi     int
	Firm, Weak int // how many holds it has
	Adopted    bool
	Mem        device.Mem
	Offset     int64
}

// Holds lists the held ranges of m, by buffer and position.
func (m *Memory) Holds() []HeldRange {
	if m == nil {
		return nil
	}
	var all []HeldRange
	for _, r := range m.allReplicas() {
		r.st.mu.Lock()
		if f, b, at := r.holds, r.st.buf, r.shape.Bounds(); f != nil {
			all = append(all, HeldRange{b.id, int(at.Lo / b.elem), int(at.Hi / b.elem), f.firm, f.weak, f.adoption != nil, r.mem, r.start})
		}
		r.st.mu.Unlock()
	}
	slices.SortFunc(all, func(a, b HeldRange) int { return cmp.Or(cmp.Compare(a.Buffer, b.Buffer), cmp.Compare(a.Lo, b.Lo)) })
	return all
}
