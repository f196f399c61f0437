package sim

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"
	"time"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/certain"
	"github.com/residency/residency/internal/check"
)

// A queue has exactly one runner while it has pending commands, and none
// otherwise. The runner is a goroutine of its own, or the caller of a blocking
// copy that found the queue idle.
type queue struct {
	// Immutable.
	dev   *Device
	id    uint64 // zero for the device's own
	label string

	// Guarded by mu.
	pending fifo[*command] // the runner has the first
	ended   uint64         // how many commands have ended
	last    *event         // of the newest pending command, or nil
	closed  bool

	kept device.Kept // the runner's; guarded by mu once the queue is closed and has none
}

// Queue returns the device's own queue.
func (d *Device) Queue() device.Queue { return d.main }

// NewQueue makes a queue. Its label appears in violations.
func (d *Device) NewQueue(c device.QueueConfig) (device.Queue, error) {
	d.enter(NewQueue)
	defer mu.Unlock()
	if err := d.Err(); err != nil {
		return nil, err
	}
	if err := d.inject(NewQueue); err != nil {
		return nil, err
	}
	d.queuesMade++
	d.count.Queues++
	q := &queue{dev: d, id: d.queuesMade, label: c.Label}
	d.queues[q] = struct{}{}
	return q, nil
}

func (q *queue) String() string {
	if q.label != "" {
		return fmt.Sprintf("queue %q of %s", q.label, q.dev.info.Name)
	}
	return fmt.Sprintf("queue %d of %s", q.id, q.dev.info.Name)
}

func (q *queue) Close() error {
	q.dev.calls.Add(1)
	if q != q.dev.main {
		return q.shut()
	}
	return nil
}

func (q *queue) shut() error {
	mu.Lock()
	q.closed = true
	last := q.last
	mu.Unlock()
	if last != nil {
		_ = last.wait(context.Background()) // the error belongs to the event's holder
	}
	err := q.closeKept()
	mu.Lock()
	defer mu.Unlock()
	if _, live := q.dev.queues[q]; live && q != q.dev.main {
		delete(q.dev.queues, q)
		q.dev.count.Queues--
	}
	return err
}

// submit queues c, or refuses it if invalid is not nil.
func (q *queue) submit(c *command, invalid error, block bool) (device.Event, error) {
	ev := new(event)
	c.event = ev
	q.dev.enter(c.op)
	idle := q.last == nil
	err := q.admit(c, invalid)
	mu.Unlock()
	if err != nil {
		c.recycle()
		return nil, err
	}
	if idle && block {
		c = q.finish(c, q.run(c))
	}
	if idle && c != nil {
		go q.drain(c)
	}
	if block {
		return nil, ev.wait(context.Background())
	}
	return ev, nil
}

// admit appends c to the queue, or changes nothing. The caller holds mu.
func (q *queue) admit(c *command, invalid error) error {
	d := q.dev
	switch err := d.Err(); {
	case err != nil:
		return err
	case q.closed:
		return fmt.Errorf("%v is %w", q, device.ErrClosed)
	case invalid != nil:
		return invalid
	}
	known := q.order(c)
	if err := c.lostMemory(); err != nil {
		return err
	}
	if m := c.freedMemory(); m != nil {
		return d.violate("use after free of %v by the %v", m, c)
	}
	if c.late = d.match(c.op); c.late != nil && !c.late.Late {
		return d.raise(c.late)
	}
	if known {
		if err := c.judge(); err != nil {
			return err
		}
	}
	for i := range c.uses {
		if m := c.uses[i].mem; m != nil {
			m.users++
		}
	}
	d.count.accepted(c)
	q.pending.push(c)
	q.last = c.event
	return nil
}

// order gives c its stamp and clock, and reports whether it can be judged now.
// It cannot if an event from elsewhere may order it, directly or through what it
// follows, or if it is bound to be skipped. The caller holds mu.
func (q *queue) order(c *command) (known bool) {
	ev := c.event
	ev.stamp = stamp{q, q.ended + uint64(q.pending.len()) + 1}
	known, ev.Certain = true, true
	if q.last != nil {
		ev.follows, known, ev.Certain = q.last.follows, q.last.judged, q.last.Certain
	}
	for _, after := range c.after {
		e, ours := after.(*event)
		if ours {
			ev.follows = ev.follows.join(e, q)
		}
		known = known && ours && e.judged && e.err == nil
		ev.Certain = ev.Certain && (ours && e.ended() || certain.All(after))
	}
	return known
}

