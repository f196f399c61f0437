package main

import (
	"fmt"
	"runtime"
	"time"
	"unsafe"

	"github.com/residency/residency/clmem"
	"github.com/residency/residency/cumem"
	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/cl"
	"github.com/residency/residency/internal/cu"
)

// A chain of kernels, each of which reads the window that the one before it wrote.
const (
	tinyLaunches = 20480 // at full scale
	window       = 128   // elements, which keeps any device's alignment
)

func tinyRows() []row {
	return []row{
		{"tiny/tasks/ring", func(r *rig) result { return r.tiny(64) }},
		{"tiny/tasks/fresh", func(r *rig) result { return r.tiny(tinyLaunches/r.scale + 1) }}, // no range repeats in a run
		{"tiny/tasks/grid16", func(r *rig) result { return r.tinyGrid(16, false) }},
		{"tiny/tasks/grid16apart", func(r *rig) result { return r.tinyGrid(16, true) }},
		{"tiny/tasks/grid512", func(r *rig) result { return r.tinyGrid(512, false) }},
		{"tiny/tasks/grid512apart", func(r *rig) result { return r.tinyGrid(512, true) }},
	}
}

// affine runs as one group. It sets each word of dst to that of src, times mul, plus add.
var affine = device.Source{
	OpenCL: `kernel void affine(global uint *dst, global const uint *src, uint mul, uint add) {
	dst[get_global_id(0)] = src[get_global_id(0)] * mul + add;
}`,
	PTX: `.version 6.0
.target sm_50
.address_size 64
.visible .entry affine(.param .u64 dst, .param .u64 src, .param .u32 times, .param .u32 plus) {
	.reg .u32 %r<4>;
	.reg .u64 %p<3>;
	ld.param.u64 %p0, [dst];
	ld.param.u64 %p1, [src];
	ld.param.u32 %r0, [times];
	ld.param.u32 %r1, [plus];
	mov.u32 %r2, %tid.x;
	mad.wide.u32 %p0, %r2, 4, %p0;
	mad.wide.u32 %p1, %r2, 4, %p1;
	ld.u32 %r3, [%p1];
	mad.lo.u32 %r3, %r3, %r0, %r1;
	st.u32 [%p0], %r3;
	ret;
}`,
	Go: map[string]device.Func{"affine": func(c *device.Call) error {
		dst, mul, add := device.Slice[uint32](c, 0), device.Scalar[uint32](c, 2), device.Scalar[uint32](c, 3)
		for i, x := range device.Slice[uint32](c, 1) {
			dst[i] = x*mul + add
		}
		return nil
	}},
}

var oneGroup = grid{[3]int{window}, [3]int{window}}

// tiny times the chain as tasks, going round so many windows of one resident buffer.
func (r *rig) tiny(windows int) (res result) {
	launches := tinyLaunches / r.scale
	f := r.floorOf("tiny", func() floor { return floor{resident: r.rawLaunches(launches)} })
	r.withSession(func(s *session) {
		xs := make([]uint32, windows*window)
		buf, start := register(s, xs, false), uint32(0)
		at := func(i int) (lo, hi int) { return i % windows * window, (i%windows + 1) * window }
		s.load(byTasks, affine, "affine")
		res = r.measure(trial{
			session: s,
			prepare: func() {
				start++
				s.onHost(buf.Write(0, len(xs)), func() { fill(xs, [4]uint32{start, start, start, start}, 0) })
				get(s.gpu.Acquire(r.ctx, buf.Read(0, len(xs)))).Release()
			},
			run: func() {
				for i := range launches {
					s.launch(oneGroup, 3, i, buf.Write(at(i+1)), buf.Read(at(i)))
				}
				s.wait()
			},
			check: func() {
				want := start
				for i := range uint32(launches) {
					want = 3*want + i
				}
				lo, hi := at(launches)
				s.onHost(buf.Read(lo, hi), func() {
					for i := lo; i < hi; i++ {
						expect("the chain", i, xs[i], want)
					}
				})
			},
		}, f)
	})
	return res.forEachOf(launches)
}

