//go:build !linux

package shm

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"sync/atomic"
	"time"
)

var errLinux = fmt.Errorf("%w: sharing between processes needs Linux", errors.ErrUnsupported)

func supported() error { return errLinux }

// Locate and Sweep refuse first, so nothing reaches these.

func openFile(string, int) (*os.File, error)                 { return nil, errLinux }
func owner(fs.FileInfo) int                                  { return -1 }
func renameNew(_, _ string) error                            { return errLinux }
func setLock(*os.File, lockMode, int64, int64) (bool, error) { return false, errLinux }
func findLock(*os.File, int64, int64) (_, _ int64, _ error)  { return 0, 0, errLinux }
func allocate(*os.File, int64, int64) error                  { return errLinux }
func available(*os.File) int64                               { return 0 }
func noSpace(err error) error                                { return err }
func mapFile(*os.File, int64) ([]byte, error)                { return nil, errLinux }
func unmap([]byte) error                                     { return errLinux }
func sleepOn(*atomic.Uint32, uint32, time.Duration) error    { return errLinux }
func wakeAll(*atomic.Uint32)                                 {}
