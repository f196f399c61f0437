package disk

import (
	"sync"

	"github.com/residency/residency/region"
)

// A write returns once the system's cache has the bytes. Left alone, the system keeps the disk
// idle until such dirty pages take a good part of the machine's memory. A container is charged for
// them and cannot drop them, so they would undo the host's budget. This file has them stored early.
//
// It does so by syncing. Linux's sync_file_range costs less, but does nothing on an overlay, which
// is what a container usually writes to.

const (
	// storeAt is how many dirty bytes start a sync. With fewer, its fixed cost would show.
	storeAt = 8 << 20
	// maxDirty is how many dirty bytes make writes wait. It leaves room to write during a sync.
	maxDirty = 32 << 20
)

// A storer is a file that can be synced in the background.
type storer interface {
	// store syncs the file. Nobody waits for the result, so it has to keep a failure for later.
	store()
}

// A backlog is the pages of one file that were written since its last sync began. Narrow rows
// dirty far more than their own bytes, and counting each row's page would count that many times.
type backlog struct {
	pages *set
	bytes int64
}

// A writeBehind bounds the dirty pages of all the files of one tracker. A bound for each file
// would be none for a program with many files.
type writeBehind struct {
	worker sync.WaitGroup // the goroutine of run

	mu     sync.Mutex // never held during a sync
	shrank sync.Cond  // fires when dirty falls
	// Guarded by mu.
	backlogs map[storer]*backlog
	dirty    int64 // the bytes of the backlogs, and of the one that run is storing
	running  bool
}

func newWriteBehind() *writeBehind {
	w := &writeBehind{backlogs: map[storer]*backlog{}}
	w.shrank.L = &w.mu
	return w
}

// awaitRoom precedes a write. It waits while the disk is too far behind.
func (w *writeBehind) awaitRoom() {
	w.mu.Lock()
	defer w.mu.Unlock()
	for w.dirty >= maxDirty {
		w.shrank.Wait()
	}
}

// wrote follows a write of the bytes r of a file.
func (w *writeBehind) wrote(file storer, r region.Range) {
	r = region.Range{Lo: r.Lo &^ (pageSize - 1), Hi: roundUpToPage(r.Hi)}
	w.mu.Lock()
	defer w.mu.Unlock()
	b := w.backlogs[file]
	if b == nil {
		b = &backlog{pages: newSet()}
		w.backlogs[file] = b
	}
	for gap := range b.pages.Gaps(r) {
		b.pages.Set(gap, struct{}{})
		b.bytes += gap.Len()
		w.dirty += gap.Len()
	}
	if w.dirty >= storeAt && !w.running {
		w.running = true
		w.worker.Go(w.run)
	}
}

// forget drops the backlog of a file that is about to be synced in another way, or has ended.
func (w *writeBehind) forget(file storer) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if b := w.backlogs[file]; b != nil {
		delete(w.backlogs, file)
		w.dirty -= b.bytes
		w.shrank.Broadcast()
	}
}

// run stores the largest backlog until little is left.
func (w *writeBehind) run() {
	w.mu.Lock()
	defer w.mu.Unlock()
	for w.dirty >= storeAt {
		var file storer
		var bytes int64
		for f, b := range w.backlogs {
			if b.bytes > bytes {
				file, bytes = f, b.bytes
			}
		}
		delete(w.backlogs, file)
		w.mu.Unlock()
		file.store()
		w.mu.Lock()
		w.dirty -= bytes
		w.shrank.Broadcast()
	}
	w.running = false
}
