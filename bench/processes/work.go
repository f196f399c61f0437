package main

import (
	"fmt"
	"log"
	"time"

	"github.com/residency/residency/device"
	"github.com/residency/residency/examples/support/backend"
	"github.com/residency/residency/share"
	"github.com/residency/residency/tracker"
)

// Each word is its index. A reader sets the flag if it finds one that is not.
var kernels = backend.Source(`
KERNEL produce(GLOBAL unsigned *xs, GLOBAL unsigned *flag) { xs[X] = X; }
KERNEL consume(GLOBAL const unsigned *xs, GLOBAL unsigned *flag) { if (xs[X] != X) *flag = 1; }`,
	map[string]device.Func{
		"produce": func(c *device.Call) error {
			count(device.Slice[uint32](c, 0), 0)
			return nil
		},
		"consume": func(c *device.Call) error {
			for i, x := range device.Slice[uint32](c, 0) {
				if x != uint32(i) {
					device.Slice[uint32](c, 1)[0] = 1
				}
			}
			return nil
		},
	})

func count(xs []uint32, from int) {
	for i := range xs {
		xs[i] = uint32(from + i)
	}
}

// launch starts a kernel on n words.
func (p *process) launch(kernel string, a tracker.Access, n int) device.Event {
	ls := get(p.gpu.AcquireAll(p.ctx, a.Async(), p.flag.ReadWrite(0, 1).Async()))
	ev := get(p.dev.Queue().Launch(device.Launch{
		Kernel: get(p.program.Kernel(kernel)), Global: [3]int{n}, Args: []device.Arg{ls[0].Arg(), ls[1].Arg()}, After: ls.Events(),
	}))
	ls.ReleaseAfter(ev)
	return ev
}

// check reads all of buf on the device. Its answer crosses the link outside the tracker's statistics.
func (p *process) check(buf *tracker.Buffer[uint32]) {
	p.launch("consume", buf.Read(0, buf.Len()), buf.Len())
	l, flag := get(p.gpu.Acquire(p.ctx, p.flag.Read(0, 1))), make([]byte, 1)
	get(p.dev.Queue().Copy(device.Copy{Dst: device.Place{Host: flag}, Src: device.Place{Mem: l.Mem(), Offset: l.Offset()}, Width: 1, Block: true}))
	l.Release()
	if flag[0] != 0 {
		log.Fatal("processes: a kernel has read a wrong word")
	}
}

// free returns the card's free bytes, by its own count, or zero.
func (p *process) free() int64 {
	if gauge := p.dev.Info().Gauge; gauge != nil {
		return get(gauge.Available())
	}
	return 0
}

// weights has four processes read one buffer, which the parent fills from the host.
func (p *process) weights(helpers []*helper) {
	const piece = 16 * mib
	n := *weightsMiB * mib / 4
	for _, h := range helpers {
		h.ask("link") // it has its context
	}
	before, began := p.free(), time.Now()
	buf := get(share.Create[uint32](p.ctx, p.tracker, p.prefix+"weights", n, share.OnDevice(p.gpu)))
	made := time.Since(began)
	for lo := 0; lo < n; lo += piece {
		l := get(p.tracker.Host().Acquire(p.ctx, buf.Write(lo, min(lo+piece, n))))
		count(buf.Slice(l), lo)
		l.Release()
	}
	p.check(buf)
	var opens []time.Duration
	link := p.linkBytes()
	for _, h := range helpers {
		for range 5 {
			opens = append(opens, time.Duration(h.ask("weights")))
			h.ask("close")
		}
		h.ask("weights")
		h.ask("check")
		link += h.ask("link")
	}
	fmt.Printf("four processes read %d MiB: the card lost %d MiB, and %d MiB crossed the link\n", *weightsMiB, (before-p.free())/mib, link/mib)
	fmt.Printf("Create %v; Open %v, and at worst %v\n", made.Round(time.Microsecond), median(opens), opens[len(opens)-1].Round(time.Microsecond))
	for _, h := range helpers {
		h.ask("close")
	}
	must(buf.Unregister(p.ctx))
	fmt.Printf("after the last has closed it, the card lacks %d MiB\n", (before-p.free())/mib)
}

// handoffs times a frame from the call that starts the producer's kernel to the end of the consumer's.
func (p *process) handoffs(h *helper) {
	n := *frameMiB * mib / 4
	measure := func(name string, buf *tracker.Buffer[uint32], produce func() time.Time) {
		var times []time.Duration
		link := p.linkBytes() + h.ask("link")
		for range *frames {
			began := produce()
			must(p.launch("consume", buf.Read(0, n), n).Wait(p.ctx))
			times = append(times, time.Since(began))
		}
		link = p.linkBytes() + h.ask("link") - link
		p.check(buf)
		must(buf.Unregister(p.ctx))
		fmt.Printf("a frame of %d MiB, %-30s %10v, and %d B crossed the link\n", *frameMiB, name+":", median(times), link/int64(*frames))
	}
	private := get(tracker.Allocate[uint32](p.tracker, n))
	measure("in one process", private, func() time.Time {
		began := time.Now()
		p.launch("produce", private.Write(0, n), n)
		return began
	})
	// A card runs one process's kernels at a time. This row shares nothing, and shows what the switch costs.
	private = get(tracker.Allocate[uint32](p.tracker, n))
	p.launch("produce", private.Write(0, n), n)
	h.ask("private")
	measure("each on a buffer of its own", private, func() time.Time { return time.Unix(0, h.ask("finish")) })
	h.ask("close")
	for _, c := range []struct {
		name, title string
		where       share.Option
	}{{"frame", "between two, on the device", share.OnDevice(p.gpu)}, {"segment", "between two, in the segment", nil}} {
		buf := get(share.Create[uint32](p.ctx, p.tracker, p.prefix+c.name, n, c.where))
		h.ask(c.name)
		measure(c.title, buf, func() time.Time { return time.Unix(0, h.ask("produce")) })
		h.ask("close")
	}
}
