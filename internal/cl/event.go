package cl

import (
	"sync"
	"sync/atomic"

	"github.com/residency/residency/internal/dl"
)

const (
	eventStatus = 0x11D3
	complete    = 0 // earlier states are positive, and failures negative
)

// Status reports whether the command has ended, and with what error. An event
// that cannot be asked has ended with that failure.
func (e Event) Status() (done bool, err error) {
	n, err := number(&api.getEventInfo, 4, uintptr(e), eventStatus)
	switch {
	case err != nil:
		return true, err
	case int32(n) > complete:
		return false, nil
	}
	return true, status(&execution, uintptr(n))
}

// Wait waits for the command. NVIDIA's driver spins meanwhile.
func (e Event) Wait() error {
	f := dl.NewFrame()
	defer f.Free()
	f.Words[0] = uintptr(e)
	return status(&api.waitForEvents, f.Call(&api.waitForEvents, 1, f.Word(0)))
}

// Retained adds a reference, and returns e. That fails only for a handle that is not an event.
func (e Event) Retained() Event {
	_ = call(&api.retainEvent, uintptr(e))
	return e
}

// Release drops a reference.
func (e Event) Release() error { return call(&api.releaseEvent, uintptr(e)) }

// The driver may keep no Go pointer, so a callback finds its channel by number.
var (
	lastNotice atomic.Uintptr
	notices    sync.Map // uintptr to chan struct{}

	onComplete = sync.OnceValue(func() uintptr {
		return dl.Callback(func(_, _, id uintptr) uintptr {
			if done, ok := notices.LoadAndDelete(id); ok {
				close(done.(chan struct{}))
			}
			return 0
		})
	})
)

// Notify returns a channel that is closed once the command has ended, and a
// function to call when the channel is no longer wanted, even after an error.
func (e Event) Notify() (done <-chan struct{}, stop func(), err error) {
	id, c := lastNotice.Add(1), make(chan struct{})
	notices.Store(id, c)
	return c, func() { notices.Delete(id) }, call(&api.setEventCallback, uintptr(e), complete, onComplete(), id)
}

// NewUserEvent makes an event that ends when Complete is called.
func (c Context) NewUserEvent() (Event, error) {
	f := dl.NewFrame()
	defer f.Free()
	return create[Event](f, &api.createUserEvent, uintptr(c))
}

// Complete ends an event from NewUserEvent.
func (e Event) Complete() error { return call(&api.setUserEventStatus, uintptr(e), complete) }
