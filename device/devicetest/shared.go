package devicetest

import (
	"errors"

	"github.com/residency/residency/device"
)

func checkShared(e *env) {
	if e.info.Card == "" {
		e.Skipf("the device has no Card")
	}
	const size = 5000
	mapOn := func(d device.Device, s *device.Shared, want []byte) *buffer {
		mem, err := d.Alloc(device.Allocation{Size: size, Shared: s})
		if errors.Is(err, errors.ErrUnsupported) {
			e.Skipf("%v", err)
		}
		e.ok("Alloc", err)
		if s.File == nil || mem.Size() != size {
			e.Fatalf("got the descriptor %v and %d bytes, want one and %d", s.File, mem.Size(), size)
		}
		return &buffer{dev: d, mem: mem, want: want}
	}
	var s device.Shared
	made := mapOn(e.dev, &s, make([]byte, size))
	e.verify("new shared memory", made)

	reader := mapOn(e.dev, &device.Shared{File: s.File, ReadOnly: true}, made.want)
	e.transfer(e.q, blocking(made.from(e.onHost(size))))
	e.verify("a second mapping", reader)
	if e.other.Reaches(e.dev) {
		peer := e.on(e.other, size)
		e.transfer(e.other.Queue(), blocking(peer.from(reader)))
		e.verify("a peer's copy", peer)
	}
	e.ok("Free", errors.Join(e.dev.Free(made.mem), e.dev.Free(reader.mem)))

	later := mapOn(e.dev, &s, made.want)
	e.ok("closing the descriptor", s.File.Close())
	e.verify("memory that only its descriptor kept", later)
	e.ok("Free", e.dev.Free(later.mem))
}
