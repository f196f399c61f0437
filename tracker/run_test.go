package tracker_test

import (
	"errors"
	"slices"
	"testing"

	"github.com/residency/residency/device"
	"github.com/residency/residency/device/sim"
	td "github.com/residency/residency/internal/testdev"
	"github.com/residency/residency/tracker"
)

// A runRig is a buffer of 0, 1, 2, ... and a device with one native kernel.
type runRig struct {
	*testing.T
	tr     *tracker.Tracker
	dev    *sim.Device
	gpu    *tracker.Memory
	buf    *tracker.Buffer[int32]
	kernel device.Kernel
}

var errNegativeFactor = errors.New("negative factor")

// scaleNative sets its first argument to its second times its third. It does so even for a
// negative factor, but then fails.
func scaleNative(c *sim.Call) error {
	factor := device.Scalar[int32](&c.Call, 2)
	c.Enqueue(func(work *device.Call) error {
		for i, x := range device.Slice[int32](work, 1) {
			device.Slice[int32](work, 0)[i] = factor * x
		}
		return nil
	})
	if factor < 0 {
		return errNegativeFactor
	}
	return nil
}

func newRunRig(t *testing.T) *runRig {
	r := &runRig{T: t, tr: tracker.New(), dev: sim.New(sim.Config{})}
	r.gpu = td.Must(r.tr.Attach(r.dev))(t)
	r.buf = td.Must(tracker.Register(r.tr, []int32{0, 1, 2, 3, 4, 5, 6, 7}))(t)
	p := td.Must(r.dev.Build(device.Source{Native: map[string][]device.Native{"scale": {sim.Func(scaleNative)}}}))(t)
	r.kernel = td.Must(p.Kernel("scale"))(t)
	return r
}

// scale returns a command that writes two elements from two others.
func (r *runRig) scale(to, from int, factor int32) tracker.Command {
	return tracker.Command{
		Kernel: r.kernel,
		Data:   []tracker.Access{r.buf.Write(to, to+2), r.buf.Read(from, from+2)},
		Values: []device.Arg{device.Value(factor)},
	}
}

// endsWith checks the buffer, and that no lease is left on it.
func (r *runRig) endsWith(want ...int32) {
	r.Helper()
	l := td.Must(r.tr.Host().Acquire(r.Context(), r.buf.ReadWrite(0, len(want)).Try()))(r)
	if got := r.buf.Slice(l); !slices.Equal(got, want) {
		r.Errorf("got %v, want %v", got, want)
	}
	l.Release()
	td.OK(r, errors.Join(append(r.dev.Violations(), r.tr.Close(r.Context()))...))
}

func TestRunOrdersCommandsAcrossQueuesAndWaitsForNone(t *testing.T) {
	r := newRunRig(t)
	stall := r.dev.Stall(sim.Upload | sim.Launch)
	second := r.scale(4, 2, 3)
	second.Queue = td.Must(r.dev.NewQueue(device.QueueConfig{}))(t)
	for _, c := range []tracker.Command{r.scale(2, 6, 10), second, r.scale(2, 0, 8)} {
		if done, err := td.Must(r.gpu.Run(t.Context(), c))(t).Poll(); done {
			t.Fatalf("a command ended, with %v, on a stalled device", err)
		}
	}
	stall.Resume()
	r.endsWith(0, 1, 0, 8, 180, 210, 6, 7)
}

func TestRunMakesArgumentsFromLeases(t *testing.T) {
	r := newRunRig(t)
	column := r.buf.View(1, tracker.Dim{Count: 2, Stride: 4})
	td.Must(r.gpu.Run(t.Context(), tracker.Command{
		Kernel: r.kernel,
		Data:   []tracker.Access{column.Read().Packed(), r.buf.Write(2, 4)},
		DataArgs: func(ls tracker.Leases) []device.Arg {
			return []device.Arg{ls[1].Arg(), ls[0].Arg(), device.Value(int32(ls[0].Strides()[0]))}
		},
	}))(t)
	r.endsWith(0, 1, 4, 20, 4, 5, 6, 7)
}

func TestRunOfAFailedKernelLosesOnlyWhatItWrites(t *testing.T) {
	r := newRunRig(t)
	td.Is(t, "the event", td.Must(r.gpu.Run(t.Context(), r.scale(6, 0, -1)))(t).Wait(t.Context()), errNegativeFactor)
	_, err := r.tr.Host().Acquire(t.Context(), r.buf.Read(6, 8))
	td.Is(t, "reading the output", err, tracker.ErrLost)
	td.Must(r.gpu.Run(t.Context(), r.scale(6, 0, 9)))(t)
	r.endsWith(0, 1, 2, 3, 4, 5, 0, 9)
}

func TestRunThatLaunchesNothingChangesNothing(t *testing.T) {
	r := newRunRig(t)
	for what, c := range map[string]struct {
		on   *tracker.Memory
		edit func(*tracker.Command)
		want error
	}{
		"the host":               {r.tr.Host(), func(*tracker.Command) {}, tracker.ErrInvalid},
		"no memory":              {nil, func(*tracker.Command) {}, tracker.ErrInvalid},
		"no kernel":              {r.gpu, func(c *tracker.Command) { c.Kernel = nil }, tracker.ErrInvalid},
		"a bad range":            {r.gpu, func(c *tracker.Command) { c.Data[1] = r.buf.Read(0, 99) }, tracker.ErrRange},
		"a bad value":            {r.gpu, func(c *tracker.Command) { c.Values[0].Local = -1 }, device.ErrInvalid},
		"another device's queue": {r.gpu, func(c *tracker.Command) { c.Queue = sim.New(sim.Config{}).Queue() }, device.ErrInvalid},
	} {
		command := r.scale(0, 4, 2)
		c.edit(&command)
		_, err := c.on.Run(t.Context(), command)
		td.Is(t, what, err, c.want)
	}
	func() {
		defer func() { td.Is(t, "the panic", recover().(error), errNegativeFactor) }()
		c := r.scale(0, 4, 2)
		c.DataArgs = func(tracker.Leases) []device.Arg { panic(errNegativeFactor) }
		td.Must(r.gpu.Run(t.Context(), c))(t)
	}()
	r.endsWith(0, 1, 2, 3, 4, 5, 6, 7)
}
