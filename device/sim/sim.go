// Package sim provides devices that live in host memory and run kernels written
// in Go. They need no driver, which makes them the default where there is no
// accelerator, and they are stricter than any driver, which makes them the test
// double.
//
// Queues are asynchronous, and have a goroutine only while they have work.
// Fresh and freed memory holds [Poison]. Misuse that a driver would punish with
// wrong bytes fails the call or the event, and is kept in [Device.Violations].
// Tests steer a device with [Device.Stall], [Device.Block], [Device.Fail] and
// [Device.Lose]. With a [Timing], commands take time.
package sim

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math/bits"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/hostmem"
)

// mu guards the bookkeeping of every device. It is never held while a command
// runs or anything waits. A lock per device was rejected because
// events, peer copies and host memory all tie devices together, so that judging
// one command would need several locks at once.
var mu sync.Mutex

// Config describes a device. A size that is not positive takes its default.
type Config struct {
	Capacity int64  // bytes of memory; 1 GiB by default
	Align    int64  // of kernel arguments, rounded up to a power of two; 128 by default
	MaxAlloc int64  // the largest allocation; Capacity by default, and at most
	Name     string // "sim" by default
	Kind     device.Kind

	// Granularity, rounded up to a power of two, is the unit in which allocations
	// and mirrored pins take memory. By default they take exactly their size.
	Granularity int64

	// Peer allows copies to and from other devices that have Peer.
	Peer bool
	// Pinning is reported by Info. With PinMirrored, pins take device memory.
	Pinning device.Pinning
	// Shuffle, unless it is zero, seeds short delays that change the order in
	// which commands on different queues finish.
	Shuffle uint64
	// Timing, unless it is nil, makes commands take time, and sets
	// Info.CopyEngine. New copies it.
	Timing *Timing
}

// Counters is a snapshot of what a device has done.
type Counters struct {
	// Bytes written by commands that succeeded. A peer copy counts on the
	// device that receives it.
	Uploaded, Downloaded, Local, Peer, Filled int64

	Allocated int64 // bytes in use now, mirrored pins and Granularity included
	Peak      int64 // the most that Allocated has been
	Pinned    int64 // host bytes pinned now

	Allocs, Frees    int64 // allocations made, and returned by Free
	Copies, Launches int64 // commands accepted, whether or not they have ended
	Queues           int64 // from NewQueue and not yet closed

	// How long each engine of a Timing has worked. A command counts when its time
	// is up, even if it then fails.
	UploadTime, DownloadTime, LocalTime, KernelTime time.Duration

	// Calls counts whatever would enter a real driver, Poll and Wait included.
	// Info, Err, Reaches, Queue, Size and the test controls do not count.
	Calls int64
}

// A Device is a simulated accelerator. It implements [device.Device].
type Device struct {
	// Immutable.
	info    device.Info
	peer    bool
	shuffle uint64
	timing  *Timing // nil if commands take no time
	main    *queue
	alive   context.Context // ends when the device is lost
	kill    context.CancelFunc

	calls        atomic.Int64
	lost, closed atomic.Bool // set under mu

	// Guarded by mu.
	count      Counters // all but Calls and the times
	engines    engines
	mems       map[*memory]struct{}
	pins       []*pin
	queues     map[*queue]struct{} // main included
	queuesMade uint64
	stalls     []*Gate
	blocks     []*Gate
	faults     []*fault
	violations []error
}

var _ device.Device = (*Device)(nil)

