package tracker

import (
	"cmp"
	"slices"
	"time"

	"github.com/residency/residency/tracker/internal/ledger"
)

// Counts are running totals. They never fall.
type Counts struct {
	Hits      int64 // accesses that needed no allocation and no copy
	Misses    int64 // other accesses; one that fails counts as neither
	Evictions int64 // replicas evicted for room

	Waits    int64 // acquires that waited for a lease to end or for their turn, not for an event
	WaitTime time.Duration

	// Bytes that were copied.
	Uploaded   int64 // from the host
	Downloaded int64 // to the host
	Local      int64 // within the device
	Peer       int64 // straight from another device
	Filled     int64 // with zeros, instead of being uploaded

	// The time that those copies took. Copies that overlap each count in full.
	UploadTime, DownloadTime, LocalTime, PeerTime time.Duration
}

func (s *Counts) add(a *ledger.Account) {
	count := func(c ledger.Counter, n *int64, took *time.Duration) {
		if *n += a.Get(c); took != nil {
			*took += time.Duration(a.Get(c + 1))
		}
	}
	s.Hits += a.Hits()
	count(ledger.Misses, &s.Misses, nil)
	count(ledger.Evictions, &s.Evictions, nil)
	count(ledger.Waits, &s.Waits, &s.WaitTime)
	count(ledger.Uploaded, &s.Uploaded, &s.UploadTime)
	count(ledger.Downloaded, &s.Downloaded, &s.DownloadTime)
	count(ledger.Local, &s.Local, &s.LocalTime)
	count(ledger.Peer, &s.Peer, &s.PeerTime)
	count(ledger.Filled, &s.Filled, nil)
}

func (s *Stats) addStalls(a *ledger.Account) {
	s.CopyWaits += a.Get(ledger.CopyWaits)
	s.CopyWaitTime += time.Duration(a.Get(ledger.CopyWaitTime))
	s.EventWaits += a.Get(ledger.EventWaits)
	s.EventWaitTime += time.Duration(a.Get(ledger.EventWaitTime))
	s.PrefetchesUsed += a.Get(ledger.PrefetchesUsed)
	s.PrefetchesWasted += a.Get(ledger.PrefetchesWasted)
}

// Usage says where a memory's budget is, in bytes. The parts add up to Budget.
type Usage struct {
	Budget  int64
	Leased  int64 // whole replicas that have a lease, or a command still running
	Held    int64 // held and adopted ranges
	Locked  int64 // blocks from Alloc, and pinned buffers that the driver mirrors
	Staging int64 // staging that the driver mirrors
	Idle    int64 // replicas that can be evicted
	Cached  int64 // freed, and kept for reuse
	Others  int64 // of a shared budget, what this process has not taken
	Free    int64
}

// Stats is a snapshot of one memory. Its figures are read one after another, so
// they agree exactly only when nothing is going on.
type Stats struct {
	Usage
	// Stranded is the part of Cached that Trim cannot return, since it shares driver
	// allocations with bytes in use. Requests can have it, or evict to free it.
	Stranded int64
	Peak     int64 // the most bytes ever taken from the driver
	Counts

	// The rest are running totals that tell how well copies overlap other work.

	// Stalls: waits for a copy, and waits for the event of an earlier lease, such as one
	// on a replica that is being evicted. An acquire can stall, and so can whatever waits
	// for the Events of an Async lease. Stalls that overlap each count in full.
	CopyWaits, EventWaits       int64
	CopyWaitTime, EventWaitTime time.Duration

	// Replicas that a Prefetch allocated or copied to. Used ones were then acquired, and
	// wasted ones were freed first.
	PrefetchesUsed, PrefetchesWasted int64
}

// Stats returns m's figures. It calls no driver, and takes time in proportion to
// the number of replicas. See HostBudget and Tracker.Disk for what they mean on the host
// and the disk.
func (m *Memory) Stats() (s Stats) {
	if m == nil {
		return s
	}
	m.mu.Lock()
	m.collectLocked()
	for _, c := range m.ledger.All {
		s.add(c)
		s.addStalls(c)
	}
	m.mu.Unlock()
	switch {
	case m.t == nil:
	case m.isDisk():
		s.Usage = m.t.spillUsage()
	default:
		s.Usage = m.usage(nil)
		p := m.pool.Stats()
		s.Stranded, s.Peak = min(p.Stranded, s.Cached), p.Peak
	}
	if m.member != nil {
		_, s.Peak = m.member.split()
	}
	return s
}

// LabelStats is the part that the buffers with one label have in a memory's Stats.
type LabelStats struct {
	Bytes int64 // of the budget, in their replicas
	Peak  int64 // the most that Bytes has been
	Counts
}

// LabelStats returns m's figures by label. The empty label has the buffers with no
// label, and those whose label came after the first 1024 that m saw.
func (m *Memory) LabelStats() map[string]LabelStats {
	if m == nil {
		return nil
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.collectLocked()
	all := map[string]LabelStats{}
	for label, c := range m.ledger.All {
		var s LabelStats
		s.Bytes, s.Peak = c.Bytes()
		if s.add(c); s != (LabelStats{}) {
			all[label] = s
		}
	}
	return all
}

// usage returns where m's budget is. Unless inUse is nil, it also adds to it, by buffer
// name, the bytes that cannot be evicted.
func (m *Memory) usage(inUse map[string]int64) Usage {
	p := m.pool.Stats()
	u := Usage{
		Budget: p.Budget, Held: m.held.Load(), Staging: m.link.Reserved(),
		Cached: p.Cached, Free: max(0, p.Budget-p.Allocated),
	}
	u.Locked = max(0, p.Fixed+m.reserved.Load()-u.Held)
	if m.isHost() {
		u.Staging = m.staging.Load()
		u.Locked = max(0, u.Locked-u.Staging)
	}
	u.Others, _ = m.member.split()
	for _, r := range m.allReplicas() {
		r.st.mu.Lock()
		busy := r.leasedLocked() || r.pending != nil
		switch {
		case r.holds != nil:
		case busy:
			u.Leased += r.cost()
		default:
			u.Idle += r.cost()
		}
		if inUse != nil && (busy || r.holds != nil) {
			inUse[r.st.buf.name()] += r.cost()
		}
		r.st.mu.Unlock()
	}
	return u
}

// outOfMemory explains why asked bytes do not fit. The caller holds no lock.
func (m *Memory) outOfMemory(asked int64, driver error) *OutOfMemoryError {
	const maxHolders = 5
	inUse := map[string]int64{}
	e := &OutOfMemoryError{Device: m.name, Asked: asked, MaxAlloc: m.info.MaxAlloc, Usage: m.usage(inUse), Err: driver}
	for label, bytes := range inUse {
		e.Holders = append(e.Holders, Holder{label, bytes})
	}
	slices.SortFunc(e.Holders, func(a, b Holder) int {
		return cmp.Or(cmp.Compare(b.Bytes, a.Bytes), cmp.Compare(a.Label, b.Label))
	})
	e.Holders = slices.Clone(e.Holders[:min(len(e.Holders), maxHolders)])
	return e
}
