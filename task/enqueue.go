package task

import (
	"bytes"
	"context"
	"fmt"
	"reflect"
	"slices"

	"github.com/residency/residency/internal/certain"
	"github.com/residency/residency/internal/engine/event"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/recycle"
	"github.com/residency/residency/tracker"
)

// This file turns a flight into commands on a device's queue.

// enqueue puts the commands of r's flight on its queue. It returns an error only if it queued none.
func (r *runner) enqueue(leases tracker.Leases) error {
	f := r.flight
	if r.worker.rt.debugging {
		f.nameLeases(leases)
	}
	after := r.listEvents(leases)
	var ev device.Event
	var err error
	switch n := f.nodes[0]; {
	case n.kind == kernelKind:
		return r.enqueueKernels(leases, after)
	case leases[0].Size() == 0:
		ev, err = f.queue.native.Mark(device.Mark{After: after})
	case n.kind == copyKind:
		ev, err = f.queue.native.Copy(device.Copy{Dst: placeOf(leases[0], 0), Src: placeOf(leases[1], 0), Width: leases[0].Size(), After: after})
	default:
		ev, err = f.enqueueFill(leases[0], n.args[0].host, after)
	}
	if err == nil {
		f.events = append(f.events, ev)
	}
	return err
}

func placeOf(l *tracker.Lease, offset int64) device.Place {
	return device.Place{Mem: l.Mem(), Offset: l.Offset() + offset}
}

// enqueueFill returns the last event of a Fill. A device fills with one byte, so any other value is
// set once, byte by byte, and then doubled by copies.
func (f *flight) enqueueFill(dst *tracker.Lease, value []byte, after []device.Event) (device.Event, error) {
	var last device.Event
	var err error
	q := f.queue.native
	if bytes.Count(value, value[:1]) == len(value) {
		return q.Fill(device.Fill{Mem: dst.Mem(), Offset: dst.Offset(), Size: dst.Size(), Value: value[0], After: after})
	}
	var step int64
	for done := int64(0); done < dst.Size(); done += step {
		var ev device.Event
		if rest := value[min(done, int64(len(value))):]; len(rest) > 0 {
			for step = 1; step < int64(len(rest)) && rest[step] == rest[0]; {
				step++
			}
			ev, err = q.Fill(device.Fill{Mem: dst.Mem(), Offset: dst.Offset() + done, Size: step, Value: rest[0], After: after})
		} else {
			step = min(done, dst.Size()-done)
			ev, err = q.Copy(device.Copy{Dst: placeOf(dst, done), Src: placeOf(dst, 0), Width: step, After: after})
		}
		switch {
		case err != nil && last == nil:
			return nil, err
		case err != nil: // some bytes will change, so the task has to run and fail
			failure := event.NewJob(certain.All(last))
			f.queue.worker.rt.goroutines.Go(func() {
				_ = last.Wait(context.Background()) // err says more
				failure.End(event.Stall{}, err)
			})
			return failure, nil
		case last == nil:
			f.lead = ev
		}
		last, after = ev, []device.Event{ev}
	}
	return last, nil
}

// listEvents returns the events that the first command of r's flight follows.
func (r *runner) listEvents(leases tracker.Leases) []device.Event {
	f := r.flight
	predecessors := len(r.after)
	var previous []device.Event
	for i, lease := range leases {
		f.bytes += lease.Size()
		events := lease.Events()
		if len(events) == 0 {
			continue
		}
		if len(previous) != len(events) || &previous[0] != &events[0] { // leases that overlap share theirs
			r.after, previous = append(r.after, events...), events
		}
		if i < len(r.lacking) && r.lacking[i] {
			f.fetches = append(f.fetches, events...)
		}
	}
	// Many leases may have the same event.All. A call for each lease would list its members again each time.
	r.after = event.AppendFlat(r.after[:predecessors], r.after[predecessors:])
	if len(f.fetches) > 0 || engineOf(r.worker.rt.tracker).Observers().Any() {
		f.follows = slices.Clone(r.after[:predecessors])
	}
	for i, ev := range r.after {
		if end, ok := ev.(*shareEnd); ok {
			r.after[i] = end.last() // which the device can wait for
		}
	}
	f.waits = len(r.after) > 0
	return withoutRepeats(r.after)
}

