package sim

import (
	"fmt"
	"reflect"
	"sync"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/check"
	"github.com/residency/residency/internal/native"
	"github.com/residency/residency/region"
)

// A command belongs to the submitting goroutine until it is queued. From then
// until it ends, indexed is guarded by mu and the other fields are immutable.
type command struct {
	op      Op
	event   *event
	after   []device.Event
	uses    []use
	indexed bool   // whether the uses are in their spaces
	late    *fault // to be raised in place of running

	// A copy or a fill.
	dst, src    end
	width, rows int64
	value       byte

	// A launch.
	kernel *kernel
	call   *device.Call
	args   [][]byte       // storage for call.Args
	types  []reflect.Kind // storage for call.Types
	values []byte         // storage for the arguments passed by value

	valueArgs [][]byte // of a native function: args, with bytes only for the values
}

// An end is one side of a copy, from its first row on.
type end struct {
	data  []byte
	pitch int64
}

var commands = sync.Pool{New: func() any { return new(command) }}

func newCommand(op Op, after []device.Event) *command {
	c := commands.Get().(*command)
	c.op = op
	c.after = append(c.after, after...)
	return c
}

func (c *command) recycle() {
	clear(c.after)
	clear(c.uses)
	clear(c.args)
	*c = command{after: c.after[:0], uses: c.uses[:0], args: c.args[:0], types: c.types[:0], values: c.values[:0]}
	commands.Put(c)
}

func (c *command) String() string {
	if c.kernel != nil {
		return fmt.Sprintf("launch of %s on %v", c.kernel.name, c.event.q)
	}
	return fmt.Sprintf("%v on %v", c.op, c.event.q)
}

func (q *queue) Copy(req device.Copy) (device.Event, error) {
	c := newCommand(q.dev.direction(&req), req.After)
	return q.submit(c, c.setCopy(q.dev, &req), req.Block)
}

func (q *queue) Fill(req device.Fill) (device.Event, error) {
	c := newCommand(Fill, req.After)
	return q.submit(c, c.setFill(q.dev, &req), false)
}

func (q *queue) Mark(req device.Mark) (device.Event, error) {
	return q.submit(newCommand(Mark, req.After), check.Mark(req), false)
}

func (d *Device) direction(req *device.Copy) Op {
	switch src, _ := req.Src.Mem.(*memory); {
	case req.Src.Mem == nil:
		return Upload
	case req.Dst.Mem == nil:
		return Download
	case src != nil && src.dev != d:
		return Peer
	}
	return Local
}

func (c *command) setCopy(d *Device, req *device.Copy) error {
	if err := check.Copy(*req); err != nil {
		return err
	}
	var dst, src *memory
	var err error
	if c.op != Download {
		if dst, err = d.own(req.Dst.Mem); err != nil {
			return err
		}
	}
	switch c.op {
	case Peer:
		if src = req.Src.Mem.(*memory); !d.Reaches(src.dev) {
			return d.invalid("no peer path from %v", src)
		}
	case Download, Local:
		if src, err = d.own(req.Src.Mem); err != nil {
			return err
		}
	}
	if req.Width > 0 {
		c.width, c.rows = req.Width, max(req.Rows, 1)
	}
	c.dst = c.addEnd(dst, &req.Dst, true)
	c.src = c.addEnd(src, &req.Src, false)
	return nil
}

func (c *command) setFill(d *Device, req *device.Fill) error {
	if err := check.Fill(*req); err != nil {
		return err
	}
	m, err := d.own(req.Mem)
	if err != nil {
		return err
	}
	c.width, c.rows, c.value = req.Size, 1, req.Value
	c.dst = c.addEnd(m, &device.Place{Offset: req.Offset}, true)
	return nil
}

// addEnd records the use of p, which lies in m or, if m is nil, on the host.
func (c *command) addEnd(m *memory, p *device.Place, write bool) end {
	data, lo := p.Host, addresses(p.Host).Lo+p.Offset
	if m != nil {
		data, lo = m.data, p.Offset
	}
	u := use{cmd: c, mem: m, write: write, span: region.Range{Lo: lo, Hi: lo + c.width}}
	if c.rows > 1 {
		u.span.Hi += (c.rows - 1) * p.Pitch
		if p.Pitch > c.width {
			u.width, u.pitch = c.width, p.Pitch
		}
	}
	c.uses = append(c.uses, u)
	return end{data[p.Offset:], p.Pitch}
}

// execute does the command's work, without mu.
func (c *command) execute() error {
	if c.op == Launch && c.late == nil {
		if c.kernel.native != nil {
			return native.Failure(c.runNative())
		}
		return c.kernel.run(c.call)
	}
	for i := range c.rows {
		row := c.dst.data[i*c.dst.pitch:][:c.width]
		switch {
		case c.late != nil:
			fill(row, Poison)
		case c.op == Fill:
			fill(row, c.value)
		default:
			copy(row, c.src.data[i*c.src.pitch:])
		}
	}
	return nil
}

// accepted counts a command that was queued.
func (n *Counters) accepted(c *command) {
	switch c.op {
	case Upload, Download, Local, Peer:
		n.Copies++
	case Launch:
		n.Launches++
	}
}

// succeeded counts the bytes that a command wrote.
func (n *Counters) succeeded(c *command) {
	switch size := c.width * c.rows; c.op {
	case Upload:
		n.Uploaded += size
	case Download:
		n.Downloaded += size
	case Local:
		n.Local += size
	case Peer:
		n.Peer += size
	case Fill:
		n.Filled += size
	}
}
