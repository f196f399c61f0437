package task

import (
	"context"
	"errors"
	"unsafe"

	"github.com/residency/residency/internal/engine"

	"github.com/residency/residency/internal/recycle"
	"github.com/residency/residency/region"
	"github.com/residency/residency/tracker"
)

// A privateBuffer lasts for one task. It is scratch, the slots of rows, a partial result, or the copy of a
// plain slice. Registering the slice itself would save a copy on the host, but would keep
// concurrent tasks from sharing it and let a failed download spoil it.
type privateBuffer struct {
	arg *Arg
	buf *tracker.Buffer[byte]
}

type privateBuffers []privateBuffer

// describePrivate fills in op, whose argument is a private buffer.
func (op *operand) describePrivate(a *Arg, t *tracker.Tracker) error {
	op.buffer = plainSlices
	if a.kind == scratchArg || a.kind == slotsArg || a.kind == reduceArg {
		return nil
	}
	_, _, err := tracker.Find(t, a.host)
	if err == nil || errors.Is(err, tracker.ErrType) || errors.Is(err, tracker.ErrRange) || errors.Is(err, tracker.ErrOverlap) {
		return errorf(tracker.ErrOverlap, "argument %d is a plain slice within a buffer", op.arg)
	}
	at := int64(uintptr(unsafe.Pointer(&a.host[0]))) // the slice has escaped, so it does not move
	op.shape = region.Contiguous(region.Range{Lo: at, Hi: at + int64(len(a.host))})
	op.reads, op.writes = a.kind != outArg, a.kind != inArg
	return nil
}

func newPrivateBuffer(t *tracker.Tracker, a *Arg) (b privateBuffer, err error) {
	b.arg = a
	label, size, contents := "task slice", max(len(a.host), int(a.n)), []byte(nil)
	switch a.kind {
	case scratchArg:
		b.buf, err = tracker.Allocate[byte](t, size, tracker.Label("task scratch"), tracker.Purgeable())
		return b, err
	case slotsArg:
		b.buf, err = tracker.Allocate[byte](t, size, tracker.Label("task slots"), tracker.Purgeable())
		return b, err
	case reduceArg:
		label, contents = "task reduction", a.reduction.identities(size)
	case inArg, inOutArg:
		contents = aligned(a.host)
	}
	// An output comes back while its task holds leases. If it needed room on the host then, it
	// could wait for ever, or fail a kernel that has run. A registered slice needs none.
	if contents == nil && engineOf(t).Config().HostBudget > 0 {
		contents = alignedZeros(size)
	}
	if contents == nil {
		b.buf, err = tracker.Allocate[byte](t, size, tracker.Label(label))
	} else {
		b.buf, err = tracker.Register(t, contents, tracker.Label(label))
	}
	return b, err
}

func (b privateBuffer) access() tracker.Access {
	switch b.arg.kind {
	case inArg:
		return b.buf.Read(0, b.buf.Len())
	case scratchArg, slotsArg:
		return b.buf.Write(0, b.buf.Len())
	}
	return b.buf.ReadWrite(0, b.buf.Len())
}

// storeSlots fills the Slots arguments of n, which are known only once it has its leases.
func (n *node) storeSlots(leases tracker.Leases) error {
	for i := 0; n.has(privateArg) && i < len(n.operands); i++ {
		if a := &n.args[n.operands[i].arg]; a.kind == slotsArg {
			slots := (*engine.Lease)(leases[n.operandOf(int64(a.dim))]).Slots()
			if err := engine.Store((*engine.Lease)(leases[i]), bytesOf(slots)); err != nil {
				return err
			}
		}
	}
	return nil
}

// end unregisters the buffers.
func (bs privateBuffers) end() {
	ctx := context.Background()
	for _, b := range bs {
		// Discarding spares a write-back, and with it all that could fail here.
		_ = b.buf.Discard(ctx, 0, b.buf.Len())
		_ = b.buf.Unregister(ctx)
	}
}

// dropAccesses ends r's private buffers, and forgets its accesses.
func (r *runner) dropAccesses() {
	r.private.end()
	r.private, r.accesses = recycle.Emptied(r.private), recycle.Emptied(r.accesses)
}

// releaseAndCopyBack ends the leases of n, whose kernel has succeeded, and copies its
// private outputs back. Those go first. If their download fails the other leases
// can still be aborted, so that the failed task leaves none of its results.
func (bs privateBuffers) releaseAndCopyBack(n *node, leases tracker.Leases) error {
	for i, lease := range leases {
		if n.operands[i].buffer == plainSlices {
			lease.Release()
		}
	}
	ctx, host := context.Background(), n.worker.rt.tracker.Host()
	err := bs.copyBack(ctx, host)
	switch {
	case err == nil:
		leases.Release()
	case errors.Is(err, tracker.ErrClosed):
		leases.Release() // the tracker's Close is waiting for them, and may yet fail
		err = (*engine.Memory)(host).OutlastTeardowns(ctx, nil, func() error { return bs.copyBack(ctx, host) })
	default:
		failLeases(leases, err)
	}
	return err
}

// copyBack updates every output slice and partial result, or none.
func (bs privateBuffers) copyBack(ctx context.Context, host *tracker.Memory) error {
	var outputs privateBuffers
	var reads []tracker.Access
	for _, b := range bs {
		if b.arg.kind.copiedBack() {
			outputs, reads = append(outputs, b), append(reads, b.buf.Read(0, b.buf.Len()))
		}
	}
	leases, err := host.AcquireAll(ctx, reads...)
	if err != nil {
		return err
	}
	defer leases.Release()
	for i, b := range outputs {
		if b.arg.kind == reduceArg {
			b.arg.reduction.parts = aligned(b.buf.Slice(leases[i]))
		} else {
			copy(b.arg.host, b.buf.Slice(leases[i]))
		}
	}
	return nil
}
