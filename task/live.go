package task

import (
	"github.com/residency/residency/internal/engine"
	"github.com/residency/residency/region"
)

// Bytes of a buffer from Allocate are live from when they are written until they are given up. Each
// may come to take the host's budget. This file works out how many will be live after the latest task,
// if the tasks run one by one: those that are now, plus what the queued tasks add and give up. What the
// budget has beyond that is spare for running ahead; see ahead.go.

// liveBytes is that forecast. Runtime.mu guards it.
type liveBytes struct {
	releases releases
	// Counting a task asks the tracker, so it is put off until a release is queued.
	uncounted *node // the oldest of the unfinished tasks that are not counted

	growth      int64 // of the counted tasks together
	onHost      int   // how many of them use such a buffer on the host
	largestNeed int64 // among them, since there was last no release
	buffers     map[uint64]*liveBuffer
}

// A liveBuffer says which bytes the counted tasks leave live. Of the others, the tracker knows.
type liveBuffer struct {
	after *region.Map[bool]
	uses  int
}

// A liveShare is one task's part in liveBytes.
type liveShare struct {
	counted, onHost bool
	growth          int64
}

// liveShareOfHost is the part of the host's budget, in eighths, that live bytes may fill. The rest is for
// partly used pages and chunks: TestRunningAheadNeedsNoMoreMemoryThanRunningOneByOne.
const liveShareOfHost = 6

// limitOnHostLocked is limitAheadLocked for the host.
func (rt *Runtime) limitOnHostLocked(n *node) {
	l := &rt.live
	kept := n.keptBytes()
	if len(l.releases.queued) == 0 {
		if kept == 0 && n.way() != byCall {
			return
		}
		l.largestNeed = 0
	}
	for ; l.uncounted != nil; l.uncounted = l.uncounted.newer {
		l.countLocked(l.uncounted)
	}
	if n.live.growth > 0 || n.live.onHost || n.makesTemporaries() {
		l.releases.limitLocked(n, l.spareLocked(n))
	}
	l.releases.addLocked(n, kept+max(0, -n.live.growth))
}

// spareLocked returns how many more bytes may be live when n runs than if the tasks ran one by one.
func (l *liveBytes) spareLocked(n *node) int64 {
	live, budget := engineOf(n.worker.rt.tracker).LiveBytes()
	spare := budget/8*liveShareOfHost - live - l.growth
	if l.onHost > 0 || n.worker.device == nil {
		return spare
	}
	// Bytes that never go to the host can wait on the device. Otherwise a small host budget would
	// keep the kernels of a large device from overlapping.
	return max(spare, (n.placed.room-l.largestNeed)/2+min(spare, 0))
}

// keptBytes returns the purgeable bytes that n retains, which are live until it has ended.
func (n *node) keptBytes() (bytes int64) {
	for i := range n.operands {
		if op := &n.operands[i]; op.reads && op.isOwned() && op.owner().Purgeable {
			bytes += op.shape.Size()
		}
	}
	return bytes
}

// makesTemporaries reports whether n writes bytes that a later task will count in its keptBytes.
func (n *node) makesTemporaries() bool {
	for i := range n.operands {
		if op := &n.operands[i]; op.isOutput() && op.isOwned() && op.owner().Purgeable {
			return true
		}
	}
	return false
}

// isOwned reports whether op is of a buffer from Allocate.
func (op *operand) isOwned() bool { return op.buffer != plainSlices && op.owner().Owned }

// changesLiveBytes leaves out purgeable bytes, which need no room unless a reader keeps them.
func (op *operand) changesLiveBytes() bool {
	return op.isOwned() && op.replacesBytes() && !op.owner().Purgeable
}

func (l *liveBytes) countLocked(n *node) {
	n.live.counted = true
	for i := range n.operands {
		op := &n.operands[i]
		n.live.onHost = n.live.onHost || op.isOwned() && n.worker.device == nil && n.way() != byCall
		if !op.changesLiveBytes() {
			continue
		}
		if l.buffers[op.buffer] == nil {
			l.buffers[op.buffer] = &liveBuffer{after: region.NewMap(func(a, b bool) bool { return a == b })}
		}
		b := l.buffers[op.buffer]
		b.uses++
		n.live.growth += b.apply(op.owner(), op.shape, n.way() != byCall)
	}
	l.growth, l.largestNeed = l.growth+n.live.growth, max(l.largestNeed, n.placed.need)
	if n.live.onHost {
		l.onHost++
	}
}

// apply makes s live or not, and returns how many more bytes are live for that. For a view it
// only returns an upper bound, since following each row would cost as much as a copy.
func (b *liveBuffer) apply(of *engine.Buffer, s region.Shape, live bool) (growth int64) {
	bounds, before := s.Bounds(), int64(0)
	for run, is := range b.after.Segments(bounds) {
		if is {
			before += run.Intersect(bounds).Len()
		}
	}
	for gap := range b.after.Gaps(bounds) {
		before += of.LiveIn(gap)
	}
	switch {
	case !s.IsContiguous() && live:
		return min(s.Size(), bounds.Len()-before)
	case !s.IsContiguous():
		return 0
	case live:
		growth = bounds.Len() - before
	default:
		growth = -before
	}
	b.after.Set(bounds, live)
	switch growth { // as the tracker counts them
	case of.Size():
		return of.InPages(growth)
	case -of.Size():
		return -of.InPages(-growth)
	}
	return growth
}

// uncountLocked follows the end of n, whose effect the tracker now knows.
func (l *liveBytes) uncountLocked(n *node) {
	if l.uncounted == n {
		l.uncounted = n.newer
	}
	if !n.live.counted {
		return
	}
	for i := range n.operands {
		if op := &n.operands[i]; op.changesLiveBytes() {
			if l.buffers[op.buffer].uses--; l.buffers[op.buffer].uses == 0 {
				delete(l.buffers, op.buffer)
			}
		}
	}
	if l.growth -= n.live.growth; n.live.onHost {
		l.onHost--
	}
}
