package growth

import (
	"context"
	"errors"
	"sync"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/certain"
)

// A count is something that a counter adds up.
type count int

const (
	bytesUp count = iota
	bytesDown
	bytesOverLink // up and down together
	bytesWithin
	bytesFilled
	linkCopies
	driverCalls // allocations, frees, pins and commands
	driverAllocs
	bytesPinned
	eventPolls
	eventsFollowed // those in the After of a command
	peakBytes      // the most that was allocated at once
	numCounts
)

func (c count) String() string {
	return [...]string{
		"bytes up", "bytes down", "bytes over the link", "bytes within", "bytes filled",
		"copies over the link", "driver calls", "driver allocations", "bytes pinned", "event polls", "events followed", "peak bytes",
	}[c]
}

// A counter is a device with no memory behind it. Its commands do nothing but count,
// so what a pattern costs on it is the library's own work.
type counter struct {
	// Immutable once the device is in use.
	info    device.Info
	own     *queue
	onAlloc func() // nil, or called before each allocation

	mu sync.Mutex
	// Guarded by mu.
	counts    [numCounts]int64
	allocated int64
	copies    chan struct{} // unless it is nil, copies and fills end when it is closed
	kernels   chan struct{} // the same for kernels
}

// A trait changes what a counter says of itself.
type trait func(*device.Info)

func plain(*device.Info)      {}
func granular(i *device.Info) { i.Granularity = 2 * mib }
func pinning(i *device.Info)  { i.Pinning = device.PinHost }

const foreignBackend = "foreign"

// foreign makes the events those of a backend that the library does not know.
func foreign(i *device.Info) { i.Backend = foreignBackend }

func alignedTo(bytes int64) trait { return func(i *device.Info) { i.Align = bytes } }

func newCounter(t trait) *counter {
	d := &counter{info: device.Info{
		Name: "counter", Backend: "counter", Kind: device.GPU, Capacity: 1 << 36, MaxAlloc: 1 << 36, Align: 256,
		CopyEngine: true, Units: 1, MaxGroup: 1, MaxGroupSize: [3]int{1, 1, 1}, Languages: device.Go,
	}}
	t(&d.info)
	d.own = &queue{d: d}
	return d
}

func (d *counter) read() [numCounts]int64 {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.counts
}

func (d *counter) reset() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.counts = [numCounts]int64{peakBytes: d.allocated}
}

func (d *counter) add(c count, n int64) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.counts[c] += n
}

// stallCopies keeps later copies and fills unfinished until resume.
func (d *counter) stallCopies() { d.stall(&d.copies) }

// stallKernels keeps later kernels unfinished until resume.
func (d *counter) stallKernels() { d.stall(&d.kernels) }

func (d *counter) stall(gate *chan struct{}) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if *gate == nil {
		*gate = make(chan struct{})
	}
}

func (d *counter) resume() {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, gate := range []*chan struct{}{&d.copies, &d.kernels} {
		if *gate != nil {
			close(*gate)
			*gate = nil
		}
	}
}

func (d *counter) Info() device.Info        { return d.info }
func (d *counter) Queue() device.Queue      { return d.own }
func (*counter) Err() error                 { return nil }
func (*counter) Reaches(device.Device) bool { return false }
func (*counter) Close() error               { return nil }

func (d *counter) NewQueue(device.QueueConfig) (device.Queue, error) { return &queue{d: d}, nil }
func (*counter) Build(device.Source) (device.Program, error)         { return program{}, nil }

func (d *counter) Alloc(a device.Allocation) (device.Mem, error) {
	if d.onAlloc != nil {
		d.onAlloc()
	}
	unit := max(d.info.Granularity, 1)
	m := &allocation{size: a.Size, cost: (a.Size + unit - 1) / unit * unit}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.allocated += m.cost
	d.counts[driverCalls]++
	d.counts[driverAllocs]++
	d.counts[peakBytes] = max(d.counts[peakBytes], d.allocated)
	return m, nil
}

func (d *counter) Free(m device.Mem) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.allocated -= m.(*allocation).cost
	d.counts[driverCalls]++
	return nil
}

func (d *counter) Pin(p device.Pin) (device.Pinned, error) {
	if d.info.Pinning == device.PinNone {
		return nil, errors.ErrUnsupported
	}
	d.add(driverCalls, 1)
	d.add(bytesPinned, int64(len(p.Host)))
	return pinned{}, nil
}

type allocation struct{ size, cost int64 }

func (a *allocation) Size() int64 { return a.size }

type pinned struct{}

func (pinned) Unpin() error { return nil }

// A program has every kernel, and none of them does anything.
type program struct{ device.Program }

func (program) Kernel(string) (device.Kernel, error) { return kernel{}, nil }
func (program) Close() error                         { return nil }

type kernel struct{}

func (kernel) Info() device.KernelInfo { return device.KernelInfo{Name: "nothing", Args: -1} }

type queue struct {
	d    *counter
	last <-chan struct{} // closed when the latest command ends, or nil; guarded by d.mu
}

func (q *queue) Copy(c device.Copy) (device.Event, error) {
	bytes, direction := c.Width*max(c.Rows, 1), bytesWithin
	switch {
	case c.Src.Mem == nil:
		direction = bytesUp
	case c.Dst.Mem == nil:
		direction = bytesDown
	}
	if q.d.add(direction, bytes); direction != bytesWithin {
		q.d.add(bytesOverLink, bytes)
		q.d.add(linkCopies, 1)
	}
	ev := q.submit(&q.d.copies, c.After)
	if c.Block {
		return nil, ev.Wait(context.Background())
	}
	return ev, nil
}

func (q *queue) Fill(f device.Fill) (device.Event, error) {
	q.d.add(bytesFilled, f.Size)
	return q.submit(&q.d.copies, f.After), nil
}

func (q *queue) Launch(l device.Launch) (device.Event, error) {
	return q.submit(&q.d.kernels, l.After), nil
}

func (q *queue) Mark(m device.Mark) (device.Event, error) {
	return q.submit(new(chan struct{}), m.After), nil
}

func (*queue) Close() error { return nil }

// submit returns the event of a command that follows gate, after, and q's last command.
func (q *queue) submit(gate *chan struct{}, after []device.Event) *event {
	var waits []device.Event
	for _, ev := range after {
		if own, ok := ev.(*event); !ok || !isClosed(own.done) {
			waits = append(waits, ev)
		}
	}
	q.d.mu.Lock()
	defer q.d.mu.Unlock()
	q.d.counts[driverCalls]++
	q.d.counts[eventsFollowed] += int64(len(after))
	stall, last, flag := *gate, q.last, certain.Flag{Certain: q.d.info.Backend != foreignBackend}
	if stall == nil && isClosed(last) && len(waits) == 0 {
		return &event{Flag: flag, d: q.d}
	}
	done := make(chan struct{})
	q.last = done
	go func() {
		defer close(done)
		for _, ev := range append(waits, &event{done: stall}, &event{done: last}) {
			_ = ev.Wait(context.Background()) // no command fails here
		}
	}()
	return &event{Flag: flag, d: q.d, done: done}
}

// An event is immutable.
type event struct {
	certain.Flag
	d    *counter
	done <-chan struct{} // nil if the command ended at once
}

func (e *event) Poll() (bool, error) {
	e.d.add(eventPolls, 1)
	return isClosed(e.done), nil
}

func (e *event) Wait(ctx context.Context) error {
	if isClosed(e.done) {
		return nil
	}
	select {
	case <-e.done:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// isClosed counts a nil channel as closed.
func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return c == nil
	}
}
