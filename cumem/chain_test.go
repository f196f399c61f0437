package cumem_test

import (
	"slices"
	"testing"

	"github.com/residency/residency/device"
	"github.com/residency/residency/device/sim"
	td "github.com/residency/residency/internal/testdev"
)

// A counter is a word on the stand-in, and launches that each add one to it.
type counter struct {
	*standIn
	device   device.Device
	word     device.Mem
	launches []device.Launch
}

const chainLength = 100

func newCounter(t *testing.T) *counter {
	c := &counter{standIn: newStandIn(t)}
	c.device = open(t, c.devices[0])
	c.word = td.Upload(t, c.device, words(0))
	c.launches = slices.Repeat([]device.Launch{c.newLaunch(t)}, chainLength)
	return c
}

// newLaunch returns a launch of a new program.
func (c *counter) newLaunch(t *testing.T) device.Launch {
	word, one := device.Arg{Mem: c.word, Size: 4}, device.Value(uint32(1))
	k := kernel(t, c.device, device.Source{PTX: offsetsPTX}, "affine")
	l := device.Launch{Kernel: k, Global: [3]int{1}, Args: []device.Arg{word, word, one, device.Value(uint32(0))}}
	td.OK(t, td.Must(c.device.Queue().Launch(l))(t).Wait(t.Context())) // a kernel's first launch is never chained
	l.Args[3] = one
	return l
}

func (c *counter) launch() ([]device.Event, error) {
	return c.device.Queue().(interface {
		LaunchChain([]device.Event, []device.Launch) ([]device.Event, error)
	}).LaunchChain(nil, c.launches)
}

// check checks that exactly so many launches were queued, and ran.
func (c *counter) check(t *testing.T, events []device.Event, want int) {
	t.Helper()
	if len(events) != want {
		t.Fatalf("queued %d launches, want %d", len(events), want)
	}
	for _, e := range events {
		td.OK(t, e.Wait(t.Context()))
	}
	td.Holds(t, c.device, c.word, words(uint32(want)))
}

func TestAChainTakesOneCallForEachLaunch(t *testing.T) {
	c := newCounter(t)
	before := c.call("calls")
	events := td.Must(c.launch())(t)
	if calls := c.call("calls") - before; calls > chainLength+4 {
		t.Errorf("%d launches took %d calls", chainLength, calls)
	}
	c.check(t, events, chainLength)
}

func TestAChainEndsAtARefusal(t *testing.T) {
	for _, refused := range []int{0, 1, chainLength - 1} {
		c := newCounter(t)
		c.fail("cuLaunchKernel", uintptr(refused), codeInvalidValue)
		events, err := c.launch()
		td.Is(t, "LaunchChain", err, device.ErrInvalid)
		c.check(t, events, refused)
	}
}

func TestAChainEndsAtAnotherProgram(t *testing.T) {
	c := newCounter(t)
	c.launches[7] = c.newLaunch(t)
	c.check(t, td.Must(c.launch())(t), 7)
}

func TestAChainThatMustWaitQueuesOnlyItsFirstLaunch(t *testing.T) {
	c, other := newCounter(t), sim.New(sim.Config{})
	defer func() { td.OK(t, other.Close()) }()
	gate := other.Stall(sim.Mark)
	c.launches[0].After = []device.Event{td.Must(other.Queue().Mark(device.Mark{}))(t)}
	events, err := c.launch()
	gate.Resume()
	td.OK(t, err)
	c.check(t, events, 1)
}
