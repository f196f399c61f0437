// Package room keeps one memory within its budget.
//
// Everything that takes bytes of the budget calls [Room.Reserve] with a [Demand]. If the bytes
// are free, Reserve takes them. Otherwise it returns the victims whose eviction would free them, or
// a [Shortage] that says why there are none. It evicts nothing itself, and knows no buffer: it
// sees replicas through [Replica]. victims.go has the rule that chooses among them, and keep.go what
// it tries first.
//
// A replica is in one of four states here:
//
//	listed  it has memory that eviction must leave alone: it is held or adopted, or its block has gone to an heir
//	ranked  it is listed, and the policy may choose it
//	unsaved it is listed, and its write-back has failed; see unsaved.go
//	absent  before Add or Adopt, and after Remove
//
// Room.mu guards the list and the ranking. A caller may hold the lock of a replica's buffer, so
// the room never holds its own while it calls a method that takes that one. The queue, the passers,
// the share and the pool have their own locks.
package room

import (
	"context"
	"log/slog"
	"sync"
	"sync/atomic"

	"github.com/residency/residency/device"
	"github.com/residency/residency/evict"
	"github.com/residency/residency/internal/alloc"
	"github.com/residency/residency/internal/engine/ledger"
	"github.com/residency/residency/internal/engine/queue"
	"github.com/residency/residency/internal/engine/ranking"
	"github.com/residency/residency/internal/signal"
)

// A Config describes a room.
type Config struct {
	Owner   any // for the caller to find its memory by
	Name    string
	Info    device.Info
	Pool    *alloc.Pool
	Policy  evict.Policy
	Tickets *queue.Tickets
	Ledger  *ledger.Ledger
	Log     *slog.Logger
	// Staging may take part of the budget, and gives way to an exact demand.
	Staging interface {
		Reserved() int64
		Shed(context.Context) error
	}
	// Hits passes on the acquires that have been counted with no lock. It is called under the
	// room's lock, before anything that depends on the order of uses.
	Hits func(Uses)
	// Settle gives effect to the pending leases of a replica, if their events have ended.
	Settle func(Replica)
}

// A Room is the budget of one memory, and the replicas in it.
type Room struct {
	Config         // immutable
	share   *Share // immutable once the memory is attached; nil unless processes share the budget
	queue   queue.Room
	passing passing

	reserved  atomic.Int64 // bytes that ForBytes has taken
	held      atomic.Int64 // bytes in held and adopted replicas
	holding   atomic.Int32 // the number of those replicas
	crowded   atomic.Bool  // other programs left less than the budget, when last measured
	stalled   atomic.Bool  // see SetStalled
	hasTables atomic.Bool
	// These count the calls of Remove and Free. Between the two, a search sees a block neither as a
	// victim nor as free.
	removed, freed atomic.Uint64

	mu sync.Mutex
	// Guarded by mu.
	ranking  ranking.List[Replica]
	unsaved  unsavedList
	tables   []Replica
	changing int    // allocations and evictions under way
	changes  uint64 // rises each time that bytes are taken or freed, or can be evicted again
	lent     int    // blocks that users have, outside any replica
	returned signal.Signal
	adopted  map[device.Mem][]*Adoption
}

// New returns a room with no replicas.
func New(c Config) *Room { return &Room{Config: c, ranking: ranking.New[Replica](c.Policy)} }

// lock locks the room, and tells the policy of the hits since it last heard.
func (r *Room) lock() {
	r.mu.Lock()
	r.Hits(Uses{r})
}

// Collect tells the policy and the statistics of the latest hits.
func (r *Room) Collect() {
	r.lock()
	r.mu.Unlock()
}

// Aligned rounds n up to the memory's alignment.
func (r *Room) Aligned(n int64) int64 { return (n + r.Info.Align - 1) &^ (r.Info.Align - 1) }

// BeginChange announces an allocation or an eviction. Until EndChange, a search sees its bytes
// neither as free nor as a replica, and so must not conclude that a demand can never fit.
func (r *Room) BeginChange() (changes uint64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.changing++
	return r.changes
}

// EndChange wakes the first in the queue, unless that is self, which may be nil.
func (r *Room) EndChange(self *Asker, changed bool) {
	r.mu.Lock()
	r.changing--
	if changed {
		r.changes++
	}
	r.mu.Unlock()
	r.WakeFirst(self)
	if changed {
		r.wakeSmallest(self)
	}
}

// Grew follows a change that has freed room at once.
func (r *Room) Grew() {
	r.Eased(nil)
	r.BeginChange()
	r.EndChange(nil, true)
}

// Refund gives back bytes that ForBytes took.
func (r *Room) Refund(n int64) {
	if n > 0 {
		r.BeginChange()
		r.reserved.Add(-n)
		r.Unreserve(n)
		r.EndChange(nil, true)
	}
}

// Unreserve gives back bytes that ForStaging took.
func (r *Room) Unreserve(n int64) {
	_ = r.Pool.Unreserve(n) // fails only for more than was reserved
	r.Grew()
}

// FreeBlock frees a block that no replica has.
func (r *Room) FreeBlock(b alloc.Block) { r.warnOfFree(b.Free()) }

func (r *Room) warnOfFree(err error) {
	if err != nil {
		r.Log.Warn("freeing device memory failed", "memory", r.Name, "error", err)
	}
}

// Lend counts n more blocks that users have.
func (r *Room) Lend(n int) {
	defer r.queue.WakeAll() // some may fit now, or never
	r.mu.Lock()
	defer r.mu.Unlock()
	r.lent += n
	r.changes++
	r.returned.Fire()
}

// AwaitLent waits until users have freed all their blocks, and those are no longer in use.
func (r *Room) AwaitLent(ctx context.Context) (err error) {
	r.mu.Lock()
	for r.lent > 0 && err == nil {
		err = r.returned.Wait(ctx, &r.mu)
	}
	r.mu.Unlock()
	if err == nil && r.Pool.Trim(ctx) != nil { // Trim waits for their events; its other errors do not matter here
		return ctx.Err()
	}
	return err
}
