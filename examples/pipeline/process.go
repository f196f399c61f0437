package main

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/residency/residency/device"
	"github.com/residency/residency/share"
	"github.com/residency/residency/task"
	"github.com/residency/residency/tracker"
)

// A process is what the producer and the consumer each have.
type process struct {
	settings
	out      io.Writer
	tracker  *tracker.Tracker
	gpu      *tracker.Memory
	tasks    *task.Runtime
	onDevice bool
}

func join(ctx context.Context, s settings, dev device.Device, out io.Writer) (p *process, err error) {
	p = &process{settings: s, out: out, tracker: tracker.New()}
	budget := 4 * max(4*int64(s.width), 4096) // four slices
	// Where processes can share the device's memory, the budget has room for the buffer too.
	if p.onDevice = !s.inSegment && dev.Info().Card != ""; p.onDevice {
		budget += 4*int64(s.slices*s.width) + max(dev.Info().Granularity, dev.Info().Align)
	}
	if p.gpu, err = share.Attach(ctx, p.tracker, dev, s.name+".budget", budget); err == nil {
		p.tasks, err = task.New(p.tracker, task.Config{})
	}
	if err != nil {
		return nil, errors.Join(err, p.tracker.Close(ctx))
	}
	return p, nil
}

// home returns the option that says where the buffer lies.
func (p *process) home() share.Option {
	if p.onDevice {
		return share.OnDevice(p.gpu)
	}
	return nil
}

func (p *process) close(ctx context.Context) error {
	return errors.Join(p.tasks.Close(ctx), p.tracker.Close(ctx))
}

// launch runs a kernel over one slice.
func (p *process) launch(ctx context.Context, kernel string, args ...task.Arg) error {
	h, err := p.tasks.Submit(ctx, task.Task{Kernel: program.Kernel(kernel), Global: [3]int{p.width}, Args: args})
	if err != nil {
		return err
	}
	return h.Wait(ctx)
}

func (p *process) bounds(slice int) (lo, hi int) { return slice * p.width, (slice + 1) * p.width }

func sliceName(slice int) string { return fmt.Sprint("slice ", slice) }
