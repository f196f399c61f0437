package clmem

import (
	"errors"
	"strings"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/cl"
	"github.com/residency/residency/internal/stream"
)

// A module is a stream.Module, whose caller serialises its use.
type module struct {
	driver  *driver
	handle  cl.Program
	kernels []cl.Kernel

	source, options string // the source is empty if there is none to learn more from

	named map[string]param // by the name of a type, what resolveNames has found

	// undescribed means that the driver need not describe the parameters: the module is from a
	// binary, or was built without the option for that.
	undescribed bool
	label       label   // of its binary, or zero
	twin        *module // built from the source, if sourceParams has needed it
}

func (d *driver) Build(src device.Source) (stream.Module, error) {
	if len(src.OpenCLBinary) > 0 {
		m, err := d.load(src)
		if err == nil || src.OpenCL == "" {
			return m, err
		}
	}
	return d.compile(src.OpenCL, src.OpenCLOptions)
}

// withParamInfo adds the option that lets launches be checked against a kernel's parameters.
func withParamInfo(options string) string { return strings.TrimSpace(options + " -cl-kernel-arg-info") }

func (d *driver) compile(source, options string) (*module, error) {
	m, err := d.compileWith(source, withParamInfo(options))
	// With that option, NVIDIA's compiler (580) writes bad PTX for a kernel that has none.
	if failed := new(device.BuildError); errors.As(err, &failed) && strings.Contains(failed.Log, "Parsing error near '}'") {
		if m, err = d.compileWith(source, options); err == nil {
			m.undescribed = true
		}
	}
	return m, err
}

func (d *driver) compileWith(source, options string) (*module, error) {
	p, err := d.context.NewProgram(source)
	if err != nil {
		return nil, d.buildError(err, "")
	}
	if err := d.build(p, options); err != nil {
		return nil, err
	}
	return &module{driver: d, handle: p, source: source, options: options, named: map[string]param{}}, nil
}

func (d *driver) load(src device.Source) (*module, error) {
	l, bare, err := d.admit(src.OpenCLBinary)
	if err != nil {
		return nil, d.buildError(err, "")
	}
	p, err := d.context.LoadProgram(d.id, bare)
	if err != nil {
		return nil, d.buildError(err, "")
	}
	if err := d.build(p, src.OpenCLOptions); err != nil {
		return nil, err
	}
	return &module{driver: d, handle: p, source: src.OpenCL, options: src.OpenCLOptions, undescribed: true, label: l}, nil
}

// build builds p, and releases it if that fails.
func (d *driver) build(p cl.Program, options string) error {
	err := p.Build(d.id, options)
	if err == nil {
		return nil
	}
	log, _ := p.Log(d.id) // the error stands without it
	return d.buildError(errors.Join(err, p.Release()), log)
}

func (d *driver) buildError(err error, log string) error {
	return &device.BuildError{Device: d.name, Log: strings.TrimSpace(log), Err: err}
}

func (m *module) Function(name string) (stream.Function, error) {
	handle, err := m.handle.NewKernel(name)
	if err != nil {
		return nil, err
	}
	k, err := m.newKernel(name, handle)
	if err != nil {
		return nil, errors.Join(err, handle.Release())
	}
	m.kernels = append(m.kernels, handle)
	return k, nil
}

// withKernel lends f a kernel object of its own.
func (m *module) withKernel(name string, f func(cl.Kernel) error) error {
	k, err := m.handle.NewKernel(name)
	if err != nil {
		return err
	}
	return errors.Join(f(k), k.Release())
}

func (m *module) Release() error {
	var errs []error
	for _, k := range m.kernels {
		errs = append(errs, k.Release())
	}
	if m.twin != nil {
		errs = append(errs, m.twin.Release())
	}
	return errors.Join(append(errs, m.handle.Release())...)
}
