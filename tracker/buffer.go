package tracker

import (
	"math"
	"reflect"
	"strconv"
	"sync/atomic"
	"unsafe"

	"github.com/residency/residency/internal/check"
	"github.com/residency/residency/internal/disk"
	"github.com/residency/residency/internal/hook"
	"github.com/residency/residency/internal/hostmem"
	"github.com/residency/residency/region"
)

// A Buffer is a slice of T whose bytes the tracker follows. Indices count
// elements.
type Buffer[T any] handle

// An ID names a buffer. A tracker never uses one twice.
type ID uint64

// A Ref is a *Buffer of any element type, or its ID.
type Ref interface {
	resolve(t *Tracker) (*buffer, error)
}

// A buffer is a registration. It stays small until it is first used.
type buffer struct {
	handle
	st   atomic.Pointer[state] // nil until first used; then set for good
	base atomic.Pointer[byte]  // the host bytes; for an owned buffer, nil until needed

	// queued counts the uses that runtimes have queued. A hit reads it, so it lies beside handle.
	queued atomic.Int32

	// Immutable.
	bufferKind
	t     *Tracker
	id    ID
	typ   reflect.Type
	elem  int64
	count int
	bufferTraits
}

type bufferConfig struct {
	bufferKind
	bufferTraits
	priority int // kept in the state, since few buffers have one
}

type bufferKind struct {
	readOnly  bool
	purgeable bool
	owned     bool // it came from Allocate
	onDisk    bool // its home is a file, or the spill file
}

type bufferTraits struct {
	label     string
	guardPort //nolint:unused // package hook calls its methods
}

type guardPort = hook.Port[hook.Guard] //nolint:unused // it is embedded

// guard returns nil unless processes share the host bytes.
func (b *buffer) guard() hook.Guard { return hook.Open(b) }

// A BufferOption configures Register, RegisterFile or Allocate.
type BufferOption func(bufferConfig) bufferConfig

// Label names a buffer in errors and reports. Buffers may share a label.
func Label(s string) BufferOption {
	return func(c bufferConfig) bufferConfig { c.label = s; return c }
}

// ReadOnly refuses writes with ErrReadOnly. The tracker never writes to the
// slice either, so it may be a read-only mapping.
func ReadOnly() BufferOption {
	return func(c bufferConfig) bufferConfig { c.readOnly = true; return c }
}

// Purgeable marks a cache. What devices wrote is dropped with no write-back when
// it is evicted or the buffer ends, and reading it gives ErrLost until the owner
// computes it again.
func Purgeable() BufferOption {
	return func(c bufferConfig) bufferConfig { c.purgeable = true; return c }
}

// Priority protects a buffer's replicas from eviction: none goes while those of lower
// priorities can make the room, even if that means waiting for their events. The default is
// zero. Buffer.SetPriority changes it.
func Priority(n int) BufferOption {
	return func(c bufferConfig) bufferConfig { c.priority = n; return c }
}

// Register starts following xs, which is valid on the host. T must be free of
// pointers, and xs must not overlap another buffer of t.
func Register[T any](t *Tracker, xs []T, opts ...BufferOption) (*Buffer[T], error) {
	b, err := t.newBuffer(reflect.TypeFor[T](), len(xs), nil, opts)
	if err != nil {
		return nil, err
	}
	if len(xs) > 0 {
		b.base.Store((*byte)(unsafe.Pointer(&xs[0])))
	}
	if t.ram.Overlaps(hostmem.Addresses(b.bytes())) {
		return nil, errInCache
	}
	if err := t.add(b); err != nil {
		return nil, err
	}
	return (*Buffer[T])(&b.handle), nil
}

// Allocate makes a buffer of n elements that reads as zeros. Devices fill their
// replicas instead of uploading, and it takes host memory only as the host
// needs its bytes, under any HostBudget. Unregister frees both sides, with no write-back.
func Allocate[T any](t *Tracker, n int, opts ...BufferOption) (*Buffer[T], error) {
	b, err := t.newBuffer(reflect.TypeFor[T](), n, t.makeOwned, opts)
	if err != nil {
		return nil, err
	}
	if err := t.add(b); err != nil {
		return nil, err
	}
	return (*Buffer[T])(&b.handle), nil
}

func (t *Tracker) add(b *buffer) error {
	if t.debug != nil {
		b.watch()
	}
	return t.buffers.add(b)
}

