package tracker

import (
	"time"

	"github.com/residency/residency/internal/engine/fault"
	"github.com/residency/residency/internal/engine/ledger"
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

// Usage says where a memory's budget is, in bytes. The parts add up to Budget. Its fields are:
//
//	Budget  int64
//	Leased  int64 // whole replicas that have a lease, or a command still running
//	Held    int64 // held and adopted ranges
//	Locked  int64 // blocks from Alloc, and pinned buffers that the driver mirrors
//	Staging int64 // staging that the driver mirrors
//	Idle    int64 // replicas that can be evicted
//	Cached  int64 // freed, and kept for reuse
//	Others  int64 // of a shared budget, what this process has not taken
//	Free    int64
type Usage = fault.Usage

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
	for _, account := range m.core().Accounts {
		s.add(account)
		s.addStalls(account)
	}
	s.Usage, s.Stranded, s.Peak = m.core().Usage()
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
	all := map[string]LabelStats{}
	for label, account := range m.core().Accounts {
		var s LabelStats
		s.Bytes, s.Peak = account.Bytes()
		s.add(account)
		if s != (LabelStats{}) {
			all[label] = s
		}
	}
	return all
}
