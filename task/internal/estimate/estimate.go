// Package estimate predicts how long kernels and copies take, and how much work each device has.
// A policy needs that to compare devices, and a worker to bound how far its launches run ahead.
//
// A Task passes through the stages Placed, Near and Active, and counts in its device's Load for
// each stage that it has reached. A new measurement corrects those sums at once, since thousands of
// tasks may have been queued while their kernel's time was still a guess.
//
// The package is plain data with no lock of its own: the runtime calls it under Runtime.mu. It
// reads no clock, and is given times as durations since any fixed moment.
package estimate

import (
	"math/bits"
	"time"
)

const (
	// unknownRun stands for a kernel that has run nowhere. With zero, all the tasks of a new kernel
	// would be launched at once, past cancelling (TestLaunchesRunAheadOnlySoFar).
	unknownRun = time.Millisecond
	// CopyLatency is what any copy takes. With zero, moving a few bytes to another device would look
	// free (TestConjugateGradientsMoveLittleMoreThanTheirDirection).
	CopyLatency = 10 * time.Microsecond
)

// A Model is the estimates for some devices. The zero Model has none.
type Model struct {
	devices []*Device
	// All devices share one rate of copies, or noise would tell equal ones apart.
	bytes, seconds float64 // sums in which old samples fade
}

// NewDevice adds a device. All are added before any Timing is made.
func (m *Model) NewDevice() *Device {
	d := &Device{model: m, index: len(m.devices)}
	m.devices = append(m.devices, d)
	return d
}

// CopyTime returns how long one copy is expected to take.
func (m *Model) CopyTime(bytes int64) time.Duration {
	if bytes <= 0 {
		return 0
	}
	// A guess that weighs as much as a small copy keeps tiny ones from deciding the rate.
	const guessBytes, guessRate = 16 << 10, 10e9
	seconds := float64(bytes) * (m.seconds + guessBytes/guessRate) / (m.bytes + guessBytes)
	return CopyLatency + time.Duration(min(seconds, time.Hour.Seconds())*float64(time.Second))
}

// Fetched takes in uploads to d, whose time counts from the end of the ones before at the earliest.
func (d *Device) Fetched(bytes int64, asked, ended time.Duration) {
	const fade = 15.0 / 16
	m, took := d.model, ended-max(asked, d.lastFetched)
	m.bytes, m.seconds = m.bytes*fade+float64(bytes), m.seconds*fade+max(took-CopyLatency, 0).Seconds()
	d.lastFetched = max(d.lastFetched, ended)
}

// A Kernel is the timings of one kernel. The zero Kernel has none.
type Kernel struct {
	bySize   map[size]*Timing
	lastSize size
	last     *Timing // of lastSize, since comparing is several times faster than hashing
}

type size struct{ items, bytes int } // binary logarithms

// A Timing is how long a kernel takes at one size, to within a factor of two. A nil Timing is that
// of a task with no kernel.
type Timing struct {
	on    []deviceTiming
	known bool // it has run somewhere
}

type deviceTiming struct {
	run     time.Duration
	samples int
	tasks   [stages]int // in or past each stage, so that a new estimate can correct the loads
}

// Timing returns the timing of k for a grid, and the bytes of its arguments.
func (m *Model) Timing(k *Kernel, grid [3]int, bytes int64) *Timing {
	s := size{bytes: bits.Len64(uint64(bytes))}
	for _, items := range grid {
		s.items += bits.Len(uint(items))
	}
	if k.last == nil {
		k.bySize = map[size]*Timing{}
	} else if s == k.lastSize {
		return k.last
	}
	t := k.bySize[s]
	if t == nil {
		t = &Timing{on: make([]deviceTiming, len(m.devices))}
		for i := range t.on {
			t.on[i].run = unknownRun
		}
		k.bySize[s] = t
	}
	k.lastSize, k.last = s, t
	return t
}

// On returns the expected time on d.
func (t *Timing) On(d *Device) time.Duration {
	if t == nil {
		return 0
	}
	return t.on[d.index].run
}

// Measured reports whether the kernel has run on d.
func (t *Timing) Measured(d *Device) bool { return t != nil && t.on[d.index].samples > 0 }

// Observe takes in one run on d. Devices that have had none get the same estimate.
func (t *Timing) Observe(d *Device, took time.Duration) {
	own := &t.on[d.index]
	own.samples++
	// The second sample replaces the first, which may include a driver's compiler.
	const memory = 4
	run := own.run + (took-own.run)/time.Duration(min(max(own.samples-1, 1), memory))
	for _, other := range d.model.devices {
		e := &t.on[other.index]
		if other != d && e.samples > 0 {
			continue
		}
		for s, tasks := range e.tasks {
			other.loads[s].Time += time.Duration(tasks) * (run - e.run)
			if !t.known {
				other.loads[s].guesses -= tasks
			}
		}
		e.run = run
	}
	t.known = true
}
