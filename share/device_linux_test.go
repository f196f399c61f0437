package share_test

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"strings"
	"testing"

	"github.com/residency/residency/device"
	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/internal/pages"
	"github.com/residency/residency/internal/testdev"
	"github.com/residency/residency/share"
	"github.com/residency/residency/task"
	"github.com/residency/residency/tracker"
)

func (p *peer) here() share.Option { return share.OnDevice(p.gpu) }

// second returns p, but with another device in place of its own.
func (p *peer) second(c sim.Config) *peer {
	o := *p
	o.dev = sim.New(c)
	o.gpu = testdev.Must(p.tr.Attach(o.dev))(p.T)
	return &o
}

func (p *peer) wantMoved(up, down, local int64) {
	p.Helper()
	if c := p.dev.Counters(); c.Uploaded != up || c.Downloaded != down || c.Local != local {
		p.Errorf("%d B went up, %d down and %d within; want %d, %d and %d", c.Uploaded, c.Downloaded, c.Local, up, down, local)
	}
}

func TestADevicesBufferIsUsedInPlace(t *testing.T) {
	for _, opts := range [][]tracker.Option{nil, {tracker.Debug()}} {
		w := newWorld(t)
		a, b := w.peer(mib, opts...), w.peer(mib, opts...)
		ofA := a.create(mib, a.here())
		ofB := b.open(b.here())
		b.want(b.gpu, ofB, 0, make([]byte, mib))
		a.write(a.gpu, ofA, 0, testdev.Pattern(mib, 0))
		b.want(b.gpu, ofB, 0, testdev.Pattern(mib, 0))
		b.write(b.gpu, ofB, 4096, filled(100, 7))
		a.want(a.gpu, ofA, 4096, filled(100, 7))

		l := b.lease(b.gpu, ofB.Rows(256, []int32{9, 3}).Read())
		if got := l.Slots(); l.Offset() != 0 || got[0] != 9 || got[1] != 3 {
			t.Errorf("rows lie in the slots %v from offset %d", got, l.Offset())
		}
		l.Release()
		w.ok(try(w.ctx, b.gpu, ofB.View(128, tracker.Dim{Count: 8, Stride: 1}, tracker.Dim{Count: 9, Stride: 1000}).ReadWrite().Packed()))
		w.ok(try(w.ctx, b.gpu, ofB.ReadWrite(3, mib).Unaligned()))
		w.ok(errors.Join(ofB.Flush(w.ctx), b.gpu.Pin(w.ctx, ofB), b.gpu.Evict(w.ctx, ofB), b.gpu.Prefetch(w.ctx, ofB.Read(0, mib))))
		if opts == nil { // Debug reads what is leased
			a.wantMoved(0, 0, 0)
			b.wantMoved(0, 0, 0)
		}
	}
}

func TestAMisalignedLeaseOnTheHomeDeviceGetsACopy(t *testing.T) {
	w := newWorld(t)
	a, b := w.peer(2*mib), w.peer(2*mib)
	ofA := a.create(mib, a.here())
	l := a.lease(a.gpu, ofA.Write(3, 1003))
	if l.Offset()%a.dev.Info().Align != 0 {
		t.Errorf("the lease starts at %d", l.Offset())
	}
	copy(bytesOf(a.dev, ofA, l), filled(1000, 5))
	l.Release()
	b.want(b.gpu, b.open(b.here()), 0, append(make([]byte, 3), filled(1000, 5)...))
	a.wantMoved(0, 0, 1000)
}

func TestTheHostCachesADevicesBuffer(t *testing.T) {
	w := newWorld(t)
	a, b := w.peer(8*mib, tracker.HostBudget(4*mib)), w.peer(8*mib)
	ofA := a.create(8*mib, a.here())
	ofB := b.open(b.here())
	for lo := 0; lo < 8*mib; lo += mib { // more than the host may have
		a.write(a.host, ofA, lo, testdev.Pattern(mib, lo))
	}
	a.wantMoved(8*mib, 0, 0)
	b.want(b.host, ofB, 0, testdev.Pattern(mib, 0))
	a.write(a.gpu, ofA, 128, testdev.Pattern(5, 128))
	b.want(b.host, ofB, 0, testdev.Pattern(mib, 0))
	b.wantMoved(0, mib+5, 0)
	w.ok(ofA.Discard(w.ctx, 10, 20))
	w.is("discarded bytes", try(w.ctx, b.host, ofB.Read(19, 30)), share.ErrAbandoned)
}

