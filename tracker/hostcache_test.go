package tracker_test

import (
	"bytes"
	"os"
	"runtime"
	"testing"

	"github.com/residency/residency/internal/hostmem"
	"github.com/residency/residency/tracker"
)

func TestCacheOfFilesIsBoundedByDefault(t *testing.T) {
	w := tieredWorld(t, chunk)
	if budget := w.h.Stats().Budget; budget <= 0 || budget > hostmem.Limit()/2 || w.h.Room() != budget {
		t.Fatalf("the budget is %d B and the room %d, of %d", budget, w.h.Room(), hostmem.Limit())
	}
	w.ok(w.h.SetBudget(w.ctx, 4*chunk))
	f, b := w.file(32*chunk), w.allocate(32*chunk)
	w.write(w.h, b, 0, 32*chunk, 1) // it is outside the budget
	for i := range 32 {
		w.update(w.h, f.buffer, i*chunk, (i+1)*chunk, byte(i))
	}
	w.equal("the peak", w.h.Stats().Peak, 4*chunk)
	w.ok(w.h.Evict(w.ctx, f))
	w.ok(w.h.Trim(w.ctx))
	w.equal("free bytes", w.h.Stats().Free, 4*chunk)
	w.stored(f)
	w.read(w.h, b, 0, 32*chunk)
}

func TestDefaultCacheServesAFullDevice(t *testing.T) {
	w := tieredWorld(t, 2*chunk)
	f := w.file(16*chunk, tracker.ReadOnly())
	var before int64
	for range 4 {
		before = w.tr.Disk().Stats().Downloaded
		for i := range 16 {
			w.read(w.d[0], f.buffer, i*chunk, (i+1)*chunk)
		}
	}
	w.equal("bytes read in the last pass", w.tr.Disk().Stats().Downloaded-before, 0)
}

func TestSliceOfTheCacheCannotBeRegistered(t *testing.T) {
	w := tieredWorld(t, chunk)
	f := w.file(chunk)
	l := w.acquire(w.h, f.Read(0, chunk))
	defer l.Release()
	_, err := tracker.Register(w.tr, f.Slice(l)[100:200])
	w.is(err, tracker.ErrOverlap)
}

func TestAllocatedBuffersShareMappings(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("only Linux lists a process's mappings")
	}
	mappings := func() int {
		for range 3 { // so that cleanups have run
			runtime.GC()
		}
		maps, err := os.ReadFile("/proc/self/maps")
		if err != nil {
			t.Fatal(err)
		}
		return bytes.Count(maps, []byte("\n"))
	}
	for size, opts := range map[int][]tracker.Option{kib: {tracker.HostBudget(256 * mib)}, mib: nil} {
		w, before := tieredWorld(t, chunk, opts...), mappings()
		all := make([]*tracker.Buffer[byte], 4000)
		for i := range all {
			b, err := tracker.Allocate[byte](w.tr, size)
			w.ok(err)
			l := w.acquire(w.h, b.ReadWrite(0, 1))
			b.Slice(l)[0] += byte(i)
			l.Release()
			all[i] = b
		}
		for i := 0; i < len(all); i += 2 {
			w.ok(all[i].Unregister(w.ctx))
			all[i] = nil
		}
		if more := mappings() - before; more > 200 {
			t.Errorf("buffers of %d B took %d mappings", size, more)
		}
		for i := 1; i < len(all); i += 2 {
			l := w.acquire(w.h, all[i].Read(0, 1))
			w.equal("the first byte", int64(all[i].Slice(l)[0]), int64(byte(i)))
			l.Release()
		}
	}
}
