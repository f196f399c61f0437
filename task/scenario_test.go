package task_test

import (
	"math"
	"math/cmplx"
	"testing"

	"github.com/residency/residency/device"
	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/internal/testdev"
	"github.com/residency/residency/task"
	"github.com/residency/residency/tracker"
)

const (
	reps   = 8
	side   = 32
	matrix = 4 * side * side // bytes
)

// TestScenarios covers what MCL's own tests do, on two devices taken in turn.
func TestScenarios(t *testing.T) {
	onBackends(t, func(t *testing.T, devices []device.Device) {
		for name, scenario := range map[string]func(*world){
			"null": nullTasks, "exec": factorials, "errors": refusals, "vadd": vectorAdd, "saxpy": saxpy,
			"gemm": residentGEMM, "resdata": changingInputs, "waitlist": waitList, "fft": fft, "tiled_gemm": tiledGEMM,
			"ranges come back to their own offsets": rangesKeepOffsets,
			"a range is gathered around holes":      gatherAroundHoles,
			"a host write reaches every replica":    hostWriteReachesReplicas,
		} {
			t.Run(name, func(t *testing.T) { scenario(newWorld(t, devices, task.Config{Policy: task.RoundRobin()})) })
		}
	})
}

// Which queue lands its tasks first is up to the scheduler, so one run seldom shows this.
func TestALastWritesNothingBackForEarlierReaders(t *testing.T) {
	for range 50 {
		devices := []device.Device{sim.New(sim.Config{}), sim.New(sim.Config{})}
		fft(newWorld(t, devices, task.Config{Policy: task.RoundRobin()}))
	}
}

func nullTasks(w *world) {
	var all []*task.Handle
	for i := range 2 * reps {
		all = append(all, w.submit(task.Task{After: all}))
		if i < reps {
			testdev.OK(w, all[i].Wait(w.ctx))
		}
	}
	w.wait()
	for _, h := range all {
		if h.State() != task.Done {
			w.Errorf("a null task is %v", h.State())
		}
	}
	w.moved(0, 0)
}

func factorials(w *world) {
	got, want := make([]uint64, 2*reps), make([]uint64, 2*reps)
	for i := range got {
		n := 1 + i*6
		want[i] = factorial(n)
		if h := w.submit(kernel("factorial", 1, task.Out(got[i:i+1]), task.Value(int32(n)))); i < reps {
			testdev.OK(w, h.Wait(w.ctx))
		}
	}
	w.wait()
	equal(w, got, want)
	w.moved(0, 2*reps*8)
}

func refusals(w *world) {
	out := make([]uint64, 1)
	good := kernel("factorial", 1, task.Out(out), task.Value(int32(10)))
	b, gone := register(w, make([]uint64, 4)), register(w, make([]uint64, 4))
	testdev.OK(w, gone.Unregister(w.ctx))
	huge := testdev.Must(tracker.Allocate[byte](w.tr, math.MaxInt32))(w)
	for _, m := range w.mems {
		testdev.OK(w, m.SetBudget(w.ctx, 1<<20))
	}
	inBuffer := make([]uint64, 4)
	register(w, inBuffer)
	first := func(a task.Arg) func(*task.Task) {
		return func(t *task.Task) { t.Args = []task.Arg{a, good.Args[1]} }
	}
	for name, c := range map[string]struct {
		spoil func(*task.Task)
		want  error
	}{
		"no sizes":       {func(t *task.Task) { t.Global = [3]int{} }, task.ErrInvalid},
		"a zero size":    {func(t *task.Task) { t.Global = [3]int{1, 0, 1} }, task.ErrInvalid},
		"bad group":      {func(t *task.Task) { t.Local = [3]int{2} }, task.ErrInvalid},
		"no kernel":      {func(t *task.Task) { t.Kernel = task.Kernel{} }, task.ErrNoKernel},
		"unknown kernel": {func(t *task.Task) { t.Kernel = program.Kernel("nope") }, task.ErrNoKernel},
		"no form":        {func(t *task.Task) { t.Kernel = task.NewProgram(device.Source{}).Kernel("f") }, task.ErrNoDevice},
		"no such kind":   {func(t *task.Task) { t.Kinds = []device.Kind{99} }, task.ErrNoDevice},
		"on the host":    {func(t *task.Task) { t.On = []*tracker.Memory{w.tr.Host(), nil} }, task.ErrNoDevice},
		"nil handle":     {func(t *task.Task) { t.After = []*task.Handle{nil} }, task.ErrInvalid},
		"zero Arg":       {first(task.Arg{}), task.ErrInvalid},
		"zero Access":    {first(task.Data(tracker.Access{})), task.ErrInvalid},
		"pointers":       {first(task.SliceOf(task.In, []*uint64{nil})), tracker.ErrType},
		"slice in use":   {first(task.In(inBuffer[1:])), tracker.ErrOverlap},
		"no local":       {first(task.Local(0)), task.ErrInvalid},
		"huge local":     {first(task.Local(math.MaxInt64)), task.ErrInvalid},
		"bad stride":     {first(task.Stride(1, 0)), task.ErrInvalid},
		"bad range":      {first(task.Data(b.Read(0, 5))), tracker.ErrRange},
		"ended":          {first(read(gone)), tracker.ErrClosed},
	} {
		t := good
		c.spoil(&t)
		_, err := w.rt.Submit(w.ctx, t)
		testdev.Is(w, name, err, c.want)
	}
	if w.mems[0].Device().Info().Backend == "opencl" {
		_, err := w.rt.Submit(w.ctx, kernel("factorial", 1, task.Out(out)))
		testdev.Is(w, "an argument short", err, task.ErrInvalid)
	}
	_, err := w.rt.Submit(w.ctx, kernel("factorial", 1, write(huge), good.Args[1]))
	testdev.Is(w, "too large", err, tracker.ErrOutOfMemory)
	testdev.OK(w, w.submit(good).Wait(w.ctx))
	equal(w, out, []uint64{3628800})
	w.moved(0, 8)
}

