package fuzz

import (
	"errors"
	"slices"
	"testing"

	"github.com/residency/residency/device"
	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/evict"
	"github.com/residency/residency/task"
	"github.com/residency/residency/tracker"
)

// viewCalls are the calls that take an access, other than acquires, which every test gives views.
// Each brings the model up to date.
var viewCalls = []struct {
	modes []mode
	call  func(*world, *access)
}{
	{[]mode{read, write}, (*world).describeView},
	{[]mode{read, write}, (*world).holdView},
	{[]mode{read, write}, func(w *world, a *access) { w.prefetched(a) }},
	{[]mode{read}, func(w *world, a *access) { w.did(a.m.Hint(a.a, evict.Never)) }},
	{[]mode{write, readWrite}, (*world).runOnView},
	{[]mode{write}, (*world).discardView},
	{[]mode{read}, (*world).copyView},
	{[]mode{write, readWrite}, (*world).hostStepOnView},
	{[]mode{read}, (*world).moveView},
}

func TestViewsThroughEveryCall(t *testing.T) {
	eachSeed(t, 24, func(t *testing.T, seed uint64) {
		c := seeded(seed)
		cfg := config{Devices: 2, Budget: ample, Wide: true, Sim: sim.Config{Align: 16}, tier: chooseTier(c, t.TempDir(), 64*page)}
		w := newWorld(t, c, cfg, cfg.sims())
		defer w.stop()
		for range 3 {
			w.register()
		}
		for range 20 {
			b, k := w.buffer(), pick(c, viewCalls...)
			if b.readOnly && k.modes[0].writes() {
				continue
			}
			w.scatter(b)
			a := w.rowsOf(b, b.allow(pick(c, k.modes...)))
			w.note("a call with %v", a)
			k.call(w, a)
			w.readBackOf(b)
		}
		w.close()
	})
}

// scatter gives b new contents, and leaves some of them on a device and some in its home alone.
func (w *world) scatter(b *buffer) {
	if !b.readOnly {
		lo, hi := w.choose.span(b.Len())
		for _, a := range []*access{plain(w.mems[0], b, write, 0, b.Len()), plain(w.device(), b, write, lo, hi)} {
			if s := w.acquire([]*access{a}); s != nil {
				w.finish(s, release)
			}
		}
	}
	if w.choose.oneIn(2) {
		w.did(w.tr.Host().Evict(w.ctx, b.Buffer))
	}
}

// rowsOf returns a view, or rows by index, that span most of b and name no byte twice.
func (w *world) rowsOf(b *buffer, how mode) *access {
	pitch := b.Len() / pick(w.choose, 2, 3, 16)
	if w.choose.oneIn(3) {
		indexes := slices.Collect(func(yield func(int32) bool) {
			for row := b.Len()/pitch - 1; row >= 0 && yield(int32(row)); {
				row -= 1 + w.choose(3)
			}
		})
		return listed(w.device(), b, how, pitch, indexes)
	}
	dims := []dim{{b.Len() / pitch, pitch}, {pick(w.choose, 1, 7, pitch*3/4, pitch), 1}}
	origin := w.choose(pitch - dims[1].count + 1)
	if i := w.choose(6); i < len(dims) {
		origin, dims[i].stride = origin+(dims[i].count-1)*dims[i].stride, -dims[i].stride
	}
	return viewed(w.device(), b, how, b.view(origin, dims), origin, dims).with(options{packed: w.choose.oneIn(2)})
}

// submit runs one task to its end.
func (w *world) submit(t task.Task) error {
	rt, err := task.New(w.tr, task.Config{})
	w.ok(err)
	_, err = rt.Submit(w.ctx, t)
	return errors.Join(err, rt.Close(w.ctx))
}

// mayBeAnywhere follows a call that may have taken b's bytes to any memory, or out of it.
func (w *world) mayBeAnywhere(b *buffer) {
	b.each(b.all(), func(c *cell) { c.may, c.sure = ^places(0), c.sure&onHost })
}

func (w *world) describeView(a *access) {
	d, err := a.m.Describe(a.a)
	if w.ok(err); d.Bytes.Size() != int64(len(a.at)) || d.Resident > d.Bytes.Size() {
		w.fail("%v is described as %+v", a, d)
	}
}

func (w *world) holdView(a *access) {
	_, held := a.m.Hold(w.ctx, a.a)
	_, adopted := a.m.Adopt(w.ctx, a.a, nil, 0)
	if !errors.Is(held, tracker.ErrRange) || !errors.Is(adopted, tracker.ErrRange) {
		w.fail("holding a view gave %v, and adopting one %v", held, adopted)
	}
}

// wrote follows a call that was to write data to a on m, and gave err.
func (w *world) wrote(a *access, m *memory, data []byte, err error) {
	w.mayBeAnywhere(a.b)
	if !w.did(err, w.predict([]*access{a}).allowed...) {
		return
	}
	f := sound
	if a.b.purgeable && (m.index > 0 || a.b.onDisk && a.b.file == nil) {
		f = unsure
	}
	a.b.write(a.at, data, m.bit(), f)
}

func (w *world) runOnView(a *access) {
	w.serial++
	t, id := touch{data: stamp(a.at, w.serial), write: true}, lastBody.Add(1)
	ev, err := a.m.Run(w.ctx, tracker.Command{
		Kernel: a.m.kernel, Global: [3]int{1}, Data: []tracker.Access{a.a},
		DataArgs: func(ls tracker.Leases) []device.Arg {
			t.offsets = offsets(ls[0], a)
			bodies.Store(id, func(mem []byte) error { t.apply(mem); return nil })
			return []device.Arg{device.Value(id), ls[0].Arg()}
		},
	})
	if err == nil {
		err = ev.Wait(w.ctx)
	}
	w.wrote(a, a.m, t.data, err)
}

func (w *world) hostStepOnView(a *access) {
	w.serial++
	data, args := stamp(a.at, w.serial), []task.Arg{task.Data(a.a)}
	if a.width > 0 {
		args = append(args, task.Slots(0))
	}
	w.wrote(a, w.mems[0], data, w.submit(task.Task{Args: args, Host: func(c *device.Call) error {
		for k, at := range a.at {
			if at -= a.lo; a.width > 0 {
				at = int(device.Slice[int32](c, 1)[k/a.width])*a.width + k%a.width
			}
			c.Args[0][at] = data[k]
		}
		return nil
	}}))
}

func (w *world) discardView(a *access) {
	w.ok(w.submit(task.Discard(a.a)))
	a.b.lose(a.at, false)
}

// copyView copies a to a slice. That is refused, or has the bytes in the view's order.
func (w *world) copyView(a *access) {
	got := make([]byte, len(a.at))
	to, err := tracker.Register(w.tr, got)
	w.ok(err)
	err = w.submit(task.Copy(to.Write(0, len(got)), a.a))
	w.ok(to.Unregister(w.ctx))
	if w.mayBeAnywhere(a.b); w.did(err, append(w.predict([]*access{a}).allowed, tracker.ErrRange)...) {
		w.ok(differ(got, a.b.values(a.at), a.at))
	}
}

// moveView gives a to a task with no kernel, as Runtime.Fetch and Prefetch do, or as a Last.
func (w *world) moveView(a *access) {
	t := task.Task{Args: []task.Arg{pick(w.choose, task.Data, task.Last)(a.a)}, On: []*tracker.Memory{w.memory().Memory}}
	w.did(w.submit(t), w.predict([]*access{a}).allowed...)
	w.mayBeAnywhere(a.b)
}
