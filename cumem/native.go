package cumem

import (
	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/stream"
)

const nativeAPI = "cuda"

// A Func is a [device.Native] for CUDA. It runs on a locked thread whose current context
// is the device's, and enqueues its work on the call's Stream.
type Func func(*Call) error

// API returns "cuda".
func (Func) API() string { return nativeAPI }

// A Call is what a Func gets.
type Call struct {
	device.Call // the grid, and the arguments that are values
	Handles     // with the stream of the launch's queue

	Data []Data       // one for each argument; zero unless that lies in device memory
	Kept *device.Kept // for device.Keep; each queue has its own
}

// Data is an argument in device memory.
type Data struct {
	Pointer uint64 // CUdeviceptr of its first byte
	Size    int64
}

func acceptsNative(f device.Native) bool {
	ours, _ := f.(Func)
	return ours != nil
}

func (q *queue) Call(c *stream.NativeCall, s stream.Sync) (uintptr, error) {
	q.call = Call{
		Call: c.Call, Handles: Handles{uintptr(q.driver.context), uintptr(q.handle)},
		Data: q.call.Data[:0], Kept: &c.Kept,
	}
	for i := range c.Args {
		var m Data
		if a := &c.Args[i]; a.Mem != nil {
			m = Data{uint64(address(a.Mem.(*stream.Mem), a.Offset)), a.Size}
		}
		q.call.Data = append(q.call.Data, m)
	}
	return q.enqueue(s, func() error {
		c.Run(func() error { return c.Func.(Func)(&q.call) })
		return nil
	})
}

func (q *queue) Within(f func()) error {
	return q.driver.do(func() error {
		f()
		return nil
	})
}
