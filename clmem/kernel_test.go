package clmem_test

import (
	"fmt"
	"math"
	"strings"
	"testing"

	"github.com/residency/residency/clmem"
	"github.com/residency/residency/device"
	td "github.com/residency/residency/internal/testdev"
)

const source = `
__kernel void add(__global uchar *p, ulong n, __local uchar *scratch) {
	scratch[0] = n;
	p[0] += scratch[0];
}

__kernel __attribute__((reqd_work_group_size(4, 1, 1))) void group(__global uchar *p) {
	p[get_global_id(0)] = get_local_size(0);
}`

func kernel(t *testing.T, d device.Device, src device.Source, name string) device.Kernel {
	t.Helper()
	return td.Must(td.Must(d.Build(src))(t).Kernel(name))(t)
}

func add(k device.Kernel, to device.Arg, n uint64) device.Launch {
	return device.Launch{Kernel: k, Global: [3]int{1}, Args: []device.Arg{to, device.Value(n), {Local: 16}}}
}

func TestArgumentsOfTheWrongKindAreRefused(t *testing.T) {
	d := open(t)
	p := td.Must(d.Build(device.Source{OpenCL: source}))(t)
	k, m := td.Must(p.Kernel("add"))(t), td.Upload(t, d, []byte{1})
	if !d.DescribesParams(p) {
		t.Skip("the driver does not describe the kernel's parameters")
	}
	good := add(k, device.Arg{Mem: m, Size: 1}, 2)
	for i := range good.Args {
		for shift := range 2 {
			bad := add(k, good.Args[0], 2)
			bad.Args[i] = good.Args[(i+shift+1)%3]
			_, err := d.Queue().Launch(bad)
			td.Is(t, "Launch", err, device.ErrInvalid)
		}
	}
	td.Must(d.Queue().Launch(good))(t)
	td.Holds(t, d, m, []byte{3})
}

func TestRequiredGroupIsTheDefault(t *testing.T) {
	d := open(t)
	m := td.Upload(t, d, make([]byte, 8))
	k := kernel(t, d, device.Source{OpenCL: source}, "group")
	td.Must(d.Queue().Launch(device.Launch{Kernel: k, Global: [3]int{8}, Args: []device.Arg{{Mem: m, Size: 8}}}))(t)
	td.Holds(t, d, m, []byte{4, 4, 4, 4, 4, 4, 4, 4})
}

func TestOffsetThatNVIDIAWouldCutIsRefused(t *testing.T) {
	d := closed(t, td.Must(first(t).AsNVIDIA().Open())(t))
	m := td.Upload(t, d, []byte{1})
	l := add(kernel(t, d, device.Source{OpenCL: source}, "add"), device.Arg{Mem: m, Size: 1}, 2)
	l.Offset[0], l.Global[0] = math.MaxInt32, 2
	_, err := d.Queue().Launch(l)
	td.Is(t, "Launch", err, device.ErrInvalid)
	td.Holds(t, d, m, []byte{1})
}

// Sub-buffers are released, and their handles reused, under queued launches.
func TestMoreRangesThanTheCacheHolds(t *testing.T) {
	const n = clmem.MaxViews + 50
	d := open(t)
	align := d.Info().Align
	want := make([]byte, n*align)
	k, m := kernel(t, d, device.Source{OpenCL: source}, "add"), td.Upload(t, d, want)
	for i := range int64(2 * n) {
		want[i%n*align] += byte(i)
		td.Must(d.Queue().Launch(add(k, device.Arg{Mem: m, Offset: i % n * align, Size: 1}, uint64(i))))(t)
	}
	td.Holds(t, d, m, want)
	if got := clmem.Views(m); got == 0 || got > clmem.MaxViews {
		t.Errorf("%d sub-buffers are cached, want some, and at most %d", got, clmem.MaxViews)
	}
}

func TestHotPathsAllocateLittle(t *testing.T) {
	if raceEnabled {
		t.Skip("the race detector makes sync.Pool drop items")
	}
	d := open(t)
	q, host := d.Queue(), make([]byte, 128<<10)
	m := td.Upload(t, d, host)
	up := device.Copy{Dst: device.Place{Mem: m}, Src: device.Place{Host: host}, Width: 128 << 10, Block: true}
	var err error
	if n := testing.AllocsPerRun(100, func() { _, err = q.Copy(up) }); n > 0 || err != nil {
		t.Errorf("a blocking copy made %v allocations, with error %v", n, err)
	}
	up.Width = 4096 // which PoCL polls
	if n := testing.AllocsPerRun(100, func() { _, err = q.Copy(up) }); n > 2 || err != nil {
		t.Errorf("a small copy made %v allocations, with error %v", n, err)
	}
	l := add(kernel(t, d, device.Source{OpenCL: source}, "add"), device.Arg{Mem: m, Size: 1}, 1)
	l.After = []device.Event{td.Must(q.Launch(l))(t)}
	if n := testing.AllocsPerRun(100, func() { l.After[0], err = q.Launch(l) }); n > 1 || err != nil {
		t.Errorf("a launch made %v allocations besides its event, with error %v", n-1, err)
	}
}

func TestARefusedArgumentSaysWhatWasPassed(t *testing.T) {
	d := open(t)
	p := td.Must(d.Build(device.Source{OpenCL: source}))(t)
	k, m := td.Must(p.Kernel("add"))(t), device.Arg{Mem: td.Upload(t, d, []byte{1}), Size: 1}
	if !d.DescribesParams(p) {
		t.Skip("the driver does not describe the kernel's parameters")
	}
	for want, arg := range map[string]device.Arg{
		"kernel add takes a value as argument 1, but was given memory":               m,
		"argument 1 of kernel add: it takes ulong, but was given a value of 2 bytes": device.Value(uint16(1)),
	} {
		bad := add(k, m, 2)
		bad.Args[1] = arg
		_, err := d.Queue().Launch(bad)
		if td.Is(t, "Launch", err, device.ErrInvalid); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("got %v", err)
		}
	}
}
