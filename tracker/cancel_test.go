package tracker_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/residency/residency/device"
	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/internal/disk"
	"github.com/residency/residency/internal/disk/disktest"
	"github.com/residency/residency/tracker"
)

// slowLink takes 10 ms for so many bytes, in either direction.
func slowLink(bytes int) sim.Config {
	link := sim.Link{Bandwidth: 100 * float64(bytes)}
	return sim.Config{Timing: &sim.Timing{Upload: link, Download: link}}
}

// givesUp makes an acquire that times out after 35 ms, and waits for what it has left running.
func (w *world) givesUp(m *tracker.Memory, as ...tracker.Access) {
	w.Helper()
	ctx, cancel := context.WithTimeout(w.ctx, 35*time.Millisecond)
	defer cancel()
	_, err := m.AcquireAll(ctx, as...)
	w.is(err, context.DeadlineExceeded)
	tracker.AwaitJobs(w.tr)
}

func (w *world) atMost(what string, got, most int64) {
	w.Helper()
	if got > most {
		w.Errorf("%s is %d, want at most %d", what, got, most)
	}
}

func (w *world) many(size int) (bufs []*buffer, reads []tracker.Access) {
	for range 64 {
		b := w.register(size)
		bufs, reads = append(bufs, b), append(reads, b.Read(0, size))
	}
	return bufs, reads
}

func TestSetThatTimesOutLoadsOnlyAFew(t *testing.T) {
	for _, size := range []int{chunk, mib} {
		inBubble(t, slowLink(size), 64*mib, func(w *world, m *tracker.Memory) {
			bufs, reads := w.many(size)
			w.givesUp(m, reads...)
			loaded := w.sims[0].Counters().Uploaded
			w.atMost("the buffers loaded", loaded/int64(size), 8)
			w.equal("the bytes counted", m.Stats().Uploaded, loaded)

			began := time.Now()
			w.ok(w.toucher(m, reads...).wait())
			w.equal("the bytes loaded in all", w.sims[0].Counters().Uploaded, 64*int64(size))
			w.equal("the time for the rest", int64(time.Since(began)), int64(10*time.Millisecond)*(64-loaded/int64(size)))
			for _, b := range bufs {
				w.read(m, b, 0, size)
			}
		})
	}
}

func TestLargeCopiesStopWhenTheirCallGivesUp(t *testing.T) {
	const size = 160 * mib
	for name, c := range map[string]struct {
		pinning  device.Pinning
		from, to int // the memories, with the host as 2
	}{
		"direct": {device.PinNone, 2, 0}, "staged": {device.PinHost, 2, 0}, "download": {device.PinNone, 0, 2}, "relay": {device.PinNone, 1, 0},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				config := slowLink(mib)
				config.Pinning = c.pinning
				w := simWorldOf(t, 2, config)
				b, in := w.allocate(size), []*tracker.Memory{w.d[0], w.d[1], w.h}
				w.touch(in[c.from], b.Write(0, size))
				w.givesUp(in[c.to], b.Read(0, size))
				for _, s := range w.sims {
					w.atMost("the bytes moved", s.Counters().Uploaded+s.Counters().Downloaded, size/2)
				}
				w.ok(b.Discard(w.ctx, 0, size))
			})
		})
	}
}

func TestReadOfAFileStopsWhenItsCallGivesUp(t *testing.T) {
	for _, toHost := range []bool{false, true} {
		inBubble(t, sim.Config{}, 64*mib, func(w *world, m *tracker.Memory) {
			if toHost {
				m = w.h
			}
			f, faulty := w.file(64*mib), &disktest.Faulty{Before: func(disktest.Call) error { time.Sleep(40 * time.Millisecond); return nil }}
			w.touch(w.h, f.Read(0, 1))
			tracker.WrapStore(f.Buffer, func(s disk.Store) disk.Store { return faulty.Wrap(s) })
			w.givesUp(m, f.Read(0, f.Len()))
			read, _ := faulty.Bytes()
			w.atMost("the bytes read", read, 16*mib)
			w.read(m, f.buffer, 0, f.Len())
		})
	}
}

func TestWriteBacksStopWhenTheirCallGivesUp(t *testing.T) {
	inBubble(t, slowLink(chunk), 64*chunk, func(w *world, m *tracker.Memory) {
		bufs, _ := w.many(chunk)
		for _, b := range bufs {
			w.write(m, b, 0, chunk, 1)
		}
		w.givesUp(m, w.fresh(64*chunk))
		w.atMost("the buffers written back", w.sims[0].Counters().Downloaded/chunk, 8)
		for _, b := range bufs {
			w.read(w.h, b, 0, chunk)
		}
	})
}

func TestOthersStillGetTheBytesOfACallThatGivesUp(t *testing.T) {
	inBubble(t, slowLink(chunk), 64*chunk, func(w *world, m *tracker.Memory) {
		bufs, reads := w.many(chunk)
		other := w.spawn(func() error {
			time.Sleep(time.Millisecond)
			return w.toucher(m, reads[0], reads[63]).wait()
		})
		w.givesUp(m, reads...)
		w.ok(other.wait())
		w.atMost("the buffers loaded", w.sims[0].Counters().Uploaded/chunk, 9)
		w.moves(0, 0, func() { w.read(m, bufs[63], 0, chunk) })
	})
}

func TestCancelledAsyncLeasesLoadOnlyAFew(t *testing.T) {
	for name, c := range map[string]struct {
		together bool
		end      func(tracker.Leases)
		loadsAll bool
	}{
		"one by one":  {false, tracker.Leases.Cancel, false},
		"a set":       {true, tracker.Leases.Cancel, false},
		"released":    {true, tracker.Leases.Release, true},
		"all but one": {true, func(ls tracker.Leases) { ls[:63].Cancel(); ls[63].Release() }, true},
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, slowLink(chunk), 64*chunk, func(w *world, m *tracker.Memory) {
				bufs, reads := w.many(chunk)
				var ls tracker.Leases
				for i := range reads {
					if reads[i] = reads[i].Async(); !c.together {
						ls = append(ls, w.acquire(m, reads[i]))
					}
				}
				if c.together {
					ls = w.granted(w.lessee(w.ctx, m, reads...))
				}
				time.Sleep(35 * time.Millisecond)
				c.end(ls)
				tracker.AwaitJobs(w.tr)
				if n := w.sims[0].Counters().Uploaded / chunk; c.loadsAll != (n == 64) || !c.loadsAll && n > 12 {
					t.Errorf("%d buffers were loaded", n)
				}
				for _, b := range bufs {
					w.update(m, b, 0, chunk, 1)
				}
			})
		})
	}
}