// maxSize leaves room to align and add sizes without overflow.
const maxSize = min(1<<56, math.MaxInt)

// newBuffer makes a buffer. Unless it is nil, place returns its home on disk, if it has one.
func (t *Tracker) newBuffer(typ reflect.Type, n int, place func(*buffer) (disk.Store, error), opts []BufferOption) (*buffer, error) {
	if err := t.check(); err != nil {
		return nil, err
	}
	elem := int64(typ.Size())
	switch {
	case elem == 0:
		return nil, fail(ErrType, "%v has no size", typ)
	case check.HasPointers(typ):
		return nil, fail(ErrType, "%v contains pointers", typ)
	case n < 0 || int64(n) > maxSize/elem:
		return nil, fail(ErrRange, "%d elements of %v", n, typ)
	}
	b := &buffer{t: t, id: ID(t.lastID.Add(1)), typ: typ, elem: elem, count: n}
	var c bufferConfig
	for _, opt := range opts {
		if opt != nil {
			c = opt(c)
		}
	}
	b.buf, b.bufferKind, b.bufferTraits = b, c.bufferKind, c.bufferTraits
	var store disk.Store
	if place != nil {
		var err error
		if store, err = place(b); err != nil {
			return nil, err
		}
	}
	if b.onDisk = store != nil; b.onDisk || c.priority != 0 {
		st := newState(b)
		rare := st.rareLocked()
		rare.priority, rare.store = c.priority, store
		b.st.Store(st)
	}
	return b, nil
}

// Read is an access to elements lo up to hi that leaves other copies valid.
func (b *Buffer[T]) Read(lo, hi int) Access {
	return Access{src: (*handle)(b), at: elements{lo, hi}, flags: reads}
}

// ReadWrite is an exclusive access that leaves its copy the only valid one.
func (b *Buffer[T]) ReadWrite(lo, hi int) Access {
	return Access{src: (*handle)(b), at: elements{lo, hi}, flags: reads | writes}
}

// Write is like ReadWrite but fetches nothing. The caller fills the whole
// range, or aborts.
func (b *Buffer[T]) Write(lo, hi int) Access {
	return Access{src: (*handle)(b), at: elements{lo, hi}, flags: writes}
}

// Slice returns the elements under a host lease of b, to be used until the
// lease ends; for a view, those from its lowest to its highest. For any other
// lease it returns nil.
func (b *Buffer[T]) Slice(l *Lease) []T {
	if b == nil || l == nil || l.g == nil || l.g.replica == nil || l.g.replica.st.buf != b.buf || !l.g.mem.isHost() {
		return nil
	}
	bytes := l.g.hostBytes()
	return unsafe.Slice((*T)(unsafe.Pointer(&bytes[0])), int64(len(bytes))/b.buf.elem)
}

// ID returns the buffer's id.
func (b *Buffer[T]) ID() ID {
	if b == nil || b.buf == nil {
		return 0
	}
	return b.buf.id
}

// Len returns the number of elements.
func (b *Buffer[T]) Len() int {
	if b == nil || b.buf == nil {
		return 0
	}
	return b.buf.count
}

func (b *Buffer[T]) resolve(t *Tracker) (*buffer, error) { return (*handle)(b).bufferOf(t) }

func (id ID) resolve(t *Tracker) (*buffer, error) {
	b, ok := t.buffers.byID.Load(id)
	if !ok {
		return nil, fail(ErrNotFound, "no buffer has id %d", id)
	}
	return b, nil
}

// bufferOf returns the buffer behind s, which must be t's.
func (s *handle) bufferOf(t *Tracker) (*buffer, error) {
	switch {
	case s == nil || s.buf == nil:
		return nil, fail(ErrInvalid, "nil buffer or zero Access")
	case s.buf.t != t:
		return nil, fail(ErrInvalid, "buffer %q belongs to another tracker", s.buf.name())
	}
	return s.buf, nil
}

func (b *buffer) name() string {
	if b.label != "" {
		return b.label
	}
	return "#" + strconv.FormatUint(uint64(b.id), 10)
}

func (b *buffer) size() int64 { return int64(b.count) * b.elem }

func (b *buffer) all() region.Range { return region.Range{Hi: b.size()} }

// bytes returns the host bytes, or nil if there are none yet.
func (b *buffer) bytes() []byte {
	p := b.base.Load()
	if p == nil {
		return nil
	}
	return unsafe.Slice(p, b.size())
}
