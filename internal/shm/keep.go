package shm

import (
	"cmp"
	"context"
	"errors"
	"os"
)

// The handles of a segment may keep something that the segment cannot hold, such as descriptors, and
// pass it on to newcomers. Each that has it, or may be about to get it, shares keepLock. So once
// nobody has that lock, the thing is gone for good.

// ErrGone means that no handle keeps the thing any more.
var ErrGone = errors.New("all who had it have closed it or died")

// Keep says that this handle has the thing, or will make it.
func (s *Segment) Keep() error {
	_, err := setLock(s.file, shared, keepLock, 1)
	return err
}

// Obtain calls ask until that reports that it has got the thing, and then this handle keeps it. It
// gives ErrGone if no living handle does. The segment has then lost its name, which may be another's.
func (s *Segment) Obtain(ctx context.Context, ask func() (bool, error)) error {
	return retry(ctx, func() error {
		if err := s.Keep(); err != nil {
			return err
		}
		if got, err := ask(); got || err != nil {
			return err
		}
		if _, err := setLock(s.file, unlocked, keepLock, 1); err != nil || kept(s.file) {
			return cmp.Or(err, errAgain)
		}
		return cmp.Or(s.path.unlink(s.file, nameLock), ErrGone)
	})
}

// kept reports whether another description than f has keepLock. With a failing lock call one does,
// which is the safe side.
func kept(f *os.File) bool {
	_, n, err := findLock(f, keepLock, 1)
	return n > 0 || err != nil
}
