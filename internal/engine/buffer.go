package engine

import (
	"errors"
	"fmt"
	"math"
	"os"
	"reflect"
	"unsafe"

	"github.com/residency/residency/internal/check"
	"github.com/residency/residency/internal/disk"
	"github.com/residency/residency/internal/engine/coherence"
	"github.com/residency/residency/internal/engine/fault"
	"github.com/residency/residency/internal/hostmem"
)

// A BufferConfig is what the options of a buffer set.
type BufferConfig struct {
	ReadOnly, Purgeable bool
	Label               string
	Priority            int
	Guard               coherence.Guard
	home                *coherence.DeviceHome
}

// A BufferOption is tracker.BufferOption.
type BufferOption func(BufferConfig) BufferConfig

// WithGuard puts a buffer under the locks of other processes.
func WithGuard(g coherence.Guard) BufferOption {
	return func(c BufferConfig) BufferConfig { c.Guard = g; return c }
}

// maxSize leaves room to align and add sizes without overflow.
const maxSize = min(1<<56, math.MaxInt)

// newBuffer makes a buffer of n elements, which still needs its Init.
func (t *Tracker) newBuffer(typ reflect.Type, n int, c *BufferConfig) (*Buffer, error) {
	if err := t.check(); err != nil {
		return nil, err
	}
	elem := int64(typ.Size())
	switch {
	case elem == 0:
		return nil, fault.New(fault.ErrType, "%v has no size", typ)
	case check.HasPointers(typ):
		return nil, fault.New(fault.ErrType, "%v contains pointers", typ)
	case n < 0 || int64(n) > maxSize/elem:
		return nil, fault.New(fault.ErrRange, "%d elements of %v", n, typ)
	}
	b := &Buffer{Domain: &t.domain, ID: t.lastID.Add(1), Type: typ, Elem: elem, Count: n, ReadOnly: c.ReadOnly, Purgeable: c.Purgeable}
	b.SetTraits(c.Label, c.Guard, c.home)
	return b, nil
}

// add lists a new buffer, whose home is store unless that is nil.
func (t *Tracker) add(b *Buffer, c *BufferConfig, store disk.Store) (*Handle, error) {
	b.Init(c.Priority, store)
	if err := t.buffers.add(b); err != nil {
		if store != nil {
			store.Close()
		}
		return nil, err
	}
	return b.Handle(), nil
}

// Register is tracker.Register, for n elements at base.
func (t *Tracker) Register(typ reflect.Type, base unsafe.Pointer, n int, c BufferConfig) (*Handle, error) {
	b, err := t.newBuffer(typ, n, &c)
	if err != nil {
		return nil, err
	}
	if n > 0 {
		b.Base.Store((*byte)(base))
	}
	if t.ram.Overlaps(hostmem.Addresses(b.Bytes())) {
		return nil, errInCache
	}
	return t.add(b, &c, nil)
}

// Allocate is tracker.Allocate.
func (t *Tracker) Allocate(typ reflect.Type, n int, c BufferConfig) (*Handle, error) {
	b, err := t.newBuffer(typ, n, &c)
	if err != nil {
		return nil, err
	}
	b.Owned = true
	if t.spill == nil {
		return t.add(b, &c, nil)
	}
	return t.add(b, &c, t.spill.Area(b.Size()))
}

// RegisterFile is tracker.RegisterFile.
func (t *Tracker) RegisterFile(typ reflect.Type, f *os.File, offset int64, n int, c BufferConfig) (*Handle, error) {
	b, err := t.newBuffer(typ, n, &c)
	if err != nil {
		return nil, err
	}
	file, err := t.buffers.files.Section(f, offset, b.Size(), !b.ReadOnly, b.String())
	switch {
	case errors.As(err, new(*disk.OverlapError)):
		return nil, fault.New(fault.ErrOverlap, "%v", err)
	case err != nil:
		return nil, fmt.Errorf("tracker: registering a file: %w", err)
	}
	return t.add(b, &c, file)
}

// Files returns what the buffers on disk have in common.
func (t *Tracker) Files() *disk.Files { return t.buffers.files }

// A Ref is a tracker.Ref: an id, or else a buffer, which may be nil.
type Ref struct {
	ByID   bool
	ID     uint64
	Buffer *Buffer
}

// Buffer returns the buffer of ref, which may have ended unless ref is an id.
func (t *Tracker) Buffer(ref Ref) (*Buffer, error) {
	if err := t.check(); err != nil {
		return nil, err
	}
	return t.bufferOf(ref)
}

// bufferOf is Buffer that also works during a teardown.
func (t *Tracker) bufferOf(ref Ref) (*Buffer, error) {
	if !ref.ByID {
		return ref.Buffer, t.owns(ref.Buffer)
	}
	b, ok := t.buffers.byID.Load(ref.ID)
	if !ok {
		return nil, fault.New(fault.ErrNotFound, "no buffer has id %d", ref.ID)
	}
	return b, nil
}

var errNilBuffer = fault.New(fault.ErrInvalid, "nil buffer or zero Access")

// owns refuses a buffer that is nil or another tracker's.
func (t *Tracker) owns(b *Buffer) error {
	switch {
	case b == nil:
		return errNilBuffer
	case b.Domain != &t.domain:
		return fault.New(fault.ErrInvalid, "buffer %q belongs to another tracker", b)
	}
	return nil
}

// stateOf returns the state of a buffer that the user has named, unless it is ending.
func (t *Tracker) stateOf(ref Ref) (*coherence.State, error) {
	b, err := t.Buffer(ref)
	if err != nil {
		return nil, err
	}
	return b.State()
}

// SetPriority is tracker.Buffer.SetPriority.
func SetPriority(b *Buffer, n int) error {
	if b == nil {
		return errNilBuffer
	}
	st, err := trackerOf(b).stateOf(Ref{Buffer: b})
	if err == nil {
		st.SetPriority(n)
	}
	return err
}
