package loops

import (
	"errors"
	"flag"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/residency/residency/device"
	"github.com/residency/residency/device/sim"
	td "github.com/residency/residency/internal/testdev"
	"github.com/residency/residency/task"
	"github.com/residency/residency/tracker"
)

var all = flag.Bool("all", false, "also run the other families of sizes, lengths and links")

// A family is the buffers of a loop, and how long an average one takes on the link.
type family struct {
	name  string
	count int
	size  func(i int, rng *rand.Rand) int
	copy  time.Duration
	unit  int64 // of the driver's allocations

	// The most that its loops may take against the floor. Those of many sizes lose room between blocks.
	mean, worst float64
}

func twoSizes(i int, _ *rand.Rand) int    { return []int{8192, 22016}[i%7/4] }
func anySize(_ int, rng *rand.Rand) int   { return int(4096*math.Pow(8, rng.Float64())) &^ 255 }
func fourSizes(_ int, rng *rand.Rand) int { return 4096 << rng.IntN(4) }

var families = []family{
	{"layers", 224, twoSizes, time.Millisecond, 0, 1.12, 1.3},
	{"layers in units", 224, twoSizes, time.Millisecond, 512, 1.12, 1.3},
	{"any size", 200, anySize, time.Millisecond, 0, 1.2, 1.55},
	{"slow link", 200, twoSizes, 10 * time.Millisecond, 0, 1.12, 1.3},
	{"any size in units", 200, anySize, time.Millisecond, 512, 1.2, 1.55},
	{"powers of two", 190, fourSizes, 100 * time.Microsecond, 0, 1.22, 1.55},
	{"long", 2000, twoSizes, 300 * time.Microsecond, 0, 1.12, 1.3},
}

// A loop is one run: what fits, and how long the kernels take against the least bytes.
type loop struct {
	family
	fits, kernels float64

	*testing.T
	gpu     *tracker.Memory
	rt      *task.Runtime
	kernel  device.Kernel
	state   tracker.Access
	weights []tracker.Access
	times   []time.Duration
}

var source = device.Source{Go: map[string]device.Func{"k": func(*device.Call) error { return nil }}}
var program = task.NewProgram(source)

// A style goes through a loop so many times.
type style func(l *loop, passes int)

func asTasks(l *loop, passes int) {
	for range passes {
		for i, w := range l.weights {
			args := []task.Arg{task.Data(l.state), task.Data(w), task.Value(int64(l.times[i]))}
			td.Must(l.rt.Submit(l.Context(), task.Task{Kernel: program.Kernel("k"), Global: [3]int{1}, Args: args}))(l)
		}
	}
	td.OK(l, l.rt.Wait(l.Context()))
}

func asTasksThatEndEachPass(l *loop, passes int) {
	for range passes {
		asTasks(l, 1)
	}
}

// byLeases prefetches so far ahead. Each launch takes the host some time, and may wait for its kernel.
func byLeases(ahead int, launch func(*loop) time.Duration, waits bool) style {
	return func(l *loop, passes int) {
		ctx := l.Context()
		for i := range passes * len(l.weights) {
			i %= len(l.weights)
			if err := l.gpu.Prefetch(ctx, l.weights[(i+ahead)%len(l.weights)]); !errors.Is(err, tracker.ErrOutOfMemory) {
				td.OK(l, err)
			}
			time.Sleep(launch(l))
			c := tracker.Command{Kernel: l.kernel, Global: [3]int{1}, Data: []tracker.Access{l.state, l.weights[i]}, Values: []device.Arg{device.Value(int64(l.times[i]))}}
			if done := td.Must(l.gpu.Run(ctx, c))(l); waits || i == len(l.weights)-1 {
				td.OK(l, done.Wait(ctx))
			}
		}
	}
}

var styles = map[string]style{
	"tasks":  asTasks,
	"passes": asTasksThatEndEachPass,
	"leases": byLeases(7, func(*loop) time.Duration { return 0 }, true),
	"queued": byLeases(4, func(l *loop) time.Duration { return l.copy / 30 }, false),
}

// measure returns the time of a pass against the floor, and its uploads against the least.
func (l *loop) measure(t *testing.T, how style) (took, bytes float64) {
	const warmUps, passes = 3, 4
	synctest.Test(t, func(t *testing.T) {
		l.T = t
		rng, tr := rand.New(rand.NewPCG(1, 2)), tracker.New()
		var sizes []int
		total := 0.0
		for i := range l.count {
			sizes = append(sizes, l.size(i, rng))
			total += float64(sizes[i])
			l.weights = append(l.weights, td.Must(tracker.Register(tr, make([]byte, sizes[i])))(t).Read(0, sizes[i]))
		}
		link, least := sim.Link{Bandwidth: total / float64(l.count) / l.copy.Seconds()}, total*(1-l.fits)
		onLink := least / link.Bandwidth * float64(time.Second)
		for _, size := range sizes {
			l.times = append(l.times, time.Duration(l.kernels*onLink*float64(size)/total))
		}
		dev := sim.New(sim.Config{Granularity: l.unit, Timing: &sim.Timing{Upload: link, Download: link, Kernel: func(_ string, c *device.Call) time.Duration {
			return time.Duration(device.Scalar[int64](c, 2))
		}}})
		l.gpu = td.Must(tr.Attach(dev, tracker.Budget(int64(total*l.fits)+256)))(t)
		l.rt = td.Must(task.New(tr, task.Config{}))(t)
		l.kernel = td.Must(td.Must(dev.Build(source))(t).Kernel("k"))(t)
		l.state = td.Must(tracker.Allocate[byte](tr, 256))(t).ReadWrite(0, 256)

		how(l, warmUps)
		began, before := time.Now(), dev.Counters().Uploaded
		how(l, passes)
		took, bytes = float64(time.Since(began))/passes/onLink/max(1, l.kernels), float64(dev.Counters().Uploaded-before)/passes/least
		td.OK(t, errors.Join(l.rt.Close(t.Context()), tr.Close(t.Context())))
	})
	return took, bytes
}

func TestTheLinkStaysBusyInALoop(t *testing.T) {
	for i, f := range families {
		for name, how := range styles {
			if i > 3 && !*all || name == "queued" && f.worst > 1.3 { // no bound is claimed for queued leases of many sizes
				continue
			}
			t.Run(f.name+"/"+name, func(t *testing.T) {
				var ratios []float64
				var table string
				mean := 0.0
				for _, fits := range []float64{0.25, 0.5, 0.7} {
					table += fmt.Sprintf("\n%.0f%% fits:", 100*fits)
					for _, kernels := range []float64{0.1, 0.5, 1, 2} {
						took, bytes := (&loop{family: f, fits: fits, kernels: kernels}).measure(t, how)
						table += fmt.Sprintf("  %.2f (%.2f)", took, bytes)
						ratios, mean = append(ratios, took), mean+took/12
					}
				}
				t.Logf("mean %.3f, worst %.3f; time (and bytes) for kernels of 0.1, 0.5, 1 and 2:%s", mean, slices.Max(ratios), table)
				if mean > f.mean || slices.Max(ratios) > f.worst {
					t.Errorf("want a mean of at most %v, and none over %v", f.mean, f.worst)
				}
			})
		}
	}
}
