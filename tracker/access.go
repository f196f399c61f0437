package tracker

import (
	"slices"

	"github.com/residency/residency/internal/engine"
	"github.com/residency/residency/internal/engine/coherence"
)

// An Access names some bytes of a buffer and what will be done with them. It
// comes from a Buffer, a View or Rows, and its methods return it with an option set.
// Bad bounds surface at the acquire.
type Access engine.Access

func (a Access) core() engine.Access { return engine.Access(a) }

// Read is an access to elements lo up to hi that leaves other copies valid.
func (b *Buffer[T]) Read(lo, hi int) Access {
	return Access((*engine.Handle)(b).Range(lo, hi, coherence.Reads))
}

// ReadWrite is an exclusive access that leaves its copy the only valid one.
func (b *Buffer[T]) ReadWrite(lo, hi int) Access {
	return Access((*engine.Handle)(b).Range(lo, hi, coherence.Reads|coherence.Writes))
}

// Write is like ReadWrite but fetches nothing. The caller fills the whole
// range, or aborts.
func (b *Buffer[T]) Write(lo, hi int) Access {
	return Access((*engine.Handle)(b).Range(lo, hi, coherence.Writes))
}

// On names the memory of an access in Tracker.AcquireAll.
func (a Access) On(m *Memory) Access { return Access(a.core().On(m.core().ID().Serial)) }

// Unaligned lets the lease start at any offset, for kernels that take one. That
// spares a copy within the device when the bytes are already there.
func (a Access) Unaligned() Access { return Access(a.core().With(coherence.Unaligned)) }

// Packed lets a device keep a view's rows without the gaps between them, so a
// tile takes only its own size. Read the resulting layout from Lease.Strides:
// the gaps stay on the host, in a held range or a home on the device, in a view whose
// dimensions interleave, and where the view overlaps a different write of its set. With Unaligned
// too, the view may lie in any replica around it, at that replica's strides.
func (a Access) Packed() Access { return Access(a.core().Packed()) }

// Try makes the acquire, and any set that a is in, fail rather than wait for a
// task or a lease to end: with ErrBusy for a conflict, and with ErrOutOfMemory for room.
// It still waits for copies and events.
func (a Access) Try() Access { return Access(a.core().With(coherence.Try)) }

// Async makes the acquire return without waiting for copies or for the events
// of earlier leases. Whatever uses the bytes must wait for Lease.Events: until
// then, the lease's memory may still hold what is being evicted for it. The acquire
// still waits for tasks that conflict, and for leases that conflict or take the room. It waits
// for an eviction only if no one victim's memory can take its bytes.
//
// The events can be those of earlier commands on the same device, readers
// included. If one of them fails, so does what waits for it.
func (a Access) Async() Access { return Access(a.core().With(coherence.Async)) }

// A Dim is one dimension of a view, in elements. Its stride may be negative or
// zero.
type Dim struct{ Count, Stride int }

// A View is a strided selection of a buffer's elements. It is locked and copied
// exactly: the elements between its rows are not touched. Making one allocates,
// so keep it to acquire it often.
type View struct{ src *engine.Handle }

// View returns the elements at origin + Σ i×Stride, for each i below its Count.
//
// It takes up to region.MaxDims dimensions in any order, which after folding
// the contiguous ones may leave up to region.MaxRuns rows. A view that names an
// element twice can only be read. Errors surface at the acquire.
func (b *Buffer[T]) View(origin int, dims ...Dim) View {
	if b.core() == nil {
		return View{}
	}
	return View{b.core().View(origin, slices.Clone(sameAs[coherence.Dim](dims)))}
}

// Crop returns the part of v from index lo up to hi along dimension dim.
func (v View) Crop(dim, lo, hi int) View { return View{v.src.Crop(dim, lo, hi)} }

// Read is like Buffer.Read.
func (v View) Read() Access { return Access(v.src.Viewed(coherence.Reads)) }

// Write is like Buffer.Write.
func (v View) Write() Access { return Access(v.src.Viewed(coherence.Writes)) }

// ReadWrite is like Buffer.ReadWrite.
func (v View) ReadWrite() Access { return Access(v.src.Viewed(coherence.Reads | coherence.Writes)) }

// Rows is a selection of a buffer's rows by index. Like a View it is locked and copied exactly. On a
// device the rows lie in slots of one allocation, in no order, and each is fetched and evicted by
// itself. Lease.Slots tells where they are.
type Rows struct{ src *engine.Handle }

// Rows returns the rows of width elements that have the given indexes: row i starts at element i×width.
// It copies indexes, of which there may be up to region.MaxRuns, in any order. Rows that name an index
// twice can only be read. Errors surface at the acquire.
func (b *Buffer[T]) Rows(width int, indexes []int32) Rows {
	if b.core() == nil {
		return Rows{}
	}
	return Rows{b.core().Rows(width, indexes)}
}

// Read is like Buffer.Read.
func (r Rows) Read() Access { return View(r).Read() }

// Write is like Buffer.Write.
func (r Rows) Write() Access { return View(r).Write() }

// ReadWrite is like Buffer.ReadWrite.
func (r Rows) ReadWrite() Access { return View(r).ReadWrite() }
