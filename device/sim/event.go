package sim

import (
	"context"
	"slices"
	"sync/atomic"

	"github.com/residency/residency/internal/certain"
)

// An event is kept apart from its command so that holding one keeps no memory
// alive, and commands can be reused.
type event struct {
	// Immutable.
	stamp
	certain.Flag

	done atomic.Bool // set under mu
	err  error       // written before done is set

	// Guarded by mu.
	follows clock         // nil once done
	judged  bool          // checked for conflicts, or ended; then so is all that it follows
	wake    chan struct{} // made by the first waiter
}

func (e *event) Poll() (bool, error) {
	e.q.dev.calls.Add(1)
	if !e.done.Load() {
		return false, nil
	}
	return true, e.err
}

func (e *event) Wait(ctx context.Context) error {
	e.q.dev.calls.Add(1)
	if ctx == nil {
		return e.q.dev.invalid("wait with a nil context")
	}
	return e.wait(ctx)
}

// wait is Wait for the simulator's own use, which is not a driver call.
func (e *event) wait(ctx context.Context) error {
	if e.done.Load() {
		return e.err
	}
	mu.Lock()
	if e.done.Load() {
		mu.Unlock()
		return e.err
	}
	if e.wake == nil {
		e.wake = make(chan struct{})
	}
	wake := e.wake
	mu.Unlock()
	select {
	case <-wake:
		return e.err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// end publishes the outcome. The caller holds mu.
func (e *event) end(err error) {
	e.err, e.follows, e.judged = err, nil, true
	e.done.Store(true)
	if e.wake != nil {
		close(e.wake)
	}
}

// A stamp names a command by its place in a queue, counted from one.
type stamp struct {
	q   *queue
	seq uint64
}

// ended reports whether the command has ended. The caller holds mu.
func (s stamp) ended() bool { return s.seq <= s.q.ended }

// A clock is a vector clock: the last command, on each other queue, that a
// command follows. It is immutable, so a run of commands shares one. Walking
// the graph of events instead would cost as much as the backlog is deep.
type clock []stamp

// at returns the last command of q that c follows, or zero.
func (c clock) at(q *queue) uint64 {
	for _, s := range c {
		if s.q == q {
			return s.seq
		}
	}
	return 0
}

// join returns a clock for a command on own that follows c, e, and all that e
// follows. The caller holds mu.
func (c clock) join(e *event, own *queue) clock {
	if e.q == own || e.ended() || c.at(e.q) >= e.seq {
		return c
	}
	out := append(make(clock, 0, len(c)+len(e.follows)+1), c...)
	add := func(s stamp) {
		if i := slices.IndexFunc(out, func(o stamp) bool { return o.q == s.q }); i >= 0 {
			out[i].seq = max(out[i].seq, s.seq)
		} else if s.q != own {
			out = append(out, s)
		}
	}
	add(e.stamp)
	for _, s := range e.follows {
		add(s)
	}
	return slices.DeleteFunc(out, stamp.ended)
}
