package task

import (
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/residency/residency/internal/engine"

	"github.com/residency/residency/internal/box/testshape"
	"github.com/residency/residency/region"
	"github.com/residency/residency/task/internal/deps"
	"github.com/residency/residency/task/internal/estimate"
)

// An idleGraph is a runtime with no runners, so a test decides when each task ends.
type idleGraph struct {
	rt *Runtime
	w  *worker
}

func newIdleGraph() idleGraph {
	rt := &Runtime{graph: graph{byteSets: deps.NewTable(edges{})}}
	rt.workers = []*worker{{rt: rt}, {rt: rt, load: rt.estimates.NewDevice()}}
	rt.mu.Lock() // for good
	return idleGraph{rt, rt.host()}
}

// add submits a kernel on plain slices, of which the tracker hears nothing.
func (g idleGraph) add(ops ...operand) *Handle {
	n := &node{nodeCore: nodeCore{kind: kernelKind, args: make([]Arg, 1)}}
	n.place(&placement{worker: g.w})
	for _, op := range ops {
		op.Task, op.buffer = n, plainSlices
		n.operands = append(n.operands, op)
	}
	h := &Handle{node: n}
	n.handle = h
	g.rt.addLocked(n, nil)
	g.rt.beginLocked(n)
	return h
}

// finish ends the ready task at index i.
func (g idleGraph) finish(i int) {
	n := g.w.ready.free.entries[i].node
	n.setPhaseLocked(taken, 1)
	g.rt.landLocked(n, nil, 1, g.w)
}

var span, strided, dim, randomShape = testshape.Span, testshape.Strided, testshape.Dim, testshape.Random

// A modelTask has one operand, and lists by brute force what it has to do with others.
type modelTask struct {
	op        operand
	handle    *Handle
	follows   []*modelTask
	needs     []*modelTask // the writers whose failure reaches it
	forgotten bool         // a later write covers it
	cancelled bool
}

func (m *modelTask) inGraph() bool { return m.handle.node != nil }

func (m *modelTask) relate(earlier []*modelTask) {
	var since int // the latest write of exactly these bytes hides older ones
	for i, p := range earlier {
		if p.inGraph() && !p.forgotten && p.op.writes && p.op.shape.Equal(m.op.shape) {
			since = i
		}
	}
	for i, p := range earlier {
		if !p.inGraph() || !p.op.shape.Overlaps(m.op.shape) || !p.op.writes && !m.op.writes {
			continue
		}
		m.follows = append(m.follows, p)
		if p.op.writes && m.op.reads && !p.forgotten && i >= since {
			m.needs = append(m.needs, p)
		}
		p.forgotten = p.forgotten || m.op.writes && m.op.shape.Covers(p.op.shape)
	}
}

func (m *modelTask) check(t *testing.T) {
	waits, fails := false, false
	for _, p := range m.follows {
		waits = waits || p.inGraph()
	}
	for _, p := range m.needs {
		fails = fails || p.handle.err != nil
	}
	if got := m.inGraph() && m.handle.node.predecessors > 0; got != waits {
		t.Fatalf("the task on %v waits: %v, want %v", m.op.shape, got, waits)
	}
	if got := errors.Is(m.handle.err, ErrDependency); got != fails && !m.cancelled {
		t.Fatalf("the task on %v has error %v, want a failure: %v", m.op.shape, m.handle.err, fails)
	}
}

func TestJoinsOrderAndFailExactlyTheTasksThatEdgesWould(t *testing.T) {
	for seed := range 80 {
		r, g := rand.New(rand.NewPCG(uint64(seed), 0)), newIdleGraph()
		var all []*modelTask
		popular := randomShape(r, 3)
		for step := 0; step < 300 || g.rt.tasks > 0; step++ {
			switch m := new(modelTask); {
			case step < 300 && r.IntN(5) > 0:
				m.op.shape, m.op.writes = randomShape(r, 1+seed%5), r.IntN(2+seed%7*2) == 0
				if seed%3 == 0 && r.IntN(2) == 0 {
					m.op.shape, m.op.writes = popular, false
				}
				if at := 4 * r.IntN(50); seed%4 == 1 && (step < 100 || r.IntN(40) > 0) { // chunks, until one straddles them
					m.op.shape = span(at, at+4)
				} else if seed%8 == 1 {
					m.op.shape = span(at+2, at+6)
				}
				m.op.reads = !m.op.writes || r.IntN(3) == 0
				m.relate(all)
				m.handle, all = g.add(m.op), append(all, m)
			case r.IntN(30) == 0 && len(all) > 0:
				if m = all[r.IntN(len(all))]; m.inGraph() && m.handle.err == nil {
					m.cancelled = true
					g.rt.failLocked(m.handle.node, ErrCanceled)
				}
			case r.IntN(30) == 0:
				g.rt.byteSets.DropIdle()
			case g.w.ready.free.Len() > 0:
				g.finish(r.IntN(g.w.ready.free.Len()))
			}
			for _, m := range all {
				m.check(t)
			}
		}
		g.checkNothingIsLeft(t)
	}
}

