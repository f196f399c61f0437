//go:build cgo && unix

package main

// #include "residency.h"
import "C"

import (
	"context"

	"github.com/residency/residency/capi/internal/place"
	"github.com/residency/residency/tracker"
)

// A memory is an rsd_memory.
type memory struct {
	*place.Place
	session *session
}

func (*memory) cName() string { return "rsd_memory" }

//export goOpen
func goOpen(hostBudget C.int64_t, spillDir *C.char, out *C.rsd_tracker) C.int {
	return create(out, func() (*session, any, error) {
		var options []tracker.Option
		switch {
		case hostBudget < 0:
			return nil, nil, invalid("host budget of %d B", hostBudget)
		case hostBudget > 0:
			options = append(options, tracker.HostBudget(int64(hostBudget)))
		}
		if spillDir != nil {
			options = append(options, tracker.SpillDir(C.GoString(spillDir)))
		}
		s := &session{tracker: tracker.New(options...)}
		return s, s, nil
	})
}

//export goClose
func goClose(t C.rsd_tracker, cancel C.rsd_cancel) C.int {
	return with(t, cancel, func(ctx context.Context, s *session) error { return s.close(ctx) })
}

func createMemory(t C.rsd_tracker, out *C.rsd_memory, attach func(*tracker.Tracker) (*place.Place, error)) C.int {
	return create(out, func() (*session, any, error) {
		s, err := find[*session](uint64(t))
		if err != nil {
			return nil, nil, err
		}
		p, err := attach(s.tracker)
		if err != nil {
			return nil, nil, err
		}
		return s, &memory{p, s}, s.own(p)
	})
}

//export goHost
func goHost(t C.rsd_tracker, out *C.rsd_memory) C.int {
	return createMemory(t, out, func(t *tracker.Tracker) (*place.Place, error) { return place.Host(t), nil })
}

//export goAttachSim
func goAttachSim(t C.rsd_tracker, budget C.int64_t, out *C.rsd_memory) C.int {
	return createMemory(t, out, func(t *tracker.Tracker) (*place.Place, error) { return place.Sim(t, int64(budget), nil) })
}

//export goAttachCUDA
func goAttachCUDA(t C.rsd_tracker, index C.int, context, stream C.uintptr_t, budget C.int64_t, out *C.rsd_memory) C.int {
	return createMemory(t, out, func(t *tracker.Tracker) (*place.Place, error) {
		return place.CUDA(t, int(index), uintptr(context), place.Stream(stream), int64(budget))
	})
}

//export goSetBudget
func goSetBudget(h C.rsd_memory, budget C.int64_t, cancel C.rsd_cancel) C.int {
	return with(h, cancel, func(ctx context.Context, m *memory) error { return m.Memory.SetBudget(ctx, int64(budget)) })
}

//export goGetStats
func goGetStats(h C.rsd_memory, out *C.rsd_stats) C.int {
	return with(h, 0, func(_ context.Context, m *memory) error {
		if out == nil {
			return invalid("stats is NULL")
		}
		s := m.Memory.Stats()
		*out = C.rsd_stats{
			budget: C.int64_t(s.Budget), used: C.int64_t(s.Leased + s.Held + s.Locked + s.Staging + s.Idle), peak: C.int64_t(s.Peak),
			uploaded: C.int64_t(s.Uploaded), downloaded: C.int64_t(s.Downloaded),
			hits: C.int64_t(s.Hits), misses: C.int64_t(s.Misses), evictions: C.int64_t(s.Evictions),
			prefetches_used: C.int64_t(s.PrefetchesUsed), prefetches_wasted: C.int64_t(s.PrefetchesWasted),
		}
		return nil
	})
}
