package main

import (
	"fmt"
	"math"
	"math/rand/v2"
	"runtime"
	"sort"

	"github.com/residency/residency/device"
	"github.com/residency/residency/task"
	"github.com/residency/residency/tracker"
)

// This file times rows by index. Each time includes making the Rows. The raw side copies as many
// contiguous bytes of the same slice through the driver.

func drawRows(rng *rand.Rand, n, of int) []int32 {
	indexes := make([]int32, n)
	for i, row := range rng.Perm(of)[:n] {
		indexes[i] = int32(row)
	}
	return indexes
}

func (r *rig) byIndex() {
	r.coldRows(10_000, 1024)
	r.coldRows(160_000, 64)
	r.residentRows(4096)
	r.residentRows(40_960)
	r.lookups(1024, 4096)
	r.lookups(64, 65_536)
}

// coldRows moves n random rows of width words up and down, into a new table and into a full one.
func (r *rig) coldRows(n, width int) {
	rng, xs := rand.New(rand.NewPCG(1, 2)), make([]uint32, 8*n*width)
	for _, full := range []bool{false, true} {
		t, gpu, closeTracker := r.attach(tracker.Budget(int64(4 * 4 * n * width)))
		buf := get(tracker.Register(t, xs))
		var up, down, rawUp, rawDown samples
		for i := -2; i < r.runs; i++ {
			indexes := drawRows(rng, n, 8*n)
			if !full {
				must(gpu.Evict(r.ctx, buf))
			}
			r.touch(t.Host(), buf.Write(0, len(xs))) // so that all of them miss
			if full {
				r.touch(gpu, buf.Rows(width, drawRows(rng, 3*n, 8*n)).Read())
				r.touch(t.Host(), buf.Rows(width, indexes).Write())
			}
			fill(xs, 1)
			up.time(func() { r.touch(gpu, buf.Rows(width, indexes).Read()) })
			r.touch(gpu, buf.Rows(width, indexes).ReadWrite())
			for _, row := range indexes {
				clear(xs[int(row)*width:][:width])
			}
			down.time(func() { r.touch(t.Host(), buf.Rows(width, indexes).Read()) })
			verify(xs, 1)
			rawUp.time(func() { r.raw.upload(bytesOf(xs[:n*width])) })
			rawDown.time(func() { r.raw.download(bytesOf(xs[:n*width])) })
			if i < 0 {
				up, down = nil, nil
				runtime.GC() // so that the heap reuses its pages, as it would in a long run
			}
		}
		name := fmt.Sprintf("%d rows of %d B, table full: %t", n, 4*width, full)
		reportTime(name+", up", up, rawUp)
		reportTime(name+", down", down, rawDown)
		closeTracker()
	}
}

var onRows = task.NewProgram(device.Source{
	OpenCL: `kernel void first(global char *rows, global int *slots, long stride) {}`,
	CUDA:   `extern "C" __global__ void first(char *rows, int *slots, long long stride) {}`,
}).Kernel("first")

// residentRows times a task on n rows that are in place, from Submit to its end. Its raw side is a task on a range.
func (r *rig) residentRows(n int) {
	const width = 64
	t, gpu, closeTracker := r.attach()
	defer closeTracker()
	rt := get(task.New(t, task.Config{}))
	defer func() { must(rt.Close(r.ctx)) }()
	rng, buf := rand.New(rand.NewPCG(1, 2)), get(tracker.Register(t, make([]uint32, 64*n*width)))
	other, resident := get(tracker.Allocate[uint32](t, width)), drawRows(rng, 4*n, 64*n)
	r.touch(gpu, buf.Rows(width, resident).Read())
	run := func(args ...task.Arg) {
		must(get(rt.Submit(r.ctx, task.Task{Kernel: onRows, Global: [3]int{1}, Args: args})).Wait(r.ctx))
	}
	var ours, raw, queued, rawQueued samples
	for i := range 80 * r.runs {
		if i == 40*r.runs {
			ours, raw = nil, nil
			runtime.GC() // as above
		}
		indexes := resident[rng.IntN(3*n):][:n]
		ours.time(func() { run(task.Data(buf.Rows(width, indexes).Read()), task.Slots(0), task.Stride(0, 0)) })
		raw.time(func() { run(task.Data(other.Read(0, width)), task.Data(other.Read(0, width)), task.Stride(0, 0)) })
	}
	const many = 100
	for range r.runs {
		runtime.GC()
		queue := func(args func() []task.Arg) {
			for range many {
				get(rt.Submit(r.ctx, task.Task{Kernel: onRows, Global: [3]int{1}, Args: args()}))
			}
			must(rt.Wait(r.ctx))
		}
		queued.time(func() {
			queue(func() []task.Arg {
				return []task.Arg{task.Data(buf.Rows(width, resident[rng.IntN(3*n):][:n]).Read()), task.Slots(0), task.Stride(0, 0)}
			})
		})
		rawQueued.time(func() {
			queue(func() []task.Arg {
				return []task.Arg{task.Data(other.Read(0, width)), task.Data(other.Read(0, width)), task.Stride(0, 0)}
			})
		})
	}
	reportTime(fmt.Sprintf("a task on %d resident rows, alone", n), ours, raw)
	reportTime(fmt.Sprintf("%d tasks on %d resident rows", many, n), queued, rawQueued)
}

// lookups times batches from a table of eight times the budget, whose rows have Zipf's popularity.
func (r *rig) lookups(width, batch int) {
	count := r.size / (4 * width)
	t, gpu, closeTracker := r.attach(tracker.Budget(int64(r.size / 8)))
	defer closeTracker()
	xs := fill(make([]uint32, count*width), 1)
	rng, buf, sums := rand.New(rand.NewPCG(1, 2)), get(tracker.Register(t, xs)), make([]float64, count)
	rows := drawRows(rng, count, count)
	for i, sum := 0, 0.0; i < count; i++ {
		sum += 1 / math.Pow(float64(i+1), 1.05)
		sums[i] = sum
	}
	var ours, raw samples
	indexes, warm := make([]int32, batch), 2*count/batch
	for i := range warm + 10*r.runs {
		for k := range indexes {
			indexes[k] = rows[sort.SearchFloat64s(sums, rng.Float64()*sums[count-1])]
		}
		if i < warm {
			r.touch(gpu, buf.Rows(width, indexes).Read())
			continue
		}
		ours.time(func() { r.touch(gpu, buf.Rows(width, indexes).Read()) })
		raw.time(func() { r.raw.upload(bytesOf(xs[:batch*width])) })
	}
	reportTime(fmt.Sprintf("%d lookups of %d B", batch, 4*width), ours, raw)
}