func vectorAdd(w *world) {
	a, b, out := ramp[uint32](128, 1), ramp[uint32](128, 2), make([]uint32, 128)
	w.submit(kernel("add", 128, task.Out(out), task.In(a), task.In(b)))
	w.wait()
	blend(a, b, 1)
	equal(w, out, a)
	w.moved(2*512, 512)
	w.nothingResident()
}

func saxpy(w *world) {
	x, y, z := ramp[float32](128, 1), ramp[float32](128, 2), make([]float32, reps*128)
	for r := range reps {
		w.submit(kernel("saxpy", 128, task.Out(z[r*128:][:128]), task.Value(float32(r)), task.In(x), task.In(y)))
	}
	w.wait()
	want := make([]float32, len(z))
	for i := range want {
		want[i] = float32(i/128)*x[i%128] + y[i%128]
	}
	equal(w, z, want)
	w.moved(reps*2*512, reps*512)
}

// multiply runs reps products of a and b, and checks each against want.
func multiply(w *world, a, b task.Arg, want []float32, on ...*tracker.Memory) {
	w.Helper()
	cs := make([][]float32, reps)
	for r := range cs {
		cs[r] = make([]float32, side*side)
		t := kernel("gemm", side, task.Out(cs[r]), a, b, task.Value(int32(side)))
		t.Global[1], t.On = side, on
		w.submit(t)
	}
	w.wait()
	for _, c := range cs {
		equal(w, c, want)
	}
}

func residentGEMM(w *world) {
	a, b := ramp[float32](side*side, 1), ramp[float32](side*side, 2)
	want := product(a, b, side)
	multiply(w, read(register(w, a)), read(register(w, b)), want)
	w.moved(2*2*matrix, reps*matrix)
}

func changingInputs(w *world) {
	a, b := make([]float32, side*side), make([]float32, side*side)
	renew := func(phase int) []float32 {
		copy(a, ramp[float32](len(a), phase))
		copy(b, ramp[float32](len(b), phase+9))
		return product(a, b, side)
	}
	multiply(w, task.In(a), task.In(b), renew(0))
	w.moved(2*reps*matrix, reps*matrix)

	want := renew(1)
	bufA, bufB := register(w, a), register(w, b)
	multiply(w, read(bufA), read(bufB), want)
	w.moved((2*reps+4)*matrix, 2*reps*matrix)

	testdev.OK(w, bufA.Unregister(w.ctx))
	testdev.OK(w, bufB.Unregister(w.ctx))
	multiply(w, task.In(a), task.In(b), renew(2))
	w.moved((4*reps+4)*matrix, 3*reps*matrix)
	w.nothingResident()

	want = renew(3)
	bufA, bufB = register(w, a), register(w, b)
	allA, allB := bufA.Read(0, len(a)), bufB.Read(0, len(b))
	there := testdev.Must(w.rt.Prefetch(w.ctx, 1, allA, allB))(w).Memory()
	multiply(w, read(bufA), read(bufB), want, there)
	w.submit(task.Task{Args: []task.Arg{task.Last(allA), task.Last(allB)}, On: []*tracker.Memory{there}})
	w.wait()
	w.moved((4*reps+6)*matrix, 4*reps*matrix)
	w.nothingResident()
}

