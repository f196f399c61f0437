package cu

import (
	"encoding/hex"
	"errors"

	"github.com/residency/residency/internal/dl"
)

// This file has memory that processes can share. Its sizes are multiples of the Granularity.

// A Physical is a CUmemGenericAllocationHandle: memory that has no address.
type Physical uint64

const (
	descriptorsSupported = 103 // an attribute of a device
	handleDescriptor     = 1
	accessRead           = 1
	accessReadWrite      = 3
)

// Identity returns a device's UUID, in two calls. It is empty if the device cannot export memory.
func (l *Lib) Identity(d Device) (string, error) {
	if !l.uuid.Found() {
		return "", nil
	}
	if can, err := l.Attribute(d, descriptorsSupported); can == 0 {
		return "", err
	}
	f := dl.NewFrame()
	defer f.Free()
	uuid := make([]byte, 16)
	err := l.status(&l.uuid, f.Call(&l.uuid, dl.Slice(f, uuid), uintptr(d)))
	return hex.EncodeToString(uuid), err
}

// Create makes memory that can be exported.
func (l *Lib) Create(d Device, size int64) (Physical, error) {
	f := dl.NewFrame()
	defer f.Free()
	return get[Physical](l, &l.create, uintptr(size), dl.Slice(f, properties(d, handleDescriptor)), 0)
}

// Export returns a new file descriptor for h.
func (l *Lib) Export(h Physical) (uintptr, error) {
	fd, err := get[int32](l, &l.export, uintptr(h), handleDescriptor, 0)
	return uintptr(fd), err
}

// Import returns the memory of a descriptor from Export, which it leaves open.
func (l *Lib) Import(fd uintptr) (Physical, error) {
	return get[Physical](l, &l.importHandle, fd, handleDescriptor)
}

// Release gives up a handle. The memory stays while it has a mapping or a descriptor.
func (l *Lib) Release(h Physical) error { return l.call(&l.release, uintptr(h)) }

// Map gives all of h addresses, in two calls. No device can use them before Allow.
func (l *Lib) Map(h Physical, size int64) (Ptr, error) {
	p, err := get[Ptr](l, &l.reserve, uintptr(size), 0, 0, 0)
	if err != nil {
		return 0, err
	}
	if err := l.call(&l.mapHandle, uintptr(p), uintptr(size), 0, uintptr(h), 0); err != nil {
		return 0, errors.Join(err, l.call(&l.unreserve, uintptr(p), uintptr(size)))
	}
	return p, nil
}

// Unmap undoes Map, in two calls. It does not wait for commands.
func (l *Lib) Unmap(p Ptr, size int64) error {
	return errors.Join(l.call(&l.unmap, uintptr(p), uintptr(size)), l.call(&l.unreserve, uintptr(p), uintptr(size)))
}

// Allow lets a device read a mapping, and perhaps write it.
func (l *Lib) Allow(d Device, p Ptr, size int64, write bool) error {
	f := dl.NewFrame()
	defer f.Free()
	access := []int32{locationDevice, int32(d), accessRead} // a CUmemAccessDesc
	if write {
		access[2] = accessReadWrite
	}
	return l.status(&l.setAccess, f.Call(&l.setAccess, uintptr(p), uintptr(size), dl.Slice(f, access), 1))
}
