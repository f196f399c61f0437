package coherence

import (
	"cmp"
	"slices"
)

// This file has the steps of settling. The engine asks which pending leases to look at, looks at
// their events with no lock, and hands in the outcomes.

// Due reports whether u is pending, and all the leases before it have settled.
func (st *State) Due(u *Record) bool {
	st.mu.Lock()
	defer st.mu.Unlock()
	return u.dueLocked()
}

func (u *Record) dueLocked() bool { return !u.settled && !slices.ContainsFunc(u.after, unsettled) }

// Settle gives u its effect, if it is still Due.
func (st *State) Settle(u *Record, o Outcome) {
	st.mu.Lock()
	defer st.mu.Unlock()
	if u.dueLocked() {
		st.removePendingLocked(u, o)
	}
}

// AnyPending reports whether any of leases has not settled.
func (st *State) AnyPending(leases []*Record) bool {
	if len(leases) == 0 {
		return false
	}
	st.mu.Lock()
	defer st.mu.Unlock()
	return slices.ContainsFunc(leases, unsettled)
}

// Earlier returns the leases that u has to follow. Some may have settled.
func (st *State) Earlier(u *Record) []*Record {
	st.mu.Lock()
	defer st.mu.Unlock()
	return u.after
}

// Ancestry returns the pending records among and before leases, oldest first.
func (st *State) Ancestry(leases []*Record) (all []*Record) {
	st.mu.Lock()
	defer st.mu.Unlock()
	add := func(leases []*Record) {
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

// Newest returns the last few of r's pending leases, and how many it has.
func (r *Replica) Newest() (leases []*Record, pending int) {
	r.st.mu.Lock()
	defer r.st.mu.Unlock()
	if l := r.pending; l != nil {
		return slices.Clone(l.records[max(0, len(l.records)-maxEvents):]), l.count
	}
	return nil, 0
}

// A Sweep goes through the leases that are pending on a buffer when it starts, oldest first.
type Sweep struct {
	State      *State
	next, last uint64 // serials; last is zero until it has started
}

// Next returns the next lease that is still pending, and whether it is Due. It returns nil at the end.
func (s *Sweep) Next() (u *Record, due bool) {
	st := s.State
	st.mu.Lock()
	defer st.mu.Unlock()
	if st.pending == nil {
		return nil, false
	}
	s.last = cmp.Or(s.last, st.serial)
	records := st.pending.all.records
	i, _ := slices.BinarySearchFunc(records, s.next, func(u *Record, serial uint64) int { return cmp.Compare(u.serial, serial) })
	for _, u := range records[i:] {
		if !u.settled && u.serial <= s.last {
			s.next = u.serial + 1
			return u, u.dueLocked()
		}
	}
	return nil, false
}

// Chores are what the caller owes a buffer that has got another pending lease.
type Chores struct {
	Watch Watch // unless it is zero, see that the buffer's leases settle with no further call
	// Sweep asks to settle all that have finished, and to call Swept. It is set whenever their
	// number has doubled, which keeps memory flat at a constant cost for each.
	Sweep bool
}

// A Watch is a buffer that has pending leases.
type Watch struct {
	State   *State
	pending *pendingSet
}

// minSweep is the number of pending leases that is cheaper to keep than to poll.
const minSweep = 32

func (st *State) choresLocked() (c Chores) {
	p := st.pending
	if !p.watched {
		p.watched, c.Watch = true, Watch{st, p}
	}
	if p.all.count >= p.sweepAt {
		c.Sweep, p.sweepAt = true, 2*p.all.count // keeps others from sweeping meanwhile
	}
	return c
}

// Swept follows a sweep.
func (st *State) Swept() {
	st.mu.Lock()
	defer st.mu.Unlock()
	if p := st.pending; p != nil {
		p.sweepAt = 2*p.all.count + minSweep
	}
}

// Over reports whether the buffer has been without a pending lease since w was made.
func (w Watch) Over() bool {
	w.State.mu.Lock()
	defer w.State.mu.Unlock()
	return w.State.pending != w.pending
}
