package growth

import (
	"context"
	"sync"

	"github.com/residency/residency/device"
	"github.com/residency/residency/task"
	"github.com/residency/residency/tracker"
)

// This file has the patterns of tasks.

var nothing = task.NewProgram(device.Source{Go: map[string]device.Func{"nothing": func(*device.Call) error { return nil }}}).Kernel("nothing")

// runtime returns one that queues so many tasks, and is closed with w.
func (w *world) runtime(limit int) *task.Runtime {
	rt, err := task.New(w.tracker, task.Config{Limit: limit})
	w.check(err)
	w.closers = append(w.closers, rt.Close)
	return rt
}

// runTasks runs a task for each set. No kernel finishes until all are submitted, so
// the runtime has them all to order at once.
func (w *world) runTasks(gpu *tracker.Memory, n int, set func(i int) []tracker.Access) {
	w.runTasksOfPriorities(gpu, n, set, func(int) int { return 0 })
}

func (w *world) runTasksOfPriorities(gpu *tracker.Memory, n int, set func(i int) []tracker.Access, priority func(i int) int) {
	rt := w.runtime(n)
	counterOf(gpu).stallKernels()
	w.start()
	for i := range n {
		t := task.Task{Kernel: nothing, Global: [3]int{1}, Priority: priority(i)}
		for _, a := range set(i) {
			t.Args = append(t.Args, task.Data(a))
		}
		_, err := rt.Submit(w.ctx, t)
		w.check(err)
	}
	w.resume()
	w.check(rt.Wait(w.ctx))
}

// A partsAccess is the one access of a task. Its bounds count parts of 256 bytes.
type partsAccess struct {
	lo, hi int
	writes bool
}

func (a partsAccess) of(buf *tracker.Buffer[byte]) tracker.Access {
	if a.writes {
		return buf.ReadWrite(a.lo*256, a.hi*256)
	}
	return buf.Read(a.lo*256, a.hi*256)
}

// tasksOnParts runs n tasks on a resident buffer of n parts. Each has one access,
// whose bounds count parts.
func tasksOnParts(access func(i, n int) (lo, hi int, writes bool)) func(*world, int) int {
	return func(w *world, n int) int {
		gpu := w.attach(roomy)
		buf := w.resident(gpu, n*256)
		// All follow a first task, which waits for this lease until they are submitted. Then no
		// kernel stalls. Otherwise the heap would depend on how the goroutines ran.
		all, err := gpu.Acquire(w.ctx, buf.ReadWrite(0, n*256))
		w.check(err)
		w.runTasks(gpu, 1+n, func(i int) []tracker.Access {
			if i == 0 {
				return []tracker.Access{buf.ReadWrite(0, n*256)}
			}
			if i--; i == n-1 {
				w.resume()
				all.Release()
			}
			lo, hi, writes := access(i, n)
			return []tracker.Access{partsAccess{lo, hi, writes}.of(buf)}
		})
		w.leastOverLink(0)
		return n
	}
}

func partAndWhole(i, n int) (lo, hi int, writes bool) {
	if i%2 == 0 {
		return i, i + 1, true
	}
	return 0, n, false
}

func rowAndPrefix(i, _ int) (lo, hi int, writes bool) {
	if i%2 == 0 {
		return i / 2, i/2 + 1, true
	}
	return 0, i/2 + 1, false
}

func slidingUpdate(i, n int) (lo, hi int, writes bool) { return i / 2, i/2 + n/2, i%2 == 0 }

func readersThenWriters(i, n int) (lo, hi int, writes bool) {
	if i < n/2 {
		return 0, n, false
	}
	return i, i + 1, true
}

func writersThenReaders(i, n int) (lo, hi int, writes bool) { return readersThenWriters(n-1-i, n) }

func tasksOnColumns(w *world, n int) int {
	const rows = 64
	gpu, matrix := w.attach(roomy), w.floats(rows*n)
	w.use(gpu, matrix.Read(0, matrix.Len()))
	w.runTasks(gpu, n-1, func(i int) []tracker.Access {
		return []tracker.Access{tile(matrix, n, 0, i, rows, 1).Read().Unaligned(), tile(matrix, n, 0, i+1, rows, 1).ReadWrite().Unaligned()}
	})
	w.leastOverLink(0)
	return n
}

// oneTask has n rows as its arguments, of which one in every repeats is distinct.
func oneTask(repeats int) func(*world, int) int {
	return func(w *world, n int) int {
		gpu, set := w.attach(roomy), repeated(w, n, n/repeats)
		w.runTasks(gpu, 1, func(int) []tracker.Access { return set })
		return n
	}
}

// tasksOfRisingPriorities runs n tasks in some chains. Each lends its priority to all before it there.
func tasksOfRisingPriorities(chains func(n int) int) func(*world, int) int {
	return func(w *world, n int) int {
		gpu := w.attach(roomy)
		buf := w.resident(gpu, n*256)
		w.runTasksOfPriorities(gpu, n, func(i int) []tracker.Access {
			at := i % chains(n) * 256
			return []tracker.Access{buf.ReadWrite(at, at+256)}
		}, func(i int) int { return i })
		return n
	}
}

// acquiresBehindTasks makes n acquires that follow a stalled task each. They time out, or wait together.
func acquiresBehindTasks(timeOut bool) func(*world, int) int {
	return func(w *world, n int) int {
		gpu := w.attach(roomy)
		buf := w.resident(gpu, 256)
		rt := w.runtime(n + 1)
		gate := make(chan struct{})
		_, err := rt.Submit(w.ctx, task.Task{Host: func(*device.Call) error { <-gate; return nil }, Args: []task.Arg{task.Data(buf.ReadWrite(0, 256))}})
		w.check(err)
		w.start()
		var waiters sync.WaitGroup
		for range n {
			ctx, cancel := context.WithCancel(w.ctx)
			defer cancel()
			waits := make(chan struct{})
			noticed := func() { close(waits) }
			if timeOut {
				noticed = cancel
			}
			waiters.Go(func() {
				leases, err := rt.Acquire(watched{ctx, sync.OnceFunc(noticed)}, gpu, buf.Read(0, 256))
				if leases.Release(); !timeOut {
					w.check(err)
				}
			})
			if timeOut {
				waiters.Wait()
			} else {
				<-waits // or the cost would depend on how many come too late to wait
			}
		}
		close(gate)
		waiters.Wait()
		return n
	}
}

// A watched context tells when a call waits for it.
type watched struct {
	context.Context
	noticed func()
}

func (c watched) Done() <-chan struct{} {
	c.noticed()
	return c.Context.Done()
}
