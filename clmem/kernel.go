package clmem

import (
	"bytes"
	"errors"
	"fmt"
	"sync"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/check"
	"github.com/residency/residency/internal/cl"
	"github.com/residency/residency/internal/stream"
)

// A kernel is a stream.Function.
type kernel struct {
	// Immutable.
	name      string
	handle    cl.Kernel
	params    []check.Param
	group     [3]int // that the source demands, or zeros
	localRoom int64  // local memory left for arguments
	narrow    bool   // as in traits
	lane      *lane  // or nil

	// mu is held from setting arguments until the launch is queued, as they are
	// state of the driver's object.
	mu sync.Mutex
	// Guarded by mu.
	current []setting
	bound   binding // kept to save an allocation
}

// A setting is the argument that the driver has for a parameter.
type setting struct {
	valid bool
	view  *view
	value []byte
	local int64
}

func (m *module) newKernel(name string, handle cl.Kernel) (*kernel, error) {
	d := m.driver
	params, err1 := m.params(name, handle)
	group, err2 := handle.RequiredGroup(d.id)
	static, err3 := handle.LocalMemory(d.id)
	if err := errors.Join(err1, err2, err3); err != nil {
		return nil, err
	}
	checked := make([]check.Param, len(params))
	for i, p := range params {
		checked[i] = p.forChecks()
	}
	return &kernel{
		name: name, handle: handle, params: checked, group: group, narrow: d.traits.narrow, lane: d.traits.lane(name),
		localRoom: d.localMemory - static, current: make([]setting, len(params)),
	}, nil
}

func (k *kernel) Params() []check.Param { return k.params }

func (k *kernel) Check(l device.Launch) error { return k.check(&l) }

func (k *kernel) check(l *device.Launch) error {
	for d, offset := range l.Offset {
		if k.narrow && offset > 0 && int64(offset)+int64(l.Global[d]) > 1<<31 {
			return stream.Invalid("grid %v at offset %v reaches past item 2^31, and the driver keeps an offset in an int32", l.Global, l.Offset)
		}
	}
	var local int64
	for i := range l.Args {
		local += l.Args[i].Local
	}
	if local > 0 && local > k.localRoom {
		return stream.Invalid("kernel %s has room for %d bytes of local memory, not %d", k.name, k.localRoom, local)
	}
	return nil
}

func (k *kernel) launch(q *queue, l *device.Launch, s cl.Sync) (cl.Event, error) {
	if err := k.check(l); err != nil {
		return 0, err
	}
	grid := cl.Grid{Dims: check.Dims(l.Global), Global: l.Global, Local: l.Local, Offset: l.Offset}
	if grid.Local == [3]int{} {
		grid.Local = k.group
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	bound, err := k.bound[:0].bind(l.Args)
	if err != nil {
		return 0, fmt.Errorf("the arguments of kernel %s: %w", k.name, err)
	}
	k.bound = bound
	defer clear(bound)
	defer bound.unlock()
	for i := range l.Args {
		if err := k.set(i, &l.Args[i]); err != nil {
			return 0, fmt.Errorf("argument %d of kernel %s: %w", i, k.name, err)
		}
	}
	return k.lane.run(q, grid, s, func(s cl.Sync) (cl.Event, error) { return q.handle.Launch(k.handle, grid, s) })
}

// set gives the driver an argument unless it has it already. It needs k.mu.
func (k *kernel) set(i int, a *device.Arg) (err error) {
	v, now := viewOf(a), &k.current[i]
	if now.valid && now.view == v && now.local == a.Local && bytes.Equal(now.value, a.Value) {
		return nil
	}
	switch {
	case v != nil:
		err = k.handle.SetMem(i, v.handle)
	case a.Value != nil:
		if err = k.handle.SetValue(i, a.Value); err != nil {
			err = k.valueError(i, len(a.Value), err)
		}
	case a.Local > 0:
		err = k.handle.SetLocal(i, a.Local)
	default:
		err = k.handle.SetMem(i, 0)
	}
	*now = setting{valid: err == nil, view: v, value: append(now.value[:0], a.Value...), local: a.Local}
	return err
}

// valueError explains err, the driver's refusal of a value for a parameter of unknown size.
func (k *kernel) valueError(i, size int, err error) error {
	if name := k.params[i].Type; name != "" {
		return fmt.Errorf("it takes %s, but was given a value of %d bytes: %w", name, size, err)
	}
	return fmt.Errorf("it was given a value of %d bytes: %w", size, err)
}
