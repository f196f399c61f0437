package tracker_test

import (
	"errors"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/residency/residency/device"
	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/tracker"
)

// A pipeline is a world with one device that takes time: a millisecond for each copy of
// 4 KiB, and as long as kernel says for a launch. It lives in a synctest bubble.
type pipeline struct {
	*world
	m      *tracker.Memory
	kernel device.Kernel
}

const pipeUnit = 4 * kib

func inPipeline(t *testing.T, kernel time.Duration, granularity int64, budget int64, f func(p *pipeline)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		link := sim.Link{Bandwidth: pipeUnit * 1000}
		timing := &sim.Timing{Upload: link, Download: link, FreeWaits: true, Kernel: func(string, *device.Call) time.Duration { return kernel }}
		w := simWorldOf(t, 1, sim.Config{Align: 32, Granularity: granularity, Timing: timing}, tracker.Budget(budget))
		program, err := w.sims[0].Build(device.Source{Go: map[string]device.Func{"use": func(c *device.Call) error {
			if device.Scalar[int32](c, 0) == 1 {
				c.Args[1][0]++
			}
			return nil
		}}})
		w.ok(err)
		k, err := program.Kernel("use")
		w.ok(err)
		f(&pipeline{w, w.d[0], k})
	})
}

// use launches a kernel on the whole of b, which adds one to its first byte if write is set.
func (p *pipeline) use(b *buffer, write, async bool) device.Event {
	p.Helper()
	a, flag := b.Read(0, b.Len()), int32(0)
	if write {
		a, flag = b.ReadWrite(0, b.Len()), 1
		b.want[0]++
	}
	if async {
		a = a.Async()
	}
	l := p.acquire(p.m, a)
	ev, err := p.m.Device().Queue().Launch(device.Launch{Kernel: p.kernel, Global: [3]int{1}, Args: []device.Arg{device.Value(flag), l.Arg()}, After: l.Events()})
	p.ok(err)
	l.ReleaseAfter(ev)
	return ev
}

// A style is one way to call the tracker in a loop.
type style struct {
	async    bool
	prefetch int  // how far ahead
	inFlight int  // kernels, before the caller waits for one; zero for no limit
	tight    bool // a prefetch may find no room
}

func (s style) String() string {
	return fmt.Sprintf("async=%t,prefetch=%d,inflight=%d", s.async, s.prefetch, s.inFlight)
}

var styles = []style{
	{inFlight: 1}, {}, {async: true}, {async: true, inFlight: 1}, {async: true, inFlight: 4}, {async: true, inFlight: 20},
	{prefetch: 1, inFlight: 1}, {prefetch: 2}, {prefetch: 4, inFlight: 1}, {async: true, prefetch: 2}, {async: true, prefetch: 4, inFlight: 4},
}

// A passCost is what one pass of a loop costs, once the loop has warmed up.
type passCost struct {
	uploaded, frees int64
	took, floor     time.Duration // floor is the time of the busiest engine
}

func (p *pipeline) loop(bufs []*buffer, s style, write bool) passCost {
	const warm, timed = 6, 10
	var events []device.Event
	var before sim.Counters
	var began time.Time
	for i := range (warm + timed) * len(bufs) {
		if i == warm*len(bufs) {
			p.ok(events[i-1].Wait(p.ctx))
			before, began = p.sims[0].Counters(), time.Now()
		}
		if s.inFlight > 0 && i >= s.inFlight {
			p.ok(events[i-s.inFlight].Wait(p.ctx))
		}
		if b := bufs[(i+s.prefetch)%len(bufs)]; s.prefetch > 0 {
			if err := p.m.Prefetch(p.ctx, b.Read(0, b.Len())); !s.tight || !errors.Is(err, tracker.ErrOutOfMemory) {
				p.ok(err)
			}
		}
		events = append(events, p.use(bufs[i%len(bufs)], write, s.async))
	}
	p.ok(events[len(events)-1].Wait(p.ctx))
	c, took := p.sims[0].Counters(), time.Since(began)
	for _, b := range bufs {
		p.read(p.h, b, 0, b.Len())
	}
	floor := max(c.UploadTime-before.UploadTime, c.DownloadTime-before.DownloadTime, c.KernelTime-before.KernelTime)
	return passCost{(c.Uploaded - before.Uploaded) / timed, c.Frees - before.Frees, took / timed, floor / timed}
}

func (p *pipeline) buffers(n int, sizes ...int) (bufs []*buffer, total int64) {
	for i := range n {
		bufs = append(bufs, p.register(sizes[i%len(sizes)]))
		total += int64(bufs[i].Len())
	}
	return bufs, total
}

