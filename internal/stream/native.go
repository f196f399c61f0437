package stream

import (
	"errors"
	"fmt"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/check"
	"github.com/residency/residency/internal/native"
	"github.com/residency/residency/internal/sigguard"
)

// A NativeQueue is a Queue of a driver whose Info has a NativeAPI.
type NativeQueue interface {
	// Call queues the waits of s, passes c.Run a function that calls c.Func, and then
	// returns an event, however that went. One queue's calls do not overlap.
	Call(c *NativeCall, s Sync) (uintptr, error)
	// Within runs f with the driver's context current.
	Within(f func()) error
}

// A NativeCall is one launch of a native function. A queue has one, which belongs to
// its issuer and is reused.
type NativeCall struct {
	Func device.Native // one that Config.AcceptsNative
	Args []device.Arg  // each Mem is a *Mem
	Call device.Call   // the grid and the values
	Kept device.Kept

	failure error
	made    bool // a function has been called, so Kept may hold something
}

// Run calls f, and keeps its error or panic for the command's event.
func (c *NativeCall) Run(f func() error) { c.failure = native.Failure(native.Protect(f)) }

// anyLaunch is the Function of a native kernel, whose parameters nobody can check.
type anyLaunch struct{}

func (anyLaunch) Params() []check.Param     { return nil }
func (anyLaunch) Check(device.Launch) error { return nil }

func (c *command) isNative() bool { return c.kernel != nil && c.kernel.native != nil }

// callNative gives the driver a launch of a native function. The function's failure is
// not the driver's: it may have enqueued work, so its event ends only after that.
func (q *queue) callNative(c *command, s Sync) (uintptr, error) {
	if q.dev.cfg.NativeCompiles {
		defer sigguard.Enter().Leave()
	}
	call := &q.nativeCall
	call.Func, call.Args, call.failure, call.made = c.kernel.native, c.launch.Args, nil, true
	native.Describe(&call.Call, &c.launch)
	event, err := q.native.(NativeQueue).Call(call, s)
	if call.failure != nil {
		c.failure = fmt.Errorf("kernel %s: %w", c.kernel.info.Name, call.failure)
	}
	call.Func, call.Args = nil, nil
	clear(call.Call.Args)
	return event, err
}

var errGoexit = errors.New("a native function ended its goroutine")

// issueNative is issue for a native function, which may end its goroutine, as t.Fatal does.
func (q *queue) issueNative(c *command, e *event) error {
	returned := false
	defer func() {
		if !returned {
			q.endPartial(e, errGoexit)
		}
	}()
	err := q.issueAny(c, e)
	returned = true
	return err
}

// closeKept closes what native functions kept. The queue has no command and no issuer.
// Their errors say nothing about the device, so they are not noted.
func (q *queue) closeKept() (err error) {
	if !q.nativeCall.made {
		return nil
	}
	entered := q.native.(NativeQueue).Within(func() { err = native.Protect(q.nativeCall.Kept.Close) })
	return errors.Join(err, q.dev.released(entered))
}
