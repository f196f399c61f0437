// Package task runs kernels on a tracker's devices. A task declares what its
// kernel reads and writes; the runtime picks a device, orders the task after
// those that it conflicts with, and moves the data:
//
//	h, err := rt.Submit(ctx, task.Task{
//		Kernel: program.Kernel("scale"),
//		Global: [3]int{n},
//		Args:   []task.Arg{task.Data(buf.ReadWrite(0, n)), task.Value(float32(2))},
//	})
//
// The result is that of running the tasks one by one in the order of
// submission. Tasks that share no written byte run concurrently.
//
// A task depends on those in its After, and on the unfinished tasks that write
// what it reads. If one of them fails or is cancelled, it fails with
// ErrDependency and does not start. A task that never started changes nothing.
// What a failed kernel could write gives tracker.ErrLost until it is rewritten.
//
// The tracker's own calls, such as Memory.Acquire, take their turn among the tasks. So to get
// a result, acquire it on the host.
//
// Everything here is safe for concurrent use.
package task

// The problem is to keep each device and its link busy, and yet give the result of running the
// tasks one by one. So a task is launched before its predecessors have ended and before its bytes
// have arrived, and the device does the waiting. These are the words, as a task meets them:
//
//	node       a task in the graph of those that are unfinished             node.go, graph.go
//	kind       what a node is: a kernel, a Host function, a join...         kind.go
//	phase      who has a node; these are its states                         phase.go, advance.go
//	operand    an argument that takes device memory                         node.go
//	private    a buffer that lasts for one task                             private.go
//	worker     one memory, and the tasks placed on it                       worker.go
//	placement  a worker that can run the task; the Policy picks one         placement.go, place.go
//	byte set   a range or view, with its latest writer and readers          internal/deps
//	join       a node with no task, which stands for many predecessors      internal/deps
//	combiner   a second node, for a task with a reduction                   reduce.go
//	hint       when a device next needs a byte set, for eviction            hint.go
//	open       launched, so that successors can be launched behind it       follow.go
//	window     how far a worker's launches may run ahead                    window.go
//	prefetch   uploads for tasks beyond the window                          prefetch.go
//	runner     one of a worker's goroutines, which takes a ready task       runner.go
//	park       to give a task that has to wait a goroutine of its own       park.go
//	flight     what is on a device's queue under one set of leases          launch.go, flight.go
//	batch      several short kernels in one flight                          gather.go, share.go, batch.go
//	land       to give a task back to the graph, with its result            advance.go
//	refusal    why a task did not start on a worker, so that it moves         refusal.go
//	release    a task that frees memory, which others may pass only so far  ahead.go, live.go
//	undecided  of a Copy or Fill: it waits to hear where it is needed       destination.go
//	turn       the place of a call of the tracker among the tasks           turn.go
//
// Runtime.mu guards the graph, the workers, the errors, and the data of packages deps and estimate.
// A function whose name ends in Locked needs that lock and never drops it. The lock is not held across
// a driver call or a wait. It comes before the tracker's own locks, which Hint, Describe and Retain
// take. So does flight.mu, which is never held with Runtime.mu.
