package task

import (
	"errors"
	"fmt"
	"strings"

	"github.com/residency/residency/device"
	"github.com/residency/residency/tracker"
)

// Test for these with errors.Is. Errors of the tracker, of a device and of a
// context pass through too: a task that can never fit gives
// tracker.ErrOutOfMemory, and a program that does not compile a *device.BuildError.
var (
	// ErrInvalid is a bad size, argument or option.
	ErrInvalid = device.ErrInvalid
	// ErrNoKernel is a kernel that is missing from its task or from its program.
	ErrNoKernel = device.ErrNoKernel
	// ErrNoDevice means that no usable device is within a task's limits and runs
	// a form of its program.
	ErrNoDevice = errors.New("no suitable device")
	// ErrCanceled is the error of a task that Handle.Cancel stopped.
	ErrCanceled = errors.New("task canceled")
	// ErrDependency fails a task that never started because one that it depends on
	// failed. The error at the start of the chain is wrapped too.
	ErrDependency = errors.New("dependency failed")
	// ErrClosed is the use of a runtime that is closed or closing.
	ErrClosed = tracker.ErrClosed
)

// errorf returns an error that matches kind.
func errorf(kind error, format string, args ...any) error {
	return fmt.Errorf("task: %s: %w", fmt.Sprintf(format, args...), kind)
}

// A kernelError is the failure of a kernel on a device. A backend may start its own text with
// the names of those, for callers that launch on a queue, and they are not repeated here.
type kernelError struct {
	kernel, memory, device string
	err                    error
}

func (e *kernelError) Error() string {
	cause := fmt.Sprint(e.err)
	for _, name := range [...]string{e.device, "kernel " + e.kernel, fmt.Sprintf("kernel %q", e.kernel)} {
		cause = strings.TrimPrefix(cause, name+": ")
	}
	return fmt.Sprintf("task: kernel %q on %s: %s", e.kernel, e.memory, cause)
}

func (e *kernelError) Unwrap() error { return e.err }

// dependencyError returns the error for the dependants of a task that failed with
// err. It does not grow along a chain.
func dependencyError(err error) error {
	if errors.Is(err, ErrDependency) {
		return err
	}
	return fmt.Errorf("task: %w: %w", ErrDependency, err)
}
