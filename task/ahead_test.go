package task_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/residency/residency/device"
	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/internal/testdev"
	"github.com/residency/residency/task"
	"github.com/residency/residency/tracker"
)

// Running ahead is never worse than running one by one.

const chunkWords = 16 << 10

// A tight is a machine with a host budget. Its sizes count chunks.
type tight struct {
	devices, device, host int
	spill                 bool
}

func (m tight) run(t *testing.T, f func(*world)) {
	dir := t.TempDir()
	synctest.Test(t, func(t *testing.T) {
		link := linkFor(4*chunkWords, 100*us)
		var devices []device.Device
		for range m.devices {
			devices = append(devices, sim.New(sim.Config{Timing: &sim.Timing{Upload: link, Download: link, Kernel: func(_ string, c *device.Call) time.Duration {
				return time.Duration(device.Scalar[int64](c, len(c.Args)-1))
			}}}))
		}
		opts := []tracker.Option{tracker.HostBudget(int64(4 * chunkWords * m.host))}
		if m.spill {
			opts = append(opts, tracker.SpillDir(dir))
		}
		w := newWorldOn(t, tracker.New(opts...), devices, task.Config{}, tracker.Budget(int64(4*chunkWords*m.device)))
		f(w)
	})
}

func (w *world) allocate(chunks int, opts ...tracker.BufferOption) *tracker.Buffer[uint32] {
	return testdev.Must(tracker.Allocate[uint32](w.tr, chunks*chunkWords, opts...))(w)
}

func slowly(d time.Duration, args ...task.Arg) task.Task {
	return task.Task{Args: args, Host: func(*device.Call) error { time.Sleep(d); return nil }}
}

func (w *world) spilled() int64 { return w.tr.Disk().Stats().Uploaded }

func TestAFastProducerWaitsForItsConsumer(t *testing.T) {
	consumers := map[string]func(*world, *tracker.Buffer[uint32], int, int){
		"discard": func(w *world, b *tracker.Buffer[uint32], lo, hi int) {
			w.submit(slowly(10*ms, task.Data(b.Read(lo, hi))))
			w.submit(task.Discard(b.Write(lo, hi)))
		},
		"kernel and discard": func(w *world, b *tracker.Buffer[uint32], lo, hi int) {
			w.on(1, lasting("b", 10*ms, task.Data(b.ReadWrite(lo, hi))))
			w.submit(task.Discard(b.Write(lo, hi)))
		},
	}
	for name, consume := range consumers {
		for _, m := range []tight{{2, 16, 16, false}, {2, 16, 16, true}, {2, 64, 8, false}, {2, 2, 32, true}} {
			t.Run(fmt.Sprint(name, m), func(t *testing.T) {
				m.run(t, func(w *world) {
					b := w.allocate(200)
					took := w.timed(func() {
						for lo := 0; lo < b.Len(); lo += chunkWords {
							w.on(0, lasting("a", 100*us, task.Data(b.Write(lo, lo+chunkWords))))
							consume(w, b, lo, lo+chunkWords)
						}
					})
					if w.spilled() > 0 {
						w.Errorf("%d B were spilled", w.spilled())
					}
					atMost(w, "time against the consumer's", took, 200*10*ms, 1.05)
				})
			})
		}
	}
}

// produceViews writes, uses and ends a hundred views.
func (w *world) produceViews(unregister, spills bool) {
	const rows, width = 4, chunkWords / 4
	b := w.allocate(100)
	for column := range 100 {
		v := b.View(column*width, tracker.Dim{Count: rows, Stride: 100 * width}, tracker.Dim{Count: width, Stride: 1})
		if unregister {
			b, column = w.allocate(1), 0
		}
		if unregister || spills { // the host would take a column's whole span
			v = b.View(column*chunkWords, tracker.Dim{Count: rows, Stride: width}, tracker.Dim{Count: width - 1, Stride: 1})
		}
		w.submit(slowly(5*ms, task.Data(v.Write())))
		w.submit(lasting("a", 10*ms, task.Data(v.ReadWrite().Packed())))
		if unregister {
			testdev.Must(w.rt.Unregister(w.ctx, b))(w)
		} else {
			w.submit(task.Discard(v.Write()))
		}
	}
}

