package cl

import (
	"errors"
	"fmt"
	"unsafe"

	"github.com/residency/residency/internal/dl"
)

// Properties of a memory object.
const (
	MemType    = 0x1100
	MemSize    = 0x1102
	MemContext = 0x1106
	MemParent  = 0x1107
)

// TypeBuffer is the MemType of a buffer or sub-buffer.
const TypeBuffer = 0x10F0

const (
	memReadWrite  = 1 << 0
	memUseHostPtr = 1 << 3
	mapReadWrite  = 1<<0 | 1<<1
	createRegion  = 0x1220
)

// NewBuffer makes a buffer that kernels may read and write.
func (c Context) NewBuffer(size int64) (Mem, error) {
	f := dl.NewFrame()
	defer f.Free()
	return create[Mem](f, &api.createBuffer, uintptr(c), memReadWrite, uintptr(size), 0)
}

// Over makes a buffer over host, which the caller keeps alive until the buffer's release.
func (c Context) Over(host []byte) (Mem, error) {
	f := dl.NewFrame()
	defer f.Free()
	return create[Mem](f, &api.createBuffer, uintptr(c), memReadWrite|memUseHostPtr, uintptr(len(host)), dl.Slice(f, host))
}

// Sub makes a sub-buffer that inherits m's flags.
func (m Mem) Sub(offset, size int64) (Mem, error) {
	f := dl.NewFrame()
	defer f.Free()
	f.Words[0], f.Words[1] = uintptr(offset), uintptr(size)
	return create[Mem](f, &api.createSubBuffer, uintptr(m), 0, createRegion, f.Word(0))
}

// Number returns a property of the memory object.
func (m Mem) Number(property uintptr) (uint64, error) {
	size := uintptr(8)
	if property == MemType {
		size = 4
	}
	return number(&api.getMemInfo, size, uintptr(m), property)
}

// Release drops a reference.
func (m Mem) Release() error { return call(&api.releaseMem, uintptr(m)) }

// Pinned is host memory that backs a mapped buffer. NVIDIA's driver locks such
// memory, and copies from any address within it at the speed of the link.
type Pinned struct {
	queue Queue
	mem   Mem
	addr  uintptr
}

// Pin makes a buffer over host and maps it on q, which it waits for. The caller
// keeps host alive until Unpin.
func (c Context) Pin(q Queue, host []byte) (Pinned, error) {
	f := dl.NewFrame()
	defer f.Free()
	addr, size := f.Ref(unsafe.Pointer(unsafe.SliceData(host))), uintptr(len(host))
	mem, err := c.Over(host)
	if err != nil {
		return Pinned{}, err
	}
	mapped, err := create[uintptr](f, &api.mapBuffer, uintptr(q), uintptr(mem), 1, mapReadWrite, 0, size, 0, 0, 0)
	if err != nil {
		return Pinned{}, errors.Join(err, mem.Release())
	}
	p := Pinned{q, mem, mapped}
	if mapped != addr {
		return Pinned{}, errors.Join(fmt.Errorf("%w: the driver mapped a copy of the memory", errors.ErrUnsupported), p.Unpin())
	}
	return p, nil
}

// Unpin unmaps the buffer, waits for that, and releases it.
func (p Pinned) Unpin() error {
	return errors.Join(
		call(&api.unmap, uintptr(p.queue), uintptr(p.mem), p.addr, 0, 0, 0),
		p.queue.Finish(),
		p.mem.Release(),
	)
}
