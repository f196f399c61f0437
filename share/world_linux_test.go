package share_test

import (
	"bytes"
	"context"
	"os"
	"testing"
	"time"

	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/internal/testdev"
	"github.com/residency/residency/share"
	"github.com/residency/residency/tracker"
)

const kib, mib = 1 << 10, 1 << 20

// A world is a directory of segments, which has to be empty when the test ends.
type world struct {
	*testing.T
	ctx context.Context // ends long after any sound wait, so that a hang fails the test
	dir string
	in  share.Option
}

func newWorld(t *testing.T) *world {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(t.Context()), 2*time.Minute)
	dir, err := os.MkdirTemp("/dev/shm", "share-test-") //nolint:usetesting // t.TempDir need not be on a tmpfs
	w := &world{T: t, ctx: ctx, dir: testdev.Must(dir, err)(t)}
	w.in = share.Dir(w.dir)
	t.Cleanup(func() {
		cancel()
		if !t.Failed() {
			w.wantFiles(0)
		}
		w.ok(os.RemoveAll(w.dir))
	})
	return w
}

func (w *world) ok(err error) {
	w.Helper()
	testdev.OK(w.T, err)
}

func (w *world) is(what string, err, want error) {
	w.Helper()
	testdev.Is(w.T, what, err, want)
}

func (w *world) wantFiles(n int) []os.DirEntry {
	w.Helper()
	files := testdev.Must(os.ReadDir(w.dir))(w.T)
	if len(files) != n {
		w.Fatalf("the directory has %v, want %d files", files, n)
	}
	return files
}

// briefly is for waits that are not going to succeed.
func (w *world) briefly() context.Context {
	ctx, cancel := context.WithTimeout(w.ctx, 30*time.Millisecond)
	w.Cleanup(cancel)
	return ctx
}

// pending runs f, which should still be waiting a moment later, and returns a
// function that waits for its result.
func (w *world) pending(f func() error) func() error {
	w.Helper()
	done := make(chan error, 1)
	go func() { done <- f() }()
	select {
	case err := <-done:
		w.Fatalf("did not wait, and gave %v", err)
	case <-w.briefly().Done():
	}
	return func() error { return <-done }
}

// A peer is a tracker with one simulated device. To package share, each is like a
// process of its own.
type peer struct {
	*world
	tr        *tracker.Tracker
	host, gpu *tracker.Memory
	dev       *sim.Device
}

// peer joins a budget of that size, unless it is zero.
func (w *world) peer(budget int64, opts ...tracker.Option) *peer {
	w.Helper()
	p := &peer{world: w, tr: tracker.New(opts...), dev: sim.New(sim.Config{})}
	p.host = p.tr.Host()
	if budget == 0 {
		p.gpu = testdev.Must(p.tr.Attach(p.dev))(w.T)
	} else {
		p.gpu = testdev.Must(share.Attach(w.ctx, p.tr, p.dev, "budget", budget, w.in))(w.T)
	}
	w.Cleanup(func() {
		if w.Failed() {
			_ = p.tr.Close(w.briefly()) // leases may be left
			return
		}
		w.ok(p.tr.Close(w.ctx))
		if v := p.dev.Violations(); len(v) > 0 {
			w.Error(v)
		}
	})
	return p
}

func (p *peer) create(n int, opts ...share.Option) *tracker.Buffer[byte] {
	p.Helper()
	return testdev.Must(share.Create[byte](p.ctx, p.tr, "buffer", n, append(opts, p.in)...))(p.T)
}

func (p *peer) open(opts ...share.Option) *tracker.Buffer[byte] {
	p.Helper()
	return testdev.Must(share.Open[byte](p.ctx, p.tr, "buffer", append(opts, p.in)...))(p.T)
}

func (p *peer) private(n int) *tracker.Buffer[byte] {
	return testdev.Must(tracker.Register(p.tr, make([]byte, n)))(p.T)
}

func (p *peer) lease(m *tracker.Memory, a tracker.Access) *tracker.Lease {
	p.Helper()
	return testdev.Must(m.Acquire(p.ctx, a))(p.T)
}

// try acquires and releases.
func try(ctx context.Context, m *tracker.Memory, a tracker.Access) error {
	l, err := m.Acquire(ctx, a)
	if err == nil {
		l.Release()
	}
	return err
}

// bytesOf returns the bytes under a lease on the host or on dev.
func bytesOf(dev *sim.Device, buf *tracker.Buffer[byte], l *tracker.Lease) []byte {
	if l.Mem() == nil {
		return buf.Slice(l)
	}
	return dev.Bytes(l.Mem())[l.Offset():][:l.Size()]
}

func (p *peer) write(m *tracker.Memory, buf *tracker.Buffer[byte], lo int, data []byte) {
	p.Helper()
	l := p.lease(m, buf.Write(lo, lo+len(data)))
	copy(bytesOf(p.dev, buf, l), data)
	l.Release()
}

func (p *peer) want(m *tracker.Memory, buf *tracker.Buffer[byte], lo int, data []byte) {
	p.Helper()
	l := p.lease(m, buf.Read(lo, lo+len(data)))
	defer l.Release()
	testdev.Same(p.T, bytesOf(p.dev, buf, l), data)
}

func filled(n int, v byte) []byte { return bytes.Repeat([]byte{v}, n) }
