package share

import (
	"bytes"
	"fmt"
	"sync/atomic"
	"unsafe"

	"github.com/residency/residency/internal/shm"
)

// The offsets in the segment of a buffer on a device.
const (
	namespacesAt = 256  // a text
	cardAt       = 1024 // a text
	placesAt     = page

	deviceSegmentSize = 2 * page
)

// An origin is where a buffer on a device was made. It is stored before the segment gets its name.
type origin struct{ card, namespaces string }

func namespacesOf(seg *shm.Segment) []byte { return seg.Bytes(namespacesAt, cardAt-namespacesAt) }

func cardOf(seg *shm.Segment) []byte { return seg.Bytes(cardAt, placesAt-cardAt) }

func (o origin) store(seg *shm.Segment) {
	copy(namespacesOf(seg), o.namespaces)
	copy(cardOf(seg), o.card)
}

// check refuses a segment of another origin than o.
func (o origin) check(seg *shm.Segment) error {
	text := func(b []byte) string { return string(bytes.TrimRight(b, "\x00")) }
	// From elsewhere, neither the holders' sockets nor the ends of their processes can be seen.
	if theirs := text(namespacesOf(seg)); theirs != o.namespaces {
		return fmt.Errorf("%w: a buffer on a device needs its creator's namespaces of processes and of the network, %q, and this process has %q",
			ErrMismatch, theirs, o.namespaces)
	}
	if theirs := text(cardOf(seg)); theirs != o.card {
		return fmt.Errorf("%w: it is on the card %q, and the memory is on %q", ErrMismatch, theirs, o.card)
	}
	return nil
}

// A place says where to find the owner of a seat, who writes it before taking the seat.
type place struct {
	id, start atomic.Uint64 // a shm.Process
	token     atomic.Uint64 // names the socket on which it gives out the descriptors
}

func placeOf(seg *shm.Segment, seat int) *place {
	const size = int64(unsafe.Sizeof(place{}))
	return (*place)(unsafe.Pointer(&seg.Bytes(placesAt+size*int64(seat), size)[0]))
}

func (p *place) process() shm.Process { return shm.Process{ID: p.id.Load(), Start: p.start.Load()} }
