package main

import (
	"bytes"
	"fmt"
	"os"
	"strconv"
	"sync"

	"golang.org/x/sys/unix"
)

func setDirect(f *os.File, on bool) error {
	flags := 0
	if on {
		flags = unix.O_DIRECT
	}
	if _, err := unix.FcntlInt(f.Fd(), unix.F_SETFL, flags); err != nil {
		return fmt.Errorf("%w; choose another -dir: %w", errNoDirect, err)
	}
	return nil
}

// dropCache takes f, which is synced, out of the page cache.
func dropCache(f *os.File) error { return unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED) }

// syncDisk stores all that was written to f's file system.
func syncDisk(f *os.File) error { return unix.Syncfs(int(f.Fd())) }

func mapFile(f *os.File, size int) (b []byte, unmap func() error, err error) {
	b, err = unix.Mmap(int(f.Fd()), 0, size, unix.PROT_READ, unix.MAP_SHARED)
	return b, func() error { return unix.Munmap(b) }, err
}

var statm = sync.OnceValues(func() (*os.File, error) { return os.Open("/proc/self/statm") })

// residentBytes allocates nothing, as its garbage would count as the process's growth.
func residentBytes() (int64, error) {
	f, err := statm()
	if err != nil {
		return 0, err
	}
	var text [128]byte
	n, err := unix.Pread(int(f.Fd()), text[:], 0)
	if err != nil {
		return 0, err
	}
	_, rest, _ := bytes.Cut(text[:n], []byte(" "))
	pages, _, _ := bytes.Cut(rest, []byte(" "))
	resident, err := strconv.ParseInt(string(pages), 10, 64)
	return resident * int64(os.Getpagesize()), err
}
