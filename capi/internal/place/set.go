package place

import (
	"context"
	"errors"
	"slices"

	"github.com/residency/residency/device"
	"github.com/residency/residency/tracker"
)

// A Part is an access, and its buffer.
type Part struct {
	Access tracker.Access
	Buffer *tracker.Buffer[byte]
}

// A Set is leases that were acquired together. One goroutine uses it at a time, and ends it once.
type Set struct {
	Addresses []uint64 // of each part; zero for an empty one

	place   *Place
	leases  tracker.Leases
	events  []device.Event // what the streams were made to wait for
	streams []Stream
}

// Acquire leases the parts. What the caller then puts on stream follows their copies, and after.
func (p *Place) Acquire(ctx context.Context, stream Stream, parts []Part, after []device.Event) (*Set, error) {
	accesses := make([]tracker.Access, len(parts))
	for i, part := range parts {
		if accesses[i] = part.Access; p.backend != nil {
			accesses[i] = part.Access.Async()
		}
	}
	leases, err := p.Memory.AcquireAll(ctx, accesses...)
	if err != nil {
		return nil, err
	}
	s := &Set{place: p, leases: leases, events: append(leases.Events(), after...)}
	if err := s.prepare(ctx, stream, parts); err != nil {
		leases.Cancel()
		return nil, err
	}
	return s, nil
}

func (s *Set) prepare(ctx context.Context, stream Stream, parts []Part) error {
	s.Addresses = make([]uint64, len(parts))
	for i, l := range s.leases {
		if l.Mem() == nil {
			s.Addresses[i] = addressOf(parts[i].Buffer.Slice(l))
			continue
		}
		start, err := s.place.backend.address(l.Mem())
		if err != nil {
			return err
		}
		s.Addresses[i] = start + uint64(l.Offset())
	}
	if len(s.events) > 0 {
		if err := s.place.backend.await(ctx, s.events); err != nil {
			return err
		}
	}
	return s.AddStream(stream)
}

// AddStream makes stream wait for the bytes, and the end of s wait for stream.
func (s *Set) AddStream(stream Stream) error {
	if s.place.backend == nil || stream == 0 || slices.Contains(s.streams, stream) {
		return nil
	}
	err := s.place.backend.join(stream, 0)
	if err == nil {
		s.streams = append(s.streams, stream)
	}
	return err
}

// Release ends s after the work that its streams have by now. After an error s is aborted.
func (s *Set) Release() error {
	done, err := s.mark()
	if err != nil {
		s.leases.Abort()
		return err
	}
	s.leases.ReleaseAfter(done)
	return nil
}

// Abort waits for that work, and ends s as tracker.Lease.Abort does.
func (s *Set) Abort() error {
	done, err := s.mark()
	if done != nil {
		err = errors.Join(err, done.Wait(context.Background()))
	}
	s.leases.Abort()
	return err
}

// mark returns an event that follows the work on the streams of s, or nil on the host.
func (s *Set) mark() (device.Event, error) {
	if s.place.backend == nil {
		return nil, nil
	}
	for _, stream := range s.streams {
		if err := s.place.backend.join(0, stream); err != nil {
			return nil, err
		}
	}
	return s.place.Memory.Device().Queue().Mark(device.Mark{After: s.events})
}
