package sim

import (
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/check"
	"github.com/residency/residency/internal/native"
	"github.com/residency/residency/region"
)

type program struct {
	dev     *Device            // immutable
	kernels map[string]*kernel // immutable
	closed  atomic.Bool
}

// A kernel is immutable.
type kernel struct {
	prog   *program
	name   string
	fn     device.Func
	native Func // in place of fn
}

// Build takes the Go form of src, and its native forms that are a [Func]. A nil function
// is a *device.BuildError.
func (d *Device) Build(src device.Source) (device.Program, error) {
	d.enter(Build)
	defer mu.Unlock()
	if err := d.Err(); err != nil {
		return nil, err
	}
	natives, err := native.Select(src, &d.info, acceptsNative)
	if err != nil {
		return nil, err
	}
	if len(src.Go)+len(natives) == 0 {
		return nil, d.wrap(fmt.Errorf("the source has no Go form: %w", errors.ErrUnsupported))
	}
	p := &program{dev: d, kernels: make(map[string]*kernel, len(src.Go))}
	for name, fn := range src.Go {
		if fn == nil {
			return nil, &device.BuildError{Device: d.info.Name, Log: "kernel " + name + " is nil", Err: device.ErrInvalid}
		}
		p.kernels[name] = &kernel{prog: p, name: name, fn: fn}
	}
	for name, f := range natives {
		p.kernels[name] = &kernel{prog: p, name: name, native: f.(Func)}
	}
	if err := d.inject(Build); err != nil {
		return nil, err
	}
	return p, nil
}

func (p *program) Kernel(name string) (device.Kernel, error) {
	p.dev.calls.Add(1)
	if err := p.err(); err != nil {
		return nil, err
	}
	k := p.kernels[name]
	if k == nil {
		return nil, p.dev.wrap(fmt.Errorf("%w: %q", device.ErrNoKernel, name))
	}
	return k, nil
}

func (p *program) Close() error {
	p.dev.calls.Add(1)
	p.closed.Store(true)
	return nil
}

func (p *program) err() error {
	if p.closed.Load() {
		return p.dev.wrap(fmt.Errorf("program is %w", device.ErrClosed))
	}
	return p.dev.Err()
}

func (k *kernel) Info() device.KernelInfo {
	return device.KernelInfo{Name: k.name, Args: -1, Native: k.native != nil}
}

func (k *kernel) run(call *device.Call) error {
	return k.guard(func() error { return k.fn(call) })
}

// guard calls the user's code, and turns its error or panic into the kernel's.
func (k *kernel) guard(f func() error) error {
	if err := native.Protect(f); err != nil {
		return k.prog.dev.wrap(fmt.Errorf("kernel %s: %w", k.name, err))
	}
	return nil
}

func (q *queue) Launch(req device.Launch) (device.Event, error) {
	c := newCommand(Launch, req.After)
	return q.submit(c, c.setLaunch(q.dev, &req), false)
}

func (c *command) setLaunch(d *Device, req *device.Launch) error {
	if err := check.Launch(*req, &d.info); err != nil {
		d.noteMisaligned(req.Args)
		return err
	}
	k, _ := req.Kernel.(*kernel)
	if k == nil || k.prog.dev != d {
		return d.invalid("kernel %s was built for another device", req.Kernel.Info().Name)
	}
	if err := k.prog.err(); err != nil {
		return err
	}
	for i := range req.Args {
		data, err := c.bind(d, &req.Args[i])
		if err != nil {
			return err
		}
		c.args, c.types = append(c.args, data), append(c.types, req.Args[i].Type)
		if k.native != nil {
			if req.Args[i].Value == nil {
				data = nil
			}
			c.valueArgs = append(c.valueArgs, data)
		}
	}
	c.kernel = k
	c.call = &device.Call{Offset: req.Offset, Args: c.args, Types: c.types}
	for i := range req.Global {
		c.call.Global[i], c.call.Local[i] = max(req.Global[i], 1), max(req.Local[i], 1)
	}
	return nil
}

// noteMisaligned records the one refusal that some drivers would not make.
func (d *Device) noteMisaligned(args []device.Arg) {
	for i := range args {
		if a := &args[i]; a.Mem != nil && a.Offset%d.info.Align != 0 {
			mu.Lock()
			_ = d.violate("argument %d is misaligned: offset %d is not a multiple of %d", i, a.Offset, d.info.Align)
			mu.Unlock()
			return
		}
	}
}

// bind returns the bytes that the kernel gets for a.
func (c *command) bind(d *Device, a *device.Arg) ([]byte, error) {
	switch {
	case a.Value != nil:
		return c.keep(a.Value), nil
	case a.Local > 0:
		scratch := aligned(a.Local)
		fill(scratch, Poison)
		return scratch, nil
	case a.Mem == nil:
		return nil, nil
	}
	m, err := d.own(a.Mem)
	if err != nil {
		return nil, err
	}
	lo, hi := a.Offset, a.Offset+a.Size
	u := use{cmd: c, mem: m, write: !a.ReadOnly, span: region.Range{Lo: lo, Hi: hi}}
	if !a.Used.Empty() {
		u.shape = a.Used.Shift(lo)
		u.span = u.shape.Bounds()
	}
	c.uses = append(c.uses, u)
	return m.data[lo:hi:hi], nil
}

// keep copies v to an aligned place in the command's own storage.
func (c *command) keep(v []byte) []byte {
	lo := (len(c.values) + 7) &^ 7
	if lo+len(v) > cap(c.values) {
		c.values, lo = aligned(int64(2*cap(c.values)+len(v)+64)), 0
	}
	hi := lo + len(v)
	c.values = c.values[:hi]
	copy(c.values[lo:], v)
	return c.values[lo:hi:hi]
}
