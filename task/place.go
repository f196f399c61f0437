package task

import (
	"slices"
	"time"

	"github.com/residency/residency/region"
)

// This file describes a task's placements to the policy.

// placeLocked puts n, which is being submitted, on one of its placements.
func (rt *Runtime) placeLocked(n *node, at instant) error {
	rt.assertLocked()
	if n.copies {
		rt.chooseSideOfCopyLocked(n)
	}
	if n.launches && !n.copies {
		n.timing = rt.timingLocked(n)
		n.movable = rt.rebalancer != nil && len(n.placements) > 1
	}
	o := &n.placements[0]
	if len(n.placements) > 1 {
		among := rt.reuse.among[:0]
		for i := range n.placements {
			among = append(among, &n.placements[i])
		}
		rt.reuse.among = among
		var err error
		if o, err = rt.askPolicyLocked(among, rt.choiceLocked(n, among, !n.movable, at)); err != nil {
			return err
		}
	}
	n.take(o)
	for i := range n.operands {
		op := &n.operands[i]
		op.noLease = op.noLease || n.evictsOnly(op, o.worker)
	}
	return nil
}

// take makes o the placement of n.
func (n *node) take(o *placement) {
	n.worker, n.need, n.room, n.transfer, n.misses = o.worker, o.need, o.room, o.transfer, false
	for i := range n.operands {
		n.misses = n.misses || n.resident[o.resident+i] < n.operands[i].shape.Size()
	}
}

// askPolicyLocked returns one of among, which c describes.
func (rt *Runtime) askPolicyLocked(among []*placement, c Choice) (*placement, error) {
	rt.assertLocked()
	if len(among) == 1 {
		return among[0], nil
	}
	i := rt.config.Policy.Place(c)
	if i < 0 || i >= len(among) {
		return nil, errorf(ErrInvalid, "the policy chose candidate %d of %d", i, len(among))
	}
	return among[i], nil
}

// describeAgainLocked returns the placements of n on usable devices that wanted accepts,
// with what is there now. The result lasts until the next call.
func (rt *Runtime) describeAgainLocked(n *node, wanted func(*placement) bool) []*placement {
	rt.assertLocked()
	among := rt.reuse.among[:0]
	for i := range n.placements {
		if o := &n.placements[i]; o.worker.device != nil && wanted(o) && o.describeAgainLocked(n) {
			among = append(among, o)
		}
	}
	rt.reuse.among = among
	return among
}

func (o *placement) describeAgainLocked(n *node) (usable bool) {
	w := o.worker
	for i := range n.operands {
		if op := &n.operands[i]; op.buffer != plainSlices {
			d, err := w.memory.Describe(n.args[op.arg].access)
			if err != nil {
				return false
			}
			n.resident[o.resident+i] = d.Resident
		}
	}
	o.room = w.memory.Room()
	return w.device.Err() == nil && o.need <= o.room
}

// choiceLocked describes some of n's placements for the policy. Bytes count as resident
// where an unfinished task will write or fetch them. The result lasts until the next call.
func (rt *Runtime) choiceLocked(n *node, among []*placement, final bool, at instant) Choice {
	rt.assertLocked()
	c, counted := Choice{Final: final, Candidates: rt.reuse.candidates[:0]}, nearStage
	if final {
		counted = placedStage
	}
	for _, o := range among {
		w := o.worker
		c.Candidates = append(c.Candidates, Candidate{
			Memory: w.memory, Index: w.index, Need: o.need, Room: o.room, Queued: w.queued, QueuedNeed: w.need,
			WaitTime: w.backlogLocked(counted, at), KernelTime: n.timing.runLocked(w),
		})
		if d := &c.Candidates[len(c.Candidates)-1]; w == n.worker { // it does not wait for itself
			d.Queued, d.QueuedNeed = d.Queued-1, d.QueuedNeed-n.need
			if n.stage >= counted {
				d.WaitTime = max(d.WaitTime-n.expectedLocked(), 0)
			}
		}
	}
	rt.reuse.candidates = c.Candidates
	f := forecast{n: n, among: among, choice: &c, counted: counted, at: at, launched: n.launchedBeforeLocked()}
	for _, p := range f.launched {
		f.follow(p)
	}
	for i := range n.operands {
		f.addOperand(i)
	}
	for i, o := range among {
		d := &c.Candidates[i]
		o.transfer, d.WaitTime = d.CopyTime, max(d.WaitTime, f.freeIn)
	}
	return c
}

// A forecast works out where the bytes of a task will be when its turn comes. Its methods
// need Runtime.mu.
type forecast struct {
	n        *node
	among    []*placement
	choice   *Choice
	counted  stage
	at       instant
	launched []*node       // the predecessors of a task that is in the graph
	freeIn   time.Duration // when they will all have ended
}

// follow notes that the task cannot start before p ends.
func (f *forecast) follow(p *node) {
	if w := p.worker; p.launches && p.stage >= f.counted {
		later := w.added[f.counted] - p.marks[f.counted]
		f.freeIn = max(f.freeIn, w.backlogLocked(f.counted, f.at)-later)
	}
}

