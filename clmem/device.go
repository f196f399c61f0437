package clmem

import (
	"context"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/cl"
	"github.com/residency/residency/internal/sigguard"
	"github.com/residency/residency/internal/stream"
)

// A Device is an open OpenCL device, from [Open] or [Wrap]. It is a
// [device.Device], and is safe for concurrent use. Nothing of it is released
// until Close.
type Device struct {
	core    *stream.Device
	driver  *driver
	own     *queue
	handles Handles
}

var _ device.Device = (*Device)(nil)

// Info describes the device.
func (d *Device) Info() device.Info { return d.core.Info() }

// Err returns nil until the device is lost or closed.
func (d *Device) Err() error { return d.core.Err() }

// Alloc makes a buffer. On a GPU it also uses the buffer once, so that a lack of
// memory shows here and not in a later command.
func (d *Device) Alloc(a device.Allocation) (device.Mem, error) { return d.core.Alloc(a) }

// Free releases a buffer and its cached sub-buffers. Of an imported one, it
// releases only the sub-buffers.
func (d *Device) Free(m device.Mem) error { return d.core.Free(m) }

// Pin locks host memory on NVIDIA's driver, which takes as much device memory
// again. Nothing may write to the memory during the call. Other drivers, and
// read-only memory, give [errors.ErrUnsupported].
func (d *Device) Pin(p device.Pin) (device.Pinned, error) { return d.core.Pin(p) }

// Reaches reports whether src is the same OpenCL device in the same context, on
// a driver that allows concurrent use of one buffer. Different devices in one
// context do not reach each other: the driver would move whole buffers between
// them, outside any budget.
func (d *Device) Reaches(src device.Device) bool {
	other, _ := src.(*Device)
	return other != nil && d.core.Reaches(other.core)
}

// Queue returns the device's own queue, which is Handles().Queue.
func (d *Device) Queue() device.Queue { return d.core.Queue() }

// NewQueue makes another in-order queue.
func (d *Device) NewQueue(c device.QueueConfig) (device.Queue, error) { return d.core.NewQueue(c) }

// Build builds src.OpenCLBinary, or src.OpenCL if there is no binary or it is
// damaged, another driver's or refused. The binary is from [Device.Binary], or is the
// driver's own. If it does not tell its kernels' parameters, src.OpenCL is built too, for that.
func (d *Device) Build(src device.Source) (device.Program, error) { return d.core.Build(src) }

// Close waits for every queue, then releases the queues, programs, pins and
// buffers that are left, and its reference to the context.
func (d *Device) Close() error { return d.core.Close() }

// Handles returns the driver's objects, which are good until Close.
func (d *Device) Handles() Handles { return d.handles }

// Import returns a Mem for a buffer of the device's context that the caller
// made. A sub-buffer is refused; import its parent. The buffer is never released
// here, and must live until Free or Close has dropped the Mem.
func (d *Device) Import(clMem uintptr) (device.Mem, error) {
	return d.core.Import(func() (stream.Block, error) { return d.driver.inspect(cl.Mem(clMem)) })
}

// Await orders the commands that you next put directly on Handles().Queue after
// the events. It leaves the waiting to the driver where it can, and blocks only
// for events of other devices and for commands that the driver does not have yet.
//
// It returns the error of an event that it finds to have failed. To learn of a
// later failure, name the same events in the [device.Mark] after your commands.
func (d *Device) Await(ctx context.Context, events ...device.Event) error {
	return d.core.Await(ctx, events)
}

// Binary returns a program of this device in the form that
// [device.Source.OpenCLBinary] takes: the driver's binary, behind a header with
// the driver's name, the kernels' parameters and a checksum. It holds code that will
// run, so load only one that you stored yourself.
func (d *Device) Binary(p device.Program) (binary []byte, err error) {
	defer sigguard.Enter().Leave() // PoCL compiles here
	err = d.core.UseModule(p, func(m stream.Module) error {
		binary, err = m.(*module).save()
		return err
	})
	return binary, err
}
