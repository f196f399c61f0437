package stream

import "github.com/residency/residency/device"

// A ChainQueue is a Queue that can launch several kernels under one event, which spares about
// half of the driver's time. It suits only a driver that is Sticky and not Exclusive. There the
// failure of one kernel loses the device, so it does not matter which one failed.
type ChainQueue interface {
	// LaunchChain is Launch, but calls rest between the launch and its event.
	LaunchChain(f Function, l device.Launch, rest func(Launcher), s Sync) (uintptr, error)
}

// A Launcher is Queue.Launch with no waits and no event.
type Launcher func(Function, *device.Launch) error

// A chain is the launches after the first of a command. A command that is deferred drops it.
type chain struct {
	queue    *queue
	program  *program // the one that the command's event keeps
	launches []device.Launch

	queued  int
	refusal error // of the next after those
}

// LaunchChain implements the chainQueue of package task, which describes it.
func (q *queue) LaunchChain(events []device.Event, launches []device.Launch) ([]device.Event, error) {
	k, err := q.checkLaunch(&launches[0])
	if _, ok := q.native.(ChainQueue); err != nil || !ok || k.native != nil {
		return events, err
	}
	c := &chain{queue: q, program: k.program, launches: launches[1:]}
	e, err := q.submit(&command{kind: launchCommand, kernel: k, launch: launches[0], chain: c}, launches[0].After)
	if err != nil {
		return events, err
	}
	for range 1 + c.queued {
		events = append(events, e)
	}
	return events, c.refusal
}

// rest queues the launches, up to one that needs a command of its own.
func (c *chain) rest(launch Launcher) {
	for ; c.queued < len(c.launches); c.queued++ {
		l := &c.launches[c.queued]
		k, err := c.queue.checkLaunch(l)
		if err != nil || k.program != c.program || k.native != nil || !k.launched.Load() {
			return
		}
		if c.refusal = c.queue.dev.note(launch(k.function, l)); c.refusal != nil {
			return
		}
	}
}
