package transfer

import (
	"context"
	_ "embed"
	"errors"
	"sync/atomic"
	"unsafe"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/box"
)

// A driver takes as long for one call as the link does for 200 KiB. So rows that are scattered on the
// device go through the dock: some device memory that has their numbers, and then the rows, packed.
// They cross the link in one copy, and a kernel takes them between the dock and their places.

//go:generate sh ../ptx.sh dock

var (
	//go:embed dock.cl
	dockOpenCL string
	//go:embed dock.ptx
	dockPTX string

	dockSource = device.Source{OpenCL: dockOpenCL, PTX: dockPTX, Go: map[string]device.Func{dockKernel: moveRows}}
)

const (
	dockKernel       = "residency_rows"
	maxDock    int64 = 16 << 20
	dockShare        = 4 // one part in so many of what staging may take of the budget
)

// A dock is made when it is first needed. It counts as staging, and gives way as that does.
type dock struct {
	// Immutable.
	dev    device.Device
	config Config
	turn   chan struct{} // whoever has sent to it owns the rest

	reserved atomic.Int64 // bytes charged to the budget

	mem     device.Mem
	queue   device.Queue
	program device.Program
	kernel  device.Kernel
	unfit   bool // the device cannot run the kernel
}

func (d *dock) init(dev device.Device, c Config) {
	d.dev, d.config, d.turn = dev, c, make(chan struct{}, 1)
	d.unfit = c.Budget == nil || dev.Info().Languages&dockSource.Languages() == 0
}

func (d *dock) takeTurn(ctx context.Context) error {
	select {
	case d.turn <- struct{}{}:
		return nil
	default: // or an ended ctx could win
	}
	select {
	case d.turn <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (d *dock) endTurn() { <-d.turn }

// errNoDock says that there is no room for a dock, or that its kernel is missing or has failed. The rows
// have to be copied without it.
var errNoDock = errors.New("transfer: no dock")

// inLoads gives use the rows of r, as many at a time as the dock holds.
func (d *dock) inLoads(ctx context.Context, r Rows, use func(Rows) error) error {
	if err := d.takeTurn(ctx); err != nil {
		return err
	}
	defer d.endTurn()
	most := d.open(r.Width)
	if most == 0 {
		return errNoDock
	}
	for lo := 0; lo < r.len(); lo += most {
		if err := ctx.Err(); err != nil {
			return err
		}
		if err := use(r.part(lo, min(lo+most, r.len()))); err != nil {
			return err
		}
	}
	return nil
}

// open returns how many rows of a width the dock holds, or zero if that is too few or it cannot be made.
func (d *dock) open(width int64) int {
	if d.unfit {
		return 0
	}
	size, limit := d.reserved.Load(), d.config.Budget.Limit()
	if d.mem == nil {
		unit := max(1, d.dev.Info().Granularity)
		size = max(unit, min(maxDock, limit/dockShare, d.dev.Info().MaxAlloc)&^(unit-1))
	}
	most := (size - listBytes(1)) / (width + 4)
	if most <= fewRuns || d.mem == nil && (size > limit/2 || !d.make(size)) {
		return 0
	}
	return int(most)
}

func (d *dock) make(size int64) bool {
	d.reserved.Store(size) // first, so that whoever lacks these bytes knows to call Shed
	if !d.config.Budget.Reserve(size) {
		d.reserved.Store(0)
		return false
	}
	err := d.build()
	if err == nil {
		d.mem, err = d.dev.Alloc(device.Allocation{Size: size})
	}
	if err != nil {
		d.warn(err)
		d.mem = nil
		d.config.Budget.Unreserve(d.reserved.Swap(0))
	}
	return err == nil
}

func (d *dock) build() error {
	if d.kernel == nil {
		program, err := d.dev.Build(dockSource)
		if err == nil {
			d.program = program
			d.kernel, err = program.Kernel(dockKernel)
		}
		if d.unfit = err != nil; d.unfit {
			return err
		}
	}
	if d.queue != nil {
		return nil
	}
	queue, err := d.dev.NewQueue(device.QueueConfig{Label: "rows"})
	if err == nil {
		d.queue = queue
	}
	return err
}

// shed frees the dock's memory, once nobody uses it.
func (d *dock) shed(ctx context.Context) error {
	if d.reserved.Load() == 0 {
		return nil
	}
	if err := d.takeTurn(ctx); err != nil {
		return err
	}
	defer d.endTurn()
	if d.mem != nil {
		if err := d.dev.Free(d.mem); err != nil && d.dev.Err() == nil {
			d.config.Log.Warn("freeing staging failed", "device", d.dev.Info().Name, "error", err)
		}
		d.mem = nil
		d.config.Budget.Unreserve(d.reserved.Load())
		d.reserved.Store(0)
	}
	return nil
}

func (d *dock) close() error {
	err := d.shed(context.Background())
	if d.queue != nil {
		err = errors.Join(err, d.queue.Close())
	}
	if d.program != nil {
		err = errors.Join(err, d.program.Close())
	}
	d.queue, d.program, d.kernel = nil, nil, nil
	return err
}

// listBytes returns where the rows start in a dock that has so many.
func listBytes(rows int) int64 { return (4*int64(rows) + 15) &^ 15 }

// move takes the packed rows to their places in mem, or with gathers from there, and waits for that.
func (d *dock) move(mem device.Mem, places List, width int64, gathers bool) error {
	const group = 256
	count, word, flag := int64(len(places.Rows)), int64(16), int32(0)
	for (width|places.Origin|d.dev.Info().Align)%word != 0 {
		word /= 4
	}
	if gathers {
		flag = 1
	}
	list := unsafe.Slice((*byte)(unsafe.Pointer(&places.Rows[0])), 4*count)
	var b batch
	b.add(d.queue.Copy(device.Copy{Dst: device.Place{Mem: d.mem}, Src: device.Place{Host: list}, Width: 4 * count, Block: true}))
	if b.err == nil {
		used := box.ShapeOfRows(width, box.Listed(places.Rows), false).Shift(places.Origin)
		b.add(d.queue.Launch(device.Launch{
			Kernel: d.kernel, Global: [3]int{int(divUp(count*width/word, group) * group)},
			Args: []device.Arg{
				{Mem: mem, Size: mem.Size(), ReadOnly: gathers, Used: used}, {Mem: d.mem, Size: d.mem.Size()},
				device.Value(places.Origin), device.Value(int32(count)), device.Value(int32(width)), device.Value(int32(word)), device.Value(flag),
			},
		}))
	}
	if err := b.wait(); err != nil {
		d.warn(err)
		return errNoDock
	}
	return nil
}

func (d *dock) warn(err error) {
	if d.dev.Err() == nil {
		d.config.Log.Warn("scattered rows are copied one by one", "device", d.dev.Info().Name, "error", err)
	}
}

// moveRows is the kernel of dock.cl, for sim.
func moveRows(c *device.Call) error {
	origin, count, width := device.Scalar[int64](c, 2), int(device.Scalar[int32](c, 3)), int64(device.Scalar[int32](c, 4))
	gathers, packed := device.Scalar[int32](c, 6) != 0, c.Args[1][listBytes(count):]
	for i, row := range device.Slice[int32](c, 1)[:count] {
		to, from := c.Args[0][origin+int64(row)*width:][:width], packed[int64(i)*width:][:width]
		if gathers {
			to, from = from, to
		}
		copy(to, from)
	}
	return nil
}
