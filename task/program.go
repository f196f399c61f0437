package task

import (
	"context"
	"errors"
	"fmt"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/check"
	"github.com/residency/residency/internal/native"
	"github.com/residency/residency/task/internal/estimate"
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

// A knownKernel is what a runtime knows of a Kernel. Runtime.mu guards it.
type knownKernel struct {
	Kernel
	timings estimate.Kernel
	on      []kernelOnWorker
}

type kernelOnWorker struct {
	built  *builtKernel // set once, so the runner of a task that is placed there reads it freely
	sought bool         // it was looked for because a task could move there
}

// A kernelTable has the kernels that tasks have named. Runtime.mu guards it.
type kernelTable struct {
	all  map[Kernel]*knownKernel
	last *knownKernel // comparing a name is several times faster than hashing it
}

func (t *kernelTable) findLocked(k Kernel, workers int) *knownKernel {
	if t.last == nil {
		t.all = map[Kernel]*knownKernel{}
	} else if t.last.Kernel == k {
		return t.last
	}
	if t.all[k] == nil {
		t.all[k] = &knownKernel{Kernel: k, on: make([]kernelOnWorker, workers)}
	}
	t.last = t.all[k]
	return t.last
}

// builtOn returns n's kernel on w, or nil if it has not been found there.
func (n *node) builtOn(w *worker) *builtKernel { return n.known.on[w.index].built }

// canRunOnLocked reports whether n's kernel is built on w, and takes n's arguments there.
func (n *node) canRunOnLocked(w *worker) bool {
	return n.builtOn(w) != nil && n.builtOn(w).admit(n) == nil
}

// needsBuildLocked reports whether awaitBuilds has anything to do.
func (n *node) needsBuildLocked() bool {
	if n.kind != kernelKind {
		return false
	}
	for i := 0; n.mobility != pinned && i < len(n.placements); i++ {
		if !n.known.on[n.placements[i].worker.index].sought {
			return true
		}
	}
	return n.builtOn(n.worker) == nil
}

// awaitBuilds finds n's kernel on its worker, and on every device that n may move to. It builds on
// them all at once. Otherwise the first device would take all the tasks, and with them all the
// data, while the others compile.
func (n *node) awaitBuilds(ctx context.Context) error {
	rt := n.worker.rt
	var unsought []*worker
	rt.mu.Lock()
	for _, o := range n.placements {
		if n.mobility != pinned && !n.known.on[o.worker.index].sought && !rt.closed {
			o.worker.buildLocked(n.kernel.program)
			unsought = append(unsought, o.worker)
		}
	}
	rt.mu.Unlock()
	for _, w := range unsought {
		if err := w.findKernel(ctx, n.known); err != nil && ctx.Err() != nil {
			return err
		}
		rt.mu.Lock()
		n.known.on[w.index].sought = true // after any other error, tasks do not move there
		rt.mu.Unlock()
	}
	return n.worker.findKernel(ctx, n.known)
}

// findKernel finds k on w, and builds its program if need be.
func (w *worker) findKernel(ctx context.Context, k *knownKernel) error {
	rt, here := w.rt, &k.on[w.index]
	rt.mu.Lock()
	defer rt.mu.Unlock()
	switch {
	case here.built != nil:
		return nil
	case rt.closed:
		return errorf(ErrClosed, "runtime")
	}
	b := w.buildLocked(k.program)
	rt.goroutines.Add(1) // keeps Close from releasing the program
	rt.mu.Unlock()
	built, err := b.awaitKernel(ctx, k.name)
	rt.goroutines.Done()
	rt.mu.Lock()
	if err != nil {
		return &kernelError{k.name, w.memory.String(), w.info.Name, err}
	}
	if here.built == nil {
		here.built = built
	}
	return nil
}

// buildLocked returns the build of p on w, which it starts if there is none. A build runs in the
// background, so that it outlives the context of whoever asked first.
func (w *worker) buildLocked(p *Program) *build {
	if b := w.builds[p]; b != nil {
		return b
	}
	b := &build{done: make(chan struct{})}
	w.builds[p] = b
	w.rt.goroutines.Go(func() {
		defer close(b.done)
		b.program, b.err = w.device.Build(p.source)
		if b.err != nil && !isFaultOfProgram(b.err) { // any other failure may pass, so the next task builds again
			w.rt.mu.Lock()
			delete(w.builds, p)
			w.rt.mu.Unlock()
		}
	})
	return b
}

func (b *build) awaitKernel(ctx context.Context, name string) (*builtKernel, error) {
	if err := await(ctx, b.done); err != nil {
		return nil, &tracker.WaitError{For: "the program to be built", Err: err}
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

// isFaultOfProgram reports whether a build failed for what the user wrote, and not for the device's state.
func isFaultOfProgram(err error) bool {
	return errors.As(err, new(*device.BuildError)) || errors.Is(err, ErrNoKernel)
}