// withoutRepeats keeps the first of equal events. Each lease of a batch may list the same ones, and
// each that stays costs a call of the driver.
func withoutRepeats(events []device.Event) []device.Event {
	listed := map[device.Event]bool{}
	return slices.DeleteFunc(events, func(ev device.Event) bool {
		if !reflect.ValueOf(ev).Comparable() { // a user's, from ReleaseAfter; as a key it would end the process
			return false
		}
		repeats := listed[ev]
		listed[ev] = true
		return repeats
	})
}

func (r *runner) enqueueKernels(leases tracker.Leases, after []device.Event) error {
	f := r.flight
	defer func() { r.launches, r.args = recycle.Emptied(r.launches), recycle.Emptied(r.args) }()
	err := r.listLaunches(leases)
	if err != nil {
		return err
	}
	r.launches[0].After, f.events = after, slices.Grow(f.events, len(f.nodes))
	if q, ok := f.queue.native.(chainQueue); ok && len(r.launches) > 1 {
		f.events, err = q.LaunchChain(f.events, r.launches)
	}
	for i := len(f.events); i < len(r.launches) && err == nil; i++ {
		if i > 0 {
			r.launches[i].After = f.events[i-1:] // so that it is skipped if that one fails
		}
		var ev device.Event
		ev, err = f.queue.native.Launch(r.launches[i])
		if err == nil {
			f.events = append(f.events, ev)
		}
	}
	if len(f.events) == 0 {
		return err
	}
	f.refusal = err
	return nil
}

// listLaunches describes the launch of each task of r's flight, less its After.
func (r *runner) listLaunches(leases tracker.Leases) error {
	operand := 0 // among those of all the tasks
	for _, n := range r.flight.nodes {
		first := len(r.args)
		for i := range n.args {
			arg, isOperand, err := n.valueOf(i, leases)
			if err != nil {
				return err
			}
			if isOperand {
				arg = r.flight.arg(operand, leases)
				operand++
			}
			r.args = append(r.args, arg)
		}
		r.launches = append(r.launches, device.Launch{Kernel: n.builtOn(r.worker).kernel, Global: n.global, Local: n.local, Offset: n.offset, Args: r.args[first:]})
	}
	return nil
}

// valueOf returns what n's kernel or function gets for an argument, unless that is an operand.
func (n *node) valueOf(i int, leases tracker.Leases) (arg device.Arg, isOperand bool, err error) {
	switch a := &n.args[i]; a.kind {
	case emptyArg: // a null pointer
	case valueArg:
		arg.Value, arg.Type = a.host, a.given().Type
	case localArg:
		arg.Local = a.n
	case originArg, strideArg:
		v, err := n.layout(a, leases)
		return device.Value(v), false, err
	default:
		isOperand = true
	}
	return arg, isOperand, nil
}

// layout returns the value of a Stride or an Origin of n.
func (n *node) layout(a *Arg, leases tracker.Leases) (int64, error) {
	lease := leases[n.operandOf(a.n)]
	if a.kind == originArg {
		if lease.Mem() == nil { // on the host, the pointer is to the lowest byte
			return lease.Origin(), nil
		}
		return lease.Offset() - lease.Arg().Offset + lease.Origin(), nil
	}
	switch strides := lease.Strides(); {
	case int(a.dim) < len(strides):
		return strides[a.dim], nil
	case strides != nil: // an empty lease has no layout
		return 0, fmt.Errorf("argument %d has no dimension %d: %w", a.n, a.dim, ErrInvalid)
	}
	return 0, nil
}
