package task_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/testdev"
	"github.com/residency/residency/task"
	"github.com/residency/residency/tracker"
)

// blendRows returns a task that blends each row of dst with the same index of src. A host function does the same.
func blendRows(dst, src tracker.Rows, rows, width, k int) task.Task {
	t := kernel("blendRows", width,
		task.Data(dst.ReadWrite()), task.Slots(0), task.Stride(0, 0), task.Data(src.Read()), task.Slots(3), task.Stride(3, 0), word(k))
	t.Global[1] = rows
	return t
}

func TestTasksOnRowsGiveTheResultsOfOneByOne(t *testing.T) {
	const count, width = 3000, 32
	onBackends(t, func(t *testing.T, devices []device.Device) {
		w := newWorld(t, devices, task.Config{}, tracker.Budget(count*width)) // an eighth of both buffers
		want := [][]uint32{ramp[uint32](count*width, 1), make([]uint32, count*width)}
		bufs := []*tracker.Buffer[uint32]{register(w, ramp[uint32](count*width, 1)), testdev.Must(tracker.Allocate[uint32](w.tr, count*width))(t)}
		rng := rand.New(rand.NewPCG(1, 2))
		for k := range 400 {
			to, from, n := rng.IntN(2), rng.IntN(2), 1+rng.IntN(100)
			var dst, src []int32
			for _, row := range rng.Perm(count >> rng.IntN(4))[:2*n] {
				dst = append(dst, int32(row))
			}
			for dst, rest := dst[:n], dst[n:]; len(src) < len(dst); { // with repeats
				src = append(src, rest[rng.IntN(n)])
			}
			step := blendRows(bufs[to].Rows(width, dst[:n]), bufs[from].Rows(width, src), n, width, k)
			if k%7 == 0 {
				step.Kernel, step.Host = task.Kernel{}, goKernels["blendRows"]
			}
			w.submit(step)
			for i, row := range src {
				blend(want[to][int(dst[i])*width:][:width], want[from][int(row)*width:][:width], k)
			}
			if lo := rng.IntN(count-50) * width; k%10 == 0 {
				w.submit(kernel("set", 1000, task.Data(bufs[to].Write(lo, lo+1000)), word(k)))
				set(want[to][lo:lo+1000], k)
			}
		}
		w.wait()
		equal(w, contents(w, bufs[0]), want[0])
		equal(w, contents(w, bufs[1]), want[1])
	})
}

func TestTasksOnDisjointRowsRunAtOnce(t *testing.T) {
	machine{slowness: twoDevices}.run(t, func(w *world) {
		b := register(w, make([]uint32, 64*16))
		took := w.timed(func() {
			for i := range 2 {
				var indexes []int32
				for row := i; row < 64; row += 2 {
					indexes = append(indexes, int32(row))
				}
				w.on(i, lasting("a", 10*ms, task.Data(b.Rows(16, indexes).ReadWrite()), task.Slots(0)))
			}
		})
		atMost(w, "time against one task's", took, 10*ms, 1.1)
	})
}

func TestBadRowsAreRefusedAtSubmit(t *testing.T) {
	w := simWorld(t, 1, task.Config{}, tracker.Budget(4096))
	b := register(w, make([]uint32, 64*256))
	rows := b.Rows(256, []int32{3, 1})
	for i, c := range []struct {
		task.Task
		want error
	}{
		{kernel("set", 1, read(b), task.Slots(0)), task.ErrInvalid},
		{kernel("set", 1, task.Data(rows.Read()), task.Slots(1)), task.ErrInvalid},
		{kernel("set", 1, task.Data(rows.Read()), task.Slots(-1)), task.ErrInvalid},
		{kernel("set", 1, task.Data(rows.Read()), task.Slots(2)), task.ErrInvalid},
		{kernel("set", 1, task.Data(b.Rows(256, []int32{64}).Read()), task.Slots(0)), tracker.ErrRange},
		{kernel("set", 1, task.Data(b.Rows(256, []int32{1, 1}).Write()), task.Slots(0)), tracker.ErrOverlap},
		{kernel("set", 1, task.Data(b.Rows(256, []int32{1, 3, 5, 7}).Read()), task.Slots(0)), tracker.ErrOutOfMemory},
		{task.Copy(b.Write(1024, 1536), rows.Read()), tracker.ErrRange},
	} {
		if _, err := w.rt.Submit(w.ctx, c.Task); !errors.Is(err, c.want) {
			t.Errorf("case %d gave %v, want %v", i, err, c.want)
		}
	}
}

