package task_test

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/residency/residency/device"
	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/internal/testdev"
	"github.com/residency/residency/task"
	"github.com/residency/residency/tracker"
)

// This file checks, in simulated time, that a device and its link are kept busy.

// A lateDevice tells the host of each kernel's end only after a delay, as a driver does.
// Only a kernel that names another's event follows it with no delay.
type lateDevice struct {
	*sim.Device
	delay time.Duration
}

type lateQueue struct {
	device.Queue
	delay time.Duration
}

type lateEvent struct {
	device.Event
	told chan struct{}
}

func (d lateDevice) NewQueue(c device.QueueConfig) (device.Queue, error) {
	q, err := d.Device.NewQueue(c)
	return lateQueue{q, d.delay}, err
}

func (q lateQueue) Launch(l device.Launch) (device.Event, error) {
	after := make([]device.Event, len(l.After))
	for i, ev := range l.After {
		if after[i] = ev; isLate(ev) {
			after[i] = ev.(*lateEvent).Event
		}
	}
	l.After = after
	ev, err := q.Queue.Launch(l)
	if err != nil {
		return nil, err
	}
	late := &lateEvent{ev, make(chan struct{})}
	go func() {
		_ = ev.Wait(context.Background()) // the holder reads the error
		time.Sleep(q.delay)
		close(late.told)
	}()
	return late, nil
}

func isLate(ev device.Event) bool {
	_, ok := ev.(*lateEvent)
	return ok
}

func (e *lateEvent) Wait(ctx context.Context) error {
	select {
	case <-e.told:
		return e.Event.Wait(ctx)
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (e *lateEvent) Poll() (bool, error) {
	select {
	case <-e.told:
		return e.Event.Poll()
	default:
		return false, nil
	}
}

func TestDependentTasksLeaveNoGapOnTheirDevice(t *testing.T) {
	const tasks, part, each, delay = 300, 256, 10 * us, 25 * us
	type buffers = []*tracker.Buffer[uint32]
	for name, args := range map[string]func(b buffers, i int) []task.Arg{
		"the same range": func(b buffers, _ int) []task.Arg { return []task.Arg{update(b[0])} },
		"a sliding window": func(b buffers, i int) []task.Arg {
			return []task.Arg{task.Data(b[0].ReadWrite(i*part, (i+2)*part))}
		},
		"each part from the last": func(b buffers, i int) []task.Arg {
			return []task.Arg{task.Data(b[0].Write((i+1)*part, (i+2)*part)), task.Data(b[0].Read(i*part, (i+1)*part))}
		},
		"back and forth": func(b buffers, i int) []task.Arg { return []task.Arg{write(b[i%2]), read(b[1-i%2])} },
		"a part from all before it": func(b buffers, i int) []task.Arg {
			return []task.Arg{task.Data(b[0].ReadWrite((i+1)*part, (i+2)*part)), task.Data(b[0].Read(0, (i+1)*part))}
		},
		"parts, then the whole": func(b buffers, i int) []task.Arg {
			if i%30 == 29 {
				return []task.Arg{update(b[0])}
			}
			return []task.Arg{task.Data(b[0].ReadWrite(i%30*part, (i%30+1)*part))}
		},
		"columns": func(b buffers, i int) []task.Arg {
			return []task.Arg{task.Data(b[0].View(i, tracker.Dim{Count: 8, Stride: 4 * part}, tracker.Dim{Count: 2, Stride: 1}).ReadWrite().Unaligned())}
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				d := sim.New(sim.Config{Timing: &sim.Timing{Kernel: func(string, *device.Call) time.Duration { return each }}})
				w := newWorld(t, []device.Device{lateDevice{d, delay}}, task.Config{})
				b := w.blocks(2, 4*part*(tasks+2))
				testdev.Must(w.rt.Prefetch(w.ctx, 1, b[0].Read(0, b[0].Len()), b[1].Read(0, b[1].Len())))(w)
				w.wait()
				took := w.timed(func() {
					for i := range tasks {
						w.submit(lasting("a", each, args(b, i)...))
					}
				})
				atMost(w, "time", took, tasks*each+delay, 1)
			})
		})
	}
}

