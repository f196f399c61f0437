package task

import (
	"slices"
	"time"

	"github.com/residency/residency/internal/engine"
	"github.com/residency/residency/task/internal/estimate"
)

// This file describes a task's placements to the policy.

// choiceLocked describes some of n's placements for the policy. Bytes count as resident
// where an unfinished task will write or fetch them. The result lasts until the next call.
func (rt *Runtime) choiceLocked(n *node, among []*placement, final bool, at instant) Choice {
	rt.assertLocked()
	c, counted := Choice{Final: final, Candidates: rt.candidates[:0]}, estimate.Near
	if final {
		counted = estimate.Placed
	}
	for _, o := range among {
		w := o.worker
		c.Candidates = append(c.Candidates, Candidate{
			Memory: w.memory, Index: w.index, Need: o.need, Room: o.room, Queued: w.queued, QueuedNeed: w.need,
			WaitTime: w.load.Backlog(counted, at), KernelTime: n.load.Timing.On(w.load),
		})
		if d := &c.Candidates[len(c.Candidates)-1]; w == n.worker { // it does not wait for itself
			d.Queued, d.QueuedNeed = d.Queued-1, d.QueuedNeed-n.placed.need
			if n.load.Stage() >= counted {
				d.WaitTime = max(d.WaitTime-n.load.Time(), 0)
			}
		}
	}
	rt.candidates = c.Candidates
	f := forecast{n: n, among: among, choice: &c, counted: counted, at: at, launched: n.launchedBeforeLocked()}
	for _, p := range f.launched {
		f.follow(p)
	}
	for i := range n.operands {
		f.addOperand(i)
	}
	for i, o := range among {
		d := &c.Candidates[i]
		o.copyTime, d.WaitTime = d.CopyTime, max(d.WaitTime, f.freeIn)
	}
	return c
}

// A forecast works out where the bytes of a task will be when it runs. Its methods
// need Runtime.mu.
type forecast struct {
	n        *node
	among    []*placement
	choice   *Choice
	counted  estimate.Stage // the tasks in or past it count as queued work
	at       instant
	launched []*node       // the predecessors of a task that is in the graph
	freeIn   time.Duration // when they will all have ended
}

// follow notes that the task cannot start before p ends.
func (f *forecast) follow(p *node) {
	if p.launches() {
		f.freeIn = max(f.freeIn, p.load.EndsIn(f.counted, f.at))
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
	f.addHome(op, resident)
	most, readers := slices.Max(resident), s.readersWithLocked(op)
	for i, there := range resident {
		d := &f.choice.Candidates[i]
		elsewhere := most - there // these may have to go down to the host before they come up
		both := rt.estimates.CopyTime(size-there) + rt.estimates.CopyTime(elsewhere)
		switch {
		case !op.reads:
			d.Overwritten, d.CopyTime = d.Overwritten+there, d.CopyTime+rt.estimates.CopyTime(elsewhere)/2
		case op.writes:
			d.Overwritten, d.Resident, d.CopyTime = d.Overwritten+there, d.Resident+there, d.CopyTime+both*3/4
		default:
			d.Resident, d.CopyTime = d.Resident+there, d.CopyTime+both/time.Duration(readers)
		}
	}
	if op.reads && op.buffer != plainSlices && len(f.among) > 1 && most < size {
		f.addDisplacement(s, size, size-most, readers)
	}
}

// addHome allows for a buffer whose home is on a device. That has every byte, since a write
// elsewhere goes there as it ends.
func (f *forecast) addHome(op *operand, resident []int64) {
	if op.buffer == plainSlices || op.owner().Device == nil {
		return
	}
	for i, o := range f.among {
		if (*engine.Memory)(o.worker.memory).Core() == op.owner().Device.Memory {
			resident[i] = op.shape.Size()
		} else if op.writes {
			f.choice.Candidates[i].CopyTime += 2 * o.worker.rt.estimates.CopyTime(op.shape.Size())
		}
	}
}

// addDisplacement charges the candidates where some bytes, which none has, could not stay, if another
// could keep them. There they would be uploaded again for each use, or push out what would.
func (f *forecast) addDisplacement(s *setNotes, size, missing int64, uses int) {
	full := make([]int, 0, 8)
	for i, o := range f.among {
		w := o.worker
		// What the device has used since these bytes last were is what it should keep beside them.
		fitsBeside := s.used && w.used-s.upcoming[w.index].usedBefore+size <= o.room
		if w.device != nil && !fitsBeside && (*engine.Memory)(w.memory).Free() < size {
			full = append(full, i)
		}
	}
	for i := 0; i < len(full) && len(full) < len(f.among); i++ {
		f.choice.Candidates[full[i]].CopyTime += f.among[0].worker.rt.estimates.CopyTime(missing) * time.Duration(uses)
	}
}

// noteUseLocked follows the start of n, for addDisplacement.
func (n *node) noteUseLocked() {
	n.worker.used += n.placed.need
	for i := 0; len(n.placements) > 1 && i < len(n.operands); i++ {
		if s := n.operands[i].Set; s != nil && s.Notes.upcoming != nil {
			s.Notes.used = true
			for _, w := range n.worker.rt.devices() {
				s.Notes.upcoming[w.index].usedBefore = w.used
			}
		}
	}
}

// atSubmit appends how much of an operand, whose byte set has those notes, each candidate will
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
	for _, p := range f.launched {
		written := min(p.writtenOf(op), left)
		left -= written
		if i := slices.IndexFunc(f.among, func(o *placement) bool { return o.worker == p.worker }); i >= 0 && written > 0 {
			resident[i] += written
			f.choice.Candidates[i].Producer = f.choice.Candidates[i].Producer || op.reads
		}
	}
	for i, o := range f.among {
		resident[i] += min(f.n.resident[o.resident+index], left)
		if lists := op.Set.Notes.upcoming; lists != nil && lists[o.worker.index].fetchesSoonLocked(op) || resident[i] < size && left == size && f.launchedReader(op, o.worker) {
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

// writtenOf returns about how many bytes of op n writes.
func (n *node) writtenOf(op *operand) (bytes int64) {
	for i := range n.operands {
		if o := &n.operands[i]; o.writes && o.buffer == op.buffer && o.shape.Overlaps(op.shape) {
			a, b := o.shape.Bounds(), op.shape.Bounds()
			bytes += min(min(a.Hi, b.Hi)-max(a.Lo, b.Lo), o.shape.Size(), op.shape.Size())
		}
	}
	return bytes
}
