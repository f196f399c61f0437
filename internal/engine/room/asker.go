package room

import (
	"cmp"
	"context"
	"slices"

	"github.com/residency/residency/internal/engine/queue"
)

// A demand that finds no room joins the room's queue. While it is first there, later ones take
// only what it can spare (passing.go), and each leased replica that it finds is awaited, which stops
// hits on it. So the room that it needs can only grow until the demand fits.

// An Asker is one call's place in the queues for room. Its goroutine owns it.
type Asker struct {
	queue.Waiter
	Claim Claim   // of the room that it has last found short
	rooms []*Room // whose queues it is in
	since Stamp   // see Demand.Since
}

func (a *Asker) waiter() *queue.Waiter {
	if a == nil {
		return nil
	}
	return &a.Waiter
}

// Reset readies a, which has never had a ticket, for another call.
func (a *Asker) Reset() { a.since = 0 }

// In reports whether a, which may be nil, is in the queue of r.
func (a *Asker) In(r *Room) bool { return a != nil && slices.Contains(a.rooms, r) }

// Queued reports whether a is in any queue for room.
func (a *Asker) Queued() bool { return len(a.rooms) > 0 }

// Join puts a in the queue of r. It has to look once more from there, where no wake-up can be missed.
func (a *Asker) Join(r *Room) {
	a.TakeTicket(r.Tickets)
	a.rooms = append(a.rooms, r)
	r.queue.Join(&a.Waiter)
}

// JoinFor is Join for a call that will wait out s, and that others may pass as far as its Claim allows.
func (a *Asker) JoinFor(s *Shortage) {
	a.Join(s.Room)
	s.Room.setClaim(a, s)
}

// Leave takes a out of every queue for room. Its ticket gets those places back.
func (a *Asker) Leave() {
	for _, r := range a.rooms {
		r.share.want(a, 0)
		r.leave(&a.Waiter)
	}
	if a.rooms != nil {
		a.rooms = nil
		a.NeedsRelease.Store(false)
	}
}

// Sleep waits until s, in whose queue a is, may have ended.
func (a *Asker) Sleep(ctx context.Context, s *Shortage) error {
	was := a.NeedsRelease.Swap(s.NeedsRelease)
	s.Room.setClaim(a, s)
	for _, r := range a.rooms {
		if s.NeedsRelease {
			r.setStuck(&a.Waiter)
		}
		if s.NeedsRelease && (!was || r.queue.Ahead(&a.Waiter) == nil) { // it may only just have become first
			r.queue.WakeAlert(&a.Waiter) // a Try must not stay there, nor behind those that do
		}
	}
	a.tellProcesses(s)
	select {
	case <-a.Woken():
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Abandon follows a shortage that its caller will not wait out. It tells other processes, so that a
// later try may find room.
func (s *Shortage) Abandon() { s.Room.share.reportLack(s.fromOthers) }

// Behind returns a *Shortage if an earlier call than a, which may be nil, waits for room.
func (r *Room) Behind(a *Asker, asked int64) error {
	if first := r.queue.Ahead(cmp.Or(a.waiter(), &latest)); first != nil {
		return &Shortage{Room: r, Asked: asked, NeedsRelease: first.NeedsRelease.Load()}
	}
	return nil
}

// IsBehind reports whether an earlier call than a waits for room.
func (r *Room) IsBehind(a *Asker) bool { return r.queue.Ahead(&a.Waiter) != nil }

// latest has no ticket, so it comes after every waiter. It is never written.
var latest queue.Waiter

// HasWaiters reports whether any call waits for room.
func (r *Room) HasWaiters() bool { return !r.queue.Empty() }

// WakeFirst wakes the first in the queue, unless that is self, which may be nil.
func (r *Room) WakeFirst(self *Asker) { r.queue.WakeFirst(self.waiter()) }

// WakeAlert wakes the waiters that have no other way to hear of a buffer's end.
func (r *Room) WakeAlert() { r.queue.WakeAlert(nil) }

// WakeAll wakes every waiter, after a change that may make any of them fail.
func (r *Room) WakeAll() { r.queue.WakeAll() }