// drain runs c and the commands behind it.
func (q *queue) drain(c *command) {
	defer func() {
		if c == nil {
			return
		}
		// A kernel that calls t.Fatal must not leave its queue without a runner.
		if next := q.finish(c, q.dev.wrap(errGoexit)); next != nil {
			go q.drain(next)
		}
	}()
	for c != nil {
		c = q.finish(c, q.run(c))
	}
}

var errGoexit = errors.New("command ended its goroutine")

func (q *queue) run(c *command) error {
	if err := q.await(c.after); err != nil {
		return check.Skipped(err)
	}
	if seed := q.dev.shuffle; seed != 0 {
		dawdle(rand.NewPCG(seed, q.id<<40^c.event.seq).Uint64())
	}
	if err := q.start(c); err != nil {
		return err
	}
	if q.dev.timing != nil {
		if err := q.occupy(c); err != nil {
			return err
		}
	}
	return c.execute()
}

// await returns the first failure among events. It outwaits the others too, so
// that what follows a skipped command still follows them, as the clocks say.
func (q *queue) await(events []device.Event) error {
	var first error
	for _, after := range events {
		var err error
		if e, ours := after.(*event); ours {
			err = e.wait(q.dev.alive)
		} else {
			err = after.Wait(q.dev.alive)
		}
		if first == nil {
			first = err
		}
	}
	return first
}

// dawdle mostly yields, which is cheap. It sometimes sleeps, since yielding
// reorders nothing while there are idle processors.
func dawdle(random uint64) {
	if random%8 == 0 {
		time.Sleep(time.Duration(random>>8%100+1) * time.Microsecond)
	}
	for range random >> 32 % 8 {
		runtime.Gosched()
	}
}

// start passes the gates, and returns an error if c must not touch memory.
func (q *queue) start(c *command) error {
	d := q.dev
	mu.Lock()
	defer mu.Unlock()
	for {
		if err := c.usable(d); err != nil {
			return err
		}
		if !c.event.judged {
			if err := c.judge(); err != nil {
				return err
			}
		}
		g := hold(d.stalls, c.op)
		if g == nil {
			return nil
		}
		mu.Unlock()
		select {
		case <-g.resumed:
		case <-d.alive.Done():
		}
		mu.Lock()
		g.held--
	}
}

// usable returns an error if d, which runs c, or any of c's memory is gone. The
// caller holds mu.
func (c *command) usable(d *Device) error {
	if d.lost.Load() {
		return device.ErrLost
	}
	if err := c.lostMemory(); err != nil {
		return err
	}
	if m := c.freedMemory(); m != nil {
		return d.invalid("%v was freed before the %v ran", m, c) // Free recorded it
	}
	return nil
}

// finish ends c, and returns the next command, which the caller must see run.
func (q *queue) finish(c *command, err error) (next *command) {
	d := q.dev
	mu.Lock()
	switch {
	case d.lost.Load():
		err = d.wrap(device.ErrLost)
	case err != nil:
	case c.late != nil:
		err = d.raise(c.late)
	default:
		d.count.succeeded(c)
	}
	c.dropUses()
	q.pending.pop()
	q.ended++
	if q.pending.len() > 0 {
		next = q.pending.all()[0]
	} else {
		q.last = nil
	}
	c.event.end(err)
	mu.Unlock()
	c.recycle()
	return next
}

// dropUses undoes what admit and judge recorded. The caller holds mu.
func (c *command) dropUses() {
	for i := range c.uses {
		u := &c.uses[i]
		if c.indexed {
			u.space().remove(u)
		}
		if m := u.mem; m != nil {
			if m.users--; m.users == 0 && m.freed {
				fill(m.data, Poison)
			}
		}
	}
}

// lostMemory returns an error if c copies from a peer that is lost.
func (c *command) lostMemory() error {
	for i := range c.uses {
		if m := c.uses[i].mem; m != nil && m.dev.lost.Load() {
			return m.dev.wrap(device.ErrLost)
		}
	}
	return nil
}

// freedMemory returns memory of c's that is freed, or nil. The caller holds mu.
func (c *command) freedMemory() *memory {
	for i := range c.uses {
		if m := c.uses[i].mem; m != nil && m.freed {
			return m
		}
	}
	return nil
}
