package engine

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"sync"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/disk"
	"github.com/residency/residency/internal/engine/coherence"
	"github.com/residency/residency/internal/engine/copier"
	"github.com/residency/residency/internal/engine/event"
	"github.com/residency/residency/internal/engine/fault"
	"github.com/residency/residency/internal/engine/room"
)

// fetch meets needs, whose slice it reuses. It notes in s whether it had to wait.
func fetch(ctx context.Context, needs []*coherence.Need, s *event.Stall) (err error) {
	for len(needs) > 0 && err == nil {
		var lacks []*coherence.Lack
		needs, lacks, err = meet(ctx, needs, s)
		if err == nil {
			err = supply(ctx, lacks)
		}
	}
	for _, n := range needs {
		n.Release()
	}
	return err
}

var spareBatches = sync.Pool{New: func() any { return new(coherence.Batch) }}

// meet plans and runs copies for needs, until none is left or some lack room.
func meet(ctx context.Context, needs []*coherence.Need, s *event.Stall) (left []*coherence.Need, lacks []*coherence.Lack, err error) {
	b := spareBatches.Get().(*coherence.Batch)
	for len(needs) > 0 && len(lacks) == 0 {
		needs, err = b.Plan(ctx, needs)
		lacks = b.Lacks
		switch {
		case len(b.Moves) > 0: // they have started, so they have to run even after an error
			s.BeginCopies()
			if failure := run(ctx, b.Moves); failure != nil {
				more, failure := afterCopies(b.Moves, failure)
				lacks, err = append(lacks, more...), cmp.Or(err, failure)
			} else if b.Met() {
				needs = nil
			}
		case err == nil && len(lacks) == 0 && b.Obstacle != nil:
			s.BeginCopies()
			err = await(ctx, b.Obstacle)
		}
		if err != nil { // the moves may still be under way
			return needs, lacks, err
		}
		b.Reset()
	}
	spareBatches.Put(b)
	return needs, lacks, err
}

// run makes the copies of moves, and waits for them while ctx lasts. The pieces that have begun
// cannot be interrupted, so a context that can end costs a goroutine.
func run(ctx context.Context, moves coherence.Moves) error {
	if ctx.Done() == nil || moves.Brief() {
		return issue(ctx, moves)
	}
	result := make(chan error, 1)
	trackerOf(moves.State().Buffer()).jobs.Go(func() { result <- issue(ctx, moves) })
	select {
	case err := <-result:
		return err
	case <-ctx.Done():
		return moves.State().WaitError("a copy", ctx.Err())
	}
}

// issue makes the copies of moves, and publishes those that succeed. It stops once ctx has ended.
// Whoever else needs the rest is waiting for the moves, and then plans its own.
func issue(ctx context.Context, moves coherence.Moves) error {
	direct, down, up := moves.Copies(make([]*copier.Copy, 0, 4))
	err := copier.Run(ctx, direct)
	if err == nil && down != nil {
		err = copier.Relay(ctx, down, up)
	}
	moves.Publish()
	if err != nil && fault.CutShort(ctx, err) {
		return moves.State().WaitError("a copy", ctx.Err())
	}
	return err
}

// afterCopies takes the error of moves, and returns nil if a new plan is worth trying: a device has
// turned out to be lost, or a file to be damaged, or a driver that allocates at first use lacks room.
func afterCopies(moves coherence.Moves, err error) ([]*coherence.Lack, error) {
	if _, cutShort := fault.As[*fault.WaitError](err); cutShort {
		return nil, err
	}
	again, memories := disk.IsDamage(err), moves.Memories() // Publish has withdrawn damaged bytes
	var full *coherence.Memory
	for _, m := range slices.SortedFunc(maps.Keys(memories), coherence.BySerial) {
		again = m.CheckLost() || again
		if memories[m] && m.IsDevice() && errors.Is(err, device.ErrOutOfMemory) {
			full = cmp.Or(full, m)
		}
	}
	switch {
	case again:
		return nil, nil
	case full != nil:
		return []*coherence.Lack{{Memory: full, Cause: err, Demand: room.Demand{For: room.ForDriver, Reach: room.CleanVictim}}}, nil
	}
	return nil, err
}
