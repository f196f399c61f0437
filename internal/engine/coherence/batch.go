package coherence

import (
	"context"
	"slices"

	"github.com/residency/residency/region"
)

// A Batch is moves that are issued together, so that small copies can cross the link as one. Its
// goroutine calls Plan, makes the Copies and calls Publish, before it waits for anything.
type Batch struct {
	Moves    Moves
	Obstacle *Obstacle // the first thing that a need has to wait for
	Lacks    []*Lack   // room that needs would like before the next batch

	unsure bool     // some need has to be planned again even if the moves succeed
	open   *move    // it takes further needs, until startLocked
	spare  []copyOp // empty; room for the copies of the next move

	// Room for the first move, which spares a small miss three allocations.
	first     move
	firstCopy [1]copyOp
	firstOnly [1]*move
}

// Reset readies b for another plan, once its moves have been published.
func (b *Batch) Reset() {
	if b.Moves != nil {
		*b = Batch{}
	}
	b.Obstacle, b.Lacks, b.unsure = nil, nil, false
}

// Met reports whether the needs that Plan has left are met, now that the moves have succeeded.
func (b *Batch) Met() bool {
	return !b.unsure && !slices.ContainsFunc(b.Moves, func(f *move) bool { return !f.effective })
}

// Plan starts moves for one or more needs, and returns those that are not met yet. It reuses their slice. Needs of
// one buffer should come together, by their lowest bytes. After an error, there may be moves too.
func (b *Batch) Plan(ctx context.Context, needs []*Need) (left []*Need, err error) {
	b.spare = b.firstCopy[:0]
	if len(needs) > 1 {
		b.spare = make([]copyOp, 0, min(len(needs), 1024))
	}
	// Needs that overlap have to take turns. Looking at them all for each turn would be quadratic.
	const maxBlockedShare = 16
	looked, served := 0, 0
	var st *State // whose lock it has
	for ; err == nil && looked < len(needs) && looked-served <= maxBlockedShare*(served+1); looked++ {
		n := needs[looked]
		if n.dst.st != st {
			if st != nil {
				b.startLocked()
				st.mu.Unlock()
			}
			st = n.dst.st
			st.mu.Lock()
		}
		var p progress
		p, err = b.planLocked(ctx, n)
		if p != blocked {
			served++
		}
		if p == met {
			n.releaseLocked()
			n.damage, needs[looked] = st.damage, nil
		} else if p != copying || n.via != nil || n.piece > 0 || n.saves != noSaving || n.dst.memory.IsDisk() {
			b.unsure = true // only a range lock keeps what a copy brings, and a disk may not
		}
	}
	b.startLocked()
	st.mu.Unlock()
	b.unsure = b.unsure || looked < len(needs)
	if len(b.Moves) == 0 && len(b.Lacks) == 0 {
		for _, n := range needs { // nobody waits with a piece, since others may be waiting for it
			if n != nil && n.piece > 0 {
				n.Release()
			}
		}
	}
	first := looked
	for i := looked - 1; i >= 0; i-- {
		if needs[i] != nil {
			first--
			needs[first] = needs[i]
		}
	}
	return needs[first:], err
}

// A progress is what one plan has done for a need.
type progress uint8

const (
	met     progress = iota // it lacks nothing, or has given up
	copying                 // the batch has its copies, or those of its leg
	lacking                 // the batch has a lack for it
	blocked                 // it has to wait
)

// planLocked takes n one step further: it plans its stop, its leg or its own copies.
func (b *Batch) planLocked(ctx context.Context, n *Need) (progress, error) {
	if why := n.stop; why != noStop {
		// Only once: making room on the host can drop other bytes, which would then need room in turn.
		n.stop = noStop
		if b.addLack(n.planStopLocked(why)) {
			return lacking, nil
		}
	}
	for {
		if leg := n.leg; leg != nil {
			p, _, err := b.copyLocked(ctx, leg)
			n.copied = n.copied || leg.copied
			if p != met || err != nil {
				return p, err
			}
			n.leg = nil
			if leg.stop != toRelay && leg.stop != toSpread { // or else it has to be there for the next plan
				n.releaseLocked()
			}
		}
		switch p, via, err := b.copyLocked(ctx, n); via {
		case toRelay:
			if b.addLack(n.planStopLocked(toRelay)) {
				return lacking, nil
			}
		case toSpread:
			if p := b.spreadLocked(n); p != copying {
				return p, nil
			}
		default:
			return p, err
		}
	}
}

func (b *Batch) addLack(l *Lack) bool {
	if l != nil {
		b.Lacks = append(b.Lacks, l)
	}
	return l != nil
}

