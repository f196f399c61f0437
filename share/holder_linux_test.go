package share_test

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"github.com/residency/residency/clmem"
	"github.com/residency/residency/cumem"
	"github.com/residency/residency/device"
	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/internal/shm"
	"github.com/residency/residency/internal/testdev"
	"github.com/residency/residency/share"
	"github.com/residency/residency/tracker"
)

func TestAStoppedHolderKeepsNobodyFromAnother(t *testing.T) {
	w := newWorld(t)
	p, first, second := w.peer(mib), w.start("puppet"), w.start("puppet")
	first.do("join 1048576", "create-on-device 4096", "fill 0 4096")
	second.do("join 1048576", "open-on-device")
	first.stop()
	w.ok(p.open(p.here()).Unregister(w.ctx))
	second.kill()
	w.is("with all stopped", errOf(share.Open[byte](w.briefly(), p.tr, "buffer", w.in, p.here())), context.DeadlineExceeded)
	var buf *tracker.Buffer[byte]
	opened := w.pending(func() (err error) {
		buf, err = share.Open[byte](w.ctx, p.tr, "buffer", w.in, p.here())
		return err
	})
	first.resume()
	w.ok(opened())
	first.kill()
	p.want(p.gpu, buf, 0, testdev.Pattern(4096, 0))
}

func TestOpenEndsWhenTheLastHolderDies(t *testing.T) {
	w := newWorld(t)
	p, c := w.peer(mib), w.start("puppet")
	c.do("join 1048576", "create-on-device 4096")
	c.stop()
	opened := w.pending(func() error { return errOf(share.Open[byte](w.ctx, p.tr, "buffer", w.in, p.here())) })
	c.kill()
	w.is("Open", opened(), fs.ErrNotExist)
}

func TestOpenFindsTheBufferThatReplacedTheOneItWaitedFor(t *testing.T) {
	w := newWorld(t)
	p, maker, c := w.peer(mib), w.peer(mib), w.start("puppet")
	c.do("join 1048576", "create-on-device 4096")
	c.stop()
	opened := w.pending(func() error { return errOf(share.Open[byte](w.ctx, p.tr, "buffer", w.in, p.here())) })
	maker.create(kib, maker.here(), share.Replace())
	c.kill()
	w.ok(opened())
}

func TestTheNameOfADeadBufferIsFreeThoughItsFileIsHeld(t *testing.T) {
	w := newWorld(t)
	p, c := w.peer(mib), w.start("puppet")
	c.do("join 1048576", "create-on-device 4096")
	path := testdev.Must(shm.Locate(w.dir, "buffer"))(t)
	opener := testdev.Must(path.Open(w.ctx))(t) // as one that has stopped between two rounds of asking
	c.kill()
	p.create(kib, p.here())
	w.ok(opener.Close())
	p.open(p.here())
}

// A teardown comes while the call is in the driver, or waits for a stopped holder.
func TestCreateAndOpenLeaveNothingAfterADetach(t *testing.T) {
	t.Run("Open", func(t *testing.T) {
		w := newWorld(t)
		p, c := w.peer(mib), w.start("puppet")
		c.do("join 1048576", "create-on-device 4096")
		c.stop()
		opened := w.pending(func() error { return errOf(share.Open[byte](w.ctx, p.tr, "buffer", w.in, p.here())) })
		w.ok(p.gpu.Detach(w.ctx))
		c.resume()
		w.is("Open", opened(), tracker.ErrClosed)
		c.send("exit")
		c.succeeds()
	})
	t.Run("Create", func(t *testing.T) {
		w := newWorld(t)
		p := w.peer(mib)
		gate := p.dev.Block(sim.Alloc)
		made := w.pending(func() error { return errOf(share.Create[byte](w.ctx, p.tr, "buffer", kib, w.in, p.here())) })
		<-gate.Reached()
		w.ok(p.gpu.Detach(w.ctx))
		gate.Resume()
		w.is("Create", made(), tracker.ErrClosed)
		if n := p.dev.Counters().Allocated; n != 0 {
			t.Errorf("%d B are allocated", n)
		}
	})
}

// stranger is in a network namespace of its own.
func stranger(s *stage) {
	gpu := must(share.Attach(s.ctx, s.tr, s.dev, "budget", mib, s.in))
	if _, err := share.Open[byte](s.ctx, s.tr, "buffer", s.in, share.OnDevice(gpu)); !errors.Is(err, share.ErrMismatch) {
		panic(err)
	}
}

