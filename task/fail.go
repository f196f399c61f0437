package task

import (
	"context"
	"fmt"
)

// An outcome is how a node's work has gone. Runtime.mu guards it.
type outcome struct {
	err       error              // why it has failed, or nil
	inherited error              // the failure that it met in a predecessor as it was added
	result    error              // of its own work, once it has landed
	ran       bool               // its kernel or function has run, so a failure has lost its outputs
	heldUp    holdUp             // until it lands
	interrupt context.CancelFunc // ends its wait for leases or for a build; nil if it was never parked
}

// failWithResultLocked fails n, whose own work has failed. That waits until n leaves the graph, since
// the failure of a predecessor would be the better explanation.
func (rt *Runtime) failWithResultLocked(n *node) {
	switch partner, ok := n.result.(partnerError); { //nolint:errorlint // it is never wrapped
	case ok:
		rt.failLocked(n, partner.error)
	case n.kind == kernelKind:
		rt.blameLocked(n, &kernelError{n.kernel.name, n.worker.memory.String(), n.worker.info.Name, n.result})
	default:
		rt.blameLocked(n, fmt.Errorf("task: %v: %w", n, n.result))
	}
}

// blameLocked is failLocked for an error that starts at n.
func (rt *Runtime) blameLocked(n *node, err error) {
	if n.err == nil {
		rt.failLocked(n, rt.failures.addLocked(err, n.tally()))
	}
}

// failLocked gives err to n, and ErrDependency to all that depend on it. Their handles
// end now, but the nodes leave the graph only after their predecessors.
func (rt *Runtime) failLocked(n *node, err error) {
	rt.assertLocked()
	if n.err != nil {
		return
	}
	n.err = err
	at, passed := rt.now(), dependencyError(err)
	for todo := []*node{n}; len(todo) > 0; {
		n, todo = todo[len(todo)-1], todo[:len(todo)-1]
		if p := n.failsWithLocked(); p != nil {
			p.err, todo = n.err, append(todo, p)
		}
		if n.kind != joinKind {
			n.tally().noteLocked(n.err)
			n.endFailedLocked(at)
		}
		if n.interrupt != nil {
			n.interrupt()
		}
		if n.phase == ready && n.readyIn.first() == n {
			n.worker.wakeRunnerLocked()
		}
		for _, e := range n.successors {
			if e.passesFailure && e.to.err == nil {
				e.to.err = passed
				todo = append(todo, e.to)
			}
		}
	}
}

// endFailedLocked ends the handle of n, which has failed, unless its bytes may still be
// in use. A runner may be copying the plain slices of a task that it has taken, and
// ending the handle would let the user change them meanwhile.
func (n *node) endFailedLocked(at instant) {
	inUse := func(n *node) bool { return n != nil && (n.phase >= started || n.phase >= taken && n.has(privateArg)) }
	if !inUse(n) && !inUse(n.partner) {
		n.worker.rt.unlistLocked(n)
		n.endHandleLocked(n.err, at)
	}
}
