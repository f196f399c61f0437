package task

import (
	"context"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/engine"
	"github.com/residency/residency/internal/engine/coherence"
	"github.com/residency/residency/region"
	"github.com/residency/residency/tracker"
)

// This file has what tasks need of the engine beyond the tracker's exported API. The tracker's types
// are the engine's under other names, so a conversion reaches them.

func engineOf(t *tracker.Tracker) *engine.Tracker { return (*engine.Tracker)(t) }

// A chainQueue is a device.Queue that may launch several kernels faster than one by one.
type chainQueue interface {
	// LaunchChain queues as many of the launches as it chooses, from the first. The others
	// have no After, and each follows the one before. It appends an event for each that it
	// has queued, which may end only with the last. An error is that of the next launch.
	LaunchChain(events []device.Event, launches []device.Launch) ([]device.Event, error)
}

// countQueued adds n to the queued uses of a's buffer. The tracker's calls ask the runtimes only while
// that is not zero. The access itself follows no task from then on.
func countQueued(a *tracker.Access, n int32) {
	access := engine.Access(*a)
	access.Buffer().Queued.Add(n)
	if !access.Has(coherence.Scheduled) { // a runner may be reading it by the second call
		*a = tracker.Access(access.With(coherence.Scheduled))
	}
}

func makeReadWrite(a *tracker.Access) {
	*a = tracker.Access(engine.Access(*a).With(coherence.Reads | coherence.Writes))
}

// widen makes a name a plain range of its buffer, and reports whether a lease of that on m would move nothing.
func widen(m *tracker.Memory, a *tracker.Access, bytes region.Range) bool {
	wide := engine.Access(*a).Widened(bytes)
	*a = tracker.Access(wide)
	return (*engine.Memory)(m).InPlace(wide.Buffer(), bytes)
}

// resolve sets all to a write of the whole of a buffer, and returns the call that ends the buffer.
func resolve(t *tracker.Tracker, buf tracker.Ref, all *tracker.Access) (id uint64, _ region.Shape, unregister func(context.Context) error, _ error) {
	var ref engine.Ref
	switch buf := buf.(type) {
	case tracker.ID:
		ref = engine.Ref{ByID: true, ID: uint64(buf)}
	case interface {
		Read(lo, hi int) tracker.Access
	}: // a buffer of any element type
		ref.Buffer = engine.Access(buf.Read(0, 0)).Buffer()
	}
	b, err := engineOf(t).Registered(ref)
	if err != nil {
		return 0, region.Shape{}, nil, err
	}
	*all = tracker.Access(b.Whole(coherence.Writes | coherence.Scheduled))
	return b.ID, region.Contiguous(region.Range{Hi: b.Size()}), func(ctx context.Context) error { return engineOf(t).UnregisterNow(ctx, b) }, nil
}

func lostError(a tracker.Access, bytes region.Shape, cause error) error {
	return &tracker.LostError{Buffer: engine.Access(a).Buffer().String(), Range: bytes.Bounds(), Cause: cause}
}

// failLeases aborts leases, so that Flush and teardowns report the loss.
func failLeases(leases tracker.Leases, cause error) {
	for _, l := range leases {
		(*engine.Lease)(l).Fail(cause)
		l.Abort()
	}
}
