package clmem

import (
	"cmp"
	"errors"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/cl"
	"github.com/residency/residency/internal/stream"
	"github.com/residency/residency/region"
)

// maxViews is how many sub-buffers of one buffer are kept. Then all go at once:
// releasing only the least used is what a fragile driver cannot take.
const maxViews = 1024

// A view is what a kernel gets for a range of a buffer. It is immutable and never
// reused, though its handle's value may be, so it is views that kernels compare.
type view struct {
	handle cl.Mem
	bytes  region.Range
}

// views caches the sub-buffers of one buffer, which cost microseconds to make.
type views struct {
	// Immutable.
	driver *driver
	whole  view
	serial uint64 // a handle would not do, as one can be imported twice
	pages  []byte // that a shared buffer lies in

	// mu is held for reading while a command that uses the buffer is given to the
	// driver. Several are taken in order of serial.
	mu sync.RWMutex
	// Guarded by mu.
	byRange map[region.Range]*view
	made    []*view // oldest first
}

var serials atomic.Uint64

func (d *driver) newBlock(m cl.Mem, size int64) stream.Block {
	c := &views{driver: d, whole: view{m, region.Range{Hi: size}}, serial: serials.Add(1)}
	return stream.Block{Handle: uint64(m), Size: size, State: c}
}

func viewsOf(m *stream.Mem) *views { return m.State().(*views) }

// rangeOf returns the bytes of a's view. On a fragile driver it ends on a boundary, as
// it starts on one. Ranges that were disjoint stay so, and near ones share a view.
func (c *views) rangeOf(a *device.Arg) region.Range {
	r := region.Range{Lo: a.Offset, Hi: a.Offset + a.Size}
	if d := c.driver; d.traits.fragile {
		r.Hi = min((r.Hi+d.align-1)/d.align*d.align, c.whole.bytes.Hi)
	}
	return r
}

// find returns the view for a, if there is one. It needs c.mu.
func (c *views) find(a *device.Arg) *view {
	if r := c.rangeOf(a); r != c.whole.bytes && (r.Lo > 0 || !c.driver.traits.fragile) {
		return c.byRange[r]
	}
	return &c.whole
}

// add makes the views that args lack in c's buffer.
func (c *views) add(args []device.Arg) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.made) >= maxViews {
		if c.driver.traits.fragile { // or the driver releases those in use, in its own order
			if err := c.driver.finishQueues(); err != nil {
				return err
			}
		}
		if err := c.clear(); err != nil {
			return err
		}
	}
	for i := range args {
		a := &args[i]
		if a.Mem == nil || viewsOf(a.Mem.(*stream.Mem)) != c || c.find(a) != nil {
			continue
		}
		r := c.rangeOf(a)
		handle, err := c.whole.handle.Sub(r.Lo, r.Hi-r.Lo)
		if err != nil {
			return err
		}
		if c.byRange == nil {
			c.byRange = map[region.Range]*view{}
		}
		v := &view{handle, r}
		c.byRange[v.bytes], c.made = v, append(c.made, v)
	}
	return nil
}

// clear releases the views, newest first. It needs c.mu.
func (c *views) clear() (err error) {
	for _, v := range slices.Backward(c.made) {
		err = errors.Join(err, v.handle.Release())
	}
	c.byRange, c.made = nil, nil
	return err
}

func (c *views) release() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.clear()
}

// A binding is the buffers of one command, whose views stay as they are between
// lock and unlock.
type binding []*views

func (b binding) with(m *stream.Mem) binding {
	if m == nil {
		return b
	}
	c := viewsOf(m)
	i, found := slices.BinarySearchFunc(b, c, func(x, y *views) int { return cmp.Compare(x.serial, y.serial) })
	if found {
		return b
	}
	return slices.Insert(b, i, c)
}

func (b binding) lock() {
	for _, c := range b {
		c.mu.RLock()
	}
}

func (b binding) unlock() {
	for _, c := range b {
		c.mu.RUnlock()
	}
}

// bind appends the buffers of checked arguments to b, and locks them with a view in
// place for each argument. After an error nothing is locked.
func (b binding) bind(args []device.Arg) (binding, error) {
	for i := range args {
		m, _ := args[i].Mem.(*stream.Mem)
		b = b.with(m)
	}
	for {
		b.lock()
		i := 0
		for i < len(args) && (args[i].Mem == nil || viewOf(&args[i]) != nil) {
			i++
		}
		if i == len(args) {
			return b, nil
		}
		b.unlock()
		if err := viewsOf(args[i].Mem.(*stream.Mem)).add(args); err != nil {
			return nil, err
		}
	}
}

// viewOf returns the view of a bound argument, or nil if it is not memory.
func viewOf(a *device.Arg) *view {
	if a.Mem == nil {
		return nil
	}
	return viewsOf(a.Mem.(*stream.Mem)).find(a)
}
