package task

import (
	"fmt"

	"github.com/residency/residency/internal/engine"

	"github.com/residency/residency/tracker"
)

// This file says what a wait was for, once its context has cut it short.

// A holdUp is what a task may be waiting for outside the graph.
type holdUp uint8

const (
	notHeldUp holdUp = iota
	forLease         // a user's lease of its bytes, or a teardown
	forRoom          // those, or room that leases take
)

func (n *node) setHoldUp(h holdUp) {
	n.worker.rt.mu.Lock()
	defer n.worker.rt.mu.Unlock()
	n.heldUp = h
}

// waitErrorLocked describes a wait for n that ended with err. If n is nil, it names no task.
func (rt *Runtime) waitErrorLocked(n *node, err error) *tracker.WaitError {
	if n == nil {
		return &tracker.WaitError{For: "earlier tasks", Err: err}
	}
	if n.kind == combineKind && n.partner != nil {
		n = n.partner
	}
	e := &tracker.WaitError{For: fmt.Sprintf("%v (%v)", n, n.handle.State()), Err: err}
	blocker := rt.blockerLocked(n)
	if blocker == nil {
		return e
	}
	if blocker != n {
		e.For += fmt.Sprintf(", behind %v (%v)", blocker, blocker.handle.State())
	}
	var cause string
	cause, e.Leases = rt.causeLocked(blocker)
	if cause != "" {
		e.For += ", which waits for " + cause
	}
	return e
}

// blockerLocked returns the oldest task that is held up, among n and all that n follows, or nil.
// Nodes do not list their predecessors, so it searches forward from those tasks.
func (rt *Runtime) blockerLocked(n *node) *node {
	walk := rt.newWalkLocked()
	for blocker := rt.unfinished.oldest; blocker != nil; blocker = blocker.newer {
		for todo := []*node{blocker}; blocker.heldUp != notHeldUp && len(todo) > 0; {
			p := todo[len(todo)-1]
			todo = todo[:len(todo)-1]
			if p == n {
				return blocker
			}
			if p.visit != walk && p.seq < n.seq {
				p.visit = walk
				for _, e := range p.successors {
					todo = append(todo, e.to)
				}
			}
		}
	}
	return nil
}

// causeLocked returns what n, which is held up, waits for, or "" if that is unknown. In debug
// mode it also describes the leases in its way.
func (rt *Runtime) causeLocked(n *node) (cause string, leases []string) {
	for i := range n.operands {
		op := &n.operands[i]
		bytes, write := op.shape, op.writes
		if op.isLast() && n.phase >= started {
			bytes, write = engine.Whole, true
		}
		if buffer, leases := engineOf(rt.tracker).InTheWay(op.buffer, bytes, write); buffer != "" {
			return fmt.Sprintf("a lease of buffer %q", buffer), leases
		}
	}
	if n.heldUp == forRoom {
		return "room", (*engine.Memory)(n.worker.memory).Leases()
	}
	return "", nil
}