// New returns a device. It holds nothing but Go memory, so Close is optional.
func New(c Config) *Device {
	if c.Capacity <= 0 {
		c.Capacity = 1 << 30
	}
	if c.Align <= 0 {
		c.Align = 128
	}
	if c.MaxAlloc <= 0 {
		c.MaxAlloc = c.Capacity
	}
	if c.Name == "" {
		c.Name = "sim"
	}
	d := &Device{
		info: device.Info{
			Name:          c.Name,
			Vendor:        "residency",
			Backend:       "sim",
			Kind:          c.Kind,
			Capacity:      c.Capacity,
			MaxAlloc:      min(c.MaxAlloc, c.Capacity),
			Align:         powerOfTwo(c.Align),
			Pinning:       c.Pinning,
			Units:         1,
			MaxGroup:      1024,
			MaxGroupSize:  [3]int{1024, 1024, 64},
			LocalMemory:   48 << 10,
			Languages:     device.Go,
			LaunchOffsets: true,
			NativeAPI:     nativeAPI,
		},
		peer:    c.Peer,
		shuffle: c.Shuffle,
		mems:    map[*memory]struct{}{},
	}
	d.info.Gauge = gauge{d}
	if hostmem.CanShare {
		d.info.Card = device.SimulatedCard
	}
	if c.Granularity > 0 {
		d.info.Granularity = powerOfTwo(c.Granularity)
	}
	if c.Timing != nil {
		timing := *c.Timing
		d.timing, d.info.CopyEngine = &timing, true
	}
	d.alive, d.kill = context.WithCancel(context.Background())
	d.main = &queue{dev: d}
	d.queues = map[*queue]struct{}{d.main: {}}
	return d
}

// powerOfTwo rounds a positive n up to a power of two.
func powerOfTwo(n int64) int64 { return 1 << min(bits.Len64(uint64(n-1)), 62) }

// Info describes the device.
func (d *Device) Info() device.Info { return d.info }

// Err returns ErrClosed after Close, ErrLost after Lose, and otherwise nil.
func (d *Device) Err() error {
	switch {
	case d.closed.Load():
		return d.wrap(device.ErrClosed)
	case d.lost.Load():
		return d.wrap(device.ErrLost)
	}
	return nil
}

// Reaches reports whether src is another simulated device, and both have Peer.
func (d *Device) Reaches(src device.Device) bool {
	s, _ := src.(*Device)
	return s != nil && s != d && s.peer && d.peer
}

// Close waits for queued commands, stalled ones too, then frees all memory and
// ends all pins.
func (d *Device) Close() error {
	d.calls.Add(1)
	mu.Lock()
	d.closed.Store(true)
	queues := slices.Collect(maps.Keys(d.queues))
	mu.Unlock()
	var ofQueues error
	for _, q := range queues {
		ofQueues = errors.Join(ofQueues, q.shut())
	}

	mu.Lock()
	var idle []*memory
	var err error
	for m := range d.mems {
		if m.users == 0 {
			idle = append(idle, m)
		} else if !d.lost.Load() {
			err = d.violate("Close while a peer's unfinished copy uses %v", m)
		}
		m.release()
	}
	for len(d.pins) > 0 {
		d.pins[0].release()
	}
	mu.Unlock()
	for _, m := range idle {
		err = errors.Join(err, m.discard())
	}
	return errors.Join(err, ofQueues)
}

// Counters returns a consistent snapshot.
func (d *Device) Counters() Counters {
	mu.Lock()
	defer mu.Unlock()
	c := d.count
	c.Calls = d.calls.Load()
	c.UploadTime, c.DownloadTime = d.engines.upload.busy, d.engines.download.busy
	c.LocalTime, c.KernelTime = d.engines.local.busy, d.engines.kernel.busy
	return c
}

// maxViolations bounds what a program that keeps misusing a device can leak.
const maxViolations = 100

// Violations returns the first hundred misuses of the device, oldest first:
//
//   - a use after free, or a second Free;
//   - Free or Unpin of memory that an unfinished command uses;
//   - a misaligned kernel argument;
//   - two unfinished commands, one of which writes a byte that the other uses,
//     with no order between them through queues and After.
//
// Each wraps device.ErrInvalid, and was also the error of a call or an event.
//
// Conflicts are exact to the byte, and are found across devices and in host
// memory. The later command is refused, and its device records the violation.
// An event from elsewhere may hide an order, so a command that follows one is
// judged only when it is about to run.
func (d *Device) Violations() []error {
	mu.Lock()
	defer mu.Unlock()
	return slices.Clone(d.violations)
}

// violate records a misuse and returns it. The caller holds mu.
func (d *Device) violate(format string, args ...any) error {
	err := d.invalid(format, args...)
	if len(d.violations) < maxViolations {
		d.violations = append(d.violations, err)
	}
	return err
}

func (d *Device) invalid(format string, args ...any) error {
	return d.wrap(fmt.Errorf("%w: %s", device.ErrInvalid, fmt.Sprintf(format, args...)))
}

func (d *Device) wrap(err error) error { return fmt.Errorf("%s: %w", d.info.Name, err) }
