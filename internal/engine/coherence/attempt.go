package coherence

import (
	"context"
	"errors"
	"slices"

	"github.com/residency/residency/internal/engine/queue"
	"github.com/residency/residency/internal/engine/room"
)

// ErrUnallocated is the result of an attempt that has planned new replicas. The request keeps what it
// has. The caller reserves each NextDemand and attempts again, or else calls LetGo.
var ErrUnallocated = errors.New("tracker: replicas have no memory yet")

// A Conflict is the result of an attempt that has to wait for something of one buffer. Unless the
// request is a Try that has to fail, it has a place in the queues of all its buffers meanwhile.
type Conflict struct {
	Part         *Part
	NeedsRelease bool // a lease has to end, so a Try fails instead
	// Changed is closed when what is in the way has changed. It is nil if that is a claim of
	// another process.
	Changed chan struct{}
}

func (c *Conflict) Error() string { return c.Part.String() + " are in use" }

// Attempt takes q's leases, all or none, and returns nil. For a hold it only keeps a replica, until
// LetGo. Otherwise it says why not: with ErrUnallocated, a *Conflict, a *Delay, a *Lack, a
// *room.Shortage, or an error that ends the request. Except after the first of those, q holds nothing.
func (q *Request) Attempt(ctx context.Context) error {
	q.lock()
	defer q.unlock()
	var pages *Lack
	err := q.admitLocked(ctx) // no lease or earlier request is in the way
	if err == nil {
		pages, err = q.pagesLocked() // the budget can have the pages that leases of a home may touch
	}
	for again := err == nil; again; again = errors.Is(err, errRefused) {
		err = q.placeLocked(ctx) // each group has a replica, or a plan for a new one
		if err == nil && q.listPlanned() {
			q.refreshRowsLocked()
			return ErrUnallocated
		}
		if err == nil {
			err = q.readyTablesLocked() // and each row has a slot waiting
		}
	}
	if err == nil && pages != nil {
		err = pages // last, since they stay charged whatever becomes of q
	}
	if err == nil && q.Purpose != ForHold {
		err = q.grantLocked()
	}
	if err != nil {
		q.unrefLocked()
	}
	return err
}

// admitLocked checks that q's range locks could be taken now. It leaves every
// conflicting grant shut, so that no hit can overtake q.
func (q *Request) admitLocked(ctx context.Context) error {
	for i, p := range q.Parts {
		if i > 0 && p.State == q.Parts[i-1].State && p.mem == q.Parts[i-1].mem {
			continue
		}
		if err := p.State.usable(p.mem); err != nil {
			return err
		}
	}
	if q.Purpose == ForHold {
		return nil
	}
	if q.Asker.Queued() {
		q.joinBuffersLocked() // a request that waits for room keeps its place for its bytes
	}
	var blocked *Part
	var blocker any
	for i, p := range q.Parts {
		if err := CheckDeadline(ctx, i); err != nil {
			return err
		}
		if g := p.State.excludeLocked(p.Shape, p.flags.mode()); g != nil {
			blocked, blocker = p, g.leasesEnd(p.flags.mode())
		}
		if w := p.State.waiters.Ahead(&q.Asker.Waiter, p.Shape, p.writes()); w != nil {
			blocked, blocker = p, w
		}
	}
	if blocked != nil {
		if err := q.feasibleLocked(0); err != nil {
			return err
		}
		return q.conflictLocked(blocked, blocker, true)
	}
	for _, p := range q.Parts {
		// Another process may have mended what a shared buffer has lost here.
		if err := p.lostLocked(); err != nil && p.State.buf.Guard == nil {
			return err
		}
	}
	return nil
}

// lostLocked returns an error if p needs bytes that are lost, and that no pending
// write will mend.
func (p *Part) lostLocked() error {
	st := p.State
	if !p.reads() || p.q.Purpose > ForPrefetch || st.valid.LostBytes() == 0 || st.awaitsWriteLocked(p.Shape) {
		return nil
	}
	return st.lossInLocked(p.Shape, false)
}

