// Package docs_test runs the code that the guide shows.
package docs_test

import (
	"bufio"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/residency/residency/clmem"
	"github.com/residency/residency/cumem"
	"github.com/residency/residency/device"
	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/internal/testdev"
	"github.com/residency/residency/task"
	"github.com/residency/residency/tracker"
)

func must[T any](v T, err error) T { check(err); return v }

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func TestEveryBlockOfTheGuideIsInThisFile(t *testing.T) {
	words := func(s string) string { return strings.Join(strings.Fields(s), " ") }
	code := words(string(must(os.ReadFile("guide_test.go"))))
	blocks := regexp.MustCompile("(?s)```go\r?\n(.*?)```").FindAllStringSubmatch(string(must(os.ReadFile("guide.md"))), -1)
	if len(blocks) == 0 {
		t.Fatal("the guide has no code")
	}
	for _, b := range blocks {
		if !strings.Contains(code, words(b[1])) {
			t.Errorf("no test has this block:\n%s", b[1])
		}
	}
}

const source = `
kernel void scale(global float *x, float by) { x[get_global_id(0)] *= by; }

kernel void layer(global float *x, global const float *w) { x[get_global_id(0)] += w[get_global_id(0)]; }

kernel void keepPositive(global const float *in, global float *out, global int *count) {
	float x = in[get_global_id(0)];
	if (x > 0) out[atomic_inc(count)] = x;
}

kernel void scaleTile(global float *x, long pitch, float by) { x[get_global_id(1) * pitch / 4 + get_global_id(0)] *= by; }`

// start returns a runtime on some OpenCL devices, which ends with the test.
func start(tb testing.TB, t *tracker.Tracker, n int) *task.Runtime {
	devices := testdev.OpenCL(tb, n)

	for _, dev := range devices {
		must(t.Attach(dev))
	}
	rt := must(task.New(t, task.Config{})) // it uses the devices that are attached now

	tb.Cleanup(func() {
		ctx := context.WithoutCancel(tb.Context())
		check(rt.Close(ctx))
		check(t.Close(ctx))
	})
	return rt
}

func repeat(x float32, n int) []float32 { return slices.Repeat([]float32{x}, n) }

func same(tb testing.TB, got, want []float32) {
	tb.Helper()
	if !slices.Equal(got, want) {
		tb.Errorf("got other values than the %d wanted", len(want))
	}
}

func TestLargerThanTheDevice(tb *testing.T) {
	testdev.OpenCL(tb, 1) // skips without a driver
	const chunk = 1 << 20
	ctx, xs := tb.Context(), repeat(1, 8*chunk+100)

	dev := must(clmem.Open(0)) // or cumem.Open(0)
	t := tracker.New()
	gpu := must(t.Attach(dev, tracker.Budget(16<<20)))
	rt := must(task.New(t, task.Config{}))

	program := task.NewProgram(device.Source{
		OpenCL: `kernel void scale(global float *x, float by) { x[get_global_id(0)] *= by; }`,
	})
	buf := must(tracker.Register(t, xs))
	for lo := 0; lo < len(xs); lo += chunk {
		hi := min(lo+chunk, len(xs))
		must(rt.Submit(ctx, task.Task{
			Kernel: program.Kernel("scale"),
			Global: [3]int{hi - lo}, // one work item for each element
			Args:   []task.Arg{task.Data(buf.ReadWrite(lo, hi)), task.Value(float32(2))},
		}))
	}
	check(rt.Wait(ctx))

	lease := must(t.Host().Acquire(ctx, buf.Read(0, 10)))
	largest := slices.Max(buf.Slice(lease))
	lease.Release()

	if s := gpu.Stats(); largest != 2 || s.Evictions == 0 {
		tb.Errorf("read %v after %d evictions", largest, s.Evictions)
	}

	check(rt.Close(ctx)) // waits for the tasks, and returns the errors that no other call has
	check(t.Close(ctx))  // writes the results back, and then xs is yours again
	check(dev.Close())

	same(tb, xs, repeat(2, len(xs)))
}

// A blasHandle stands for the reader's binding of cuBLAS. It records the calls.
type blasHandle struct{ scaled *[]float32 }

func (blasHandle) Close() error { return nil }

