package engine

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/residency/residency/internal/alloc"
	"github.com/residency/residency/internal/engine/coherence"
	"github.com/residency/residency/internal/engine/fault"
	"github.com/residency/residency/internal/engine/room"
)

// A request is one call that takes the slow path. Its goroutine owns it.
type request struct {
	coherence.Request
	t   *Tracker
	ctx context.Context

	late         bool   // it is a prefetch that has moved to a goroutine, and may wait
	lateAttempts uint64 // latePrefetches.attempts, before it last looked
	counted      bool   // as a wait, in the statistics
	needs        []*coherence.Need
}

// spareRequests keeps requests for their slices; see coherence.Request.Reset.
var spareRequests = sync.Pool{New: func() any { return new(request) }}

func (t *Tracker) newRequest(ctx context.Context, why coherence.Purpose) *request {
	q := spareRequests.Get().(*request)
	q.t, q.ctx, q.Purpose, q.lateAttempts = t, ctx, why, t.late.attempts.Load()
	return q
}

// miss is the slow path of every acquire. It fills out with a lease for each of the accesses,
// which were given to m, or to the tracker if m is nil. It is the last use of q.
func (q *request) miss(m *Memory, as []Access, out []Lease) error {
	// Take the leases, all or none.
	if err := q.take(m, as); err != nil {
		return err
	}
	q.Leases(as, out)
	q.overtakeLatePrefetches()

	// Bring the bytes. Async groups do that in a job, unless their device can do the waiting.
	if err := q.fetchNow(); err != nil {
		for i := range out {
			EndLease(&out[i], coherence.Cancel, nil)
		}
		q.undo(m, as, err)
		if slices.ContainsFunc(q.Parts, lostItsPromise) { // the caller has not seen that address
			return q.t.newRequest(q.ctx, q.Purpose).miss(m, as, out)
		}
		return err
	}
	q.fetchLater()

	// Open the grants, and free the replicas that the new ones make needless.
	for _, g := range q.HandOver(out, q.late) {
		if g.Async {
			q.t.jobs.Go(func() { merge(context.Background(), g) })
		} else {
			merge(q.ctx, g)
		}
	}
	if q.Reset() {
		q.t, q.ctx, q.late = nil, nil, false
		spareRequests.Put(q)
	}
	return nil
}

// lostItsPromise reports whether p lies in a replica whose promise has been broken.
func lostItsPromise(p *coherence.Part) bool {
	if p.Promise == nil || p.Async() {
		return false
	}
	_, broken := p.Promise.Poll()
	return broken != nil
}

// take checks the accesses, and attempts q until it is granted or has failed.
func (q *request) take(m *Memory, as []Access) error {
	err := q.resolve(m, as)
	for err == nil {
		why := q.Attempt(q.ctx)
		if why == nil {
			break
		}
		err = q.overcome(why)
	}
	q.LeaveQueues()
	if err != nil {
		q.undo(m, as, err)
	}
	return err
}

// resolve gives q its parts.
func (q *request) resolve(m *Memory, as []Access) error {
	checked := m
	if m == nil || q.Purpose == coherence.ForLock { // which may be on the disk
		checked = q.t.host
	}
	if err := checked.Check(q.ctx); err != nil {
		return err
	}
	q.Begin(q.Purpose, len(as))
	for i, a := range as {
		on, err := q.t.locate(m, a)
		if err == nil {
			err = cmp.Or(q.Add(on, a), coherence.CheckDeadline(q.ctx, i))
		}
		if err != nil {
			return err
		}
	}
	if err := q.ctx.Err(); err != nil {
		return err
	}
	if err := q.Arrange(); err != nil {
		return err
	}
	for i, p := range q.Parts {
		if on := p.Memory(); (i == 0 || on != q.Parts[i-1].Memory()) && on.CheckLost() {
			return on.Usable()
		}
	}
	return nil
}

// overcome deals with why an attempt was not granted. It returns nil once another one makes sense.
func (q *request) overcome(why error) error {
	if why == coherence.ErrUnallocated { //nolint:errorlint // it is never wrapped
		why = q.allocate()
	} else if lack, ok := fault.As[*coherence.Lack](why); ok {
		m := memoryOf(lack.Memory)
		if lack.Mover != nil {
			lack.Then = func(b alloc.Block) error { return m.moveInto(q.ctx, lack.Mover, b) }
		}
		why = m.reserve(q.ctx, &lack.Demand, q)
		if why != nil && (lack.Optional && !fault.CutShort(q.ctx, why) || !lack.Optional && lack.Outdated()) {
			return nil
		}
	} else if delay, ok := fault.As[*coherence.Delay](why); ok {
		return q.awaitSlots(delay)
	}
	if why == nil {
		return nil
	}
	if short, ok := fault.As[*room.Shortage](why); ok {
		return q.awaitRoom(short)
	}
	if c, ok := fault.As[*coherence.Conflict](why); ok {
		return q.awaitBytes(c)
	}
	return why
}

// allocate gives the planned replicas their memory. If it cannot, q lets go of everything.
func (q *request) allocate() (err error) {
	for m, d := q.NextDemand(); d != nil; m, d = q.NextDemand() {
		err = memoryOf(m).reserve(q.ctx, d, q)
		if err == nil && d.More > 0 {
			err = q.ctx.Err()
		}
		if err != nil {
			short, _ := fault.As[*room.Shortage](err)
			if q.LetGo(short) || errors.Is(err, errSlid) {
				return nil
			}
			return err
		}
	}
	return nil
}

// undo cleans up after a request that has failed with err.
func (q *request) undo(m *Memory, as []Access, err error) {
	for _, r := range q.Allocated {
		dropUnused(r)
	}
	q.Shrink()
	if !errors.Is(err, fault.ErrClosed) {
		return
	}
	// The teardown may not have reached these buffers yet, and then the caller's next acquire could
	// still be a hit.
	for _, a := range as {
		b := a.Buffer()
		if q.t.owns(b) != nil || b.Used() == nil {
			continue
		}
		if st := b.Used(); m == nil || st.Life.Ending() || b.Domain.Life.Ending() {
			st.StopHits(nil)
		} else {
			st.StopHits(&m.mem)
		}
	}
}
