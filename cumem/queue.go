package cumem

import (
	"errors"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/cu"
	"github.com/residency/residency/internal/stream"
)

// maxSpareEvents bounds the ended events that a queue keeps to record again.
const maxSpareEvents = 1024

// A queue is a stream.Queue.
type queue struct {
	// Immutable.
	driver *driver
	lib    *cu.Lib
	handle cu.Stream
	lent   bool // the stream is the caller's
	spare  chan cu.Event

	params params // owned by Launch, whose calls do not overlap
	call   Call   // likewise, by Call
}

// newQueue makes a stream unless it is lent one.
func (d *driver) newQueue(lent cu.Stream) (*queue, error) {
	q := &queue{driver: d, lib: d.lib, handle: lent, lent: lent != 0, spare: make(chan cu.Event, maxSpareEvents)}
	if q.lent {
		return q, nil
	}
	return q, d.do(func() (err error) {
		q.handle, err = d.lib.NewStream()
		return err
	})
}

// enqueue runs work, which queues one command, between the waits and the event
// that s asks for.
func (q *queue) enqueue(s stream.Sync, work func() error) (uintptr, error) {
	var event cu.Event
	recorded := false
	defer func() { // also if a native function ends the goroutine
		if !recorded && event != 0 {
			q.Release(uintptr(event))
		}
	}()
	err := q.driver.do(func() (err error) {
		// The event comes first, so that failing to make one queues nothing.
		if s.Event {
			if event, err = q.takeEvent(); err != nil {
				return err
			}
		}
		for _, e := range s.After {
			if err := q.lib.Follow(q.handle, cu.Event(e)); err != nil {
				return err
			}
		}
		if err := work(); err != nil {
			return err
		}
		if s.Event {
			err = q.lib.Record(event, q.handle)
		} else if s.Block {
			err = q.lib.Finish(q.handle)
		}
		if err != nil {
			return stream.Partial(err)
		}
		return nil
	})
	if recorded = err == nil; !recorded {
		return 0, err
	}
	return uintptr(event), nil
}

func (q *queue) takeEvent() (cu.Event, error) {
	select {
	case e := <-q.spare:
		return e, nil
	default:
		return q.lib.NewEvent()
	}
}

// Release has nobody to tell of a failure, which could only mean a lost device.
func (q *queue) Release(event uintptr) {
	select {
	case q.spare <- cu.Event(event):
	default:
		_ = q.driver.do(func() error { return q.lib.DestroyEvent(cu.Event(event)) })
	}
}

func address(m *stream.Mem, offset int64) cu.Ptr { return cu.Ptr(m.Handle()) + cu.Ptr(offset) }

func rowsOf(e *stream.End) cu.Rows {
	if e.Mem == nil {
		return cu.Rows{Host: e.Host[e.Offset:], Pitch: e.Pitch}
	}
	return cu.Rows{Device: address(e.Mem, e.Offset), Pitch: e.Pitch}
}

// Copy is always on the stream: the calls without Async use the default stream,
// and may return before an upload has arrived.
func (q *queue) Copy(t stream.Transfer, s stream.Sync) (uintptr, error) {
	dst, src := rowsOf(&t.Dst), rowsOf(&t.Src)
	return q.enqueue(s, func() error {
		switch err := q.driver.reach(t.Src.Mem); {
		case err != nil:
			return err
		case t.Rows > 1:
			return q.lib.Copy2D(q.handle, dst, src, t.Width, t.Rows)
		case t.Src.Mem == nil:
			return q.lib.Upload(q.handle, dst.Device, t.Host())
		case t.Dst.Mem == nil:
			return q.lib.Download(q.handle, t.Host(), src.Device)
		}
		if from := t.Src.Mem.Driver().(*driver).context; from != q.driver.context {
			return q.lib.CopyPeer(q.handle, dst.Device, q.driver.context, src.Device, from, t.Width)
		}
		return q.lib.Copy(q.handle, dst.Device, src.Device, t.Width)
	})
}

func (q *queue) Fill(m *stream.Mem, offset, size int64, value byte, s stream.Sync) (uintptr, error) {
	return q.enqueue(s, func() error { return q.lib.Fill(q.handle, address(m, offset), size, value) })
}

func (q *queue) Launch(f stream.Function, l device.Launch, s stream.Sync) (uintptr, error) {
	return q.LaunchChain(f, l, nil, s)
}

func (q *queue) LaunchChain(f stream.Function, l device.Launch, rest func(stream.Launcher), s stream.Sync) (uintptr, error) {
	grid, err := f.(*kernel).plan(&l)
	if err != nil {
		return 0, err
	}
	return q.enqueue(s, func() error {
		err := q.launch(f.(*kernel), grid, l.Args)
		if err == nil && rest != nil {
			rest(q.launchNext)
		}
		return err
	})
}

// launchNext is a stream.Launcher. It needs the context.
func (q *queue) launchNext(f stream.Function, l *device.Launch) error {
	grid, err := f.(*kernel).plan(l)
	if err != nil {
		return err
	}
	return q.launch(f.(*kernel), grid, l.Args)
}

func (q *queue) launch(k *kernel, grid cu.Grid, args []device.Arg) error {
	return q.lib.Launch(q.handle, k.handle, grid, q.params.lay(args, k.params != nil))
}

func (q *queue) Mark(s stream.Sync) (uintptr, error) {
	return q.enqueue(s, func() error { return nil })
}

// Flush has nothing to do: where the driver batches work, a query sends it on.
func (q *queue) Flush() error { return nil }

func (q *queue) Finish() error { return q.driver.do(func() error { return q.lib.Finish(q.handle) }) }

func (q *queue) Close() error {
	return q.driver.do(func() error {
		var first error
		for len(q.spare) > 0 {
			if err := q.lib.DestroyEvent(<-q.spare); first == nil {
				first = err
			}
		}
		if q.lent {
			return first
		}
		return errors.Join(first, q.lib.DestroyStream(q.handle))
	})
}
