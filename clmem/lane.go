package clmem

import (
	"errors"
	"slices"
	"sync"

	"github.com/residency/residency/internal/cl"
)

// A lane keeps launches of one kernel on different grids from running at once, on a driver
// with traits.oneGrid.
//
// PoCL before version 6 has one table of loaded kernels for the whole process. A launch takes
// an entry that suits its kernel, its group size, its width and whether it has an offset. When
// it ends it gives back the newest entry for the kernel and the group size, which is another
// one if a launch on another grid has started meanwhile. PoCL aborts once that entry's count
// would go below zero. Launches on equal grids share an entry, so they may still overlap.
//
// The waiting is left to the driver, and only for commands that it has already. Waiting in
// Launch would hold up the caller, and waiting for a command that is held on the host could
// deadlock. The price is that a launch also waits for whatever its predecessor waits for.
type lane struct {
	// mu is held while a launch is queued, so that the next one finds its event.
	mu sync.Mutex
	// Guarded by mu.
	grid     cl.Grid       // of the newest launch
	current  []laneEntry   // the newest launch of each queue since the grid changed
	previous []laneEntry   // what current held then; each of current follows all of these
	relayed  chan struct{} // closed when the newest relay has ended, or nil
}

// A laneEntry is a launch that may not have ended. It owns a reference to the event.
type laneEntry struct {
	queue *queue
	event cl.Event
}

// lanes has a *lane for each name of a kernel. Programs are not told apart, since PoCL takes
// two builds of one source, or a source and its binary, for the same.
var lanes sync.Map

// callersKernels names the lane of native calls and of Bind. Their kernels and grids are
// unknown, so no two of them may overlap.
const callersKernels = ""

// unknownGrid equals no grid, not even itself.
var unknownGrid cl.Grid

// lane returns nil if the driver needs none.
func (t *traits) lane(kernel string) *lane {
	if !t.oneGrid {
		return nil
	}
	l, _ := lanes.LoadOrStore(kernel, new(lane))
	return l.(*lane)
}

// run calls enqueue, which puts a launch on q and orders it as its Sync says. That Sync is s
// with the launches on other grids added. A nil lane adds nothing.
func (l *lane) run(q *queue, grid cl.Grid, s cl.Sync, enqueue func(cl.Sync) (cl.Event, error)) (cl.Event, error) {
	if l == nil {
		return enqueue(s)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if grid.Offset != [3]int{} { // PoCL asks only whether there is one
		grid.Offset = [3]int{1}
	}
	changes := grid != l.grid || grid == unknownGrid
	rivals := &l.previous
	if changes && len(l.current) > 0 {
		rivals = &l.current
	}
	*rivals = dropEntries(*rivals, laneEntry.ended)

	after := slices.Clip(s.After)
	for _, rival := range *rivals {
		switch {
		case rival.queue == q: // which runs in order
		case rival.queue.driver.context == q.driver.context:
			after = append(after, uintptr(rival.event))
		default:
			gate, err := q.driver.context.NewUserEvent()
			if err != nil {
				return 0, err
			}
			defer l.relay(rival.event.Retained(), gate) // later, as the relay releases the gate
			after = append(after, uintptr(gate))
		}
	}
	event, err := enqueue(cl.Sync{After: after, Event: true})
	if err != nil {
		return 0, err
	}

	if rivals == &l.current {
		l.previous, l.current = l.current, dropEntries(l.previous, func(laneEntry) bool { return true })
	}
	l.current = dropEntries(l.current, func(e laneEntry) bool { return e.queue == q })
	l.grid, l.current = grid, append(l.current, laneEntry{q, event})
	if !s.Event {
		return 0, nil
	}
	return event.Retained(), nil
}

// relay completes gate once source has ended, and releases both. OpenCL does not let a command
// wait for an event of another context. It needs l.mu.
//
// A lane's relays take turns, or each would keep a thread asleep in the driver. That cannot
// deadlock: a source is older than its gate, and so waits for no later one.
func (l *lane) relay(source, gate cl.Event) {
	earlier, done := l.relayed, make(chan struct{})
	l.relayed = done
	go func() {
		defer close(done)
		if earlier != nil {
			<-earlier
		}
		// The source's failure is for its own queue to report, and the rest cannot fail on live events.
		_ = errors.Join(source.Wait(), gate.Complete(), source.Release(), gate.Release())
	}()
}

func (e laneEntry) ended() bool {
	done, _ := e.event.Status() // a launch that failed has ended too
	return done
}

// dropEntries is slices.DeleteFunc that also releases the events.
func dropEntries(entries []laneEntry, drop func(laneEntry) bool) []laneEntry {
	return slices.DeleteFunc(entries, func(e laneEntry) bool {
		if !drop(e) {
			return false
		}
		_ = e.event.Release() // cannot fail on a live event
		return true
	})
}

// leaveLanes releases the events of q, whose commands have ended. They would keep the
// queue and its context alive.
func (q *queue) leaveLanes() {
	if !q.driver.traits.oneGrid {
		return
	}
	ours := func(e laneEntry) bool { return e.queue == q }
	for _, value := range lanes.Range {
		l := value.(*lane)
		l.mu.Lock()
		l.current, l.previous = dropEntries(l.current, ours), dropEntries(l.previous, ours)
		l.mu.Unlock()
	}
}
