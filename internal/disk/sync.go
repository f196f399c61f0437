package disk

import (
	"errors"
	"maps"
	"os"
	"slices"
	"sync"

	"github.com/residency/residency/internal/box"
	"github.com/residency/residency/region"
)

// A userFile is what the sections of one file share, which is their syncs.
//
// A sync stores the whole file. Linux reports a failure once for each open file, does not say
// which pages failed, and never tries them again. So whichever section syncs, the result holds for
// all that have unsynced writes: their bytes are stored, or else damaged. Checksums cannot narrow
// a failure down, since the cache may still have the pages that the disk lacks.
type userFile struct {
	// Immutable.
	files *Files
	id    fileID

	writable, readOnly box.Index[*section] // guarded by files.mu

	// syncing is held from the start of a sync until its result is recorded. Otherwise a second
	// sync could succeed, and vouch for the bytes, before the failure of the first was known.
	syncing sync.Mutex

	mu sync.Mutex // taken after syncing, and before a ledger's lock; never held during I/O
	// Guarded by mu, as is each section's unreported.
	unsynced map[*section]struct{}
	failure  error // that of the latest failed sync; a new value each time
}

func (u *userFile) latestFailure() error {
	u.mu.Lock()
	defer u.mu.Unlock()
	return u.failure
}

// wrote follows a write to s, which began when the latest failure was before. If a sync has failed
// since, that may have been over these very bytes, and so the write fails too.
func (u *userFile) wrote(s *section, before error) error {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.unsynced[s] = struct{}{}
	if !equal(u.failure, before) {
		return u.failure
	}
	return nil
}

func (u *userFile) needsSync(s *section) bool {
	u.mu.Lock()
	defer u.mu.Unlock()
	_, ok := u.unsynced[s]
	return ok && s.ledger.anyWritten(everything)
}

// Sync implements Store.
func (s *section) Sync() error {
	u := s.in
	if u.needsSync(s) {
		u.syncing.Lock()
		defer u.syncing.Unlock()
		if u.needsSync(s) { // unless the sync that it waited for has done the work
			u.syncOrGiveUp(s)
		}
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	err := s.unreported
	s.unreported = nil
	return err
}

// syncOrGiveUp syncs through s. If its file is closed, nothing can tell any more whether its bytes
// were stored. That says nothing of sections that opened the file for themselves.
func (u *userFile) syncOrGiveUp(s *section) {
	u.files.behind.forget(u)
	if !u.syncThrough(s) {
		u.mu.Lock()
		defer u.mu.Unlock()
		u.failLocked(s, s.failed("sync", 0, os.ErrClosed))
	}
}

// store implements storer.
func (u *userFile) store() {
	u.syncing.Lock()
	defer u.syncing.Unlock()
	u.mu.Lock()
	sections := slices.Collect(maps.Keys(u.unsynced))
	u.mu.Unlock()
	for _, s := range sections {
		if u.syncThrough(s) {
			return
		}
	}
}

// syncThrough syncs the file as s has opened it, and records the result in every section with
// unsynced writes. It reports false if that file is closed. The caller holds u.syncing.
func (u *userFile) syncThrough(s *section) bool {
	if control(s.file, func(uintptr) {}) != nil {
		return false
	}
	u.mu.Lock()
	for o := range u.unsynced {
		o.ledger.beginSync()
	}
	u.mu.Unlock()
	err := u.files.Sync(s.file)
	if errors.Is(err, os.ErrClosed) {
		return false
	}
	var length int64
	if err == nil {
		if length, err = s.length(); errors.Is(err, os.ErrClosed) {
			return false
		}
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	if err != nil {
		u.failure = s.failed("sync", 0, err)
	}
	for o := range u.unsynced {
		if err != nil {
			u.failLocked(o, o.failed("sync", 0, err))
		} else {
			u.succeedLocked(o, length)
		}
	}
	return true
}

// succeedLocked records that a sync has stored the file, which is now length bytes long.
func (u *userFile) succeedLocked(s *section, length int64) {
	if cutOff := (region.Range{Lo: max(0, length-s.bytes.Lo), Hi: s.size}); !cutOff.Empty() {
		if err := s.failed("sync", 0, errTruncated); s.ledger.spoil(cutOff, err) {
			s.unreported = err
		}
	}
	if s.ledger.synced() {
		delete(u.unsynced, s)
	}
}

func (u *userFile) failLocked(s *section, err error) {
	s.ledger.spoil(everything, err)
	s.unreported = err
	delete(u.unsynced, s)
}

// leave follows the end of s.
func (u *userFile) leave(s *section) {
	u.mu.Lock()
	defer u.mu.Unlock()
	delete(u.unsynced, s)
}
