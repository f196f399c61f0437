// Package native has what the backends share in calling a device.Native, so that they
// treat its failures alike.
package native

import (
	"errors"
	"fmt"
	"runtime/debug"

	"github.com/residency/residency/device"
)

// Form returns the first native form of a kernel that is for an API, or nil.
func Form(src *device.Source, kernel, api string) device.Native {
	for _, f := range src.Native[kernel] {
		if f != nil && api != "" && f.API() == api {
			return f
		}
	}
	return nil
}

// Select returns, by kernel, the native forms in src that are for the device. One that
// the backend does not accept as its own is a *device.BuildError.
func Select(src device.Source, info *device.Info, accepts func(device.Native) bool) (map[string]device.Native, error) {
	forms := map[string]device.Native{}
	for name := range src.Native {
		switch f := Form(&src, name, info.NativeAPI); {
		case f == nil:
		case !accepts(f):
			log := fmt.Sprintf("the native form of kernel %s is a %T that is nil or not the backend's", name, f)
			return nil, &device.BuildError{Device: info.Name, Log: log, Err: device.ErrInvalid}
		default:
			forms[name] = f
		}
	}
	return forms, nil
}

// Describe gives c the grid and the values of l. It reuses c.Args and c.Types.
func Describe(c *device.Call, l *device.Launch) {
	c.Offset, c.Args, c.Types = l.Offset, c.Args[:0], c.Types[:0]
	for d := range l.Global {
		c.Global[d], c.Local[d] = max(l.Global[d], 1), max(l.Local[d], 1)
	}
	for i := range l.Args {
		c.Args, c.Types = append(c.Args, l.Args[i].Value), append(c.Types, l.Args[i].Type)
	}
}

// Protect calls a user's function, and turns its panic into an error.
func Protect(f func() error) (err error) {
	defer func() {
		if r := recover(); r != nil {
			cause, ok := r.(error)
			if !ok {
				cause = fmt.Errorf("%v", r)
			}
			err = fmt.Errorf("panic: %w\n%s", cause, debug.Stack())
		}
	}()
	return f()
}

// Failure returns the error for the event of a function that returned err. It never
// matches device.ErrSkipped, which would tell callers that no byte was written.
func Failure(err error) error {
	if errors.Is(err, device.ErrSkipped) {
		return errors.New(err.Error())
	}
	return err
}
