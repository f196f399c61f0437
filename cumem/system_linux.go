package cumem

import (
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// pause sleeps in the system, because time.Sleep takes a millisecond or more in an idle process.
func pause(d time.Duration) {
	ts := unix.NsecToTimespec(int64(d))
	_ = unix.Nanosleep(&ts, nil) // a signal only ends it early
}

func closeOnExec(fd uintptr) { syscall.CloseOnExec(int(fd)) }
