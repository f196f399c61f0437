package clmem

import (
	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/cl"
	"github.com/residency/residency/internal/stream"
)

const nativeAPI = "opencl"

// A Func is a [device.Native] for OpenCL. It enqueues its work on the call's Queue. That
// work must not wait for a user event, as other launches can wait for the work.
type Func func(*Call) error

// API returns "opencl".
func (Func) API() string { return nativeAPI }

// A Call is what a Func gets.
type Call struct {
	device.Call // the grid, and the arguments that are values
	Handles     // with the launch's queue

	Data []Data       // one for each argument; zero unless that lies in device memory
	Kept *device.Kept // for device.Keep; each queue has its own

	args  []device.Arg // nil once the function has returned
	bound binding      // the buffers that are locked
}

// Data is an argument in device memory: Size bytes of Buffer, from Offset. The rest of
// the buffer belongs to others. Make no sub-buffer of it; use [Call.SubBuffers].
type Data struct {
	Buffer       uintptr // cl_mem of the whole allocation
	Offset, Size int64
}

// SubBuffers returns a cl_mem for each argument, for code that takes no offset. Each starts
// at its argument's first byte, may run on past the last, and is null unless the argument
// is memory. They are good until the Func returns, or calls SubBuffers again.
func (c *Call) SubBuffers() ([]uintptr, error) {
	if len(c.args) < len(c.Data) {
		return nil, stream.Invalid("SubBuffers outside a native function")
	}
	// Making a sub-buffer takes its buffer's lock for writing.
	c.bound.unlock()
	if _, err := c.bound.bind(c.args); err != nil {
		c.bound.lock()
		return nil, err
	}
	return handlesOf(c.args), nil
}

func acceptsNative(f device.Native) bool {
	ours, _ := f.(Func)
	return ours != nil
}

func (q *queue) Call(c *stream.NativeCall, s stream.Sync) (uintptr, error) {
	return queued(q.runCallers(cl.Sync{After: s.After, Event: true}, func() { q.runNative(c) }))
}

// runCallers calls f, which puts the caller's own kernels on q, between the waits of s and the
// event that s asks for. An error after f has been called is stream.Partial.
func (q *queue) runCallers(s cl.Sync, f func()) (cl.Event, error) {
	return q.driver.callers.run(q, unknownGrid, s, func(s cl.Sync) (cl.Event, error) {
		if len(s.After) > 0 {
			if _, err := q.handle.Barrier(cl.Sync{After: s.After}); err != nil {
				return 0, err
			}
		}
		if f(); !s.Event {
			return 0, nil
		}
		event, err := q.handle.Marker(cl.Sync{Event: true})
		if err != nil {
			return 0, stream.Partial(err)
		}
		return event, nil
	})
}

// runNative calls the function with its buffers locked, so that nobody makes a sub-buffer
// of one while the function queues a command on it.
func (q *queue) runNative(c *stream.NativeCall) {
	call, d := &q.call, q.driver
	*call = Call{
		Call: c.Call, Handles: Handles{uintptr(d.context), uintptr(d.id), uintptr(q.handle)},
		Data: call.Data[:0], Kept: &c.Kept, args: c.Args, bound: call.bound[:0],
	}
	for i := range c.Args {
		var m Data
		if a := &c.Args[i]; a.Mem != nil {
			mem := a.Mem.(*stream.Mem)
			m, call.bound = Data{uintptr(buffer(mem)), a.Offset, a.Size}, call.bound.with(mem)
		}
		call.Data = append(call.Data, m)
	}
	call.bound.lock()
	defer func() {
		call.bound.unlock()
		clear(call.bound)
		call.args, call.bound = nil, call.bound[:0]
	}()
	c.Run(func() error { return c.Func.(Func)(call) })
}

// Within only calls f: OpenCL has no current context.
func (q *queue) Within(f func()) error {
	f()
	return nil
}
