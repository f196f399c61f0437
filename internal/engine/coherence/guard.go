package coherence

import (
	"context"

	"github.com/residency/residency/region"
)

// A Claim is the bytes of one lease. They are never empty.
type Claim struct {
	Bytes region.Shape
	Write bool
}

// A Guard extends a buffer's range locks to other processes that map its home.
// The tracker keeps the home current: it writes a result from elsewhere back before
// it unlocks.
//
// Methods are called from many goroutines. The tracker orders its own leases, so
// the claims of one guard never conflict with each other, though they may overlap
// in any modes.
type Guard interface {
	// TryLock takes c, or reports false if another process is in the way. It
	// does not wait.
	TryLock(c Claim) (bool, error)
	// Wait returns once TryLock of c is worth repeating, or with ctx's error.
	Wait(ctx context.Context, c Claim) error
	// Changes reports, once, each part of s that others have written or lost
	// since this guard last reported or wrote it. lost is nil for written bytes.
	// The first report of a part may be left out unless it is lost. s is locked.
	// It is called under a lock of the tracker, so it must not wait.
	Changes(s region.Shape, changed func(r region.Range, lost error))
	// Wrote says that s, which is locked for writing, is now current in the
	// home, or else lost. Without it, unlocking leaves the bytes as they were.
	Wrote(s region.Shape, lost bool)
	// Unlock ends one TryLock of c. It must not wait for another process.
	Unlock(c Claim)
	// End says that the buffer has ended, and that its bytes are no longer used.
	// It may be called more than once.
	End()
}