func (res result) forEachOf(launches int) result {
	each := func(d time.Duration) float64 { return d.Seconds() * 1e6 / float64(launches) }
	res.note = fmt.Sprintf("%.1f µs for each of %d; the floor is the driver's launch and event, called from Go: %.1f µs",
		each(res.median().took), launches, each(res.floor.resident))
	return res
}

// rawLaunches times a loop of the driver's launches, each with an event, which add one to a window.
func (r *rig) rawLaunches(n int) (took time.Duration) {
	timed := func(launch func(), finish func()) {
		took = (&trial{run: func() {
			for range n {
				launch()
			}
			finish()
		}}).again()
	}
	r.withMem(4*window, func(mem device.Mem) {
		get(r.dev.Queue().Fill(device.Fill{Mem: mem, Size: mem.Size()}))
		r.runRaw(raw{
			cuda:   func(lib *cu.Lib, c *cumem.Call) { launchByCUDA(lib, c, timed) },
			openCL: func(c *clmem.Call) { launchByOpenCL(c, timed) },
			sim: func(q device.Queue) (last device.Event) {
				all, one := device.Arg{Mem: mem, Size: mem.Size()}, device.Value(uint32(1))
				l := device.Launch{Kernel: get(get(r.dev.Build(affine)).Kernel("affine")), Global: oneGroup.global, Args: []device.Arg{all, all, one, one}}
				timed(func() { last = get(q.Launch(l)) }, func() { must(last.Wait(r.ctx)) })
				return last
			},
		}, mem)
		got := make([]uint32, window)
		get(r.dev.Queue().Copy(device.Copy{Dst: device.Place{Host: bytesOf(got)}, Src: device.Place{Mem: mem}, Width: mem.Size(), Block: true}))
		for i, x := range got {
			expect("the raw loop", i, x, uint32(2*n))
		}
	})
	return took
}

func launchByCUDA(lib *cu.Lib, c *cumem.Call, timed func(launch, finish func())) {
	module, _, err := lib.LoadModule(append([]byte(affine.PTX), 0))
	must(err)
	defer func() { must(lib.UnloadModule(module)) }()
	kernel, event, stream := get(lib.Function(module, "affine")), get(lib.NewEvent()), cu.Stream(c.Stream)
	defer func() { must(lib.DestroyEvent(event)) }()

	values := &[2]uint64{c.Data[0].Pointer, 1}
	var pinner runtime.Pinner
	pinner.Pin(values)
	defer pinner.Unpin()
	pointer, one := uintptr(unsafe.Pointer(&values[0])), uintptr(unsafe.Pointer(&values[1]))
	params, g := []uintptr{pointer, pointer, one, one}, cu.Grid{Blocks: [3]int{1, 1, 1}, Threads: [3]int{window, 1, 1}}
	timed(func() {
		must(lib.Launch(stream, kernel, g, params))
		must(lib.Record(event, stream))
	}, func() { must(lib.Finish(stream)) })
}

func launchByOpenCL(c *clmem.Call, timed func(launch, finish func())) {
	program := get(cl.Context(c.Context).NewProgram(affine.OpenCL))
	defer func() { must(program.Release()) }()
	must(program.Build(cl.Device(c.Device), ""))
	kernel, q := get(program.NewKernel("affine")), cl.Queue(c.Queue)
	defer func() { must(kernel.Release()) }()
	for i := range 2 {
		must(kernel.SetMem(i, cl.Mem(c.Data[0].Buffer)))
		must(kernel.SetValue(2+i, device.Value(uint32(1)).Value))
	}
	g := cl.Grid{Dims: 1, Global: oneGroup.global, Local: oneGroup.local}
	timed(func() { must(get(q.Launch(kernel, g, cl.Sync{Event: true})).Release()) }, func() { must(q.Finish()) })
}
