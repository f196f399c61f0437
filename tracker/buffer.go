package tracker

import (
	"context"
	"os"
	"reflect"
	"unsafe"

	"github.com/residency/residency/internal/engine"
)

// A Buffer is a slice of T whose bytes the tracker follows. Indices count
// elements.
type Buffer[T any] engine.Handle

func (b *Buffer[T]) core() *engine.Buffer { return (*engine.Handle)(b).Buffer() }

// An ID names a buffer. A tracker never uses one twice.
type ID uint64

// A Ref is a *Buffer of any element type, or its ID.
type Ref interface{ ref() engine.Ref }

func (b *Buffer[T]) ref() engine.Ref { return engine.Ref{Buffer: b.core()} }

func (id ID) ref() engine.Ref { return engine.Ref{ByID: true, ID: uint64(id)} }

func refOf(r Ref) engine.Ref {
	if r == nil {
		return engine.Ref{}
	}
	return r.ref()
}

// A BufferOption configures Register, RegisterFile or Allocate.
type BufferOption engine.BufferOption

func configure(opts []BufferOption) (c engine.BufferConfig) {
	for _, opt := range opts {
		if opt != nil {
			c = opt(c)
		}
	}
	return c
}

// Label names a buffer in errors and reports. Buffers may share a label.
func Label(s string) BufferOption {
	return func(c engine.BufferConfig) engine.BufferConfig { c.Label = s; return c }
}

// ReadOnly refuses writes with ErrReadOnly. The tracker never writes to the
// slice either, so it may be a read-only mapping.
func ReadOnly() BufferOption {
	return func(c engine.BufferConfig) engine.BufferConfig { c.ReadOnly = true; return c }
}

// Purgeable marks a cache. What devices wrote is dropped with no write-back when
// it is evicted or the buffer ends, and reading it gives ErrLost until the owner
// computes it again.
func Purgeable() BufferOption {
	return func(c engine.BufferConfig) engine.BufferConfig { c.Purgeable = true; return c }
}

// Priority protects a buffer's replicas from eviction: none goes while those of lower
// priorities can make the room, even if that means waiting for their events. The default is
// zero. Buffer.SetPriority changes it.
func Priority(n int) BufferOption {
	return func(c engine.BufferConfig) engine.BufferConfig { c.Priority = n; return c }
}

// Register starts following xs, which is valid on the host. T must be free of
// pointers, and xs must not overlap another buffer of t.
func Register[T any](t *Tracker, xs []T, opts ...BufferOption) (*Buffer[T], error) {
	h, err := t.core().Register(reflect.TypeFor[T](), unsafe.Pointer(unsafe.SliceData(xs)), len(xs), configure(opts))
	return (*Buffer[T])(h), err
}

// Allocate makes a buffer of n elements that reads as zeros. Devices fill their
// replicas instead of uploading, and it takes host memory only as the host
// needs its bytes, under any HostBudget. Unregister frees both sides, with no write-back.
func Allocate[T any](t *Tracker, n int, opts ...BufferOption) (*Buffer[T], error) {
	h, err := t.core().Allocate(reflect.TypeFor[T](), n, configure(opts))
	return (*Buffer[T])(h), err
}

// RegisterFile makes a buffer of the n elements that start at a byte offset in f, as they lie
// in memory. Unless it is ReadOnly, f must be open for writing too, and those bytes must be in
// no other buffer of t. Keep f open, and leave those bytes alone, until the buffer has ended.
// Sync f only through Flush: the system tells a failure to the first caller alone.
//
// Bytes are read when a lease needs them, and those for a device go straight through its
// staging. The host caches some within its budget. Written bytes reach the file when they
// are evicted, and at the latest at Flush, Unregister or Close, which also sync it. No other
// byte of the file is touched.
//
// After a crash, bytes that were not written since the last sync are as they were then. Each of
// the others has that value or one that was written since, in any mix.
func RegisterFile[T any](t *Tracker, f *os.File, offset int64, n int, opts ...BufferOption) (*Buffer[T], error) {
	h, err := t.core().RegisterFile(reflect.TypeFor[T](), f, offset, n, configure(opts))
	return (*Buffer[T])(h), err
}

