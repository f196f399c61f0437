package cumem

import (
	"errors"
	"slices"
	"strings"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/cu"
	"github.com/residency/residency/internal/stream"
)

// A module is a stream.Module. It is immutable.
type module struct {
	driver   *driver
	handle   cu.Module
	declared map[string]declaration // by kernel

	source  string // CUDA C, or empty
	options []string
}

func (d *driver) Build(src device.Source) (stream.Module, error) {
	var (
		m    = &module{driver: d, source: src.CUDA, options: slices.Clone(src.CUDAOptions)}
		code = cu.Output{Image: append([]byte(src.PTX), 0), PTX: src.PTX}
		log  string
		err  error
	)
	if src.PTX == "" {
		code, log, err = d.compiler.Compile(src.CUDA, src.CUDAOptions, d.Capability)
	}
	if err == nil {
		err = d.do(func() (err error) {
			m.handle, log, err = d.lib.LoadModule(code.Image)
			return err
		})
	}
	if err != nil {
		return nil, &device.BuildError{Device: d.Info.Name, Log: strings.TrimSpace(log), Err: err}
	}
	m.declared = readDeclarations(code.PTX)
	return m, nil
}

func (m *module) Function(name string) (stream.Function, error) {
	lib := m.driver.lib
	k := &kernel{name: name, demands: m.declared[name].demands, maxBlock: m.driver.Info.MaxGroupSize, maxGrid: m.driver.maxGrid}
	return k, m.driver.do(func() (err error) {
		if k.handle, err = lib.Function(m.handle, name); err != nil {
			return err
		}
		var errs [3]error
		k.maxThreads, errs[0] = lib.FunctionAttribute(k.handle, cu.FunctionMaxThreads)
		k.maxShared, errs[1] = m.driver.allowAllShared(k.handle)
		var sizes []int
		sizes, errs[2] = lib.ParamSizes(k.handle)
		k.params = withSourceTypes(withSizes(m.declared[name].params, sizes), name, m.source, m.options)
		return errors.Join(errs[:]...)
	})
}

// allowAllShared returns the most dynamic shared memory that a launch of fn may have.
// A kernel gets more than 48 KiB only by asking, and asking reserves nothing.
func (d *driver) allowAllShared(fn cu.Function) (int, error) {
	static, err1 := d.lib.FunctionAttribute(fn, cu.FunctionStaticShared)
	allowed, err2 := d.lib.FunctionAttribute(fn, cu.FunctionMaxDynamicShared)
	most := int(d.Info.LocalMemory) - static
	if err := errors.Join(err1, err2); err != nil || most <= allowed {
		return allowed, err
	}
	return most, d.lib.SetFunctionAttribute(fn, cu.FunctionMaxDynamicShared, most)
}

func (m *module) Release() error {
	return m.driver.do(func() error { return m.driver.lib.UnloadModule(m.handle) })
}
