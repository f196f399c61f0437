package stream

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/check"
	"github.com/residency/residency/internal/sigguard"
)

// batch is how many launches share one flush and one look for ended events.
const batch = 32

// issue gives the driver a command whose dependencies it has all been given. If
// it returns an error, nothing was queued and e is untouched. The caller is the
// issuer.
func (q *queue) issue(c *command, e *event) error {
	if c.isNative() {
		return q.issueNative(c, e)
	}
	return q.issueAny(c, e)
}

func (q *queue) issueAny(c *command, e *event) error {
	switch {
	case c.kind == copyCommand:
		q.reap(1) // promptly, as earlier copies hold host memory
	case q.issued%batch == batch-1:
		q.reap(batch / 2)
	}
	first, err := q.start(c, e)
	if err != nil && isPartial(err) {
		q.endPartial(e, errors.Join(err, c.failure))
		return nil
	}
	if err == nil && (first || c.kind != launchCommand || c.isNative() || e.seq%batch == 0) {
		e.flush()
	}
	return err
}

// endPartial fails a command that has no event of the driver's, once what it queued has ended.
func (q *queue) endPartial(e *event, err error) {
	_ = q.dev.note(q.native.Finish()) // err says more
	q.endUnissued(e, err)
}

// start calls the driver, and reports whether e is now the only event pending.
func (q *queue) start(c *command, e *event) (first bool, err error) {
	waits := &q.waits
	defer waits.reset()
	for _, dep := range e.deps {
		waits.add(q, dep)
	}
	exclusive := q.dev.cfg.Exclusive
	if exclusive {
		q.dev.ordering.Lock()
		defer q.dev.ordering.Unlock()
		c.eachMem(func(m *Mem, write bool) { m.users.conflicts(write, q, waits) })
	}
	handle, err := q.call(c, Sync{After: waits.handles, Event: true})
	if err != nil {
		return false, q.dev.note(err)
	}
	e.doomed = c.failure
	first = q.push(e, handle)
	if exclusive {
		c.eachMem(func(m *Mem, write bool) { m.users.record(write, e) })
	}
	return first, nil
}

// call gives the driver a command. A kernel's first launch may start a compiler, and
// so may the first fill, which some drivers do with a kernel.
func (q *queue) call(c *command, s Sync) (uintptr, error) {
	var compiled *atomic.Bool
	switch c.kind {
	case launchCommand:
		compiled = &c.kernel.launched
	case fillCommand:
		compiled = &q.dev.filled
	}
	if compiled == nil || compiled.Load() {
		return q.dispatch(c, s)
	}
	defer sigguard.Enter().Leave()
	event, err := q.dispatch(c, s)
	if err == nil {
		compiled.Store(true)
	}
	return event, err
}

func (q *queue) dispatch(c *command, s Sync) (uintptr, error) {
	switch t := &c.transfer; c.kind {
	case copyCommand:
		return q.copy(*t, s)
	case fillCommand:
		return q.fill(t.Dst.Mem, t.Dst.Offset, t.Width, c.value, s)
	case launchCommand:
		if c.isNative() {
			return q.callNative(c, s)
		}
		if c.chain != nil {
			return q.native.(ChainQueue).LaunchChain(c.kernel.function, c.launch, c.chain.rest, s)
		}
		return q.native.Launch(c.kernel.function, c.launch, s)
	default:
		return q.native.Mark(s)
	}
}

// eachMem visits the allocations that c uses.
func (c *command) eachMem(visit func(m *Mem, write bool)) {
	if m := c.transfer.Src.Mem; m != nil {
		visit(m, false)
	}
	if m := c.transfer.Dst.Mem; m != nil {
		visit(m, true)
	}
	for i := range c.launch.Args {
		if a := &c.launch.Args[i]; a.Mem != nil {
			visit(a.Mem.(*Mem), !a.ReadOnly)
		}
	}
}

// A waitList holds the handles of events while the driver is told to wait for them.
type waitList struct {
	events  []*event
	handles []uintptr
}

// add makes a command on q wait for e, which has been issued or has ended.
func (w *waitList) add(q *queue, e *event) {
	if e.queue == q {
		return
	}
	e.flush()
	if handle, ok := e.borrow(); ok {
		w.events, w.handles = append(w.events, e), append(w.handles, handle)
	}
}

func (w *waitList) reset() {
	for _, e := range w.events {
		e.giveBack()
	}
	clear(w.events)
	w.events, w.handles = w.events[:0], w.handles[:0]
}

// Await orders what the caller next puts directly on the driver's side of the
// device's own queue after events. It waits on the host only for what the driver
// cannot wait for.
func (d *Device) Await(ctx context.Context, events []device.Event) error {
	if ctx == nil {
		return errNilContext
	}
	if err := errors.Join(d.Err(), check.Mark(device.Mark{After: events})); err != nil {
		return err
	}
	var ours []*event
	for _, given := range events {
		var err error
		if e := d.event(given); e == nil {
			err = given.Wait(ctx)
		} else if err = e.leave(ctx, deferredState); err == nil {
			ours, err = append(ours, e), e.failure()
		}
		if err != nil {
			return fmt.Errorf("awaiting an event: %w", err)
		}
	}
	return d.Use(func() error {
		var waits waitList
		defer waits.reset()
		for _, e := range ours {
			waits.add(d.own, e)
		}
		if len(waits.handles) == 0 {
			return nil
		}
		_, err := d.own.native.Mark(Sync{After: waits.handles})
		return err
	})
}