func TestOtherDevicesUseADevicesBuffer(t *testing.T) {
	const size = 9*mib + 7 // several pieces
	w := newWorld(t)
	a, b := w.peer(10*mib), w.peer(10*mib)
	ofA := a.create(size, a.here())
	ofB, other := b.open(b.here()), b.second(sim.Config{})
	a.write(a.gpu, ofA, 0, testdev.Pattern(size, 0))
	other.want(other.gpu, ofB, 0, testdev.Pattern(size, 0))
	other.write(other.gpu, ofB, 1, filled(size-1, 3))
	a.want(a.gpu, ofA, 128, filled(size-128, 3))
	other.wantMoved(size, size-1, 0)
	if s := other.gpu.Stats(); s.Uploaded != size || s.Downloaded != size-1 {
		t.Errorf("the statistics have %d B up and %d down", s.Uploaded, s.Downloaded)
	}

	w.ok(other.gpu.Evict(w.ctx, ofB))
	l := other.lease(other.gpu, ofB.Rows(128, []int32{70, 2, 31}).Write())
	copy(other.dev.Bytes(l.Mem())[l.Offset()+128*int64(l.Slots()[1]):], filled(128, 9))
	l.Release()
	a.want(a.gpu, ofA, 128, append(filled(128, 3), append(filled(128, 9), 3)...))

	gate := other.dev.Stall(sim.Upload)
	w.is("a copy that is cut short", try(w.briefly(), other.gpu, ofB.Read(0, size)), context.DeadlineExceeded)
	gate.Resume()
	other.want(other.gpu, ofB, mib, filled(size-mib, 3))
	w.ok(other.gpu.Detach(w.ctx))
}

func TestALeaseEndsForOthersWhenItsKernelHas(t *testing.T) {
	w := newWorld(t)
	a, b := w.peer(mib), w.peer(mib)
	ofA := a.create(mib, a.here())
	ofB, gate := b.open(b.here()), a.dev.Stall(sim.Fill)
	l := a.lease(a.gpu, ofA.Write(0, 1000))
	l.ReleaseAfter(testdev.Must(a.dev.Queue().Fill(device.Fill{Mem: l.Mem(), Size: 1000, Value: 4}))(t))
	w.ok(try(w.ctx, b.gpu, ofB.Write(1000, 2000).Unaligned().Try()))
	result := w.pending(func() error { return try(w.ctx, b.gpu, ofB.Read(999, 1000).Unaligned()) })
	gate.Resume()
	w.ok(result())
	b.want(b.gpu, ofB, 0, filled(1000, 4))
}

func TestTasksGoToADevicesBufferAndNeedNoRoomForIt(t *testing.T) {
	w := newWorld(t)
	p := w.peer(mib + 4*kib)
	other := p.second(sim.Config{})
	buf := testdev.Must(share.Create[int32](w.ctx, p.tr, "buffer", mib/4, w.in, p.here()))(t)
	rt := testdev.Must(task.New(p.tr, task.Config{}))(t)
	const half = mib / 8
	for i := range 6 { // one at a time, since an idle device may take a task from one that has several
		out, in := i%2*half, (i+1)%2*half
		args := []task.Arg{task.Data(buf.Write(out, out+half)), task.Data(buf.Read(in, in+half))}
		w.ok(testdev.Must(rt.Submit(w.ctx, task.Task{Kernel: add, Global: [3]int{half}, Args: args}))(t).Wait(w.ctx))
	}
	l := p.lease(p.host, buf.Read(half-1, half+1))
	if got := buf.Slice(l); got[0] != 10 || got[1] != 12 {
		t.Errorf("got %v", got)
	}
	l.Release()
	w.ok(rt.Close(w.ctx))
	p.wantMoved(0, 8, 0)
	other.wantMoved(0, 0, 0)
}

