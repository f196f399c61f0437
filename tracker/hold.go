package tracker

import (
	"cmp"
	"context"
	"slices"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/engine"
	"github.com/residency/residency/internal/engine/coherence"
)

// A Hold keeps a range allocated at a fixed address in one memory. It excludes
// nobody, and fixes the allocation, not its validity: use the address only under
// a lease. Leases inside the range use that allocation, or fail with ErrAlignment.
// It must not be copied.
type Hold engine.Hold

func (h *Hold) core() *engine.Hold { return (*engine.Hold)(h) }

// A HoldFlag changes what Hold or Hold.Release does.
type HoldFlag uint8

const (
	// Present makes Hold fail with ErrNotFound unless the range is held already.
	Present = HoldFlag(coherence.Present)
	// Weak makes a hold that Memory.Evict and Hold.Delete end.
	Weak = HoldFlag(coherence.Weak)
	// WriteBack makes the last Release bring the host's copy up to date.
	WriteBack = HoldFlag(coherence.WriteBack)
	// Drop makes the last Release evict the range, which otherwise stays cached.
	Drop = HoldFlag(coherence.Drop)
	// Always makes Hold fetch even if the range was held already, and WriteBack and
	// KeepHost act even if other holds remain.
	Always = HoldFlag(coherence.Always)
	// KeepHost makes the last Release give up the device's contents of the range
	// with no copy: what the slice has there becomes the buffer's value again. Given
	// to Hold, it applies to that hold's Delete, and to its Release unless that has
	// WriteBack.
	KeepHost = HoldFlag(coherence.KeepHost)
)

func combine(flags []HoldFlag) (all coherence.HoldFlag) {
	for _, f := range flags {
		all |= coherence.HoldFlag(f)
	}
	return all
}

// Hold holds the range of a in m. Holds are counted: one inside a held range adds
// to that range's count, and one that overlaps it otherwise gives ErrOverlap. The
// first also fetches the bytes, unless a is a Write. A hold of no bytes always
// succeeds, and has no memory.
func (m *Memory) Hold(ctx context.Context, a Access, flags ...HoldFlag) (*Hold, error) {
	h, err := m.core().Hold(ctx, a.core(), combine(flags))
	return (*Hold)(h), err
}

// Adopt makes memory that someone else allocated the place of a's range in m,
// starting at offset. It counts against the budget, and is never evicted or freed.
// It goes back to its owner when its last hold ends. A block from Alloc is counted
// already, and if it is freed meanwhile, it is reused only after that.
//
// Nothing is copied, and nothing becomes valid there. To declare what it contains
// to be the buffer's value, acquire the range with Write and release it.
//
// Adopting the same place for the same range again adds a hold. Any other overlap
// with a held range, or with memory already adopted, gives ErrOverlap.
func (m *Memory) Adopt(ctx context.Context, a Access, mem device.Mem, offset int64) (*Hold, error) {
	h, err := m.core().Adopt(ctx, a.core(), mem, offset)
	return (*Hold)(h), err
}

// Release ends the hold. After an error it still stands, except that a second
// Release gives ErrClosed. Releasing a hold that something else has ended does
// nothing.
//
// The last release of adopted memory waits for its leases, and writes back what
// only it has.
func (h *Hold) Release(ctx context.Context, flags ...HoldFlag) error {
	return engine.ReleaseHold(ctx, h.core(), combine(flags), false)
}

// Delete is Release with Drop that also ends every weak hold on the held range.
// Other firm holds survive it.
func (h *Hold) Delete(ctx context.Context) error {
	return engine.ReleaseHold(ctx, h.core(), coherence.Drop, true)
}

// Mem returns the allocation that the held range lies in.
func (h *Hold) Mem() device.Mem {
	if r := h.core().Replica(); r != nil {
		return r.Mem()
	}
	return nil
}

// Offset returns where in Mem the first held element is.
func (h *Hold) Offset() int64 {
	if h == nil {
		return 0
	}
	return h.core().Offset()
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
	for _, r := range m.core().Core().Replicas() {
		if h, ok := r.Held(); ok {
			b := r.State().Buffer()
			all = append(all, HeldRange{ID(b.ID), int(h.Bytes.Lo / b.Elem), int(h.Bytes.Hi / b.Elem), h.Firm, h.Weak, h.Adopted, r.Mem(), h.Offset})
		}
	}
	slices.SortFunc(all, func(a, b HeldRange) int { return cmp.Or(cmp.Compare(a.Buffer, b.Buffer), cmp.Compare(a.Lo, b.Lo)) })
	return all
}
