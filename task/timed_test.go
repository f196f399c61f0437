package task_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/residency/residency/device"
	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/internal/testdev"
	"github.com/residency/residency/task"
	"github.com/residency/residency/tracker"
)

const (
	us = time.Microsecond
	ms = time.Millisecond
)

// A machine describes simulated devices that take time.
type machine struct {
	slowness []float64 // of each device's kernels
	link     sim.Link  // each way
	budget   int64     // of each device; zero for plenty
	config   task.Config
}

var (
	oneDevice  = []float64{1}
	twoDevices = []float64{1, 1}
)

// linkFor returns a link on which a copy of that many bytes takes about d.
func linkFor(bytes int, d time.Duration) sim.Link {
	return sim.Link{Latency: min(10*us, d/10), Bandwidth: float64(bytes) / d.Seconds()}
}

// run calls f in simulated time.
func (m machine) run(t *testing.T, f func(*world)) {
	synctest.Test(t, func(t *testing.T) {
		var devices []device.Device
		for _, slowness := range m.slowness {
			devices = append(devices, sim.New(sim.Config{Timing: &sim.Timing{
				Upload: m.link, Download: m.link,
				Kernel: func(name string, c *device.Call) time.Duration {
					if name == "residency_rows" { // the library's own
						return 0
					}
					return time.Duration(float64(device.Scalar[int64](c, len(c.Args)-1)) * slowness)
				},
			}}))
		}
		var opts []tracker.MemoryOption
		if m.budget > 0 {
			opts = append(opts, tracker.Budget(m.budget))
		}
		w := newWorld(t, devices, m.config, opts...)
		ctx, cancel := context.WithTimeout(context.Background(), 24*time.Hour)
		defer cancel()
		w.ctx = ctx
		f(w)
	})
}

// ideal returns the time that work takes if no device is ever idle.
func (m machine) ideal(work time.Duration) time.Duration {
	speed := 0.0
	for _, slowness := range m.slowness {
		speed += 1 / slowness
	}
	return time.Duration(float64(work) / speed)
}

// Each of these kernels counts its runs in its first argument.
var counters = func() *task.Program {
	src := device.Source{Go: map[string]device.Func{}}
	for _, name := range []string{"a", "b", "c", "d"} {
		src.Go[name] = func(c *device.Call) error { words(c, 0)[0]++; return nil }
	}
	return task.NewProgram(src)
}()

// lasting returns a task that takes d on a device of slowness 1.
func lasting(name string, d time.Duration, args ...task.Arg) task.Task {
	return task.Task{Kernel: counters.Kernel(name), Global: [3]int{1}, Args: append(args, task.Value(int64(d)))}
}

// timed returns how long the tasks that f submits take.
func (w *world) timed(f func()) time.Duration {
	began := time.Now()
	f()
	w.wait()
	return time.Since(began)
}

// linkBytes returns what has crossed all links, both ways.
func (w *world) linkBytes() (bytes int64) {
	for i := range w.mems {
		c := w.sim(i).Counters()
		bytes += c.Uploaded + c.Downloaded
	}
	return bytes
}

// atMost checks the ratio of two figures.
func atMost[T time.Duration | int64](t testing.TB, what string, got, base T, ratio float64) {
	t.Helper()
	if t.Logf("%s: %.3f", what, float64(got)/float64(base)); float64(got) > ratio*float64(base) {
		t.Errorf("%s: %v is %.3f times %v, want at most %v", what, got, float64(got)/float64(base), base, ratio)
	}
}

// blocks registers count buffers of that many bytes.
func (w *world) blocks(count, bytes int) (all []*tracker.Buffer[uint32]) {
	for range count {
		all = append(all, testdev.Must(tracker.Register(w.tr, make([]uint32, bytes/4)))(w))
	}
	return all
}

const tileBytes = 16 << 10

// lastChoice places tasks on the first device, and keeps the resident bytes of its latest choice.
type lastChoice struct{ resident []int64 }

func (p *lastChoice) Place(c task.Choice) int {
	p.resident = nil
	for _, d := range c.Candidates {
		p.resident = append(p.resident, d.Resident)
	}
	return 0
}

func (*lastChoice) Move(task.Choice) bool { return false }

// An upload can start well after its task's launch. Here it waits for a kernel outside the runtime.
func TestAnInputThatAPredecessorIsAboutToFetchCountsAsResident(t *testing.T) {
	policy := new(lastChoice)
	machine{slowness: twoDevices, config: task.Config{Policy: policy}}.run(t, func(w *world) {
		input, outputs := w.blocks(1, tileBytes)[0], w.blocks(2, 4)
		p := testdev.Must(w.sim(1).Build(device.Source{Go: map[string]device.Func{"k": func(*device.Call) error { return nil }}}))(w)
		testdev.Must(w.mems[1].Run(w.ctx, tracker.Command{
			Kernel: testdev.Must(p.Kernel("k"))(w), Global: [3]int{1},
			Data: []tracker.Access{input.Write(0, input.Len())}, Values: []device.Arg{device.Value(int64(10 * ms))},
		}))(w)
		second := lasting("b", ms, write(outputs[1]), read(input))
		second.After = []*task.Handle{w.on(0, lasting("a", ms, write(outputs[0]), read(input)))}
		w.submit(second)
		w.wait()
		equal(w, policy.resident, []int64{tileBytes, tileBytes})
	})
}