func TestAnotherNamespaceIsRefused(t *testing.T) {
	w := newWorld(t)
	p, c := w.peer(mib), w.command("stranger", 0)
	p.create(kib, p.here())
	c.cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags:  syscall.CLONE_NEWUSER | syscall.CLONE_NEWNET,
		UidMappings: []syscall.SysProcIDMap{{ContainerID: os.Geteuid(), HostID: os.Geteuid(), Size: 1}},
		GidMappings: []syscall.SysProcIDMap{{ContainerID: os.Getegid(), HostID: os.Getegid(), Size: 1}},
	}
	if err := c.cmd.Start(); err != nil {
		t.Skip("no user namespace:", err)
	}
	c.succeeds()
}

// A frame is a run of words that a kernel sets to one value, again and again. So whoever
// finds two values in it under a lease has met a kernel that should have ended.
const (
	frames, frameWords = 8, 4096
	stampBudget        = 64 * mib
)

var stampSource = device.Source{
	OpenCL: `kernel void stamp(global volatile uint *p, uint v, uint rounds) { while (rounds--) p[get_global_id(0)] = v; }`,
	PTX: `.version 6.0
.target sm_50
.address_size 64
.visible .entry stamp(.param .u64 p, .param .u32 v, .param .u32 rounds) {
	.reg .pred %more; .reg .b32 %r<5>; .reg .b64 %at<2>;
	ld.param.u64 %at0, [p]; ld.param.u32 %r0, [v]; ld.param.u32 %r1, [rounds];
	mov.u32 %r2, %ctaid.x; mov.u32 %r3, %ntid.x; mov.u32 %r4, %tid.x;
	mad.lo.u32 %r2, %r2, %r3, %r4;
	cvta.to.global.u64 %at0, %at0; mad.wide.u32 %at1, %r2, 4, %at0;
again:
	st.volatile.global.u32 [%at1], %r0;
	sub.u32 %r1, %r1, 1; setp.ne.u32 %more, %r1, 0; @%more bra again;
	ret;
}`,
	Go: map[string]device.Func{"stamp": func(c *device.Call) error {
		xs, v := device.Slice[uint32](c, 0), device.Scalar[uint32](c, 1)
		for range device.Scalar[uint32](c, 2) {
			for i := range xs {
				xs[i] = v
			}
		}
		return nil
	}},
}

// A press stamps and checks frames, on any backend.
type press struct {
	ctx    context.Context
	dev    device.Device
	gpu    *tracker.Memory
	kernel device.Kernel
}

func newPress(ctx context.Context, t *tracker.Tracker, dev device.Device, in share.Option) *press {
	return &press{ctx, dev, must(share.Attach(ctx, t, dev, "budget", stampBudget, in)), must(must(dev.Build(stampSource)).Kernel("stamp"))}
}

func (p *press) launch(l *tracker.Lease, v uint32, rounds int) device.Event {
	return must(p.dev.Queue().Launch(device.Launch{
		Kernel: p.kernel, Global: [3]int{frameWords}, Args: []device.Arg{l.Arg(), device.Value(v), device.Value(uint32(rounds))},
	}))
}

// value returns the one value of the frame under l.
func (p *press) value(l *tracker.Lease) uint32 {
	var xs [frameWords]uint32
	host := device.Place{Host: unsafe.Slice((*byte)(unsafe.Pointer(&xs)), l.Size())}
	must(p.dev.Queue().Copy(device.Copy{Dst: host, Src: device.Place{Mem: l.Mem(), Offset: l.Offset()}, Width: l.Size(), Block: true}))
	for i, x := range xs {
		if x != xs[0] {
			panic(fmt.Sprintf("word %d is %#x, and the first %#x", i, x, xs[0]))
		}
	}
	return xs[0]
}

// use reads a frame, or writes it with a kernel of some milliseconds.
func (p *press) use(buf *tracker.Buffer[uint32], frame int, write bool) {
	lo, rounds := frame*frameWords, 200
	if p.dev.Info().Kind == device.GPU {
		rounds = 300_000
	}
	if write {
		l := must(p.gpu.Acquire(p.ctx, buf.Write(lo, lo+frameWords)))
		l.ReleaseAfter(p.launch(l, rand.Uint32(), 1+rand.IntN(rounds)))
	} else if l, err := p.gpu.Acquire(p.ctx, buf.Read(lo, lo+frameWords)); !errors.Is(err, tracker.ErrLost) {
		check(err)
		p.value(l)
		l.Release()
	}
}

