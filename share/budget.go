package share

import (
	"context"
	"errors"
	"fmt"

	"github.com/residency/residency/internal/engine"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/shm"
	"github.com/residency/residency/tracker"
)

// Attach attaches dev to t under a named budget, which it makes if nobody has.
// Together, the memories under one name never take more than bytes from their
// drivers. They all have to give the same figure.
//
// One that lacks room gets it from the others' cached blocks and idle replicas,
// or waits for their leases. Detach leaves the budget, as does closing t.
func Attach(ctx context.Context, t *tracker.Tracker, dev device.Device, name string, bytes int64, opts ...Option) (_ *tracker.Memory, err error) {
	defer func() { err = explain("joining the budget", name, err) }()
	c, path, err := locate(ctx, name, opts)
	switch {
	case err != nil:
		return nil, err
	case t == nil:
		return nil, errNilTracker
	case bytes <= 0 || bytes > maxBudget:
		return nil, fmt.Errorf("%w: a budget of %d B", ErrInvalid, bytes)
	}
	budget, err := joinBudget(ctx, path, bytes)
	if err != nil {
		return nil, err
	}
	m, err := t.Attach(dev, append(c.memory, tracker.MemoryOption(engine.WithBudget(budget)))...)
	if err != nil {
		budget.End()
		return nil, err
	}
	return m, nil
}

func joinBudget(ctx context.Context, path shm.Path, bytes int64) (*member, error) {
	h := shm.Header{Kind: shm.Budget, Size: page, Count: bytes}
	seg, err := path.Ensure(ctx, h)
	if err != nil {
		return nil, err
	}
	if err = expect(seg.Header, h); err == nil && seg.Count != bytes {
		err = fmt.Errorf("%w: it has %d B, not %d", ErrMismatch, seg.Count, bytes)
	}
	l := ledger{seg}
	if err == nil {
		err = seg.Sit(nil, l.clear)
	}
	if err != nil {
		return nil, errors.Join(err, seg.Close())
	}
	return newMember(l, path), nil
}
