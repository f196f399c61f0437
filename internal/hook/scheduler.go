package hook

import (
	"context"
	"math"

	"github.com/residency/residency/region"
)

// A Scheduler is a queue of tasks, which the tracker's own calls have to follow.
type Scheduler interface {
	// TakeTurn waits for the tasks that were submitted before it and that conflict with c. Unless
	// it returns an error, the caller owes Turn.End a call.
	TakeTurn(ctx context.Context, c Call) (Turn, error)
}

// A Call is what a call of the tracker is about to do.
type Call struct {
	Uses []Use
	All  bool // it follows every task, and Uses is empty
	Try  bool // it gives tracker.ErrBusy instead of waiting
	// Saves is set for a Flush, Unregister or Close. Those go on although a task has failed to
	// write some of their bytes, to save the others.
	Saves bool
}

// A Use is some bytes of a buffer, or NoBytes.
type Use struct {
	Buffer        uint64
	Bytes         region.Shape
	Reads, Writes bool
}

// NoBytes stands for every empty range of a buffer, as a read. It lies past the end of any buffer,
// so only what ends or evicts the whole buffer conflicts with it.
var NoBytes = region.Contiguous(region.Range{Lo: 1 << 62, Hi: 1<<62 + 1})

// Whole contains every byte of any buffer, and NoBytes.
var Whole = region.Contiguous(region.Range{Hi: math.MaxInt64})

// A Turn is a call's place among the tasks.
type Turn struct {
	// End lets later tasks that conflict go on. It is told whether the call got its bytes, and
	// is nil if nothing depends on that.
	End func(granted bool)
	// Unwritten tells a call that saves of the bytes which failed tasks never wrote.
	Unwritten error
}
