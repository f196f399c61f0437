package task

import (
	"github.com/residency/residency/evict"
	"github.com/residency/residency/task/internal/deps"
	"github.com/residency/residency/task/internal/estimate"
)

// An upcoming list has the operands of one byte set on one worker that have yet to
// take their leases, oldest first. Its head says when the device next needs those
// bytes, which eviction is told as a hint. One more list has the operands of tasks that
// may yet go anywhere, and counts for every device. Runtime.mu guards them.
type upcoming struct {
	head, tail *operand
	hint       int64 // the latest that the tracker was given
	usedBefore int64 // worker.used, when a task on any worker last started on the set
}

// setNotes is what the runtime keeps with each byte set. Runtime.mu guards it.
type setNotes struct {
	upcoming []upcoming // by worker, and last for tasks that may yet go to any; nil until a device needs the set
	used     bool       // so usedBefore is set
}

// willFetchLocked reports whether a task in l will bring the bytes to its worker after
// producer, which may be nil, has written them.
func (l *upcoming) willFetchLocked(producer *node) bool {
	return l.tail != nil && (producer == nil || l.tail.Task.seq > producer.seq)
}

// fetchesSoonLocked reports whether another task in l is about to read what op does.
func (l *upcoming) fetchesSoonLocked(op *operand) bool {
	o := l.head
	if o == op {
		o = o.next
	}
	return o != nil && o.Task.load.Stage() >= estimate.Near && o.readsSameAs(op)
}

// readsSameAs reports whether two operands of one byte set read it with no write in between.
func (op *operand) readsSameAs(o *operand) bool {
	before := func(op, o *operand) bool { return op.Task.seq == 0 || o.version < op.Task.seq }
	return !op.writes && !o.writes && before(op, o) && before(o, op)
}

// readersWithLocked counts op and up to seven queued tasks that read the same contents.
func (s *setNotes) readersWithLocked(op *operand) int {
	const most = 8
	readers := 1
	for i := 0; i < len(s.upcoming); i++ {
		for o := s.upcoming[i].head; o != nil && readers < most && o.readsSameAs(op); o = o.next {
			if o != op {
				readers++
			}
		}
	}
	return readers
}

func (s *setNotes) anywhere() *upcoming { return &s.upcoming[len(s.upcoming)-1] }

func (op *operand) joinUpcomingLocked() {
	n := op.Task
	l := &op.Set.Notes.upcoming[n.worker.index]
	if n.mobility == tentative {
		l = op.Set.Notes.anywhere()
	}
	// A task that is placed late may be older than some here. Only the head has to be exact.
	const furthest = 16
	prev := l.tail
	if l.head != nil && l.head.Task.seq > n.seq {
		prev = nil
	}
	for i := 0; i < furthest && prev != nil && prev.Task.seq > n.seq; i++ {
		prev = prev.prev
	}
	op.list, op.prev = l, prev
	if prev == nil {
		op.next, l.head = l.head, op
	} else {
		op.next, prev.next = prev.next, op
	}
	if op.next == nil {
		l.tail = op
	} else {
		op.next.prev = op
	}
}

func (op *operand) leaveUpcomingLocked() {
	l := op.list
	if op.prev == nil {
		l.head = op.next
	} else {
		op.prev.next = op.next
	}
	if op.next == nil {
		l.tail = op.prev
	} else {
		op.next.prev = op.prev
	}
	op.prev, op.next, op.list = nil, nil, nil
}

// leaveUpcomingLocked takes n's operands out of their lists. With hint set, it tells
// eviction which task needs their bytes next.
func (n *node) leaveUpcomingLocked(hint bool) {
	n.worker.rt.assertLocked()
	for i := range n.operands {
		op := &n.operands[i]
		if op.list == nil {
			continue
		}
		anywhere := n.mobility != pinned && op.list == op.Set.Notes.anywhere()
		op.leaveUpcomingLocked()
		switch {
		case !hint:
		case anywhere:
			op.updateHintsLocked()
		default:
			op.hintLocked(n.worker, true) // an acquire ends a hint
		}
	}
}

// relistLocked moves n's operands to the lists of its worker.
func (n *node) relistLocked() {
	for i := range n.operands {
		if op := &n.operands[i]; op.list != nil && op.list != &op.Set.Notes.upcoming[n.worker.index] {
			op.leaveUpcomingLocked()
			op.joinUpcomingLocked()
			op.updateHintsLocked()
		}
	}
}

// hintingLocked reports whether a recent task on w had to fetch bytes. While all tasks
// find their bytes in place nothing is evicted for them, and hints would only slow
// them.
func (w *worker) hintingLocked() bool { return w.rt.seq < w.hintUntil }

// expectMissLocked turns hints on wherever n may run.
func (n *node) expectMissLocked() {
	for i := range n.placements {
		if w := n.placements[i].worker; w.device != nil && (n.mobility != pinned || w == n.worker) {
			w.expectMissLocked()
		}
	}
}

// expectMissLocked turns w's hints on for a while. If they were off, it gives those
// that were skipped.
func (w *worker) expectMissLocked() {
	w.rt.assertLocked()
	rt, was := w.rt, w.hintingLocked()
	// Turning hints on takes a step for each byte set, so they stay on for more tasks than that.
	w.hintUntil = rt.seq + 2*int64(max(rt.tasks, deps.SpareSets))
	if was {
		return
	}
	for s := range rt.byteSets.All {
		if op := s.Notes.nextUseLocked(w); op != nil {
			op.hintLocked(w, true)
		}
	}
}

// nextUseLocked returns the oldest operand that may need s on w, or nil.
func (s *setNotes) nextUseLocked(w *worker) *operand {
	if s.upcoming == nil {
		return nil
	}
	own, other := s.upcoming[w.index].head, s.anywhere().head
	if own == nil || other != nil && other.Task.seq < own.Task.seq {
		return other
	}
	return own
}

// updateHintsLocked gives the hints for op's bytes that have changed, wherever its task
// may run.
func (op *operand) updateHintsLocked() {
	for i := range op.Task.placements {
		if w := op.Task.placements[i].worker; w.device != nil {
			op.hintLocked(w, op.list != nil && op.prev == nil && w == op.Task.worker)
		}
	}
}

// hintLocked tells eviction when op's bytes are next needed on w, if that has changed or
// again is set. It holds the lock so that an old hint cannot overtake a new one. Bytes
// that no queued task needs get no hint, so they are evicted before all that have one.
func (op *operand) hintLocked(w *worker, again bool) {
	l, next := &op.Set.Notes.upcoming[w.index], evict.Unknown
	if w.hintingLocked() {
		if use := op.Set.Notes.nextUseLocked(w); use != nil {
			next = use.Task.seq
		}
	}
	if next != l.hint || again && next != evict.Unknown {
		l.hint = next
		_ = w.memory.Hint(*op.access(), next) // the task's acquire reports a closed buffer
	}
}
