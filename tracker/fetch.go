package tracker

import (
	"context"
	"errors"
	"maps"
	"slices"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/disk"
	"github.com/residency/residency/region"
)

// errWriter stops a write-back whose destination someone holds for writing.
var errWriter = errors.New("tracker: the destination is being written")

// fetchLocked meets n: it plans, copies with st.mu unlocked, and looks again. It reports
// whether it copied.
func (st *state) fetchLocked(ctx context.Context, n *need) (moved bool, err error) {
	for err == nil {
		var b batch
		var w fetchWait
		switch w, err = b.addLocked(ctx, st, n); {
		case err != nil:
		case w.move != nil:
			err = st.waitLocked(ctx, w.move, "a copy")
		case w.paused:
			err = st.waitLocked(ctx, st, "the pinning")
		case w.pending != nil:
			err = st.settleLocked(ctx, w.pending)
		case w.relay:
			via := st.hostOrHomeLocked(ctx, n.shape)
			defer via.unrefLocked() // so that it is still there for the next plan
			err = st.relayLocked(ctx, n, via)
		case b.open == nil:
			return moved, nil
		default:
			b.startLocked()
			st.mu.Unlock()
			moved, err = true, b.run(ctx)
			st.mu.Lock()
		}
	}
	return moved, err
}

// A batch is moves that are issued together, so that small copies can cross the link as
// one. Once it has started a move, its goroutine must run it before it waits for anything.
type batch struct {
	started []*move
	open    *move    // it takes further needs, until startLocked
	needs   int      // that it has copies for
	spare   []copyOp // empty; room for the copies of the next move
}

// A fetchWait is what keeps a need from being met now. Its zero value is nothing.
type fetchWait struct {
	move    *move
	paused  bool
	pending []*record
	relay   bool // some bytes have to leave another device first, and the home is the disk
}

// addLocked plans the copies for n, if it lacks anything and nothing is in the way. Needs
// of one buffer should come by their lowest bytes. startLocked has to follow before st.mu
// is unlocked.
func (b *batch) addLocked(ctx context.Context, st *state, n *need) (w fetchWait, err error) {
	m, bounds := n.dst.memory, n.shape.Bounds()
	if m.lost.Load() != nil {
		return w, m.usable()
	}
	f := b.open
	if f != nil && (f.to != m || bounds.Lo < f.shape.Bounds().Hi) {
		b.startLocked() // so that n sees it
		f = nil
	}
	if n.mode&writes != 0 {
		w.move = st.moveOnLocked(n.shape)
	}
	if w.move != nil || n.mode&reads == 0 || n.writeBack == nil && st.allValidInLocked(n.dst) {
		return w, nil
	}
	if n.writeBack != nil {
		st.dropOverwrittenLocked(n)
	}
	earlier := b.spare
	if f != nil {
		earlier = f.copies
	}
	ops, err := st.planCopiesLocked(earlier, n)
	if err != nil || len(ops) == len(earlier) {
		return w, err
	}
	if w, err = st.obstacleLocked(ctx, n, ops[len(earlier):]); err != nil || w.move != nil || w.paused || w.pending != nil || w.relay {
		return w, err
	}
	if b.needs++; f == nil {
		b.open = &move{st: st, to: m, shape: n.shape, copies: ops, sparse: n.writeBack != nil, writeBack: n.writeBack != nil}
	} else {
		f.copies, f.sparse, f.shape = ops, true, region.Contiguous(f.shape.Bounds().Hull(bounds))
	}
	return w, nil
}

