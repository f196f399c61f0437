package task

import (
	"bytes"
	"errors"
	"fmt"
	"reflect"
	"slices"

	"github.com/residency/residency/device"
	"github.com/residency/residency/tracker"
)

// Sum is Reduce for addition: the kernel gets zeros, and adds to them.
func Sum[T device.Number](b *tracker.Buffer[T], lo, hi int) Arg {
	return Reduce(b, lo, hi, 0, func(total, part T) T { return total + part })
}

// Reduce passes a pointer to a partial result: hi-lo elements of the task's own, which
// start as identity. Once the kernel has succeeded, each element of b from lo up to hi
// becomes combine(that element, the task's). That happens on the host, and in the order
// of submission, so the result does not depend on where or when the kernels ran.
//
// Kernels that reduce into the same elements may run at once. To all other tasks, this
// is a ReadWrite of those elements.
func Reduce[T any](b *tracker.Buffer[T], lo, hi int, identity T, combine func(total, part T) T) Arg {
	a := Arg{kind: reduceArg, access: b.ReadWrite(lo, hi)}
	if typ := reflect.TypeFor[T](); !passable(typ) {
		return Arg{kind: badTypeArg, host: []byte(typ.String())}
	}
	if combine == nil {
		return a
	}
	a.reduction = &reduction{identity: bytesOf([]T{identity}), combine: func(totals, parts []byte) {
		c := &device.Call{Args: [][]byte{totals, parts}}
		into := device.Slice[T](c, 0)
		for i, part := range device.Slice[T](c, 1) {
			into[i] = combine(into[i], part)
		}
	}}
	return a
}

// A reduction is how one argument is combined. Each task has a copy of its own.
type reduction struct {
	identity []byte // of one element
	combine  func(totals, parts []byte)
	parts    []byte // set by the kernel's node, and then read by its combiner
}

// identities returns the contents of a partial result of that size, or nil for zeros.
func (r *reduction) identities(size int) []byte {
	if !slices.ContainsFunc(r.identity, func(b byte) bool { return b != 0 }) {
		return nil
	}
	return aligned(bytes.Repeat(r.identity, size/len(r.identity)))
}

// aligned returns a copy of b that any type may be read from.
func aligned(b []byte) []byte {
	words := alignedZeros(len(b))
	copy(words, b)
	return words
}

func alignedZeros(size int) []byte { return bytesOf(make([]uint64, (size+7)/8))[:size] }

// A task with a reduction is two nodes, which are partners and share its handle. The first
// runs the kernel. The second, the combiner, follows it and updates the results on the host.

// combinerOf returns the combiner for n, or nil if n has no reduction. It also gives those
// arguments their sizes.
func (rt *Runtime) combinerOf(n *node) (*node, error) {
	if !n.has(copiedBackArg) {
		return nil, nil
	}
	var t Task
	var reductions []*reduction
	for i := range n.args {
		a := &n.args[i]
		if a.kind != reduceArg {
			continue
		}
		d, err := rt.tracker.Host().Describe(a.access)
		if err != nil {
			return nil, fmt.Errorf("task: argument %d: %w", i, err)
		}
		own := *a.reduction
		a.n, a.reduction = d.Bytes.Size(), &own
		t.Args, reductions = append(t.Args, Data(a.access)), append(reductions, &own)
	}
	if reductions == nil {
		return nil, nil
	}
	c := newNode()
	t.Priority, t.Host = n.priority, func(call *device.Call) error {
		if c.partnerErr != nil {
			return partnerError{c.partnerErr}
		}
		for i, r := range reductions {
			r.combine(call.Args[i], r.parts)
		}
		return nil
	}
	if err := c.copyFrom(&t, rt.tracker); err != nil {
		return nil, err
	}
	c.kind, c.group = combineKind, n.group
	if err := rt.host().addPlacement(c); err != nil {
		return nil, err
	}
	c.place(&c.placements[0])
	return c, nil
}

// A partnerError is the failure of a kernel that ran. Its combiner fails with it, which
// loses the results as it would any other output.
type partnerError struct{ error }

// smallPartials is the size up to which Config.Limit alone bounds a task's partial results.
// Larger ones would fill the host (TestPartialResultsDoNotPileUpUnderAHostBudget).
const smallPartials = 4 << 10

// addWithCombinerLocked adds n and its combiner. Partial results lie outside the host's budget until
// they are combined, so under one, only about one for each queue may wait for that. Urgent tasks
// have as many places again, or one would follow every reduction that is queued.
func (rt *Runtime) addWithCombinerLocked(n, c *node, after []*Handle) {
	n.partner, c.partner, c.handle = c, n, n.handle
	size, partials := c.bytes(), &rt.partials[0]
	if rt.tasks > 0 && n.priority > rt.priorities.lowest {
		partials = &rt.partials[1]
	}
	if size <= smallPartials || engineOf(rt.tracker).Config().HostBudget == 0 {
		size = 0
	} else {
		partials.limitLocked(n, size*int64(rt.config.Queues*max(1, len(rt.devices()))-1))
	}
	rt.addLocked(n, after)
	c.followLocked(n, false)
	rt.addLocked(c, nil)
	partials.addLocked(c, size)
	n.handle.node = c
	rt.beginLocked(c) // it follows n, so it stays
	rt.beginLocked(n)
}

// failsWithLocked returns the partner of n, which has failed, if that is to fail now too.
func (n *node) failsWithLocked() *node {
	p := n.partner
	if p == nil || p.err != nil || p.phase >= started || n.ran {
		return nil
	}
	return p
}

// leavePartnerLocked leaves the handle of n, which is leaving the graph, to its combiner.
func (n *node) leavePartnerLocked(at instant) {
	c := n.partner
	c.partner, c.partnerErr = nil, n.err
	if c.err != nil {
		c.endHandleLocked(c.err, at)
	}
}

// withKernelErrLocked returns err, the result of a combiner, with any other failure of its kernel.
func (n *node) withKernelErrLocked(err error) error {
	if f := causeOf(n.partnerErr); f != nil && !errors.Is(err, f) {
		return errors.Join(err, n.partnerErr)
	}
	return err
}
