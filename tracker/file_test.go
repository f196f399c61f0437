package tracker_test

import (
	"errors"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/residency/residency/device"
	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/internal/testdev"
	"github.com/residency/residency/tracker"
)

const chunk = 64 * kib // a multiple of the page size on every system

// tieredWorld has two simulated devices with no peer path, and the given options for the host.
func tieredWorld(t *testing.T, deviceBudget int64, opts ...tracker.Option) *world {
	t.Helper()
	config := sim.Config{Align: 128}
	return worldOf(t, tracker.New(opts...), []device.Device{sim.New(config), sim.New(config)}, tracker.Budget(deviceBudget))
}

// A file is a pattern on disk, of which a buffer has all but the edges.
type file struct {
	*buffer
	f     *os.File
	whole []byte // what the file should hold; buffer.want is part of it
}

const fileEdge = 13

func (w *world) file(n int, opts ...tracker.BufferOption) *file {
	w.Helper()
	path, whole := filepath.Join(w.TempDir(), "data"), pattern(n+2*fileEdge)
	w.ok(os.WriteFile(path, whole, 0o600))
	f, err := os.OpenFile(path, os.O_RDWR, 0)
	w.ok(err)
	b, err := tracker.RegisterFile[byte](w.tr, f, fileEdge, n, opts...)
	w.ok(err)
	w.Cleanup(func() {
		_ = b.Unregister(w.ctx) // the test may have ended it, or closed the file
		_ = f.Close()
	})
	return &file{&buffer{Buffer: b, want: whole[fileEdge:][:n]}, f, whole}
}

func (w *world) stored(f *file) {
	w.Helper()
	got, err := os.ReadFile(f.f.Name())
	w.ok(err)
	w.same(got, f.whole)
}

// failsOn checks that err is a FileError that names a path and has a cause.
func (w *world) failsOn(err error, path string, cause error) {
	w.Helper()
	var e *tracker.FileError
	if w.is(err, cause); !errors.As(err, &e) || !strings.Contains(err.Error(), path) {
		w.Fatalf("%v is no FileError of %s", err, path)
	}
}

func TestFileIsABuffer(t *testing.T) {
	check := func(w *world) {
		f := w.file(6 * chunk)
		b := f.buffer
		w.read(w.d[0], b, 100, chunk)
		w.read(w.h, b, 50, 3*chunk)
		w.update(w.d[0], b, chunk, 2*chunk, 1)
		w.update(w.d[1], b, chunk+5, 2*chunk+5, 2)
		w.write(w.h, b, 2*chunk, 4*chunk+1, 3)
		w.read(w.d[0], b, chunk+1, 3*chunk)
		w.ok(b.Flush(w.ctx))
		w.stored(f)
		for i := range 6 {
			w.update(w.d[i%2], b, i*chunk, (i+1)*chunk, byte(4+i))
		}
		w.write(w.h, b, 7, 9, 10)
		w.ok(b.Unregister(w.ctx))
		w.stored(f)
	}
	t.Run("no budget", func(t *testing.T) { check(tieredWorld(t, 2*chunk)) })
	t.Run("budget", func(t *testing.T) { check(tieredWorld(t, 2*chunk, tracker.HostBudget(5*chunk))) })
	t.Run("debug", func(t *testing.T) { check(tieredWorld(t, 2*chunk, tracker.Debug())) })
	t.Run("opencl", func(t *testing.T) { check(newWorld(t, testdev.OpenCL(t, 2), tracker.Budget(2*chunk))) })
}

func TestViewOfAFileKeepsItsStridesOnTheHost(t *testing.T) {
	w := tieredWorld(t, mib)
	f := w.file(100 * 100)
	tile := f.View(1010, tracker.Dim{Count: 20, Stride: 100}, tracker.Dim{Count: 8, Stride: 1})
	l := w.acquire(w.d[0], tile.ReadWrite().Packed())
	w.poke(w.d[0], f.buffer, l, 8, repeat(7, 8))
	copy(f.want[1110:], repeat(7, 8))
	l.Release()
	l = w.acquire(w.h, tile.ReadWrite().Packed())
	if l.Mem() != nil || l.Offset() != 1010 || !slices.Equal(l.Strides(), []int64{100, 1}) {
		t.Fatalf("the lease is at %d with strides %v", l.Offset(), l.Strides())
	}
	w.same(f.Slice(l)[100:108], repeat(7, 8))
	f.Slice(l)[1907], f.want[2917] = 9, 9
	l.Release()
	w.ok(w.tr.Close(w.ctx))
	w.stored(f)
}

