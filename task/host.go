package task

import (
	"errors"
	"fmt"
	"reflect"
	"runtime/debug"
	"slices"

	"github.com/residency/residency/internal/engine"

	"github.com/residency/residency/device"
	"github.com/residency/residency/tracker"
)

// This file runs a task's Host function.

// overwritesOnHost reports whether n has a Write on the host. Under its lease a device may
// evict those bytes with no write-back, so from then on n cannot be cancelled.
func (n *node) overwritesOnHost() bool {
	return n.way() == byFunction && slices.ContainsFunc(n.operands, func(op operand) bool { return op.buffer != plainSlices && !op.reads })
}

// checkStrides returns the error that a Stride of n would give when it runs, if that is on the
// host. There it would be too late, as overwritesOnHost explains.
func (n *node) checkStrides() error {
	for i := 0; n.way() == byFunction && i < len(n.args); i++ {
		a := &n.args[i]
		if a.kind == strideArg && !n.operands[n.operandOf(a.n)].shape.Empty() && int(a.dim) >= engine.Access(n.args[a.n].access).Dimensions() {
			return errorf(ErrInvalid, "argument %d has no dimension %d", a.n, a.dim)
		}
	}
	return nil
}

// runOnHost calls n's function under its leases, and ends them.
func (r *runner) runOnHost(n *node, leases tracker.Leases) error {
	c, err := n.hostCall(leases)
	if err != nil {
		leases.Cancel()
		return err
	}
	r.ran = true
	w := r.worker
	err = callSafely(func() error { return w.callWithinLimit(n, c) })
	switch {
	case err != nil:
		failLeases(leases, err)
		return err
	case n.has(copiedBackArg):
		return r.private.releaseAndCopyBack(n, leases)
	}
	leases.Release()
	return nil
}

func (n *node) hostCall(leases tracker.Leases) (*device.Call, error) {
	c := &device.Call{Offset: n.offset, Args: make([][]byte, len(n.args)), Types: make([]reflect.Kind, len(n.args))}
	for i := range n.global {
		c.Global[i], c.Local[i] = max(n.global[i], 1), max(n.local[i], 1)
	}
	if err := n.storeSlots(leases); err != nil {
		return nil, err
	}
	rest := leases
	for i := range n.args {
		switch arg, isOperand, err := n.valueOf(i, leases); {
		case err != nil:
			return nil, err
		case isOperand:
			c.Args[i], rest = (*engine.Lease)(rest[0]).HostBytes(), rest[1:]
		case arg.Value != nil:
			c.Args[i], c.Types[i] = aligned(arg.Value), arg.Type // other tasks may share the Arg
		}
	}
	return c, nil
}

var errGoexit = errors.New("the function ended its goroutine")

// callSafely turns a panic of f into an error. It uses a goroutine of its own, so that a
// call of runtime.Goexit, as by testing.T.Fatal, does not end a runner.
func callSafely(f func() error) error {
	result := make(chan error)
	go func() {
		err := errGoexit
		defer func() {
			if p := recover(); p != nil {
				cause, ok := p.(error)
				if !ok {
					cause = fmt.Errorf("%v", p)
				}
				err = fmt.Errorf("panic: %w\n%s", cause, debug.Stack())
			}
			result <- err
		}()
		err = f()
	}()
	return <-result
}
