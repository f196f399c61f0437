package share

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"unsafe"

	"github.com/residency/residency/internal/engine"

	"github.com/residency/residency/internal/shm"
	"github.com/residency/residency/tracker"
)

// Create makes a named buffer of n zero elements, and registers it with t. A name
// in use gives fs.ErrExist, unless Replace is set.
//
// Unregister closes the buffer for this process, as does closing t. That unmaps
// its bytes, so no slice of it may be used afterwards.
func Create[T any](ctx context.Context, t *tracker.Tracker, name string, n int, opts ...Option) (_ *tracker.Buffer[T], err error) {
	defer func() { err = explain("creating", name, err) }()
	c, path, err := locate(ctx, name, opts)
	if err != nil {
		return nil, err
	}
	l, err := layOut(c.kind, int64(reflect.TypeFor[T]().Size()), int64(n))
	if err != nil {
		return nil, err
	}
	// The name comes last, so that a failure replaces nothing.
	buf, g, err := draft[T](ctx, t, path, l, name, c)
	if err != nil {
		return nil, err
	}
	if err := g.publish(ctx, path, c.replace); err != nil {
		return nil, errors.Join(err, buf.Unregister(context.WithoutCancel(ctx)))
	}
	return buf, nil
}

// draft makes and registers a buffer, which still needs its name.
func draft[T any](ctx context.Context, t *tracker.Tracker, path shm.Path, l layout, name string, c config) (*tracker.Buffer[T], *guard, error) {
	if c.kind == shm.DeviceBuffer {
		h, err := newHolder(ctx, t, l, name, c)
		if err != nil {
			return nil, nil, err
		}
		return registerOnDevice[T](h, h.create(ctx, path, c.replace))
	}
	seg, err := path.Draft(ctx, l.Header, l.seatsAt)
	if err != nil {
		return nil, nil, err
	}
	return register[T](t, seg, l, name, c)
}

// Open registers with t the buffer that Create made under a name. T must have the
// size of the creator's element type. The buffer is closed like one from Create.
//
// Two opens in one process relate like two processes.
func Open[T any](ctx context.Context, t *tracker.Tracker, name string, opts ...Option) (_ *tracker.Buffer[T], err error) {
	defer func() { err = explain("opening", name, err) }()
	c, path, err := locate(ctx, name, opts)
	if err != nil {
		return nil, err
	}
	for {
		// The name of a buffer that went while this call waited for it may be another's by now.
		if buf, err := open[T](ctx, t, path, name, c); !errors.Is(err, shm.ErrGone) {
			return buf, err
		}
	}
}

func open[T any](ctx context.Context, t *tracker.Tracker, path shm.Path, name string, c config) (*tracker.Buffer[T], error) {
	seg, err := path.Open(ctx)
	if err != nil {
		return nil, err
	}
	l, err := layoutOf(seg.Header, c.kind, int64(reflect.TypeFor[T]().Size()))
	if err != nil {
		return nil, errors.Join(err, seg.Close())
	}
	if c.kind == shm.Buffer {
		buf, _, err := register[T](t, seg, l, name, c)
		return buf, err
	}
	h, err := newHolder(ctx, t, l, name, c)
	if err != nil {
		return nil, errors.Join(err, seg.Close())
	}
	buf, _, err := registerOnDevice[T](h, h.open(ctx, seg))
	return buf, err
}

// register closes seg if it fails.
func register[T any](t *tracker.Tracker, seg *shm.Segment, l layout, name string, c config) (*tracker.Buffer[T], *guard, error) {
	if t == nil {
		return nil, nil, errors.Join(errNilTracker, seg.Close())
	}
	g, err := newGuard(seg, l, inSegment{seg})
	if err != nil {
		return nil, nil, errors.Join(err, seg.Close())
	}
	xs := unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(seg.Bytes(dataAt, l.Elem*l.Count)))), l.Count)
	label, guarded := tracker.Label(name), tracker.BufferOption(engine.WithGuard(g))
	buf, err := tracker.Register(t, xs, slices.Concat([]tracker.BufferOption{label}, c.buffer, []tracker.BufferOption{guarded})...)
	if err != nil {
		g.End()
		return nil, nil, err
	}
	return buf, g, nil
}

var errNilTracker = fmt.Errorf("%w: a nil tracker", ErrInvalid)
