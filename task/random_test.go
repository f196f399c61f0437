package task_test

import (
	"errors"
	"flag"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/residency/residency/device"
	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/internal/testdev"
	"github.com/residency/residency/task"
	"github.com/residency/residency/tracker"
)

var seeds = flag.Uint64("seeds", 16, "how many random graphs of each kind to run")

func TestRandomGraphsEqualSequentialExecution(t *testing.T) {
	run := func(t *testing.T, devices []device.Device, seed uint64, faults bool) {
		c := task.Config{
			Policy: policyOf(seed),
			Limit:  []int{0, 7}[seed/6%2],
			Queues: []int{0, 1, 2}[seed/4%3],
		}
		// The smaller budget is below the working set, so replicas are evicted while dirty.
		w := newWorld(t, devices, c, tracker.Budget([]int64{6 << 10, 6 << 10, 1 << 20}[seed/2%3]))
		newGraph(w, seed, faults).runAndCheck()
	}
	onBackends(t, func(t *testing.T, devices []device.Device) {
		for seed := range uint64(2) {
			t.Run("", func(t *testing.T) { run(t, devices, seed, false) })
		}
	})
	for seed := range *seeds {
		c := sim.Config{Shuffle: seed, Peer: seed%2 == 0}
		t.Run("shuffled", func(t *testing.T) { run(t, []device.Device{sim.New(c), sim.New(c), sim.New(c)}, seed, false) })
		t.Run("one device refuses the larger tasks", func(t *testing.T) {
			run(t, []device.Device{noGauge{sim.New(sim.Config{Shuffle: seed, Capacity: 512})}, sim.New(c), sim.New(c)}, seed, false)
		})
		t.Run("one device starts nothing", func(t *testing.T) {
			broken := sim.New(c)
			w := newWorld(t, []device.Device{broken, sim.New(c), sim.New(c)}, task.Config{Policy: policyOf(seed)}, tracker.Budget(6<<10))
			g := newGraph(w, seed, false)
			g.copies = 2
			for range 1000 {
				broken.Fail([]sim.Fault{{Ops: sim.Alloc}, {Ops: sim.Launch | sim.Upload | sim.Fill | sim.Local | sim.Peer}}[seed%2])
			}
			g.runAndCheck()
		})
		t.Run("dirty bytes of a damaged file take half of each device", func(t *testing.T) {
			w := newWorld(t, []device.Device{sim.New(c), sim.New(c)}, task.Config{Policy: policyOf(seed)}, tracker.Budget(12<<10))
			w.strand(0, 6<<10)
			w.strand(1, 6<<10)
			newGraph(w, seed, false).runAndCheck()
		})
		t.Run("faults", func(t *testing.T) { run(t, []device.Device{sim.New(c), sim.New(c)}, seed, true) })
		t.Run("faults on one device", func(t *testing.T) { run(t, []device.Device{sim.New(c)}, seed, true) })
	}
}

func policyOf(seed uint64) task.Policy {
	return []task.Policy{nil, task.RoundRobin(), task.Locality(), restless{}, nil, task.FirstFit()}[seed%6]
}

func (g *graph) runAndCheck() {
	for range 120 {
		g.addSomething()
	}
	g.check()
}

// restless moves every task that it can.
type restless struct{}

func (restless) Place(c task.Choice) int { return c.Candidates[0].Queued % len(c.Candidates) }
func (restless) Move(task.Choice) bool   { return true }

const (
	graphBuffers = 4
	graphLength  = 512
	plainBuffer  = graphBuffers // in the model, the plain slice follows the buffers
	mostSteps    = 1024
)

// A graph is random tasks, and a model that runs them one by one afterwards.
type graph struct {
	*world
	rng     *rand.Rand
	faults  bool
	copies  int // of a Prefetch
	group   *task.Group
	bufs    []*tracker.Buffer[uint32]
	plain   []uint32
	steps   []*step
	marking *task.Program // its kernels count their runs, and fail on demand
	runs    [mostSteps]atomic.Int32

	// The model's elements, those of the buffers first.
	values []uint32
	states []elementState
}

type elementState uint8

const (
	intact    elementState = iota
	maybeLost              // a download for a reduction failed, before or after its kernel's leases ended
	isLost
)

// A step is a task or an Acquire, and what it does to the model's elements.
type step struct {
	handle        *task.Handle
	err           error
	after         *step
	reads, writes []int
	apply         func()
	fails         bool // its kernel does
	marks         bool // it counts its runs
	reduces       bool
	discards      bool
}