// Launched tasks have leases on the neighbours that a growing buffer would move.
func TestBuffersThatTasksGrowStayOnTheDevice(t *testing.T) {
	const buffers, steps, step = 16, 50, 1024
	for _, c := range []struct {
		set   int
		waits bool
	}{{1, false}, {1, true}, {buffers, false}, {buffers, true}} {
		t.Run(fmt.Sprint(c), func(t *testing.T) {
			machine{slowness: oneDevice, budget: buffers * steps * step * 4 * 5 / 4}.run(t, func(w *world) {
				bufs := w.blocks(buffers, steps*step*4)
				for n := step; n <= steps*step; n += step {
					for some := range slices.Chunk(bufs, c.set) {
						var args []task.Arg
						for _, b := range some {
							args = append(args, task.Data(b.ReadWrite(0, n)))
						}
						w.submit(lasting("a", 200*time.Microsecond, args...))
					}
					if c.waits {
						w.wait()
					}
				}
				w.wait()
				if s := w.mems[0].Stats(); s.Downloaded > 0 {
					t.Errorf("%d B went down, of %d", s.Downloaded, buffers*steps*step*4)
				}
			})
		})
	}
}

func TestACacheForEachLayerThatFitsStaysOnTheDevice(t *testing.T) {
	const layers, steps, sequences, width = 32, 40, 4, 256
	const size = steps * sequences * width * 4
	for _, c := range []struct {
		percent int64 // of the budget, in the end
		spare   int   // how many times that the buffers have
		waits   bool
	}{{60, 1, false}, {60, 1, true}, {60, 8, false}, {30, 8, true}} {
		t.Run(fmt.Sprint(c), func(t *testing.T) {
			machine{slowness: oneDevice, budget: layers * size * 100 / c.percent}.run(t, func(w *world) {
				bufs := w.blocks(layers, c.spare*size)
				var rows []int32
				for _, row := range rand.New(rand.NewPCG(1, 2)).Perm(c.spare * steps * sequences) {
					rows = append(rows, int32(row))
				}
				for n := sequences; n <= steps*sequences; n += sequences {
					for _, b := range bufs {
						w.submit(lasting("a", 200*us, task.Data(b.Rows(width, rows[n-sequences:n]).Write()), task.Slots(0)))
						w.submit(lasting("b", 200*us, task.Data(b.Rows(width, rows[:n]).Read()), task.Slots(0)))
					}
					if c.waits {
						w.wait()
					}
				}
				w.wait()
				if s := w.mems[0].Stats(); s.Uploaded+s.Downloaded > 0 {
					t.Errorf("%d B went up and %d down", s.Uploaded, s.Downloaded)
				}
			})
		})
	}
}

func TestTasksGiveUpExactlyTheirRows(t *testing.T) {
	const width = 256
	w := simWorld(t, 2, task.Config{})
	a, b := register(w, ramp[uint32](8*width, 1)), register(w, ramp[uint32](8*width, 2))
	step := blendRows(a.Rows(width, []int32{3, 1}), b.Rows(width, []int32{6, 4}), 2, width, 3)
	step.Args[3] = task.Last(b.Rows(width, []int32{6, 4}).Read())
	w.submit(step)
	testdev.Must(w.rt.Fetch(w.ctx, a.Rows(width, []int32{3}).Read()))(t)
	w.submit(task.Discard(a.Rows(width, []int32{7, 1}).Write()))
	w.wait()
	for row := range 8 {
		l, err := w.tr.Host().Acquire(w.ctx, a.Read(row*width, (row+1)*width))
		if l.Release(); errors.Is(err, tracker.ErrLost) != (row == 1 || row == 7) {
			t.Errorf("row %d gave %v", row, err)
		}
	}
	equal(w, contents(w, b), ramp[uint32](8*width, 2))
}
