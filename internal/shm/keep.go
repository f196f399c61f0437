package shm

import (
	"context"
	"errors"
	"io/fs"
)

// The handles of a segment may keep something that the segment cannot hold, such as descriptors, and
// pass it on to newcomers. Each that has it, or may be about to get it, shares keepLock. So once
// nobody has that lock, the thing is gone for good.

// Keep says that this handle has the thing, or will make it.
func (s *Segment) Keep() error {
	_, err := setLock(s.file, shared, keepLock, 1)
	return err
}

// Obtain calls ask until that reports that it has got the thing, and then this handle keeps it. It
// gives fs.ErrNotExist if no living handle does.
func (s *Segment) Obtain(ctx context.Context, ask func() (bool, error)) error {
	return retry(ctx, func() error {
		if err := s.Keep(); err != nil {
			return err
		}
		if got, err := ask(); got || err != nil {
			return err
		}
		_, err1 := setLock(s.file, unlocked, keepLock, 1)
		_, kept, err2 := findLock(s.file, keepLock, 1)
		if err := errors.Join(err1, err2); err != nil {
			return err
		}
		if kept == 0 {
			return fs.ErrNotExist
		}
		return errAgain
	})
}
