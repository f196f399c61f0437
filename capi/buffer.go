//go:build cgo && unix

package main

// #include "residency.h"
import "C"

import (
	"context"
	"errors"
	"os"
	"unsafe"

	"github.com/residency/residency/tracker"
)

// A buffer is an rsd_buffer.
type buffer struct {
	*tracker.Buffer[byte]
	session *session
	file    *os.File // or nil
}

func (*buffer) cName() string { return "rsd_buffer" }

func createBuffer(t C.rsd_tracker, flags C.int, label *C.char, out *C.rsd_buffer, fill func(*buffer, []tracker.BufferOption) error) C.int {
	return create(out, func() (*session, any, error) {
		s, err := find[*session](uint64(t))
		if err = errors.Join(err, checkFlags(flags, C.RSD_CONST)); err != nil {
			return nil, nil, err
		}
		options := []tracker.BufferOption{tracker.Label(C.GoString(label))}
		if flags&C.RSD_CONST != 0 {
			options = append(options, tracker.ReadOnly())
		}
		b := &buffer{session: s}
		return s, b, fill(b, options)
	})
}

//export goRegister
func goRegister(t C.rsd_tracker, data unsafe.Pointer, size C.int64_t, flags C.int, label *C.char, out *C.rsd_buffer) C.int {
	return createBuffer(t, flags, label, out, func(b *buffer, options []tracker.BufferOption) error {
		bytes, err := array((*byte)(data), int64(size), "data")
		if err == nil {
			b.Buffer, err = tracker.Register(b.session.tracker, bytes, options...)
		}
		return err
	})
}

//export goRegisterFile
func goRegisterFile(t C.rsd_tracker, path *C.char, offset, size C.int64_t, flags C.int, label *C.char, out *C.rsd_buffer) C.int {
	return createBuffer(t, flags, label, out, func(b *buffer, options []tracker.BufferOption) (err error) {
		mode := os.O_RDWR
		if flags&C.RSD_CONST != 0 {
			mode = os.O_RDONLY
		}
		if b.file, err = os.OpenFile(C.GoString(path), mode, 0); err != nil {
			return err
		}
		if b.Buffer, err = tracker.RegisterFile[byte](b.session.tracker, b.file, int64(offset), int(size), options...); err != nil {
			return errors.Join(err, b.file.Close())
		}
		return b.session.own(b.file)
	})
}

//export goAllocate
func goAllocate(t C.rsd_tracker, size C.int64_t, label *C.char, out *C.rsd_buffer) C.int {
	return createBuffer(t, 0, label, out, func(b *buffer, options []tracker.BufferOption) (err error) {
		b.Buffer, err = tracker.Allocate[byte](b.session.tracker, int(size), options...)
		return err
	})
}

//export goFlush
func goFlush(h C.rsd_buffer, cancel C.rsd_cancel) C.int {
	return with(h, cancel, func(ctx context.Context, b *buffer) error { return b.Flush(ctx) })
}

//export goUnregister
func goUnregister(h C.rsd_buffer, cancel C.rsd_cancel) C.int {
	return with(h, cancel, func(ctx context.Context, b *buffer) error {
		err := b.Unregister(ctx)
		if err != nil && !errors.Is(err, tracker.ErrLost) { // after which it has ended all the same
			return err
		}
		handles.remove(uint64(h))
		return errors.Join(err, b.session.closeEarly(b.file))
	})
}
