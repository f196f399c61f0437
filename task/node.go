package task

import (
	"context"
	"math"
	"sort"
	"sync"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/engine"
	"github.com/residency/residency/internal/recycle"
	"github.com/residency/residency/region"
	"github.com/residency/residency/task/internal/deps"
	"github.com/residency/residency/task/internal/estimate"
	"github.com/residency/residency/tracker"
)

// A node is a task in the graph, or a join. It is kept apart from its Handle, which the user may
// keep for ever, so that it can be reused.
type node struct {
	nodeCore
	nodeWork
}

// nodeCore is the part of a node that every task uses.
type nodeCore struct {
	// Set by Submit, and immutable until the node is recycled.
	kind     kind
	traits   traits
	handle   *Handle
	seq      int64 // its place in the order of submission
	args     []Arg
	operands []operand
	group    *Group // or nil

	// Guarded by Runtime.mu.
	phase    phase
	priority int // its own, or the highest of the tasks that follow it
	live     liveShare
	links
	listing
	readiness
	outcome

	// This changes only under Runtime.mu, and never while a runner has the task, unless that
	// runner changes it. So the runner reads it freely.
	placing
}

// nodeWork is the part of a node for a task that runs something. One that only fetches
// seldom touches it, which spares it cache misses.
type nodeWork struct {
	// Set by Submit, and then immutable.
	kernel                Kernel
	known                 *knownKernel // nil unless it has a kernel
	global, local, offset [3]int
	function              func(*device.Call) error    // see byFunction
	call                  func(context.Context) error // see byCall

	// Guarded by Runtime.mu.
	load       estimate.Task
	flight     *flight      // while it is launched
	event      device.Event // likewise
	prefetched int64        // bytes that it counts in window.fetching, until its flight does
	retainsFor []*operand   // see purgeable.go
	inBatch    int          // its edges from the batch that links.visit names
	partnerErr error        // of a combiner: the failure of the kernel
}

// An operand is an argument that takes device memory: a Data, a Last or a private buffer.
type operand struct {
	use // its Task is the node, and its Set is nil for scratch and a partial result

	// Set by Submit, and then immutable.
	arg           int    // its index in node.args
	buffer        uint64 // a tracker.ID, or plainSlices
	shape         region.Shape
	reads, writes bool
	noLease       bool  // it only orders its task, as a Last with no kernel does on a device
	version       int64 // the seq of the latest unfinished task that wrote its bytes when it was submitted, or zero

	// Guarded by Runtime.mu.
	unmark     func()    // nil unless it has told eviction to retain its bytes, or that they are doomed
	list       *upcoming // that it is in, or nil
	prev, next *operand  // in that list
	inViews    bool      // of its liveBuffer
}

type use = deps.Use[*node, setNotes]

func (op *operand) access() *tracker.Access { return &op.Task.args[op.arg].access }
func (op *operand) isLast() bool            { return op.Task.args[op.arg].last }
func (op *operand) changesBytes() bool      { return op.writes && !op.shape.Empty() }

// operandOf returns the index of the operand for an argument. It needs no lock, so it must
// not copy an operand: that would read the fields that Runtime.mu guards.
func (n *node) operandOf(arg int64) int {
	return sort.Search(len(n.operands), func(i int) bool { return int64(n.operands[i].arg) >= arg })
}

// nodes spares each task five allocations. Without it BenchmarkTaskEmpty takes
// about half as long again.
var nodes = sync.Pool{New: func() any { return new(node) }}

// plainSlices stands for the buffer of private operands. The shape of a plain slice is
// its addresses, and the others have none.
const plainSlices uint64 = math.MaxUint64

// newNode returns a node for copyFrom.
func newNode() *node { return nodes.Get().(*node) }

func newJoin() *node {
	n := newNode()
	n.priority = math.MinInt // so that every loan passes through it
	return n
}

// copyFrom copies t, which has been checked, into n.
func (n *node) copyFrom(t *Task, tr *tracker.Tracker) error {
	switch {
	case t.Kernel.program != nil:
		n.kind = kernelKind
	case t.Host != nil:
		n.kind = hostKind
	default:
		n.kind = fetchKind
	}
	if n.kind != fetchKind {
		n.kernel, n.function, n.global, n.local, n.offset = t.Kernel, t.Host, t.Global, t.Local, t.Offset
	}
	n.priority, n.args = t.Priority, append(n.args, t.Args...)
	hasBuiltIn := false
	for i := range n.args {
		a := &n.args[i]
		if a.kind == slotsArg {
			indexes, _ := engine.Access(n.args[a.dim].access).Indexes()
			if a.n = 4 * int64(indexes); indexes == 0 {
				a.kind = emptyArg
			}
		}
		hasBuiltIn = hasBuiltIn || a.builtIn != 0
		n.traits |= a.traits()
		if a.kind != dataArg && !a.kind.private() {
			continue
		}
		n.operands = append(n.operands, operand{use: use{Task: n}, arg: i})
		if a.kind.private() {
			if err := n.operands[len(n.operands)-1].describePrivate(a, tr); err != nil {
				return err
			}
		}
	}
	if hasBuiltIn {
		return n.adoptBuiltIn(t, tr)
	}
	return nil
}

// bytes returns the sum of the sizes of n's operands.
func (n *node) bytes() (sum int64) {
	for i := range n.operands {
		sum += n.operands[i].shape.Size()
	}
	return sum
}

func (n *node) recycle() {
	if n.way() != byLeasing || n.inLoad {
		n.nodeWork = nodeWork{}
	}
	args, operands, resident := recycle.Emptied(n.args), recycle.Emptied(n.operands), n.resident[:0]
	successors, behind, placements := recycle.Emptied(n.successors), n.behind[:0], recycle.Emptied(n.placements)
	follows := n.follows[:0] // all have left, and are nil
	n.nodeCore = nodeCore{}
	n.follows = follows
	n.args, n.operands, n.resident, n.successors, n.behind, n.placements = args, operands, resident, successors, behind, placements
	nodes.Put(n)
}