func (g idleGraph) checkNothingIsLeft(t *testing.T) {
	sets, last := &g.rt.byteSets, newNode()
	sets.FollowBuffer(last, plainSlices)
	if last.predecessors > 0 || sets.Producer(plainSlices, engine.Whole) != nil {
		t.Fatal("a summary has tasks that have ended")
	}
	sets.DropIdle()
	for range sets.All {
		t.Fatal("a byte set is left")
	}
}

// crowds give the operand of task i of n.
var crowds = map[string]func(i, n int) operand{
	"part and whole": func(i, n int) operand { return either(i%2 == 0, span(i, i+1), span(0, n)) },
	"chunks":         func(i, _ int) operand { return either(i%2 == 0, span(i/2, i/2+1), span(i/2, i/2+1)) },
	"growing":        func(i, _ int) operand { return either(i%2 == 0, span(i/2, i/2+1), span(0, i/2+1)) },
	"sliding":        func(i, n int) operand { return either(i%2 == 0, span(i, i+n), span(i, i+n)) },
	"readers first":  func(i, n int) operand { return either(i >= n/2, span(i, i+1), span(0, n)) },
	"writers first":  func(i, n int) operand { return either(i < n/2, span(i, i+1), span(0, n)) },
	"columns":        func(i, n int) operand { return either(i%2 == 0, strided(i, 1, dim(9, n)), strided(0, i, dim(9, n))) },
	"rows, then columns": func(i, n int) operand {
		return either(i < n/2, span(i*n, (i+1)*n), strided(i, 1, dim(n, n)))
	},
	"columns, then rows": func(i, n int) operand {
		return either(i < n/2, strided(i, 1, dim(n, n)), span(i*n, (i+1)*n))
	},
	"tiles and whole": func(i, n int) operand {
		return either(i%2 == 0, strided(i/64*256+i%64, 2, dim(4, 64)), span(0, 8*n))
	},
}

func either(writes bool, written, read region.Shape) operand {
	if writes {
		return operand{shape: written, reads: true, writes: true}
	}
	return operand{shape: read, reads: true}
}

func TestEdgesDoNotGrowWithTheCrowd(t *testing.T) {
	const n = 4096
	for name, crowd := range crowds {
		g, edges, seen := newIdleGraph(), 0, map[*node]bool{}
		var todo []*node
		for i := range n {
			todo = append(todo, g.add(crowd(i, n)).node)
		}
		for i := 0; i < len(todo); i++ {
			for _, e := range todo[i].successors {
				if edges++; e.to.kind == joinKind && !seen[e.to] {
					seen[e.to], todo = true, append(todo, e.to)
				}
			}
		}
		if t.Logf("%s: %d edges for each task", name, edges/n); edges > 100*n {
			t.Errorf("%s: want at most 100", name)
		}
	}
}

func TestAChainThatSharesAnInputCanShareOneFlight(t *testing.T) {
	g := newIdleGraph()
	var chain []*node
	for range 100 {
		chain = append(chain, g.add(operand{shape: span(0, 8), reads: true, writes: true}, operand{shape: span(8, 16), reads: true}).node)
	}
	timing := g.rt.estimates.Timing(new(estimate.Kernel), [3]int{}, 0)
	timing.Observe(g.w.load, 0)
	for _, n := range chain {
		n.load.Timing = timing
	}
	var b batch
	b.gatherLocked(chain[0])
	if !slices.Equal(b.nodes, chain) {
		t.Fatalf("the flight ends at task %d", len(b.nodes))
	}
}

func TestALargeTaskNeedsRoomOnlyForOperandsThatOverlapNoEarlierOne(t *testing.T) {
	r, n := rand.New(rand.NewPCG(1, 2)), new(node)
	var earlier earlierOperands
	for range 1000 {
		op := operand{use: use{Task: n}, arg: len(n.operands), shape: randomShape(r, 5).Shift(r.Int64N(40_000))}
		want := false
		for _, o := range n.operands {
			want = want || o.shape.Overlaps(op.shape)
		}
		if n.operands = append(n.operands, op); earlier.overlap(n.operands) != want {
			t.Fatalf("operand %d, %v: want %v", len(n.operands), op.shape, want)
		}
	}
}

// BenchmarkOrder is the graph's part in the cost of a task, by how many are queued.
func BenchmarkOrder(b *testing.B) {
	for _, name := range slices.Sorted(maps.Keys(crowds)) {
		for _, n := range []int{400, 4000} {
			b.Run(fmt.Sprintf("%s/%d", name, n), func(b *testing.B) {
				for b.Loop() {
					g := newIdleGraph()
					for i := range n {
						g.add(crowds[name](i, n))
					}
					for g.w.ready.free.Len() > 0 {
						g.finish(g.w.ready.free.Len() - 1)
					}
				}
				b.ReportMetric(float64(b.Elapsed())/float64(b.N*n), "ns/task")
			})
		}
	}
}
