// Package ledger keeps the running totals of one memory, for each label of its
// buffers. All of it is safe for concurrent use.
package ledger

import (
	"sync"
	"sync/atomic"
)

// A Counter is one of the totals in an Account.
type Counter uint8

// Times are in nanoseconds, and each follows the count that it belongs to.
const (
	Acquires Counter = iota // hits and misses
	Undone                  // hits of sets that then backed out
	Misses
	Evictions
	Waits
	WaitTime
	Uploaded
	UploadTime
	Downloaded
	DownloadTime
	Local
	LocalTime
	Peer
	PeerTime
	Filled
	FillTime
	CopyWaits
	CopyWaitTime
	EventWaits
	EventWaitTime
	PrefetchesUsed
	PrefetchesWasted
	numCounters
)

// An Account is the totals of one label.
type Account struct {
	totals            [numCounters]atomic.Int64
	hits, bytes, peak atomic.Int64
}

// Add adds n to a total.
func (a *Account) Add(c Counter, n int64) { a.totals[c].Add(n) }

// AddTimed adds n to a total, and nanos to the time that follows it.
func (a *Account) AddTimed(c Counter, n, nanos int64) {
	a.Add(c, n)
	a.Add(c+1, nanos)
}

// Get returns a total.
func (a *Account) Get(c Counter) int64 { return a.totals[c].Load() }

// Hits returns the acquires that were no miss. A miss is counted before its acquire,
// so the difference can dip for a moment; the result never does.
func (a *Account) Hits() int64 { return raise(&a.hits, a.Get(Acquires)-a.Get(Misses)-a.Get(Undone)) }

// Grow changes the bytes in the label's replicas.
func (a *Account) Grow(n int64) { raise(&a.peak, a.bytes.Add(n)) }

// Bytes returns the bytes in the label's replicas, and the most that they have been.
func (a *Account) Bytes() (now, peak int64) {
	now = a.bytes.Load()
	return now, max(now, a.peak.Load())
}

func raise(highest *atomic.Int64, n int64) int64 {
	for {
		if old := highest.Load(); old >= n || highest.CompareAndSwap(old, n) {
			return max(old, n)
		}
	}
}

// maxLabels keeps a program that labels each buffer anew from growing for ever.
const maxLabels = 1024

// A Ledger is the accounts of one memory. The zero Ledger is ready.
type Ledger struct {
	rest     Account  // of no label, and of those past maxLabels
	labelled sync.Map // string to *Account
	labels   atomic.Int64
}

// Of returns the account of a label.
func (l *Ledger) Of(label string) *Account {
	if label == "" {
		return &l.rest
	}
	a, ok := l.labelled.Load(label)
	if !ok {
		if l.labels.Add(1) > maxLabels {
			l.labels.Add(-1)
			return &l.rest
		}
		if a, ok = l.labelled.LoadOrStore(label, new(Account)); ok {
			l.labels.Add(-1)
		}
	}
	return a.(*Account)
}

// All yields the accounts, with their labels.
func (l *Ledger) All(yield func(string, *Account) bool) {
	if yield("", &l.rest) {
		l.labelled.Range(func(label, a any) bool { return yield(label.(string), a.(*Account)) })
	}
}
