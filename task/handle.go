package task

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/residency/residency/tracker"
)

// State is how far a task has come.
type State uint32

// The states, in order. A task may skip some, and ends in one of the last two. One
// that moves to another device goes from Fetching back to Ready. One that was launched
// behind a task that then failed, and so never ran, goes back to Waiting.
const (
	Waiting  State = iota // for earlier tasks
	Ready                 // for its device to take it
	Fetching              // taking its leases
	Running               // launched, though its device may still wait for copies and earlier kernels
	Done
	Failed
)

// String returns the state's name in lower case.
func (s State) String() string {
	if s > Failed {
		return "unknown"
	}
	return [...]string{"waiting", "ready", "fetching", "running", "done", "failed"}[s]
}

// Times tells when a task entered each phase, by the host's clock. A phase that
// it has not entered has the zero time. Short tasks that were launched together
// share their last two times.
type Times struct {
	Submitted, Ready, Fetching, Running, Ended time.Time
}

// An instant is a reading of the monotonic clock, which is half the cost and a
// third of the size of a time.Time. Zero means never.
type instant = time.Duration

// now counts from the runtime's own start, so that it is positive in simulated time too.
func (rt *Runtime) now() instant { return time.Since(rt.epoch) }

func (rt *Runtime) timeOf(i instant) time.Time {
	if i == 0 {
		return time.Time{}
	}
	return rt.epoch.Add(i)
}

// A Handle follows a submitted task. It needs no release, and once the task has
// ended it keeps neither its data nor other tasks alive.
type Handle struct {
	worker atomic.Pointer[worker] // written under Runtime.mu
	state  atomic.Uint32          // written under Runtime.mu
	err    error                  // set before the state becomes Failed

	// Guarded by Runtime.mu.
	node    *node         // nil once it has left the graph
	done    chan struct{} // made by a waiter
	entered [Done + 1]instant
}

func (h *Handle) valid() bool { return h != nil && h.worker.Load() != nil }

func (h *Handle) runtime() *Runtime { return h.worker.Load().rt }

// State returns the task's state.
func (h *Handle) State() State {
	if !h.valid() {
		return Failed
	}
	return State(h.state.Load())
}

// Err returns the error of a task that has failed, and otherwise nil.
func (h *Handle) Err() error {
	switch {
	case !h.valid():
		return errorf(ErrInvalid, "handle is not from Submit")
	case h.State() == Failed:
		rt := h.runtime()
		rt.mu.Lock()
		defer rt.mu.Unlock()
		return rt.failures.collectLocked(h.err)
	}
	return nil
}

// Memory returns where the task is placed. Before the task runs, that changes if
// a Rebalancer moves it, or the device's driver refuses it memory.
func (h *Handle) Memory() *tracker.Memory {
	if !h.valid() {
		return nil
	}
	return h.worker.Load().memory
}

// Times returns the task's timings so far.
func (h *Handle) Times() Times {
	if !h.valid() {
		return Times{}
	}
	rt := h.runtime()
	rt.mu.Lock()
	at := h.entered
	rt.mu.Unlock()
	return Times{rt.timeOf(at[Waiting]), rt.timeOf(at[Ready]), rt.timeOf(at[Fetching]), rt.timeOf(at[Running]), rt.timeOf(at[Done])}
}

// Wait waits for the task to end, and returns its error. If ctx ends first it
// returns a *tracker.WaitError that says what held the task up, and the task goes on.
func (h *Handle) Wait(ctx context.Context) error {
	if h.State() >= Done {
		return h.Err()
	}
	if ctx == nil {
		return errorf(ErrInvalid, "nil context")
	}
	rt := h.runtime()
	rt.mu.Lock()
	defer rt.mu.Unlock()
	rt.decideAllLocked(nil)
	for h.State() < Done {
		if h.done == nil {
			h.done = make(chan struct{})
		}
		rt.mu.Unlock()
		err := await(ctx, h.done)
		rt.mu.Lock()
		if err != nil {
			return rt.waitErrorLocked(h.node, err)
		}
	}
	return rt.failures.collectLocked(h.err)
}

// Cancel fails a task that is not yet Running with ErrCanceled, and reports
// whether it did.
func (h *Handle) Cancel() bool {
	if !h.valid() {
		return false
	}
	rt := h.runtime()
	rt.mu.Lock()
	defer rt.mu.Unlock()
	return h.cancelLocked()
}

func (h *Handle) cancelLocked() bool {
	if h.State() >= Running || h.node.err != nil {
		return false
	}
	h.runtime().failLocked(h.node, ErrCanceled)
	return true
}

// setStateLocked publishes a state, and when it was entered.
func (h *Handle) setStateLocked(s State, at instant) {
	h.entered[min(s, Done)] = at
	h.state.Store(uint32(s))
}

// endHandleLocked publishes n's result, unless there is one already.
func (n *node) endHandleLocked(err error, at instant) {
	h := n.handle
	if h.State() >= Done {
		return
	}
	if n.kind == combineKind {
		err = n.withKernelErrLocked(err)
	}
	h.err = err
	if err != nil {
		h.setStateLocked(Failed, at)
	} else {
		h.setStateLocked(Done, at)
	}
	if h.done != nil {
		close(h.done)
	}
	if n.group != nil {
		n.group.taskEndedLocked()
	}
}
