package transfer

import (
	"context"
	"log/slog"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/residency/residency/device"
	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/internal/testdev"
)

// A fixedBudget always has room, or never.
type fixedBudget bool

func (fixedBudget) Limit() int64         { return DefaultStaging }
func (b fixedBudget) Reserve(int64) bool { return bool(b) }
func (fixedBudget) Unreserve(int64)      {}

// A rig is a link to a device, which is closed with the test.
type rig struct {
	testing.TB
	*Link
	sim *sim.Device // nil on a real device
}

func newRig(t testing.TB, dev device.Device, staging int64, room bool) *rig {
	r := &rig{TB: t, Link: New(dev, Config{Staging: staging, Budget: fixedBudget(room), Log: slog.New(slog.DiscardHandler)})}
	r.sim, _ = dev.(*sim.Device)
	t.Cleanup(func() {
		testdev.OK(t, r.Close())
		if r.sim != nil && len(r.sim.Violations()) > 0 {
			t.Error(r.sim.Violations())
		}
	})
	return r
}

func simRig(t testing.TB, pinning device.Pinning) *rig {
	return newRig(t, sim.New(sim.Config{Pinning: pinning}), DefaultStaging, true)
}

// everywhere runs f with each kind of staging, and on the real drivers.
func everywhere(t *testing.T, f func(*rig)) {
	pinning := func(p device.Pinning) device.Device { return sim.New(sim.Config{Pinning: p, Shuffle: 1}) }
	t.Run("cold", func(t *testing.T) { f(newRig(t, pinning(device.PinHost), DefaultStaging, true)) })
	t.Run("one warm stage", func(t *testing.T) {
		r := newRig(t, pinning(device.PinHost), stageSize, true)
		r.Warm(stageSize)
		f(r)
	})
	t.Run("no pinning", func(t *testing.T) { f(newRig(t, pinning(device.PinNone), DefaultStaging, true)) })
	t.Run("no staging", func(t *testing.T) { f(newRig(t, pinning(device.PinHost), 0, true)) })
	t.Run("no room", func(t *testing.T) { f(newRig(t, pinning(device.PinMirrored), DefaultStaging, false)) })
	t.Run("opencl", func(t *testing.T) { f(newRig(t, testdev.OpenCL(t, 1)[0], DefaultStaging, true)) })
	t.Run("cuda", func(t *testing.T) { f(newRig(t, testdev.CUDA(t, 1)[0], DefaultStaging, true)) })
}

func noise(n int64) []byte {
	var seed [32]byte
	for i := range seed {
		seed[i] = byte(n >> (i % 8 * 8))
	}
	b := make([]byte, n)
	_, _ = rand.NewChaCha8(seed).Read(b) // it never fails
	return b
}

// alloc returns device memory that holds data.
func (r *rig) alloc(data []byte) device.Mem {
	mem := testdev.Must(r.dev.Alloc(device.Allocation{Size: int64(len(data))}))(r)
	r.Cleanup(func() { testdev.OK(r, r.dev.Free(mem)) })
	testdev.Must(r.dev.Queue().Copy(device.Copy{Dst: device.Place{Mem: mem}, Src: device.Place{Host: data}, Width: mem.Size(), Block: true}))(r)
	return mem
}

func (r *rig) read(mem device.Mem) []byte {
	data := make([]byte, mem.Size())
	testdev.Must(r.dev.Queue().Copy(device.Copy{Dst: device.Place{Host: data}, Src: device.Place{Mem: mem}, Width: mem.Size(), Block: true}))(r)
	return data
}

// host returns noise, pinned if that is asked for and the device can.
func (r *rig) host(n int64, pinned bool) Host {
	h := Host{Bytes: noise(n), Pinned: pinned}
	if pinned && r.dev.Info().Pinning != device.PinNone {
		pin := testdev.Must(r.dev.Pin(device.Pin{Host: h.Bytes}))(r)
		r.Cleanup(func() { testdev.OK(r, pin.Unpin()) })
	}
	return h
}

// atMost runs f, and on sim checks how many copies it made.
func (r *rig) atMost(copies int64, f func() error) {
	r.Helper()
	if r.sim == nil {
		testdev.OK(r, f())
		return
	}
	before := r.sim.Counters().Copies
	testdev.OK(r, f())
	if got := r.sim.Counters().Copies - before; got > copies {
		r.Errorf("%d copies, want at most %d", got, copies)
	}
}

// model does rect in the plainest way.
func model(dst, src []byte, r Rect) {
	for row := range r.Rows {
		copy(dst[r.Dst+row*r.DstPitch:][:r.Width], src[r.Src+row*r.SrcPitch:])
	}
}

func reversed(parts []Part) []Part {
	parts = slices.Clone(parts)
	for i := range parts {
		parts[i].Rect.reverse()
	}
	return parts
}

// roundTrip uploads parts, inverts the host's bytes, and downloads the parts again. Each
// time it checks every byte at the receiving end, named by a part or not.
func (r *rig) roundTrip(parts []Part, copies int64) {
	r.Helper()
	mems, hosts, want := map[device.Mem][]byte{}, map[*byte][]byte{}, map[*byte][]byte{}
	for _, p := range parts {
		if mems[p.Mem] == nil {
			mems[p.Mem] = r.read(p.Mem)
		}
		hosts[&p.Host.Bytes[0]] = p.Host.Bytes
		model(mems[p.Mem], p.Host.Bytes, p.Rect)
	}
	r.atMost(copies, func() error { return r.Upload(context.Background(), parts, 0) })
	for mem, data := range mems {
		testdev.Same(r, r.read(mem), data)
	}

	for key, data := range hosts {
		for i := range data {
			data[i] = ^data[i]
		}
		want[key] = slices.Clone(data)
	}
	parts = reversed(parts)
	for _, p := range parts {
		model(want[&p.Host.Bytes[0]], mems[p.Mem], p.Rect)
	}
	r.atMost(copies, func() error { return r.Download(context.Background(), parts, 0) })
	for key, data := range hosts {
		testdev.Same(r, data, want[key])
	}
}

// rows returns n rows from random places in a new slice, at one pitch on the device.
func (r *rig) rows(n int, width, pitch int64, pinned bool) []Part {
	host, mem := r.host(2*int64(n)*width, pinned), r.alloc(noise(int64(n)*pitch+7))
	parts := make([]Part, n)
	for i, from := range rand.New(rand.NewPCG(1, 2)).Perm(2 * n)[:n] {
		parts[i] = Part{Mem: mem, Host: host, Rect: Rect{Dst: 3 + int64(i)*pitch, Src: int64(from) * width, Width: width, Rows: 1}}
	}
	return parts
}

// column returns one rect of rows at a pitch on the host, and packed on the device.
func (r *rig) column(rows, width, pitch int64, pinned bool) []Part {
	rect := Rect{Src: 1, Width: width, Rows: rows, DstPitch: width, SrcPitch: pitch}
	return []Part{{Mem: r.alloc(noise(rows*width + 5)), Host: r.host(rows*pitch+1, pinned), Rect: rect}}
}

func shuffled[T any](s []T) []T {
	rand.New(rand.NewPCG(3, 4)).Shuffle(len(s), func(i, j int) { s[i], s[j] = s[j], s[i] })
	return s
}
