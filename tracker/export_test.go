package tracker

import (
	"os"
	"reflect"
	"sync"
	"unsafe"

	"github.com/residency/residency/internal/disk"
	"github.com/residency/residency/internal/engine/room"
)

// Waiters returns how many accesses wait in a buffer's queue.
func Waiters[T any](b *Buffer[T]) int {
	n, _, _ := b.core().Used().Census()
	return n
}

// Grants returns how many grants a buffer has.
func Grants[T any](b *Buffer[T]) int {
	_, n, _ := b.core().Used().Census()
	return n
}

// Pending returns how many of a buffer's pending leases are remembered.
func Pending[T any](b *Buffer[T]) int {
	_, _, n := b.core().Used().Census()
	return n
}

// Stuck reports whether a request waits for leases to make room in m.
func Stuck(m *Memory) bool {
	short, ok := m.core().Core().Room.Behind(nil, 0).(*room.Shortage) //nolint:errorlint // it is never wrapped
	return ok && short.NeedsRelease
}

// WithLocks calls f while every lock of t is held. Each is private to its package, so this goes by name.
func WithLocks(t *Tracker, f func()) {
	var owners []reflect.Value
	for _, b := range t.core().Buffers() {
		if st := b.Used(); st != nil {
			owners = append(owners, reflect.ValueOf(st).Elem())
		}
	}
	for _, m := range append(t.Memories(), t.Host()) {
		owners = append(owners, reflect.ValueOf(m.core().Core().Room).Elem())
	}
	own := reflect.ValueOf(t).Elem()
	for _, owner := range append(owners, own.FieldByName("buffers"), own) {
		mu := (*sync.Mutex)(unsafe.Pointer(owner.FieldByName("mu").UnsafeAddr()))
		mu.Lock()
		defer mu.Unlock()
	}
	f()
}

// AwaitJobs waits for t's goroutines.
func AwaitJobs(t *Tracker) { t.core().AwaitJobs() }

// WrapStore replaces the home on disk of b, which no call is using.
func WrapStore[T any](b *Buffer[T], wrap func(disk.Store) disk.Store) {
	b.core().Used().WrapStore(wrap)
}

// SyncWith replaces the system's sync for the files of t, which has not written any yet.
func SyncWith(t *Tracker, sync func(*os.File) error) { t.core().Files().Sync = sync }
