package cu

import "github.com/residency/residency/internal/dl"

// PerThreadStream names a different stream on each thread.
const PerThreadStream Stream = 2

const (
	streamNonBlocking  = 0x1
	eventDisableTiming = 0x2
)

// NewStream makes a stream that does not synchronise with the default one.
func (l *Lib) NewStream() (Stream, error) { return get[Stream](l, &l.streamCreate, streamNonBlocking) }

// DestroyStream destroys a stream.
func (l *Lib) DestroyStream(s Stream) error { return l.call(&l.streamDestroy, uintptr(s)) }

// StreamContext returns the context of a stream.
func (l *Lib) StreamContext(s Stream) (Context, error) {
	f := dl.NewFrame()
	defer f.Free()
	err := l.status(&l.streamContext, f.Call(&l.streamContext, uintptr(s), f.Word(0)))
	return Context(f.Words[0]), err
}

// Finish waits for a stream. By default the driver spins meanwhile.
func (l *Lib) Finish(s Stream) error { return l.call(&l.streamSync, uintptr(s)) }

// Follow makes what is next queued on s wait for what e has recorded so far.
func (l *Lib) Follow(s Stream, e Event) error {
	return l.call(&l.streamWait, uintptr(s), uintptr(e), 0)
}

// NewEvent makes an event that keeps no time, and can only be queried. One that can wake a
// thread holds its stream up for an interrupt: 22 µs on an H200, where a launch takes 4.
func (l *Lib) NewEvent() (Event, error) { return get[Event](l, &l.eventCreate, eventDisableTiming) }

// DestroyEvent destroys an event.
func (l *Lib) DestroyEvent(e Event) error { return l.call(&l.eventDestroy, uintptr(e)) }

// Record makes e stand for everything queued on s so far.
func (l *Lib) Record(e Event, s Stream) error { return l.call(&l.eventRecord, uintptr(e), uintptr(s)) }

// Query reports whether what e recorded has ended, and with what error.
func (l *Lib) Query(e Event) (done bool, err error) {
	result := dl.Call(&l.eventQuery, uintptr(e))
	if int32(result) == notReady {
		return false, nil
	}
	return true, l.status(&l.eventQuery, result)
}
