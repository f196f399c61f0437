//go:build cgo && unix

package main

// #include "residency.h"
import "C"

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/residency/residency/capi/internal/place"
	"github.com/residency/residency/tracker"
)

// A lease is an rsd_lease.
type lease struct {
	mu  sync.Mutex
	set *place.Set // nil once it has ended
}

func (*lease) cName() string { return "rsd_lease" }

func partOf(a *C.rsd_access) (place.Part, error) {
	if a == nil {
		return place.Part{}, invalid("the access is NULL")
	}
	b, err := find[*buffer](uint64(a.buffer))
	if err = errors.Join(err, checkFlags(a.flags, C.RSD_READ|C.RSD_WRITE|C.RSD_TRY)); err != nil {
		return place.Part{}, err
	}
	p, lo, hi := place.Part{Buffer: b.Buffer}, int(a.offset), int(a.offset+a.size)
	switch a.flags &^ C.RSD_TRY {
	case C.RSD_READ:
		p.Access = b.Read(lo, hi)
	case C.RSD_WRITE:
		p.Access = b.Write(lo, hi)
	case C.RSD_READ | C.RSD_WRITE:
		p.Access = b.ReadWrite(lo, hi)
	default:
		return p, invalid("an access that neither reads nor writes")
	}
	if a.flags&C.RSD_TRY != 0 {
		p.Access = p.Access.Try()
	}
	return p, nil
}

//export goAcquire
func goAcquire(h C.rsd_memory, first *C.rsd_access, count C.int, stream C.uintptr_t, cancel C.rsd_cancel, firstAddress *C.uint64_t, out *C.rsd_lease) C.int {
	return create(out, func() (*session, any, error) {
		ctx, m, err := findWaiting[*memory](uint64(h), uint64(cancel))
		accesses, badAccesses := array(first, int64(count), "accesses")
		addresses, badAddresses := array(firstAddress, int64(count), "addresses")
		if err = errors.Join(err, badAccesses, badAddresses); err != nil {
			return nil, nil, err
		}
		parts := make([]place.Part, count)
		for i := range parts {
			if parts[i], err = partOf(&accesses[i]); err != nil {
				return nil, nil, err
			}
		}
		set, err := m.Acquire(ctx, place.Stream(stream), parts, nil)
		if err != nil {
			return nil, nil, err
		}
		for i, address := range set.Addresses {
			addresses[i] = C.uint64_t(address)
		}
		return m.session, &lease{set: set}, nil
	})
}

// withLease keeps two threads from using one lease at once.
func withLease(h C.rsd_lease, f func(*lease) error) C.int {
	return with(h, 0, func(_ context.Context, l *lease) error {
		l.mu.Lock()
		defer l.mu.Unlock()
		if l.set == nil {
			return fmt.Errorf("rsd_lease %d has ended: %w", h, tracker.ErrClosed)
		}
		return f(l)
	})
}

func endLease(h C.rsd_lease, end func(*place.Set) error) C.int {
	return withLease(h, func(l *lease) error {
		set := l.set
		l.set = nil
		handles.remove(uint64(h))
		return end(set)
	})
}

//export goAddStream
func goAddStream(h C.rsd_lease, stream C.uintptr_t) C.int {
	return withLease(h, func(l *lease) error { return l.set.AddStream(place.Stream(stream)) })
}

//export goRelease
func goRelease(h C.rsd_lease) C.int { return endLease(h, (*place.Set).Release) }

//export goAbort
func goAbort(h C.rsd_lease) C.int { return endLease(h, (*place.Set).Abort) }

//export goPrefetch
func goPrefetch(h C.rsd_memory, a *C.rsd_access) C.int {
	return with(h, 0, func(ctx context.Context, m *memory) error {
		p, err := partOf(a)
		if err != nil {
			return err
		}
		return m.Memory.Prefetch(ctx, p.Access)
	})
}
