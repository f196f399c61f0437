package coherence

import (
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/alloc"
	"github.com/residency/residency/internal/box"
	"github.com/residency/residency/internal/disk"
	"github.com/residency/residency/internal/engine/fault"
	"github.com/residency/residency/internal/engine/queue"
	"github.com/residency/residency/internal/engine/room"
	"github.com/residency/residency/internal/engine/validity"
	"github.com/residency/residency/internal/signal"
	"github.com/residency/residency/region"
)

// A State is everything known about a buffer that has been used.
type State struct {
	table atomic.Pointer[table] // written under mu
	Life  Lifetime
	buf   *Buffer // immutable

	// mu guards the rest, and the buffer's replicas, grants, records and moves.
	mu sync.Mutex

	home    Replica                // the host slice, or the buffer's place on disk or on a device
	devices onDevice               // where else bytes are allocated: the head of a list
	valid   validity.Map[*Replica] // where they are valid

	// Who uses them.
	grants  box.Index[*Grant]
	writers box.Index[*Grant] // those that have served a write
	pending *pendingSet
	moves   box.Index[*move]

	// changes fires for a grant's leases, a waiter, a replica, a move, or the state
	// itself when copies resume.
	changes signal.Set
	serial  uint64 // the latest of a replica, grant, move or pending lease

	*rare // all zero, and shared, until rareLocked
}

// rare is the part of a state that few buffers need.
type rare struct {
	waiters    *queue.Bytes
	held       box.Index[*Replica] // those that are held or adopted
	awaited    int                 // replicas that a demand for room waits on
	busyGrants int                 // allowance for the grants that the last sweep kept
	retained   box.Index[*retention]
	doomed     box.Index[*retention] // bytes that a queued task will replace or give up
	promises   []*Promise            // one for each replica that is promised
	priority   int
	tears      map[*Replica]*tear
	tables     []*Replica // in every memory
	keptRows   []*Grant   // the listed grants of rows, oldest first

	merging

	pinned       map[*Memory]device.Pinned
	copiesPaused bool // the host bytes are being pinned or unpinned

	store     disk.Store     // of a buffer whose home is the disk; immutable
	damage    *validity.Loss // why bytes were last withdrawn from the store; a new value each time
	charged   rangeSet       // the pages of an owned buffer that the host's budget is charged for
	homeEnded bool           // so no page is charged any more

	shadow *shadow            // in debug mode
	misuse *fault.MisuseError // not yet reported
}

// nothingRare is never written.
var nothingRare rare

// rareLocked returns st.rare, for writing.
func (st *State) rareLocked() *rare {
	if st.rare == &nothingRare {
		st.rare = new(rare)
	}
	return st.rare
}

func (st *State) nextSerialLocked() uint64 {
	st.serial++
	return st.serial
}

func newState(b *Buffer) *State {
	st := &State{buf: b, rare: &nothingRare}
	m := b.Home()
	st.home = Replica{st: st, memory: m, count: m.Ledger.Of(b.Label), shape: region.Contiguous(b.all()), phase: live}
	all := validity.Only(&st.home)
	if b.Owned {
		all = validity.Zeros[*Replica]()
	}
	st.valid = validity.New(b.Size(), all)
	return st
}

// Buffer returns the buffer whose state this is.
func (st *State) Buffer() *Buffer { return st.buf }

// Store returns the home of a buffer that is OnDisk.
func (st *State) Store() disk.Store { return st.store }

// WrapStore replaces that home, while no call uses it. Tests make disks fail so.
func (st *State) WrapStore(wrap func(disk.Store) disk.Store) { st.store = wrap(st.store) }

// usable reports why st can serve no new lease on m. Teardowns announce
// themselves before they take st.mu, so under it the answer is final.
func (st *State) usable(m *Memory) error {
	if st.Life.Ending() {
		return st.buf.Closed()
	}
	if home := st.buf.Device; home != nil && home.Memory.lost.Load() != nil {
		return home.Memory.Usable()
	}
	return m.Usable()
}

// An Obstacle is what a step has to wait for. It has either a channel or leases.
type Obstacle struct {
	State   *State
	What    string        // for an error
	Changed chan struct{} // is closed when another try makes sense
	Pending []*Record     // leases that have to settle
}

// ALease is the What of a wait for a lease that has not ended.
const ALease = "a lease"

// untilLocked returns the obstacle that ends when subject fires.
func (st *State) untilLocked(subject any, what string) *Obstacle {
	assertLocked(&st.mu)
	return &Obstacle{State: st, What: what, Changed: st.changes.Fired(subject)}
}

// behindLocked returns the obstacle that ends when leases have settled.
func (st *State) behindLocked(leases []*Record) *Obstacle {
	return &Obstacle{State: st, Pending: slices.Clone(leases)}
}

// WaitError returns the error for a wait for something of st's buffer.
func (st *State) WaitError(what string, err error) *fault.WaitError {
	return &fault.WaitError{For: fmt.Sprintf("%s of buffer %q", what, st.buf), Err: err}
}

// A Lack is room that a step needs before it can go on. The demand's Then hands the room over.
type Lack struct {
	room.Demand
	Memory   *Memory
	Optional bool  // the step has another way, if there is no room
	Cause    error // unless it is nil, the step's error if there is no room
	// Mover, unless it is nil, is to move into the block, in place of a Then.
	Mover *alloc.Move
	// Outdated, unless it is nil, reports whether the step needs less by now.
	Outdated func() bool
}

func (*Lack) Error() string { return fault.ErrOutOfMemory.Error() }

// A rangeSet is some offsets, as ranges that merge where they touch.
type rangeSet struct{ *region.Map[struct{}] }

func newRangeSet() rangeSet {
	return rangeSet{region.NewMap(func(_, _ struct{}) bool { return true })}
}

func (s rangeSet) add(shape region.Shape) {
	for run := range shape.Runs() {
		s.Set(run, struct{}{})
	}
}