func TestAFastProducerOfViewsWaitsForItsConsumer(t *testing.T) {
	for _, end := range []string{"discard", "unregister"} {
		for _, m := range []tight{{1, 8, 12, false}, {1, 8, 12, true}} {
			t.Run(fmt.Sprint(end, m), func(t *testing.T) {
				m.run(t, func(w *world) {
					took := w.timed(func() { w.produceViews(end == "unregister", m.spill) })
					if w.spilled() > 0 {
						w.Errorf("%d B were spilled", w.spilled())
					}
					atMost(w, "time against the consumer's", took, 100*10*ms, 1.05)
				})
			})
		}
	}
}

func TestTheHostDropsSpentTemporariesBeforeItSpillsOthers(t *testing.T) {
	tight{1, 4, 16, true}.run(t, func(w *world) {
		b, out := w.allocate(100, tracker.Purgeable()), w.blocks(1, 4)[0]
		for lo := 0; lo < b.Len(); lo += chunkWords {
			w.submit(slowly(ms, task.Data(b.Write(lo, lo+chunkWords))))
			w.submit(slowly(10*ms, task.Data(b.Read(lo, lo+chunkWords)), update(out)))
		}
		if w.wait(); w.spilled() > 0 {
			w.Errorf("%d B were spilled", w.spilled())
		}
	})
}

// A pipeline submits random tasks of every kind on temporaries, of which a few are live at a time.
func (w *world) pipeline(seed uint64, after func()) {
	rng := rand.New(rand.NewPCG(seed, 2))
	type temporary struct {
		b      *tracker.Buffer[uint32]
		lo, hi int
	}
	var live []temporary
	arena, sum, next := w.allocate(400), register(w, make([]uint32, chunkWords)), 0
	submit := func(t task.Task) {
		t.Priority = rng.IntN(8) / 7
		w.submit(t)
		after()
	}
	pause := func() time.Duration { return []time.Duration{10 * us, 10 * us, 5 * ms}[rng.IntN(3)] }
	for range 300 {
		if len(live) == 0 || len(live) < 3 && rng.IntN(2) == 0 {
			x := temporary{arena, next, next + chunkWords}
			if next += chunkWords; rng.IntN(3) == 0 {
				x = temporary{w.allocate(1), 0, chunkWords}
			}
			producers := []task.Task{lasting("a", 10*us, task.Data(x.b.Write(x.lo, x.hi))), task.Fill(x.b, x.lo, x.hi, 7), slowly(0, task.Data(x.b.Write(x.lo, x.hi)))}
			if len(live) > 0 {
				producers = append(producers, task.Copy(x.b.Write(x.lo, x.hi), live[0].b.Read(live[0].lo, live[0].hi)))
			}
			submit(producers[rng.IntN(len(producers))])
			live = append(live, x)
			continue
		}
		i := rng.IntN(len(live))
		switch x := live[i]; rng.IntN(7) {
		case 0:
			submit(slowly(pause(), task.Data(x.b.Read(x.lo, x.hi))))
		case 1:
			submit(lasting("b", pause(), task.Data(x.b.ReadWrite(x.lo, x.hi))))
		case 2:
			submit(lasting("c", pause(), task.Sum(sum, 0, chunkWords), task.Data(x.b.Read(x.lo, x.hi))))
		case 3:
			brief := w.allocate(1, tracker.Purgeable())
			w.submit(lasting("a", 10*us, write(brief)))
			submit(lasting("d", pause(), task.Data(x.b.ReadWrite(x.lo, x.hi)), task.Last(brief.Read(0, chunkWords))))
			testdev.Must(w.rt.Unregister(w.ctx, brief))(w)
		default:
			if live = slices.Delete(live, i, i+1); x.b == arena {
				submit(task.Discard(x.b.Write(x.lo, x.hi)))
			} else {
				testdev.Must(w.rt.Unregister(w.ctx, x.b))(w)
				after()
			}
		}
	}
	w.wait()
}

func TestRunningAheadNeedsNoMoreMemoryThanRunningOneByOne(t *testing.T) {
	for seed := range *seeds {
		m := tight{1 + int(seed%2), []int{3, 4, 16}[seed%3], []int{8, 12, 24}[seed/3%3], seed/2%2 == 0}
		t.Run(fmt.Sprint(seed, m), func(t *testing.T) {
			var oneByOne int64
			m.run(t, func(w *world) {
				w.pipeline(seed, w.wait)
				oneByOne = w.spilled()
			})
			m.run(t, func(w *world) {
				if w.pipeline(seed, func() {}); w.spilled() > oneByOne {
					w.Errorf("%d B were spilled, and one by one %d", w.spilled(), oneByOne)
				}
			})
		})
	}
}

