package shm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"
)

// A name is only unlinked or replaced by one who has nameLock of its file and has
// then seen that it still names that file. So nobody removes a successor by mistake.
const (
	holdLock = iota // shared by every handle; whoever gets it alone reclaims the file
	nameLock
	seatLocks // one for each seat

	keepLock  = seatLocks + Seats // see Keep
	tallyLock = keepLock + 1      // see Tally
)

type lockMode uint8

const (
	unlocked lockMode = iota
	shared
	exclusive
)

// DefaultDir is where segments are unless the user says otherwise.
const DefaultDir = "/dev/shm"

const maxName = 200

// errAgain means that another process is between two steps on the same name.
var errAgain = errors.New("another process is changing the name")

// A Path is where a segment of this user is, or may come to be.
type Path string

// The user's id keeps users from taking each other's names by accident.
func namedPrefix() string { return fmt.Sprintf("residency-%d-", os.Geteuid()) }
func draftPrefix() string { return fmt.Sprintf("residency-%d.", os.Geteuid()) }

// Locate checks a name, and returns its path in dir.
func Locate(dir, name string) (Path, error) {
	if err := supported(); err != nil {
		return "", err
	}
	const allowed = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-"
	if name == "" || len(name) > maxName || name[0] == '.' || strings.Trim(name, allowed) != "" {
		return "", fmt.Errorf("%w: want 1 to %d letters, digits, '_', '-' or '.', with no '.' first", ErrName, maxName)
	}
	path, err := filepath.Abs(filepath.Join(dir, namedPrefix()+name))
	return Path(path), err
}

// open opens p if it is a plain file that only this user can use.
func (p Path) open() (*os.File, error) {
	f, err := openFile(string(p), 0)
	if err != nil {
		if info, statErr := os.Lstat(string(p)); statErr == nil {
			if why := p.vet(info); why != nil {
				err = why
			}
		}
		return nil, err
	}
	info, err := f.Stat()
	if err == nil {
		err = p.vet(info)
	}
	if err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return f, nil
}

func (p Path) vet(info fs.FileInfo) error {
	switch {
	case !info.Mode().IsRegular():
		return fmt.Errorf("%w: %s is not a plain file (%v)", fs.ErrPermission, p, info.Mode())
	case owner(info) != os.Geteuid():
		return fmt.Errorf("%w: %s belongs to user %d", fs.ErrPermission, p, owner(info))
	case info.Mode().Perm()&0o077 != 0:
		return fmt.Errorf("%w: %s is open to other users (%v)", fs.ErrPermission, p, info.Mode())
	}
	return nil
}

func (p Path) names(f *os.File) bool {
	there, err1 := os.Lstat(string(p))
	here, err2 := f.Stat()
	return err1 == nil && err2 == nil && os.SameFile(there, here)
}

// unlink removes p if it names f. It needs the same locks as change.
func (p Path) unlink(f *os.File, first int64) error {
	return p.change(f, first, func() error { return os.Remove(string(p)) })
}

// change calls do if p names f. The locks from first up to nameLock have to be
// free, or it gives errAgain.
func (p Path) change(f *os.File, first int64, do func() error) error {
	n := nameLock - first + 1
	if ok, err := setLock(f, exclusive, first, n); !ok {
		return cmp.Or(err, errAgain)
	}
	var err error
	if p.names(f) {
		err = do()
	}
	_, unlockErr := setLock(f, unlocked, first, n)
	return errors.Join(err, unlockErr)
}

// release closes f, and removes p if nobody else holds f's file. Of handles that
// close together, the last to unlock finds the file free.
func (p Path) release(f *os.File) error {
	// Closing would not do: a child between fork and exec has the description too.
	_, err := setLock(f, unlocked, 0, 0)
	if unlinkErr := p.unlink(f, holdLock); !errors.Is(unlinkErr, errAgain) {
		err = errors.Join(err, unlinkErr)
	}
	return errors.Join(err, f.Close())
}

// hold opens the segment at p. One that nobody holds is reclaimed instead.
func (p Path) hold() (f *os.File, h Header, err error) {
	if f, err = p.open(); err != nil {
		return nil, h, err
	}
	// What is not a segment of this version is not ours to reclaim.
	if h, err = readHeader(f); err != nil {
		return nil, h, errors.Join(err, f.Close())
	}
	// Those who wait in vain for a buffer's descriptors hold its file, but must not keep its name.
	if h.Kind == DeviceBuffer && !kept(f) {
		return nil, h, errors.Join(cmp.Or(p.unlink(f, nameLock), errAgain), f.Close())
	}
	if err = p.unlink(f, holdLock); !errors.Is(err, errAgain) {
		return nil, h, errors.Join(cmp.Or(err, errAgain), f.Close())
	}
	if ok, err := setLock(f, shared, holdLock, 1); !ok || !p.names(f) {
		return nil, h, errors.Join(cmp.Or(err, errAgain), p.release(f))
	}
	return f, h, nil
}

func readHeader(f *os.File) (Header, error) {
	b := make([]byte, headerSize)
	n, err := f.ReadAt(b, 0)
	if err != nil && !errors.Is(err, io.EOF) {
		return Header{}, err
	}
	info, err := f.Stat()
	if err != nil {
		return Header{}, err
	}
	return decode(b[:n], info.Size())
}

// Remove takes the name away, whatever the file holds. Its handles stay usable.
func (p Path) Remove(ctx context.Context) error {
	return retry(ctx, func() error {
		f, err := p.open()
		if err != nil {
			return err
		}
		return errors.Join(p.unlink(f, nameLock), f.Close())
	})
}

// Sweep removes this user's segments in dir that nobody holds, and the drafts of
// creators that died.
func Sweep(dir string) error {
	if err := supported(); err != nil {
		return err
	}
	entries, err := os.ReadDir(dir)
	named, drafts := namedPrefix(), draftPrefix()
	for _, e := range entries {
		draft := strings.HasPrefix(e.Name(), drafts)
		if !draft && !strings.HasPrefix(e.Name(), named) {
			continue
		}
		err = errors.Join(err, Path(filepath.Join(dir, e.Name())).reclaim(draft))
	}
	return err
}

// reclaim removes p if nobody holds it, and it is a sound segment or a draft.
func (p Path) reclaim(draft bool) error {
	f, err := p.open()
	if err != nil {
		return nil //nolint:nilerr // it is gone, or not ours
	}
	if _, bad := readHeader(f); draft || bad == nil {
		return p.release(f)
	}
	return f.Close()
}

// retry repeats step while it gives errAgain. The other process needs a few
// system calls to get out of the way, unless it is stopped.
func retry(ctx context.Context, step func() error) error {
	for pause := time.Duration(0); ; pause = min(2*pause+50*time.Microsecond, maxPatrol) {
		if err := step(); !errors.Is(err, errAgain) {
			return err
		}
		select {
		case <-ctx.Done():
			return fmt.Errorf("waiting for another process to finish with the name: %w", ctx.Err())
		case <-time.After(pause):
		}
	}
}
