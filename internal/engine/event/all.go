package event

import (
	"cmp"
	"context"
	"slices"
	"sync"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/certain"
	"github.com/residency/residency/internal/engine/fault"
)

// An All is an event that ends once some others have, with the error of one of them.
type All struct {
	certain.Flag // immutable

	mu sync.Mutex
	// Guarded by mu. Events are dropped as they end, or a chain of Alls would keep all history alive.
	events []device.Event // oldest first
	err    error
}

// AllOf returns the event for events, which come oldest first.
func AllOf(events []device.Event, isCertain bool) *All {
	return &All{Flag: certain.Flag{Certain: isCertain}, events: events}
}

// advance looks at the events with look, newest first, until one has not ended.
func (a *All) advance(look func(device.Event) (bool, error)) (bool, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for n := len(a.events); n > 0; n = len(a.events) {
		ev := a.events[n-1]
		a.mu.Unlock()
		finished, err := look(ev)
		a.mu.Lock()
		if !finished {
			return false, err
		}
		if len(a.events) == n {
			a.events[n-1], a.events, a.err = nil, a.events[:n-1], cmp.Or(err, a.err)
		}
	}
	return true, a.err
}

// Poll implements device.Event.
func (a *All) Poll() (bool, error) { return a.advance(device.Event.Poll) }

// Wait implements device.Event.
func (a *All) Wait(ctx context.Context) error {
	if err := fault.CheckContext(ctx); err != nil {
		return err
	}
	_, err := a.advance(func(ev device.Event) (bool, error) {
		failure, cutShort := Await(ctx, ev)
		return cutShort == nil, cmp.Or(cutShort, failure)
	})
	return err
}

// AppendFlat appends events to list. In place of an All it appends those that it still waits for,
// since a device can wait only for its own events without the host.
func AppendFlat(list, events []device.Event) []device.Event {
	kept := len(list)
	list = append(list, events...)
	var opened map[*All]bool
	for i := kept; i < len(list); i++ {
		a, _ := list[i].(*All)
		if opened[a] {
			continue
		}
		if a != nil {
			if left, ok := a.left(); ok {
				if opened == nil {
					opened = map[*All]bool{}
				}
				list, opened[a] = append(list, left...), true
				continue
			}
		}
		list[kept], kept = list[i], kept+1
	}
	return slices.Delete(list, kept, len(list))
}

// left returns the events that a still waits for, unless one has failed.
func (a *All) left() (_ []device.Event, ok bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	return slices.Clone(a.events), a.err == nil
}
