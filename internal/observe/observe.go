// Package observe has the facts that the engine and runtimes report, and that package inspect shows.
package observe

import (
	"time"

	"github.com/residency/residency/region"
)

var started = time.Now()

// Now reads only the monotonic clock, at half the cost of time.Now.
func Now() time.Duration { return time.Since(started) }

// TimeOf converts a reading of Now.
func TimeOf(now time.Duration) time.Time { return started.Add(now) }

// A MemoryID tells memories apart, as their names need not.
type MemoryID struct {
	Serial uint64 // rises in the order of Attach, from the host; zero for no memory
	Name   string
}

// A Span is a fact about some bytes of a buffer in one memory. Spans of
// different kinds overlap.
type Span struct {
	Memory MemoryID // zero for Lost
	Bytes  region.Range
	Kind   SpanKind
}

// A SpanKind is what a Span says.
type SpanKind uint8

// A strided lease or a packed replica is given by its bounds.
const (
	Allocated   SpanKind = iota // a replica, other than the home
	Valid                       // current here, and not dirty
	Dirty                       // current here, and not in the buffer's home
	ReadLeased                  // under a read lease, or a command that follows one
	WriteLeased                 // likewise for a write
	Lost
)

// A Record is something that took time.
type Record struct {
	Kind     RecordKind
	Memory   MemoryID // where it happened; for a copy, the destination
	From     MemoryID // the source of a copy; zero for a fill with zeros
	Name     string   // the buffer's label or id, or the kernel's name
	Bytes    int64
	Start    time.Time
	Duration time.Duration
	Err      error
	Runtime  any // the *task.Runtime that launched a kernel
}

// A RecordKind is what a Record tells of.
type RecordKind uint8

// An eviction includes its write-back, which also has a Copy record.
const (
	Copy RecordKind = iota
	Eviction
	Kernel
	CopyWait  // something waited for the bytes of a lease, or for a write-back that makes room
	EventWait // or for the events of earlier leases
)
