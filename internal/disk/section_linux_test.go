package disk

import (
	"io/fs"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/residency/residency/internal/testdev"
)

func TestSectionRefusesPathOnly(t *testing.T) {
	_, err := newSection(open(t, digits(t), unix.O_PATH), 0, 1, false)
	fails(t, err, fs.ErrPermission, "not open for reading")
}

func TestSectionRefusesDirect(t *testing.T) {
	f := open(t, digits(t), os.O_RDWR)
	if _, err := unix.FcntlInt(f.Fd(), unix.F_SETFL, unix.O_DIRECT); err != nil {
		t.Skip("the file system has no direct I/O:", err)
	}
	_, err := newSection(f, 0, 1, false)
	fails(t, err, fs.ErrInvalid, "O_DIRECT")
}

func TestSpillIsPrivate(t *testing.T) {
	s := newSpill(t, 0)
	var stat unix.Stat_t
	testdev.OK(t, unix.Fstat(int(s.file.Fd()), &stat))
	if stat.Mode&0o077 != 0 || stat.Nlink != 0 {
		t.Errorf("the file has mode %o and %d names", stat.Mode, stat.Nlink)
	}
}