// placeLocked gives each group a reference to a replica. Where none suits, it plans
// a new one, which has no memory yet.
func (q *Request) placeLocked(ctx context.Context) error {
	placed, begun := true, true
	for _, g := range q.groups {
		kept := g.replica // since an earlier attempt
		if err := q.reuseLocked(g); err != nil {
			return err
		}
		if kept == nil || g.mandatory {
			g.passes = g.passesLocked()
		}
		placed, begun = placed && g.replica != nil, begun && kept != nil
	}
	if placed {
		return q.passLocked(begun)
	}
	if err := q.feasibleLocked(0); err != nil {
		return err
	}
	if err := q.passLocked(false); err != nil {
		return err
	}
	for i, g := range q.groups {
		if err := CheckDeadline(ctx, i); err != nil {
			return err
		}
		if g.replica != nil {
			continue
		}
		if lack := q.planReplicaLocked(g); lack != nil {
			return lack
		}
	}
	return nil
}

// reuseLocked gives g an existing replica, if one suits it.
func (q *Request) reuseLocked(g *group) error {
	r, err := g.mandatedLocked()
	if err != nil {
		return err
	}
	g.mandatory = r != nil
	if r == nil && g.replica == nil {
		r = g.chooseLocked()
	}
	switch {
	case r == nil || r == g.replica:
	case r.phase == live:
		g.unrefLocked()
		g.refLocked(r)
	default: // another request is allocating it, or its hold is ending
		return q.conflictLocked(g.first(), r, r.phase == evicting || q.Purpose == ForHold)
	}
	return nil
}

// planReplicaLocked gives g, which no replica suited when the attempt began, one that has grown or
// is new. It may return the room for a growth instead.
func (q *Request) planReplicaLocked(g *group) (lack *Lack) {
	p := g.first()
	var r *Replica
	if len(q.groups) > 1 {
		r = g.chooseLocked() // a larger group may just have planned or grown one
	}
	if g.passes {
		g.growth = nil // it takes no more than it needs
	} else if r == nil && g.seats == nil {
		r, lack = g.growLocked()
	}
	switch {
	case lack != nil:
		return lack
	case r != nil:
		g.refLocked(r)
		g.markMissed()
		return nil
	case g.seats != nil:
		r = g.planTableLocked()
	default:
		shape := g.shape
		if g.growth != nil {
			shape = g.growth.shape
		}
		r = p.State.newReplicaLocked(p.mem, shape, g.padIn(shape))
	}
	g.planned = true
	if q.Purpose == ForPrefetch {
		q.margin = p.mem.Room.MarginFor(r)
	}
	if g.refLocked(r); r.table == nil {
		q.surveyLocked(g)
	}
	p.State.addReplicaLocked(r)
	return nil
}

func (g *group) markMissed() {
	for _, p := range g.parts {
		p.missed = true
	}
}

func (g *group) refLocked(r *Replica) {
	g.replica = r
	r.refs++
}

// unrefLocked lets go of g's replica, and of its plan if that never got memory.
func (g *group) unrefLocked() {
	r := g.replica
	if r == nil {
		return
	}
	r.refs--
	if g.planned {
		r.st.removeReplicaLocked(r)
	} else {
		r.changedLocked(&g.first().q.Asker)
	}
	g.replica, g.planned = nil, false
}

func (q *Request) unrefLocked() {
	for _, g := range q.groups {
		g.unrefLocked()
	}
}