func (h blasHandle) Sscal(n int64, by float32, _ uint64) error {
	*h.scaled = append(*h.scaled, float32(n), by)
	return nil
}

func TestVendorLibrary(tb *testing.T) {
	if !testdev.OnStandIns(tb) {
		return
	}
	const n = 64
	var scaled []float32
	openBLAS := func(stream uintptr) (blasHandle, error) {
		if stream == 0 {
			return blasHandle{}, errors.New("the call got no stream")
		}
		return blasHandle{&scaled}, nil
	}
	ctx, t := tb.Context(), tracker.New()
	must(t.Attach(testdev.CUDA(tb, 1)[0]))
	rt, buf := must(task.New(t, task.Config{})), must(tracker.Register(t, repeat(1, n)))

	scale := cumem.Func(func(c *cumem.Call) error {
		h, err := device.Keep(c.Kept, func() (blasHandle, error) { return openBLAS(c.Stream) })
		if err != nil {
			return err
		}
		x, by := c.Data[0], device.Scalar[float32](&c.Call, 1) // the task's two arguments
		return h.Sscal(x.Size/4, by, x.Pointer)
	})
	program := task.NewProgram(device.Source{Native: map[string][]device.Native{"scale": {scale}}})
	must(rt.Submit(ctx, task.Task{
		Kernel: program.Kernel("scale"),
		Args:   []task.Arg{task.Data(buf.ReadWrite(0, n)), task.Value(float32(2))},
	}))

	check(rt.Wait(ctx))
	check(rt.Close(ctx))
	check(t.Close(ctx))
	same(tb, scaled, []float32{n, 2})
}

func fileOf(tb testing.TB, xs []float32) *os.File {
	file := must(os.Create(filepath.Join(tb.TempDir(), "floats")))
	tb.Cleanup(func() { check(file.Close()) })
	check(binary.Write(file, binary.NativeEndian, xs))
	return file
}

func TestWeights(tb *testing.T) {
	const width = 256
	ctx, t, file := tb.Context(), tracker.New(), fileOf(tb, repeat(1, 2*width))
	rt, program := start(tb, t, 1), task.NewProgram(device.Source{OpenCL: source})
	tensors := []struct {
		offset int64
		count  int
	}{{0, width}, {4 * width, width}}

	var weights []*tracker.Buffer[float32]
	for _, w := range tensors {
		weights = append(weights, must(tracker.RegisterFile[float32](t, file, w.offset, w.count, tracker.ReadOnly())))
	}
	x := must(tracker.Allocate[float32](t, width, tracker.Priority(1)))

	for _, w := range weights { // one token
		must(rt.Submit(ctx, task.Task{
			Kernel: program.Kernel("layer"),
			Global: [3]int{width},
			Args:   []task.Arg{task.Data(x.ReadWrite(0, width)), task.Data(w.Read(0, w.Len()))},
		}))
	}

	leases := must(t.Host().AcquireAll(ctx, x.Read(0, width)))
	defer leases.Release()
	same(tb, x.Slice(leases[0]), repeat(2, width))
}

func TestLargerThanTheHost(tb *testing.T) {
	const n = 1024
	ctx, dir, file := tb.Context(), tb.TempDir(), fileOf(tb, repeat(1, n))

	t := tracker.New(tracker.HostBudget(2<<30), tracker.SpillDir(dir))
	data := must(tracker.RegisterFile[float32](t, file, 0, n))
	temporary := must(tracker.Allocate[float32](t, 1<<34)) // 64 GiB

	rt := start(tb, t, 2)
	must(rt.Submit(ctx, task.Copy(data.Write(0, n), temporary.Read(1<<33, 1<<33+n))))
	check(rt.Wait(ctx))
	check(data.Flush(ctx))
	testdev.Same(tb, must(os.ReadFile(file.Name())), make([]byte, 4*n))
}