func newGraph(w *world, seed uint64, faults bool) *graph {
	w.lossy = faults
	g := &graph{world: w, rng: rand.New(rand.NewPCG(seed, 1)), faults: faults, copies: len(w.mems), group: w.rt.NewGroup(), plain: ramp[uint32](graphLength, 9)}
	for i := range graphBuffers {
		g.bufs, g.values = append(g.bufs, register(w, ramp[uint32](graphLength, i))), append(g.values, ramp[uint32](graphLength, i)...)
	}
	g.values = append(g.values, g.plain...)
	g.states = make([]elementState, len(g.values))
	src := device.Source{Go: map[string]device.Func{}}
	for name := range goKernels {
		src.Go[name] = g.marked(name)
	}
	g.marking = task.NewProgram(src)
	return g
}

// marked returns a kernel with one more argument: its step, negated if it is to fail.
func (g *graph) marked(name string) device.Func {
	return func(c *device.Call) error {
		id := device.Scalar[int32](c, len(c.Args)-1)
		if g.runs[max(id, ^id)].Add(1); id < 0 {
			if name != "tile" { // its first argument has gaps
				clear(c.Args[0])
			}
			return errKernel
		}
		return goKernels[name](c)
	}
}

func elements(buffer, lo, n int) (all []int) {
	for i := range n {
		all = append(all, buffer*graphLength+lo+i)
	}
	return all
}

func (g *graph) model(buffer, lo, n int) []uint32 { return g.values[buffer*graphLength+lo:][:n] }

// run adds a kernel, which is sometimes a Host function.
func (g *graph) run(name string, t task.Task, s *step) {
	onHost := g.rng.IntN(6) == 0
	if t.Kernel, t.Local = program.Kernel(name), [3]int{1, 1, 1}; g.faults {
		id := int32(len(g.steps))
		if s.marks, s.fails = true, g.rng.IntN(40) == 0; s.fails {
			id = ^id
		}
		t.Kernel, t.Args = g.marking.Kernel(name), append(t.Args, task.Value(id))
	}
	if onHost {
		if t.Kernel, t.Host = (task.Kernel{}), goKernels[name]; g.faults {
			t.Host = g.marked(name)
		}
	}
	g.add(t, s)
}

func (g *graph) add(t task.Task, s *step) {
	if t.Priority = g.rng.IntN(8) / 6; len(g.steps) > 0 && g.rng.IntN(10) == 0 {
		if earlier := g.steps[g.rng.IntN(len(g.steps))]; earlier.handle != nil {
			t.After, s.after = []*task.Handle{earlier.handle}, earlier
		}
	}
	var err error
	if s.handle, err = g.group.Submit(g.ctx, t); g.rng.IntN(20) == 0 && g.faults || err != nil {
		testdev.OK(g, err)
		g.disturb(s)
	}
	g.steps = append(g.steps, s)
}

// disturb cancels a recent task or its group, or makes one command of a device fail.
func (g *graph) disturb(latest *step) {
	faults := []sim.Fault{{Ops: sim.Alloc}, {Ops: sim.Launch}, {Ops: sim.Upload}, {Ops: sim.Upload, Late: true}, {Ops: sim.Download, Late: true}}
	switch i := g.rng.IntN(len(faults) + 4); {
	case i < len(faults):
		g.sim(g.rng.IntN(len(g.mems))).Fail(faults[i])
	case i == len(faults) && g.rng.IntN(3) == 0:
		g.group.Cancel()
		fallthrough
	case i == len(faults):
		g.group = g.rt.NewGroup()
	default:
		latest.handle.Cancel()
	}
}