func TestALoopOverMoreThanFitsUploadsLittle(t *testing.T) {
	const buffers, room, passes, inTransit = 40, 32, 10, 4
	for _, c := range []struct {
		kernel, copy    time.Duration
		chained, writes bool
	}{
		{ms, ms, false, false},
		{ms, ms, true, false},
		{ms, ms, false, true},
		{20 * us, ms, false, false},
		{20 * us, ms, true, false},
		{10 * ms, ms, true, false},
		{0, 0, false, true},
	} {
		t.Run(fmt.Sprint(c), func(t *testing.T) {
			m := machine{slowness: oneDevice, budget: room*tileBytes + tileBytes/2}
			if c.copy > 0 {
				m.link = linkFor(tileBytes, c.copy)
			}
			m.run(t, func(w *world) {
				data, small := w.blocks(buffers, tileBytes), w.blocks(1, 4)[0]
				gate := w.stall(0, sim.Launch)
				took := w.timed(func() {
					for i := range passes * buffers {
						switch b := data[i%buffers]; {
						case c.writes:
							w.submit(lasting("a", c.kernel, update(b)))
						case c.chained:
							w.submit(lasting("a", c.kernel, update(small), read(b)))
						default:
							w.submit(lasting("a", c.kernel, task.Scratch(4), read(b)))
						}
					}
					gate.Resume()
				})
				n := w.sim(0).Counters()
				most := 0.3
				if c.writes { // a batch runs the next pass's task too, while the bytes are there
					most = 0.15
				}
				atMost(w, "uploads after the first pass", n.Uploaded-buffers*tileBytes, (passes-1)*buffers*tileBytes, most)
				atMost(w, "time", took, max(n.KernelTime, n.UploadTime, 1), 1.15)
			})
		})
	}
}

// leastUploads counts the tiles that a cache of some room must upload for the sets of
// tiles in order. It evicts the one that is needed last.
func leastUploads(order [][3]int, room int) (uploads int) {
	future, next := map[int][]int{}, map[int]int{}
	for at, tiles := range order {
		for _, tile := range tiles {
			future[tile] = append(future[tile], at)
		}
	}
	for _, tiles := range order {
		for _, tile := range tiles {
			if _, cached := next[tile]; !cached {
				uploads++
			}
			future[tile] = future[tile][1:]
			next[tile] = append(future[tile], len(order))[0]
		}
		for len(next) > room {
			victim := -1
			for tile, at := range next {
				if !slices.Contains(tiles[:], tile) && (victim < 0 || at > next[victim]) {
					victim = tile
				}
			}
			delete(next, victim)
		}
	}
	return uploads
}

func TestATiledProductRunsAtTheSpeedOfTheLink(t *testing.T) {
	for _, c := range []struct {
		n, room      int
		kernel, copy time.Duration
		ratio        float64
	}{
		{8, 48, 350 * us, 1200 * us, 1.15},
		{8, 48, 100 * us, 1200 * us, 1.15},
		{8, 48, 700 * us, 1200 * us, 1.3},
		{8, 48, 5 * ms, 1200 * us, 1.05},
		{16, 192, 50 * us, 300 * us, 1.15},
		{10, 40, 300 * us, ms, 1.15},
	} {
		t.Run(fmt.Sprint(c), func(t *testing.T) {
			var order [][3]int
			for at := range c.n * c.n * c.n {
				i, j, k := at/c.n/c.n, at/c.n%c.n, at%c.n
				order = append(order, [3]int{i*c.n + j, (c.n+i)*c.n + k, (2*c.n+k)*c.n + j})
			}
			m := machine{slowness: oneDevice, link: linkFor(tileBytes, c.copy), budget: int64(c.room) * tileBytes}
			m.run(t, func(w *world) {
				tiles := w.blocks(3*c.n*c.n, tileBytes)
				took := w.timed(func() {
					for _, of := range order {
						w.submit(lasting("a", c.kernel, update(tiles[of[0]]), read(tiles[of[1]]), read(tiles[of[2]])))
					}
				})
				least := time.Duration(leastUploads(order, c.room)) * m.link.Time(tileBytes)
				atMost(w, "time", took, max(least, time.Duration(len(order))*c.kernel), c.ratio)
			})
		})
	}
}
