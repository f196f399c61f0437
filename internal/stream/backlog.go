package stream

import (
	"bytes"
	"context"
	"slices"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/check"
)

// A deferred command waits in the backlog. Its event stands in for the driver's
// until there is one.
type deferred struct {
	command
	event   *event
	foreign []device.Event // of other devices; not known to have succeeded
	staged  bool           // a copy that holds up whoever issues it
}

// postpone adds to the backlog. The caller holds q.submitting.
func (q *queue) postpone(d deferred) error {
	if d.kind == launchCommand {
		if err := d.kernel.function.Check(d.launch); err != nil {
			return err
		}
		d.launch.After, d.chain = nil, nil
		d.launch.Args = slices.Clone(d.launch.Args)
		for i := range d.launch.Args {
			d.launch.Args[i].Value = bytes.Clone(d.launch.Args[i].Value)
		}
	}
	q.backlog = append(q.backlog, &d)
	if !q.draining {
		q.draining = true
		q.busy.Go(q.drain)
	}
	return nil
}

// drain is the issuer until the backlog is empty.
func (q *queue) drain() {
	var last *event
	emptied := false
	defer func() {
		if !emptied { // a native function ended this goroutine
			q.busy.Go(q.drain)
		}
	}()
	for d := q.nextDeferred(); d != nil; d = q.nextDeferred() {
		last = d.event
		err := d.await()
		if err == nil {
			err = d.obstacle()
		}
		switch {
		case err != nil:
			q.endUnissued(d.event, err)
		case d.staged:
			q.endUnissued(d.event, q.copyAndWait(d.transfer))
		default:
			if err := q.issue(&d.command, d.event); err != nil {
				q.endUnissued(d.event, err)
			}
		}
	}
	emptied = true
	if last != nil {
		last.flush()
	}
}

// nextDeferred returns nil, and ends the draining, if the backlog is empty.
func (q *queue) nextDeferred() *deferred {
	q.submitting.Lock()
	defer q.submitting.Unlock()
	if len(q.backlog) == 0 {
		q.backlog, q.draining = nil, false
		return nil
	}
	d := q.backlog[0]
	q.backlog[0], q.backlog = nil, q.backlog[1:]
	return d
}

// await waits until the driver can be given the command, or it must be skipped.
func (d *deferred) await() error {
	var cause error
	for _, e := range d.foreign {
		if err := e.Wait(context.Background()); cause == nil {
			cause = err
		}
	}
	if d.staged {
		// Wait here rather than in the driver, which spins, and may hold locks
		// that other queues need.
		d.event.awaitTurn()
	}
	for _, e := range d.event.deps {
		_ = e.leave(context.Background(), deferredState) // fails only with its context
		if cause == nil {
			cause = e.failure()
		}
	}
	if cause != nil {
		return check.Skipped(cause)
	}
	return nil
}

// obstacle returns what has happened since submission to stop the command. Using
// freed memory is the caller's mistake, but must not reach the driver.
func (d *deferred) obstacle() error {
	err := d.event.queue.dev.lostErr()
	d.eachMem(func(m *Mem, _ bool) {
		if err == nil && m.freed.Load() {
			err = errFreed
		}
	})
	return err
}

// endUnissued ends, in its turn, an event for which the driver has none. The
// caller is the issuer.
func (q *queue) endUnissued(e *event, err error) {
	e.awaitTurn()
	q.mu.Lock()
	defer q.mu.Unlock()
	e.end(err)
}

// awaitTurn waits for the end of all that precedes e, which is next to be issued.
func (e *event) awaitTurn() {
	for _, dep := range e.deps {
		dep.outlast()
	}
	q := e.queue
	q.mu.Lock()
	tail := q.tail
	q.mu.Unlock()
	tail.outlast()
}
