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

// The words of this package, in the order in which a task meets them:
//
//	operand    an argument that takes device memory                       node.go
//	private    a buffer that lasts for one task                           private.go
//	placement  a worker that can run the task; the Policy picks one       placement.go, place.go
//	worker     one memory, and the tasks placed on it                     worker.go
//	stage      how far a task has come, in its worker's expected load     estimate.go
//	node       the task in the graph of those that are unfinished         graph.go, advance.go
//	combiner   a second node, for a task with a reduction                 reduce.go
//	byte set   a range or view, with its latest writer and readers        byteset.go
//	footprint  an outline of some byte sets, to search them together      footprint.go, tree.go
//	join       a node with no task, which stands for many predecessors    conflict.go
//	turn       the place of a tracker's call among the tasks             turn.go, unfinished.go
//	hint       when a device next needs a byte set, for eviction          hint.go
//	open       launched, so that successors can be launched behind it     follow.go
//	settle     to place a task again, once its predecessors are launched  rebalance.go
//	window     how far a worker's launches may run ahead                  ready.go
//	runner     one of a worker's goroutines, which takes a ready task     runner.go
//	hand-off   giving a task that has to wait a goroutine of its own      wait.go, last.go
//	move       placing a task again after a driver has refused it memory  move.go
//	flight     tasks on a device's queue under one set of leases          launch.go, flight.go
//	chain      a flight of several tasks on the same bytes                chain.go
//	series     a flight of several tasks on changing bytes                series.go
//	land       to give a task that has been run back to the graph         advance.go
//
// A function whose name ends in Locked needs Runtime.mu, and the build tag selfcheck
// asserts that. The lock is never held across a driver call or a wait. It comes
// before the tracker's own locks, which Hint, Describe and Retain take.
// flight.mu comes before those too, and is never held with Runtime.mu.
