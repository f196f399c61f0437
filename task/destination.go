package task

import (
	"time"
)

// A Copy or a Fill can run in any memory. It runs where the fewest bytes cross a link: those of its
// source to get there, and those of its result to get to where they are needed. Only the next task
// that reads the result can tell where that is. So it stays undecided until a task follows it, or
// somebody waits.

// undecidedTime ends that for a program that does neither. With much less, a kernel that is submitted
// right after its copies would at times come too late for them (TestACopyRunsWhereItsResultIsNeeded).
const undecidedTime = 10 * time.Millisecond

// destinations are the undecided tasks of a runtime. Runtime.mu guards them.
type destinations struct {
	undecided []*Handle // and some that have been decided since
	followed  []follower
	building  int         // calls of Submit that wait for a compiler, and may bring a reader
	timer     *time.Timer // set while there are any
}

// A follower is an edge from an undecided task, on the way to the one that is being added.
type follower struct {
	of          *Handle // a cancelled task leaves the graph once it is decided
	needsResult bool
}

// runsAnywhere reports whether n is a Copy or a Fill.
func (n *node) runsAnywhere() bool { return n.kind == copyKind || n.kind == fillKind }

// awaitReaderLocked makes n, which is being added, undecided.
func (rt *Runtime) awaitReaderLocked(n *node) {
	d := &rt.destinations
	n.undecided, d.undecided = true, append(d.undecided, n.handle)
	if d.timer == nil {
		d.timer = time.AfterFunc(undecidedTime, func() {
			rt.mu.Lock()
			defer rt.mu.Unlock()
			if d.building > 0 && d.timer != nil {
				d.timer.Reset(undecidedTime)
			} else {
				rt.decideAllLocked(nil)
			}
		})
	}
}

// decideFollowedLocked lets the undecided tasks go on that n, which has just been added, follows.
func (rt *Runtime) decideFollowedLocked(n *node) {
	d := &rt.destinations
	for _, f := range d.followed {
		if f.needsResult && len(n.operands) > 0 && !n.undecided {
			f.of.node.neededOn = n.worker
		}
	}
	for _, f := range d.followed {
		if f.of.node != nil {
			f.of.node.decideLocked()
		}
	}
	clear(d.followed)
	d.followed = d.followed[:0]
}

// decideAllLocked lets every undecided task go on. Unless t is nil, that call is about to wait.
func (rt *Runtime) decideAllLocked(t *turn) {
	d := &rt.destinations
	if d.timer == nil {
		return
	}
	d.timer.Stop()
	all := d.undecided
	d.timer, d.undecided = nil, nil
	for _, h := range all {
		n := h.node
		if n == nil || !n.undecided {
			continue
		}
		if t != nil {
			n.neededOn = t.readerOfLocked(&n.operands[0])
		}
		n.decideLocked()
	}
}

func (n *node) decideLocked() {
	if n.undecided {
		n.undecided = false
		n.worker.rt.advanceLocked(n, n.worker.rt.now(), nil)
	}
}

// keepNearestLocked drops all of among but those where n, which runs anywhere, moves the fewest
// bytes. c describes them. It leaves only devices, or only the host.
func (n *node) keepNearestLocked(among []*placement, c Choice) []*placement {
	needed, notOnHost := n.neededOn, int64(0)
	var most int64
	for i, d := range c.Candidates {
		switch w := among[i].worker; {
		case w.device == nil:
			notOnHost = c.Bytes - d.Resident
		case n.neededOn == nil && d.Overwritten > most: // the old contents were needed there
			needed, most = w, d.Overwritten
		}
	}
	if needed == nil && n.kind == fillKind && !n.operands[0].isOwned() {
		needed = among[0].worker.rt.host()
	}
	var nearest []*placement
	var least int64
	for i, o := range among {
		w, bytes := o.worker, c.Bytes-c.Candidates[i].Resident
		if w.device != nil {
			bytes += min(bytes, notOnHost) // those go down before they come up
		}
		there := needed != nil && needed.memory == w.memory
		if needed != nil && !there {
			bytes += c.Written
			if needed.device != nil && w.device != nil {
				bytes += c.Written
			}
		}
		// Where the result is needed wins a tie, since the source may be used there again.
		cost := 2*bytes + 1
		if there {
			cost--
		}
		if nearest == nil || cost < least {
			nearest, least = []*placement{o}, cost
		} else if cost == least && w.device != nil { // the host comes last
			nearest = append(nearest, o)
		}
	}
	return nearest
}