func TestAHoldOnTheHomeDeviceTakesNoRoom(t *testing.T) {
	w := newWorld(t)
	p := w.peer(mib)
	buf := p.create(mib, p.here())
	h := testdev.Must(p.gpu.Hold(w.ctx, buf.Read(256, mib)))(t)
	p.write(p.gpu, buf, 256, filled(10, 1))
	testdev.Same(t, p.dev.Bytes(h.Mem())[h.Offset():][:10], filled(10, 1))
	w.is("Adopt", errOf(p.gpu.Adopt(w.ctx, buf.Read(0, 10), h.Mem(), 0)), tracker.ErrOverlap)
	w.ok(h.Release(w.ctx, tracker.WriteBack, tracker.Drop))
	w.is("a second release", h.Release(w.ctx), tracker.ErrClosed)
	p.wantMoved(0, mib-256, 0)
}

// noCard is a device that cannot share its memory.
type noCard struct{ device.Device }

func (d noCard) Info() device.Info {
	info := d.Device.Info()
	info.Card = ""
	return info
}

func TestAWrongDeviceIsRefused(t *testing.T) {
	w := newWorld(t)
	p, alone := w.peer(mib), w.peer(0)
	p.create(kib, p.here())
	testdev.Must(share.Create[byte](w.ctx, p.tr, "plain", kib, w.in))(t)
	unable := testdev.Must(p.tr.Attach(noCard{sim.New(sim.Config{})}))(t)
	elsewhere := testdev.Must(share.Attach(w.ctx, p.tr, sim.New(sim.Config{}), "another", mib, w.in))(t)
	for _, c := range []struct {
		err, want error
		text      string
	}{
		{errOf(share.Open[byte](w.ctx, p.tr, "buffer", w.in)), share.ErrMismatch, "OnDevice"},
		{errOf(share.Open[byte](w.ctx, p.tr, "plain", w.in, p.here())), share.ErrMismatch, "not a buffer on a device"},
		{errOf(share.Open[int32](w.ctx, p.tr, "buffer", w.in, p.here())), share.ErrMismatch, "elements"},
		{errOf(share.Open[byte](w.ctx, p.tr, "buffer", w.in, share.OnDevice(elsewhere))), share.ErrMismatch, "card"},
		{errOf(share.Open[byte](w.ctx, alone.tr, "buffer", w.in, alone.here())), share.ErrMismatch, "card"},
		{errOf(share.Open[byte](w.ctx, p.tr, "buffer", w.in, share.OnDevice(unable))), errors.ErrUnsupported, "cannot share"},
		{errOf(share.Create[byte](w.ctx, p.tr, "new", 1, w.in, share.OnDevice(unable))), errors.ErrUnsupported, "cannot share"},
		{errOf(share.Create[byte](w.ctx, p.tr, "new", 1, w.in, share.OnDevice(p.host))), share.ErrInvalid, "host"},
		{errOf(share.Create[byte](w.ctx, p.tr, "new", 1, w.in, share.OnDevice(nil))), share.ErrInvalid, "Attach"},
		{errOf(share.Create[byte](w.ctx, nil, "new", 1, w.in, p.here())), share.ErrInvalid, "nil"},
		{errOf(share.Create[byte](w.ctx, p.tr, "new", 1, w.in, alone.here())), share.ErrInvalid, "another tracker"},
		{errOf(share.Create[*int](w.ctx, p.tr, "new", 1, w.in, p.here())), tracker.ErrType, "pointers"},
		{errOf(share.Open[byte](w.ctx, p.tr, "new", w.in, p.here())), fs.ErrNotExist, ""},
		{p.gpu.Detach(w.ctx), tracker.ErrBusy, `home of buffer "buffer"`},
	} {
		if !errors.Is(c.err, c.want) || !strings.Contains(c.err.Error(), c.text) {
			t.Errorf("got %v, want %v with %q", c.err, c.want, c.text)
		}
	}
	w.wantFiles(4)
}

