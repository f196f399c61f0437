package tracker

import (
	"context"
	"slices"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/check"
	"github.com/residency/residency/region"
	"github.com/residency/residency/tracker/internal/gate"
)

// A Lease is the right to use some bytes in one memory. They lie in one
// allocation, and do not move until the lease ends. Any goroutine may use or end
// it, but only one at a time. Ending it again does nothing, and once it has
// ended its other methods return zeros. It must not be copied.
type Lease struct {
	_    noCopy
	g    *grant    // nil once ended
	mode gate.Mode // what it added to g.gate
	u    *record   // set if its end has work to do
}

// noCopy makes go vet report a copy of the struct that it is in.
type noCopy struct{}

func (*noCopy) Lock()   {}
func (*noCopy) Unlock() {}

// Leases are the leases of one set.
type Leases []*Lease

// Mem returns the allocation that the bytes lie in. It is nil on the host, and
// for an empty lease.
func (l *Lease) Mem() device.Mem {
	if !l.hasBytes() || !l.g.mem.isDevice() {
		return nil
	}
	return l.g.replica.mem
}

// Offset returns where in Mem the lease's lowest byte is. Unless the access was
// Unaligned, that is a multiple of the device's alignment. On the host it counts
// from the start of the buffer.
func (l *Lease) Offset() int64 {
	if !l.hasBytes() {
		return 0
	}
	if !l.g.mem.isDevice() {
		return l.g.shape.Bounds().Lo
	}
	return l.g.offset
}

// Size returns the number of bytes from the lease's lowest to its highest.
func (l *Lease) Size() int64 {
	if !l.hasBytes() {
		return 0
	}
	return l.g.size()
}

// Origin returns how many bytes past Offset a view's origin is. It is zero
// unless a stride is negative.
func (l *Lease) Origin() int64 {
	if !l.hasBytes() || l.g.view == nil {
		return 0
	}
	return l.g.offsetOf(int64(l.g.view.origin)*l.g.replica.st.buf.elem) - l.g.offset
}

// Strides returns the bytes from one element to the next in this memory, for
// each dimension of a view. A plain range has one dimension. Those of an empty
// lease are zero.
func (l *Lease) Strides() []int64 {
	if l == nil || l.g == nil {
		return nil
	}
	if !l.hasBytes() {
		return make([]int64, l.g.slot)
	}
	if l.g.view == nil {
		return []int64{l.g.replica.st.buf.elem}
	}
	strides := make([]int64, len(l.g.view.dims))
	for i := range strides {
		strides[i] = l.g.stride(i)
	}
	return strides
}

// Arg returns the lease as a kernel argument. It starts at the lease's lowest
// byte, or, for an Unaligned access, Offset()-Arg().Offset bytes before it.
func (l *Lease) Arg() device.Arg {
	if l.Mem() == nil {
		return device.Arg{}
	}
	g := l.g
	skew := g.offset & (g.mem.info.Align - 1)
	arg := device.Arg{Mem: l.Mem(), Offset: g.offset - skew, Size: skew + l.Size(), ReadOnly: l.mode == gate.Read}
	if used := g.used(); skew != 0 || !used.IsContiguous() {
		arg.Used = used.Shift(skew)
	}
	return arg
}

func (l *Lease) hasBytes() bool { return l != nil && l.g != nil && l.g.replica != nil }

// Events returns what has to end before the bytes of an Async lease are used.
// Put them in a command's After.
func (l *Lease) Events() []device.Event {
	if l == nil || l.u == nil {
		return nil
	}
	return slices.Clip(l.u.ready)
}

// Wait waits for Events, and returns the first error among them.
func (l *Lease) Wait(ctx context.Context) error {
	if err := checkContext(ctx); err != nil {
		return err
	}
	for _, ev := range l.Events() {
		if err := l.g.awaitCounted(ctx, ev); cutShort(ctx, err) {
			return l.g.replica.st.waitError("bytes "+l.g.shape.String(), err)
		} else if err != nil {
			return err
		}
	}
	return nil
}

// Release ends the lease, and commits a write. Whatever used the bytes must have
// finished. If one of the lease's Events fails, nothing is committed.
func (l *Lease) Release() {
	if l == nil || l.g == nil {
		return
	}
	if l.u != nil {
		l.end(commit, nil)
		return
	}
	g := l.g
	l.g = nil
	if g.gate.Leave(l.mode) {
		g.leftWatched()
	}
}

