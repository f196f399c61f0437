package main

import (
	"context"

	"github.com/residency/residency/clmem"
	"github.com/residency/residency/cumem"
	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/cl"
	"github.com/residency/residency/internal/cu"
)

// raw is direct use of the driver, in a native call: only the driver's costs are measured.
// A simulated device has no driver, so there it is the device's own queue.
type raw struct {
	cuda   func(*cu.Lib, *cumem.Call)
	openCL func(*clmem.Call)
	sim    func(device.Queue) device.Event // returns the last command's
}

// runRaw gives w all of mem, and waits for what it queues.
func (r *rig) runRaw(w raw, mem device.Mem) {
	q := r.dev.Queue()
	if r.backend == "sim" {
		must(w.sim(q).Wait(r.ctx))
		return
	}
	p := get(r.dev.Build(device.Source{Native: map[string][]device.Native{"raw": {
		cumem.Func(func(c *cumem.Call) error { return catch(func() { w.cuda(get(cu.Load()), c) }) }),
		clmem.Func(func(c *clmem.Call) error { return catch(func() { w.openCL(c) }) }),
	}}}))
	defer func() { must(p.Close()) }()
	must(get(q.Launch(device.Launch{Kernel: get(p.Kernel("raw")), Args: []device.Arg{{Mem: mem, Size: mem.Size()}}})).Wait(r.ctx))
}

// withMem lends f device memory, and frees that once the device's own queue is idle.
func (r *rig) withMem(size int64, f func(device.Mem)) {
	mem := get(r.dev.Alloc(device.Allocation{Size: size}))
	defer func() {
		must(get(r.dev.Queue().Mark(device.Mark{})).Wait(context.WithoutCancel(r.ctx)))
		must(r.dev.Free(mem))
	}()
	f(mem)
}

// withPins calls f with the slices pinned, where that gains anything.
func (r *rig) withPins(slices [][]byte, f func()) {
	if r.dev.Info().Pinning != device.PinNone {
		for _, host := range slices {
			pin := get(r.dev.Pin(device.Pin{Host: host}))
			defer func() { must(pin.Unpin()) }()
		}
	}
	f()
}

// A piece is the host's side of one copy. On the device its rows have no gaps.
type piece struct {
	host               []byte
	width, rows, pitch int64
}

func whole(host []byte) piece { return piece{host, int64(len(host)), 1, int64(len(host))} }

// rawRate returns the bytes a second at which the driver copies pieces of the given slices,
// pinned, one after another.
func (r *rig) rawRate(up bool, slices [][]byte, pieces []piece) (rate float64) {
	var total, largest int64
	for _, p := range pieces {
		total, largest = total+p.width*p.rows, max(largest, p.width*p.rows)
	}
	r.withPins(slices, func() {
		r.withMem(largest, func(mem device.Mem) {
			t := trial{run: func() { r.runRaw(rawCopies(up, pieces, mem), mem) }}
			rate = float64(total) / t.again().Seconds()
		})
	})
	return rate
}

func rawCopies(up bool, pieces []piece, mem device.Mem) raw {
	return raw{
		cuda: func(lib *cu.Lib, c *cumem.Call) {
			for _, p := range pieces {
				must(p.copyByCUDA(up, lib, cu.Stream(c.Stream), cu.Ptr(c.Data[0].Pointer)))
			}
		},
		openCL: func(c *clmem.Call) {
			for _, p := range pieces {
				get(p.copyByOpenCL(up, cl.Queue(c.Queue), cl.Mem(c.Data[0].Buffer)))
			}
		},
		sim: func(q device.Queue) (last device.Event) {
			for _, p := range pieces {
				c := device.Copy{Dst: device.Place{Mem: mem, Pitch: p.width}, Src: device.Place{Host: p.host, Pitch: p.pitch}, Width: p.width, Rows: p.rows}
				if !up {
					c.Dst, c.Src = c.Src, c.Dst
				}
				last = get(q.Copy(c))
			}
			return last
		},
	}
}

func (p piece) copyByCUDA(up bool, lib *cu.Lib, s cu.Stream, mem cu.Ptr) error {
	there, here := cu.Rows{Device: mem, Pitch: p.width}, cu.Rows{Host: p.host, Pitch: p.pitch}
	switch {
	case !up:
		return lib.Copy2D(s, here, there, p.width, p.rows)
	case p.rows == 1:
		return lib.Upload(s, mem, p.host)
	}
	return lib.Copy2D(s, there, here, p.width, p.rows)
}

func (p piece) copyByOpenCL(up bool, q cl.Queue, mem cl.Mem) (cl.Event, error) {
	switch {
	case !up:
		return q.ReadRect(mem, 0, p.host, cl.Rect{Width: p.width, Rows: p.rows, DstPitch: p.pitch, SrcPitch: p.width}, cl.Sync{})
	case p.rows == 1:
		return q.Write(mem, 0, p.host, cl.Sync{})
	}
	return q.WriteRect(mem, 0, p.host, cl.Rect{Width: p.width, Rows: p.rows, DstPitch: p.width, SrcPitch: p.pitch}, cl.Sync{})
}
