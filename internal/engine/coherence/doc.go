// Package coherence knows where each byte of a buffer is valid, and who may use it.
//
// A [State] keeps three facts about one buffer apart: where bytes are allocated (replicas), where
// they are valid (State.valid), and who uses them (grants, pending leases and moves). Its rules:
//
//   - Every byte is valid in some replica, or is zeros, or is lost.
//   - No copy or write is recorded before it has succeeded, so a failure has nothing to undo.
//   - A grant is open to hits only while its bytes are in place, and no lease could conflict with it.
//
// State.mu guards all of that. Each exported method takes the lock, makes one step, and gives the
// lock back. None waits, polls an event or calls a driver. A step that cannot go on returns what
// it needs: an [Obstacle] to wait for, a [Lack] of room, or a [Batch] of copies. Package engine
// sees to that, and asks again. A function whose name ends in Locked needs the lock, and keeps it.
//
// A [Request] takes the locks of all its buffers, by ascending id. Under them this package calls
// a room, a buffer's guard or store, and Domain.MapHome, none of which calls back.
//
// The states of a grant are in grant.go, of a replica in replica.go, of a lease that has ended in
// record.go, and of an eviction in eviction.go. Hits take no lock: see hit.go.
package coherence