// obstacleLocked returns what keeps ops, the copies for n, from starting.
func (st *state) obstacleLocked(ctx context.Context, n *need, ops []copyOp) (w fetchWait, err error) {
	if w.paused, w.move = st.copiesPaused, st.moveBeforeLocked(n, ops); w.paused || w.move != nil {
		return w, nil
	}
	if ctx.Err() != nil { // checked under the lock, so that no copy starts after a teardown gave up
		return w, st.waitError("a copy", ctx.Err())
	}
	if n.writeBack == nil {
		w.relay = st.buf.onDisk && slices.ContainsFunc(ops, func(c copyOp) bool { return c.relayed() })
		return w, nil
	}
	if n.dst.phase != live || !n.dst.shape.Covers(n.shape) { // no lease keeps it, so it can go or slide whenever st.mu is unlocked
		return w, errLeased
	}
	pending := st.pendingWritesLocked(n.shape)
	if n.promise != nil { // later writers wait for it
		pending = slices.Clone(n.promise.writes)
	}
	// Waiting for a write elsewhere only spares a needless copy. An eviction from the host must
	// not, as it may be making room for that very write.
	pending = slices.DeleteFunc(pending, func(u *record) bool {
		return u.settled || !copiesOverlap(ops, u.g.shape) || st.buf.onDisk && u.g.replica != n.dst
	})
	if len(pending) > 0 {
		w.pending = pending
	} else if n.promise == nil && st.writerInLocked(n.dst, n.shape, n.writeBack) {
		err = errWriter
	}
	return w, err
}

// writerInLocked reports whether a lease writes bytes of s in r. Unless saved is nil, only a lease
// counts that stands in the way of a write-back of the bytes whose sets match.
func (st *state) writerInLocked(r *replica, s region.Shape, saved func(validSet) bool) bool {
	for g := range st.writers.Overlapping(s) {
		if g.replica == r && g.hasWriter() && (saved == nil || !g.overwriting && st.valid.Any(g.shape, saved)) {
			return true
		}
	}
	return false
}

func (b *batch) startLocked() {
	if b.open != nil {
		copies := b.open.copies
		b.open.copies, b.spare = slices.Clip(copies), copies[len(copies):]
		b.open.startLocked()
		b.started, b.open = append(b.started, b.open), nil
	}
}

// run issues b's moves, and waits for them while ctx lasts. It returns nil after a failure
// that makes a new plan worth trying. The caller holds no lock.
//
// A copy cannot be interrupted, so a context that can end costs a goroutine, unless the
// copy is over sooner than one could be woken.
func (b *batch) run(ctx context.Context) (err error) {
	moves := b.started
	switch {
	case len(moves) == 0:
	case ctx.Done() == nil || len(moves) == 1 && moves[0].brief():
		err = issue(moves)
	default:
		result := make(chan error, 1)
		moves[0].to.t.jobs.Go(func() { result <- issue(moves) })
		select {
		case err = <-result:
		case <-ctx.Done():
			return moves[0].st.waitError("a copy", ctx.Err())
		}
	}
	if err != nil && (mayRetry(moves, err) || disk.IsDamage(err)) { // publish has withdrawn damaged bytes
		return nil
	}
	return err
}

// brief reports whether f is one small copy that no kernel can hold up.
func (f *move) brief() bool {
	const most = 256 << 10
	c := &f.copies[0]
	if len(f.copies) > 1 || f.toHost != nil || c.box.Rows > 1 || c.box.Width > most || c.src == nil {
		return false
	}
	from := c.src.memory
	return from.isHost() && f.to.info.CopyEngine || f.to.isHost() && from.info.CopyEngine
}

// mayRetry reports whether a device of moves has turned out to be lost, or a driver that
// allocates at first use has been given room.
func mayRetry(moves []*move, err error) (again bool) {
	memories := map[*Memory]bool{}
	for _, f := range moves {
		memories[f.to] = true
		for _, g := range [...]*move{f, f.toHost} {
			for i := 0; g != nil && i < len(g.copies); i++ {
				if src := g.copies[i].src; src != nil && !memories[src.memory] {
					memories[src.memory] = false
				}
			}
		}
	}
	for _, m := range slices.SortedFunc(maps.Keys(memories), bySerial) {
		again = m.checkLost() || again || memories[m] && m.isDevice() && !errors.As(err, new(*OutOfMemoryError)) && errors.Is(err, device.ErrOutOfMemory) && m.freeForDriver(noWait)
	}
	return again
}
