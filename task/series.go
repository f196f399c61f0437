package task

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/certain"
	"github.com/residency/residency/internal/hook"
	"github.com/residency/residency/internal/recycle"
	"github.com/residency/residency/region"
	"github.com/residency/residency/task/internal/deps"
	"github.com/residency/residency/tracker"
)

// A series is a chain of tiny kernels on changing ranges, all of them resident. It takes one
// set of leases, in which ranges that touch share a lease. Leases for each task would cost
// several times its launch, since each must be ordered after the last.
//
// Each task is launched after the one before, so a failure skips the rest. Bytes are lost
// only if a kernel that writes them ran and failed. Every write is leased as a ReadWrite,
// whose release does not mend what an overlapping lease has lost.
type series struct {
	nodes []*node
	sets  []seriesSet
	uses  []seriesUse // for each operand of each node in turn
}

// A seriesSet is one lease of a series.
type seriesSet struct {
	first  *operand // the first that lies in it; valid until the flight lands
	buffer uint64
	bytes  region.Range
	writes bool
	merged bool // it serves ranges other than the first's
	task   int  // the first that uses it
}

// A seriesUse is one operand of a series.
type seriesUse struct {
	bytes     region.Range
	task, set int16
	writes    bool
}

const (
	maxSeries     = 256 // tasks
	maxSeriesSets = 48
	maxSeriesRun  = 100 * time.Microsecond // of one kernel

	// How many tasks go by after an attempt at a series, since the next would likely fail too.
	shortPause = 16
	longPause  = 256 // if its ranges are not aligned
)

// suitsSeriesLocked reports whether n may be in a series on w. A task that asks for a layout
// may not: its lease could be for another view of the same bytes.
func (n *node) suitsSeriesLocked(w *worker) bool {
	if n.worker != w || !n.timing.measuredLocked(w) || n.timing.runLocked(w) > maxSeriesRun ||
		n.alone || n.hasPrivate || n.hasLast || n.hasLayout || n.err != nil {
		return false
	}
	for i := range n.operands {
		if shape := &n.operands[i].shape; shape.Empty() || !shape.IsContiguous() {
			return false
		}
	}
	return len(n.operands) <= maxSeriesSets/4
}

// gatherSeriesLocked lists the tasks that could form a series with n, which r has just
// taken. They stay as they are: until n is launched, they can only be cancelled.
func (r *runner) gatherSeriesLocked(n *node) {
	w, s := r.worker, &r.series
	w.rt.assertLocked()
	if len(n.successors) == 0 || n.seq < w.noSeriesUntil || !n.suitsSeriesLocked(w) || n.nextInChainLocked() != nil {
		return
	}
	w.rt.walks++
	walk, rival, left, need := w.rt.walks, w.firstReadyLocked(), maxChainTime, int64(0)
	for ; n != nil && s.hasRoomFor(n); n = n.nextInSeriesLocked(walk) {
		left -= n.timing.runLocked(w)
		if need += n.need; left < 0 || need > n.room/8 || len(s.nodes) > 0 && rival != nil && rival.priority > n.priority {
			break
		}
		s.add(n, true)
	}
}

// nextInSeriesLocked counts n, which has joined a series, in its successors. It returns one
// that follows only the series and what is launched on its device, or nil.
func (n *node) nextInSeriesLocked(walk uint64) (next *node) {
	if len(n.successors) > deps.FewTasks {
		return nil
	}
	for _, e := range n.successors {
		s := e.to
		if !s.launches {
			continue
		}
		if s.seriesWalk != walk {
			s.seriesWalk, s.inSeries = walk, 0
		}
		s.inSeries++
		if next == nil && s.predecessors == s.inSeries+len(s.behind) && s.phase == waiting && s.suitsSeriesLocked(n.worker) && s.canFollowLocked() {
			next = s
		}
	}
	return next
}

func (s *series) hasRoomFor(n *node) bool {
	return len(s.nodes) < maxSeries && len(s.sets)+len(n.operands) <= maxSeriesSets
}

// add appends n. Unless merge is set, only equal ranges share a lease.
func (s *series) add(n *node, merge bool) {
	for i := range n.operands {
		op, at := &n.operands[i], 0
		bytes := op.shape.Bounds()
		for at < len(s.sets) && !s.sets[at].take(op, bytes, merge) {
			at++
		}
		if at == len(s.sets) {
			s.sets = append(s.sets, seriesSet{first: op, buffer: op.buffer, bytes: bytes, writes: op.writes, task: len(s.nodes)})
		}
		s.uses = append(s.uses, seriesUse{bytes: bytes, task: int16(len(s.nodes)), set: int16(at), writes: op.writes})
	}
	s.nodes = append(s.nodes, n)
}

// take makes set serve op, which has those bytes, if it can. Bytes that no task writes never
// come under a write, as that would end their copies elsewhere.
func (set *seriesSet) take(op *operand, bytes region.Range, merge bool) bool {
	switch {
	case set.buffer != op.buffer || bytes.Lo > set.bytes.Hi || bytes.Hi < set.bytes.Lo:
		return false
	case bytes == set.bytes:
		set.writes = set.writes || op.writes
		return true
	case !merge || (bytes.Lo-set.bytes.Lo)&(op.Task.worker.info.Align-1) != 0:
		return false
	case set.writes != op.writes && (op.writes || !set.bytes.Contains(bytes)):
		return false
	}
	set.bytes, set.merged = region.Range{Lo: min(bytes.Lo, set.bytes.Lo), Hi: max(bytes.Hi, set.bytes.Hi)}, true
	return true
}

