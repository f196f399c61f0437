package clmem

import (
	"errors"
	"math"

	"github.com/residency/residency/internal/cl"
	"github.com/residency/residency/internal/sigguard"
	"github.com/residency/residency/internal/stream"
)

// Handles are the driver's objects behind a device.
type Handles struct {
	Context uintptr // cl_context
	Device  uintptr // cl_device_id
	Queue   uintptr // cl_command_queue, in order
}

// Open opens the device at an index into [Devices]; 0 is a GPU if there is one.
// A device may be opened many times, and each has a new context.
func Open(index int) (*Device, error) {
	all, err := Devices()
	if err != nil {
		return nil, err
	}
	if index < 0 || index >= len(all) {
		return nil, stream.Invalid("no OpenCL device %d among %d", index, len(all))
	}
	return all[index].open()
}

func (d Descriptor) open() (*Device, error) {
	defer sigguard.Enter().Leave()
	context, err := d.id.NewContext()
	if err != nil {
		return nil, err
	}
	return d.start(context, 0)
}

// Wrap returns a device that works in the caller's context, and whose own queue
// is the caller's queue, or a new one if h.Queue is zero. It holds references to
// them until Close, and never drops the caller's. A queue that runs commands out
// of order is refused.
//
// OpenCL cannot check a handle: one that is not live may crash the process.
func Wrap(h Handles) (*Device, error) {
	defer sigguard.Enter().Leave()
	if h.Context == 0 || h.Device == 0 {
		return nil, stream.Invalid("wrapping needs a context and a device")
	}
	if err := cl.Load(); err != nil {
		return nil, err
	}
	if err := checkQueue(h); err != nil {
		return nil, err
	}
	d, err := describe(cl.Device(h.Device))
	if err != nil {
		return nil, err
	}
	if err := cl.Context(h.Context).Retain(); err != nil {
		return nil, err
	}
	return d.start(cl.Context(h.Context), cl.Queue(h.Queue))
}

func checkQueue(h Handles) error {
	if h.Queue == 0 {
		return nil
	}
	q := cl.Queue(h.Queue)
	context, err1 := q.Number(cl.QueueContext)
	id, err2 := q.Number(cl.QueueDevice)
	flags, err3 := q.Number(cl.QueueProperties)
	switch err := errors.Join(err1, err2, err3); {
	case err != nil:
		return err
	case uintptr(context) != h.Context || uintptr(id) != h.Device:
		return stream.Invalid("queue belongs to another context or device")
	case flags&cl.OutOfOrder != 0:
		return stream.Invalid("queue runs commands out of order")
	}
	return nil
}

// start takes over a reference to the context, even if it fails.
func (d Descriptor) start(context cl.Context, own cl.Queue) (*Device, error) {
	drv := &driver{
		context: context, id: d.id, name: d.Info.Name, maker: d.maker,
		localMemory: d.Info.LocalMemory, align: d.Info.Align, traits: d.traits,
		callers: d.traits.lane(callersKernels),
	}
	var err error
	if d.traits.lazy {
		if drv.service, err = context.NewQueue(d.id, 0); err != nil {
			return nil, errors.Join(err, drv.Close())
		}
	}
	if own == 0 {
		own, err = context.NewQueue(d.id, 0)
	} else {
		err = own.Retain()
	}
	if err != nil {
		return nil, errors.Join(err, drv.Close())
	}
	q := drv.addQueue(own)
	core := stream.New(drv, q, stream.Config{
		Info:      d.Info,
		Spin:      d.traits.spin,
		PollUpTo:  d.traits.pollUpTo,
		MaxPitch:  math.MaxInt32, // OpenCL states no limit, but copy engines have one
		WholeRows: true,
		Stages:    d.traits.stages,
		Exclusive: !d.traits.disjoint,

		AcceptsNative:  acceptsNative,
		NativeCompiles: !d.traits.quiet,
	})
	return &Device{core, drv, q, Handles{uintptr(context), uintptr(d.id), uintptr(own)}}, nil
}
