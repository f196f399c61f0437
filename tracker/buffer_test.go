package tracker_test

import (
	"context"
	"errors"
	"math"
	"runtime"
	"testing"
	"unsafe"

	"github.com/residency/residency/tracker"
)

func heap() int64 {
	var s runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&s)
	return int64(s.HeapAlloc)
}

func TestBuffersAreFoundByIDAndBySubSlice(t *testing.T) {
	w := simWorld(t)
	arena := make([]float32, 300)
	b, err := tracker.Register(w.tr, arena[100:200])
	w.ok(err)
	if got, err := tracker.Lookup[float32](w.tr, b.ID()); got != b {
		t.Fatalf("Lookup gave %v, %v", got, err)
	}
	for _, lo := range []int{100, 150, 199} {
		if got, at, err := tracker.Find(w.tr, arena[lo:200]); got != b || at != lo-100 {
			t.Fatalf("Find from %d gave %v, %d, %v", lo, got, at, err)
		}
	}
	find := func(xs []float32) error { _, _, err := tracker.Find(w.tr, xs); return err }
	w.is(find(arena[99:101]), tracker.ErrRange)
	w.is(find(arena[100:201]), tracker.ErrRange)
	w.is(find(arena[200:]), tracker.ErrNotFound)
	w.is(find(nil), tracker.ErrNotFound)
	_, err = tracker.Lookup[int32](w.tr, b.ID())
	w.is(err, tracker.ErrType)
	w.ok(b.Unregister(w.ctx))
	w.is(find(arena[100:200]), tracker.ErrNotFound)
	_, err = tracker.Lookup[float32](w.tr, b.ID())
	w.is(err, tracker.ErrNotFound)
}

func TestRegistryIsSmallAndShrinksAgain(t *testing.T) {
	const n = 100_000
	w := simWorld(t)
	arena, all := make([]byte, n), make([]*tracker.Buffer[byte], n)
	empty := heap()
	for i := range all {
		var err error
		all[i], err = tracker.Register(w.tr, arena[i:i+1])
		w.ok(err)
	}
	if each := (heap() - empty) / n; each > 450 {
		t.Errorf("%d B for an idle registration", each)
	}
	for i, b := range all {
		w.ok(b.Unregister(w.ctx))
		all[i] = nil
	}
	if left := heap() - empty; left > 256*kib {
		t.Errorf("%d B left", left)
	}
	runtime.KeepAlive(all)
	runtime.KeepAlive(arena)
}

func TestAllocatedBufferIsZeroAndNeedsNoHostMemory(t *testing.T) {
	everywhere(t, func(w *world) {
		before := heap()
		huge, err := tracker.Allocate[byte](w.tr, 1<<30)
		w.ok(err)
		b := &buffer{Buffer: huge, want: make([]byte, 16*kib)}
		w.moves(0, 0, func() {
			w.read(w.d[0], b, 0, 8*kib)
			w.read(w.d[0], b, 8*kib, 16*kib)
			w.update(w.d[1], b, 100, 200, 1)
			if grown := heap() - before; grown > 64*mib {
				w.Errorf("the heap grew by %d B", grown)
			}
			w.ok(huge.Unregister(w.ctx))
		})
		w.equal("filled bytes", w.d[0].Stats().Filled, 16*kib)

		b.Buffer, err = tracker.Allocate[byte](w.tr, 16*kib)
		w.ok(err)
		clear(b.want)
		w.update(w.d[0], b, 100, 200, 2)
		w.moves(100, 100, func() { w.read(w.d[1], b, 0, 8*kib) })
		w.moves(0, 0, func() { w.read(w.h, b, 0, 16*kib) })
	}, tracker.Budget(8*kib))
}

func TestHostMemoryThatCannotBeHadIsAnError(t *testing.T) {
	w := simWorld(t)
	b, err := tracker.Allocate[byte](w.tr, min(1<<50, math.MaxInt))
	w.ok(err)
	w.touch(w.d[0], b.Read(b.Len()-100, b.Len()))
	_ = w.refuses(w.h, b.Read(0, 1), tracker.ErrOutOfMemory)
}

func TestReadOnlyBufferRefusesWrites(t *testing.T) {
	w := simWorld(t, tracker.Budget(4096))
	b := w.register(8192, tracker.ReadOnly())
	_ = w.refuses(w.h, b.Write(0, 1), tracker.ErrReadOnly)
	_ = w.refuses(w.d[0], b.ReadWrite(0, 1), tracker.ErrReadOnly)
	w.is(b.Discard(w.ctx, 0, 1), tracker.ErrReadOnly)
	w.moves(3*4096, 0, func() {
		w.read(w.d[0], b, 0, 4096)
		w.read(w.d[1], b, 0, 4096)
		w.read(w.d[0], b, 4096, 8192)
		w.ok(b.Unregister(w.ctx))
	})
}

