package task

import (
	"context"
	"fmt"
	"reflect"
	"slices"

	"github.com/residency/residency/internal/engine"

	"github.com/residency/residency/device"
	"github.com/residency/residency/tracker"
)

// This file has the tasks that need no code of the user's.

// Copy returns a task that copies the bytes of src, a Read, to dst, a Write. Both are
// plain ranges of the same number of bytes, and they do not overlap. It runs on the device, or the
// host, where it moves the fewest bytes, given where the next task or acquire reads dst. Set After,
// On, Kinds and Priority as for any task.
func Copy(dst, src tracker.Access) Task {
	return Task{Args: []Arg{{kind: dataArg, access: dst.Unaligned(), builtIn: copyKind}, Data(src.Unaligned())}}
}

// Fill returns a task that sets the elements of b from lo up to hi to value. It is placed as a Copy
// is, and moves nothing.
func Fill[T any](b *tracker.Buffer[T], lo, hi int, value T) Task {
	dst := Arg{kind: dataArg, access: b.Write(lo, hi).Unaligned(), builtIn: fillKind}
	if passable(reflect.TypeFor[T]()) { // or else there is no such buffer
		dst.host = bytesOf([]T{value})
	}
	return Task{Args: []Arg{dst}}
}

// Discard returns a task that gives up the bytes of a, a Write, as tracker.Buffer.Discard
// does. They are never written back, and give tracker.ErrLost until they are rewritten.
func Discard(a tracker.Access) Task {
	return Task{Args: []Arg{{kind: dataArg, access: a, builtIn: discardKind}}}
}

// Unregister submits a task that unregisters buf, once every earlier task that uses it has
// ended, in success or failure. The task's error is that of tracker.Buffer.Unregister,
// except that a buffer from Allocate is discarded first, so its lost bytes are no error.
// Later tasks that use buf fail with ErrClosed.
//
// It is for cleaning up, so it does not wait at Config.Limit, and works after ctx has ended.
// The task is in no Group, so its error goes to the handle and to Wait.
func (rt *Runtime) Unregister(ctx context.Context, buf tracker.Ref) (*Handle, error) {
	if err := rt.check(ctx); err != nil {
		return nil, err
	}
	all := Arg{kind: dataArg, last: true}
	id, bytes, unregister, err := resolve(rt.tracker, buf, &all.access)
	if err != nil {
		return nil, fmt.Errorf("task: %w", err)
	}
	return rt.submit(context.WithoutCancel(ctx), &Task{}, func(n *node) {
		n.kind, n.call, n.traits, n.args = unregisterKind, unregister, lastArg, append(n.args, all)
		n.operands = append(n.operands, operand{use: use{Task: n}, buffer: id, shape: bytes, writes: true, noLease: true})
	})
}

// adoptBuiltIn checks a task from Copy, Fill or Discard, and makes n do its work.
func (n *node) adoptBuiltIn(t *Task, tr *tracker.Tracker) error {
	kind := t.Args[0].builtIn
	intact := kind == copyKind && len(t.Args) == 2 || kind != copyKind && len(t.Args) == 1
	if !intact || n.kind != fetchKind || n.has(lastArg) {
		return errorf(ErrInvalid, "the kernel or the arguments of a Copy, Fill or Discard were changed")
	}
	n.kind = kind
	var ds [2]tracker.Description
	for i, a := range t.Args {
		d, err := tr.Host().Describe(a.access.On(nil))
		if err != nil {
			return fmt.Errorf("task: argument %d: %w", i, err)
		}
		ds[i] = d
	}
	switch dst, src := &ds[0], &ds[1]; {
	case !dst.Writes || src.Writes:
		return errorf(ErrInvalid, "a Copy or Discard takes a Write, and a Copy then a Read")
	case kind == fillKind:
		value := t.Args[0].host
		n.function = func(c *device.Call) error {
			for done := copy(c.Args[0], value); done < len(c.Args[0]); {
				done += copy(c.Args[0][done:], c.Args[0][:done])
			}
			return nil
		}
	case kind == discardKind:
		access := t.Args[0].access
		n.call = func(ctx context.Context) error { return engine.DiscardNow(ctx, engine.Access(access)) }
	case !engine.Access(t.Args[0].access).Ascending() || !engine.Access(t.Args[1].access).Ascending():
		return errorf(tracker.ErrRange, "a copy of a view or of rows with gaps, or with elements that are not in ascending order")
	case dst.Bytes.Size() != src.Bytes.Size():
		return errorf(tracker.ErrRange, "a copy of bytes %v to bytes %v", src.Bytes, dst.Bytes)
	case dst.Buffer == src.Buffer && dst.Bytes.Overlaps(src.Bytes):
		return errorf(tracker.ErrOverlap, "a copy of bytes %v to bytes %v of the same buffer", src.Bytes, dst.Bytes)
	default:
		n.function = func(c *device.Call) error {
			copy(c.Args[0], c.Args[1])
			return nil
		}
	}
	return nil
}

// Fetch submits a task that brings the host's copy of some reads up to date, once
// the tasks that write them have run.
func (rt *Runtime) Fetch(ctx context.Context, as ...tracker.Access) (*Handle, error) {
	if err := rt.check(ctx); err != nil {
		return nil, err
	}
	return rt.Submit(ctx, Task{Args: dataArgs(as), On: []*tracker.Memory{rt.host().memory}})
}

// Prefetch submits tasks that bring some reads to as many different devices as
// copies says, and returns one handle for them all. The policy picks the devices.
// After an error, some of the copies may still be made.
func (rt *Runtime) Prefetch(ctx context.Context, copies int, as ...tracker.Access) (*Handle, error) {
	if err := rt.check(ctx); err != nil {
		return nil, err
	}
	if copies < 1 {
		return nil, errorf(ErrInvalid, "%d copies", copies)
	}
	if copies > len(rt.devices()) {
		return nil, errorf(ErrNoDevice, "%d copies on %d devices", copies, len(rt.devices()))
	}
	t := Task{Args: dataArgs(as)}
	for _, w := range rt.devices() {
		t.On = append(t.On, w.memory)
	}
	for i, a := range as {
		d, err := rt.host().memory.Describe(a)
		if err == nil && d.Writes && copies > 1 {
			err = fmt.Errorf("a write leaves one copy: %w", ErrInvalid)
		}
		if err != nil {
			return nil, fmt.Errorf("task: argument %d: %w", i, err)
		}
	}
	var all []*Handle
	for range copies {
		h, err := rt.submit(ctx, &t, func(n *node) { n.siblings = &all })
		if err != nil || copies == 1 {
			return h, err
		}
	}
	return rt.Submit(ctx, Task{After: all})
}

// siblingOnLocked reports whether another copy of n's Prefetch is placed on w.
func (n *node) siblingOnLocked(w *worker) bool {
	return n.siblings != nil && slices.ContainsFunc(*n.siblings, func(h *Handle) bool { return h != n.handle && h.worker.Load() == w })
}

func dataArgs(as []tracker.Access) []Arg {
	args := make([]Arg, len(as))
	for i, a := range as {
		args[i] = Data(a)
	}
	return args
}