func waitList(w *world) {
	want, vs := ramp[uint32](128, 1), ramp[uint32](128, 2)
	x, v := register(w, ramp[uint32](128, 1)), register(w, ramp[uint32](128, 2))
	chain := func(device func(r int) int) {
		var last []*task.Handle
		for r := range reps {
			t := kernel("blend", 128, update(x), read(v), word(r+2))
			t.After = last
			last = []*task.Handle{w.on(device(r), t)}
			blend(want, vs, r+2)
		}
		testdev.OK(w, testdev.Must(w.rt.Fetch(w.ctx, x.Read(0, 128)))(w).Wait(w.ctx))
	}
	chain(func(int) int { return 0 })
	w.moved(2*512, 512)
	equal(w, contents(w, x), want)
	chain(func(r int) int { return r + 1 })
	w.moved((2+1+reps)*512, (1+reps)*512)
	equal(w, contents(w, x), want)
}

func fft(w *world) {
	const n = 128
	var inputs, outputs [reps][]complex64
	for r := range reps {
		for i := range n {
			inputs[r] = append(inputs[r], complex(float32((i*5+r)%11)/5-1, float32((i*3+r)%7)/3-1))
		}
		outputs[r] = make([]complex64, n)
		// An odd number of stages ends in dst.
		src := register(w, append([]complex64(nil), inputs[r]...), tracker.Purgeable())
		dst := register(w, outputs[r])
		for p := 1; p < n; p *= 2 {
			pass := task.Data
			if p == n/2 {
				pass = task.Last
			}
			w.on(r, kernel("stage", n/2, pass(dst.Write(0, n)), pass(src.Read(0, n)), task.Value(int32(p)), task.Value(int32(n/2))))
			src, dst = dst, src
		}
	}
	w.wait()
	w.moved(reps*8*n, reps*8*n) // a Write spares the second upload
	w.nothingResident()
	testdev.OK(w, w.tr.Close(w.ctx))
	for r := range reps {
		for k, got := range outputs[r] {
			var want complex128
			for i, x := range inputs[r] {
				want += complex128(x) * cmplx.Rect(1, -2*math.Pi*float64(i*k)/n)
			}
			if cmplx.Abs(want-complex128(got)) > 1e-2 {
				w.Fatalf("transform %d, bin %d: got %v, want %v", r, k, got, want)
			}
		}
	}
}

func tiledGEMM(w *world) {
	const tiles, size = 4, side * side / 4
	as, bs := ramp[float32](side*side, 1), ramp[float32](side*side, 2)
	want := product(as, bs, side)
	a, b, c := register(w, as), register(w, bs), register(w, make([]float32, side*side))
	for range reps {
		for j := range tiles {
			lo, hi := j*size, (j+1)*size
			t := kernel("gemm", side, task.Data(c.Write(lo, hi)), task.Data(a.Read(lo, hi)), read(b), task.Value(int32(side)))
			t.Global[1] = side / tiles
			w.submit(t)
			testdev.Must(w.rt.Fetch(w.ctx, c.Read(lo, hi)))(w)
		}
	}
	w.wait()
	w.moved(3*matrix, reps*matrix)
	equal(w, contents(w, c), want)
}

func rangesKeepOffsets(w *world) {
	want := ramp[uint32](1000, 1)
	x := register(w, ramp[uint32](1000, 1))
	w.on(0, kernel("set", 100, task.Data(x.Write(333, 433)), word(50)))
	w.on(1, kernel("blend", 100, task.Data(x.ReadWrite(333, 433)), task.Data(x.Read(700, 800)), word(3)))
	w.wait()
	w.moved(800, 400)
	set(want[333:433], 50)
	blend(want[333:433], want[700:], 3)
	equal(w, contents(w, x), want)
}

func gatherAroundHoles(w *world) {
	want, out := ramp[uint32](1000, 1), make([]uint32, 1000)
	x := register(w, ramp[uint32](1000, 1))
	for i, r := range [][2]int{{100, 400}, {200, 250}, {500, 600}, {700, 900}} {
		w.on(i, kernel("set", r[1]-r[0], task.Data(x.Write(r[0], r[1])), word(1000*i)))
		set(want[r[0]:r[1]], 1000*i)
	}
	w.on(0, kernel("blend", 1000, task.InOut(out), read(x), word(0)))
	w.wait()
	equal(w, out, want)
	w.moved(4*(1000+400+250), 4*(1000+250))
}

func hostWriteReachesReplicas(w *world) {
	x := register(w, ramp[uint32](128, 1))
	testdev.OK(w, testdev.Must(w.rt.Prefetch(w.ctx, 2, x.Read(0, 128)))(w).Wait(w.ctx))
	w.moved(2*512, 0)
	want := ramp[uint32](128, 2)
	overwrite(w, x, want)
	for i := range w.mems {
		out := make([]uint32, 128)
		testdev.OK(w, w.on(i, kernel("blend", 128, task.Out(out), read(x), word(1))).Wait(w.ctx))
		equal(w, out, want)
	}
	w.moved(4*512, 2*512)
}
