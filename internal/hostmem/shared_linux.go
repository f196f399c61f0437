package hostmem

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/residency/residency/device"
)

// CanShare reports whether MapShared works on this system.
const CanShare = true

// MapShared is Map for memory that other processes can map too, as s describes it.
func MapShared(s *device.Shared, n int64) ([]byte, error) {
	if s.File != nil {
		return mapFile(s.File, n, s.ReadOnly)
	}
	fd, err := unix.MemfdCreate("residency", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("memfd_create", err)
	}
	f := os.NewFile(uintptr(fd), "shared memory")
	var b []byte
	if err = f.Truncate(n); err == nil {
		b, err = mapFile(f, n, s.ReadOnly)
	}
	if err != nil {
		return nil, errors.Join(err, f.Close())
	}
	s.File = f
	return b, nil
}

func mapFile(f *os.File, n int64, readOnly bool) ([]byte, error) {
	// A touch past the end of the file would be fatal.
	if info, err := f.Stat(); err != nil || info.Size() != n {
		return nil, errors.Join(fmt.Errorf("%w: the descriptor is not of %d B of shared memory", device.ErrInvalid, n), err)
	}
	protection := unix.PROT_READ
	if !readOnly {
		protection |= unix.PROT_WRITE
	}
	b, err := unix.Mmap(int(f.Fd()), 0, int(n), protection, unix.MAP_SHARED)
	return b, os.NewSyscallError("mmap", err)
}
