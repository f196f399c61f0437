package task

import (
	"cmp"
	"slices"
)

// A task lends its priority to all that it follows, or an urgent one would wait behind every ordinary
// task that its producer does.
//
// One loan can raise the whole graph, so a chain of rising priorities would cost the square of its
// length. Loans are therefore paid for with steps that each task earns as it comes and goes. While
// those are overdrawn, loans wait, and are then made together, highest first.
const (
	stepsPerTask = 8       // BenchmarkPatterns/tasks-priorities-chained grows without this limit
	maxSteps     = 1 << 16 // or a long quiet time would pay for a long stall
)

// priorities are the loans of a runtime. Runtime.mu guards them.
type priorities struct {
	lowest  int   // among the tasks since the graph was last empty
	differ  bool  // some task has had another priority than the one before
	latest  int   // that of the newest task
	since   int64 // the seq from which all tasks have had that one
	steps   int
	lenders []*Handle // whose loans wait
	todo    []*node   // storage for lendLocked
}

// notePriorityLocked follows the adding of n.
func (rt *Runtime) notePriorityLocked(n *node) {
	p := &rt.priorities
	if n.priority != p.lowest && rt.tasks > 1 && !p.differ {
		p.differ = true
		for _, w := range rt.workers {
			w.ready.free.index()
		}
	}
	if n.priority != p.latest {
		p.latest, p.since = n.priority, n.seq
	}
	if rt.tasks == 1 || n.priority < p.lowest {
		p.lowest = n.priority
	}
	if n.priority > p.lowest && n.predecessors > 0 {
		p.lenders = append(p.lenders, n.handle)
	}
}

// prioritiesMixLocked is false only if all the unfinished tasks were submitted with one priority.
func (rt *Runtime) prioritiesMixLocked() bool {
	return rt.unfinished.oldest != nil && rt.unfinished.oldest.seq < rt.priorities.since
}

// earnStepsLocked follows the coming or going of a task, and makes the loans that wait if it can.
func (p *priorities) earnStepsLocked() {
	p.steps = min(p.steps+stepsPerTask, maxSteps)
	if len(p.lenders) == 0 || p.steps < 0 {
		return
	}
	p.lenders = slices.DeleteFunc(p.lenders, func(h *Handle) bool { return h.node == nil || h.node.err != nil })
	slices.SortFunc(p.lenders, func(a, b *Handle) int { return cmp.Compare(b.node.priority, a.node.priority) })
	for _, h := range p.lenders {
		p.lendLocked(h.node)
	}
	clear(p.lenders)
	p.lenders = p.lenders[:0]
}

// lendLocked raises all that n follows to its priority.
func (p *priorities) lendLocked(n *node) {
	priority := n.priority
	p.todo = append(p.todo, n)
	if n.partner != nil {
		p.todo = append(p.todo, n.partner)
	}
	for len(p.todo) > 0 {
		last := len(p.todo) - 1
		n, p.todo[last], p.todo = p.todo[last], nil, p.todo[:last]
		p.steps -= len(n.follows)
		for _, earlier := range n.follows {
			if earlier != nil && earlier.priority < priority {
				earlier.raiseLocked(priority)
				p.todo = append(p.todo, earlier)
			}
		}
	}
}

func (n *node) raiseLocked(priority int) {
	n.priority = priority
	if n.phase == ready {
		n.readyIn.remove(n)
		n.readyIn.add(n)
		n.worker.wakeRunnerLocked()
	}
}
