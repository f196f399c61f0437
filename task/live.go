package task

import (
	"github.com/residency/residency/internal/box"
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
	after *region.Map[bool]   // for their ranges
	views box.Index[*operand] // their views that no later operand covers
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
		n.live.growth += b.apply(op)
	}
	l.growth, l.largestNeed = l.growth+n.live.growth, max(l.largestNeed, n.placed.need)
	if n.live.onHost {
		l.onHost++
	}
}

// apply makes the bytes of op live or not, and returns how many more are live for that.
func (b *liveBuffer) apply(op *operand) (growth int64) {
	of, s := op.owner(), op.shape
	growth = op.liveAfter() - b.liveUnderViews(of, s) - b.replaceViews(of, s)
	if s.IsContiguous() {
		b.after.Set(s.Bounds(), op.liveAfter() > 0)
	} else {
		b.views.Add(op)
		op.inViews = true
	}
	switch growth { // as the tracker counts them
	case of.Size():
		return of.InPages(growth)
	case -of.Size():
		return -of.InPages(-growth)
	}
	return growth
}

// liveAfter returns how many bytes of op its task leaves live.
func (op *operand) liveAfter() int64 {
	if op.Task.way() == byCall {
		return 0
	}
	return op.shape.Size()
}

// liveUnderViews returns how many bytes of s are live, if b.views is left out. For a view among
// ranges of b.after that is an estimate, since following each row would cost as much as a copy.
func (b *liveBuffer) liveUnderViews(of *engine.Buffer, s region.Shape) (live int64) {
	const maxRuns = 16 // a view leaves them as they are, so each later one would pass them all again
	bounds, runs := s.Bounds(), 0
	for run, is := range b.after.Segments(bounds) {
		if runs++; runs > maxRuns && !s.IsContiguous() {
			return of.LiveIn(s)
		}
		if run = run.Intersect(bounds); is {
			live += s.Rank(run.Hi) - s.Rank(run.Lo)
		}
	}
	for gap := range b.after.Gaps(bounds) {
		if gap == bounds {
			return of.LiveIn(s)
		}
		live += min(of.LiveIn(region.Contiguous(gap)), s.Rank(gap.Hi)-s.Rank(gap.Lo))
	}
	return live
}

// replaceViews forgets the views that s covers, and returns what they added to the live bytes.
func (b *liveBuffer) replaceViews(of *engine.Buffer, s region.Shape) (added int64) {
	const maxCrossed = 16 // or each row of a matrix would be compared with all its columns
	var covered []*operand
	crossed := 0
	for view := range b.views.Overlapping(s) {
		if s.Covers(view.shape) {
			covered = append(covered, view)
		} else if crossed++; crossed == maxCrossed {
			break
		}
	}
	for _, view := range covered {
		added += view.liveAfter() - b.liveUnderViews(of, view.shape)
		b.forget(view)
	}
	return added
}

func (b *liveBuffer) forget(op *operand) {
	if op.inViews {
		b.views.Remove(op)
		op.inViews = false
	}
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
			b := l.buffers[op.buffer]
			b.forget(op)
			if b.uses--; b.uses == 0 {
				delete(l.buffers, op.buffer)
			}
		}
	}
	if l.growth -= n.live.growth; n.live.onHost {
		l.onHost--
	}
}
