package sim

import (
	"errors"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/native"
)

const nativeAPI = "sim"

// A Func is a [device.Native] for a simulated device. It stands in for a call of a
// library: it has no access to device memory, and enqueues work that has. With a
// [Timing], the whole launch takes the time of one kernel of its name.
type Func func(*Call) error

// API returns "sim".
func (Func) API() string { return nativeAPI }

// A Call is what a Func gets.
type Call struct {
	device.Call              // the grid, and the arguments that are values
	Kept        *device.Kept // for device.Keep; each queue has its own

	work []device.Func
}

// Enqueue adds work, which gets all the launch's arguments. It runs in order once the Func
// has returned, even if that failed. Its error or panic fails the launch and ends the work.
func (c *Call) Enqueue(work device.Func) { c.work = append(c.work, work) }

func acceptsNative(f device.Native) bool {
	ours, _ := f.(Func)
	return ours != nil
}

// runNative is execute for a native function. The caller is the queue's runner.
func (c *command) runNative() error {
	k := c.kernel
	call := &Call{Call: *c.call, Kept: &c.event.q.kept}
	call.Args = c.valueArgs
	failure := k.guard(func() error { return k.native(call) })
	for _, work := range call.work {
		if err := k.guard(func() error { return work(c.call) }); err != nil {
			return errors.Join(failure, err)
		}
	}
	return failure
}

// closeKept closes what native functions kept for q, which is closed and has no runner.
func (q *queue) closeKept() error {
	mu.Lock()
	kept := q.kept
	q.kept = device.Kept{}
	mu.Unlock()
	return native.Protect(kept.Close)
}