// Lookup returns the buffer with the given id.
func Lookup[T any](t *Tracker, id ID) (*Buffer[T], error) {
	h, err := t.core().Lookup(reflect.TypeFor[T](), uint64(id))
	return (*Buffer[T])(h), err
}

// Find returns the buffer that xs is part of, and the index of xs[0] in it. A
// slice that is only partly in a buffer gives ErrRange; an empty one is in none. A slice of
// the host's cache of a file is in none either, and its error also matches ErrOverlap.
func Find[T any](t *Tracker, xs []T) (buf *Buffer[T], lo int, err error) {
	h, lo, err := t.core().Find(reflect.TypeFor[T](), unsafe.Pointer(unsafe.SliceData(xs)), len(xs))
	return (*Buffer[T])(h), lo, err
}

// Slice returns the elements under a host lease of b, to be used until the
// lease ends; for a view, those from its lowest to its highest, and for Rows its slots. For any other
// lease it returns nil.
func (b *Buffer[T]) Slice(l *Lease) []T {
	bytes := l.core().HostBytes()
	if bytes == nil || l.core().Grant().Replica().State().Buffer() != b.core() {
		return nil
	}
	return unsafe.Slice((*T)(unsafe.Pointer(&bytes[0])), int64(len(bytes))/b.core().Elem)
}

// ID returns the buffer's id.
func (b *Buffer[T]) ID() ID {
	if b.core() == nil {
		return 0
	}
	return ID(b.core().ID)
}

// Len returns the number of elements.
func (b *Buffer[T]) Len() int {
	if b.core() == nil {
		return 0
	}
	return b.core().Count
}

// SetPriority changes the buffer's Priority, for the replicas that it has and those to come.
func (b *Buffer[T]) SetPriority(n int) error { return engine.SetPriority(b.core(), n) }

// Flush brings the buffer's latest contents to its slice, or to its file, which it then syncs.
// It waits for the tasks and leases that write it, and evicts nothing. A buffer from Allocate needs no copy.
//
// ErrLost means that it has saved all but some bytes whose loss nobody asked for, or that a
// failed task never wrote. It passes over bytes that were discarded, aborted or purged.
func (b *Buffer[T]) Flush(ctx context.Context) error { return engine.Flush(ctx, b.core()) }

// Discard declares elements lo up to hi worthless, so that they are never copied
// again. It waits for their tasks and leases like a write. Reading them gives ErrLost until
// they are written. For a buffer from Allocate, it gives back the host memory and the
// spill space that lie wholly within them.
func (b *Buffer[T]) Discard(ctx context.Context, lo, hi int) error {
	return engine.Discard(ctx, b.Write(lo, hi).core())
}

// Unregister ends the buffer, and leaves its latest contents in the slice, or synced to the
// file. It waits for the tasks that use the buffer. Then it waits for leases and ends holds;
// meanwhile new acquires get ErrClosed.
//
// If ctx ends or a write-back fails, the buffer stays usable and the call can be
// repeated; so cleanup after a deadline should pass context.WithoutCancel(ctx). To end a buffer
// whose file cannot be mended, Discard its elements first.
//
// ErrLost means that the buffer has ended, but that some of its bytes were lost as Flush describes.
func (b *Buffer[T]) Unregister(ctx context.Context) error { return engine.Unregister(ctx, b.core()) }

// An Extent is a run of elements that are valid in the same memories.
type Extent struct {
	Lo, Hi int
	// Valid has the host first, then the disk, then devices as they were attached. It is empty
	// for elements that are lost, and for zeros that no memory has needed yet.
	Valid []*Memory
	Lost  bool
}

// Where tells where elements lo up to hi are valid. It moves nothing and waits for
// nothing. A write shows once its lease, and the event of that, have ended.
// In debug mode and on a
// shared buffer it can show a moment later, and what other processes wrote shows
// only after an acquire.
func (b *Buffer[T]) Where(lo, hi int) ([]Extent, error) {
	runs, err := engine.Where(b.Read(lo, hi).core())
	var all []Extent
	for _, run := range runs {
		e := Extent{Lo: int(run.Bytes.Lo / b.core().Elem), Hi: int(run.Bytes.Hi / b.core().Elem), Lost: run.Lost}
		for _, m := range run.Valid {
			e.Valid = append(e.Valid, (*Memory)(m.Owner.(*engine.Memory)))
		}
		all = append(all, e)
	}
	return all, err
}
