package task

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/residency/residency/internal/signal"
	"github.com/residency/residency/task/internal/deps"
	"github.com/residency/residency/tracker"
)

// Config describes a runtime. A zero field takes its default.
type Config struct {
	// Policy places tasks, and serves one runtime. The default is EarliestFinish().
	Policy Policy
	// Limit is how many tasks may be unfinished before Submit waits. It is also
	// how far eviction can see ahead. The default is 4096.
	Limit int
	// Queues is how many tasks a device works on at once, fetching for some
	// while it runs others. Short ones are launched further ahead. It is also how
	// many Host functions run at once, though one that waits for earlier tasks in a
	// call of the tracker lends them its place. The default is 4, and the most is 256.
	Queues int
}

const (
	defaultLimit  = 4096
	defaultQueues = 4
	maxQueues     = 256
)

// A Runtime places, orders and runs tasks.
type Runtime struct {
	// Immutable.
	tracker   *tracker.Tracker
	config    Config
	workers   []*worker // the devices, then the two of the host
	epoch     time.Time
	debugging bool

	lifetime

	// mu guards what follows, the nodes, and the workers. One lock is cheaper than several for
	// sections this short.
	mu sync.Mutex
	graph
	placer
	turnTable
	kernels      kernelTable
	priorities   priorities
	live         liveBytes
	partials     [2]releases // the combiners of large partial results: of the lowest priority, and of the others
	destinations destinations
	failures     failures
	mayEnter     chan struct{} // closed when a Submit at the limit should look again; nil if none waits
	emptied      signal.Set    // fires for a *Group that has no unfinished task any more
}

// lifetime is how far a runtime is from its end. It is open, then closing while calls of Close wait
// for tasks (and open again if they all give up), then closed, and at last stopped.
type lifetime struct {
	unschedule func()         // makes the tracker forget the runtime; immutable
	goroutines sync.WaitGroup // added to under mu while !closed, or by one of them
	stopped    chan struct{}  // closed when teardown is complete
	stopErr    error          // set before that

	// Guarded by Runtime.mu.
	closing  int  // calls of Close that wait for tasks
	closed   bool // no task is left, and none may come
	reported bool // a Close has returned the errors
}

// New returns a runtime for the devices that are attached to t now. Close it
// before the tracker.
func New(t *tracker.Tracker, c Config) (*Runtime, error) {
	if t.Host() == nil {
		return nil, errorf(ErrInvalid, "no tracker")
	}
	if c.Limit < 0 || c.Queues < 0 || c.Queues > maxQueues {
		return nil, errorf(ErrInvalid, "a limit of %d tasks on %d queues", c.Limit, c.Queues)
	}
	if c.Policy == nil {
		c.Policy = EarliestFinish()
	}
	if c.Limit == 0 {
		c.Limit = defaultLimit
	}
	if c.Queues == 0 {
		c.Queues = defaultQueues
	}
	rt := &Runtime{tracker: t, config: c, epoch: time.Now().Add(-1), debugging: engineOf(t).Config().Debug}
	rt.rebalancer, _ = c.Policy.(Rebalancer)
	rt.unschedule, rt.stopped = func() {}, make(chan struct{})
	rt.byteSets, rt.unwritten.rt, rt.callers = deps.NewTable(edges{}), rt, map[string]int64{}
	rt.live.buffers = map[uint64]*liveBuffer{}
	for _, m := range append(t.Memories(), t.Host(), t.Host()) {
		if err := rt.addWorker(m); err != nil {
			return nil, errors.Join(err, rt.Close(context.Background()))
		}
	}
	rt.unschedule = engineOf(t).Schedule(scheduler{rt})
	return rt, nil
}

func (rt *Runtime) check(ctx context.Context) error {
	switch {
	case rt == nil || rt.tracker == nil:
		return errorf(ErrInvalid, "runtime is not from New")
	case ctx == nil:
		return errorf(ErrInvalid, "nil context")
	}
	return nil
}

// host returns the worker for fetches, joins and reductions.
func (rt *Runtime) host() *worker { return rt.workers[len(rt.workers)-1] }

