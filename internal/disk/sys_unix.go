//go:build unix

package disk

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

func accessOf(fd uintptr) (access, error) {
	flags, err := unix.FcntlInt(fd, unix.F_GETFL, 0)
	mode := flags & unix.O_ACCMODE
	return access{
		read:    (mode == unix.O_RDONLY || mode == unix.O_RDWR) && flags&pathFlag == 0,
		write:   mode == unix.O_RDWR,
		appends: flags&unix.O_APPEND != 0,
		direct:  flags&directFlag != 0,
	}, err
}

func identify(fd uintptr) (fileID, error) {
	var stat unix.Stat_t
	err := unix.Fstat(int(fd), &stat)
	return fileID{uint64(stat.Dev), stat.Ino}, err //nolint:unconvert // Dev is narrower on some systems
}

// createPrivate makes a file that only this user can read, and removes its name. The system
// then deletes it when it is closed, however the process ends.
func createPrivate(path string) (*os.File, error) {
	f, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return nil, err
	}
	if err := os.Remove(path); err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return f, nil
}

func portable(err error) error { return err }
