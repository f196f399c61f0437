package stream

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/certain"
	"github.com/residency/residency/internal/check"
)

// A queue is a device.Queue.
//
// It has one issuer at a time: the draining goroutine if there is one, else
// whoever holds submitting. Drivers can block in a call that only queues, so
// events have a lock of their own, which is never held across one.
type queue struct {
	// Immutable.
	dev    *Device
	native Queue
	label  string

	closing sync.Once

	// busy counts goroutines that may call the driver without holding a lock. It
	// grows only under submitting while the queue is open, or under mu while an
	// event has not ended; so not after close has waited for the last event.
	busy sync.WaitGroup

	submitting sync.Mutex
	// Guarded by submitting.
	closed   bool
	last     *event // the newest, which is the last to end
	backlog  []*deferred
	draining bool

	// Owned by the issuer, and kept to save allocations.
	waits      waitList
	nativeCall NativeCall

	mu sync.Mutex
	// Guarded by mu.
	head, tail *event // issued and not ended, linked by next
	issued     uint64 // the newest event's seq; only the issuer writes it
	flushed    uint64 // events up to this seq will end with no more help
	watched    *event // what the watcher sleeps on, if there is one
	sweepTo    uint64 // the seq that the sweeper is to reach, or zero if there is none
}

// A command is a checked request of any kind.
type command struct {
	kind     commandKind
	transfer Transfer // a fill is a transfer of one row with no source
	value    byte     // of a fill
	kernel   *kernel
	launch   device.Launch
	chain    *chain // the launches that may follow under the same event, or nil
	failure  error  // of a native function, once it has been called
}

type commandKind uint8

const (
	markCommand commandKind = iota // also a copy or fill of no bytes
	copyCommand
	fillCommand
	launchCommand
)

func (q *queue) Copy(c device.Copy) (device.Event, error) {
	if err := errors.Join(q.dev.Err(), check.Copy(c)); err != nil {
		return nil, err
	}
	t, err := q.dev.transfer(&c)
	if err != nil {
		return nil, err
	}
	polled := t.Width*t.Rows <= q.dev.cfg.PollUpTo
	if c.Block && t.Width > 0 && !polled && succeeded(c.After) && q.enterIdle() {
		defer q.busy.Done()
		return nil, q.copyAndWait(t)
	}
	cmd := command{transfer: t}
	if t.Width > 0 {
		cmd.kind = copyCommand
	}
	e, err := q.submit(&cmd, c.After)
	if err != nil || !c.Block {
		return e, err
	}
	if polled {
		e.(*event).spin(context.Background(), copySpin)
	}
	return nil, e.Wait(context.Background())
}

// copySpin is several times what a polled copy takes on a driver that is not busy.
const copySpin = 100 * time.Microsecond

func succeeded(events []device.Event) bool {
	for _, e := range events {
		if done, err := e.Poll(); !done || err != nil {
			return false
		}
	}
	return true
}

// enterIdle joins q.busy if the queue is open and its commands have ended. The
// caller may then block in the driver without being the issuer: whatever is
// submitted before it returns has no order with it.
func (q *queue) enterIdle() bool {
	q.submitting.Lock()
	defer q.submitting.Unlock()
	if q.closed {
		return false
	}
	if q.last != nil {
		if done, _ := q.last.Poll(); !done {
			return false
		}
	}
	q.busy.Add(1)
	return true
}

func (q *queue) copyAndWait(t Transfer) (err error) {
	if q.dev.cfg.Exclusive {
		err = q.copyExclusively(t)
	} else {
		_, err = q.copy(t, Sync{Block: true})
	}
	if err != nil {
		// Some of the copy may be running. Waiting also tells a lost device from
		// a refusal, which OpenCL's codes do not.
		if lost := q.native.Finish(); errors.Is(lost, device.ErrLost) && !errors.Is(err, device.ErrLost) {
			err = errors.Join(err, lost)
		}
	}
	return q.dev.note(err)
}

func (q *queue) Fill(f device.Fill) (device.Event, error) {
	if err := errors.Join(q.dev.Err(), check.Fill(f)); err != nil {
		return nil, err
	}
	m, err := q.dev.Mem(f.Mem)
	if err != nil {
		return nil, err
	}
	cmd := command{transfer: Transfer{Dst: End{Mem: m, Offset: f.Offset}, Width: f.Size}, value: f.Value}
	if f.Size > 0 {
		cmd.kind = fillCommand
	}
	return q.submit(&cmd, f.After)
}

func (q *queue) Launch(l device.Launch) (device.Event, error) {
	k, err := q.checkLaunch(&l)
	if err != nil {
		return nil, err
	}
	return q.submit(&command{kind: launchCommand, kernel: k, launch: l}, l.After)
}

func (q *queue) checkLaunch(l *device.Launch) (*kernel, error) {
	if err := errors.Join(q.dev.Err(), check.Launch(*l, &q.dev.cfg.Info)); err != nil {
		return nil, err
	}
	k, _ := l.Kernel.(*kernel)
	if k == nil || k.program.dev != q.dev {
		return nil, Invalid("kernel does not belong to device %s", q.dev.cfg.Info.Name)
	}
	for i := range l.Args {
		if mem := l.Args[i].Mem; mem != nil {
			if _, err := q.dev.Mem(mem); err != nil {
				return nil, fmt.Errorf("argument %d: %w", i, err)
			}
		}
	}
	return k, check.Args(k.info.Name, k.params, l.Args)
}

func (q *queue) Mark(m device.Mark) (device.Event, error) {
	if err := errors.Join(q.dev.Err(), check.Mark(m)); err != nil {
		return nil, err
	}
	return q.submit(&command{}, m.After)
}

func (q *queue) submit(c *command, after []device.Event) (device.Event, error) {
	e := &event{queue: q}
	foreign, ready := e.follow(after)
	staged := c.kind == copyCommand && q.dev.cfg.Stages && !q.dev.cfg.Pins.spans.Load().list().covers(c.transfer.Host())

	q.submitting.Lock()
	defer q.submitting.Unlock()
	if q.closed {
		return nil, fmt.Errorf("queue %q: %w", q.label, device.ErrClosed)
	}
	if err := e.retain(c); err != nil {
		return nil, err
	}
	e.Certain = certain.All(foreign...) && !q.last.inDoubt() && !slices.ContainsFunc(e.deps, (*event).inDoubt)
	var err error
	if ready && !staged && !q.draining {
		err = q.issue(c, e)
	} else {
		err = q.postpone(deferred{*c, e, foreign, staged})
	}
	if err != nil {
		e.letGo()
		return nil, err
	}
	q.last = e
	return e, nil
}

func (q *queue) Close() error {
	if q == q.dev.own {
		return nil
	}
	return q.close()
}

func (q *queue) close() (err error) {
	q.closing.Do(func() {
		q.submitting.Lock()
		q.closed = true
		last := q.last
		q.submitting.Unlock()

		last.outlast()
		q.busy.Wait()
		// The caller may have put commands on the driver's queue as well.
		err = errors.Join(q.dev.released(q.native.Finish()), q.closeKept(), q.dev.released(q.native.Close()))
		q.dev.queues.remove(q)
	})
	return err
}
