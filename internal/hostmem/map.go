package hostmem

import (
	"fmt"
	"math"
	"os"
	"unsafe"

	"github.com/residency/residency/region"
)

// Map returns n zeroed bytes outside the Go heap, starting on a page. They take memory
// only as they are touched. Using them after Unmap is a crash.
func Map(n int64) ([]byte, error) {
	if n == 0 {
		return nil, nil
	}
	if n < 0 || n > math.MaxInt {
		return nil, fmt.Errorf("mapping %d B of host memory: %w", n, os.ErrInvalid)
	}
	b, err := sysMap(int(n))
	if err != nil {
		return nil, fmt.Errorf("mapping %d B of host memory: %w", n, err)
	}
	return b, nil
}

// Unmap frees b, which is all that a call of Map returned.
func Unmap(b []byte) error {
	if len(b) == 0 {
		return nil
	}
	if err := sysUnmap(b); err != nil {
		return fmt.Errorf("unmapping %d B of host memory: %w", len(b), err)
	}
	return nil
}

// Release gives the whole pages inside b back to the system. b is a part of what Map
// returned. The pages stay usable, with undefined contents.
func Release(b []byte) {
	page := os.Getpagesize()
	skip := toBoundary(b, page)
	if n := (len(b) - skip) &^ (page - 1); n > 0 {
		sysRelease(b[skip : skip+n])
	}
}

// toBoundary returns the bytes from the start of b to the next multiple of align, a power of two.
func toBoundary(b []byte, align int) int {
	return -int(uintptr(unsafe.Pointer(unsafe.SliceData(b)))) & (align - 1)
}

// Addresses returns where b lies in the process.
func Addresses(b []byte) region.Range {
	lo := int64(uintptr(unsafe.Pointer(unsafe.SliceData(b))))
	return region.Range{Lo: lo, Hi: lo + int64(len(b))}
}
