//go:build cgo && unix

package main

/*
#include <stdlib.h>
#include "residency.h"
int residency_fail(int code, const char *text);
*/
import "C"

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"runtime/debug"
	"unsafe"

	"github.com/residency/residency/device"
	"github.com/residency/residency/tracker"
)

// call is the body of every entry. It turns an error or a panic into a code and the thread's message.
func call(f func() error) (code C.int) {
	defer func() {
		if p := recover(); p != nil {
			code = fail(C.RSD_INTERNAL, fmt.Sprintf("panic: %v\n%s", p, debug.Stack()))
		}
	}()
	if err := f(); err != nil {
		return fail(codeOf(err), err.Error())
	}
	return C.RSD_OK
}

// create is call for an entry that makes a handle, which ends with the session that f returns.
func create(out *C.uint64_t, f func() (*session, any, error)) C.int {
	return call(func() error {
		if out == nil {
			return invalid("the place for the handle is NULL")
		}
		owner, value, err := f()
		if err == nil {
			*out = C.uint64_t(handles.add(owner, value))
		}
		return err
	})
}

// with is call for an entry that acts on one handle.
func with[T kind](h C.uint64_t, cancel C.rsd_cancel, f func(context.Context, T) error) C.int {
	return call(func() error {
		ctx, value, err := findWaiting[T](uint64(h), uint64(cancel))
		if err != nil {
			return err
		}
		return f(ctx, value)
	})
}

func fail(code C.int, message string) C.int {
	text := C.CString(message)
	defer C.free(unsafe.Pointer(text))
	return C.residency_fail(code, text)
}

// codes has an error before any that it may wrap as its cause.
var codes = []struct {
	err  error
	code C.int
}{
	{context.Canceled, C.RSD_CANCELLED},
	{tracker.ErrLost, C.RSD_LOST},
	{tracker.ErrOutOfMemory, C.RSD_OUT_OF_MEMORY},
	{device.ErrOutOfMemory, C.RSD_OUT_OF_MEMORY},
	{tracker.ErrClosed, C.RSD_CLOSED},
	{device.ErrClosed, C.RSD_CLOSED},
	{tracker.ErrRange, C.RSD_RANGE},
	{tracker.ErrOverlap, C.RSD_OVERLAP},
	{tracker.ErrAlignment, C.RSD_OVERLAP},
	{tracker.ErrBusy, C.RSD_BUSY},
	{tracker.ErrReadOnly, C.RSD_READ_ONLY},
	{tracker.ErrInvalid, C.RSD_INVALID},
	{device.ErrInvalid, C.RSD_INVALID},
}

func codeOf(err error) C.int {
	for _, c := range codes {
		if errors.Is(err, c.err) {
			return c.code
		}
	}
	if errors.As(err, new(*tracker.FileError)) || errors.As(err, new(*fs.PathError)) {
		return C.RSD_FILE
	}
	return C.RSD_DEVICE // the tracker has no other kind of error
}

func invalid(format string, args ...any) error {
	return fmt.Errorf("%s: %w", fmt.Sprintf(format, args...), tracker.ErrInvalid)
}

func checkFlags(flags, known C.int) error {
	if flags&^known != 0 {
		return invalid("unknown flags %#x", flags&^known)
	}
	return nil
}

// array checks a pointer and a count that C has passed.
func array[T any](first *T, count int64, name string) ([]T, error) {
	const most = 1 << 47 // no address space is larger, and unsafe.Slice would panic
	switch {
	case count < 0 || count > most:
		return nil, invalid("%s has a length of %d", name, count)
	case first == nil && count > 0:
		return nil, invalid("%s is NULL", name)
	}
	return unsafe.Slice(first, count), nil
}
