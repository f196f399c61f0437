package compress

import (
	"context"
	"errors"

	"github.com/residency/residency/tracker"
)

// Each memory has one scratch buffer, which every decoding task there writes and the task after it
// reads. The runtime orders these, so decoded rows cannot pile up. It still uploads for later tasks
// meanwhile, since it launches them behind the earlier ones.
//
// On a device the buffer is held. If it were only purgeable, it could be dropped between the submissions of the
// two tasks, and written back between their runs.

// replaceScratch gives m new scratch. It waits for the tasks that use the old, which might not fit
// beside both. It needs d's turn.
func (d *Decoder) replaceScratch(ctx context.Context, m *tracker.Memory, size int) error {
	if err := d.dropScratch(ctx, m); err != nil {
		return err
	}
	scratch, err := d.newScratch(ctx, m, size)
	if err == nil {
		d.scratch[m] = scratch
	}
	return err
}

func (d *Decoder) newScratch(ctx context.Context, m *tracker.Memory, size int) (*tracker.Buffer[byte], error) {
	label := tracker.Label("compress scratch")
	if m.Device() == nil { // the host has no holds, and keeps what is not purgeable
		return tracker.Allocate[byte](d.tracker, size, label)
	}
	scratch, err := tracker.Allocate[byte](d.tracker, size, label, tracker.Purgeable())
	if err != nil {
		return nil, err
	}
	if _, err := m.Hold(ctx, scratch.Write(0, size)); err != nil {
		return nil, errors.Join(err, scratch.Unregister(context.WithoutCancel(ctx)))
	}
	return scratch, nil
}

func (d *Decoder) dropScratch(ctx context.Context, m *tracker.Memory) error {
	scratch := d.scratch[m]
	err := giveUp(ctx, &scratch)
	if err == nil {
		delete(d.scratch, m)
	}
	return err
}

// giveUp ends *b, unless it is nil or has ended with its tracker, and sets it to nil. Without the
// Discard, Unregister would report the bytes that a failed task has lost, and take that task's error.
func giveUp(ctx context.Context, b **tracker.Buffer[byte]) error {
	if *b == nil {
		return nil
	}
	err := (*b).Discard(ctx, 0, (*b).Len())
	if err == nil {
		err = (*b).Unregister(ctx)
	}
	if err != nil && !errors.Is(err, tracker.ErrClosed) {
		return err
	}
	*b = nil
	return nil
}