func TestTemporariesOnALargeDeviceOverlapUnderASmallHostBudget(t *testing.T) {
	tight{1, 64, 4, false}.run(t, func(w *world) {
		took := w.timed(func() {
			for _, weights := range w.blocks(100, 4*4*chunkWords) {
				x := w.allocate(4)
				w.submit(lasting("a", 200*us, write(x), read(weights)))
				w.submit(lasting("b", 200*us, update(x)))
				testdev.Must(w.rt.Unregister(w.ctx, x))(w)
			}
		})
		atMost(w, "time against the uploads'", took, 100*400*us, 1.15)
	})
}

func TestBytesThatAQueuedTaskEndsAreNotWrittenBack(t *testing.T) {
	const size = 8 * tileBytes
	enders := map[string]func(tracker.Access) task.Task{
		"discard":   task.Discard,
		"overwrite": func(a tracker.Access) task.Task { return slowly(0, task.Data(a)) },
	}
	for name, end := range enders {
		for _, wait := range []string{"for the kernel", "for nothing", "behind a slow task"} {
			for _, room := range []int64{1, 2, 3} {
				t.Run(fmt.Sprint(name, wait, room), func(t *testing.T) {
					machine{slowness: oneDevice, link: linkFor(size, ms), budget: room * size}.run(t, func(w *world) {
						for _, x := range w.blocks(12, size) {
							h, ender := w.submit(lasting("a", ms, write(x))), end(x.Write(x.Len()/8, x.Len()))
							switch wait {
							case "for the kernel":
								testdev.OK(w, h.Wait(w.ctx))
							case "behind a slow task":
								ender.After = []*task.Handle{w.submit(slowly(20 * ms))}
							}
							w.submit(ender)
						}
						w.wait()
						atMost(w, "downloads against what stays", w.sim(0).Counters().Downloaded, 12*size/8, 1)
					})
				})
			}
		}
	}
}

func TestAPurgeableTemporaryIsNeverDownloaded(t *testing.T) {
	for _, pieces := range []int{1, 4} {
		machine{slowness: oneDevice, link: linkFor(tileBytes, ms)}.run(t, func(w *world) {
			x, out := w.allocate(1, tracker.Purgeable()), w.blocks(1, 4)[0]
			for range 50 {
				for lo, n := 0, chunkWords/pieces; lo < chunkWords; lo += n {
					w.submit(lasting("a", ms, task.Data(x.Write(lo, lo+n))))
				}
				w.submit(lasting("b", ms, update(out), task.Last(x.Read(0, x.Len()))))
			}
			w.wait()
			w.moved(4, 0)
		})
	}
}

func TestCancellingAGroupLoadsLittleMore(t *testing.T) {
	for _, size := range []int{tileBytes, mib} {
		machine{slowness: oneDevice, link: linkFor(size, 10*ms)}.run(t, func(w *world) {
			g := w.rt.NewGroup()
			for _, b := range w.blocks(64, size) {
				testdev.Must(g.Submit(w.ctx, lasting("a", 100*us, update(b))))(w)
			}
			time.Sleep(35 * ms)
			g.Cancel()
			testdev.Is(w, "the group", g.Wait(w.ctx), task.ErrCanceled)
			atMost(w, "buffers loaded", w.sim(0).Counters().Uploaded, int64(size), 8)
		})
	}
}

func urgent(t task.Task) task.Task {
	t.Priority = 1
	return t
}

func (w *world) latency(t task.Task) time.Duration {
	began := time.Now()
	testdev.OK(w, w.submit(t).Wait(w.ctx))
	return time.Since(began)
}

func TestASmallTaskPassesOneThatWaitsForRoom(t *testing.T) {
	machine{slowness: oneDevice, budget: mib}.run(t, func(w *world) {
		large := w.blocks(2, 600<<10)
		defer w.lease(w.mems[0], large[0].Read(0, large[0].Len())).Release()
		w.submit(lasting("a", ms, update(large[1])))
		time.Sleep(10 * ms)
		for _, small := range w.blocks(1000, 1<<10) {
			atMost(quiet{w}, "latency", w.latency(urgent(lasting("b", ms, update(small)))), ms, 1.1)
		}
	})
}