// hostFuncs returns the worker for Host functions, which may keep all its runners for long.
func (rt *Runtime) hostFuncs() *worker { return rt.workers[len(rt.workers)-2] }

func (rt *Runtime) devices() []*worker { return rt.workers[:len(rt.workers)-2] }

// Wait waits for the tasks that were submitted before it. It returns the first
// error, since the last Wait, of any task that is in no Group; if that is a cancellation, the first
// other one is joined to it. If ctx ends first it returns a *tracker.WaitError that says what held them up, and the tasks go on.
func (rt *Runtime) Wait(ctx context.Context) error {
	if err := rt.check(ctx); err != nil {
		return err
	}
	if err := rt.awaitTasks(ctx); err != nil {
		return err
	}
	rt.mu.Lock()
	defer rt.mu.Unlock()
	err := rt.failures.collectAllLocked(&rt.failures.ungrouped)
	rt.failures.ungrouped.first = nil
	return err
}

// awaitTasks waits for the tasks that are now in the graph.
func (rt *Runtime) awaitTasks(ctx context.Context) error {
	rt.mu.Lock()
	defer rt.mu.Unlock()
	rt.decideAllLocked(nil)
	if rt.tasks == 0 {
		return nil
	}
	wait := &graphWait{seq: rt.seq, left: rt.tasks, done: make(chan struct{})}
	rt.waits = append(rt.waits, wait)
	rt.mu.Unlock()
	err := await(ctx, wait.done)
	rt.mu.Lock()
	rt.waits = slices.DeleteFunc(rt.waits, func(o *graphWait) bool { return o == wait })
	if err != nil {
		return rt.waitErrorLocked(rt.unfinished.oldest, err)
	}
	return nil
}

// await waits until c is closed or ctx ends.
func await(ctx context.Context, c <-chan struct{}) error {
	select {
	case <-c:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// openErrLocked returns ErrClosed if rt is closed or closing.
func (rt *Runtime) openErrLocked() error {
	if rt.closed || rt.closing > 0 {
		return errorf(ErrClosed, "runtime")
	}
	return nil
}

// Close waits for all tasks, then releases the runtime's queues and programs and
// leaves no goroutine. Meanwhile Submit gives ErrClosed. If ctx ends while tasks
// remain, it returns a *tracker.WaitError, the runtime stays usable, and the call can be repeated.
// The tracker stays open.
//
// Once the runtime has closed, Close returns the errors of tasks that no call has returned. It
// leaves out cancellations, and the errors of tasks that failed only because another did.
func (rt *Runtime) Close(ctx context.Context) error {
	if err := rt.check(ctx); err != nil {
		return err
	}
	rt.mu.Lock()
	rt.closing++
	rt.wakeSubmittersLocked()
	rt.mu.Unlock()

	err := rt.awaitTasks(ctx)

	rt.mu.Lock()
	rt.closing--
	if err == nil && !rt.closed {
		rt.closeLocked()
	}
	reported := rt.reported
	rt.mu.Unlock()
	if err != nil || reported {
		return err
	}
	if err := await(ctx, rt.stopped); err != nil {
		return &tracker.WaitError{For: "the runtime's builds and queues to end", Err: err}
	}
	rt.mu.Lock()
	defer rt.mu.Unlock()
	rt.reported = true
	return errors.Join(rt.failures.reportLocked(), rt.stopErr)
}

func (rt *Runtime) closeLocked() {
	rt.assertDrainedLocked()
	rt.closed = true
	for _, o := range rt.unwritten.allLocked() {
		rt.unwritten.forgetLocked(o)
	}
	for _, w := range rt.workers {
		w.closeLocked()
	}
	go rt.stop() // a build may still be under way, and cannot be interrupted
}

func (rt *Runtime) stop() {
	defer close(rt.stopped)
	rt.unschedule()
	rt.goroutines.Wait()
	for _, w := range rt.workers {
		rt.stopErr = errors.Join(rt.stopErr, w.release())
	}
}
