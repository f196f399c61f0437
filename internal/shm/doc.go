// Package shm is named shared memory that outlives the death of any of its users.
//
// A Segment is one handle on a mapped file. It offers three things to the
// structures that live in the file: a name that goes away with the last handle, a
// numbered seat whose owner's death the others can detect, and a bell to sleep on. Two more
// serve memory on a device, which no file can hold: keep.go and pledge.go.
//
// No call waits for another process without a context, since that process may be
// stopped. So there is no mutex in shared memory. The only locks are
// open-file-description locks on the file's first bytes, which the kernel drops at
// death, and they are only ever tried. Within a process, bell.mu guards a handle's
// waiters, and roster.reaping lets one of its users at a time clean up after the dead.
package shm

import "errors"

// Package share documents these.
var (
	ErrName    = errors.New("bad name")
	ErrFormat  = errors.New("damaged or foreign segment")
	ErrVersion = errors.New("unknown segment version")
	ErrNoSpace = errors.New("out of shared memory")
	ErrCrowded = errors.New("too many handles")
	ErrClosed  = errors.New("closed")
)