// quiet keeps a test's log short.
type quiet struct{ testing.TB }

func (quiet) Logf(string, ...any) {}

func TestAnUrgentTaskPassesThoseThatWaitForUploads(t *testing.T) {
	machine{slowness: oneDevice, link: linkFor(mib, 100*ms)}.run(t, func(w *world) {
		x := w.blocks(1, 4)[0]
		w.latency(lasting("b", ms, update(x)))
		for _, b := range w.blocks(8, mib) {
			w.submit(lasting("a", ms, update(b)))
		}
		time.Sleep(ms)
		atMost(w, "latency", w.latency(urgent(lasting("b", ms, update(x)))), ms, 1.1)
	})
}

// Kernels that are ready at one instant take the engine in any order, so this judges the middle of several runs.
func TestAnUrgentTaskLendsItsPriority(t *testing.T) {
	for _, producers := range []int{1, 3, 20} {
		for _, chained := range []bool{false, true} {
			var took []time.Duration
			for range 9 {
				machine{slowness: oneDevice}.run(t, func(w *world) {
					for _, b := range w.blocks(200, 4) {
						w.submit(lasting("a", 10*ms, update(b)))
					}
					x := register(w, make([]uint32, 64*producers))
					for i := range producers {
						part := x.ReadWrite(64*i, 64*i+64)
						if chained {
							part = x.ReadWrite(0, x.Len())
						}
						w.submit(lasting("a", 10*ms, task.Data(part)))
					}
					took = append(took, w.latency(urgent(lasting("a", 10*ms, update(x)))))
				})
			}
			slices.Sort(took)
			atMost(t, "latency", took[len(took)/2], time.Duration(producers+6)*10*ms, 1.5)
		}
	}
}

func TestAnUrgentReductionPassesOrdinaryOnesUnderAHostBudget(t *testing.T) {
	tight{1, 64, 64, false}.run(t, func(w *world) {
		totals := w.blocks(2, 4*chunkWords)
		for range 200 {
			w.submit(lasting("a", 10*ms, task.Sum(totals[0], 0, chunkWords)))
		}
		atMost(w, "latency", w.latency(urgent(lasting("a", 10*ms, task.Sum(totals[1], 0, chunkWords)))), 5*10*ms, 1.1)
	})
}

func TestAnUrgentTaskThatHasEndedSlowsNoLaterOnes(t *testing.T) {
	// With or without priorities, the order of goroutines costs one kernel in one run of 200. So each is the middle of three.
	var took [2][]time.Duration
	for run := range 6 {
		priority := run % 2
		machine{slowness: oneDevice, link: linkFor(mib, 10*ms)}.run(t, func(w *world) {
			x, layers := w.blocks(1, 4)[0], w.blocks(40, mib)
			for i, b := range layers {
				step := lasting("a", 5*ms, update(x), read(b))
				if step.Priority = priority * (i % 2); i%10 < 7 {
					w.submit(step)
				}
			}
			w.wait()
			took[priority] = append(took[priority], w.timed(func() {
				for _, b := range layers {
					w.submit(lasting("a", 5*ms, update(x), read(b)))
				}
			}))
		})
	}
	slices.Sort(took[0])
	slices.Sort(took[1])
	atMost(t, "time against no priorities", took[1][1], took[0][1], 1.01)
}

// The Fill leaves the graph as its follower decides it, and another runtime may then reuse its node.
func TestATaskMayFollowACancelledFillTwice(t *testing.T) {
	var all sync.WaitGroup
	for range 4 {
		w := simWorld(t, 1, task.Config{})
		x := w.blocks(1, 256)[0]
		all.Go(func() {
			for range 500 {
				fill, _ := w.rt.Submit(w.ctx, task.Fill(x, 0, 64, 1))
				fill.Cancel()
				h, _ := w.rt.Submit(w.ctx, lasting("a", 0, task.Data(x.Write(0, 32)), task.Data(x.Write(32, 64))))
				if err := h.Wait(w.ctx); err != nil {
					t.Error(err)
				}
			}
			_ = w.rt.Wait(w.ctx) // the cancellations
		})
	}
	all.Wait()
}