func TestFileGoesToADeviceWithNoCopyOnTheHost(t *testing.T) {
	w := tieredWorld(t, mib, tracker.HostBudget(mib))
	f := w.file(chunk, tracker.ReadOnly())
	w.read(w.d[0], f.buffer, 0, chunk)
	_ = w.refuses(w.d[0], f.Write(0, 1), tracker.ErrReadOnly)
	extents, err := f.Where(0, chunk)
	w.ok(err)
	if !slices.Equal(extents[0].Valid, []*tracker.Memory{w.tr.Disk(), w.d[0]}) {
		t.Errorf("valid in %v", extents[0].Valid)
	}
	w.equal("bytes read", w.tr.Disk().Stats().Downloaded, chunk)
	w.equal("bytes cached", w.h.Stats().Idle, 0)
	_ = w.refuses(w.tr.Disk(), f.Read(0, 1), tracker.ErrInvalid)
}

func TestFileRangesOverlapOnlyForReading(t *testing.T) {
	w := tieredWorld(t, mib)
	for _, c := range []struct {
		first, second []tracker.BufferOption
		offset        int64
		want          error
	}{
		{nil, nil, fileEdge + 99, tracker.ErrOverlap},
		{nil, []tracker.BufferOption{tracker.ReadOnly()}, fileEdge, tracker.ErrOverlap},
		{[]tracker.BufferOption{tracker.ReadOnly()}, nil, fileEdge, tracker.ErrOverlap},
		{[]tracker.BufferOption{tracker.ReadOnly()}, []tracker.BufferOption{tracker.ReadOnly()}, fileEdge, nil},
		{nil, nil, fileEdge + 100, nil},
	} {
		f := w.file(100, c.first...)
		b, err := tracker.RegisterFile[byte](w.tr, f.f, c.offset, 1, c.second...)
		if w.is(err, c.want); err == nil {
			w.ok(b.Unregister(w.ctx))
		}
	}
}

func TestDamagedFileIsNamedAndLosesNothing(t *testing.T) {
	w := tieredWorld(t, chunk)
	f := w.file(3 * chunk)
	path := f.f.Name()
	w.update(w.d[0], f.buffer, chunk, 2*chunk, 1)
	w.ok(f.f.Truncate(10))
	w.failsOn(w.refuses(w.h, f.Read(0, chunk), io.ErrUnexpectedEOF), path, io.ErrUnexpectedEOF)
	w.failsOn(w.refuses(w.d[0], f.Write(0, chunk), io.ErrUnexpectedEOF), path, io.ErrUnexpectedEOF)
	w.failsOn(f.Unregister(w.ctx), path, io.ErrUnexpectedEOF)
	w.read(w.h, f.buffer, chunk, 2*chunk)
	w.ok(os.WriteFile(path, pattern(len(f.whole)), 0o600))
	w.ok(f.Flush(w.ctx))
	w.stored(f)

	closed := w.file(chunk, tracker.ReadOnly())
	w.ok(closed.f.Close())
	w.failsOn(w.refuses(w.d[0], closed.Read(0, chunk), os.ErrClosed), closed.f.Name(), os.ErrClosed)
}

func TestFlushWritesASliceBack(t *testing.T) {
	w := simWorld(t)
	b := w.register(kib)
	w.update(w.d[0], b, 0, kib, 1)
	w.ok(b.Discard(w.ctx, 0, 10))
	w.ok(b.Flush(w.ctx))
	w.same(b.xs[10:], b.want[10:])
	w.moves(0, 0, func() { w.read(w.d[0], b, 10, kib) })
}
