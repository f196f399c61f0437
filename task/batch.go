package task

import (
	"context"
	"errors"
	"slices"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/recycle"
	"github.com/residency/residency/task/internal/deps"
	"github.com/residency/residency/tracker"
)

// A batch is short kernels in one flight, in an order that the graph allows. Leases for each task would cost
// several times its launch, since each must be ordered after the last. So a batch takes one set.
// Each task is launched after the one before, so a failure skips the rest.
//
// If the tasks all repeat the accesses of the first, its leases serve. Otherwise the batch has shares:
// ranges that touch share a lease, and all its bytes have to be in place. Bytes of a share are lost
// only if a kernel that writes them ran and failed. Every written share is leased as a ReadWrite,
// whose release does not mend what an overlapping lease has lost.
type batch struct {
	nodes  []*node
	apart  []*node                              // those that were gathered although they may follow none of the others
	shares []share                              // one for each lease; none if those are the first task's own
	bySet  map[*deps.Set[*node, setNotes]]int16 // the share of each byte set, once there are more than fewShares
	parts  []part                               // one for each operand of each node, if there are shares
}

const (
	// So many tasks go by after a batch has failed to get its leases. Otherwise each task would
	// gather the same batch again, at a cost in the length of the queue
	// (TestRangesThatCannotShareALeaseSeldomTry).
	shortPause  = 16
	longPause   = 256 // if its ranges are not aligned, which will not pass
	pauseShares = 48  // and as many again for each so many leases that it asked for
)

func (b *batch) sharesLeases() bool { return len(b.shares) > 0 }

// listShares lists an access for each share of r's batch. It stops at a share whose bytes
// are not in place, and returns that.
func (r *runner) listShares() *share {
	w := r.worker
	r.tried = recycle.Emptied(r.tried)
	for i := range r.batch.shares {
		s := &r.batch.shares[i]
		r.tried = append(r.tried, s.first.access().Async().Try())
		if s.writes {
			makeReadWrite(&r.tried[i])
		}
		if s.merged && !widen(w.memory, &r.tried[i], s.bytes) || !s.merged && s.first.missingOn(w) > 0 {
			return s
		}
	}
	return nil
}

// acquireShares takes the leases of r's batch, or of as much of it as is in place. If that is
// one task, or fails, it leaves no batch. Then the first task's own acquire reports any error.
func (r *runner) acquireShares() (leases tracker.Leases, ok bool) {
	b, w := &r.batch, r.worker
	for s := r.listShares(); s != nil; s = r.listShares() {
		if s.merged { // its ranges may each be in place
			b.cut(len(b.nodes))
		} else {
			b.cut(s.task)
		}
	}
	err := errAgain
	if len(b.nodes) > 1 {
		leases, err = w.memory.AcquireAll(context.Background(), r.tried...)
	}
	r.tried = recycle.Emptied(r.tried)
	switch {
	case errors.Is(err, tracker.ErrAlignment):
		r.dropBatch(longPause)
	case err != nil:
		r.dropBatch(shortPause)
	case r.keepBatchIfAligned(leases):
		return leases, true
	}
	leases.Cancel()
	return nil, false
}

// keepBatchIfAligned reports whether r's batch may run under some leases, and drops it otherwise.
// Only an aligned lease suits every access to its bytes, whatever the options of the first.
func (r *runner) keepBatchIfAligned(leases tracker.Leases) bool {
	for _, lease := range leases {
		if lease.Offset()&(r.worker.info.Align-1) != 0 {
			r.dropBatch(longPause)
			return false
		}
	}
	return true
}

func (r *runner) dropBatch(pause int64) {
	r.batchPause = pause * int64(1+len(r.batch.shares)/pauseShares)
	r.batch.cut(0)
}

// startBatchLocked adds to f, which has the first task of b, the others up to one that was
// cancelled. It returns the last.
func (f *flight) startBatchLocked(b *batch, at instant) *node {
	w, n := f.queue.worker, b.nodes[0]
	f.nodes, f.shares, f.parts = slices.Grow(f.nodes, len(b.nodes)), append(f.shares, b.shares...), append(f.parts, b.parts...)
	for _, next := range b.nodes[1:] {
		if next.err != nil {
			break
		}
		if next.worker != w {
			o := next.placementOn(w)
			next.mobility, o.copyTime = movable, 0
			next.moveLocked(o)
		}
		n.leaveUpcomingLocked(!next.repeats(n)) // a repeat would only give the same bytes another hint
		next.setPhaseLocked(started, at)
		n, f.nodes = next, append(f.nodes, next)
	}
	return n
}

// arg returns the kernel's argument for one of the operands of all b's tasks.
func (b *batch) arg(operand int, leases tracker.Leases) device.Arg {
	if !b.sharesLeases() {
		return leases[operand%len(leases)].Arg()
	}
	p := &b.parts[operand]
	arg := leases[p.share].Arg()
	if arg.Mem != nil {
		arg.Offset, arg.Size, arg.ReadOnly = arg.Offset+p.bytes.Lo-b.shares[p.share].bytes.Lo, p.bytes.Len(), !p.writes
	}
	return arg
}
