package tracker

import (
	"context"
	"fmt"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/check"
)

// A Command is what [Memory.Run] launches: a kernel, and the bytes that it uses.
type Command struct {
	Queue  device.Queue // of the memory's device; nil for the device's own
	Kernel device.Kernel

	Global, Local, Offset [3]int // as in device.Launch; a native kernel needs none

	// Data is what the kernel reads and writes. It is acquired as one Async set, and each
	// lease is an argument, in order.
	Data []Access
	// DataArgs, unless it is nil, makes the arguments for Data instead. It is for a kernel
	// that needs another order, or a lease's Strides. It must not end or keep the leases.
	DataArgs func(Leases) []device.Arg
	// Values are the arguments that follow those for Data.
	Values []device.Arg
}

// Run acquires c.Data on m, which is a device, launches the kernel once the bytes are
// ready, and releases the leases after it. It waits as an Async acquire does, and returns
// the launch's event, which later leases and evictions follow without being told.
//
// After an error nothing was launched, and contents are as before. If the event fails,
// written ranges are as [Lease.ReleaseAfter] leaves them.
func (m *Memory) Run(ctx context.Context, c Command) (device.Event, error) {
	if err := m.core().Check(ctx); err != nil {
		return nil, err
	}
	dev := m.Device()
	if dev == nil || check.IsNil(c.Kernel) {
		return nil, fmt.Errorf("tracker: Run needs a device's memory and a kernel: %w", ErrInvalid)
	}
	if check.IsNil(c.Queue) {
		c.Queue = dev.Queue()
	}
	set := make([]Access, len(c.Data))
	for i, a := range c.Data {
		set[i] = a.Async()
	}
	leases, err := m.AcquireAll(ctx, set...)
	if err != nil {
		return nil, err
	}
	defer leases.Cancel() // unless they were released; this also covers a panic in c.DataArgs

	ev, err := c.Queue.Launch(device.Launch{
		Kernel: c.Kernel, Global: c.Global, Local: c.Local, Offset: c.Offset,
		Args: c.arguments(leases), After: leases.Events(),
	})
	if err != nil {
		return nil, fmt.Errorf("tracker: launching %s on %v: %w", c.Kernel.Info().Name, m, err)
	}
	leases.ReleaseAfter(ev)
	return ev, nil
}

func (c *Command) arguments(leases Leases) []device.Arg {
	args := make([]device.Arg, 0, len(leases)+len(c.Values))
	if c.DataArgs != nil {
		args = append(args, c.DataArgs(leases)...)
	} else {
		for _, l := range leases {
			args = append(args, l.Arg())
		}
	}
	return append(args, c.Values...)
}
