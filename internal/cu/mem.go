package cu

import (
	"unsafe"

	"github.com/residency/residency/internal/dl"
)

const (
	registerPortable   = 0x01
	registerReadOnly   = 0x08
	pointerOrdinal     = 9
	pointerRangeStart  = 11
	pointerRangeSize   = 12
	allocationPinned   = 1
	locationDevice     = 1
	granularityMinimum = 0
	memoryTypeHost     = 1
	memoryTypeDevice   = 2
)

// Alloc allocates device memory.
func (l *Lib) Alloc(size int64) (Ptr, error) { return get[Ptr](l, &l.alloc, uintptr(size)) }

// Free frees memory from Alloc. It may wait for the whole device.
func (l *Lib) Free(p Ptr) error { return l.call(&l.free, uintptr(p)) }

// FreeMemory returns how much of the current context's device no program has taken.
func (l *Lib) FreeMemory() (int64, error) {
	f := dl.NewFrame()
	defer f.Free()
	err := l.status(&l.memInfo, f.Call(&l.memInfo, f.Word(0), f.Word(1)))
	return int64(f.Words[0]), err
}

// Granularity returns the unit in which a device's memory is mapped. It needs no context.
func (l *Lib) Granularity(d Device) (int64, error) {
	f := dl.NewFrame()
	defer f.Free()
	n, err := get[uint64](l, &l.granularity, dl.Slice(f, properties(d, 0)), granularityMinimum)
	return int64(n), err
}

// properties returns a CUmemAllocationProp: a type, the types of handles, a location's type and id, and zeros.
func properties(d Device, handleTypes int32) []int32 {
	return []int32{allocationPinned, handleTypes, locationDevice, int32(d), 7: 0}
}

// Allocation returns the start and size of the allocation that holds p.
func (l *Lib) Allocation(p Ptr) (base Ptr, size int64, err error) {
	f := dl.NewFrame()
	defer f.Free()
	err = l.status(&l.addressRange, f.Call(&l.addressRange, f.Word(0), f.Word(1), uintptr(p)))
	return Ptr(f.Words[0]), int64(f.Words[1]), err
}

// Owner returns the device that p was allocated on, in two calls.
func (l *Lib) Owner(p Ptr) (Device, error) {
	ordinal, err := get[int32](l, &l.pointerAttribute, pointerOrdinal, uintptr(p))
	if err != nil {
		return 0, err
	}
	return get[Device](l, &l.deviceGet, uintptr(ordinal))
}

// Register locks host memory for every context. The caller keeps it alive until
// Unregister. With readOnly, which memory that is not writable needs, no device may
// write to it.
func (l *Lib) Register(host []byte, readOnly bool) error {
	f := dl.NewFrame()
	defer f.Free()
	flags := uintptr(registerPortable)
	if readOnly {
		flags |= registerReadOnly
	}
	return l.status(&l.register, f.Call(&l.register, dl.Slice(f, host), uintptr(len(host)), flags))
}

// Registered returns how many bytes of the registration that holds host[0] there are
// from that byte on, in two calls. It fails if there is no such registration.
func (l *Lib) Registered(host []byte) (int64, error) {
	f := dl.NewFrame()
	defer f.Free()
	at := dl.Slice(f, host)
	start, err := get[uintptr](l, &l.pointerAttribute, pointerRangeStart, at)
	if err != nil {
		return 0, err
	}
	size, err := get[uintptr](l, &l.pointerAttribute, pointerRangeSize, at)
	return int64(start + size - at), err
}

// Unregister undoes Register, unless destroying its context has done so.
func (l *Lib) Unregister(host []byte) error {
	f := dl.NewFrame()
	defer f.Free()
	result := f.Call(&l.unregister, dl.Slice(f, host))
	if int32(result) == notRegistered {
		return nil
	}
	return l.status(&l.unregister, result)
}

// Upload queues a copy from the host. As with the other copies, the caller keeps
// host memory alive until the copy ends, and the call may wait for the stream if
// that memory is not registered.
func (l *Lib) Upload(s Stream, dst Ptr, src []byte) error {
	f := dl.NewFrame()
	defer f.Free()
	return l.status(&l.upload, f.Call(&l.upload, uintptr(dst), dl.Slice(f, src), uintptr(len(src)), uintptr(s)))
}

// Download queues a copy to the host.
func (l *Lib) Download(s Stream, dst []byte, src Ptr) error {
	f := dl.NewFrame()
	defer f.Free()
	return l.status(&l.download, f.Call(&l.download, dl.Slice(f, dst), uintptr(src), uintptr(len(dst)), uintptr(s)))
}

// Copy queues a copy within a context.
func (l *Lib) Copy(s Stream, dst, src Ptr, size int64) error {
	return l.call(&l.copy, uintptr(dst), uintptr(src), uintptr(size), uintptr(s))
}

// CopyPeer queues a copy between contexts.
func (l *Lib) CopyPeer(s Stream, dst Ptr, to Context, src Ptr, from Context, size int64) error {
	return l.call(&l.copyPeer, uintptr(dst), uintptr(to), uintptr(src), uintptr(from), uintptr(size), uintptr(s))
}

// Rows are one end of a 2-D copy. They start at Host, or at Device if that is nil.
type Rows struct {
	Host   []byte
	Device Ptr
	Pitch  int64
}

// lay writes r as one end of a CUDA_MEMCPY2D: x, y, memory type, host pointer,
// device pointer, array and pitch, a word each.
func (r *Rows) lay(f *dl.Frame, words []uintptr) {
	if r.Host != nil {
		words[2], words[3] = memoryTypeHost, f.Ref(unsafe.Pointer(unsafe.SliceData(r.Host)))
	} else {
		words[2], words[4] = memoryTypeDevice, uintptr(r.Device)
	}
	words[6] = uintptr(r.Pitch)
}

// Copy2D queues a copy of rows. The driver refuses a pitch above MaxPitch, and
// may refuse others between two device ends.
func (l *Lib) Copy2D(s Stream, dst, src Rows, width, rows int64) error {
	f := dl.NewFrame()
	defer f.Free()
	src.lay(f, f.Words[0:7])
	dst.lay(f, f.Words[7:14])
	f.Words[14], f.Words[15] = uintptr(width), uintptr(rows)
	return l.status(&l.copy2D, f.Call(&l.copy2D, f.Word(0), uintptr(s)))
}

// Fill queues the setting of size bytes to value.
func (l *Lib) Fill(s Stream, dst Ptr, size int64, value byte) error {
	return l.call(&l.memset, uintptr(dst), uintptr(value), uintptr(size), uintptr(s))
}
