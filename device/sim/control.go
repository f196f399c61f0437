package sim

import (
	"errors"
	"slices"
	"strings"

	"github.com/residency/residency/device"
)

// An Op is a set of kinds of driver call.
type Op uint

// The kinds of driver call. Those from Upload to Mark queue a command.
const (
	Alloc Op = 1 << iota
	Free
	Pin
	NewQueue
	Upload   // a copy from the host
	Download // a copy to the host
	Local    // a copy within the device
	Peer     // a copy from another device
	Fill
	Launch
	Mark
	Build

	AnyOp Op = 1<<iota - 1
)

var opNames = [...]string{
	"alloc", "free", "pin", "new queue", "upload", "download",
	"local copy", "peer copy", "fill", "launch", "mark", "build",
}

// String names the members of the set, as in "upload|download".
func (o Op) String() string {
	var names []string
	for i, name := range opNames {
		if o&(1<<i) != 0 {
			names = append(names, name)
		}
	}
	if names == nil {
		return "none"
	}
	return strings.Join(names, "|")
}

// A Gate holds commands or calls until it is resumed.
type Gate struct {
	// Immutable.
	ops              Op
	list             *[]*Gate      // where the device keeps the gate until Resume
	reached, resumed chan struct{} // closed under mu

	// Guarded by mu.
	held          int
	touched, open bool // whether reached and resumed are closed
}

// Stall holds matching commands, those already queued too, once their turn has
// come and their After events have ended. A held command blocks its queue, and
// has touched no memory.
func (d *Device) Stall(ops Op) *Gate { return newGate(ops, &d.stalls) }

// Block holds matching calls on entry, before they have any effect.
func (d *Device) Block(ops Op) *Gate { return newGate(ops, &d.blocks) }

func newGate(ops Op, list *[]*Gate) *Gate {
	g := &Gate{ops: ops, list: list, reached: make(chan struct{}), resumed: make(chan struct{})}
	mu.Lock()
	defer mu.Unlock()
	*list = append(*list, g)
	return g
}

// Reached returns a channel that is closed when the gate first holds something.
func (g *Gate) Reached() <-chan struct{} { return g.reached }

// Held returns how many commands or calls the gate holds now.
func (g *Gate) Held() int {
	mu.Lock()
	defer mu.Unlock()
	if g.open {
		return 0
	}
	return g.held
}

// Resume lets go of what the gate holds, and removes it. A second call does
// nothing.
func (g *Gate) Resume() {
	mu.Lock()
	defer mu.Unlock()
	if !g.open {
		g.open = true
		*g.list = slices.DeleteFunc(*g.list, func(o *Gate) bool { return o == g })
		close(g.resumed)
	}
}

// hold returns the first gate that matches op, or nil, and counts the caller as held
// there. The caller holds mu.
func hold(gates []*Gate, op Op) *Gate {
	i := slices.IndexFunc(gates, func(g *Gate) bool { return g.ops&op != 0 })
	if i < 0 {
		return nil
	}
	g := gates[i]
	g.held++
	if !g.touched {
		g.touched = true
		close(g.reached)
	}
	return g
}

// enter begins a driver call, and returns with mu held.
func (d *Device) enter(op Op) {
	d.calls.Add(1)
	mu.Lock()
	for g := hold(d.blocks, op); g != nil; g = hold(d.blocks, op) {
		mu.Unlock()
		<-g.resumed
		mu.Lock()
		g.held--
	}
}

// ErrInjected is the error of a Fault that names none.
var ErrInjected = errors.New("injected fault")

// A Fault fails one call. Calls that are refused as invalid do not match.
type Fault struct {
	Ops  Op
	Skip int   // how many matching calls pass first
	Err  error // ErrInjected if nil; device.ErrLost also loses the device

	// Late accepts a command and fails its event instead. A copy or fill then
	// leaves Poison in exactly its destination bytes, and a kernel does not run.
	// Calls that have no event fail at once all the same.
	Late bool
}

type fault struct {
	Fault      // Skip counts down under mu
	fired bool // guarded by mu
}

// Fail arms f, and returns a function that reports whether f has met its call.
// A Free that fails still releases the memory.
func (d *Device) Fail(f Fault) (fired func() bool) {
	if f.Err == nil {
		f.Err = ErrInjected
	}
	armed := &fault{Fault: f}
	mu.Lock()
	defer mu.Unlock()
	d.faults = append(d.faults, armed)
	return func() bool {
		mu.Lock()
		defer mu.Unlock()
		return armed.fired
	}
}

// Heal drops the faults that have not fired.
func (d *Device) Heal() {
	mu.Lock()
	defer mu.Unlock()
	d.faults = nil
}

// match counts a call against every fault, and returns the oldest that is due,
// or nil. The caller holds mu.
func (d *Device) match(op Op) *fault {
	var due *fault
	for _, f := range d.faults {
		switch {
		case f.Ops&op == 0:
		case f.Skip > 0:
			f.Skip--
		case due == nil:
			due = f
		}
	}
	if due != nil {
		due.fired = true
		d.faults = slices.DeleteFunc(d.faults, func(f *fault) bool { return f == due })
	}
	return due
}

// inject returns the error, if any, of a call that has no event. The caller
// holds mu.
func (d *Device) inject(op Op) error {
	if f := d.match(op); f != nil {
		return d.raise(f)
	}
	return nil
}

// raise returns f's error, and keeps Err in step with it. The caller holds mu.
func (d *Device) raise(f *fault) error {
	if errors.Is(f.Err, device.ErrLost) {
		d.lose()
	}
	return d.wrap(f.Err)
}

// Lose loses the device for good. Unfinished commands end with ErrLost, even
// those that are stalled or wait for an event, and later calls return it. So do
// peers' copies from this device, though the peers stay usable. Free, Unpin and
// Close still release things.
func (d *Device) Lose() {
	mu.Lock()
	defer mu.Unlock()
	d.lose()
}

func (d *Device) lose() {
	d.lost.Store(true)
	d.kill()
}
