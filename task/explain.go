package task

import (
	"cmp"
	"errors"
	"fmt"
	"iter"
	"maps"
	"slices"

	"github.com/residency/residency/internal/hook"
	"github.com/residency/residency/tracker"
)

// This file says what a wait was for, once its context has cut it short.

// holdUp notes that n may wait for users' leases, until done is called. The reason is the
// error of its Try, if it made one.
func (rt *Runtime) holdUp(n *node, reason error) (done func()) {
	rt.mu.Lock()
	defer rt.mu.Unlock()
	rt.heldUp[n] = reason
	return func() {
		rt.mu.Lock()
		defer rt.mu.Unlock()
		delete(rt.heldUp, n)
	}
}

// oldestLocked returns the oldest of some nodes that is an unfinished task, or nil.
func oldestLocked(nodes iter.Seq[*node]) (oldest *node) {
	for n := range nodes {
		if n.kind != joinKind && n.handle.State() < Done && (oldest == nil || n.seq < oldest.seq) {
			oldest = n
		}
	}
	return oldest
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
	rt.walks++
	for _, blocker := range slices.SortedFunc(maps.Keys(rt.heldUp), func(a, b *node) int { return cmp.Compare(a.seq, b.seq) }) {
		for todo := []*node{blocker}; len(todo) > 0; {
			p := todo[len(todo)-1]
			todo = todo[:len(todo)-1]
			if p == n {
				return blocker
			}
			if p.visit != rt.walks && p.seq < n.seq {
				p.visit = rt.walks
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
			bytes, write = hook.Whole, true
		}
		if buffer, leases := hook.Open(rt.tracker).InTheWay(op.buffer, bytes, write); buffer != "" {
			return fmt.Sprintf("a lease of buffer %q", buffer), leases
		}
	}
	if errors.Is(rt.heldUp[n], tracker.ErrOutOfMemory) {
		return "room", hook.Open(n.worker.memory).Leases()
	}
	return "", nil
}