func (g *graph) addSomething() {
	rng := g.rng
	i := rng.IntN(graphBuffers)
	j := (i + 1 + rng.IntN(graphBuffers-1)) % graphBuffers
	n, k := 16<<rng.IntN(4), 1+2*rng.IntN(50)
	align := []int{8, 64}[rng.IntN(2)]
	lo, from := align*rng.IntN((graphLength-n)/align), align*rng.IntN((graphLength-n)/align)
	to, src, xs, vs := g.bufs[i], g.bufs[j], elements(i, lo, n), elements(j, from, n)
	x, v := g.model(i, lo, n), g.model(j, from, n)
	of := func(args ...task.Arg) task.Task { return task.Task{Global: [3]int{n}, Args: args} }
	read := task.Data(src.Read(from, from+n))
	switch rng.IntN(19) {
	case 0, 1, 2, 3:
		g.run("set", of(task.Data(to.Write(lo, lo+n)), word(k)), &step{writes: xs, apply: func() { set(x, k) }})
	case 4:
		s := &step{reads: slices.Concat(vs, elements(plainBuffer, lo, n)), writes: elements(plainBuffer, lo, n), apply: func() { blend(g.model(plainBuffer, lo, n), v, k) }}
		g.run("blend", of(task.InOut(g.plain[lo:lo+n]), read, word(k)), s)
	case 5:
		s := &step{reads: slices.Concat(xs, elements(plainBuffer, from, n)), writes: xs, apply: func() { blend(x, g.model(plainBuffer, from, n), k) }}
		g.run("blend", of(task.Last(to.ReadWrite(lo, lo+n)), task.In(g.plain[from:from+n]), word(k)), s)
	case 6:
		g.steps = append(g.steps,
			&step{reads: xs, handle: testdev.Must(g.rt.Fetch(g.ctx, to.Read(lo, lo+n)))(g)},
			&step{reads: vs, handle: testdev.Must(g.rt.Prefetch(g.ctx, g.copies, src.Read(from, from+n)))(g)})
	case 7:
		g.addTile(i, k)
	case 8:
		fold := task.Reduce(to, lo, lo+n, 1, func(total, part uint32) uint32 { return total*3 + part })
		for r := range 1 + rng.IntN(3) {
			g.run("blend", of(fold, read, word(k+r)), &step{reads: slices.Concat(xs, vs), writes: xs, reduces: true, apply: func() {
				for e := range x {
					x[e] = x[e]*3 + uint32(k+r) + v[e]
				}
			}})
		}
	case 9:
		g.add(task.Copy(to.Write(lo, lo+n), src.Read(from, from+n)), &step{reads: vs, writes: xs, apply: func() { copy(x, v) }})
	case 10:
		g.add(task.Discard(to.Write(lo, lo+n)), &step{writes: xs, discards: true})
		g.run("set", of(task.Data(to.Write(lo, lo+n)), word(k)), &step{writes: xs, apply: func() { set(x, k) }})
	case 11:
		g.addAcquire(i, lo, n)
	case 12:
		g.run("via", of(task.Data(to.Write(lo, lo+n)), task.Scratch(int64(4*n)), read), &step{reads: vs, writes: xs, apply: func() { copy(x, v) }})
	case 14:
		value := []uint32{0, uint32(k) << 8}[rng.IntN(2)]
		g.add(task.Fill(to, lo, lo+n, value), &step{writes: xs, apply: func() { copy(x, slices.Repeat([]uint32{value}, n)) }})
	case 13:
		temp := register(g.world, ramp[uint32](n, k))
		g.run("blend", of(task.Data(to.ReadWrite(lo, lo+n)), task.Data(temp.Read(0, n)), word(k)), &step{reads: xs, writes: xs, apply: func() { blend(x, ramp[uint32](n, k), k) }})
		g.steps = append(g.steps, &step{handle: testdev.Must(g.rt.Unregister(g.ctx, temp))(g)})
	default:
		for r, slide := 0, 64*rng.IntN(2); r < 4 && lo+r*slide+n <= graphLength; r++ {
			at := lo + r*slide
			s := &step{reads: slices.Concat(elements(i, at, n), vs), writes: elements(i, at, n), apply: func() { blend(g.model(i, at, n), v, k+2*r) }}
			g.run("blend", of(task.Data(to.ReadWrite(at, at+n)), read, word(k+2*r)), s)
		}
	}
}

func (g *graph) addTile(i, k int) {
	const pitch = 32
	origin, s := g.rng.IntN(8)*pitch+g.rng.IntN(16), new(step)
	for row := range 8 {
		s.writes = append(s.writes, elements(i, origin+row*pitch, 16)...)
	}
	s.reads, s.apply = s.writes, func() {
		for _, e := range s.writes {
			g.values[e] = g.values[e]*uint32(k) + 1
		}
	}
	a := g.bufs[i].View(origin, tracker.Dim{Count: 8, Stride: pitch}, tracker.Dim{Count: 16, Stride: 1}).ReadWrite()
	args := []task.Arg{task.Data([]tracker.Access{a, a.Packed(), a.Unaligned()}[k%3]), task.Origin(0), task.Stride(0, 0), word(k)}
	g.run("tile", task.Task{Global: [3]int{16, 8}, Args: args}, s)
}

