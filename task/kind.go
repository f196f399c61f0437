package task

import "fmt"

// A kind is what a node is. To add one, give it a row in kinds, and set it where its task is
// checked, as adoptBuiltIn does. If its way is byLaunch, runner.enqueue has to queue its command.
type kind uint8

const (
	joinKind       kind = iota // no task; it stands for its predecessors, or for a turn
	fetchKind                  // a task with no kernel
	kernelKind                 // a task with a Kernel
	copyKind                   // a Copy
	fillKind                   // a Fill
	hostKind                   // a task with a Host function
	combineKind                // the second node of a task with a reduction
	discardKind                // a Discard
	unregisterKind             // a Runtime.Unregister
)

// A way is how a runner does the work of some kinds.
type way uint8

const (
	byLeasing  way = iota // it takes the leases, and ends them
	byLaunch              // it puts a command on a device's queue, under the leases
	byFunction            // it calls node.function on the host, under the leases
	byCall                // it calls node.call, which needs no lease
)

var kinds = [...]struct {
	way  way
	name string
}{
	joinKind:       {byLeasing, "join"},
	fetchKind:      {byLeasing, "transfer"},
	kernelKind:     {byLaunch, "kernel"},
	copyKind:       {byLaunch, "copy"},
	fillKind:       {byLaunch, "fill"},
	hostKind:       {byFunction, "host function"},
	combineKind:    {byFunction, "reduction"},
	discardKind:    {byCall, "discard"},
	unregisterKind: {byCall, "unregister"},
}

func (n *node) way() way {
	if n.runsAnywhere() && n.worker != nil && n.worker.device == nil {
		return byFunction
	}
	return kinds[n.kind].way
}

func (n *node) launches() bool { return n.way() == byLaunch }

// String names n in errors and logs.
func (n *node) String() string { return n.nameOn(n.worker) }

func (n *node) nameOn(w *worker) string {
	switch name := kinds[n.kind].name; n.kind {
	case kernelKind:
		return fmt.Sprintf("%s %q on %v", name, n.kernel.name, w.memory)
	case copyKind, fillKind:
		return fmt.Sprintf("%s on %v", name, w.memory)
	case fetchKind:
		return fmt.Sprintf("%s to %v", name, w.memory)
	default:
		return name
	}
}

// traits tell which sorts of argument a task has, of those that need more than a lease.
type traits uint8

const (
	privateArg    traits = 1 << iota // a private buffer
	copiedBackArg                    // a private buffer that goes back to the host
	lastArg                          // a Last
	layoutArg                        // a Stride or an Origin
)

// has reports whether n has any of t.
func (n *node) has(t traits) bool { return n.traits&t != 0 }
