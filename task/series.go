package task

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/certain"
	"github.com/residency/residency/internal/hook"
	"github.com/residency/residency/region"
	"github.com/residency/residency/tracker"
)

// A series is a chain of tiny kernels on changing ranges, all of them resident. It takes one
// set of leases, with one for each byte set. Leases for each task would cost several times
// its launch, since each must be ordered after the last.
//
// Each task is launched after the one before, so a failure skips the rest. A lease is lost
// only if a kernel that writes under it ran and failed. Every write is leased as a ReadWrite,
// whose release does not mend what an overlapping lease has lost.
type series struct {
	nodes   []*node
	sets    []seriesSet
	leaseOf []int // for each operand of each node in turn, its index in sets
}

// A seriesSet is one lease of a series.
type seriesSet struct {
	first   *operand // the first that names it; valid until the flight lands
	buffer  tracker.ID
	shape   region.Shape
	writers uint64 // a bit for each task that writes it
	task    int    // the first that uses it
}

const (
	maxSeries     = 64 // tasks, as writers has that many bits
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
	return len(n.operands) <= maxSeriesSets/4 && !slices.ContainsFunc(n.operands, func(op operand) bool { return op.shape.Empty() || !op.shape.IsContiguous() })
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
	for ; n != nil && len(s.nodes) < maxSeries && len(s.sets)+len(n.operands) <= maxSeriesSets; n = n.nextInSeriesLocked(walk) {
		left -= n.timing.runLocked(w)
		if need += n.need; left < 0 || need > n.room/8 || len(s.nodes) > 0 && rival != nil && rival.priority > n.priority {
			break
		}
		s.add(n)
	}
}

// nextInSeriesLocked counts n, which has joined a series, in its successors. It returns one
// that follows only the series and what is launched on its device, or nil.
func (n *node) nextInSeriesLocked(walk uint64) (next *node) {
	if len(n.successors) > fewTasks {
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

func (s *series) add(n *node) {
	for i := range n.operands {
		op := &n.operands[i]
		at := slices.IndexFunc(s.sets, func(set seriesSet) bool { return set.first.bytes == op.bytes })
		if at < 0 {
			at, s.sets = len(s.sets), append(s.sets, seriesSet{first: op, buffer: op.buffer, shape: op.shape, task: len(s.nodes)})
		}
		if op.writes {
			s.sets[at].writers |= 1 << len(s.nodes)
		}
		s.leaseOf = append(s.leaseOf, at)
	}
	s.nodes = append(s.nodes, n)
}

// cut leaves the first few tasks.
func (s *series) cut(tasks int) {
	clear(s.nodes[tasks:])
	s.nodes = s.nodes[:tasks]
	s.sets = slices.DeleteFunc(s.sets, func(set seriesSet) bool { return set.task >= tasks })
	for i := range s.sets {
		s.sets[i].writers &= 1<<tasks - 1
	}
	if tasks == 0 {
		s.leaseOf = s.leaseOf[:0]
	}
}

// acquireSeries takes the leases of r's series, or as much of it as is resident. If that is
// not worth it or fails, it returns nil and leaves no series.
func (r *runner) acquireSeries() tracker.Leases {
	s, w := &r.series, r.worker
	if i := slices.IndexFunc(s.sets, func(set seriesSet) bool { return set.first.missingOn(w) > 0 }); i >= 0 {
		s.cut(s.sets[i].task)
	}
	if len(s.nodes) < 2 {
		s.cut(0)
		r.seriesPause = shortPause
		return nil
	}
	for i, set := range s.sets {
		r.tried = append(r.tried, set.first.node.args[set.first.arg].access.Async().Try())
		if set.writers != 0 {
			hook.Open(w.rt.tracker).MakeReadWrite(&r.tried[i])
		}
	}
	leases, err := w.memory.AcquireAll(context.Background(), r.tried...) // the first task's own acquire reports an error
	r.tried = emptied(r.tried)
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

// startSeriesLocked starts the tasks of r's series after the first, up to one that was
// cancelled. It returns the last.
func (r *runner) startSeriesLocked(at instant) *node {
	f, n := r.flight, r.series.nodes[0]
	f.nodes, f.sets = slices.Grow(f.nodes, len(r.series.nodes)), slices.Clone(r.series.sets)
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

// A seriesEnd is the event that ends one lease of a series.
type seriesEnd struct {
	certain.Flag
	events  []device.Event // of the series
	writers uint64
}

// endOf returns the event that ends one lease of f, which is a series.
func (f *flight) endOf(lease int) *seriesEnd {
	return &seriesEnd{certain.Flag{Certain: certain.All(f.events...)}, f.events, f.sets[lease].writers}
}

func (e *seriesEnd) last() device.Event { return e.events[len(e.events)-1] }

func (e *seriesEnd) Wait(ctx context.Context) error {
	err := e.last().Wait(ctx)
	if done, outcome := e.Poll(); done {
		return outcome
	}
	return err
}

// Poll gives the error of a writer that ran, or else that of the first task if it was skipped.
func (e *seriesEnd) Poll() (bool, error) {
	if done, err := e.last().Poll(); !done || err == nil {
		return done, nil
	}
	for i, ev := range e.events {
		_, err := ev.Poll()
		if skipped := errors.Is(err, device.ErrSkipped); skipped && i == 0 || !skipped && err != nil && e.writers&(1<<i) != 0 {
			return true, err
		}
	}
	return true, nil
}

// endFailedSeries ends the leases of f, a series in which some task failed.
func (f *flight) endFailedSeries(leases tracker.Leases) {
	for i, lease := range leases {
		if _, err := f.endOf(i).Poll(); err != nil {
			lease.Abort()
		} else {
			lease.Release()
		}
	}
}
