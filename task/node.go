package task

import (
	"context"
	"errors"
	"fmt"
	"math"
	"sort"
	"sync"
	"time"
	"unsafe"

	"github.com/residency/residency/device"
	"github.com/residency/residency/region"
	"github.com/residency/residency/task/internal/deps"
	"github.com/residency/residency/tracker"
)

// A node is a task in the graph. It is kept apart from its Handle, which the user
// may keep for ever, so that it can be reused. A join is a node with no task.
type node struct {
	nodeCore
	nodeWork
}

// nodeCore is the part of a node that every task uses.
type nodeCore struct {
	// Set by Submit, and immutable until the node is recycled.
	handle     *Handle
	seq        int64 // its place in the order of submission
	priority   int
	args       []Arg
	operands   []operand
	placements []placement                 // the workers that can run it
	group      *Group                      // or nil
	siblings   *[]*Handle                  // the copies of its Prefetch, or nil; Runtime.mu guards the list
	host       func(*device.Call) error    // Task.Host, or the like
	call       func(context.Context) error // in place of leases and a kernel: an Unregister or a Discard
	launches   bool                        // it puts a kernel or a copy on a device's queue
	copies     bool                        // it is from Copy
	combines   bool                        // it combines the partial results of its partner
	hasPrivate bool                        // it has a private buffer
	copiesBack bool                        // one of those goes back to the host
	hasLast    bool                        // it has a Last
	hasLayout  bool                        // it has a Stride or an Origin

	// Where it is placed. These change only under Runtime.mu, and never while a runner
	// has the task, unless that runner changes them. So it reads them freely.
	worker   *worker
	need     int64         // the part of the worker's budget that it takes
	room     int64         // of the worker's memory
	resident []int64       // for each placement and operand, the bytes that were there when last described
	transfer time.Duration // as Candidate.CopyTime
	misses   bool          // some of its bytes were not on the worker
	movable  bool          // a Rebalancer may still place it elsewhere
	alone    bool          // it is launched only once its predecessors have ended and its bytes are in place

	// Guarded by Runtime.mu.
	listing
	phase        phase
	stage        stage
	settled      bool    // all that it follows has been launched, and the policy has had its say
	open         bool    // it is in the behind of its successors
	ran          bool    // its kernel or function has run, so a failure has lost its outputs
	predecessors int     // nodes still in the graph that it follows
	behind       []*node // those of them that are open to followers
	successors   []edge
	err          error
	inherited    error              // the failure that it met in a predecessor as it was added
	result       error              // of its own work, once it has landed
	partner      *node              // the other node of a task with a reduction, while both are in the graph
	interrupt    context.CancelFunc // ends its wait for leases or for a build; nil if it never waited
	readyIn      *readyHeap         // while it is ready
	readyAt      int                // its index there, if that is kept
	visit        uint64             // the last walk of Runtime.walks that saw it
}

// nodeWork is the part of a node for a task that runs something. One that only fetches
// leaves it alone, which spares it cache misses.
type nodeWork struct {
	// Set by Submit, and then immutable.
	kernel                Kernel
	timing                *timing // nil unless it has a kernel
	global, local, offset [3]int
	localBytes            int64 // the sum of its Local arguments

	built *builtKernel // changes as node.worker does; nil if it has no kernel

	// Guarded by Runtime.mu.
	flight     *flight                      // while it is launched
	event      device.Event                 // likewise
	marks      [nearStage + 1]time.Duration // worker.added as it entered each stage
	seriesWalk uint64                       // the last walk that gathered a series with a predecessor of it
	inSeries   int                          // its edges from that series
	partnerErr error                        // of a combiner: the failure of the kernel
}

// A phase is who has a node.
type phase uint8

const (
	waiting phase = iota // the graph
	ready                // its worker
	taken                // a runner, which may still give it up
	started              // a runner or a queue; it cannot be cancelled
	landed               // the graph again, until its predecessors have left
	leaving              // advanceLocked, which is about to remove it
)

// An edge orders two nodes. Not every edge passes a failure on: a task that merely
// overwrites what another used has no need for it to succeed.
type edge struct {
	to            *node
	passesFailure bool
}

// An operand is an argument that takes device memory: a Data, a Last or a private buffer.
type operand struct {
	// Set by Submit, and then immutable.
	use               // its Task is the node; its Set is nil for scratch and a partial result
	arg           int // its index in node.args
	buffer        uint64
	shape         region.Shape
	reads, writes bool
	noLease       bool  // it only orders its task, as a Last with no kernel does on a device
	version       int64 // the seq of the latest unfinished task that wrote its bytes when it was submitted, or zero

	// Guarded by Runtime.mu.
	stopRetaining func()    // nil unless it keeps purgeable bytes from being purged
	list          *upcoming // that it is in, or nil
	prev, next    *operand  // in that list
}

