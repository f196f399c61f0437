package coherence

import (
	"slices"

	"github.com/residency/residency/internal/engine/room"
)

// This file is a request's side of passing the calls that wait for room. room/passing.go has the rule.

// maxPassTries is how often a passer allocates all its replicas, only to find that they lie in a
// waiter's way. With no limit, its own evictions would wake it for ever:
// TestPasserInTheMiddleOfAWaitersRoomSleeps.
const maxPassTries = 2

// passesLocked reports whether g, which has just chosen a replica or found none, wants room ahead
// of an earlier call.
func (g *group) passesLocked() bool {
	p := g.first()
	return !g.mandatory && (g.replica == nil || g.replica.awaited) && p.mem.Room.IsBehind(&p.q.Asker)
}

// passLocked returns a *room.Shortage unless q may have the room of its groups that pass. begun
// says that it has asked for the same replicas before.
func (q *Request) passLocked(begun bool) error {
	var rooms []*room.Room
	for _, g := range q.groups {
		if in := g.first().mem.Room; g.passes && !slices.Contains(rooms, in) {
			rooms = append(rooms, in)
		}
	}
	for _, in := range rooms {
		p := room.Pass{Begun: begun}
		for _, g := range q.groups {
			switch {
			case !g.passes || g.first().mem.Room != in:
			case g.replica == nil:
				p.More += in.Aligned(g.size())
			default:
				p.Replicas = append(p.Replicas, g.replica)
			}
		}
		if p.More > 0 && len(q.Allocated) >= maxPassTries*len(q.groups) {
			if err := in.Behind(&q.Asker, p.More); err != nil {
				return err
			}
		}
		if err := in.Pass(&q.Asker, p); err != nil {
			return err
		}
	}
	return nil
}

// Claim returns all that q needs of a room.
func (q *Request) Claim(in *room.Room) room.Claim {
	c := room.Claim{Bytes: q.Need(in), Apart: q.Purpose == ForHold}
	if in == q.states[0].buf.Domain.Host.Room && q.pages > 0 {
		c.Bytes, c.Apart = c.Bytes+q.pages, true
	}
	return c
}
