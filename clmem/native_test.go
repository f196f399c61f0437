package clmem_test

import (
	"testing"

	"github.com/residency/residency/clmem"
	"github.com/residency/residency/device"
	"github.com/residency/residency/device/devicetest"
	"github.com/residency/residency/internal/cl"
	td "github.com/residency/residency/internal/testdev"
)

func copyByOffsets(c *clmem.Call, dst, src int) error {
	to, from := c.Data[dst], c.Data[src]
	_, err := cl.Queue(c.Queue).Copy(cl.Mem(to.Buffer), to.Offset, cl.Mem(from.Buffer), from.Offset, from.Size, cl.Sync{})
	return err
}

func copyBySubBuffers(c *clmem.Call, dst, src int) error {
	mems, err := c.SubBuffers()
	if err == nil {
		_, err = cl.Queue(c.Queue).Copy(cl.Mem(mems[dst]), 0, cl.Mem(mems[src]), 0, c.Data[src].Size, cl.Sync{})
	}
	return err
}

func TestNativeConformance(t *testing.T) {
	own := first(t)
	for name, c := range map[string]struct {
		desc clmem.Descriptor
		copy func(c *clmem.Call, dst, src int) error
	}{
		"offsets":                {own, copyByOffsets},
		"sub-buffers":            {own, copyBySubBuffers},
		"offsets on unknown GPU": {own.AsUnknownGPU(), copyByOffsets},
		"sub-buffers on NVIDIA":  {own.AsNVIDIA(), copyBySubBuffers},
	} {
		t.Run(name, func(t *testing.T) {
			if name == "sub-buffers on NVIDIA" && own.Platform != "Portable Computing Language" {
				t.Skipf("only PoCL stands in for NVIDIA, not %s", own.Platform)
			}
			devicetest.CheckNative(t, func(t *testing.T) device.Device { return td.Must(c.desc.Open())(t) },
				func(f func(devicetest.NativeCall) error) device.Native {
					return clmem.Func(func(call *clmem.Call) error {
						return f(devicetest.NativeCall{Call: &call.Call, Kept: call.Kept, Copy: func(dst, src int) error { return c.copy(call, dst, src) }})
					})
				})
		})
	}
}

func nativeSource(f clmem.Func) device.Source {
	return device.Source{Native: map[string][]device.Native{"f": {f}}}
}

func TestNativeCallWithOffsetsMakesNoSubBuffer(t *testing.T) {
	d := open(t)
	align := d.Info().Align
	want := td.Pattern(int(3*align), 0)
	m := td.Upload(t, d, want)
	var kept *clmem.Call
	k := kernel(t, d, nativeSource(func(c *clmem.Call) error {
		if kept = c; c.Handles != d.Handles() {
			t.Errorf("got handles %+v, want %+v", c.Handles, d.Handles())
		}
		return copyByOffsets(c, 0, 1)
	}), "f")
	td.Must(d.Queue().Launch(device.Launch{Kernel: k, Args: []device.Arg{{Mem: m, Offset: align, Size: 9}, {Mem: m, Offset: 2 * align, Size: 9}}}))(t)
	copy(want[align:][:9], want[2*align:])
	td.Holds(t, d, m, want)
	_, err := kept.SubBuffers()
	td.Is(t, "SubBuffers after the call", err, device.ErrInvalid)
	if n := clmem.Views(m); n != 0 {
		t.Errorf("%d sub-buffers were made", n)
	}
}

// The cache of sub-buffers is emptied from within a call, which holds the buffer's lock.
func TestNativeCallsOnMoreRangesThanAreCached(t *testing.T) {
	d := openPinning(t)
	align, ranges := d.Info().Align, int64(clmem.MaxViews+10)
	want := td.Pattern(int((ranges+1)*align), 0)
	m := td.Upload(t, d, want)
	k := kernel(t, d, nativeSource(func(c *clmem.Call) error { return copyBySubBuffers(c, 0, 1) }), "f")
	for at := int64(0); at < ranges*align; at += align {
		td.Must(d.Queue().Launch(device.Launch{Kernel: k, Args: []device.Arg{{Mem: m, Offset: at + align, Size: 4}, {Mem: m, Offset: at, Size: 4}}}))(t)
		copy(want[at+align:][:4], want[at:])
	}
	td.Holds(t, d, m, want)
	if n := clmem.Views(m); n > clmem.MaxViews {
		t.Errorf("%d sub-buffers are cached", n)
	}
}

func TestNativeProgramsThatAreRefused(t *testing.T) {
	d := open(t)
	_, err := d.Build(nativeSource(nil))
	td.Is(t, "Build of a nil function", err, device.ErrInvalid)
	_, err = d.Binary(td.Must(d.Build(nativeSource(func(*clmem.Call) error { return nil })))(t))
	td.Is(t, "Binary of native functions", err, device.ErrInvalid)
}
