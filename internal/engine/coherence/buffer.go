package coherence

import (
	"bytes"
	"reflect"
	"strconv"
	"sync/atomic"
	"unsafe"

	"github.com/residency/residency/internal/disk"
	"github.com/residency/residency/internal/engine/fault"
	"github.com/residency/residency/region"
)

// A Buffer is a registration. It stays small until it is first used.
type Buffer struct {
	handle Handle
	st     atomic.Pointer[State] // nil until first used; then set for good
	Base   atomic.Pointer[byte]  // the host bytes; for an owned buffer, nil until needed
	// Queued counts the uses that runtimes have queued. A hit reads it, so it lies beside handle.
	Queued atomic.Int32

	// Immutable.
	ReadOnly, Purgeable bool
	Owned               bool // it came from Allocate
	OnDisk              bool // its home is a file, or the spill file
	Domain              *Domain
	ID                  uint64
	Type                reflect.Type
	Elem                int64
	Count               int
	*traits             // shared by the buffers that have none
}

type traits struct {
	Label  string
	Guard  Guard       // nil unless processes share the home
	Device *DeviceHome // nil unless that is on a device
}

// noTraits is never written.
var noTraits traits

// SetTraits gives a new buffer its label, its guard and its home on a device. Those may be nil.
func (b *Buffer) SetTraits(label string, guard Guard, home *DeviceHome) {
	b.traits = &noTraits
	if label != "" || guard != nil {
		b.traits = &traits{label, guard, home}
	}
}

// A Handle is what an access is made from: a whole buffer, or a view of one.
type Handle struct {
	last atomic.Pointer[Grant] // of the latest miss through this handle; any stale value is safe
	buf  *Buffer               // immutable
	view *view                 // immutable; nil for the buffer itself
}

// Buffer returns nil for a handle that is nil or zero.
func (h *Handle) Buffer() *Buffer {
	if h == nil {
		return nil
	}
	return h.buf
}

// Init readies a buffer whose immutable fields are set. Unless store is nil, that is its home.
func (b *Buffer) Init(priority int, store disk.Store) {
	b.handle.buf, b.OnDisk = b, store != nil
	shadowed := b.Domain.Debug && b.Guard == nil // other processes write to the bytes of a guarded one
	if b.OnHost() && priority == 0 && !b.Domain.Debug {
		return
	}
	st := newState(b)
	st.rare = &rare{priority: priority, store: store}
	if shadowed {
		st.shadow = &shadow{bytes.Clone(b.Bytes())}
	}
	b.st.Store(st)
}

// Handle returns the handle of the whole buffer.
func (b *Buffer) Handle() *Handle { return &b.handle }

// String returns the label, or else the id.
func (b *Buffer) String() string {
	if b.Label != "" {
		return b.Label
	}
	return "#" + strconv.FormatUint(b.ID, 10)
}

// Size returns the number of bytes.
func (b *Buffer) Size() int64 { return int64(b.Count) * b.Elem }

func (b *Buffer) all() region.Range { return region.Range{Hi: b.Size()} }

// Bytes returns the host bytes, or nil if there are none.
func (b *Buffer) Bytes() []byte {
	p := b.Base.Load()
	if p == nil {
		return nil
	}
	return unsafe.Slice(p, b.Size())
}

// Home returns the memory of b's home.
func (b *Buffer) Home() *Memory {
	switch {
	case b.OnDisk:
		return b.Domain.Disk
	case b.Device != nil:
		return b.Device.Memory
	}
	return b.Domain.Host
}

// purgedIn reports whether m drops b's bytes instead of saving them. What the host has of a file
// is saved, as it would be in a slice.
func (b *Buffer) purgedIn(m *Memory) bool {
	return b.Purgeable && (m.IsDevice() || b.Owned && b.OnDisk && m.IsHost())
}

// Supervised reports whether b's leases have work at their end that may copy or call the guard.
// They are never hits.
func (b *Buffer) Supervised() bool { return b.Guard != nil || b.Domain.Debug }

// Closed returns the error for a use of b after its end.
func (b *Buffer) Closed() error { return fault.New(fault.ErrClosed, "buffer %q is unregistered", b) }

// endedState is the state of buffers that ended without being used.
var endedState = func() *State {
	st := new(State)
	st.Life.Begin()
	st.Life.End()
	return st
}()

// State returns b's state, unless b is ending.
func (b *Buffer) State() (*State, error) {
	st := b.st.Load()
	if st == nil {
		b.st.CompareAndSwap(nil, newState(b))
		st = b.st.Load()
	}
	if st.Life.Ending() {
		return nil, b.Closed()
	}
	return st, nil
}

// Used returns b's state, even during a teardown. It returns nil if b has never been used.
func (b *Buffer) Used() *State {
	if st := b.st.Load(); st != endedState {
		return st
	}
	return nil
}

// EndUnused ends b if it has never been used, and reports whether it did.
func (b *Buffer) EndUnused() bool { return b.st.CompareAndSwap(nil, endedState) }