func TestTile(tb *testing.T) {
	const width, row, col = 1024, 512, 512
	ctx, t, xs := tb.Context(), tracker.New(), repeat(1, width*width)
	rt, program, buf := start(tb, t, 1), task.NewProgram(device.Source{OpenCL: source}), must(tracker.Register(t, xs))

	tile := buf.View(row*width+col, tracker.Dim{Count: 512, Stride: width}, tracker.Dim{Count: 512, Stride: 1})
	must(rt.Submit(ctx, task.Task{
		Kernel: program.Kernel("scaleTile"),
		Global: [3]int{512, 512},
		Args:   []task.Arg{task.Data(tile.ReadWrite().Packed()), task.Stride(0, 0), task.Value(float32(2))},
	}))

	check(rt.Wait(ctx))
	check(buf.Unregister(ctx))
	same(tb, xs, append(repeat(1, row*width), slices.Repeat(append(repeat(1, col), repeat(2, 512)...), 512)...))
}

func TestOwnScheduler(tb *testing.T) {
	const lo, hi = 0, 256
	ctx, t, dev, xs := tb.Context(), tracker.New(), testdev.OpenCL(tb, 1)[0], repeat(1, hi)
	gpu, buf := must(t.Attach(dev)), must(tracker.Register(t, xs))

	program := must(dev.Build(device.Source{OpenCL: source}))
	event := must(gpu.Run(ctx, tracker.Command{
		Kernel: must(program.Kernel("scale")),
		Global: [3]int{hi - lo},
		Data:   []tracker.Access{buf.ReadWrite(lo, hi)},
		Values: []device.Arg{device.Value(float32(2))},
	}))

	check(event.Wait(ctx))
	check(t.Close(ctx))
	same(tb, xs, repeat(2, hi))
}

func TestOpenCLLibrary(tb *testing.T) {
	const n = 64
	ctx, t, sizes := tb.Context(), tracker.New(), []float32(nil)
	rt, buf := start(tb, t, 1), must(tracker.Register(t, repeat(1, n)))
	var blasMu sync.Mutex
	sscal := func(n int64, by float32, buffer uintptr, _ int64, queue uintptr) error { // stands for the reader's binding of CLBlast
		if buffer == 0 || queue == 0 {
			return errors.New("the call got no buffer or no queue")
		}
		sizes = append(sizes, float32(n), by)
		return nil
	}

	scale := clmem.Func(func(c *clmem.Call) error {
		blasMu.Lock()
		defer blasMu.Unlock()
		x, by := c.Data[0], device.Scalar[float32](&c.Call, 1)
		return sscal(x.Size/4, by, x.Buffer, x.Offset/4, c.Queue) // Offset is in bytes, and CLBlast wants elements
	})

	program := task.NewProgram(device.Source{Native: map[string][]device.Native{"scale": {scale}}})
	must(rt.Submit(ctx, task.Task{Kernel: program.Kernel("scale"), Args: []task.Arg{task.Data(buf.ReadWrite(0, n)), task.Value(float32(2))}}))
	check(rt.Wait(ctx))
	same(tb, sizes, []float32{n, 2})
}

func TestInterrupt(tb *testing.T) {
	t, xs := tracker.New(), repeat(1, 64)
	rt, program, buf := start(tb, t, 1), task.NewProgram(device.Source{OpenCL: source}), must(tracker.Register(t, xs))
	work := func(ctx context.Context, g *task.Group) error {
		args := []task.Arg{task.Data(buf.ReadWrite(0, 64)), task.Value(float32(2))}
		must(g.Submit(ctx, task.Task{Kernel: program.Kernel("scale"), Global: [3]int{64}, Args: args}))
		return g.Wait(ctx)
	}

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	g := rt.NewGroup()
	err := work(ctx, g) // calls g.Submit and g.Wait
	g.Cancel()
	ctx = context.WithoutCancel(ctx)
	check(errors.Join(err, rt.Close(ctx), t.Close(ctx)))

	same(tb, xs, repeat(2, 64))
}

