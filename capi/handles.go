//go:build cgo && unix

package main

import (
	"context"
	"fmt"
	"maps"
	"sync"

	"github.com/residency/residency/tracker"
)

// A kind is a type that handles stand for.
type kind interface {
	cName() string // must work on a nil pointer
}

// A table has the live handles. It is not runtime/cgo.Handle, which panics at a dead one.
type table struct {
	mu      sync.RWMutex
	last    uint64
	entries map[uint64]entry
}

type entry struct {
	owner *session // nil for an rsd_cancel
	value any
}

var handles = table{entries: map[uint64]entry{}}

func (t *table) add(owner *session, value any) uint64 {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.last++
	t.entries[t.last] = entry{owner, value}
	return t.last
}

func (t *table) remove(h uint64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.entries, h)
}

func (t *table) removeAllOf(owner *session) {
	t.mu.Lock()
	defer t.mu.Unlock()
	maps.DeleteFunc(t.entries, func(_ uint64, e entry) bool { return e.owner == owner })
}

func find[T kind](h uint64) (T, error) {
	handles.mu.RLock()
	e, live := handles.entries[h]
	handles.mu.RUnlock()
	value, ok := e.value.(T)
	switch {
	case !live:
		return value, fmt.Errorf("%s %d has ended, or never was one: %w", value.cName(), h, tracker.ErrClosed)
	case !ok:
		return value, invalid("handle %d is an %s, not an %s", h, e.value.(kind).cName(), value.cName())
	}
	return value, nil
}

// A canceller is an rsd_cancel.
type canceller struct {
	ctx  context.Context
	fire context.CancelFunc
}

func (*canceller) cName() string { return "rsd_cancel" }

// findWaiting is find for a call that may wait. One thread can fire an rsd_cancel before another
// has begun its call, so a dead one cancels.
func findWaiting[T kind](h, cancel uint64) (context.Context, T, error) {
	value, err := find[T](h)
	if err != nil || cancel == 0 {
		return context.Background(), value, err
	}
	c, err := find[*canceller](cancel)
	if err != nil {
		return nil, value, fmt.Errorf("%w: %w", context.Canceled, err)
	}
	return c.ctx, value, nil
}
