package coherence

import (
	"slices"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/engine/gate"
	"github.com/residency/residency/region"
)

// A Lease is tracker.Lease, which describes the methods that the two share. They accept a lease
// that is nil or has ended.
type Lease struct {
	_    noCopy
	g    *Grant    // nil once ended
	mode gate.Mode // what it added to g.gate
	u    *Record   // set if its end has work to do
}

// noCopy makes go vet report a copy of the struct that it is in.
type noCopy struct{}

func (*noCopy) Lock() {}

func (*noCopy) Unlock() {}

// Take makes l the lease that from was.
func (l *Lease) Take(from *Lease) { l.g, l.mode, l.u = from.g, from.mode, from.u }

// emptyGrants are the grants of leases of no bytes, one for each number of dimensions.
// Each keeps that number in its slot field. Their gates are never used.
var emptyGrants = func() (all [region.MaxDims + 1]Grant) {
	for i := range all {
		all[i].slot = int32(i)
	}
	return
}()

// SetEmpty makes l the lease for a, which has no bytes.
func (l *Lease) SetEmpty(a Access) { l.g, l.u = &emptyGrants[a.Dimensions()], nil }

// HasBytes reports whether l is a lease of some bytes.
func (l *Lease) HasBytes() bool { return l != nil && l.g != nil && l.g.replica != nil }

// Writes reports whether l is a write lease of some bytes.
func (l *Lease) Writes() bool { return l.HasBytes() && l.mode == gate.Write }

// Grant returns the grant of a lease that HasBytes.
func (l *Lease) Grant() *Grant { return l.g }

// Record returns nil unless the end of l has work to do.
func (l *Lease) Record() *Record { return l.u }

// Mem returns the allocation on a device.
func (l *Lease) Mem() device.Mem {
	if !l.HasBytes() || !l.g.mem.IsDevice() {
		return nil
	}
	return l.g.replica.Mem()
}

// Offset returns where the lowest byte is.
func (l *Lease) Offset() int64 {
	switch {
	case !l.HasBytes():
		return 0
	case l.g.mem.IsDevice():
		return l.g.offset
	case l.g.seating() != nil:
		return l.g.seating().first * l.g.seating().width
	}
	return l.g.shape.Bounds().Lo
}

// Size returns the bytes from the lowest to the highest.
func (l *Lease) Size() int64 {
	if !l.HasBytes() {
		return 0
	}
	return l.g.size()
}

// Origin returns how far past Offset a view's origin is.
func (l *Lease) Origin() int64 {
	if !l.HasBytes() || l.g.view == nil || l.g.seating() != nil {
		return 0
	}
	return l.g.offsetOf(int64(l.g.view.origin)*l.g.replica.st.buf.Elem) - l.g.offset
}

// Strides returns the bytes between elements, for each dimension.
func (l *Lease) Strides() []int64 {
	switch {
	case l == nil || l.g == nil:
		return nil
	case !l.HasBytes():
		return make([]int64, l.g.slot)
	case l.g.view == nil:
		return []int64{l.g.replica.st.buf.Elem}
	case l.g.seating() != nil:
		return []int64{l.g.seating().width}
	}
	strides := make([]int64, len(l.g.view.dims))
	for i := range strides {
		strides[i] = l.g.stride(i)
	}
	return strides
}

// Arg returns the lease as a kernel's argument.
func (l *Lease) Arg() device.Arg {
	if l.Mem() == nil {
		return device.Arg{}
	}
	g := l.g
	skew := g.offset & (g.mem.Info.Align - 1)
	arg := device.Arg{Mem: l.Mem(), Offset: g.offset - skew, Size: skew + l.Size(), ReadOnly: l.mode == gate.Read}
	if used := g.used(); skew != 0 || used.Size() < g.size() {
		arg.Used = used.Shift(skew)
	}
	return arg
}

// HostBytes returns the bytes from the lowest to the highest, or nil unless they are on the host.
func (l *Lease) HostBytes() []byte {
	if !l.HasBytes() || !l.g.mem.IsHost() {
		return nil
	}
	return l.g.replica.HostBytes()[l.g.offset:][:l.g.size():l.g.size()]
}

// Events returns what has to end before the bytes are used.
func (l *Lease) Events() []device.Event {
	if l == nil || l.u == nil {
		return nil
	}
	return slices.Clip(l.u.Ready)
}

// Leave ends l and reports true, unless its end has work to do. Then End has to follow.
func (l *Lease) Leave() bool {
	if l == nil || l.g == nil {
		return true
	}
	if l.u != nil {
		return false
	}
	g := l.g
	l.g = nil
	if g.replica != nil && g.gate.Leave(l.mode) {
		g.leftWatched()
	}
	return true
}

// End takes l from its user. Unless it returns nil, the lease still counts, until its record is
// given to State.EndLease or to the steps of a supervised lease.
func (l *Lease) End(how Ending, done device.Event) *Record {
	changesNothing := how == Commit || how == Cancel // the bytes of a hit are valid in its replica alone already
	if !l.HasBytes() || l.u == nil && done == nil && (l.mode == gate.Read || changesNothing) {
		l.Leave()
		return nil
	}
	u := l.needRecord()
	u.ending, u.Done = how, done
	if how == Cancel {
		u.cancelled.Store(true)
	}
	l.g, l.u = nil, nil
	return u
}

// Blame gives a write lease further events to blame: if one of them fails and the lease's command
// is skipped, nothing is lost.
func (l *Lease) Blame(events []device.Event) {
	if len(events) > 0 && l.Writes() {
		l.needRecord().Blamed = events
	}
}

// Fail makes an Abort of l an accident, which Flush and teardowns report.
func (l *Lease) Fail(cause error) {
	if l.Writes() {
		l.needRecord().loss = writeFailure(cause)
	}
}

// needRecord returns l's record, and makes one if l has none, as after a hit. The bytes of
// a hit are valid, so its write can be recorded as a ReadWrite.
func (l *Lease) needRecord() *Record {
	u := l.u
	if u == nil {
		u = &Record{g: l.g, mode: Reads}
		if l.mode == gate.Write {
			u.mode |= Writes
		}
		l.u = u
	}
	return u
}

// ByRank returns a large set's leases in the order of their bytes, if it missed. Ending them in that
// order finds the buffer's indexes in the processor's cache.
func ByRank(ls []*Lease) []*Lease {
	if !slices.ContainsFunc(ls[:LargeSet], func(l *Lease) bool { return l != nil && l.u != nil }) {
		return ls
	}
	sorted := make([]*Lease, len(ls))
	for _, l := range ls {
		if l != nil && l.u != nil && int(l.u.rank) < len(ls) && sorted[l.u.rank] == nil {
			sorted[l.u.rank] = l
		} else {
			sorted = append(sorted, l)
		}
	}
	return sorted
}
