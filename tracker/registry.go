package tracker

import (
	"errors"
	"reflect"
	"sync"
	"unsafe"

	"github.com/puzpuzpuz/xsync/v3"

	"github.com/residency/residency/internal/disk"
	"github.com/residency/residency/region"
)

// A registry finds buffers by id and by address. Its indexes give memory back as buffers
// end.
type registry struct {
	// Read without a lock; written under mu.
	byID   *xsync.MapOf[ID, *buffer]
	byBase *xsync.MapOf[uintptr, *buffer]

	mu      sync.Mutex
	ordered *region.Map[*buffer] // guarded by mu; by address, for interior addresses and overlaps

	files *disk.Files // immutable; it finds overlaps among those from RegisterFile
}

// An extent is where a buffer's host bytes lie. They are on the heap or outside
// Go, so they do not move.
type extent struct {
	lo, hi uintptr
	buf    *buffer
}

func (r *registry) init() {
	r.byID = xsync.NewMapOf[ID, *buffer]()
	r.byBase = xsync.NewMapOf[uintptr, *buffer]()
	r.files = disk.NewFiles()
	r.ordered = region.NewMap[*buffer](nil)
}

// extent returns where b's host bytes lie. It is empty if b has none.
func (b *buffer) extent() extent {
	lo := uintptr(unsafe.Pointer(b.base.Load()))
	if lo == 0 {
		return extent{}
	}
	return extent{lo, lo + uintptr(b.size()), b}
}

func addresses(lo, hi uintptr) region.Range { return region.Range{Lo: int64(lo), Hi: int64(hi)} }

// overlappingLocked returns the first extent that overlaps [lo,hi). It needs r.mu.
func (r *registry) overlappingLocked(lo, hi uintptr) extent {
	for _, b := range r.ordered.Segments(addresses(lo, hi)) {
		return b.extent()
	}
	return extent{}
}

func (r *registry) add(b *buffer) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if err := b.t.usable(); err != nil { // under mu, so that Close lists b or refuses it
		return err
	}
	if e := b.extent(); e.buf != nil {
		if o := r.overlappingLocked(e.lo, e.hi); o.buf != nil {
			from := min(e.lo, o.lo)
			return fail(ErrOverlap, "bytes [%d,%d) overlap buffer %q at [%d,%d), counting from %#x",
				e.lo-from, e.hi-from, o.buf.name(), o.lo-from, o.hi-from, from)
		}
		r.indexLocked(e)
	}
	r.byID.Store(b.id, b)
	return nil
}

func (r *registry) indexLocked(e extent) {
	r.ordered.Set(addresses(e.lo, e.hi), e.buf)
	r.byBase.Store(e.lo, e.buf)
}

// locate gives an owned buffer its host bytes, unless it has some or has ended. It reports
// whether it did.
func (r *registry) locate(b *buffer, base *byte) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if _, ok := r.byID.Load(b.id); ok && b.base.CompareAndSwap(nil, base) {
		r.indexLocked(b.extent())
		return true
	}
	return false
}

// remove forgets b. It also lets go of the host bytes, which a stale handle must not keep
// alive. Only the first call returns those.
func (r *registry) remove(b *buffer) (bytes []byte) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.byID.Delete(b.id)
	if e := b.extent(); e.buf != nil {
		r.ordered.Delete(addresses(e.lo, e.hi))
		r.byBase.Delete(e.lo)
		bytes = b.bytes()
		b.base.Store(nil)
	}
	return bytes
}

func (r *registry) all() []*buffer {
	r.mu.Lock()
	defer r.mu.Unlock()
	all := make([]*buffer, 0, r.byID.Size())
	r.byID.Range(func(_ ID, b *buffer) bool {
		all = append(all, b)
		return true
	})
	return all
}

// Lookup returns the buffer with the given id.
func Lookup[T any](t *Tracker, id ID) (*Buffer[T], error) {
	b, err := t.buffer(id)
	if err != nil {
		return nil, err
	}
	return typed[T](b)
}

// errInCache is the error for the slice of a host lease of a buffer whose home is the disk. Other
// bytes take its place once the lease has ended.
var errInCache = fail(ErrOverlap, "the slice lies in the host's cache of a file or of the spill file")

// Find returns the buffer that xs is part of, and the index of xs[0] in it. A
// slice that is only partly in a buffer gives ErrRange; an empty one is in none. A slice of
// the host's cache of a file is in none either, and its error also matches ErrOverlap.
func Find[T any](t *Tracker, xs []T) (buf *Buffer[T], lo int, err error) {
	if err := t.check(); err != nil {
		return nil, 0, err
	}
	from := uintptr(unsafe.Pointer(unsafe.SliceData(xs)))
	to := from + uintptr(len(xs))*reflect.TypeFor[T]().Size()
	e := t.buffers.find(from, to)
	if e.buf == nil && t.ram.Overlaps(addresses(from, to)) {
		return nil, 0, errors.Join(errInCache, ErrNotFound)
	} else if e.buf == nil {
		return nil, 0, fail(ErrNotFound, "the slice is in no buffer")
	}
	if buf, err = typed[T](e.buf); err != nil {
		return nil, 0, err
	}
	if from < e.lo || to > e.hi || int64(from-e.lo)%e.buf.elem != 0 {
		return nil, 0, fail(ErrRange, "the slice covers bytes [%d,%d) of buffer %q, which has %d",
			int(from-e.lo), int(to-e.lo), e.buf.name(), e.buf.size())
	}
	return buf, int(int64(from-e.lo) / e.buf.elem), nil
}

func (r *registry) find(lo, hi uintptr) extent {
	if lo == hi {
		return extent{}
	}
	if b, ok := r.byBase.Load(lo); ok {
		return b.extent()
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.overlappingLocked(lo, hi)
}

func typed[T any](b *buffer) (*Buffer[T], error) {
	if want := reflect.TypeFor[T](); b.typ != want {
		return nil, fail(ErrType, "buffer %q holds %v, not %v", b.name(), b.typ, want)
	}
	return (*Buffer[T])(&b.handle), nil
}
