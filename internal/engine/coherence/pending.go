package coherence

import (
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
	readers       map[*Grant]*marker // those in reads
	recent        []joinedQuery
	watched       bool // a Watch has been made for it
}

// A marker is the pending leases that have one shape: one write, or the reads of a grant.
type marker struct {
	g       *Grant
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
	records []*Record
	count   int // unsettled

	writes, uncertain int32 // of those; counted only for a replica
}

func (l *leaseList) add(u *Record) { l.records, l.count = append(l.records, u), l.count+1 }

// noteSettled reports whether none is left.
func (l *leaseList) noteSettled() bool {
	for l.count--; len(l.records) > 0 && l.records[0].settled; {
		l.records[0], l.records = nil, l.records[1:]
	}
	if len(l.records) > 2*l.count+8 {
		l.records = slices.DeleteFunc(l.records, func(u *Record) bool { return u.settled })
	}
	return l.count == 0
}

// awaitsWriteLocked reports whether a pending lease writes a byte of s.
func (st *State) awaitsWriteLocked(s region.Shape) bool {
	return st.pending != nil && st.pending.writes.Any(s)
}

func (st *State) awaitsReadLocked(s region.Shape) bool {
	return st.pending != nil && st.pending.reads.Any(s)
}

// pendingWritesLocked returns the pending writes of s, or later ones that cover them.
func (st *State) pendingWritesLocked(s region.Shape) (all []*Record) {
	if st.pending != nil {
		for k := range st.pending.writes.Overlapping(s) {
			all = append(all, k.leases.records...)
		}
	}
	return all
}

// addPendingLocked makes u pending.
func (st *State) addPendingLocked(u *Record) {
	g, r := u.g, u.g.replica
	if st.pending == nil {
		st.pending = &pendingSet{sweepAt: minSweep}
	}
	if r.pending == nil {
		r.pending = new(leaseList)
	}
	p := st.pending
	u.serial, u.seq, u.ended = st.nextSerialLocked(), g.mem.pendingSeq.Add(1), true
	u.certain = certain.All(u.Done) && certain.All(u.Ready...) && !slices.ContainsFunc(u.after, inDoubt)
	if !u.certain {
		p.uncertain++
		r.addUncertainLocked(1)
	}
	p.all.add(u)
	r.pending.add(u)
	g.useSeatsLocked(1)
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
	index.Add(k)
	if !u.writes() {
		if p.readers == nil {
			p.readers = map[*Grant]*marker{}
		}
		p.readers[g] = k
	}
	r.reportWorthLocked()
	st.leaseEndedLocked(g)
}

// removePendingLocked settles u.
func (st *State) removePendingLocked(u *Record, o Outcome) {
	p, k := st.pending, u.marker
	u.settled, u.marker = true, nil
	if p.all.noteSettled() {
		st.pending = nil
	}
	if u.joined {
		u.after = nil
		return
	}
	if o.Ready != nil || o.Done != nil {
		p.failures++
	}
	r := u.g.replica
	if !u.certain {
		p.uncertain--
		r.addUncertainLocked(-1)
	}
	if k.leases.noteSettled() {
		p.unindex(k)
	}
	if u.writes() {
		r.pending.writes--
	}
	if r.pending.noteSettled() {
		r.pending = nil
	}
	if r.storage != nil {
		r.memory.Room.SetStalled(false)
	}
	st.applyLocked(u, o)
	u.g.useSeatsLocked(-1)
	r.reportWorthLocked()
}
