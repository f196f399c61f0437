package fuzz

import (
	"errors"
	"sync"
	"sync/atomic"

	"github.com/residency/residency/device"
	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/tracker"
)

var errKernel = errors.New("the kernel failed on purpose")

// A user touches leased bytes as a program would: on sim with kernels, whose
// hazards it checks, and on other devices with copies. The zero user is the host.
type user struct {
	dev    device.Device
	sim    *sim.Device
	kernel device.Kernel
}

// bodies passes closures to the one sim kernel, by number.
var (
	bodies   sync.Map
	lastBody atomic.Int64
)

func newUser(dev device.Device) (user, error) {
	u := user{dev: dev}
	if u.sim, _ = dev.(*sim.Device); u.sim == nil {
		return u, nil
	}
	p, err := dev.Build(device.Source{Go: map[string]device.Func{"run": func(c *device.Call) error {
		body, _ := bodies.LoadAndDelete(device.Scalar[int64](c, 0))
		return body.(func([]byte) error)(c.Args[1])
	}}})
	if err == nil {
		u.kernel, err = p.Kernel("run")
	}
	return u, err
}

// A touch reads or writes data at offsets from a lease's lowest byte.
type touch struct {
	offsets      []int
	data         []byte
	write, fails bool
}

func (t touch) apply(mem []byte) {
	for k, at := range t.offsets {
		if t.write {
			mem[at] = t.data[k]
		} else {
			t.data[k] = mem[at]
		}
	}
}

// start begins t, and returns its event unless it has ended already.
func (u user) start(b *tracker.Buffer[byte], l *tracker.Lease, t touch) (ev device.Event, err error) {
	switch {
	case len(t.offsets) == 0:
		return nil, nil
	case u.dev == nil:
		t.apply(b.Slice(l))
		return nil, nil
	case u.sim != nil:
		id, arg := lastBody.Add(1), l.Arg()
		skew := l.Offset() - arg.Offset
		bodies.Store(id, func(mem []byte) error {
			if t.apply(mem[skew:]); t.fails {
				return errKernel
			}
			return nil
		})
		return u.dev.Queue().Launch(device.Launch{
			Kernel: u.kernel, Global: [3]int{1}, Args: []device.Arg{device.Value(id), arg}, After: l.Events(),
		})
	}
	for lo, hi := 0, 0; lo < len(t.offsets) && err == nil; lo = hi {
		for hi < len(t.offsets) && t.offsets[hi]-t.offsets[lo] == hi-lo {
			hi++
		}
		c := device.Copy{
			Dst: device.Place{Host: t.data[lo:hi]}, Src: device.Place{Mem: l.Mem(), Offset: l.Offset() + int64(t.offsets[lo])},
			Width: int64(hi - lo), After: l.Events(),
		}
		if t.write {
			c.Dst, c.Src = c.Src, c.Dst
		}
		ev, err = u.dev.Queue().Copy(c)
	}
	return ev, err
}

// offsets lays a out as the lease says that it lies in its memory.
func offsets(l *tracker.Lease, a *access) (at []int) {
	strides, dims := l.Strides(), a.dims
	for _, slot := range l.Slots() {
		at = append(at, expand(int(slot)*int(strides[0]), []dim{{a.width, 1}})...)
	}
	if strides == nil || a.width > 0 {
		return at
	}
	laid := make([]dim, len(dims))
	for i, d := range dims {
		laid[i] = dim{d.count, int(strides[i])}
	}
	return expand(int(l.Origin()), laid)
}
