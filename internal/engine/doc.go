// Package engine runs the calls of package tracker: everything that waits, polls an event or calls a
// driver. Packages task, share and inspect use it directly for what tracker does not export.
//
// The facts are kept elsewhere. Package coherence knows each buffer, package room each budget, and
// package copier makes copies. Their steps never wait for one another. They return what they need,
// and a loop here sees to it and asks again. Each loop calls only those below it:
//
//	request.take  miss.go     attempts a request until it is granted; waits for leases and for room
//	reserve       reserve.go  takes room, and evicts the victims that the room names
//	evictAll      evict.go    empties replicas
//	fetch         fetch.go    brings bytes
//	reserveNow    reserve.go  takes the room that a copy needs, from victims that need none
//	advance       evict.go    steps evictions, until they have ended or need such room
//	meet          fetch.go    plans and runs copies, until they are done or need such room
//	await         wait.go     waits for one obstacle, which may mean settling leases (settle.go)
//
// Tracker.mu guards the list of memories, the count of teardowns and the late prefetches. The
// registry, the settler and the debugger each have a lock of their own. None of these is held
// during a call of coherence or room, a wait or a call of a driver.
package engine

import (
	"github.com/residency/residency/internal/engine/coherence"
)

// These are the types of package coherence that the callers of the engine see.
type (
	// An Access is tracker.Access.
	Access = coherence.Access
	// A Handle is a tracker.Buffer, or the handle of a view.
	Handle = coherence.Handle
	// A Buffer is a registration.
	Buffer = coherence.Buffer
	// A Lease is tracker.Lease.
	Lease = coherence.Lease
	// A Hold is tracker.Hold.
	Hold = coherence.Hold
)
