package tracker

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/box"
	"github.com/residency/residency/internal/disk"
	"github.com/residency/residency/internal/signal"
	"github.com/residency/residency/region"
	"github.com/residency/residency/tracker/internal/queue"
	"github.com/residency/residency/tracker/internal/validity"
)

// A state is everything known about a buffer that has been used. It keeps three
// facts apart: where bytes are allocated, where they are valid, and who uses them.
type state struct {
	table atomic.Pointer[table] // written under mu
	life  lifetime

	buf *buffer // immutable

	// mu guards the rest, and the buffer's replicas, grants, records and moves.
	mu sync.Mutex

	home    replica                // the host slice, or the buffer's place on disk
	devices onDevice               // where else bytes are allocated: the head of a list
	valid   validity.Map[*replica] // where they are valid

	// Who uses them.
	grants  box.Index[*grant]
	writers box.Index[*grant] // those that have served a write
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
	held       box.Index[*replica] // those that are held or adopted
	awaited    int                 // replicas that a request for room waits on
	busyGrants int                 // allowance for the grants that the last sweep kept

	covered    []coveredReplica
	dropsDue   int // how many of them to look at next
	compacting bool
	compactAt  int64 // the bytes on a device at which to compact again, after a try that fell short

	pinned       map[*Memory]device.Pinned
	copiesPaused bool // the host bytes are being pinned or unpinned

	retained box.Index[*retention]
	promises []*promise // one for each replica that is promised
	priority int

	store     disk.Store // of a buffer whose home is the disk; immutable
	charged   rangeSet   // the pages of an owned buffer that the host's budget is charged for
	homeEnded bool       // so no page is charged any more

	damage *validity.Loss // why bytes were last withdrawn from the store; a new value each time

	shadow *shadow      // in debug mode
	misuse *MisuseError // not yet reported
}

// nothingRare is never written.
var nothingRare rare

// rareLocked returns st.rare, for writing.
func (st *state) rareLocked() *rare {
	if st.rare == &nothingRare {
		st.rare = new(rare)
	}
	return st.rare
}

func (st *state) nextSerialLocked() uint64 {
	st.serial++
	return st.serial
}

// endedState is the state of buffers that ended without being used.
var endedState = func() *state {
	st := new(state)
	st.life.teardowns.Store(1)
	st.life.ended.Store(true)
	return st
}()

// state returns b's state, unless b is ending.
func (b *buffer) state() (*state, error) {
	st := b.st.Load()
	if st == nil {
		b.st.CompareAndSwap(nil, newState(b))
		st = b.st.Load()
	}
	if st.life.ending() {
		return nil, b.closed()
	}
	return st, nil
}

func (b *buffer) closed() error { return fail(ErrClosed, "buffer %q is unregistered", b.name()) }

func newState(b *buffer) *state {
	st := &state{buf: b, rare: &nothingRare}
	m := b.homeMemory()
	st.home = replica{st: st, memory: m, count: m.ledger.Of(b.label), shape: region.Contiguous(b.all()), phase: live}
	all := validity.Only(&st.home)
	if b.owned {
		all = validity.Zeros[*replica]()
	}
	st.valid = validity.New(b.size(), all)
	return st
}

// stateOf is state for a reference that the user passed in.
func (t *Tracker) stateOf(ref Ref) (*state, error) {
	b, err := t.buffer(ref)
	if err != nil {
		return nil, err
	}
	return b.state()
}

// usable reports why st can serve no new lease on m. Teardowns announce
// themselves before they take st.mu, so under it the answer is final.
func (st *state) usable(m *Memory) error {
	if st.life.ending() {
		return st.buf.closed()
	}
	return m.usable()
}

const aLease = "a lease"

// waitLocked unlocks st.mu until subject changes. An error names it as what.
func (st *state) waitLocked(ctx context.Context, subject any, what string) error {
	assertLocked(&st.mu)
	if err := st.changes.Wait(ctx, &st.mu, subject); err != nil {
		return st.waitError(what, err)
	}
	return nil
}

func (st *state) waitError(what string, err error) error {
	e := &WaitError{For: what + " of buffer " + quote(st.buf.name()), Err: err}
	if what == aLease {
		e.Leases = st.buf.t.debug.held(func(g *grant) bool { return g.replica.st == st })
	}
	return e
}

// unlocked calls f with st.mu, which the caller holds, unlocked.
func (st *state) unlocked(f func() error) error {
	st.mu.Unlock()
	defer st.mu.Lock()
	return f()
}
