package task

import (
	"context"
	"errors"
	"fmt"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/check"
	"github.com/residency/residency/internal/native"
	"github.com/residency/residency/tracker"
)

// A Program is a set of kernels, in one form or more. A runtime builds it once for each
// device, in the first Submit whose task may run there, and keeps that until Close.
type Program struct {
	source    device.Source
	languages device.Language
}

// NewProgram returns a program, which any number of runtimes may use. The maps
// and slices of src must not change afterwards.
func NewProgram(src device.Source) *Program { return &Program{src, src.Languages()} }

// Kernel names a kernel of p. An unknown name surfaces at Submit.
func (p *Program) Kernel(name string) Kernel { return Kernel{p, name} }

// A Kernel is a name in a Program.
type Kernel struct {
	program *Program
	name    string
}

// isNativeOn reports whether w would run a native form of k.
func (k Kernel) isNativeOn(w *worker) bool {
	return k.program != nil && native.Form(&k.program.source, k.name, w.info.NativeAPI) != nil
}

// A build is a program on one device.
type build struct {
	done    chan struct{}
	program device.Program // these two are set before done is closed
	err     error
}

// A builtKernel is a kernel on one device. It is immutable.
type builtKernel struct {
	kernel device.Kernel
	args   int
	params []check.Param // nil unless the backend describes them
}

// admit returns an error if the kernel would misread n's arguments.
func (e *builtKernel) admit(n *node) error {
	if e.args >= 0 && e.args != len(n.args) {
		return errorf(ErrInvalid, "kernel %q takes %d arguments, not %d", n.kernel.name, e.args, len(n.args))
	}
	for i := range e.params {
		if err := e.params[i].Admit(n.kernel.name, i, n.args[i].given()); err != nil {
			return fmt.Errorf("task: %w", err)
		}
	}
	return nil
}

// builtLocked returns n's kernel on w, or nil unless it is there and takes n's arguments.
func (w *worker) builtLocked(n *node) *builtKernel {
	w.rt.assertLocked()
	if e := w.kernels[n.kernel]; e != nil && e.admit(n) == nil {
		return e
	}
	return nil
}

// buildEverywhereLocked finds n's kernel on every device that n may move to, building on
// them all at once. Otherwise the first device would take all the tasks, and with them all
// the data, while the others compile. It unlocks rt.mu while it waits, and fails only with ctx.
func (rt *Runtime) buildEverywhereLocked(ctx context.Context, n *node) error {
	rt.assertLocked()
	k := n.kernel
	for _, o := range n.placements {
		if w := o.worker; !w.sought[k] && w.builds[k.program] == nil {
			rt.startBuildLocked(w, k.program)
		}
	}
	for _, o := range n.placements {
		if o.worker.sought[k] {
			continue
		}
		if rt.closed {
			return errorf(ErrClosed, "runtime")
		}
		if _, err := rt.kernelLocked(ctx, o.worker, k); err != nil && ctx.Err() != nil {
			return err
		}
		o.worker.sought[k] = true // after any other error, tasks do not move there
	}
	n.timing.sought = len(n.placements)
	return nil
}

// kernelLocked finds k on w, building its program if need be. It unlocks rt.mu while
// it waits.
func (rt *Runtime) kernelLocked(ctx context.Context, w *worker, k Kernel) (*builtKernel, error) {
	rt.assertLocked()
	if e := w.kernels[k]; e != nil {
		return e, nil
	}
	b := w.builds[k.program]
	if b == nil {
		b = rt.startBuildLocked(w, k.program)
	}
	rt.goroutines.Add(1) // keeps Close from releasing the program
	rt.mu.Unlock()
	e, err := b.awaitKernel(ctx, k.name)
	rt.goroutines.Done()
	rt.mu.Lock()
	if err != nil {
		return nil, &kernelError{k.name, w.memory.String(), w.info.Name, err}
	}
	if w.kernels[k] == nil {
		w.kernels[k] = e
	}
	return w.kernels[k], nil
}

// startBuildLocked builds in the background, so that the build outlives the context of
// whoever asked first.
func (rt *Runtime) startBuildLocked(w *worker, p *Program) *build {
	rt.assertLocked()
	b := &build{done: make(chan struct{})}
	w.builds[p] = b
	rt.goroutines.Go(func() {
		defer close(b.done)
		b.program, b.err = w.device.Build(p.source)
		var compileErr *device.BuildError
		if b.err != nil && !errors.As(b.err, &compileErr) { // any other failure may pass, so the next task builds again
			rt.mu.Lock()
			delete(w.builds, p)
			rt.mu.Unlock()
		}
	})
	return b
}

func (b *build) awaitKernel(ctx context.Context, name string) (*builtKernel, error) {
	select {
	case <-b.done:
	case <-ctx.Done():
		return nil, &tracker.WaitError{For: "the program to be built", Err: ctx.Err()}
	}
	if b.err != nil {
		return nil, b.err
	}
	k, err := b.program.Kernel(name)
	if err != nil {
		return nil, err
	}
	e := &builtKernel{kernel: k, args: k.Info().Args}
	if d, ok := k.(check.Described); ok {
		e.params = d.Params()
	}
	return e, nil
}