// plainSlices stands for the buffer of private operands. The shape of a plain slice is
// its addresses, and the others have none.
const plainSlices uint64 = math.MaxUint64

// nodes spares each task five allocations. Without it BenchmarkTaskEmpty takes
// about half as long again.
var nodes = sync.Pool{New: func() any { return new(node) }}

// These are the types of package deps, for nodes.
type (
	use     = deps.Use[*node, setNotes]
	byteSet = deps.Set[*node, setNotes]
)

func newJoin() *node { return nodes.Get().(*node) }

func (n *node) isJoin() bool { return n.handle == nil }

// copyFrom copies t, which has been checked, into n.
func (n *node) copyFrom(t *Task, tr *tracker.Tracker) error {
	n.launches, n.host, n.priority = t.Kernel.program != nil, t.Host, t.Priority
	if n.launches || n.host != nil {
		n.kernel, n.global, n.local, n.offset = t.Kernel, t.Global, t.Local, t.Offset
	}
	n.args = append(n.args, t.Args...)
	hasBuiltIn := false
	for i := range n.args {
		a := &t.Args[i]
		hasBuiltIn = hasBuiltIn || a.builtIn != 0
		n.hasPrivate, n.copiesBack = n.hasPrivate || a.kind.private(), n.copiesBack || a.kind.copiedBack()
		switch a.kind {
		case dataArg:
			n.operands = append(n.operands, operand{use: use{Task: n}, arg: i})
			n.hasLast = n.hasLast || a.last
		case inArg, outArg, inOutArg:
			if _, _, err := tracker.Find(tr, a.host); err == nil || errors.Is(err, tracker.ErrType) || errors.Is(err, tracker.ErrRange) || errors.Is(err, tracker.ErrOverlap) {
				return errorf(tracker.ErrOverlap, "argument %d is a plain slice within a buffer", i)
			}
			at := int64(uintptr(unsafe.Pointer(&a.host[0]))) // it has escaped, so it does not move
			n.operands = append(n.operands, operand{
				use: use{Task: n}, arg: i, buffer: plainSlices, reads: a.kind != outArg, writes: a.kind != inArg,
				shape: region.Contiguous(region.Range{Lo: at, Hi: at + int64(len(a.host))}),
			})
		case scratchArg, reduceArg:
			n.operands = append(n.operands, operand{use: use{Task: n}, arg: i, buffer: plainSlices})
		case localArg:
			n.localBytes += min(a.n, math.MaxInt64-n.localBytes)
		case strideArg, originArg:
			n.hasLayout = true
		}
	}
	if hasBuiltIn {
		return n.adoptBuiltIn(t, tr)
	}
	return nil
}

// operandOf returns the index of the operand for an argument. It needs no lock, so it must
// not copy an operand: that would read the fields that Runtime.mu guards.
func (n *node) operandOf(arg int64) int {
	return sort.Search(len(n.operands), func(i int) bool { return int64(n.operands[i].arg) >= arg })
}

// onlyFetches reports whether n does nothing with its leases.
func (n *node) onlyFetches() bool {
	return !n.launches && n.host == nil && n.call == nil
}

func (n *node) unregisters() bool { return n.call != nil && n.hasLast }

// String names n in errors and logs.
func (n *node) String() string { return n.nameOn(n.worker) }

func (n *node) nameOn(w *worker) string {
	switch {
	case n.kernel.program != nil:
		return fmt.Sprintf("kernel %q on %v", n.kernel.name, w.memory)
	case n.copies:
		return fmt.Sprintf("copy on %v", w.memory)
	case n.combines:
		return "reduction"
	case n.host != nil:
		return "host function"
	case n.unregisters():
		return "unregister"
	case n.call != nil:
		return "discard"
	}
	return fmt.Sprintf("transfer to %v", w.memory)
}

// setStateLocked publishes n's state. A task with a reduction shows that of its kernel.
func (n *node) setStateLocked(s State, at instant) {
	if !n.combines {
		n.handle.setStateLocked(s, at)
	}
}

func (n *node) recycle() {
	clear(n.args)
	clear(n.operands)
	clear(n.successors)
	clear(n.placements)
	args, operands, successors, placements, resident, behind := n.args, n.operands, n.successors, n.placements, n.resident, n.behind
	if !n.onlyFetches() {
		n.nodeWork = nodeWork{}
	}
	n.nodeCore = nodeCore{}
	n.args, n.operands, n.successors, n.placements, n.resident, n.behind = args[:0], operands[:0], successors[:0], placements[:0], resident[:0], behind[:0]
	nodes.Put(n)
}
