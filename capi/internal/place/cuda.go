package place

import (
	"cmp"
	"context"
	"errors"

	"github.com/residency/residency/cumem"
	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/cu"
	"github.com/residency/residency/tracker"
)

const legacyStream Stream = 1 // CU_STREAM_LEGACY

// A cuda orders leases on one stream, and joins the caller's other streams to that one. Wrapping
// each in a device of its own would overlap them better, but such a device outlives a lease, and
// crashes if the caller has destroyed its stream.
type cuda struct {
	dev     *cumem.Device
	primary *cumem.Device // retains the context, unless that is the caller's
	lib     *cu.Lib       // cumem has no way to reach a stream that is not the device's
}

// CUDA attaches a device whose own stream is the given one, or else the legacy default stream. With
// no context it works in the primary context of the device at index.
func CUDA(t *tracker.Tracker, index int, context uintptr, stream Stream, budget int64) (*Place, error) {
	lib, err := cu.Load()
	if err != nil {
		return nil, err
	}
	c := &cuda{lib: lib}
	if context == 0 {
		if c.primary, err = cumem.Open(index); err != nil {
			return nil, err
		}
		context = c.primary.Handles().Context
	}
	if c.dev, err = cumem.Wrap(cumem.Handles{Context: context, Stream: uintptr(cmp.Or(stream, legacyStream))}); err != nil {
		return nil, errors.Join(err, c.Close())
	}
	return attach(t, c.dev, c, budget)
}

func (c *cuda) address(m device.Mem) (uint64, error) { return c.dev.Pointer(m) }

func (c *cuda) await(ctx context.Context, events []device.Event) error {
	return c.dev.Await(ctx, events...)
}

func (c *cuda) join(waiter, first Stream) error {
	handles := c.dev.Handles()
	waiter, first = cmp.Or(waiter, Stream(handles.Stream)), cmp.Or(first, Stream(handles.Stream))
	if waiter == first {
		return nil
	}
	if err := c.lib.Enter(cu.Context(handles.Context)); err != nil {
		return err
	}
	defer c.lib.Leave()
	event, err := c.lib.NewEvent()
	if err != nil {
		return err
	}
	if err = c.lib.Record(event, cu.Stream(first)); err == nil {
		err = c.lib.Follow(cu.Stream(waiter), event)
	}
	return errors.Join(err, c.lib.DestroyEvent(event)) // the driver keeps it until the wait is over
}

func (c *cuda) Close() (err error) {
	if c.dev != nil {
		err = c.dev.Close()
	}
	if c.primary != nil {
		err = errors.Join(err, c.primary.Close())
	}
	return err
}
