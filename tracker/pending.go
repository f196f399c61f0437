package tracker

import (
	"context"
	"slices"

	"github.com/residency/residency/internal/box"
	"github.com/residency/residency/internal/certain"
	"github.com/residency/residency/region"
)

// A pendingSet is the pending leases of one buffer. It is guarded by st.mu, and a nil
// one is empty.
type pendingSet struct {
	all           leaseList
	reads, writes box.Index[*marker] // less those that a later write covers
	sweepAt       int                // the number of leases at which to look for finished ones
	failures      int                // a join made before the latest is not used again
	uncertain     int                // how many leases are not certain to settle
	readers       map[*grant]*marker // those in reads
	recent        []joinedQuery
}

// A marker is the pending leases that have one shape: one write, or the reads of a grant.
type marker struct {
	g       *grant
	serial  uint64 // of the latest
	leases  leaseList
	join    joinedQuery // of the older ones
	indexed *box.Index[*marker]
}

// Place implements box.Item.
func (k *marker) Place() (region.Shape, uint64) { return k.g.shape, k.serial }

func (p *pendingSet) unindex(k *marker) {
	if k.indexed != nil {
		k.indexed.Remove(k)
		if k.indexed = nil; p.readers[k.g] == k {
			delete(p.readers, k.g)
		}
	}
}

// A leaseList is pending leases, oldest first. Those that have settled linger a while.
type leaseList struct {
	records []*record
	count   int // unsettled

	writes, uncertain int32 // of those; counted only for a replica
}

func (l *leaseList) add(u *record) { l.records, l.count = append(l.records, u), l.count+1 }

// noteSettled reports whether none is left.
func (l *leaseList) noteSettled() bool {
	for l.count--; len(l.records) > 0 && l.records[0].settled; {
		l.records[0], l.records = nil, l.records[1:]
	}
	if len(l.records) > 2*l.count+8 {
		l.records = slices.DeleteFunc(l.records, func(u *record) bool { return u.settled })
	}
	return l.count == 0
}

// newest returns a copy of the last n records.
func (l *leaseList) newest(n int) []*record {
	if l == nil {
		return nil
	}
	return slices.Clone(l.records[max(0, len(l.records)-n):])
}

// awaitsWriteLocked reports whether a pending lease writes a byte of s.
func (st *state) awaitsWriteLocked(s region.Shape) bool {
	return st.pending != nil && st.pending.writes.Any(s)
}

func (st *state) awaitsReadLocked(s region.Shape) bool {
	return st.pending != nil && st.pending.reads.Any(s)
}

// pendingWritesLocked returns the pending writes of s, or later ones that cover them.
func (st *state) pendingWritesLocked(s region.Shape) (all []*record) {
	if st.pending != nil {
		for k := range st.pending.writes.Overlapping(s) {
			all = append(all, k.leases.records...)
		}
	}
	return all
}

// addPendingLocked makes u pending.
func (st *state) addPendingLocked(u *record) {
	g, r := u.g, u.g.replica
	if st.pending == nil {
		st.pending = &pendingSet{sweepAt: 32}
		st.buf.t.settler.watch(st)
	}
	if r.pending == nil {
		r.pending = new(leaseList)
	}
	p := st.pending
	u.serial, u.turn, u.ended = st.nextSerialLocked(), g.mem.pendingSeq.Add(1), true
	if u.certain = certain.All(u.done) && certain.All(u.ready...) && !slices.ContainsFunc(u.after, inDoubt); !u.certain {
		p.uncertain++
		r.addUncertainLocked(1)
	}
	p.all.add(u)
	r.pending.add(u)

	k, index := p.readers[g], &p.reads
	if u.writes() {
		k, index = nil, &p.writes
		r.pending.writes++
		// Whoever waits for u thereby waits for all that u came after.
		for _, o := range u.after {
			if earlier := o.marker; earlier != nil && earlier.serial <= u.admitted && g.shape.Covers(earlier.g.shape) {
				p.unindex(earlier)
			}
		}
	}
	if k == nil {
		k = &marker{g: g}
	}
	p.unindex(k)
	k.serial, k.indexed, u.marker = u.serial, index, k
	k.leases.add(u)
	if index.Add(k); !u.writes() {
		if p.readers == nil {
			p.readers = map[*grant]*marker{}
		}
		p.readers[g] = k
	}

	r.reportWorthLocked()
	st.leaseEndedLocked(g)
}

