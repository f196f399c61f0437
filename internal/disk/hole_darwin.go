package disk

import (
	"golang.org/x/sys/unix"

	"github.com/residency/residency/region"
)

// punchHole gives the disk back the whole pages r of a file, whose size stays. Package unix has no
// fpunchhole_t, but Fstore_t starts with the same layout.
func punchHole(fd uintptr, r region.Range) error {
	return unix.FcntlFstore(fd, unix.F_PUNCHHOLE, &unix.Fstore_t{Offset: r.Lo, Length: r.Len()})
}
