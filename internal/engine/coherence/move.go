package coherence

import (
	"math"
	"slices"

	"github.com/residency/residency/internal/engine/copier"
	"github.com/residency/residency/internal/transfer"
	"github.com/residency/residency/region"
)

// A move is copies of one buffer that are under way to one memory. It protects itself,
// so it can outlive a cancelled request: its replicas cannot be freed, writers of its
// bytes wait for it, and readers wait for it rather than copy again.
//
// Once started it is immutable, except for outdated, effective and the copies' done.
type move struct {
	st     *State
	to     *Memory
	shape  region.Shape // contains the copies
	serial uint64
	copies []copyOp

	// Bytes with no direct path go to the host first. Then the last of copies pair up with
	// those of this move.
	toHost *move

	sparse    bool // it concerns only the bytes that it copies, and not all of shape
	writeBack bool
	readsFile bool
	fromCache bool // it reads a replica on the host, of a buffer whose home is elsewhere
	outdated  bool // another process has changed its bytes; guarded by st.mu
	effective bool // its publishing has made valid all that was copied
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
func (st *State) moveOnLocked(s region.Shape) *move {
	for f := range st.moves.Overlapping(s) {
		if f.concerns(s) {
			return f
		}
	}
	return nil
}

func (st *State) movingLocked(s region.Shape) bool { return st.moveOnLocked(s) != nil }

// moveBeforeLocked returns a move that ops, the copies for n, have to wait for, or nil. It
// may be bringing the same bytes to the same memory, or reading them from the disk. Write-backs
// hold no range lock, so they and any overlapping move take turns.
func (st *State) moveBeforeLocked(n *Need, ops []copyOp) *move {
	for f := range st.moves.Overlapping(n.shape) {
		related := f.outdated || f.writeBack || n.saves != noSaving || f.to == n.dst.memory ||
			f.to.IsHost() && slices.ContainsFunc(ops, func(c copyOp) bool { return c.relayed() })
		if related && f.concerns(n.shape) && (n.saves == noSaving || copiesOverlap(ops, f.shape)) {
			return f
		}
		if f.readsFile && slices.ContainsFunc(ops, func(c copyOp) bool { return c.readsFile() && c.box.Overlaps(f.shape) }) && f.concerns(n.shape) {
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
		piece := max(1, transfer.RelayPiece(f.shape.Size())/st.buf.Elem) * st.buf.Elem
		for _, c := range planned {
			if c.relayed() {
				relayed = appendRectsLocked(relayed, c, piece)
			} else {
				f.copies = appendRectsLocked(f.copies, c, math.MaxInt64)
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
		c.dst.moves++
		if c.src != nil {
			c.src.moves++
		}
		if !st.buf.OnHost() {
			c.noteUseLocked()
			f.readsFile = f.readsFile || c.readsFile()
			f.fromCache = f.fromCache || c.src != nil && c.src.memory.IsHost()
		}
	}
	if f.fromCache {
		st.buf.Domain.spreading.beginUpload()
	}
	st.eachOnHostLocked(f, st.auditLocked)
}

// publishLocked ends f, and makes the copies that succeeded valid.
func (f *move) publishLocked() {
	st := f.st
	st.eachOnHostLocked(f, func(r region.Range) { st.shadow.accept(st.buf, region.Contiguous(r)) })
	usable := !f.outdated && f.to.lost.Load() == nil
	f.effective = usable && st.valid.LostBytes() == 0 // a copy does not mend bytes that were lost meanwhile
	for i := range f.copies {
		c := &f.copies[i]
		if c.Done && usable {
			st.changeBoxLocked(c.box, func(set validSet) validSet {
				if f.writeBack && !set.Has(c.src) { // replaced meanwhile
					return set
				}
				return set.With(c.dst)
			})
		}
		c.pinLocked(-1)
		c.dst.endMoveLocked()
		if c.src != nil {
			c.src.endMoveLocked()
			if c.src.memory == f.to && !f.writeBack {
				st.noteIfCoveredLocked(c.src, c.dst)
			}
		}
	}
	if st.buf.OnDisk {
		f.withdrawDamagedLocked()
	}
	if f.fromCache {
		st.buf.Domain.spreading.endUpload()
	}
	st.moves.Remove(f)
	st.changes.Fire(f)
	st.selfCheckLocked()
}

func (r *Replica) endMoveLocked() {
	r.moves--
	if r.moves == 0 || r.rows() != nil { // whose slots each copy frees by itself
		r.changedLocked(nil)
	}
}

// Moves are the moves of a batch, once they have started.
type Moves []*move

// Copies appends the copies that have a direct path to direct. It returns the others in pairs: down
// to the host, and up from there.
func (all Moves) Copies(direct []*copier.Copy) (_, down, up []*copier.Copy) {
	add := func(to []*copier.Copy, ops []copyOp) []*copier.Copy {
		to = slices.Grow(to, len(ops))
		for i := range ops {
			to = append(to, &ops[i].Copy)
		}
		return to
	}
	for _, f := range all {
		n := len(f.copies)
		if f.toHost != nil {
			n -= len(f.toHost.copies)
			down, up = add(down, f.toHost.copies), add(up, f.copies[n:])
		}
		direct = add(direct, f.copies[:n])
	}
	return direct, down, up
}

// Publish ends the moves, and makes the copies that are Done valid.
func (all Moves) Publish() {
	for _, f := range all {
		f.st.mu.Lock()
		if f.toHost != nil {
			f.toHost.publishLocked()
		}
		f.publishLocked()
		f.st.mu.Unlock()
	}
}

// State returns that of the first move's buffer.
func (all Moves) State() *State { return all[0].st }

// Brief reports whether the moves are one copy that no kernel can hold up, and that is over about as
// soon as a goroutine could be woken for it: BenchmarkMiss/cancellable.
func (all Moves) Brief() bool {
	const most = 256 << 10
	f := all[0]
	c := &f.copies[0]
	if len(all) > 1 || len(f.copies) > 1 || f.toHost != nil || c.box.Rows > 1 || c.box.Width > most || c.src == nil {
		return false
	}
	from := c.src.memory
	return from.IsHost() && f.to.Info.CopyEngine || f.to.IsHost() && from.Info.CopyEngine
}

// Memories returns the memories that the moves use, and for each whether it is a destination.
func (all Moves) Memories() map[*Memory]bool {
	memories := map[*Memory]bool{}
	for _, f := range all {
		memories[f.to] = true
		for _, g := range [...]*move{f, f.toHost} {
			for i := 0; g != nil && i < len(g.copies); i++ {
				if src := g.copies[i].src; src != nil && !memories[src.memory] {
					memories[src.memory] = false
				}
			}
		}
	}
	return memories
}
