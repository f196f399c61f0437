package engine

import (
	"context"
	"errors"
	"fmt"
	"math"

	"github.com/residency/residency/internal/box"
	"github.com/residency/residency/internal/engine/coherence"
	"github.com/residency/residency/internal/engine/event"
	"github.com/residency/residency/internal/engine/fault"
)

// This file has the calls on a buffer's contents that take no lease for the user.

// Flush is tracker.Buffer.Flush.
func Flush(ctx context.Context, b *Buffer) error {
	if b == nil {
		return errNilBuffer
	}
	t := trackerOf(b)
	var l [1]Lease
	unwritten, err := t.lockInOrder(ctx, b.Whole(coherence.Reads), &l)
	if err != nil || !l[0].HasBytes() {
		return err
	}
	defer EndLease(&l[0], coherence.Cancel, nil)
	t.checkLost()
	st := b.Used()
	if !b.Owned {
		err = saveAndSync(ctx, st, st.BringHome(st.All()))
	}
	return errors.Join(err, st.Accident(), unwritten)
}

// saveAndSync meets a need for the home of a buffer that has no writer, and syncs its file if it has one.
//
// The system may drop what a failed sync did not store. So those bytes no longer count as valid
// in the file: the next try writes them again if another memory has them, and otherwise they are lost.
func saveAndSync(ctx context.Context, st *coherence.State, n *coherence.Need) error {
	b := st.Buffer()
	if err := fetch(ctx, []*coherence.Need{n}, new(event.Stall)); err != nil || !b.OnDisk || b.ReadOnly {
		return err
	}
	err := st.Store().Sync()
	// The store tells a failure once, maybe to a racing call, and a read may have found damage too.
	// Either way the file lacks bytes that the need has just counted on.
	if damage := st.WithdrawDamaged(n); err == nil {
		err = damage
	}
	if err != nil {
		return fmt.Errorf("tracker: syncing buffer %q: %w", b, err)
	}
	return nil
}

// Discard is tracker.Buffer.Discard, for a write.
func Discard(ctx context.Context, a Access) error {
	b := a.Buffer()
	if b == nil {
		return errNilBuffer
	}
	var l [1]Lease
	if _, err := trackerOf(b).lockInOrder(ctx, a, &l); err != nil || !l[0].HasBytes() {
		return err
	}
	st, shape := b.Used(), l[0].Grant().Shape()
	free := st.FreePages
	if b.OnDisk {
		free = st.Store().Free
	}
	box.Each(shape, func(rows box.Box) bool {
		// A row at a time, since the bytes between rows are not ours. Narrow ones have no whole page.
		if rows.Rows == 1 || rows.Width >= b.Domain.Host.Info.Granularity {
			for run := range rows.Runs {
				free(run)
			}
		}
		return true
	})
	EndLease(&l[0], coherence.Discard, nil)
	for _, r := range st.EmptyReplicas(shape) {
		dropUnused(r)
	}
	return nil
}

// Where is tracker.Buffer.Where, in bytes.
func Where(a Access) ([]coherence.Extent, error) {
	if a.Buffer() == nil {
		return nil, errNilBuffer
	}
	t := trackerOf(a.Buffer())
	var target coherence.Target
	if err := t.resolve(t.host, a, &target); err != nil {
		return nil, err
	}
	t.checkLost()
	sweep(target.State, math.MaxInt)
	return target.State.Where(target.Shape), nil
}

// Describe is tracker.Memory.Describe.
func (m *Memory) Describe(a Access) (coherence.Description, error) {
	if err := m.Check(context.Background()); err != nil {
		return coherence.Description{}, err
	}
	if d, ok := a.DescribeHit(&m.mem); ok {
		return d, nil
	}
	var target coherence.Target
	if err := m.t.resolve(m, a, &target); err != nil {
		return coherence.Description{}, err
	}
	return target.Describe(), nil
}

// Hint is tracker.Memory.Hint.
func (m *Memory) Hint(a Access, next int64) error {
	if err := m.Check(context.Background()); err != nil {
		return err
	}
	if next < 0 {
		return fault.New(fault.ErrInvalid, "next use at %d", next)
	}
	var target coherence.Target
	err := m.t.resolve(m, a.Reading(), &target)
	if err == nil {
		target.Hint(next)
	}
	return err
}
