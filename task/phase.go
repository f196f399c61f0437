package task

import (
	"fmt"
	"slices"

	"github.com/residency/residency/task/internal/estimate"
)

// A phase is who has a node. A task usually goes through them in order, and passes over parked.
// A failure is no phase: it sets node.err, and the node goes on to leave the graph in its order.
type phase uint8

const (
	waiting phase = iota // the graph, until all its predecessors have been launched, and it is not undecided
	due                  // the graph, until they have ended, unless it can be launched behind them
	ready                // its worker
	taken                // a runner, which tries for its leases
	parked               // a goroutine of its own, which waits for its leases
	started              // a runner or a queue; it cannot be cancelled
	landed               // the graph again, until its predecessors have left
	leaving              // advanceLocked, which is about to remove it
)

// phases has each phase's transitions, which the build tag selfcheck asserts, and the stage in which
// the task counts in its worker's load.
var phases = [...]struct {
	next  []phase
	stage estimate.Stage
}{
	// In a batch, a task starts straight from any of the first three. It leaves early if it has failed, or is a join.
	waiting: {[]phase{due, started, leaving}, estimate.Placed},
	// A task goes back to waiting if its device skips a predecessor.
	due: {[]phase{ready, waiting, started, leaving}, estimate.Near},
	// A task is ready anew once its predecessors have ended, and due again if it moves.
	ready: {[]phase{taken, ready, due, waiting, started}, estimate.Near},
	// A task that has not run goes back to waiting if it is to be tried again.
	taken:   {[]phase{started, parked, landed, waiting}, estimate.Active},
	parked:  {[]phase{started, landed, waiting}, estimate.Placed},
	started: {[]phase{landed, waiting}, estimate.Active},
	landed:  {[]phase{leaving}, estimate.Idle},
	leaving: {nil, estimate.Idle},
}

// setPhaseLocked is the only function that changes a phase. It keeps in step what follows from
// that: the worker's ready tasks, its load, and the state that the handle shows.
func (n *node) setPhaseLocked(to phase, at instant) {
	from := n.phase
	if selfcheck && !slices.Contains(phases[from].next, to) {
		panic(fmt.Sprintf("task: a %s went from phase %d to %d", kinds[n.kind].name, from, to))
	}
	n.phase = to
	if n.kind == joinKind {
		return
	}
	n.worker.rt.assertLocked()
	if from == ready {
		n.readyIn.remove(n)
	}
	if to == ready {
		n.worker.ready.add(n)
	}
	if stage := phases[to].stage; n.launches() || n.inLoad && stage != estimate.Active { // only launches fill the window
		n.load.SetStage(stage)
	}
	if to == started {
		n.noteUseLocked()
		if n.way() != byLeasing {
			n.retainForReadersLocked()
		}
	}
	h := n.handle
	if n.kind == combineKind || h.State() >= Done { // a task with a reduction shows the state of its kernel
		return
	}
	switch to {
	case waiting:
		h.state.Store(uint32(Waiting)) // its time stays that of Submit
	case ready:
		h.setStateLocked(Ready, at)
	case taken:
		h.setStateLocked(Fetching, at)
	case started:
		if from < ready {
			h.entered[Ready] = at
		}
		if from <= ready {
			h.entered[Fetching] = at
		}
		h.setStateLocked(Running, at)
	}
}
