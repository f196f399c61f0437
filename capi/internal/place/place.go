// Package place gives leases as a caller outside Go needs them: as addresses, and ordered on the
// caller's streams instead of by events.
package place

import (
	"cmp"
	"context"
	"errors"
	"unsafe"

	"github.com/residency/residency/device"
	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/tracker"
)

// A Stream is a CUstream. Zero is the device's own.
type Stream uintptr

// A Place is a memory, and the way to reach its bytes from outside Go.
type Place struct {
	Memory  *tracker.Memory
	backend backend // nil for the host
}

// A backend is what differs between devices.
type backend interface {
	address(device.Mem) (uint64, error)
	// await orders what is next put on the device's own stream after the events.
	await(context.Context, []device.Event) error
	// join orders what is next put on one stream after all that is on the other.
	join(waiter, first Stream) error
	Close() error
}

// Host returns the host of t.
func Host(t *tracker.Tracker) *Place { return &Place{Memory: t.Host()} }

// attach closes b if it fails. A budget of zero is the tracker's default.
func attach(t *tracker.Tracker, dev device.Device, b backend, budget int64) (*Place, error) {
	var option tracker.MemoryOption
	if budget != 0 {
		option = tracker.Budget(budget)
	}
	m, err := t.Attach(dev, option)
	if err != nil {
		return nil, errors.Join(err, b.Close())
	}
	return &Place{m, b}, nil
}

// Close closes the device, once its tracker has ended.
func (p *Place) Close() error {
	if p.backend == nil {
		return nil
	}
	return p.backend.Close()
}

// Sim attaches a simulated device. It has no streams, so the caller waits for its events. timing may be nil.
func Sim(t *tracker.Tracker, budget int64, timing *sim.Timing) (*Place, error) {
	dev := sim.New(sim.Config{Capacity: 1 << 40, Align: 256, Timing: timing}) // any budget fits, and leases are aligned as on CUDA
	return attach(t, dev, simulated{dev}, cmp.Or(budget, 1<<30))
}

type simulated struct{ *sim.Device }

func (s simulated) address(m device.Mem) (uint64, error) { return addressOf(s.Bytes(m)), nil }

func (simulated) join(_, _ Stream) error { return nil }

func (simulated) await(ctx context.Context, events []device.Event) error {
	for _, e := range events {
		if err := e.Wait(ctx); err != nil {
			return err
		}
	}
	return nil
}

// addressOf is for bytes that a lease keeps alive. Go's heap does not move.
func addressOf(b []byte) uint64 { return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(b)))) }