// ReleaseAfter ends the lease while a command that waits for its Events still
// uses the bytes. Later leases and evictions are ordered after ev.
//
// If ev fails, a written range is lost. Only when ev is device.ErrSkipped and
// one of the lease's own Events failed, so that nothing can have been written,
// are the contents as before. A nil ev makes this Release.
func (l *Lease) ReleaseAfter(ev device.Event) {
	if check.IsNil(ev) {
		ev = nil
	}
	l.end(commit, ev)
}

// Abort ends the lease. If it could write, its whole range is lost until it is
// written again. Whatever used the bytes must have finished.
func (l *Lease) Abort() { l.end(abort, nil) }

// Cancel ends a lease under which nothing was written, and leaves the contents
// as they were. Only if a device evicted its sole copy of some bytes during a Write of them on
// the host, they are lost.
func (l *Lease) Cancel() { l.end(cancel, nil) }

// Release releases every lease.
func (ls Leases) Release() {
	if len(ls) >= largeSet { // checked here too, to spare a set of hits the call
		ls = ls.byPlace()
	}
	for _, l := range ls {
		l.Release()
	}
}

// byPlace returns ls in the order of their bytes, if they are a large set that missed. Ending
// them in that order finds the buffer's indexes in the processor's cache.
func (ls Leases) byPlace() Leases {
	if len(ls) < largeSet || !slices.ContainsFunc(ls[:largeSet], func(l *Lease) bool { return l != nil && l.u != nil }) {
		return ls
	}
	sorted := make(Leases, len(ls))
	for _, l := range ls {
		if l != nil && l.u != nil && int(l.u.place) < len(ls) && sorted[l.u.place] == nil {
			sorted[l.u.place] = l
		} else {
			sorted = append(sorted, l)
		}
	}
	return slices.DeleteFunc(sorted, func(l *Lease) bool { return l == nil })
}

// ReleaseAfter releases every lease after ev, whose command waits for the Events
// of them all. If one of those fails and the command is skipped, nothing is lost.
func (ls Leases) ReleaseAfter(ev device.Event) {
	var all []device.Event
	if len(ls) > 1 {
		all = ls.Events()
	}
	for _, l := range ls.byPlace() {
		if len(all) > 0 && l.hasBytes() && l.mode == gate.Write {
			l.needRecord().ofSet = all
		}
		l.ReleaseAfter(ev)
	}
}

// Abort aborts every lease.
func (ls Leases) Abort() {
	for _, l := range ls {
		l.Abort()
	}
}

// Cancel cancels every lease.
func (ls Leases) Cancel() {
	for _, l := range ls {
		l.Cancel()
	}
}

// Events returns the events of all the leases.
func (ls Leases) Events() []device.Event {
	var all []device.Event
	for _, l := range ls {
		for _, ev := range l.Events() {
			if len(all) == 0 || all[len(all)-1] != ev {
				all = append(all, ev)
			}
		}
	}
	return all
}

func (l *Lease) end(how ending, done device.Event) {
	if l == nil || l.g == nil {
		return
	}
	switch {
	case l.g.replica == nil:
	case l.u == nil && done == nil && (l.mode == gate.Read || how == commit || how == cancel):
		l.g.leave(l.mode)
	default:
		u := l.needRecord()
		u.ending, u.done = how, done
		l.g.replica.st.endLease(u, l.mode)
	}
	*l = Lease{}
}

// needRecord returns l's record, and makes one if l has none, as after a hit. The bytes of
// a hit are valid, so its write can be recorded as a ReadWrite.
func (l *Lease) needRecord() *record {
	u := l.u
	if u == nil {
		u = &record{g: l.g, mode: reads}
		if l.mode == gate.Write {
			u.mode |= writes
		}
		l.u = u
	}
	return u
}

// emptyGrants are the grants of leases of no bytes, one for each number of dimensions.
// Each keeps that number in its slot field. Their gates are never used.
var emptyGrants = func() (all [region.MaxDims + 1]grant) {
	for i := range all {
		all[i].slot = int32(i)
	}
	return
}()

func emptyGrant(a Access) *grant {
	if v := a.src.view; v != nil {
		return &emptyGrants[len(v.dims)]
	}
	return &emptyGrants[1]
}

// leftWatched follows the end of a lease on a grant that the slow path has shut. It
// reopens the grant if it can, and wakes the waiters.
func (g *grant) leftWatched() {
	g.replica.st.mu.Lock()
	g.replica.st.reopenLocked(g)
	g.replica.st.leaseEndedLocked(g)
	g.replica.st.mu.Unlock()
}