// feasibleLocked refuses a request that no release could make room for, beside some bytes of pages
// on the host.
func (q *Request) feasibleLocked(pages int64) error {
	type need struct {
		room           *room.Room
		total, largest int64
	}
	const most = 1 << 60 // more than any device has, and safe to add to
	needs := make([]need, 0, 2)
	if pages > 0 {
		needs = append(needs, need{room: q.states[0].buf.Domain.Host.Room, total: pages})
	}
	for _, g := range q.groups {
		r, err := g.mandatedLocked()
		if err != nil {
			return err
		} else if r != nil {
			continue
		}
		in := g.first().mem.Room
		if g.size() > in.Info.MaxAlloc {
			return &room.Shortage{Room: in, Asked: g.size(), Never: true}
		}
		i := slices.IndexFunc(needs, func(n need) bool { return n.room == in })
		if i < 0 {
			i, needs = len(needs), append(needs, need{room: in})
		}
		size := in.Aligned(g.size())
		needs[i].total, needs[i].largest = min(needs[i].total+size, most), max(needs[i].largest, size)
	}
	for _, n := range needs {
		total, shared := n.total, n.room.Share().Name()
		for _, o := range needs {
			if shared != "" && o.room != n.room && o.room.Share().Name() == shared {
				total = min(total+o.total, most)
			}
		}
		if !n.room.CanFit(total, n.largest) {
			return &room.Shortage{Room: n.room, Asked: total, Never: true}
		}
	}
	return nil
}

// grantLocked turns q's references into leases.
func (q *Request) grantLocked() error {
	if err := q.claimLocked(); err != nil {
		return err
	}
	for _, g := range q.groups {
		if g.replica.rows() != nil {
			g.seatLocked()
		}
	}
	records := make([]Record, len(q.Parts))
	for i, p := range q.Parts {
		st, u := p.State, &records[i]
		st.sweepGrantsLocked()
		u.g, u.mode, u.rank = st.grantForLocked(p), p.flags&modeBits, uint16(i)
		u.g.gate.Add(p.flags.mode())
		if t := u.g.replica.rows(); t != nil {
			t.Use(u.g.seating().slots, p.group.seats.now)
		}
		u.admitted, u.after = st.serial, st.pendingBeforeLocked(p.Shape, p.writes())
		p.record, p.Earlier = u, u.after
		p.setNeedLocked()
	}
	for _, g := range q.groups {
		g.linkSharedWritesLocked()
		g.replica.refs--
		if g.replica.awaited {
			g.replica.shutLocked() // so that the release is noticed
		}
	}
	q.leaveBuffersLocked()
	return nil
}

// conflictLocked returns the conflict that ends when subject fires in p's buffer.
func (q *Request) conflictLocked(p *Part, subject any, needsRelease bool) error {
	c := &Conflict{Part: p, NeedsRelease: needsRelease}
	if !q.Try || !needsRelease {
		q.joinBuffersLocked()
		if subject != nil {
			c.Changed = p.State.changes.Fired(subject)
		}
	}
	return c
}

func (q *Request) joinBuffersLocked() {
	q.Asker.TakeTicket(&q.states[0].buf.Domain.Tickets)
	if q.entries != nil || q.Purpose == ForHold {
		return
	}
	q.entries = make([]queue.Entry, len(q.Parts))
	for i, p := range q.Parts {
		if p.State.waiters == nil {
			p.State.rareLocked().waiters = new(queue.Bytes)
		}
		q.entries[i] = queue.Entry{Waiter: &q.Asker.Waiter, Shape: p.Shape, Write: p.writes(), Index: uint16(i)}
		p.State.waiters.Join(&q.entries[i])
	}
}

func (q *Request) leaveBuffersLocked() {
	for i := range q.entries {
		st := q.Parts[i].State
		st.waiters.Leave(&q.entries[i])
		if st.waiters.Len() == 0 {
			st.waiters = nil
		}
		st.changes.Fire(&q.Asker.Waiter)
	}
	q.entries = nil
}

// LeaveQueues takes q out of the queues for bytes and for room.
func (q *Request) LeaveQueues() {
	if q.entries != nil {
		q.lock()
		q.leaveBuffersLocked()
		q.unlock()
	}
	q.Asker.Leave()
}