// copyLocked plans the copies for n, if it lacks anything and nothing is in the way. It returns a stop
// instead, if some bytes have to leave another device first and the home is the disk.
func (b *Batch) copyLocked(ctx context.Context, n *Need) (_ progress, via stop, _ error) {
	st, m, bounds := n.dst.st, n.dst.memory, n.shape.Bounds()
	if m.lost.Load() != nil {
		return blocked, noStop, m.Usable()
	}
	if f := b.open; f != nil && (f.to != m || f.writeBack != (n.saves != noSaving) || bounds.Lo < f.shape.Bounds().Hi) {
		b.startLocked() // so that n sees it
	}
	if n.mode&Writes != 0 {
		if f := st.moveOnLocked(n.shape); f != nil {
			return b.waitLocked(st, f, "a copy"), noStop, nil
		}
	}
	if n.mode&Reads == 0 || n.saves == noSaving && st.allValidInLocked(n.dst) {
		return met, noStop, nil
	}
	if n.saves != noSaving {
		st.dropOverwrittenLocked(n)
	}
	earlier := b.spare
	if b.open != nil {
		earlier = b.open.copies
	}
	all, spreads, err := st.planCopiesLocked(earlier, n)
	ops := all[len(earlier):]
	if spreads && len(ops) == 0 {
		return blocked, toSpread, nil
	}
	if err != nil || len(ops) == 0 {
		return met, noStop, err
	}
	if p, stopped, err := b.checkLocked(ctx, n, ops); stopped {
		return p, noStop, err
	}
	if st.buf.OnDisk && n.saves == noSaving && slices.ContainsFunc(ops, func(c copyOp) bool { return c.relayed() }) {
		return blocked, toRelay, nil
	}
	if lack, err := st.prepareCopiesLocked(ops); b.addLack(lack) || err != nil {
		return lacking, noStop, err
	}
	if f := b.open; f == nil {
		if b.Moves == nil {
			f, b.Moves = &b.first, b.firstOnly[:0]
		} else {
			f = new(move)
		}
		f.st, f.to, f.shape, f.copies, f.sparse, f.writeBack = st, m, n.shape, all, n.saves != noSaving, n.saves != noSaving
		b.open = f
	} else {
		f.copies, f.sparse, f.shape = all, true, region.Contiguous(f.shape.Bounds().Hull(bounds))
	}
	n.copied, b.unsure = true, b.unsure || spreads
	return copying, noStop, nil
}

// checkLocked reports stopped if something keeps ops, the copies for n, from starting.
func (b *Batch) checkLocked(ctx context.Context, n *Need, ops []copyOp) (_ progress, stopped bool, _ error) {
	st := n.dst.st
	if f := st.moveBeforeLocked(n, ops); f != nil {
		return b.waitLocked(st, f, "a copy"), true, nil
	}
	switch {
	case st.copiesPaused:
		return b.waitLocked(st, st, "the pinning"), true, nil
	case ctx.Err() != nil: // checked under the lock, so that no copy starts after a teardown gave up
		return blocked, true, st.WaitError("a copy", ctx.Err())
	case n.saves == noSaving:
		return copying, false, nil
	case n.dst.phase != live || !n.dst.shape.Covers(n.shape): // no lease keeps it, so it can go or slide between plans
		n.gaveUp = true
		return met, true, nil
	}
	if pending := n.writesBeforeLocked(ops); len(pending) > 0 {
		if b.Obstacle == nil {
			b.Obstacle = st.behindLocked(pending)
		}
		return blocked, true, nil
	}
	switch {
	case n.promise != nil || !st.writerInLocked(n.dst, n.shape, n.picks):
		return copying, false, nil
	case n.patient:
		return b.waitLocked(st, n.dst, ALease), true, nil
	}
	n.gaveUp = true
	return met, true, nil
}

// waitLocked notes that a need has to wait until subject fires.
func (b *Batch) waitLocked(st *State, subject any, what string) progress {
	if b.Obstacle == nil {
		b.Obstacle = st.untilLocked(subject, what)
	}
	return blocked
}

// writesBeforeLocked returns the pending writes that ops, the copies of a write-back, should wait for.
func (n *Need) writesBeforeLocked(ops []copyOp) []*Record {
	st := n.dst.st
	var pending []*Record
	if n.promise != nil { // later writers wait for it
		pending = slices.Clone(n.promise.writes)
	} else {
		pending = st.pendingWritesLocked(n.shape)
	}
	// Waiting for a write elsewhere only spares a needless copy. An eviction from the host must
	// not, as it may be making room for that very write.
	return slices.DeleteFunc(pending, func(u *Record) bool {
		return u.settled || !copiesOverlap(ops, u.g.shape) || !st.buf.OnHost() && u.g.replica != n.dst
	})
}

// writerInLocked reports whether a lease writes bytes of s in r. Unless saved is nil, only a lease
// counts that stands in the way of a write-back of the bytes whose sets match.
func (st *State) writerInLocked(r *Replica, s region.Shape, saved func(validSet) bool) bool {
	for g := range st.writers.Overlapping(s) {
		if g.replica == r && g.hasWriter() && (saved == nil || !g.overwriting && st.valid.Any(g.shape, saved)) {
			return true
		}
	}
	return false
}

// dropOverwrittenLocked gives up the bytes of n, a write-back, that lie under a Write on the host.
// Saving them would overwrite what the caller is writing, and waiting for the caller would keep
// the device's room for bytes that are about to be replaced.
func (st *State) dropOverwrittenLocked(n *Need) {
	for g := range st.writers.Overlapping(n.shape) {
		if g.overwriting && g.replica == n.dst {
			st.changeLocked(g.shape, func(c validSet) validSet {
				if c.Has(n.dst) || !n.picks(c) {
					return c
				}
				return droppedForHostWrite
			})
		}
	}
}

func (b *Batch) startLocked() {
	if f := b.open; f != nil {
		f.copies, b.spare = slices.Clip(f.copies), f.copies[len(f.copies):]
		f.startLocked()
		b.Moves, b.open = append(b.Moves, f), nil
	}
}
