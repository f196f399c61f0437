package stream

import (
	"runtime"
	"sync/atomic"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/certain"
)

// The states of an event, in order. One that the driver never gets skips the
// second.
const (
	deferredState uint32 = iota
	issuedState
	endedState
)

// An event is a device.Event.
type event struct {
	queue        *queue        // immutable
	certain.Flag               // immutable
	state        atomic.Uint32 // written under queue.mu

	// Owned by the submitter and then the issuer until the event is issued; from
	// there on guarded by queue.mu. They are cleared when it ends, so that it
	// keeps no chain of others alive.
	deps    []*event // of this device, not known to have succeeded
	oneDep  [1]*event
	program *program
	pinner  runtime.Pinner

	// doomed is the failure of a native function, with which the event will end. It is
	// immutable once the event is issued.
	doomed error

	// Guarded by queue.mu.
	seq      uint64 // its place among the queue's issued events, from one
	next     *event
	handle   uintptr
	borrowed int32         // goroutines that use the handle without the lock
	finished bool          // the driver has said so, and err is its answer
	err      error         // immutable once the event has ended
	changed  chan struct{} // made by a waiter; closed when the state changes
}

// event returns e if it is one of d's, else nil.
func (d *Device) event(e device.Event) *event {
	if ours, _ := e.(*event); ours != nil && ours.queue.dev == d {
		return ours
	}
	return nil
}

func (e *event) ended() bool { return e.state.Load() == endedState }

// inDoubt reports whether e, which may be nil, still waits in the backlog for an event that may
// never end.
func (e *event) inDoubt() bool { return e != nil && !e.Certain && e.state.Load() == deferredState }

// failure returns the error of an event that is known to have ended, or to be doomed.
func (e *event) failure() error {
	switch e.state.Load() {
	case endedState:
		return e.err
	case issuedState:
		return e.doomed
	}
	return nil
}

// follow sorts the events that e's command is to follow into e.deps and foreign
// ones, and reports whether the driver can be left to wait for them all.
func (e *event) follow(after []device.Event) (foreign []device.Event, ready bool) {
	e.deps, ready = e.oneDep[:0], true
	for _, given := range after {
		if dep := e.queue.dev.event(given); dep != nil {
			if state := dep.state.Load(); state != endedState || dep.err != nil {
				e.deps, ready = append(e.deps, dep), ready && state == issuedState && dep.doomed == nil
			}
		} else if done, err := given.Poll(); !done || err != nil {
			foreign, ready = append(foreign, given), false
		}
	}
	return foreign, ready
}

// retain keeps what c needs until letGo.
func (e *event) retain(c *command) error {
	switch c.kind {
	case launchCommand:
		if err := c.kernel.program.retain(); err != nil {
			return err
		}
		e.program = c.kernel.program
	case copyCommand:
		if host := c.transfer.Host(); host != nil {
			e.pinner.Pin(&host[0]) // does nothing to memory that is not Go's
		}
	}
	return nil
}

func (e *event) letGo() {
	if e.program != nil {
		e.program.launches.Add(-1)
	} else {
		e.pinner.Unpin()
	}
	e.deps, e.oneDep[0], e.program = nil, nil, nil
}

// push records that e has been issued, and reports whether it is alone.
func (q *queue) push(e *event, handle uintptr) (first bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.issued++
	e.seq, e.handle = q.issued, handle
	if first = q.tail == nil; first {
		q.head = e
	} else {
		q.tail.next = e
	}
	q.tail = e
	e.enter(issuedState)
	return first
}

// enter needs queue.mu.
func (e *event) enter(state uint32) {
	e.state.Store(state)
	if e.changed != nil {
		close(e.changed)
		e.changed = nil
	}
}

// end needs queue.mu.
func (e *event) end(err error) {
	e.err = err
	e.letGo()
	e.releaseHandle()
	e.enter(endedState)
}

// releaseHandle needs queue.mu. It is called by whoever ends the event, and by
// each who gives the handle back after that.
func (e *event) releaseHandle() {
	if e.handle != 0 && e.borrowed == 0 {
		e.queue.native.Release(e.handle)
		e.handle = 0
	}
}

// borrow returns the driver's event, if it is pending, and keeps it and its queue
// until giveBack.
func (e *event) borrow() (handle uintptr, ok bool) {
	q := e.queue
	q.mu.Lock()
	defer q.mu.Unlock()
	if e.state.Load() != issuedState {
		return 0, false
	}
	e.borrowed++
	q.busy.Add(1)
	return e.handle, true
}

func (e *event) giveBack() {
	q := e.queue
	q.mu.Lock()
	e.borrowed--
	if e.ended() {
		e.releaseHandle()
	}
	q.mu.Unlock()
	q.busy.Done()
}

// flush makes sure that the driver will get to e, if it has it.
func (e *event) flush() {
	q := e.queue
	q.mu.Lock()
	if e.state.Load() != issuedState || e.seq <= q.flushed {
		q.mu.Unlock()
		return
	}
	issued := q.issued
	q.busy.Add(1)
	defer q.busy.Done()
	q.mu.Unlock()

	if q.dev.note(q.native.Flush()) != nil {
		return // the next poll tries again, or finds the device lost
	}
	q.mu.Lock()
	q.flushed = max(q.flushed, issued)
	q.mu.Unlock()
}
