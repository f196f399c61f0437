package task

import (
	"context"
	"fmt"
	"slices"

	"github.com/residency/residency/internal/engine"

	"github.com/residency/residency/device"
	"github.com/residency/residency/tracker"
)

// This file has the tasks that need no code of the user's.

// Copy returns a task that copies the bytes of src, a Read, to dst, a Write. Both are
// plain ranges of the same number of bytes, and they do not overlap. The copy is made on
// a device, or on the host if no device has any of src or room for both. Set After, On,
// Kinds and Priority as for any task.
func Copy(dst, src tracker.Access) Task {
	return Task{Args: []Arg{{kind: dataArg, access: dst.Unaligned(), builtIn: copyKind}, Data(src.Unaligned())}}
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

// adoptBuiltIn checks a task from Copy or Discard, and makes n do its work.
func (n *node) adoptBuiltIn(t *Task, tr *tracker.Tracker) error {
	kind := t.Args[0].builtIn
	intact := kind == copyKind && len(t.Args) == 2 || kind == discardKind && len(t.Args) == 1
	if !intact || n.kind != fetchKind || n.has(lastArg) {
		return errorf(ErrInvalid, "the kernel or the arguments of a Copy or Discard were changed")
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
	case kind == discardKind:
		access := t.Args[0].access
		n.call = func(ctx context.Context) error { return engine.DiscardNow(ctx, engine.Access(access)) }
	case !engine.Access(t.Args[0].access).Ascending() || !engine.Access(t.Args[1].access).Ascending():
		return errorf(tracker.ErrRange, "a copy of a view that has gaps, or whose elements are not in ascending order")
	case dst.Bytes.Size() != src.Bytes.Size():
		return errorf(tracker.ErrRange, "a copy of bytes %v to bytes %v", src.Bytes, dst.Bytes)
	case dst.Buffer == src.Buffer && dst.Bytes.Overlaps(src.Bytes):
		return errorf(tracker.ErrOverlap, "a copy of bytes %v to bytes %v of the same buffer", src.Bytes, dst.Bytes)
	}
	return nil
}

// chooseSideOfCopyLocked leaves a Copy either its placements on devices, or that on the host.
func (rt *Runtime) chooseSideOfCopyLocked(n *node) {
	last := len(n.placements) - 1
	if n.placements[last].worker.device != nil {
		return
	}
	const src = 1
	onDevice := func(o placement) bool { return n.resident[o.resident+src] > 0 }
	producer := rt.producerLocked(&n.operands[src])
	if last > 0 && (producer != nil && producer.worker.device != nil || producer == nil && slices.ContainsFunc(n.placements[:last], onDevice)) {
		n.placements = n.placements[:last]
		return
	}
	n.placements = slices.Delete(n.placements, 0, last)
	n.kind, n.function = hostCopyKind, func(c *device.Call) error {
		copy(c.Args[0], c.Args[src])
		return nil
	}
}

func enqueueCopy(q device.Queue, leases tracker.Leases, after []device.Event) (device.Event, error) {
	dst, src := leases[0], leases[1]
	if dst.Size() == 0 {
		return q.Mark(device.Mark{After: after})
	}
	return q.Copy(device.Copy{
		Dst: device.Place{Mem: dst.Mem(), Offset: dst.Offset()}, Src: device.Place{Mem: src.Mem(), Offset: src.Offset()},
		Width: dst.Size(), After: after,
	})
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