func TestLoopKeepsItsShareInEveryStyle(t *testing.T) {
	for _, kernel := range []time.Duration{20 * time.Microsecond, 3 * time.Millisecond} {
		for _, write := range []bool{false, true} {
			for _, s := range styles {
				t.Run(fmt.Sprintf("kernel=%v,write=%t,%v", kernel, write, s), func(t *testing.T) {
					inPipeline(t, kernel, 0, 32*pipeUnit, func(p *pipeline) {
						bufs, _ := p.buffers(40, pipeUnit)
						c := p.loop(bufs, s, write)
						if most := int64(12+s.prefetch) * pipeUnit; c.uploaded > most {
							t.Errorf("a pass uploads %d B, want at most %d", c.uploaded, most)
						}
					})
				})
			}
		}
	}
}

// The sizes are those of a transformer's layer, and half of them fit. Making room for one size
// with the other would give memory back to the driver, which waits for the whole device.
func TestLoopOfMixedSizesRunsAtTheSpeedOfTheLink(t *testing.T) {
	const small, large = 32 * 128, 86 * 128
	for _, s := range []style{{async: true}, {async: true, inFlight: 20}, {prefetch: 1, inFlight: 1}, {async: true, prefetch: 2}} {
		t.Run(s.String(), func(t *testing.T) {
			inPipeline(t, 40*time.Microsecond, 256, 6*1024*128, func(p *pipeline) {
				bufs, total := p.buffers(224, small, small, small, small, large, large, large)
				c := p.loop(bufs, s, false)
				least := time.Duration(total-p.m.Room()) * time.Millisecond / pipeUnit
				if t.Logf("%v, at least %v", c.took, least); c.took > least*115/100 || c.frees > 0 {
					t.Errorf("a pass takes %v, where %v is the least, with %d frees", c.took, least, c.frees)
				}
			})
		})
	}
}

func TestUploadsWriteBacksAndKernelsOverlap(t *testing.T) {
	for _, room := range []int64{3, 4, 16} {
		inPipeline(t, time.Millisecond, 0, room*pipeUnit, func(p *pipeline) {
			bufs, _ := p.buffers(64, pipeUnit)
			if c := p.loop(bufs, style{async: true}, true); c.took > c.floor*102/100 {
				t.Errorf("with room for %d a pass takes %v, and the busiest engine %v", room, c.took, c.floor)
			}
		})
	}
}

// Substitutes must not keep the replicas of an earlier phase for ever.
func TestNewSizeTakesOverTheBudget(t *testing.T) {
	for _, write := range []bool{false, true} {
		for _, sizes := range [][2]int{{pipeUnit, 3 * pipeUnit}, {3 * pipeUnit, pipeUnit}} {
			inPipeline(t, 20*time.Microsecond, 0, 48*pipeUnit, func(p *pipeline) {
				old, _ := p.buffers(48*pipeUnit/sizes[0], sizes[0])
				p.loop(old, style{async: true}, write)
				bufs, _ := p.buffers(36*pipeUnit/sizes[1], sizes[1])
				p.loop(bufs, style{async: true, inFlight: 4}, write)
				if c := p.loop(bufs, style{async: true, inFlight: 4}, write); c.uploaded != 0 {
					t.Errorf("sizes %v, writing %t: a pass that fits still uploads %d B", sizes, write, c.uploaded)
				}
			})
		}
	}
}

func TestStallsAreCounted(t *testing.T) {
	const kernel = 5 * time.Millisecond
	for _, async := range []bool{false, true} {
		inPipeline(t, kernel, 0, pipeUnit, func(p *pipeline) {
			a, b := p.register(pipeUnit), p.register(pipeUnit)
			p.use(a, true, false) // waits for an upload
			access := b.Read(0, pipeUnit)
			if async {
				access = access.Async()
			}
			l := p.acquire(p.m, access)
			p.ok(l.Wait(p.ctx)) // for a's kernel, its write-back and an upload
			l.Release()
			s := p.m.Stats()
			if s.EventWaits != 1 || s.EventWaitTime != kernel || s.CopyWaitTime != 3*time.Millisecond || s.Waits != 0 {
				t.Errorf("async %t: %+v", async, s)
			}
		})
	}
}

func TestLongKernelDoesNotHoldUpAnAcquireThatHasAnIdleVictim(t *testing.T) {
	inPipeline(t, 5*time.Second, 0, 8*pipeUnit, func(p *pipeline) {
		idle, _ := p.buffers(8, pipeUnit)
		for _, b := range idle {
			p.touch(p.m, b.Read(0, pipeUnit))
		}
		began := time.Now()
		bufs, _ := p.buffers(8, pipeUnit)
		for _, b := range bufs {
			p.use(b, false, false)
		}
		if took := time.Since(began); took > 200*time.Millisecond {
			t.Errorf("took %v", took)
		}
	})
}

func TestEndedLeaseSettlesWithNoCall(t *testing.T) {
	inPipeline(t, time.Millisecond, 0, pipeUnit, func(p *pipeline) {
		b := p.register(pipeUnit)
		p.ok(p.use(b, true, true).Wait(p.ctx))
		time.Sleep(10 * time.Millisecond)
		p.equal("leased bytes", p.m.Stats().Leased, 0)
	})
}
