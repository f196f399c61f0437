package main

import (
	"slices"

	"github.com/residency/residency/device"
	"github.com/residency/residency/tracker"
)

// blend runs as one group. It sets each word of dst to that of a, times mul, plus that of b, plus add.
var blend = device.Source{
	OpenCL: `kernel void blend(global uint *dst, global const uint *a, global const uint *b, uint mul, uint add) {
	size_t i = get_global_id(0);
	dst[i] = a[i] * mul + b[i] + add;
}`,
	PTX: `.version 6.0
.target sm_50
.address_size 64
.visible .entry blend(.param .u64 dst, .param .u64 first, .param .u64 second, .param .u32 times, .param .u32 plus) {
	.reg .u32 %r<5>;
	.reg .u64 %p<3>;
	ld.param.u64 %p0, [dst];
	ld.param.u64 %p1, [first];
	ld.param.u64 %p2, [second];
	ld.param.u32 %r0, [times];
	ld.param.u32 %r1, [plus];
	mov.u32 %r2, %tid.x;
	mad.wide.u32 %p0, %r2, 4, %p0;
	mad.wide.u32 %p1, %r2, 4, %p1;
	mad.wide.u32 %p2, %r2, 4, %p2;
	ld.u32 %r3, [%p1];
	ld.u32 %r4, [%p2];
	mad.lo.u32 %r3, %r3, %r0, %r1;
	add.u32 %r3, %r3, %r4;
	st.u32 [%p0], %r3;
	ret;
}`,
	Go: map[string]device.Func{"blend": func(c *device.Call) error {
		dst, b := device.Slice[uint32](c, 0), device.Slice[uint32](c, 2)
		for i, x := range device.Slice[uint32](c, 1) {
			dst[i] = x*device.Scalar[uint32](c, 3) + b[i] + device.Scalar[uint32](c, 4)
		}
		return nil
	}},
}

// tinyGrid times steps of so many tiny kernels, each of which reads two tiles of the step before. The
// tiles of two steps are parts of one buffer, or a buffer each if apart is set.
func (r *rig) tinyGrid(width int, apart bool) (res result) {
	width = min(width, tinyLaunches/r.scale/4)
	launches := tinyLaunches / r.scale / width * width
	f := r.floorOf("tiny", func() floor { return floor{resident: r.rawLaunches(tinyLaunches / r.scale)} })
	r.withSession(func(s *session) {
		xs, want, each := make([]uint32, 2*width*window), make([]uint32, 2*width), 2*width
		if apart {
			each = 1
		}
		var bufs []*tracker.Buffer[uint32]
		for part := range slices.Chunk(xs, each*window) {
			bufs = append(bufs, register(s, part, false))
		}
		tile := func(i int) (b *tracker.Buffer[uint32], lo, hi int) {
			return bufs[i/each], i % each * window, (i%each + 1) * window
		}
		// Launch i writes one tile, from the one above it and that one's neighbour.
		tiles := func(i int) (dst, a, b int) {
			from := i / width % 2 * width
			return width - from + i%width, from + i%width, from + (i+1)%width
		}
		read := func(i int) tracker.Access {
			b, lo, hi := tile(i)
			return b.Read(lo, hi)
		}
		s.load(byTasks, blend, "blend")
		res = r.measure(trial{
			session: s,
			prepare: func() {
				for _, b := range bufs {
					get(s.gpu.Acquire(r.ctx, b.Read(0, b.Len()))).Release()
				}
				for i := range launches {
					dst, a, b := tiles(i)
					want[dst] = 3*want[a] + want[b] + uint32(i)
				}
			},
			run: func() {
				for i := range launches {
					dst, a, b := tiles(i)
					to, lo, hi := tile(dst)
					s.launch(oneGroup, 3, i, to.Write(lo, hi), read(a), read(b))
				}
				s.wait()
			},
			check: func() {
				for i := range want {
					s.onHost(read(i), func() { expect("the grid", i, xs[i*window], want[i]) })
				}
			},
		}, f)
	})
	return res.forEachOf(launches)
}
