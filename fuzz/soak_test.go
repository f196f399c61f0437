package fuzz

import (
	"flag"
	"fmt"
	"os"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/testdev"
)

var soak = flag.Duration("soak", 0, "how long TestSoak goes on after its first few rounds")

// A counted device knows how many allocations, queues and pins are live.
type counted struct {
	device.Device
	objects, bytes atomic.Int64
	budget         int64
	overBudget     atomic.Bool
	built          atomic.Bool
}

func (d *counted) Build(s device.Source) (device.Program, error) {
	d.built.Store(true)
	return d.Device.Build(s)
}

func (d *counted) Alloc(a device.Allocation) (device.Mem, error) {
	m, err := d.Device.Alloc(a)
	if err == nil {
		d.objects.Add(1)
		if d.bytes.Add(m.Size()) > d.budget {
			d.overBudget.Store(true)
		}
	}
	return m, err
}

func (d *counted) Free(m device.Mem) error {
	d.objects.Add(-1)
	d.bytes.Add(-m.Size())
	return d.Device.Free(m)
}

func (d *counted) NewQueue(c device.QueueConfig) (device.Queue, error) {
	q, err := d.Device.NewQueue(c)
	if err != nil {
		return nil, err
	}
	d.objects.Add(1)
	return countedQueue{q, d}, nil
}

func (d *counted) Pin(req device.Pin) (device.Pinned, error) {
	p, err := d.Device.Pin(req)
	if err != nil {
		return nil, err
	}
	d.objects.Add(1)
	return countedPin{p, d}, nil
}

type countedQueue struct {
	device.Queue
	d *counted
}

func (q countedQueue) Close() error {
	q.d.objects.Add(-1)
	return q.Queue.Close()
}

type countedPin struct {
	device.Pinned
	d *counted
}

func (p countedPin) Unpin() error {
	p.d.objects.Add(-1)
	return p.Pinned.Unpin()
}

func liveHeap() uint64 {
	var s runtime.MemStats
	runtime.GC()
	runtime.GC() // empties sync.Pools
	runtime.ReadMemStats(&s)
	return s.HeapAlloc
}

// resident returns the process's resident bytes, or zero if the system does not
// tell. Events and sub-buffers that a backend leaks show only there.
func resident() int {
	var size, pages int
	text, _ := os.ReadFile("/proc/self/statm")
	_, _ = fmt.Sscan(string(text), &size, &pages)
	return pages * os.Getpagesize()
}

func TestSoak(t *testing.T) {
	const (
		goroutines, steps = 64, 50 // in each round
		buffers, size     = 40, 2048
		budget            = buffers * size / 10
		warmUp, atLeast   = 2, 4 // rounds
		heapSlack         = 2 << 20
		residentSlack     = 128 << 20
	)
	var devs []device.Device
	for _, dev := range testdev.OpenCL(t, 2) {
		devs = append(devs, &counted{Device: dev, budget: budget})
	}
	objects := func() (n int64) {
		for _, dev := range devs {
			n += dev.(*counted).objects.Load()
		}
		return n
	}
	// Every allocation takes at least one unit of alignment. The rest are queues.
	objectLimit := 2 * (budget/devs[0].Info().Align + 32)

	c := newCrowd(t, config{tier: tier{t.TempDir(), budget, true}}, devs, buffers, size)
	var base uint64
	var baseResident int
	built := map[device.Device]bool{}
	start, reported := time.Now(), time.Time{}
	for round := 1; !t.Failed() && (round <= atLeast || time.Since(start) < *soak); round++ {
		c.run(*seed<<24|uint64(round), goroutines, steps)
		heap := liveHeap()
		if round <= warmUp {
			base, baseResident = max(base, heap), resident()
		}
		// PoCL's compiler keeps over 100 MB, and the kernel that moves rows is built in whichever round first needs it.
		for _, dev := range devs {
			if dev.(*counted).built.Load() && !built[dev] {
				built[dev], baseResident = true, resident()
			}
		}
		if heap > base+heapSlack || objects() > objectLimit {
			t.Errorf("round %d: the heap went from %d to %d B; %d driver objects of at most %d", round, base, heap, objects(), objectLimit)
		}
		if now := resident(); now > baseResident+residentSlack {
			t.Errorf("round %d: the process went from %d to %d B", round, baseResident, now)
		}
		if time.Since(reported) > 10*time.Second {
			reported = time.Now()
			t.Logf("%d operations: heap %d KiB, process %d MiB, %d driver objects", c.steps.Load(), heap>>10, resident()>>20, objects())
		}
	}
	t.Logf("%d operations in all: heap %d KiB, %d driver objects", c.steps.Load(), liveHeap()>>10, objects())
	if c.close(); !t.Failed() && objects() != 0 {
		t.Errorf("%d driver objects are left after Close", objects())
	}
	for i, dev := range devs {
		if dev.(*counted).overBudget.Load() {
			t.Errorf("device %d went over its budget", i)
		}
	}
}
