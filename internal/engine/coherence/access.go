package coherence

import (
	"fmt"
	"slices"

	"github.com/residency/residency/internal/engine/event"
	"github.com/residency/residency/internal/engine/fault"
	"github.com/residency/residency/internal/engine/gate"
	"github.com/residency/residency/region"
)

// An Access is tracker.Access.
type Access struct {
	// Four words, so that the compiler keeps an Access in registers.
	_     [0]func()
	src   *Handle
	at    elements
	flags Flags
}

// elements are indices as the user gave them. For a view, lo is its hash.
type elements struct{ lo, hi int }

// Flags holds an access's mode and options, and above them a memory's serial.
type Flags uint64

// The mode and the options. Package tracker describes most.
const (
	Reads Flags = 1 << iota
	Writes
	Async
	Try
	Unaligned
	packed
	viewed
	Scheduled // it belongs to a task, so it follows none

	modeBits    = Reads | Writes
	layoutBits  = Unaligned | packed | viewed // these tell grants of the same elements apart
	serialShift = 8
	optionBits  = Flags(1)<<serialShift - 1
)

// rules has the gate's rule for each mode of access.
var rules = [modeBits + 1]gate.Rule{Reads: gate.Read.Rule(), Writes: gate.Write.Rule(), Reads | Writes: gate.Write.Rule()}

// mode returns the kind of lease that an access with these flags takes.
func (f Flags) mode() gate.Mode { return rules[f&modeBits].Mode }

// Range returns an access to elements lo up to hi of the buffer h, which may be nil.
func (h *Handle) Range(lo, hi int, f Flags) Access {
	return Access{src: h, at: elements{lo, hi}, flags: f}
}

// Whole returns an access to all of b.
func (b *Buffer) Whole(f Flags) Access { return b.handle.Range(0, b.Count, f) }

// Over returns an access to the elements in some bytes of b.
func (b *Buffer) Over(r region.Range, f Flags) Access {
	return b.handle.Range(int(r.Lo/b.Elem), int(r.Hi/b.Elem), f)
}

// Buffer returns nil for the zero Access, and for that of a nil buffer.
func (a Access) Buffer() *Buffer { return a.src.Buffer() }

// Has reports whether a has any of f.
func (a Access) Has(f Flags) bool { return a.flags&f != 0 }

// With returns a with f too.
func (a Access) With(f Flags) Access {
	a.flags |= f
	return a
}

// Without returns a less f.
func (a Access) Without(f Flags) Access {
	a.flags &^= f
	return a
}

// Reading returns a as a read.
func (a Access) Reading() Access { return a.Without(Writes).With(Reads) }

// Packed is tracker.Access.Packed.
func (a Access) Packed() Access {
	if a.Has(viewed) {
		a.flags |= packed
	}
	return a
}

// On returns a for the memory with a serial, or with zero for none.
func (a Access) On(serial uint64) Access {
	a.flags = a.flags&optionBits | Flags(serial)<<serialShift
	return a
}

// Serial returns what On was given.
func (a Access) Serial() uint64 { return uint64(a.flags >> serialShift) }

// Widened returns a for a plain range of its buffer.
func (a Access) Widened(bytes region.Range) Access { return a.src.buf.Over(bytes, a.flags&^layoutBits) }

// FollowsTasks reports whether a may have to wait for a queued task.
func (a Access) FollowsTasks() bool {
	return a.flags&Scheduled == 0 && a.src != nil && a.src.buf != nil && a.src.buf.Queued.Load() != 0
}

// MayBeEmpty is false for most accesses that have bytes.
func (a Access) MayBeEmpty() bool { return a.src != nil && (a.at.lo == a.at.hi || a.src.view != nil) }

// Dimensions returns how many strides a lease of a has.
func (a Access) Dimensions() int {
	if v := a.src.view; v != nil && v.rows == nil {
		return len(v.dims)
	}
	return 1
}

// Ascending reports whether a names adjacent elements, lowest first.
func (a Access) Ascending() bool {
	v, want := a.src.view, 1
	if v == nil || v.shape.Empty() {
		return true
	}
	if v.rows != nil {
		return false // they lie in any slots
	}
	for _, d := range slices.Backward(v.dims) {
		if d.Count > 1 && d.Stride != want {
			return false
		}
		want *= d.Count
	}
	return true
}

// A Target is an access that has been checked, on one memory. It is immutable.
type Target struct {
	grantKey
	State *State
	Shape region.Shape
	src   *Handle
	flags Flags
}

// Resolve makes t the target of a on m. The access has a buffer.
func (t *Target) Resolve(m *Memory, a Access) error {
	b := a.src.buf
	if err := m.Open(); err != nil {
		return err
	}
	st, err := b.State()
	if err != nil {
		return err
	}
	t.grantKey, t.State, t.src, t.flags = grantKey{a.at, m, a.flags & layoutBits}, st, a.src, a.flags&optionBits
	switch v := a.src.view; {
	case v != nil:
		t.Shape, err = v.shape, v.err
	case a.at.lo < 0 || a.at.lo > a.at.hi || a.at.hi > b.Count:
		err = fault.New(fault.ErrRange, "[%d,%d) of buffer %q with %d elements", a.at.lo, a.at.hi, b, b.Count)
	default:
		t.Shape = region.Contiguous(region.Range{Lo: int64(a.at.lo) * b.Elem, Hi: int64(a.at.hi) * b.Elem})
	}
	switch {
	case err != nil || !t.writes():
		return err
	case b.ReadOnly:
		return fault.New(fault.ErrReadOnly, "a write to buffer %q", b)
	case t.Shape.Aliased() && a.src.list() != nil:
		return fault.New(fault.ErrOverlap, "a write to rows of buffer %q that names an index twice", b)
	case t.Shape.Aliased():
		return fault.New(fault.ErrOverlap, "a write through a view of buffer %q that names an element twice", b)
	}
	return nil
}

func (t *Target) reads() bool { return t.flags&Reads != 0 }

func (t *Target) writes() bool { return t.flags&Writes != 0 }

// Memory returns t's memory.
func (t *Target) Memory() *Memory { return t.mem }

// CountStall implements event.Meter.
func (t *Target) CountStall(s event.Stall) { t.mem.CountStall(t.State.buf, s) }

func (t *Target) String() string { return fmt.Sprintf("bytes %v of buffer %q", t.Shape, t.State.buf) }