func registering[T any](t *tracker.Tracker) error {
	_, err := tracker.Register(t, make([]T, 1))
	return err
}

func second[T any](_ T, err error) error { return err }

func TestBadInputNamesItsCauseAndChangesNothing(t *testing.T) {
	w, other := simWorld(t), simWorld(t)
	m, b, foreign := w.d[0], w.register(100), other.register(100)
	w.write(m, b, 0, 100, 1)
	other.read(other.d[0], foreign, 0, 100)
	w.ok(w.d[1].Detach(w.ctx))
	var (
		nilBuffer  *tracker.Buffer[byte]
		nilMemory  *tracker.Memory
		nilTracker *tracker.Tracker
		nilContext context.Context
	)
	acquire := func(a tracker.Access) error { return second(m.Acquire(w.ctx, a)) }
	for kind, errs := range map[error][]error{
		tracker.ErrRange: {
			acquire(b.Read(5, 4)), acquire(b.Read(-1, 4)), acquire(b.Write(0, 101)), acquire(b.Read(101, 101)),
			acquire(b.Read(math.MinInt, math.MaxInt)), b.Discard(w.ctx, 50, 101), second(b.Where(1, 0)),
			second(m.AcquireAll(w.ctx, b.Write(0, 100), b.Read(0, 101))),
			second(m.AcquireAll(w.ctx, make([]tracker.Access, tracker.MaxSet+1)...)),
			second(tracker.Allocate[int64](w.tr, math.MaxInt)), second(m.Hold(w.ctx, b.Read(3, 2))),
		},
		tracker.ErrType: {
			registering[*int](w.tr), registering[string](w.tr), registering[struct{}](w.tr), registering[any](w.tr),
			registering[[2]struct{ p unsafe.Pointer }](w.tr), registering[[]byte](w.tr), registering[func()](w.tr),
		},
		tracker.ErrInvalid: {
			acquire(tracker.Access{}), acquire(nilBuffer.Read(0, 0)), acquire(new(tracker.Buffer[int]).Read(0, 0)),
			acquire(foreign.Read(0, 100)), acquire(b.Read(0, 100).On(w.h)), second(m.Acquire(nilContext, b.Read(1, 2))),
			second(w.tr.AcquireAll(w.ctx, b.Read(0, 100))), second(w.tr.AcquireAll(w.ctx, foreign.Read(0, 100).On(other.d[0]))),
			second(nilMemory.Acquire(w.ctx, b.Read(0, 100))), second(new(tracker.Memory).AcquireAll(w.ctx)),
			registering[int](nilTracker), registering[int](new(tracker.Tracker)), nilTracker.Close(w.ctx),
			nilBuffer.Unregister(w.ctx), nilMemory.Detach(w.ctx), w.h.Detach(w.ctx), w.tr.Disk().Evict(w.ctx, b.Buffer),
			m.Evict(w.ctx, nil), m.Evict(w.ctx, nilBuffer), m.Pin(w.ctx, foreign.Buffer), m.Hint(b.Read(0, 1), -1),
			second(w.tr.Attach(nil)), second(w.tr.Attach(w.sims[0])), second(w.tr.Attach(w.sims[1], tracker.Budget(0))),
			second(w.tr.Attach(w.sims[1], tracker.Budget(1<<40))), second(m.Hold(w.ctx, b.Read(0, 1), tracker.Drop)),
			second(m.Adopt(w.ctx, b.Read(0, 1), nil, 0)), second(m.Alloc(w.ctx, 0)), new(tracker.Hold).Release(w.ctx),
		},
		tracker.ErrClosed: {
			second(w.d[1].Acquire(w.ctx, b.Read(0, 1))), second(w.tr.AcquireAll(w.ctx, b.Read(0, 1).On(w.d[1]))), w.d[1].Detach(w.ctx),
		},
	} {
		for i, err := range errs {
			if !errors.Is(err, kind) {
				t.Errorf("case %d of %q gave %v", i, kind, err)
			}
		}
	}
	w.ok(registering[struct {
		a [3]complex64
		b uintptr
	}](w.tr))
	var ended *tracker.Lease
	tracker.Leases{ended, new(tracker.Lease)}.Abort()
	w.moves(0, 0, func() { w.read(m, b, 0, 100) })
	w.ok(w.tr.Close(w.ctx))
	w.is(registering[int](w.tr), tracker.ErrClosed)
	w.is(second(w.tr.Attach(w.sims[1])), tracker.ErrClosed)
}