// addAcquire reverses some elements under a lease, and keeps what it saw.
func (g *graph) addAcquire(i, lo, n int) {
	var seen []uint32
	s := &step{reads: elements(i, lo, n), writes: elements(i, lo, n), apply: func() {
		equal(g.world, seen, g.model(i, lo, n))
		slices.Reverse(g.model(i, lo, n))
	}}
	var leases tracker.Leases
	if leases, s.err = g.rt.Acquire(g.ctx, g.tr.Host(), g.bufs[i].ReadWrite(lo, lo+n)); s.err == nil {
		seen = slices.Clone(g.bufs[i].Slice(leases[0]))
		slices.Reverse(g.bufs[i].Slice(leases[0]))
		leases.Release()
	}
	g.steps = append(g.steps, s)
}

// check runs the model, given which tasks failed and which kernels ran, and compares.
func (g *graph) check() {
	if err := g.rt.Wait(g.ctx); !g.faults || g.ctx.Err() != nil {
		testdev.OK(g, err)
	}
	for id, s := range g.steps {
		if s.handle != nil {
			s.err = s.handle.Wait(g.ctx)
		}
		runs := g.runs[id].Load()
		if runs > 1 || s.marks && s.err == nil && (runs == 0 || s.fails) || !g.explains(id) {
			g.Fatalf("step %d ran %d times, and ended with %v", id, runs, s.err)
		}
		g.replay(s, runs > 0)
	}
	equal(g.world, g.plain, g.model(plainBuffer, 0, graphLength))
	for i := 0; g.faults && i < len(g.mems); i++ {
		g.sim(i).Heal()
	}
	for e, n := 0, 1; e < graphBuffers*graphLength; e, n = e+n, 1 {
		for g.states[e] == intact && (e+n)%graphLength > 0 && g.states[e+n] == intact {
			n++
		}
		g.checkElements(e, n)
	}
}

// checkElements compares n elements of one buffer, which are all in the same state.
func (g *graph) checkElements(e, n int) {
	b, at, state := g.bufs[e/graphLength], e%graphLength, g.states[e]
	l, err := g.tr.Host().Acquire(g.ctx, b.Read(at, at+n))
	got := slices.Clone(b.Slice(l))
	if l.Release(); err == nil && state != isLost {
		equal(g.world, got, g.values[e:e+n])
	} else if state == intact || !errors.Is(err, tracker.ErrLost) {
		g.Fatalf("%d elements from %d, in state %d, give error %v", n, e, state, err)
	}
}

// explains reports whether the model has a reason for the result of a step.
func (g *graph) explains(id int) bool {
	s, worst := g.steps[id], intact
	for _, e := range s.reads {
		worst = max(worst, g.states[e])
	}
	wroteItsInput := func(p *step) bool {
		return p.err != nil && slices.ContainsFunc(p.writes, func(e int) bool { return slices.Contains(s.reads, e) })
	}
	switch {
	case s.err == nil:
		return worst != isLost && (s.after == nil || s.after.err == nil)
	case !g.faults:
		return false
	case errors.Is(s.err, task.ErrDependency):
		joinsCopies := s.apply == nil && !s.discards // a Prefetch depends on its own copies
		return joinsCopies || s.after != nil && s.after.err != nil || slices.ContainsFunc(g.steps[:id], wroteItsInput)
	case errors.Is(s.err, tracker.ErrLost):
		return worst != intact
	case errors.Is(s.err, errKernel):
		return s.fails
	}
	return errors.Is(s.err, sim.ErrInjected) || errors.Is(s.err, task.ErrCanceled)
}

func (g *graph) replay(s *step, ran bool) {
	state := isLost
	switch {
	case s.err == nil && !s.discards:
		if state = intact; s.apply != nil {
			s.apply()
		}
	case s.err == nil:
	case !ran || s.reduces && (errors.Is(s.err, task.ErrDependency) || errors.Is(s.err, tracker.ErrLost)):
		return
	case s.reduces && errors.Is(s.err, sim.ErrInjected):
		state = maybeLost
	}
	for _, e := range s.writes {
		if e < graphBuffers*graphLength && (state != maybeLost || g.states[e] == intact) {
			g.states[e] = state
		}
	}
}