func openBackend(name string) device.Device {
	switch name {
	case "opencl":
		return must(clmem.Open(0))
	case "cuda":
		return must(cumem.Open(0))
	}
	return sim.New(sim.Config{})
}

// stamper writes or reads its own frame of the test's buffer until it is killed. Or else it makes,
// opens and closes another buffer, which only stampers keep.
func stamper(s *stage) {
	p := newPress(s.ctx, s.tr, openBackend(os.Getenv(homeVariable)), s.in)
	<-s.lines
	here := share.OnDevice(p.gpu)
	buf := must(share.Open[uint32](s.ctx, s.tr, "buffer", s.in, here))
	p.use(buf, s.id%frames, false)
	fmt.Println("ready")
	for s.id%4 != 0 {
		p.use(buf, s.id%frames, s.id%4 != 1)
	}
	for {
		other, err := share.Create[uint32](s.ctx, s.tr, "other", 2*mib, s.in, here)
		if errors.Is(err, fs.ErrExist) {
			other, err = share.Open[uint32](s.ctx, s.tr, "other", s.in, here)
		}
		if !errors.Is(err, fs.ErrNotExist) {
			check(err)
			p.use(other, 0, false)
			p.use(other, 0, true)
			check(other.Unregister(s.ctx))
		}
	}
}

func TestKillsOfCreatorsWritersAndReadersOnADevice(t *testing.T) {
	t.Run("sim", func(t *testing.T) { testDeviceKills(t, "sim", sim.New(sim.Config{}), 64) })
	t.Run("opencl", func(t *testing.T) {
		dev := testdev.OpenCL(t, 1)[0]
		if dev.Info().Card == "" {
			t.Skip("the device is no CPU")
		}
		testDeviceKills(t, "opencl", dev, 32)
	})
	t.Run("cuda", func(t *testing.T) { testDeviceKills(t, "cuda", testdev.CUDA(t, 1)[0], 200) })
}

func testDeviceKills(t *testing.T, backend string, dev device.Device, kills int) {
	const running, started = 5, 10 // the others wait with their contexts made
	t.Setenv(homeVariable, backend)
	w, tr := newWorld(t), tracker.New()
	p := newPress(w.ctx, tr, dev, w.in)
	free := func() (n int64) {
		if gauge := dev.Info().Gauge; gauge != nil {
			n = testdev.Must(gauge.Available())(t)
		}
		return n
	}
	before := free()
	buf := testdev.Must(share.Create[uint32](w.ctx, tr, "buffer", frames*frameWords, w.in, share.OnDevice(p.gpu)))(t)
	var all []*child
	losses, admitted := 0, 0
	for id := range kills {
		for len(all) < min(id+started, kills) {
			all = append(all, w.startAs("stamper", len(all)))
		}
		for ; admitted < min(id+running, kills); admitted++ {
			all[admitted].send("go")
		}
		all[id].await()
		time.Sleep(time.Duration(rand.IntN(3000)) * time.Microsecond)
		w.ok(all[id].cmd.Process.Kill()) // and not wait, so that the lease races with the end of the process
		frame := buf.ReadWrite(id%frames*frameWords, (id%frames+1)*frameWords)
		l, err := p.gpu.Acquire(w.ctx, frame)
		if errors.Is(err, share.ErrAbandoned) {
			losses++
			l, err = p.gpu.Acquire(w.ctx, buf.Write(id%frames*frameWords, (id%frames+1)*frameWords))
		} else if err == nil {
			p.value(l)
		}
		w.ok(err)
		w.ok(p.launch(l, uint32(id), 1).Wait(w.ctx))
		all[id].kill()
		if got := p.value(l); got != uint32(id) {
			t.Fatalf("a dead process has written %#x", got)
		}
		l.Release()
	}
	if t.Logf("%d of %d kills lost bytes", losses, kills); losses == 0 {
		t.Error("no kill met a write")
	}
	w.ok(buf.Unregister(w.ctx))
	if after := free(); after < before-2*mib { // a first launch may take a unit
		t.Errorf("the card had %d B free, and now has %d", before, after)
	}
	whole := testdev.Must(tracker.Allocate[byte](tr, stampBudget))(t)
	w.ok(errors.Join(try(w.ctx, p.gpu, whole.Read(0, stampBudget)), tr.Close(w.ctx), share.Reclaim(w.in)))
}