func TestService(tb *testing.T) {
	const n = 64
	ctx, t, best := tb.Context(), tracker.New(), float32(0)
	rt, program, index := start(tb, t, 1), task.NewProgram(device.Source{OpenCL: source}), must(tracker.Register(t, repeat(3, n)))
	serve := func() error {
		scores := must(tracker.Allocate[float32](t, n))
		defer func() { must(rt.Unregister(ctx, scores)) }() // in its turn, even if ctx has ended
		g := rt.NewGroup()
		defer g.Cancel()
		args := []task.Arg{task.Data(scores.ReadWrite(0, n)), task.Data(index.Read(0, n))}
		must(g.Submit(ctx, task.Task{Kernel: program.Kernel("layer"), Global: [3]int{n}, Args: args, Priority: 1}))
		must(g.Submit(ctx, task.Task{Args: []task.Arg{task.Data(scores.Read(0, n))}, Priority: 1, Host: func(c *device.Call) error {
			best = slices.Max(device.Slice[float32](c, 0))
			return nil
		}}))
		return g.Wait(ctx)
	}
	check(serve())
	check(rt.Wait(ctx))
	same(tb, []float32{best}, []float32{3})
}

// checkpointed is how many elements the state of a trainer has. Its device holds half of them.
const checkpointed = 1 << 18

// A trainer adds one to its whole state at each step.
type trainer struct {
	t     *tracker.Tracker
	rt    *task.Runtime
	state *tracker.Buffer[float32]
}

func newTrainer() trainer {
	t := tracker.New()
	must(t.Attach(sim.New(sim.Config{}), tracker.Budget(2*checkpointed)))
	return trainer{t, must(task.New(t, task.Config{})), must(tracker.Allocate[float32](t, checkpointed))}
}

func (tr trainer) step(ctx context.Context, failure error) {
	const chunk = checkpointed / 8
	program := task.NewProgram(device.Source{Go: map[string]device.Func{"add": func(c *device.Call) error {
		xs := device.Slice[float32](c, 0)
		for i := range xs {
			xs[i]++
		}
		return failure
	}}})
	for lo := 0; lo < checkpointed; lo += chunk {
		must(tr.rt.Submit(ctx, task.Task{Kernel: program.Kernel("add"), Global: [3]int{1}, Args: []task.Arg{task.Data(tr.state.ReadWrite(lo, lo+chunk))}}))
	}
}

func (tr trainer) save(ctx context.Context, path string) {
	const n, chunk = checkpointed, checkpointed / 8
	t, rt, state := tr.t, tr.rt, tr.state

	file := must(os.Create(path + ".new")) // a crash may have left one
	check(file.Truncate(4 * n))
	saved := must(tracker.RegisterFile[float32](t, file, 0, n))
	for lo := 0; lo < n; lo += chunk {
		hi := min(lo+chunk, n)
		must(rt.Submit(ctx, task.Copy(saved.Write(lo, hi), state.Read(lo, hi))))
	}
	check(saved.Unregister(ctx)) // waits for the copies, writes the file and syncs it, as Flush does
	check(file.Close())
	check(os.Rename(file.Name(), path))
	dir := must(os.Open(filepath.Dir(path)))
	check(errors.Join(dir.Sync(), dir.Close())) // so that the rename survives a loss of power
}

// stepsIn returns how many steps a checkpoint has had, and fails unless it is whole.
func stepsIn(tb testing.TB, path string) int {
	tb.Helper()
	xs := make([]float32, checkpointed)
	must(binary.Decode(must(os.ReadFile(path)), binary.NativeEndian, xs))
	same(tb, xs, repeat(xs[0], checkpointed))
	return int(xs[0])
}

func skipUnlessDirectoriesSync(tb testing.TB) {
	if runtime.GOOS == "windows" {
		tb.Skip("Windows cannot sync a directory")
	}
}

func TestCheckpointSurvivesAKill(tb *testing.T) {
	skipUnlessDirectoriesSync(tb)
	const variable = "RESIDENCY_TEST_CHECKPOINT"
	if path := os.Getenv(variable); path != "" { // this is the child, which ends at a kill or a closed pipe
		for tr := newTrainer(); ; {
			tr.step(tb.Context(), nil)
			tr.save(tb.Context(), path)
			must(fmt.Println("saved"))
		}
	}
	path := filepath.Join(tb.TempDir(), "checkpoint")
	for i := range 24 {
		child := exec.CommandContext(tb.Context(), os.Args[0], "-test.run=^"+tb.Name()+"$")
		child.Env, child.Stderr = append(os.Environ(), variable+"="+path), os.Stderr
		lines := bufio.NewScanner(must(child.StdoutPipe()))
		check(child.Start())
		saves, first := 0, time.Time{}
		for lines.Scan() && lines.Text() == "saved" {
			switch saves++; saves {
			case 1:
				first = time.Now()
			case 2: // the kills spread over the time that a step and its save take
				time.Sleep(time.Since(first) * time.Duration(i) / 20)
				check(child.Process.Kill())
			}
		}
		_ = child.Wait() // it was killed
		if steps := stepsIn(tb, path); saves < 2 || steps != saves && steps != saves+1 {
			tb.Fatalf("the checkpoint has %d steps after %d saves", steps, saves)
		}
	}
}

