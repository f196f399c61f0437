package shm

import (
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"sync/atomic"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

func supported() error { return nil }

// openFile follows no link, and does not wait if path is a pipe.
func openFile(path string, flags int) (*os.File, error) {
	return os.OpenFile(path, flags|os.O_RDWR|unix.O_NOFOLLOW|unix.O_NONBLOCK|unix.O_NOCTTY, 0o600)
}

func owner(info fs.FileInfo) int { return int(info.Sys().(*syscall.Stat_t).Uid) }

func renameNew(from, to string) error {
	return os.NewSyscallError("rename", unix.Renameat2(unix.AT_FDCWD, from, unix.AT_FDCWD, to, unix.RENAME_NOREPLACE))
}

// setLock reports false if another description's lock is in the way. An n of zero
// means all bytes from at.
func setLock(f *os.File, mode lockMode, at, n int64) (bool, error) {
	types := [...]int16{unlocked: unix.F_UNLCK, shared: unix.F_RDLCK, exclusive: unix.F_WRLCK}
	err := unix.FcntlFlock(f.Fd(), unix.F_OFD_SETLK, &unix.Flock_t{Type: types[mode], Start: at, Len: n})
	if errors.Is(err, unix.EAGAIN) || errors.Is(err, unix.EACCES) {
		return false, nil
	}
	return err == nil, os.NewSyscallError("fcntl", err)
}

// findLock returns some lock of another description on the n bytes from at. Its length is zero if there is none.
func findLock(f *os.File, at, n int64) (start, length int64, _ error) {
	l := unix.Flock_t{Type: unix.F_WRLCK, Start: at, Len: n}
	if err := unix.FcntlFlock(f.Fd(), unix.F_OFD_GETLK, &l); err != nil || l.Type == unix.F_UNLCK {
		return 0, 0, os.NewSyscallError("fcntl", err)
	}
	return l.Start, l.Len, nil
}

func allocate(f *os.File, at, n int64) error {
	// A signal undoes the whole call, and the Go runtime sends many: short steps
	// get through between them.
	const step = 2 << 20
	for end := at + n; at < end; {
		switch err := unix.Fallocate(int(f.Fd()), 0, at, min(step, end-at)); {
		case err == nil:
			at += step
		case !errors.Is(err, unix.EINTR):
			return os.NewSyscallError("fallocate", err)
		}
	}
	return nil
}

// available returns the free bytes of f's filesystem, or the maximum if it has no
// limit or will not say.
func available(f *os.File) int64 {
	var st unix.Statfs_t
	if unix.Fstatfs(int(f.Fd()), &st) != nil || st.Blocks == 0 || st.Bsize <= 0 {
		return math.MaxInt64
	}
	block := uint64(st.Bsize)
	return int64(min(st.Bavail, math.MaxInt64/block) * block)
}

// noSpace adds ErrNoSpace to the errors that mean it.
func noSpace(err error) error {
	for _, full := range []error{unix.ENOSPC, unix.EDQUOT, unix.ENOMEM, unix.EFBIG} {
		if errors.Is(err, full) {
			return fmt.Errorf("%w: %w", ErrNoSpace, err)
		}
	}
	return err
}

func mapFile(f *os.File, size int64) ([]byte, error) {
	mem, err := unix.Mmap(int(f.Fd()), 0, int(size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	return mem, os.NewSyscallError("mmap", err)
}

func unmap(mem []byte) error { return os.NewSyscallError("munmap", unix.Munmap(mem)) }

const futexWait, futexWake = 0, 1

// sleepOn blocks while word is seen, for at most limit unless that is zero. It
// may return early.
func sleepOn(word *atomic.Uint32, seen uint32, limit time.Duration) error {
	var timeout *unix.Timespec
	if limit > 0 {
		ts := unix.NsecToTimespec(int64(limit))
		timeout = &ts
	}
	_, _, errno := unix.Syscall6(unix.SYS_FUTEX, uintptr(unsafe.Pointer(word)), futexWait, uintptr(seen), uintptr(unsafe.Pointer(timeout)), 0, 0)
	switch errno {
	case 0, unix.EAGAIN, unix.EINTR, unix.ETIMEDOUT:
		return nil
	}
	return os.NewSyscallError("futex", errno)
}

func wakeAll(word *atomic.Uint32) {
	// If this can fail, so does sleepOn, which reports it.
	_, _, _ = unix.Syscall(unix.SYS_FUTEX, uintptr(unsafe.Pointer(word)), futexWake, math.MaxInt32)
}
