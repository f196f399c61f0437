package tracker

import (
	"slices"

	"github.com/residency/residency/internal/transfer"
	"github.com/residency/residency/region"
)

// A move is copies of one buffer that are under way to one memory. It protects itself,
// so it can outlive a cancelled request: its replicas cannot be freed, writers of its
// bytes wait for it, and readers wait for it rather than copy again.
//
// Once started it is immutable, except for outdated and the copies' done.
type move struct {
	st     *state
	to     *Memory
	shape  region.Shape // contains the copies
	serial uint64
	copies []copyOp

	// Bytes with no direct path go to the host first. Then the last of copies pair up with
	// those of this move.
	toHost *move

	sparse    bool // it concerns only the bytes that it copies, and not all of shape
	writeBack bool
	outdated  bool // another process has changed its bytes; guarded by st.mu
}

// Place implements box.Item.
func (f *move) Place() (region.Shape, uint64) { return f.shape, f.serial }

// concerns reports whether f, whose shape overlaps s, concerns any byte of s.
func (f *move) concerns(s region.Shape) bool { return !f.sparse || copiesOverlap(f.copies, s) }

func copiesOverlap(ops []copyOp, s region.Shape) bool {
	for i := len(ops) - 1; i >= 0; i-- { // by index, as done is not ours to read
		if ops[i].box.Overlaps(s) {
			return true
		}
	}
	return false
}

// moveOnLocked returns a move that concerns any byte of s, or nil.
func (st *state) moveOnLocked(s region.Shape) *move {
	for f := range st.moves.Overlapping(s) {
		if f.concerns(s) {
			return f
		}
	}
	return nil
}

func (st *state) movingLocked(s region.Shape) bool { return st.moveOnLocked(s) != nil }

// moveBeforeLocked returns a move that ops, the copies for n, have to wait for, or nil. It
// may be bringing the same bytes to the same memory. Write-backs hold no range lock, so
// they and any overlapping move take turns.
func (st *state) moveBeforeLocked(n *need, ops []copyOp) *move {
	for f := range st.moves.Overlapping(n.shape) {
		related := f.outdated || f.writeBack || n.writeBack != nil || f.to == n.dst.memory ||
			f.to.isHost() && slices.ContainsFunc(ops, func(c copyOp) bool { return c.relayed() })
		if related && f.concerns(n.shape) && (n.writeBack == nil || copiesOverlap(ops, f.shape)) {
			return f
		}
	}
	return nil
}

// startLocked turns f's planned copies into those to issue, and registers f.
func (f *move) startLocked() {
	st, planned := f.st, f.copies
	var relayed []copyOp
	if slices.ContainsFunc(planned, func(c copyOp) bool { return c.relayed() || !c.src.evenLocked(c.box) || !c.dst.evenLocked(c.box) }) {
		f.copies = nil
		piece := max(1, transfer.RelayPiece(f.shape.Size())/st.buf.elem) * st.buf.elem
		for _, c := range planned {
			if c.relayed() {
				relayed = appendRectsLocked(relayed, c, piece)
			} else {
				f.copies = appendRectsLocked(f.copies, c, maxSize)
			}
		}
	}
	if relayed != nil {
		f.toHost = &move{st: st, to: st.home.memory, shape: f.shape, copies: relayed, sparse: f.sparse}
		for i, c := range relayed {
			relayed[i].dst, c.src = &st.home, &st.home
			f.copies = append(f.copies, c)
		}
		f.toHost.registerLocked()
	}
	f.registerLocked()
}

func (f *move) registerLocked() {
	st := f.st
	assertLocked(&st.mu)
	f.serial = st.nextSerialLocked()
	st.moves.Add(f)
	for i := range f.copies {
		c := &f.copies[i]
		c.locateLocked()
		if c.dst.moves++; c.src != nil {
			c.src.moves++
		}
		if st.buf.onDisk {
			c.noteTiersLocked()
		}
	}
	st.eachOnHostLocked(f, st.auditLocked)
}

// publish ends f, and makes the copies that succeeded valid.
func (f *move) publish() {
	st := f.st
	st.mu.Lock()
	defer st.mu.Unlock()
	st.eachOnHostLocked(f, func(r region.Range) { st.shadow.accept(st.buf, region.Contiguous(r)) })
	usable := !f.outdated && f.to.lost.Load() == nil
	for i := range f.copies {
		c := &f.copies[i]
		if c.done && usable {
			st.changeBoxLocked(c.box, func(set validSet) validSet {
				if f.writeBack && !set.Has(c.src) { // replaced meanwhile
					return set
				}
				return set.With(c.dst)
			})
		}
		for _, r := range [...]*replica{c.dst, c.src} {
			if r == nil {
				continue
			}
			if r.moves--; r.moves == 0 {
				r.changedLocked(nil)
			}
		}
		if c.src != nil && c.src.memory == f.to && !f.writeBack {
			st.noteIfCoveredLocked(c.src, c.dst)
		}
	}
	if st.buf.onDisk {
		f.withdrawDamagedLocked()
	}
	st.moves.Remove(f)
	st.changes.Fire(f)
	st.selfCheckLocked()
}
