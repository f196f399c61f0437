package clmem

import (
	"errors"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/cl"
	"github.com/residency/residency/internal/stream"
)

// A queue is a stream.Queue.
type queue struct {
	// Immutable.
	driver *driver
	handle cl.Queue

	call Call // owned by Call, whose calls do not overlap
}

func buffer(m *stream.Mem) cl.Mem { return cl.Mem(m.Handle()) }

func queued(e cl.Event, err error) (uintptr, error) { return uintptr(e), err }

func (q *queue) Copy(t stream.Transfer, s stream.Sync) (uintptr, error) {
	e, err := q.copy(&t, cl.Sync(s))
	// A copy between buffers has no blocking flag, and OpenCL 1.2 lets a blocking
	// write return once the host memory has been read.
	if err == nil && s.Block && t.Dst.Mem != nil && (t.Src.Mem != nil || !q.driver.traits.direct) {
		if err := q.Finish(); err != nil {
			return 0, stream.Partial(err)
		}
	}
	return queued(e, err)
}

func (q *queue) copy(t *stream.Transfer, s cl.Sync) (cl.Event, error) {
	dst, src := &t.Dst, &t.Src
	if q.driver.traits.fragile {
		bound := make(binding, 0, 2).with(dst.Mem).with(src.Mem)
		bound.lock()
		defer bound.unlock()
	}
	if t.Rows == 1 {
		switch {
		case src.Mem == nil:
			return q.handle.Write(buffer(dst.Mem), dst.Offset, t.Host(), s)
		case dst.Mem == nil:
			return q.handle.Read(buffer(src.Mem), src.Offset, t.Host(), s)
		}
		return q.handle.Copy(buffer(dst.Mem), dst.Offset, buffer(src.Mem), src.Offset, t.Width, s)
	}
	r := cl.Rect{Width: t.Width, Rows: t.Rows, DstPitch: dst.Pitch, SrcPitch: src.Pitch}
	switch {
	case src.Mem == nil:
		return q.handle.WriteRect(buffer(dst.Mem), dst.Offset, t.Host(), r, s)
	case dst.Mem == nil:
		return q.handle.ReadRect(buffer(src.Mem), src.Offset, t.Host(), r, s)
	case buffer(dst.Mem) == buffer(src.Mem) && dst.Pitch != src.Pitch:
		return 0, errTwoPitches
	}
	return q.handle.CopyRect(buffer(dst.Mem), dst.Offset, buffer(src.Mem), src.Offset, r, s)
}

// errTwoPitches gets the copy done row by row. The specification forbids the
// rectangle, but drivers cannot be trusted to refuse it.
var errTwoPitches = stream.Invalid("rectangular copy within a buffer has two pitches")

func (q *queue) Fill(m *stream.Mem, offset, size int64, value byte, s stream.Sync) (uintptr, error) {
	if end := offset + size; !q.driver.traits.fillsItself(end) {
		return queued(q.driver.filler.fill(q, m, offset, end, value, cl.Sync(s)))
	}
	c := viewsOf(m)
	c.mu.RLock()
	defer c.mu.RUnlock()
	return queued(q.handle.Fill(buffer(m), offset, size, value, cl.Sync(s)))
}

func (q *queue) Launch(f stream.Function, l device.Launch, s stream.Sync) (uintptr, error) {
	return queued(f.(*kernel).launch(q, &l, cl.Sync(s)))
}

func (q *queue) Mark(s stream.Sync) (uintptr, error) {
	if !s.Event { // not every driver takes a marker without one
		return queued(q.handle.Barrier(cl.Sync(s)))
	}
	return queued(q.handle.Marker(cl.Sync(s)))
}

// Release has nobody to tell of a failure, which could only mean a lost device.
func (q *queue) Release(event uintptr) { _ = cl.Event(event).Release() }

func (q *queue) Flush() error { return q.handle.Flush() }

func (q *queue) Finish() error {
	if !q.driver.traits.hasty {
		return q.handle.Finish()
	}
	last, err := q.handle.Marker(cl.Sync{Event: true})
	if err != nil {
		return err
	}
	return errors.Join(q.handle.Flush(), last.Wait(), last.Release())
}

func (q *queue) Close() error {
	q.leaveLanes()
	return q.driver.releaseQueue(q.handle)
}
