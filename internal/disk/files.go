package disk

import (
	"fmt"
	"os"
	"sync"

	"github.com/residency/residency/internal/box"
	"github.com/residency/residency/region"
)

// Files is all the files of one tracker. It knows which sections lie in the same file, however
// each was opened. It is safe for concurrent use.
type Files struct {
	// Sync syncs a file. No real disk fails on demand, so a test may replace it before any write.
	Sync func(*os.File) error

	behind *writeBehind // immutable

	mu sync.Mutex
	// Guarded by mu.
	byID   map[fileID]*userFile // those that have sections
	serial uint64               // of the latest section
}

// A fileID tells a file from all others that are open.
type fileID struct{ device, number uint64 }

// NewFiles returns a Files that has none yet.
func NewFiles() *Files {
	return &Files{Sync: (*os.File).Sync, behind: newWriteBehind(), byID: map[fileID]*userFile{}}
}

// Wait waits for the goroutine that stores written bytes. It follows the last write.
func (all *Files) Wait() { all.behind.worker.Wait() }

// An OverlapError refuses a section that shares bytes with another, when either can be written.
type OverlapError struct {
	Owner string // of the other section
}

func (e *OverlapError) Error() string {
	return fmt.Sprintf("buffer %q has some of those bytes of the file, and one of the two can be written", e.Owner)
}

// Place implements box.Item.
func (s *section) Place() (region.Shape, uint64) { return region.Contiguous(s.bytes), s.serial }

// add lists s among the sections of the file id.
func (all *Files) add(s *section, id fileID) error {
	all.mu.Lock()
	defer all.mu.Unlock()
	u := all.byID[id]
	if u == nil {
		u = &userFile{files: all, id: id, unsynced: map[*section]struct{}{}}
	}
	all.serial++
	s.in, s.serial = u, all.serial
	if !s.bytes.Empty() {
		rivals := []*box.Index[*section]{&u.writable}
		if s.writable {
			rivals = append(rivals, &u.readOnly)
		}
		for _, index := range rivals {
			for other := range index.Overlapping(region.Contiguous(s.bytes)) {
				return &OverlapError{other.owner}
			}
		}
		u.indexOf(s).Add(s)
		all.byID[id] = u
	}
	return nil
}

// remove undoes add.
func (all *Files) remove(s *section) {
	if s.bytes.Empty() {
		return
	}
	all.mu.Lock()
	defer all.mu.Unlock()
	u := s.in
	u.indexOf(s).Remove(s)
	if u.writable.Len()+u.readOnly.Len() == 0 {
		delete(all.byID, u.id)
		all.behind.forget(u)
	}
}

func (u *userFile) indexOf(s *section) *box.Index[*section] {
	if s.writable {
		return &u.writable
	}
	return &u.readOnly
}
