package sim

import (
	"context"
	"math"
	"time"

	"github.com/residency/residency/device"
)

// Timing makes commands take time, as they do on a card. Inside a bubble of
// testing/synctest the times are exact and cost nothing. Make the device in the
// bubble that uses it.
//
// A device has four engines, which work at once: one for uploads and copies from
// peers, one for downloads, one for local copies and fills, and one for kernels.
// An engine runs one command at a time, whatever its queue, in the order in which
// they become ready. The order of those that become ready at the same instant is
// not fixed. A command touches memory when its time is up. A mark takes no time,
// and nor does a call.
type Timing struct {
	Upload, Download Link
	Local            Link // copies within the device, and fills
	Peer             Link // copies from another device, whose engines stay free

	// Kernel returns how long a launch takes; if it is nil, no time. It is called
	// once for each launch, when that is ready, from many goroutines. It may read
	// the arguments. A panic fails the launch. The library launches kernels of its own,
	// such as "residency_rows", so go by the name.
	Kernel func(name string, call *device.Call) time.Duration

	// FreeWaits makes Free wait for every command that is queued on the device,
	// as cuMemFree does.
	FreeWaits bool
}

// A Link is the cost of a copy, which holds its engine for Latency plus its bytes
// divided by Bandwidth. A field that is not positive costs nothing.
type Link struct {
	Latency   time.Duration
	Bandwidth float64 // bytes per second
}

// longest bounds the parts of one command's time, so that sums do not overflow.
const longest = 365 * 24 * time.Hour

// Time returns how long one copy of that many bytes takes.
func (l Link) Time(bytes int64) time.Duration {
	t := min(max(l.Latency, 0), longest)
	if l.Bandwidth > 0 && bytes > 0 {
		t += time.Duration(math.Round(min(float64(bytes)*float64(time.Second)/l.Bandwidth, float64(longest))))
	}
	return t
}

// An engine gives each command the next free span of time. No command holds a
// lock while its time passes, since that would stop a bubble's clock.
type engine struct {
	// Guarded by mu.
	free time.Time     // when the last span ends
	busy time.Duration // the sum of the spans that have ended
}

type engines struct{ upload, download, local, kernel engine }

// demand returns the engine that c needs, and for how long.
func (d *Device) demand(c *command) (e *engine, took time.Duration, err error) {
	t, size := d.timing, c.width*c.rows
	switch c.op {
	case Upload:
		return &d.engines.upload, t.Upload.Time(size), nil
	case Peer:
		return &d.engines.upload, t.Peer.Time(size), nil
	case Download:
		return &d.engines.download, t.Download.Time(size), nil
	case Local, Fill:
		return &d.engines.local, t.Local.Time(size), nil
	}
	if c.kernel != nil && t.Kernel != nil {
		err = c.kernel.guard(func() error {
			took = min(t.Kernel(c.kernel.name, c.call), longest)
			return nil
		})
	}
	return &d.engines.kernel, took, err
}

// occupy waits for c's turn on its engine, and then for c's time to pass. Like
// start, it returns an error if c must not touch memory.
func (q *queue) occupy(c *command) error {
	d := q.dev
	e, took, err := d.demand(c)
	if took <= 0 {
		return err
	}
	mu.Lock()
	if now := time.Now(); e.free.Before(now) {
		e.free = now
	}
	e.free = e.free.Add(took)
	timer := time.NewTimer(time.Until(e.free))
	mu.Unlock()
	defer timer.Stop()
	select {
	case <-timer.C:
	case <-d.alive.Done():
		return device.ErrLost
	}
	mu.Lock()
	defer mu.Unlock()
	e.busy += took
	return c.usable(d)
}

// awaitQueued waits for the commands that are queued on the device now.
func (d *Device) awaitQueued() {
	var last []*event
	mu.Lock()
	for q := range d.queues {
		if q.last != nil {
			last = append(last, q.last)
		}
	}
	mu.Unlock()
	for _, e := range last {
		_ = e.wait(context.Background()) // the error belongs to the event's holder
	}
}