// settleLocked waits for leases, and applies them and all that they came after, in
// order. It unlocks st.mu meanwhile.
func (st *state) settleLocked(ctx context.Context, leases []*record) error {
	// Waiting for these first keeps each of many waiters from walking all that is pending.
	for _, u := range leases {
		if !u.settled && len(u.after) > 0 {
			if err := st.unlocked(func() error { _, err := u.wait(ctx); return err }); err != nil {
				return st.eventError(u, err)
			}
		}
	}
	for _, u := range ancestry(leases) {
		if err := st.settleOneLocked(ctx, u, true); err != nil {
			return err
		}
	}
	return nil
}

func (st *state) eventError(u *record, err error) error {
	if u.ending == joined {
		return st.waitError("the events of earlier leases", err)
	}
	return st.waitError("an event on bytes "+u.g.shape.String(), err)
}

// settleFinishedLocked is settleLocked for the leases whose events have ended. It goes
// by the newest few, as polling them all at each acquire would make a chain quadratic.
func (st *state) settleFinishedLocked(leases []*record) {
	if !slices.ContainsFunc(leases, unsettled) {
		return
	}
	var finished []*record
	_ = st.unlocked(func() error {
		const patience = 4
		for i, running := len(leases)-1, 0; i >= 0 && running < patience; i-- {
			if _, ok := leases[i].poll(); ok {
				finished = append(finished, leases[i])
			} else {
				running++
			}
		}
		return nil
	})
	for _, u := range ancestry(finished) {
		_ = st.settleOneLocked(context.Background(), u, false) // only a wait can fail
	}
}

// settleReplicaLocked settles r's pending leases, if they have all finished.
func (st *state) settleReplicaLocked(r *replica) {
	for before := -1; r.pending != nil && r.pending.count != before; {
		before = r.pending.count
		st.settleFinishedLocked(r.pending.newest(maxEvents))
	}
}

func (st *state) settleOneLocked(ctx context.Context, u *record, block bool) error {
	if u.settled || slices.ContainsFunc(u.after, unsettled) {
		return nil
	}
	var o outcome
	finished := true
	err := st.unlocked(func() (err error) {
		if block {
			o, err = u.wait(ctx)
		} else {
			o, finished = u.poll()
		}
		if finished && err == nil && u.ending != joined {
			u.g.mem.checkLost()
			u.blameSet(&o)
		}
		return err
	})
	if err != nil {
		return st.eventError(u, err)
	}
	if finished && !u.settled {
		st.removePendingLocked(u, o)
	}
	return nil
}

func (st *state) removePendingLocked(u *record, o outcome) {
	p, k := st.pending, u.marker
	u.settled, u.marker = true, nil
	if u.ending != joined && (o.ready != nil || o.done != nil) {
		p.failures++
	}
	if p.all.noteSettled() {
		st.pending = nil
	}
	if u.ending == joined {
		u.after = nil
		return
	}
	if !u.certain {
		p.uncertain--
		u.g.replica.addUncertainLocked(-1)
	}
	if k.leases.noteSettled() {
		p.unindex(k)
	}
	r := u.g.replica
	if u.writes() {
		r.pending.writes--
	}
	if r.pending.noteSettled() {
		r.pending = nil
	}
	if r.memory.stalled.Load() {
		r.memory.stalled.Store(false)
	}
	st.applyLocked(u, o)
	r.reportWorthLocked()
}

// ancestry returns the unsettled records among and before leases, oldest first.
func ancestry(leases []*record) (all []*record) {
	add := func(leases []*record) {
		for _, u := range leases {
			if !u.settled && !u.seen {
				u.seen = true
				all = append(all, u)
			}
		}
	}
	add(leases)
	for i := 0; i < len(all); i++ {
		add(all[i].after)
	}
	for _, u := range all {
		u.seen = false
	}
	slices.SortFunc(all, oldestFirst)
	return all
}

// boundPendingLocked sweeps the pending leases whenever their number has doubled. That keeps
// memory flat at a constant cost for each.
func (st *state) boundPendingLocked() {
	if p := st.pending; p.all.count >= p.sweepAt {
		st.sweepPendingLocked()
	}
}

// sweepPendingLocked settles the pending leases that have finished. It unlocks st.mu meanwhile.
func (st *state) sweepPendingLocked() {
	p := st.pending
	if p == nil {
		return
	}
	p.sweepAt = 2*p.all.count + 1 // keeps others out while the lock is dropped
	for _, u := range slices.Clone(p.all.records) {
		_ = st.settleOneLocked(context.Background(), u, false) // only a wait can fail
	}
	p.sweepAt = 2*p.all.count + 32
}
