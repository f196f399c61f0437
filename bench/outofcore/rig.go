package main

import (
	"context"
	"errors"
	"fmt"
	"math/bits"
	"time"

	"github.com/residency/residency/clmem"
	"github.com/residency/residency/cumem"
	"github.com/residency/residency/device"
	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/examples/support/blas"
	"github.com/residency/residency/task"
	"github.com/residency/residency/tracker"
)

// A bench is what the rows share. They run one at a time.
type bench struct {
	options
	dev device.Device

	// Each is made by the first row that needs it.
	matrices *matrices
	layers   *layers
	floors   map[string]floor
}

// A rig is the bench during one row.
type rig struct {
	*bench
	ctx  context.Context
	name string
}

func newBench(o options) (b *bench, err error) {
	b = &bench{options: o, floors: map[string]floor{}}
	switch o.backend {
	case "cuda":
		b.dev, err = cumem.Open(0)
	case "opencl":
		b.dev, err = clmem.Open(0)
	case "sim":
		b.dev = newSim(float64(o.scale))
	default:
		err = fmt.Errorf("%w: unknown backend %q", errUsage, o.backend)
	}
	return b, err
}

// newSim returns a device on which the scaled work takes as long as the full work would with
// a link of 50 GB/s, memory of 4 TB/s and 400 TFLOP/s.
func newSim(scale float64) device.Device {
	link := sim.Link{Latency: 10 * time.Microsecond, Bandwidth: 50e9 / scale / scale}
	local := sim.Link{Latency: 5 * time.Microsecond, Bandwidth: 4e12 / scale / scale}
	unit := int64(1) << bits.Len64(uint64(max(2<<20/(scale*scale), 128))-1) // NVIDIA's, at this scale
	return sim.New(sim.Config{Capacity: 64 << 30, Align: 64, Granularity: unit, Pinning: device.PinHost, Timing: &sim.Timing{
		Upload: link, Download: link, Local: local, FreeWaits: true,
		Kernel: func(name string, c *device.Call) time.Duration {
			switch name {
			case blas.TileKernel:
				side := scale * float64(device.Scalar[int32](c, 3))
				return time.Duration(2 * side * side * side / 400e12 * 1e9)
			case layerKernel:
				return local.Time(int64(len(c.Args[2])))
			}
			return local.Latency
		},
	}})
}

// bytes scales a size.
func (b *bench) bytes(full int64) int64 { return full / int64(b.scale*b.scale) }

// floorOf returns a floor, which it measures only once.
func (b *bench) floorOf(name string, measure func() floor) floor {
	if _, ok := b.floors[name]; !ok {
		b.floors[name] = measure()
	}
	return b.floors[name]
}

// A style is how a session launches kernels.
type style string

const (
	byTasks  style = "tasks"
	byLeases style = "leases" // Async, on the device's own queue, with no hints
)

// A session is a tracker with the device attached, and one kernel.
type session struct {
	*rig
	tracker *tracker.Tracker
	gpu     *tracker.Memory

	// By tasks.
	runtime    *task.Runtime
	taskKernel task.Kernel
	args       []task.Arg
	// By leases.
	program device.Program
	kernel  device.Kernel
	last    device.Event
}

// withSession calls f, and then closes the session.
func (r *rig) withSession(f func(*session)) {
	s := &session{rig: r, tracker: tracker.New()}
	err := catch(func() {
		s.gpu = get(s.tracker.Attach(r.dev))
		f(s)
	})
	ctx := context.WithoutCancel(r.ctx)
	if s.runtime != nil {
		err = errors.Join(err, s.runtime.Close(ctx))
	}
	if s.program != nil {
		err = errors.Join(err, s.program.Close())
	}
	must(errors.Join(err, s.tracker.Close(ctx)))
}

func register[T any](s *session, xs []T, pinned bool) *tracker.Buffer[T] {
	buf := get(tracker.Register(s.tracker, xs))
	if pinned {
		must(s.gpu.Pin(s.ctx, buf))
	}
	return buf
}

// limit sets the budget. Pins that the driver mirrors on the device come on top of it.
func (s *session) limit(budget int64) { must(s.gpu.SetBudget(s.ctx, budget+s.gpu.Stats().Locked)) }

// load chooses the kernel of launch.
func (s *session) load(how style, src device.Source, name string) {
	if how == byTasks {
		s.runtime, s.taskKernel = get(task.New(s.tracker, task.Config{})), task.NewProgram(src).Kernel(name)
		return
	}
	s.program = get(s.dev.Build(src))
	s.kernel = get(s.program.Kernel(name))
}

// A grid is the work items of one of our own kernels, and their group.
type grid struct{ global, local [3]int }

// launch queues the kernel, whose arguments are data and then two int32s.
func (s *session) launch(g grid, x, y int, data ...tracker.Access) {
	if s.runtime == nil {
		s.last = get(s.gpu.Run(s.ctx, tracker.Command{
			Kernel: s.kernel, Global: g.global, Local: g.local, Data: data,
			Values: []device.Arg{device.Value(int32(x)), device.Value(int32(y))},
		}))
		return
	}
	s.args = s.args[:0]
	for _, a := range data {
		s.args = append(s.args, task.Data(a))
	}
	s.args = append(s.args, task.Value(int32(x)), task.Value(int32(y)))
	get(s.runtime.Submit(s.ctx, task.Task{Kernel: s.taskKernel, Global: g.global, Local: g.local, Args: s.args}))
}

// wait waits for all launches.
func (s *session) wait() {
	if s.runtime != nil {
		must(s.runtime.Wait(s.ctx))
	} else {
		must(s.last.Wait(s.ctx))
	}
}

// onHost calls f under a host lease.
func (s *session) onHost(a tracker.Access, f func()) {
	defer get(s.tracker.Host().Acquire(s.ctx, a)).Release()
	f()
}

func hostName(pinned bool) string {
	if pinned {
		return "pinned"
	}
	return "plain"
}