// cut leaves at most the first few tasks, with no merged set.
func (s *series) cut(tasks int) {
	nodes := s.nodes
	s.nodes, s.sets, s.uses = nodes[:0], recycle.Emptied(s.sets), s.uses[:0]
	for i := 0; i < tasks && s.hasRoomFor(nodes[i]); i++ {
		s.add(nodes[i], false)
	}
	clear(nodes[len(s.nodes):])
}

// listSeriesAccesses lists an access for each set of r's series. It stops at a set whose bytes
// are not in place, and returns that.
func (r *runner) listSeriesAccesses() *seriesSet {
	w := r.worker
	r.tried = recycle.Emptied(r.tried)
	for i := range r.series.sets {
		set := &r.series.sets[i]
		r.tried = append(r.tried, set.first.Task.args[set.first.arg].access.Async().Try())
		if set.writes {
			hook.Open(w.rt.tracker).MakeReadWrite(&r.tried[i])
		}
		if set.merged && !hook.Open(w.memory).Widen(&r.tried[i], set.bytes) || !set.merged && set.first.missingOn(w) > 0 {
			return set
		}
	}
	return nil
}

// acquireSeries takes the leases of r's series, or as much of it as is resident. If that is
// not worth it or fails, it returns nil and leaves no series.
func (r *runner) acquireSeries() tracker.Leases {
	s, w := &r.series, r.worker
	for set := r.listSeriesAccesses(); set != nil; set = r.listSeriesAccesses() {
		if set.merged { // its ranges may each be in place
			s.cut(len(s.nodes))
		} else {
			s.cut(set.task)
		}
	}
	defer func() { r.tried = recycle.Emptied(r.tried) }()
	if len(s.nodes) < 2 {
		s.cut(0)
		r.seriesPause = shortPause
		return nil
	}
	leases, err := w.memory.AcquireAll(context.Background(), r.tried...) // the first task's own acquire reports an error
	// A lease must suit every access to its bytes, whatever the options of the first.
	if err != nil || slices.ContainsFunc(leases, func(l *tracker.Lease) bool { return l.Offset()&(w.info.Align-1) != 0 }) {
		leases.Cancel()
		s.cut(0)
		if r.seriesPause = shortPause; err == nil || errors.Is(err, tracker.ErrAlignment) {
			r.seriesPause = longPause
		}
		return nil
	}
	return leases
}

// arg returns the kernel's argument for one operand of s, which has those leases.
func (s *series) arg(use int, leases tracker.Leases) device.Arg {
	u := &s.uses[use]
	arg := leases[u.set].Arg()
	arg.Offset, arg.Size, arg.ReadOnly = arg.Offset+u.bytes.Lo-s.sets[u.set].bytes.Lo, u.bytes.Len(), !u.writes
	return arg
}

// startSeriesLocked starts the tasks of r's series after the first, up to one that was
// cancelled. It returns the last.
func (r *runner) startSeriesLocked(at instant) *node {
	f, n := r.flight, r.series.nodes[0]
	f.nodes, f.sets, f.uses = slices.Grow(f.nodes, len(r.series.nodes)), slices.Clone(r.series.sets), slices.Clone(r.series.uses)
	for _, next := range r.series.nodes[1:] {
		if next.err != nil {
			break
		}
		n.leaveUpcomingLocked(true)
		n = next
		f.addLocked(n, at)
	}
	return n
}

// A seriesEnd is the event that ends one written set of a series. It is a hook.PartialWrite.
type seriesEnd struct {
	certain.Flag
	events []device.Event // of the series
	uses   []seriesUse
	set    int

	judge   sync.Once // sets what follows, if the last event has failed
	err     error
	spoiled []region.Range
}

// endOf returns the event that ends one lease of f, which is a series.
func (f *flight) endOf(lease int) *seriesEnd {
	return &seriesEnd{Flag: certain.Flag{Certain: certain.All(f.events...)}, events: f.events, uses: f.uses, set: lease}
}

func (e *seriesEnd) last() device.Event { return e.events[len(e.events)-1] }

func (e *seriesEnd) Wait(ctx context.Context) error {
	err := e.last().Wait(ctx)
	if done, outcome := e.Poll(); done {
		return outcome
	}
	return err
}

// Poll gives the error of the first task if that was skipped, or else that of a writer that ran.
func (e *seriesEnd) Poll() (bool, error) {
	if done, err := e.last().Poll(); !done || err == nil {
		return done, nil
	}
	e.judge.Do(func() {
		if _, err := e.events[0].Poll(); errors.Is(err, device.ErrSkipped) {
			e.err = err
			return
		}
		for _, u := range e.uses {
			if !u.writes || int(u.set) != e.set || int(u.task) >= len(e.events) {
				continue
			}
			if _, err := e.events[u.task].Poll(); err != nil && !errors.Is(err, device.ErrSkipped) {
				e.err, e.spoiled = cmp.Or(e.err, err), append(e.spoiled, u.bytes)
			}
		}
	})
	return true, e.err
}

func (e *seriesEnd) Spoiled() []region.Range { return e.spoiled }