func (f *forecast) addOperand(index int) {
	n, op := f.n, &f.n.operands[index]
	size, rt := op.shape.Size(), f.among[0].worker.rt
	if op.reads {
		f.choice.Bytes += size
	}
	if op.writes {
		f.choice.Written += size
	}
	resident, set, s := make([]int64, 0, 8), op.Set, &setNotes{}
	if set == nil && size > 0 && op.buffer != plainSlices {
		set = rt.byteSets.Find(op.buffer, op.shape)
	}
	if set != nil {
		s = &set.Notes
	}
	switch {
	case size == 0:
		return
	case op.buffer == plainSlices:
		resident = append(resident, make([]int64, len(f.among))...)
	case n.seq == 0:
		resident = f.atSubmit(resident, index, s)
	default:
		resident = f.afterLaunches(resident, index)
	}
	most, readers := slices.Max(resident), s.readersWithLocked(op)
	for i, there := range resident {
		d := &f.choice.Candidates[i]
		elsewhere := most - there // these may have to go down to the host before they come up
		switch both := rt.link.timeLocked(size-there) + rt.link.timeLocked(elsewhere); {
		case !op.reads:
			d.Overwritten, d.CopyTime = d.Overwritten+there, d.CopyTime+rt.link.timeLocked(elsewhere)/2
		case op.writes:
			d.Overwritten, d.Resident, d.CopyTime = d.Overwritten+there, d.Resident+there, d.CopyTime+both*3/4
		default:
			d.Resident, d.CopyTime = d.Resident+there, d.CopyTime+both/time.Duration(readers)
		}
	}
}

// atSubmit appends how much of an operand, whose byte set is s or nil, each candidate will
// have. It goes by the latest task that writes any of it.
func (f *forecast) atSubmit(resident []int64, index int, s *setNotes) []int64 {
	op := &f.n.operands[index]
	producer := f.among[0].worker.rt.producerLocked(op)
	if producer != nil {
		op.version = producer.seq
		f.follow(producer)
	}
	for i, o := range f.among {
		var there int64
		switch d := &f.choice.Candidates[i]; {
		case producer != nil && producer.worker == o.worker:
			d.Producer, there = d.Producer || op.reads, op.shape.Size()
		case s.upcoming != nil && s.upcoming[o.worker.index].willFetchLocked(producer):
			there = op.shape.Size()
		case producer == nil:
			there = f.n.resident[o.resident+index]
		}
		resident = append(resident, there)
	}
	return resident
}

// afterLaunches is atSubmit for a task whose predecessors have all been launched. The
// tracker knows of everything but what those are writing, or have yet to start fetching.
func (f *forecast) afterLaunches(resident []int64, index int) []int64 {
	op := &f.n.operands[index]
	size := op.shape.Size()
	resident = append(resident, make([]int64, len(f.among))...)
	left := size // not written by a launched task
	for _, exactly := range [...]bool{true, false} {
		for _, p := range f.launched {
			written := min(p.writtenOf(op, exactly), left)
			left -= written
			if i := slices.IndexFunc(f.among, func(o *placement) bool { return o.worker == p.worker }); i >= 0 && written > 0 {
				resident[i] += written
				f.choice.Candidates[i].Producer = f.choice.Candidates[i].Producer || op.reads
			}
		}
	}
	for i, o := range f.among {
		resident[i] += min(f.n.resident[o.resident+index], left)
		if l := op.Set.Notes.upcoming; l != nil && l[o.worker.index].fetchesSoonLocked(op) || resident[i] < size && left == size && f.launchedReader(op, o.worker) {
			resident[i] = size
		}
	}
	return resident
}

// launchedReader reports whether a predecessor on w reads all of op. Its upload starts on
// another goroutine, perhaps after a read from disk, and only then does the tracker count it.
func (f *forecast) launchedReader(op *operand, w *worker) bool {
	for _, p := range f.launched {
		for i := 0; p.worker == w && i < len(p.operands); i++ {
			if o := &p.operands[i]; o.reads && o.buffer == op.buffer && o.shape.Covers(op.shape) {
				return true
			}
		}
	}
	return false
}

// writtenOf returns how many bytes of op n writes: exactly, for the shapes that lie in op
// or around it, or else roughly, for those that only overlap it.
func (n *node) writtenOf(op *operand, exactly bool) (bytes int64) {
	for i := range n.operands {
		o := &n.operands[i]
		if !o.writes || o.buffer != op.buffer || !o.shape.Overlaps(op.shape) {
			continue
		}
		switch nested := op.shape.Covers(o.shape) || o.shape.Covers(op.shape); {
		case nested && exactly:
			bytes += min(o.shape.Size(), op.shape.Size())
		case !nested && !exactly:
			bytes += min(commonBounds(o.shape, op.shape), o.shape.Size())
		}
	}
	return bytes
}

func commonBounds(a, b region.Shape) int64 {
	return min(a.Bounds().Hi, b.Bounds().Hi) - max(a.Bounds().Lo, b.Bounds().Lo)
}
