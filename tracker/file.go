package tracker

import (
	"errors"
	"fmt"
	"os"
	"reflect"

	"github.com/residency/residency/internal/disk"
)

// A FileError is a failure of a buffer's file or of the spill file. No valid copy has been
// dropped, so the call can be repeated once the cause is mended. But the bytes that a failed sync
// leaves in doubt, or that a file turns out not to have, are lost unless another memory has them.
// Reading those gives a LostError with the FileError as its cause. Its fields are:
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
// Sync f only through Flush: the system tells a failure to the first caller alone.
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
		file, err := t.buffers.files.Section(f, offset, b.size(), !b.readOnly, b.name())
		if errors.As(err, new(*disk.OverlapError)) {
			return nil, fail(ErrOverlap, "%v", err)
		}
		if err != nil {
			return nil, fmt.Errorf("tracker: registering a file: %w", err)
		}
		return file, nil
	}, opts)
	if err != nil {
		return nil, err
	}
	if err := t.add(b); err != nil {
		b.st.Load().store.Close()
		return nil, err
	}
	return (*Buffer[T])(&b.handle), nil
}

func (b *buffer) isFile() bool { return b.onDisk && !b.owned }

// syncLocked syncs what has been written to a file, whose buffer has no writer and no copy to
// the disk under way. It unlocks st.mu meanwhile.
//
// The system may drop what a failed sync did not store. So those bytes no longer count as valid
// in the file: the next try writes them again if another memory has them, and otherwise they are lost.
func (st *state) syncLocked() error {
	if !st.buf.isFile() || st.buf.readOnly {
		return nil
	}
	before := st.damage
	err := st.unlocked(st.store.Sync)
	st.withdrawDamagedLocked(st.buf.all())
	// The store tells a failure once, maybe to a racing call, and a read may have found damage too.
	// Either way the file lacks bytes that the caller has just counted on.
	if err == nil && st.damage != before {
		err = st.damage.Cause
	}
	if err != nil {
		return fmt.Errorf("tracker: syncing buffer %q: %w", st.buf.name(), err)
	}
	return nil
}
