package clmem

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/cl"
	"github.com/residency/residency/internal/hostmem"
	"github.com/residency/residency/internal/pages"
	"github.com/residency/residency/internal/stream"
)

// A driver is a stream.Driver. It is immutable, but for its filler and its list of queues.
type driver struct {
	context     cl.Context
	id          cl.Device
	name        string
	maker       string // of binaries: the platform, and its version unless it checks that itself
	localMemory int64
	align       int64
	traits      traits
	callers     *lane // of native calls and Bind, or nil

	// service touches and pins memory, which must not wait behind the user's
	// commands. Only lazy drivers have it, and only they pin.
	service cl.Queue

	filler filler

	mu     sync.Mutex
	queues []cl.Queue // guarded by mu; those that are open
}

func (d *driver) Alloc(size int64) (stream.Block, error) {
	if err := d.prepareFills(size); err != nil {
		return stream.Block{}, err
	}
	m, err := d.context.NewBuffer(size)
	if err != nil {
		return stream.Block{}, err
	}
	if d.traits.lazy {
		if err := d.touch(m); err != nil {
			return stream.Block{}, errors.Join(err, m.Release())
		}
	}
	return d.newBlock(m, size), nil
}

var oneByte = []byte{0}

// touch makes the driver place m. It writes, because a fill may be a kernel and
// wait for a busy GPU.
func (d *driver) touch(m cl.Mem) error {
	_, err := d.service.Write(m, 0, oneByte, cl.Sync{Block: true})
	if finished := d.service.Finish(); err == nil || errors.Is(finished, device.ErrLost) {
		return finished
	}
	if errors.Unwrap(err) == nil { // some drivers say only that they lack resources
		return fmt.Errorf("%w: %w", device.ErrOutOfMemory, err)
	}
	return err
}

// inspect describes a buffer that the caller made.
func (d *driver) inspect(m cl.Mem) (stream.Block, error) {
	if m == 0 {
		return stream.Block{}, stream.Invalid("import of a null buffer")
	}
	kind, err1 := m.Number(cl.MemType)
	context, err2 := m.Number(cl.MemContext)
	parent, err3 := m.Number(cl.MemParent)
	size, err4 := m.Number(cl.MemSize)
	switch err := errors.Join(err1, err2, err3, err4); {
	case err != nil:
		return stream.Block{}, err
	case kind != cl.TypeBuffer || parent != 0:
		return stream.Block{}, stream.Invalid("import of an image or a sub-buffer")
	case cl.Context(context) != d.context:
		return stream.Block{}, stream.Invalid("import of a buffer from another context")
	}
	return d.newBlock(m, int64(size)), d.prepareFills(int64(size))
}

func (d *driver) Free(b stream.Block, imported bool) error {
	views := b.State.(*views)
	err := views.release()
	if imported {
		return err
	}
	return errors.Join(err, cl.Mem(b.Handle).Release(), hostmem.Unmap(views.pages))
}

func (d *driver) Pin(request device.Pin) (any, error) {
	host := request.Host
	// Mapping the buffer writes the mirror back, and the fault would be in the driver.
	if pages.ReadOnly(host) > 0 {
		return nil, fmt.Errorf("%w: the memory is read-only, and OpenCL writes to what it pins", errors.ErrUnsupported)
	}
	return d.context.Pin(d.service, host)
}

func (d *driver) Unpin(token any) error { return token.(cl.Pinned).Unpin() }

func (d *driver) Reaches(src stream.Driver) bool {
	other, ok := src.(*driver)
	return ok && other.context == d.context && other.id == d.id && d.traits.disjoint
}

func (d *driver) NewQueue() (stream.Queue, error) {
	q, err := d.context.NewQueue(d.id, 0)
	if err != nil {
		return nil, err
	}
	return d.addQueue(q), nil
}

func (d *driver) addQueue(q cl.Queue) *queue {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.queues = append(d.queues, q)
	return &queue{driver: d, handle: q}
}

func (d *driver) releaseQueue(q cl.Queue) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.queues = slices.DeleteFunc(d.queues, func(o cl.Queue) bool { return o == q })
	return q.Release()
}

// finishQueues waits for every command that the driver has. None of those waits for
// one that it has yet to get.
func (d *driver) finishQueues() (err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, q := range d.queues {
		err = errors.Join(err, q.Finish())
	}
	return err
}

func (d *driver) Query(event uintptr) (bool, error) {
	done, err := cl.Event(event).Status()
	if done && err == nil && !d.traits.coherent {
		// By the specification only a wait makes a command's effects visible.
		err = cl.Event(event).Wait()
	}
	return done, err
}

// Sleep leaves errors for Query to find.
func (d *driver) Sleep(event uintptr) {
	e := cl.Event(event)
	if !d.traits.spins {
		_ = e.Wait()
		return
	}
	// The timer covers a callback that was refused, is late, or is not made for
	// a command that failed.
	notified, stop, _ := e.Notify()
	defer stop()
	timer := time.NewTimer(time.Millisecond)
	defer timer.Stop()
	for waited := time.Millisecond; waited < time.Second; {
		select {
		case <-notified:
			return
		case <-timer.C:
		}
		if done, _ := e.Status(); done {
			return
		}
		pause := waited/4 + time.Millisecond
		timer.Reset(pause)
		waited += pause
	}
}

func (d *driver) Close() error {
	err := d.filler.release()
	if d.service != 0 {
		err = errors.Join(err, d.service.Release())
	}
	return errors.Join(err, d.context.Release())
}
