package disk

import (
	"golang.org/x/sys/unix"

	"github.com/residency/residency/region"
)

// punchHole gives the disk back the whole pages r of a file, whose size stays.
func punchHole(fd uintptr, r region.Range) error {
	return unix.Fallocate(int(fd), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, r.Lo, r.Len())
}
