package compress

import (
	"context"
	"errors"

	"github.com/residency/residency/device"
	"github.com/residency/residency/tracker"
)

// A Decoder turns rows into plain elements, where they are used.
type Decoder struct {
	tracker *tracker.Tracker

	turn    turn                                      // guards the rest
	scratch map[*tracker.Memory]*tracker.Buffer[byte] // for Submit
	built   map[*tracker.Memory]built                 // for Decode
}

type built struct {
	program device.Program
	kernel  device.Kernel
}

// NewDecoder returns a decoder for matrices of t.
func NewDecoder(t *tracker.Tracker) *Decoder {
	return &Decoder{t, newTurn(), map[*tracker.Memory]*tracker.Buffer[byte]{}, map[*tracker.Memory]built{}}
}

// Decode is for programs with no task runtime. It returns a read of r's plain elements, to acquire on m.
//
// For a matrix that is coded, it launches a kernel as Memory.Run does, on q or else the device's own
// queue. That writes the start of scratch, which should be held on m, or it could be evicted before it
// is read. Put the events in the After of what reads it, or check them before you trust the result: if one
// fails, scratch may still have older rows. On the host, Decode returns when the rows are there.
func (d *Decoder) Decode(ctx context.Context, m *tracker.Memory, q device.Queue, r Rows, scratch *tracker.Buffer[byte]) (tracker.Access, []device.Event, error) {
	run, err := r.locate()
	if err != nil || run.pages == 0 {
		return run.stored, nil, err
	}
	data, plain := []tracker.Access{scratch.Write(0, run.plainBytes()), run.stored}, scratch.Read(0, run.plainBytes())
	if m.Device() == nil {
		leases, err := m.AcquireAll(ctx, data...)
		if err != nil {
			return tracker.Access{}, nil, err
		}
		defer leases.Release()
		decodePages(scratch.Slice(leases[0]), r.matrix.buffer.Slice(leases[1]), uint32(run.first))
		return plain, nil, nil
	}
	kernel, err := d.kernelOn(ctx, m)
	if err != nil {
		return tracker.Access{}, nil, err
	}
	global, local := run.grid()
	event, err := m.Run(ctx, tracker.Command{
		Queue: q, Kernel: kernel, Global: global, Local: local,
		Data: data, Values: []device.Arg{device.Value(uint32(run.first)), device.Value(int32(run.elements))},
	})
	if err != nil {
		return tracker.Access{}, nil, err
	}
	return plain, []device.Event{event}, nil
}

func (d *Decoder) kernelOn(ctx context.Context, m *tracker.Memory) (device.Kernel, error) {
	if err := d.takeTurn(ctx); err != nil {
		return nil, err
	}
	defer d.turn.end()
	if b, ok := d.built[m]; ok {
		return b.kernel, nil
	}
	program, err := m.Device().Build(source)
	if err != nil {
		return nil, err
	}
	kernel, err := program.Kernel(kernelName)
	if err != nil {
		return nil, errors.Join(err, program.Close())
	}
	d.built[m] = built{program, kernel}
	return kernel, nil
}

func (d *Decoder) takeTurn(ctx context.Context) error {
	if d == nil || d.tracker == nil {
		return errorf(tracker.ErrInvalid, "a Decoder with no tracker")
	}
	return d.turn.take(ctx)
}

// Close waits for the tasks that use the decoder's scratch, and then frees that and its kernels.
// A later call makes them again.
func (d *Decoder) Close(ctx context.Context) error {
	err := d.takeTurn(ctx)
	if err != nil {
		return err
	}
	defer d.turn.end()
	for m := range d.scratch {
		err = errors.Join(err, d.dropScratch(ctx, m))
	}
	for _, b := range d.built {
		err = errors.Join(err, b.program.Close())
	}
	clear(d.built)
	return err
}
