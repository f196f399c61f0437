package stream

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/check"
	"github.com/residency/residency/internal/native"
	"github.com/residency/residency/internal/sigguard"
)

// A program outlives its Close until its launches have ended. Unloading can wait
// for the whole device, so it is not left to whoever sees the last launch end,
// but to the next Build or Close.
type program struct {
	// Immutable.
	dev     *Device
	module  Module // nil if the device has only native forms
	natives map[string]device.Native

	closed   atomic.Bool
	launches atomic.Int64 // submitted and not yet ended

	mu      sync.Mutex         // held across calls of module
	kernels map[string]*kernel // guarded by mu
}

// A kernel is a device.Kernel.
type kernel struct {
	// Immutable.
	program  *program
	function Function
	native   device.Native // or nil
	info     device.KernelInfo
	params   []check.Param // the function's

	launched atomic.Bool // the driver has taken a launch of it
}

func (k *kernel) Info() device.KernelInfo { return k.info }

// Params implements check.Described.
func (k *kernel) Params() []check.Param { return k.params }

var errProgramClosed = fmt.Errorf("program: %w", device.ErrClosed)

func hasZeroByte(s string) bool { return strings.Contains(s, "\x00") }

// Build compiles a program.
func (d *Device) Build(src device.Source) (device.Program, error) {
	defer sigguard.Enter().Leave()
	var made device.Program
	err := d.Use(func() error {
		natives, err := native.Select(src, &d.cfg.Info, d.cfg.AcceptsNative)
		compiles := src.Languages()&d.cfg.Info.Languages != 0
		switch {
		case err != nil:
			return err
		case !compiles && len(natives) == 0:
			return fmt.Errorf("%w: the source has no form that %s (%s) can build",
				errors.ErrUnsupported, d.cfg.Info.Name, d.cfg.Info.Backend)
		case hasZeroByte(src.OpenCLOptions) || slices.ContainsFunc(src.CUDAOptions, hasZeroByte):
			return Invalid("compiler option with a zero byte")
		}
		if err := d.unloadClosed(); err != nil {
			return err
		}
		p := &program{dev: d, natives: natives, kernels: make(map[string]*kernel)}
		if compiles {
			if p.module, err = d.driver.Build(src); err != nil {
				return err
			}
		}
		d.programs.add(p)
		made = p
		return nil
	})
	return made, err
}

// UseModule is Use for the module of one of d's programs.
func (d *Device) UseModule(prog device.Program, f func(Module) error) error {
	p, _ := prog.(*program)
	if p == nil || p.dev != d {
		return Invalid("program does not belong to device %s", d.cfg.Info.Name)
	}
	return p.use(func() error {
		if p.module == nil {
			return Invalid("program has only native functions")
		}
		return f(p.module)
	})
}

// use is Device.Use with p open and locked.
func (p *program) use(f func() error) error {
	return p.dev.Use(func() error {
		p.mu.Lock()
		defer p.mu.Unlock()
		if p.closed.Load() {
			return errProgramClosed
		}
		return f()
	})
}

func (p *program) Kernel(name string) (device.Kernel, error) {
	var found device.Kernel
	err := p.use(func() error {
		if p.kernels[name] == nil {
			k, err := p.newKernel(name)
			if err != nil {
				return err
			}
			p.kernels[name] = k
		}
		found = p.kernels[name]
		return nil
	})
	if err != nil {
		return nil, fmt.Errorf("kernel %q: %w", name, err)
	}
	return found, nil
}

// newKernel needs p.mu.
func (p *program) newKernel(name string) (k *kernel, err error) {
	k = &kernel{program: p, function: anyLaunch{}, native: p.natives[name]}
	if k.native == nil {
		if p.module == nil || name == "" || hasZeroByte(name) {
			return nil, device.ErrNoKernel
		}
		defer sigguard.Enter().Leave()
		if k.function, err = p.module.Function(name); err != nil {
			return nil, err
		}
	}
	k.info = device.KernelInfo{Name: name, Args: -1, Native: k.native != nil}
	if k.params = k.function.Params(); k.params != nil {
		k.info.Args = len(k.params)
	}
	return k, nil
}

// retain counts a launch. It counts first, so that whoever sees the program
// closed and unused knows that it will stay so.
func (p *program) retain() error {
	p.launches.Add(1)
	if p.closed.Load() {
		p.launches.Add(-1)
		return errProgramClosed
	}
	return nil
}

func (p *program) Close() error {
	if p.closed.Swap(true) {
		return nil
	}
	return p.dev.release(p.dev.unloadClosed)
}

func (d *Device) unloadClosed() error {
	var errs []error
	for _, p := range d.programs.all() {
		if p.closed.Load() && p.launches.Load() == 0 {
			errs = append(errs, p.unload())
		}
	}
	return errors.Join(errs...)
}

func (p *program) unload() error {
	if !p.dev.programs.remove(p) || p.module == nil {
		return nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.module.Release()
}
