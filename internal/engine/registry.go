package engine

import (
	"cmp"
	"errors"
	"reflect"
	"slices"
	"sync"
	"unsafe"

	"github.com/puzpuzpuz/xsync/v3"

	"github.com/residency/residency/internal/disk"
	"github.com/residency/residency/internal/engine/fault"
	"github.com/residency/residency/internal/hostmem"
	"github.com/residency/residency/region"
)

// A registry finds buffers by id and by address. Its indexes give memory back as buffers
// end.
type registry struct {
	// Read without a lock; written under mu.
	byID   *xsync.MapOf[uint64, *Buffer]
	byBase *xsync.MapOf[int64, *Buffer]

	mu      sync.Mutex
	ordered *region.Map[*Buffer] // guarded by mu; by address, for interior addresses and overlaps

	files *disk.Files // immutable; it finds overlaps among those from RegisterFile
}

func (r *registry) init() {
	r.byID, r.byBase = xsync.NewMapOf[uint64, *Buffer](), xsync.NewMapOf[int64, *Buffer]()
	r.files, r.ordered = disk.NewFiles(), region.NewMap[*Buffer](nil)
}

// addresses returns where b's host bytes lie, or nothing if it has none. They are on the heap or
// outside Go, so they do not move.
func addresses(b *Buffer) region.Range { return hostmem.Addresses(b.Bytes()) }

// overlappingLocked returns the first buffer that overlaps at, or nil.
func (r *registry) overlappingLocked(at region.Range) *Buffer {
	for _, b := range r.ordered.Segments(at) {
		return b
	}
	return nil
}

func (r *registry) add(b *Buffer) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if err := b.Domain.Usable(); err != nil { // under mu, so that Close lists b or refuses it
		return err
	}
	if home := b.Device; home != nil {
		home.Memory.AddHome(b) // first, so that Detach sees b or it is refused
		if err := home.Memory.Usable(); err != nil {
			home.Memory.RemoveHome(b)
			return err
		}
	}
	if at := addresses(b); !at.Empty() {
		if o := r.overlappingLocked(at); o != nil {
			theirs := addresses(o)
			from := min(at.Lo, theirs.Lo)
			return fault.New(fault.ErrOverlap, "bytes [%d,%d) overlap buffer %q at [%d,%d), counting from %#x",
				at.Lo-from, at.Hi-from, o, theirs.Lo-from, theirs.Hi-from, from)
		}
		r.indexLocked(b)
	}
	r.byID.Store(b.ID, b)
	return nil
}

func (r *registry) indexLocked(b *Buffer) {
	at := addresses(b)
	r.ordered.Set(at, b)
	r.byBase.Store(at.Lo, b)
}

// locate gives an owned buffer its host bytes, unless it has some or has ended. It reports
// whether it did.
func (r *registry) locate(b *Buffer, base *byte) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if _, ok := r.byID.Load(b.ID); !ok || !b.Base.CompareAndSwap(nil, base) {
		return false
	}
	r.indexLocked(b)
	return true
}

// remove forgets b. It also lets go of the host bytes, which a stale handle must not keep
// alive. Only the first call returns those.
func (r *registry) remove(b *Buffer) (bytes []byte) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.byID.Delete(b.ID)
	if at := addresses(b); !at.Empty() {
		r.ordered.Delete(at)
		r.byBase.Delete(at.Lo)
		bytes = b.Bytes()
		b.Base.Store(nil)
	}
	return bytes
}

// Buffers returns the buffers that have not ended, by id.
func (t *Tracker) Buffers() []*Buffer {
	r := &t.buffers
	r.mu.Lock()
	all := make([]*Buffer, 0, r.byID.Size())
	r.byID.Range(func(_ uint64, b *Buffer) bool {
		all = append(all, b)
		return true
	})
	r.mu.Unlock()
	slices.SortFunc(all, func(a, b *Buffer) int { return cmp.Compare(a.ID, b.ID) })
	return all
}

// errInCache is the error for the slice of a host lease of a buffer whose home is the disk. Other
// bytes take its place once the lease has ended.
var errInCache = fault.New(fault.ErrOverlap, "the slice lies in the host's cache of a file or of the spill file")

// Find is tracker.Find, for n elements at base.
func (t *Tracker) Find(typ reflect.Type, base unsafe.Pointer, n int) (_ *Handle, lo int, _ error) {
	if err := t.check(); err != nil {
		return nil, 0, err
	}
	from := int64(uintptr(base))
	at := region.Range{Lo: from, Hi: from + int64(n)*int64(typ.Size())}
	b := t.buffers.find(at)
	switch {
	case b == nil && t.ram.Overlaps(at):
		return nil, 0, errors.Join(errInCache, fault.ErrNotFound)
	case b == nil:
		return nil, 0, fault.New(fault.ErrNotFound, "the slice is in no buffer")
	case b.Type != typ:
		return nil, 0, wrongType(b, typ)
	}
	all := addresses(b)
	if all.Empty() { // it has just ended
		return nil, 0, fault.New(fault.ErrNotFound, "the slice is in no buffer")
	}
	if !all.Contains(at) || (at.Lo-all.Lo)%b.Elem != 0 {
		return nil, 0, fault.New(fault.ErrRange, "the slice covers bytes [%d,%d) of buffer %q, which has %d", at.Lo-all.Lo, at.Hi-all.Lo, b, b.Size())
	}
	return b.Handle(), int((at.Lo - all.Lo) / b.Elem), nil
}

func (r *registry) find(at region.Range) *Buffer {
	if at.Empty() {
		return nil
	}
	if b, ok := r.byBase.Load(at.Lo); ok {
		return b
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.overlappingLocked(at)
}

// Lookup is tracker.Lookup.
func (t *Tracker) Lookup(typ reflect.Type, id uint64) (*Handle, error) {
	b, err := t.Buffer(Ref{ByID: true, ID: id})
	if err != nil {
		return nil, err
	}
	if b.Type != typ {
		return nil, wrongType(b, typ)
	}
	return b.Handle(), nil
}

func wrongType(b *Buffer, want reflect.Type) error {
	return fault.New(fault.ErrType, "buffer %q holds %v, not %v", b, b.Type, want)
}
