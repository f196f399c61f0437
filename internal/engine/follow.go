package engine

import (
	"context"
	"errors"
	"math"
	"slices"

	"github.com/residency/residency/internal/engine/coherence"
	"github.com/residency/residency/internal/engine/fault"
	"github.com/residency/residency/region"
)

// A call that gives or changes a buffer's contents first follows the tasks that runtimes have
// queued. Otherwise it would answer with bytes from before those tasks, or they would overwrite
// what it did. A buffer counts its queued uses, so a call on one with none asks nobody.

// A Scheduler is a queue of tasks.
type Scheduler interface {
	// Follow waits for the tasks that were submitted before it and that conflict with c. Unless
	// it returns an error, the caller owes Place.End a call.
	Follow(ctx context.Context, c Call) (Place, error)
}

// A Call is what a call of the tracker is about to do.
type Call struct {
	Uses []Use
	On   *Memory // where it reads them, unless that is the host or several memories
	All  bool    // it follows every task, and Uses is empty
	Try  bool    // it gives tracker.ErrBusy instead of waiting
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

// A Place is where a call stands among the tasks.
type Place struct {
	// End lets later tasks that conflict go on. It is told whether the call got its bytes, and
	// is nil if nothing depends on that.
	End func(granted bool)
	// Unwritten tells a call that saves of the bytes which failed tasks never wrote.
	Unwritten error
}

// Schedule makes the tracker's calls follow the tasks of s, until stop is called.
func (t *Tracker) Schedule(s Scheduler) (stop func()) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.schedulers = append(slices.Clip(t.schedulers), s)
	return func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.schedulers = slices.DeleteFunc(slices.Clone(t.schedulers), func(o Scheduler) bool { return o == s })
	}
}

// places are a call's place in every scheduler.
type places struct {
	ends      []func(granted bool)
	unwritten error
}

// end lets later tasks go on. Leases that the call has taken keep them waiting from then on.
func (p places) end(granted bool) {
	for _, end := range p.ends {
		end(granted)
	}
}

// follow waits for the tasks that conflict with accesses, which were given to m, or to the tracker
// if m is nil.
func (t *Tracker) follow(ctx context.Context, m *Memory, as []Access, saves bool) (places, error) {
	c := Call{On: m, Saves: saves}
	for _, a := range as {
		var target coherence.Target
		if err := t.resolve(m, a, &target); err != nil {
			return places{}, err
		}
		use := Use{Buffer: a.Buffer().ID, Bytes: NoBytes}
		if !target.Shape.Empty() {
			use.Bytes, use.Reads, use.Writes = target.Shape, a.Has(coherence.Reads), a.Has(coherence.Writes)
		}
		c.Uses, c.Try = append(c.Uses, use), c.Try || a.Has(coherence.Try)
	}
	return t.followCall(ctx, c)
}

func (t *Tracker) followCall(ctx context.Context, c Call) (all places, _ error) {
	if err := fault.CheckContext(ctx); err != nil {
		return all, err
	}
	t.mu.Lock()
	schedulers := t.schedulers
	t.mu.Unlock()
	for _, s := range schedulers {
		place, err := s.Follow(ctx, c)
		if err != nil {
			all.end(false)
			return places{}, err
		}
		all.unwritten = errors.Join(all.unwritten, place.Unwritten)
		if place.End != nil {
			all.ends = append(all.ends, place.End)
		}
	}
	return all, nil
}
