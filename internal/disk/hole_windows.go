package disk

import (
	"unsafe"

	"golang.org/x/sys/windows"

	"github.com/residency/residency/region"
)

// punchHole gives the disk back the whole pages r of a file, whose size stays.
func punchHole(fd uintptr, r region.Range) error {
	var n uint32
	// In a file that is not sparse, the next call would write zeros and free nothing.
	if err := windows.DeviceIoControl(windows.Handle(fd), windows.FSCTL_SET_SPARSE, nil, 0, nil, 0, &n, nil); err != nil {
		return err
	}
	bounds := [2]int64{r.Lo, r.Hi} // a FILE_ZERO_DATA_INFORMATION
	return windows.DeviceIoControl(windows.Handle(fd), windows.FSCTL_SET_ZERO_DATA,
		(*byte)(unsafe.Pointer(&bounds)), uint32(unsafe.Sizeof(bounds)), nil, 0, &n, nil)
}
