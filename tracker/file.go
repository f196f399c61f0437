package tracker

import (
	"fmt"
	"os"
	"reflect"

	"github.com/residency/residency/internal/disk"
	"github.com/residency/residency/region"
)

// A FileError is a failure of a buffer's file or of the spill file. No valid copy has been
// dropped, so the call can be repeated once the cause is mended. Its fields are:
//
//	Op     string // "open", "read", "write", "sync" or "close"
//	Path   string // the file, or the folder if no spill file could be made in it
//	Offset int64  // where in the file a read or a write failed
//	Err    error  // the cause, which errors.Is finds
//
// The cause is io.ErrUnexpectedEOF for a file that is too short, os.ErrClosed for a closed
// one, syscall.ENOSPC for a full disk or a spill file at its limit, and otherwise the system's.
type FileError = disk.Error

// RegisterFile makes a buffer of the n elements that start at a byte offset in f, as they lie
// in memory. Unless it is ReadOnly, f must be open for writing too, and those bytes must be in
// no other buffer of t. Keep f open, and leave those bytes alone, until the buffer has ended.
//
// Bytes are read when a lease needs them, and those for a device go straight through its
// staging. The host caches some within its budget. Written bytes reach the file when they
// are evicted, and at the latest at Flush, Unregister or Close, which also sync it. No other
// byte of the file is touched.
//
// After a crash, bytes that were not written since the last sync are as they were then. Each of
// the others has that value or one that was written since, in any mix.
func RegisterFile[T any](t *Tracker, f *os.File, offset int64, n int, opts ...BufferOption) (*Buffer[T], error) {
	b, err := t.newBuffer(reflect.TypeFor[T](), n, func(b *buffer) (disk.Store, error) {
		file, err := disk.Section(f, offset, b.size(), !b.readOnly)
		if err != nil {
			return nil, fmt.Errorf("tracker: registering a file: %w", err)
		}
		return file, nil
	}, opts)
	if err != nil {
		return nil, err
	}
	b.st.Load().unsynced = newRangeSet()
	if err := t.add(b); err != nil {
		return nil, err
	}
	return (*Buffer[T])(&b.handle), nil
}

func (b *buffer) isFile() bool { return b.onDisk && !b.owned }

// addFileLocked lists the file buffer b, unless it shares bytes with another and either can
// be written.
func (r *registry) addFileLocked(b *buffer) error {
	file := b.st.Load().store.(*disk.File)
	rivals, own := r.files[:], r.files[0]
	if b.readOnly {
		rivals, own = r.files[:1], r.files[1]
	}
	for _, all := range rivals {
		for o, theirs := range all {
			if file.Overlaps(theirs) {
				return fail(ErrOverlap, "buffer %q has some of those bytes of the file, and one of the two can be written", o.name())
			}
		}
	}
	own[b] = file
	return nil
}

// syncLocked syncs what has been written to a file, whose buffer has no writer and no copy to
// the disk under way. It unlocks st.mu meanwhile.
//
// The system may drop what a failed sync did not store. So those bytes no longer count as valid
// in the file if another memory has them, and the next try writes them again.
func (st *state) syncLocked() error {
	if !st.buf.isFile() || st.buf.readOnly {
		return nil
	}
	written := st.unsynced
	st.unsynced = newRangeSet()
	err := st.unlocked(st.store.Sync)
	if err == nil {
		return nil
	}
	for run := range written.Segments(st.buf.all()) {
		st.changeLocked(region.Contiguous(run), func(c validSet) validSet { return c.Without(&st.home, c) })
	}
	return fmt.Errorf("tracker: syncing buffer %q: %w", st.buf.name(), err)
}
