package task

import (
	"time"

	"github.com/residency/residency/task/internal/estimate"
	"github.com/residency/residency/tracker"
)

// A Policy picks the device for each task, when the task is submitted. If that
// device's driver refuses the task memory, it is asked again, among the others.
//
// A runtime makes one call at a time, under its lock, so Place may not block, call
// the runtime or a handle, or keep the candidates. It is not asked when there is
// only one. The interface never gains a method; its structs may gain fields.
type Policy interface {
	// Place returns an index into c.Candidates.
	Place(c Choice) int
}

// A Rebalancer is a Policy that may change its mind, since a device that was the best at
// Submit may not be by the time the task can run. For a kernel that had to wait for other tasks, Place
// is asked again once those have all been launched. Later, while the task is ready and
// another device is short of work, Move is asked about that device.
//
// Neither is asked again about a short kernel that is launched together with the one before
// it. Move is called under the same rules as Place, and the interface never gains a method.
type Rebalancer interface {
	Policy
	// Move reports whether a task should leave c.Candidates[0] for c.Candidates[1]. The
	// runtime waits a moment and asks again before it moves the task, since the other
	// device's own tasks may be about to become ready. A task moves in this way at most once.
	Move(c Choice) bool
}

// A Choice is a task to place.
type Choice struct {
	Bytes      int64       // how many bytes it reads
	Candidates []Candidate // the devices that can run it, as they were attached
	Written    int64       // how many bytes it writes

	// Final means that no Move can correct this choice, so the policy has to balance the
	// load now. It is always true for a Policy that is not a Rebalancer.
	Final bool
}

// A Candidate is a device that can run a task.
type Candidate struct {
	Memory *tracker.Memory
	Index  int // among all the runtime's devices

	Resident int64 // of Choice.Bytes, those that are there or that queued tasks will leave there
	Need     int64 // the part of the budget that the task takes
	Room     int64 // as from Memory.Room
	Producer bool  // whether an unfinished task there writes what this one reads

	Queued     int   // its unfinished tasks
	QueuedNeed int64 // the sum of their Need

	Overwritten int64 // of Choice.Written, those whose old contents are on this device

	// The rest are estimates, from what the runtime has measured. Their sum is when the task
	// would finish on this device, counted from now.

	// WaitTime is how long the task would wait for the device's queued work, and for the
	// tasks that it follows. Unless the choice is Final, a queued task counts only once all
	// that it follows has been launched.
	WaitTime time.Duration
	// CopyTime is the task's share of the copies that placing it here causes. The cost of
	// bytes that it reads is split with up to seven other queued readers. Bytes that it
	// writes count for less, since they move to the device and leave no second copy.
	CopyTime time.Duration
	// KernelTime is how long the kernel takes here, for about this grid and these bytes.
	// Until it has run here, that is its time on another device, or else a millisecond.
	KernelTime time.Duration
}

// EarliestFinish returns the default policy, which is a Rebalancer. A task first goes where
// it causes the least copying. It moves to a device that is short of work if it would finish
// there sooner, by more than the time of the added copies.
func EarliestFinish() Policy { return earliestFinish{} }

type earliestFinish struct{}

func (d *Candidate) finish() time.Duration { return d.WaitTime + d.CopyTime + d.KernelTime }

func (earliestFinish) Place(c Choice) int {
	best := 0
	if c.Final {
		for i := range c.Candidates {
			d, b := &c.Candidates[i], &c.Candidates[best]
			if gain := b.finish() + b.CopyTime - d.finish() - d.CopyTime; gain > 0 || gain == 0 && d.Queued < b.Queued {
				best = i
			}
		}
		return best
	}
	for i := range c.Candidates {
		if c.Candidates[i].CopyTime < c.Candidates[best].CopyTime {
			best = i
		}
	}
	// Tasks that cost the same anywhere go to each device in runs. Neighbours in the order
	// of submission tend to share bytes later, and Move evens out what is left over.
	const run = 4
	cheapest := &c.Candidates[best]
	for i := range c.Candidates {
		if d := &c.Candidates[i]; d.CopyTime <= cheapest.CopyTime+cheapest.CopyTime/8 &&
			d.finish()+run*(d.CopyTime+d.KernelTime) < cheapest.finish() && d.finish() < c.Candidates[best].finish() {
			best = i
		}
	}
	return best
}

func (earliestFinish) Move(c Choice) bool {
	if len(c.Candidates) < 2 {
		return false
	}
	from, to := &c.Candidates[0], &c.Candidates[1]
	noise := to.KernelTime/8 + estimate.CopyLatency // so that a small error in the estimates moves nothing
	return to.finish()+max(to.CopyTime-from.CopyTime, 0)+noise < from.finish()
}

// FirstFit returns a policy that picks the first device whose room holds the
// task beside those already queued there, or else the one with the fewest.
func FirstFit() Policy { return firstFit{} }

type firstFit struct{}

func (firstFit) Place(c Choice) int {
	best := 0
	for i, d := range c.Candidates {
		if d.QueuedNeed+d.Need <= d.Room {
			return i
		}
		if d.Queued < c.Candidates[best].Queued {
			best = i
		}
	}
	return best
}

// RoundRobin returns a policy that takes the devices one after another.
func RoundRobin() Policy { return new(roundRobin) }

type roundRobin struct{ next int }

func (r *roundRobin) Place(c Choice) int {
	for i, d := range c.Candidates {
		if d.Index >= r.next {
			r.next = d.Index + 1
			return i
		}
	}
	if len(c.Candidates) > 0 {
		r.next = c.Candidates[0].Index + 1
	}
	return 0
}

// Locality returns a policy that keeps a task with an unfinished producer
// of its input, which it would have to wait for anyway. Otherwise it weighs bytes
// against load: moving all of a task's input counts as eight queued tasks.
func Locality() Policy { return locality{} }

type locality struct{}

func (locality) Place(c Choice) int {
	const moveCost = 8
	cost := func(d *Candidate) float64 {
		missing := float64(c.Bytes-d.Resident) / float64(max(c.Bytes, 1))
		return moveCost*missing + float64(d.Queued)
	}
	best := 0
	for i := range c.Candidates {
		d, b := &c.Candidates[i], &c.Candidates[best]
		if d.Producer && !b.Producer || d.Producer == b.Producer && cost(d) < cost(b) {
			best = i
		}
	}
	return best
}
