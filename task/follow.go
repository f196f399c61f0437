package task

import "slices"

// A task need not wait for its predecessors to end if they have all been launched on its
// own device. It is launched behind them, with their events in its After. If one of those
// fails the device skips it, and it goes back to the graph. There it either inherits the
// failure or is tried again.
//
// A launched task is open to such followers, unless work on the host can still fail it.
// A join is open once all that it stands for are. Runtime.mu guards all of this.

func (n *node) allLaunched() bool { return n.predecessors == len(n.behind) }

func (n *node) mayOpenAsJoin() bool { return !n.open && n.barrierOf == nil && n.allLaunched() }

// openLocked lets the successors of n be launched behind it.
func (rt *Runtime) openLocked(n *node, at instant, self *worker) {
	n.open = true
	for _, e := range n.successors {
		e.to.behind = append(e.to.behind, n)
	}
	for _, e := range n.successors {
		rt.stepLocked(e.to, at, self) // it still follows n, so it cannot leave
	}
}

// closeLocked undoes openLocked, for a task that its device has skipped.
func (n *node) closeLocked() {
	if !n.open {
		return
	}
	n.open = false
	for _, e := range n.successors {
		s := e.to
		s.dropBehindLocked(n)
		if s.kind == joinKind {
			s.closeLocked()
		} else if s.phase == due || s.phase == ready {
			s.setPhaseLocked(waiting, 0)
		}
	}
}

func (n *node) dropBehindLocked(p *node) {
	if i := slices.Index(n.behind, p); i >= 0 { // it is not there if they shared a flight
		n.behind = slices.Delete(n.behind, i, i+1)
	}
}

// describeJoinLocked gives a join that is about to open the worker of the tasks that it
// stands for, or nil if they have several, and notes whether one of them has a Last.
func (n *node) describeJoinLocked() {
	for i, p := range n.behind {
		if i == 0 {
			n.worker = p.worker
		} else if p.worker != n.worker {
			n.worker = nil
		}
		n.traits |= p.traits & lastArg
	}
}

// canFollowLocked reports whether n can be launched on w, behind its open predecessors.
func (n *node) canFollowLocked(w *worker) bool {
	if !n.launches() || n.alone {
		return false
	}
	hasLast := false
	for _, p := range n.behind {
		if p.worker != w {
			return false
		}
		hasLast = hasLast || p.has(lastArg)
	}
	// A Last evicts after its kernel, which must be before the buffer's next use.
	return !hasLast || !slices.ContainsFunc(n.launchedBeforeLocked(), func(p *node) bool { return p.evictsBufferOf(n) })
}

// launchedBeforeLocked returns the launched tasks that n follows, directly or through joins.
// The result lasts until the next call.
func (n *node) launchedBeforeLocked() []*node {
	if len(n.behind) == 0 {
		return nil
	}
	return n.launchedInWalkLocked(n.worker.rt.newWalkLocked())
}

// launchedInWalkLocked is launchedBeforeLocked, less the tasks that a walk has met already.
func (n *node) launchedInWalkLocked(walk uint64) []*node {
	rt := n.worker.rt
	rt.launched = n.appendLaunchedLocked(rt.launched[:0], walk)
	return rt.launched
}

func (n *node) appendLaunchedLocked(all []*node, walk uint64) []*node {
	for _, p := range n.behind {
		if p.visit == walk {
			continue
		}
		p.visit = walk
		if p.kind == joinKind {
			all = p.appendLaunchedLocked(all, walk)
		} else {
			all = append(all, p)
		}
	}
	return all
}
