package stream_test

import (
	"context"
	"sync"
	"testing"

	"go.uber.org/goleak"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/check"
	"github.com/residency/residency/internal/stream"
	td "github.com/residency/residency/internal/testdev"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A fake is a driver, and all its queues. It moves no bytes. Its events are
// numbered from one, and finish in that order when the test says so.
type fake struct {
	t *testing.T

	mu      sync.Mutex
	changed sync.Cond
	// Guarded by mu.
	issued, finished      uintptr
	live                  map[uintptr]int // unreleased events, and their sleepers
	results               map[uintptr]error
	refuse                func(stream.Transfer) error
	copies                []stream.Transfer
	fills                 [][2]int64   // an offset and a size
	waits                 [][2]uintptr // an event, and one that it waits for
	flushes, queries      int
	sleepers, maxSleepers int
}

const all = ^uintptr(0)

// newFake returns a device that is closed, and checked for leaks, when the test ends.
func newFake(t *testing.T, cfg stream.Config) (*fake, *stream.Device) {
	f := &fake{t: t, live: map[uintptr]int{}, results: map[uintptr]error{}}
	f.changed.L = &f.mu
	cfg.Info = device.Info{Name: "fake", MaxAlloc: 1 << 40, Align: 1, Pinning: device.PinHost, Languages: device.PTX}
	cfg.MaxPitch = 1000
	d := stream.New(f, f, cfg)
	t.Cleanup(func() {
		f.finish(all)
		td.OK(t, d.Close())
		if len(f.live) > 0 {
			t.Errorf("%d events were never released", len(f.live))
		}
	})
	return f, d
}

func (f *fake) locked(do func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	do()
	f.changed.Broadcast()
}

func (f *fake) finish(through uintptr) { f.locked(func() { f.finished = through }) }

func (f *fake) until(holds func() bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for !holds() {
		f.changed.Wait()
	}
}

// check needs f.mu.
func (f *fake) check(event uintptr) {
	if _, ok := f.live[event]; !ok {
		f.t.Errorf("event %d was used after its release", event)
	}
}

func (f *fake) Mark(s stream.Sync) (event uintptr, err error) {
	f.locked(func() {
		if s.Event {
			f.issued++
			event, f.live[f.issued] = f.issued, 0
		}
		for _, e := range s.After {
			f.check(e)
			f.waits = append(f.waits, [2]uintptr{event, e})
		}
	})
	return event, nil
}

func (f *fake) Copy(t stream.Transfer, s stream.Sync) (_ uintptr, err error) {
	f.locked(func() {
		if f.refuse != nil {
			err = f.refuse(t)
		}
		if err == nil {
			f.copies = append(f.copies, t)
		}
	})
	if err != nil {
		return 0, err
	}
	return f.Mark(s)
}

func (f *fake) Fill(_ *stream.Mem, offset, size int64, _ byte, s stream.Sync) (_ uintptr, err error) {
	f.locked(func() {
		if f.refuse != nil {
			err = f.refuse(stream.Transfer{Dst: stream.End{Offset: offset}, Width: size, Rows: 1})
		}
		f.fills = append(f.fills, [2]int64{offset, size})
	})
	if err != nil {
		return 0, err
	}
	return f.Mark(s)
}

func (f *fake) Launch(_ stream.Function, _ device.Launch, s stream.Sync) (uintptr, error) {
	return f.Mark(s)
}

func (f *fake) Query(event uintptr) (done bool, err error) {
	f.locked(func() {
		f.check(event)
		f.queries++
		if done = event <= f.finished; done {
			err = f.results[event]
		}
	})
	return done, err
}

func (f *fake) Sleep(event uintptr) {
	f.locked(func() {
		f.check(event)
		f.live[event]++
		f.sleepers++
		f.maxSleepers = max(f.maxSleepers, f.sleepers)
	})
	f.until(func() bool { return event <= f.finished })
	f.locked(func() {
		f.live[event]--
		f.sleepers--
	})
}

func (f *fake) Release(event uintptr) {
	f.locked(func() {
		f.check(event)
		if f.live[event] > 0 {
			f.t.Errorf("event %d was released under a sleeper", event)
		}
		delete(f.live, event)
	})
}

func (f *fake) Flush() error {
	f.locked(func() { f.flushes++ })
	return nil
}

func (f *fake) Alloc(size int64) (stream.Block, error)                         { return stream.Block{Size: size}, nil }
func (f *fake) AllocShared(size int64, _ *device.Shared) (stream.Block, error) { return f.Alloc(size) }
func (f *fake) Free(stream.Block, bool) error                                  { return nil }
func (f *fake) Pin(device.Pin) (any, error)                                    { return nil, nil }
func (f *fake) Unpin(any) error                                                { return nil }
func (f *fake) Reaches(stream.Driver) bool                                     { return false }
func (f *fake) NewQueue() (stream.Queue, error)                                { return f, nil }
func (f *fake) Build(device.Source) (stream.Module, error)                     { return new(fakeModule), nil }
func (f *fake) Finish() error                                                  { return nil }
func (f *fake) Close() error                                                   { return nil }

// A fakeModule is also its only function.
type fakeModule struct{ released bool }

func (m *fakeModule) Function(string) (stream.Function, error) { return m, nil }
func (m *fakeModule) Params() []check.Param                    { return nil }
func (m *fakeModule) Check(device.Launch) error                { return nil }
func (m *fakeModule) Release() error                           { m.released = true; return nil }

// A gate is a foreign event that succeeds when it is closed.
type gate chan struct{}

func (g gate) Wait(ctx context.Context) error {
	select {
	case <-g:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (g gate) Poll() (bool, error) {
	select {
	case <-g:
		return true, nil
	default:
		return false, nil
	}
}

func mark(t *testing.T, q device.Queue, after ...device.Event) device.Event {
	e, err := q.Mark(device.Mark{After: after})
	if err != nil {
		t.Fatal(err)
	}
	return e
}

func newQueue(t *testing.T, d *stream.Device) device.Queue {
	return td.Must(d.NewQueue(device.QueueConfig{}))(t)
}

func alloc(t *testing.T, d *stream.Device, size int64) device.Mem {
	return td.Must(d.Alloc(device.Allocation{Size: size}))(t)
}

func pending(t *testing.T, what string, e device.Event) {
	t.Helper()
	if done, err := e.Poll(); done {
		t.Errorf("%s ended too soon, with error %v", what, err)
	}
}
