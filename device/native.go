package device

import (
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/residency/residency/internal/sigguard"
)

// A Native is a form of a kernel: a Go function that gets a backend's own queue and
// handles, and enqueues work there, usually through a library such as cuBLAS. Each
// backend has a type for it: clmem.Func, cumem.Func and sim.Func.
//
// A launch calls the function once, and needs no grid. What the function enqueues
// follows the launch's After and the queue's earlier commands, which may not have
// ended yet. The launch's event follows what it enqueues.
//
// The call may come during Launch, or later on another goroutine, or never if the
// launch is skipped. Calls for one queue do not overlap, but those for different queues
// do, even of one device. So a library that is not thread-safe, such as CLBlast 1.5.3,
// needs one mutex around all its calls. The function must not call the device, its
// queues or its events, and what it gets is good only until it returns.
//
// An error or a panic fails the event, once all that was enqueued has ended. Launch
// does not return it, as an error there means that nothing was queued.
type Native interface {
	// API is the Info.NativeAPI of the devices that can call the function.
	API() string
}

// Kept holds what native functions keep for one queue; see [Keep]. The zero value is
// empty. It is not safe for concurrent use, which the calls of one queue do not need.
type Kept struct {
	values []keptValue // oldest first
}

type keptValue struct {
	key   any // a nil pointer to the type that Keep was given, which may be an interface
	value io.Closer
}

// Keep returns the queue's value of type T, such as a library's handle. It calls open
// if there is none yet; after an error there is still none. The value is closed with
// the queue, after its commands have ended and with the backend's context current.
func Keep[T io.Closer](k *Kept, open func() (T, error)) (T, error) {
	var none T
	if k == nil || open == nil {
		return none, fmt.Errorf("%w: Keep needs a Kept and a function", ErrInvalid)
	}
	key := any((*T)(nil))
	for _, v := range k.values {
		if v.key == key {
			return v.value.(T), nil
		}
	}
	defer sigguard.Enter().Leave() // a library may start a compiler here
	value, err := open()
	switch {
	case err != nil:
		return none, err
	case any(value) == nil:
		return none, fmt.Errorf("%w: Keep's function returned nil", ErrInvalid)
	}
	k.values = append(k.values, keptValue{key, value})
	return value, nil
}

// Close closes the values, newest first, and forgets them. It is for backends.
func (k *Kept) Close() (err error) {
	values := k.values
	k.values = nil
	for _, v := range slices.Backward(values) {
		err = errors.Join(err, v.value.Close())
	}
	return err
}