func TestCheckpointSurvivesAFailedKernel(tb *testing.T) {
	skipUnlessDirectoriesSync(tb)
	ctx, tr, path := tb.Context(), newTrainer(), filepath.Join(tb.TempDir(), "checkpoint")
	tr.step(ctx, nil)
	tr.save(ctx, path)
	tr.step(ctx, errors.New("the kernel fails"))
	defer func() {
		if recover() == nil || stepsIn(tb, path) != 1 {
			tb.Error("the save did not fail, or has replaced the checkpoint")
		}
		_, _ = tr.rt.Close(ctx), tr.t.Close(ctx) // they report the failure again
	}()
	tr.save(ctx, path)
}

func TestOutputOfUnknownSize(tb *testing.T) {
	const n = 4096
	for _, kept := range []int{0, 100, n} {
		ctx, t, results := tb.Context(), tracker.New(), make([]float32, n)
		gpu := must(t.Attach(testdev.OpenCL(tb, 1)[0]))
		rt, program := must(task.New(t, task.Config{})), task.NewProgram(device.Source{OpenCL: source})
		in, out := must(tracker.Register(t, append(repeat(-1, n-kept), repeat(1, kept)...))), must(tracker.Register(t, results))

		count := must(tracker.Allocate[int32](t, 1))
		must(rt.Submit(ctx, task.Task{
			Kernel: program.Kernel("keepPositive"), // out[atomic_inc(count)] = x, for each x that it keeps
			Global: [3]int{n},
			Args:   []task.Arg{task.Data(in.Read(0, n)), task.Data(out.Write(0, n)), task.Data(count.ReadWrite(0, 1))},
		}))
		lease := must(t.Host().Acquire(ctx, count.Read(0, 1))) // waits for the kernel, and downloads 4 bytes
		used := int(count.Slice(lease)[0])
		lease.Release()
		must(rt.Submit(ctx, task.Discard(out.Write(used, n))))

		check(rt.Close(ctx))
		check(out.Unregister(ctx))
		same(tb, results[:used], repeat(1, kept))
		if down := gpu.Stats().Downloaded; down != int64(4+4*kept) {
			tb.Errorf("%d B were downloaded for %d elements", down, kept)
		}
		check(t.Close(ctx))
	}
}

func TestLookUpRows(tb *testing.T) {
	const width = 8
	ctx, t, ids := tb.Context(), tracker.New(), []int32{900, 3, 900, 41}
	rt, xs := start(tb, t, 1), make([]float32, 1000*width)
	for i := range xs {
		xs[i] = float32(i)
	}
	table, out := must(tracker.Register(t, xs, tracker.ReadOnly())), must(tracker.Allocate[float32](t, width*len(ids)))

	program := task.NewProgram(device.Source{OpenCL: `
kernel void lookUp(global const float *table, global const int *slots, long stride, global float *out) {
	size_t x = get_global_id(0), i = get_global_id(1);
	out[i * get_global_size(0) + x] = table[slots[i] * stride / 4 + x];
}`})
	must(rt.Submit(ctx, task.Task{
		Kernel: program.Kernel("lookUp"),
		Global: [3]int{width, len(ids)},
		Args: []task.Arg{
			task.Data(table.Rows(width, ids).Read()), task.Slots(0), task.Stride(0, 0),
			task.Data(out.Write(0, width*len(ids))),
		},
	}))

	lease := must(t.Host().Acquire(ctx, out.Read(0, out.Len())))
	defer lease.Release()
	for i, id := range ids {
		same(tb, out.Slice(lease)[i*width:][:width], xs[id*width:][:width])
	}
}