func TestReadOnlyMapsADevicesBufferReadOnly(t *testing.T) {
	w := newWorld(t)
	a, b := w.peer(mib), w.peer(mib)
	a.write(a.gpu, a.create(mib, a.here()), 0, filled(10, 1))
	buf := b.open(b.here(), share.BufferOptions(tracker.ReadOnly()))
	b.want(b.gpu, buf, 0, filled(10, 1))
	w.is("a write", try(w.ctx, b.gpu, buf.Write(0, 1)), tracker.ErrReadOnly)
	l := b.lease(b.gpu, buf.Read(0, mib))
	defer l.Release()
	if pages.ReadOnly(bytesOf(b.dev, buf, l)) != mib {
		t.Error("the mapping can be written")
	}
}

func TestALostDeviceTakesOnlyWhatItsProcessWasWriting(t *testing.T) {
	w := newWorld(t)
	a, b := w.peer(mib), w.peer(mib)
	ofA := a.create(mib, a.here())
	ofB := b.open(b.here())
	a.write(a.host, ofA, 0, filled(mib, 1))
	l := a.lease(a.gpu, ofA.Write(0, 128))
	a.dev.Lose()
	l.Release()
	w.is("the host", try(w.ctx, a.host, ofA.Write(200, 300)), tracker.ErrLost)
	w.is("Unregister", ofA.Unregister(w.ctx), tracker.ErrLost)
	w.is("what it was writing", try(w.ctx, b.gpu, ofB.Read(0, 1)), tracker.ErrLost)
	b.want(b.gpu, ofB, 128, filled(mib-128, 1))
}

func TestAHugeBufferOnADeviceTakesNoRoomInTheDirectory(t *testing.T) {
	w := newWorld(t)
	maker, p := w.peer(1<<30), w.peer(1<<30)
	maker.create(1<<30, maker.here())
	for range 3 {
		buf := p.open(p.here())
		w.ok(errors.Join(try(w.ctx, p.gpu, buf.Write(128, 1<<29)), buf.Unregister(w.ctx)))
	}
	for _, f := range w.wantFiles(2) {
		if size := testdev.Must(f.Info())(t).Size(); size > 8*kib {
			t.Errorf("%s has %d B", f.Name(), size)
		}
	}
}

func TestClosingADevicesBufferLeavesNoDescriptor(t *testing.T) {
	w := newWorld(t)
	p := w.peer(mib)
	cycle := func() int {
		made := p.create(0, p.here())
		w.ok(errors.Join(p.open(p.here()).Unregister(w.ctx), made.Unregister(w.ctx)))
		p.dev.Fail(sim.Fault{Ops: sim.Alloc, Err: device.ErrInvalid})
		w.is("Create", errOf(share.Create[byte](w.ctx, p.tr, "buffer", mib, w.in, p.here())), device.ErrInvalid)
		return len(testdev.Must(os.ReadDir("/proc/self/fd"))(t))
	}
	if first, second := cycle(), cycle(); second > first || p.dev.Counters().Allocated != 0 {
		t.Errorf("%d descriptors and then %d, with %d B allocated", first, second, p.dev.Counters().Allocated)
	}
}

func TestCopiesOfABufferGiveWayOnceItsHomeIsLost(t *testing.T) {
	w := newWorld(t)
	p := w.peer(mib, tracker.HostBudget(4*mib))
	full, leaving := p.second(sim.Config{Capacity: 2 * mib}), p.second(sim.Config{})
	buf := p.create(mib, p.here())
	for _, m := range []*tracker.Memory{p.host, full.gpu, leaving.gpu} {
		w.ok(try(w.ctx, m, buf.Read(0, mib)))
	}
	p.dev.Lose()
	w.ok(errors.Join(p.host.Evict(w.ctx, buf), leaving.gpu.Detach(w.ctx)))
	w.ok(try(w.ctx, full.gpu, p.private(3*mib/2).Read(0, 3*mib/2)))
	w.is("the buffer", try(w.ctx, p.host, buf.Read(0, 1)), tracker.ErrLost)
	w.is("Unregister", buf.Unregister(w.ctx), tracker.ErrLost)
}

func TestUnregisterEndsAHoldOnTheHomeDevice(t *testing.T) {
	w := newWorld(t)
	p := w.peer(mib)
	buf := p.create(kib, p.here())
	h := testdev.Must(p.gpu.Hold(w.ctx, buf.Read(0, kib)))(t)
	w.ok(buf.Unregister(w.ctx))
	w.ok(h.Release(w.ctx, tracker.WriteBack))
}
