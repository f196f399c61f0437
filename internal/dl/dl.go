// Package dl loads C libraries at run time and calls their functions without
// cgo. It works on Linux, macOS and Windows, on amd64 and arm64; elsewhere it
// compiles, and Open fails.
package dl

import (
	"bytes"
	"errors"
	"fmt"
	"unsafe"
)

// A Library is a loaded library. It is never unloaded, because drivers keep
// threads of their own.
type Library struct {
	name   string
	handle uintptr
}

// Open loads the first of the named libraries that the system can load.
func Open(names ...string) (*Library, error) {
	first := errors.New("no such library for this system")
	for i, name := range names {
		handle, err := open(name)
		if err == nil {
			return &Library{name, handle}, nil
		}
		if i == 0 {
			first = err
		}
	}
	return nil, first
}

// A Proc is a C function whose arguments and result are integers or pointers.
type Proc struct {
	Name string
	addr uintptr
}

// Found reports whether the library has the function.
func (p *Proc) Found() bool { return p.addr != 0 }

// Find looks a function up. The library need not have it.
func (l *Library) Find(name string) Proc { return Proc{name, lookup(l.handle, name)} }

// Bind looks up functions by name, all of which the library must have.
func (l *Library) Bind(procs map[string]*Proc) error {
	for name, p := range procs {
		if *p = l.Find(name); !p.Found() {
			return fmt.Errorf("%s has no function %s", l.name, name)
		}
	}
	return nil
}

// CString returns a copy of s that ends in a zero byte.
func CString(s string) unsafe.Pointer { return unsafe.Pointer(&append([]byte(s), 0)[0]) }

// GoString returns the bytes of b before its first zero.
func GoString(b []byte) string {
	b, _, _ = bytes.Cut(b, []byte{0})
	return string(b)
}

// Text returns a copy of the C string at addr, which is not in Go's memory.
func Text(addr uintptr) string {
	var b []byte
	for p := *(*unsafe.Pointer)(unsafe.Pointer(&addr)); p != nil && *(*byte)(p) != 0; p = unsafe.Add(p, 1) {
		b = append(b, *(*byte)(p))
	}
	return string(b)
}
