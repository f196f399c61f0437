package task

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/residency/residency/device"
	"github.com/residency/residency/task/internal/estimate"
	"github.com/residency/residency/tracker"
)

// A worker is one memory, the tasks placed on it, and the runners that start them.
type worker struct {
	// Immutable after New.
	rt     *Runtime
	index  int
	memory *tracker.Memory
	device device.Device // nil for the host
	info   device.Info
	queues []*queue // Config.Queues of them, and then the express one

	leasing atomic.Int32 // runners and flights that hold leases, or are taking them without waiting

	// Guarded by Runtime.mu.
	queued     int   // unfinished tasks
	need       int64 // the sum of their need
	load       *estimate.Device
	ready      readyTasks
	idle       idleRunners
	window     window
	balance    balance
	toPrefetch *node // the oldest unfinished task that pickPrefetchLocked has not looked at
	health     health
	releases   releases
	used       int64 // the sum of the need of all the tasks that have started there
	functions  hostFunctions
	hintUntil  int64 // hints are on until Runtime.seq reaches this
	builds     map[*Program]*build
}

// idleRunners are those of a worker that have found nothing to start.
type idleRunners struct {
	wake      sync.Cond
	count     int
	signalled bool        // one of them has been signalled, and has yet to look
	timer     *time.Timer // wakes one; nil until needed
}

func (rt *Runtime) addWorker(m *tracker.Memory) error {
	w := &worker{rt: rt, index: len(rt.workers), memory: m, device: m.Device(), load: rt.estimates.NewDevice(), builds: map[*Program]*build{}}
	w.idle.wake.L, w.ready.following.indexed = &rt.mu, true
	rt.workers = append(rt.workers, w)
	if w.device != nil {
		w.info = w.device.Info()
	}
	for i := 0; w.device != nil && i <= rt.config.Queues; i++ {
		native, err := w.device.NewQueue(device.QueueConfig{Label: fmt.Sprintf("tasks %d", i)})
		if err != nil {
			return fmt.Errorf("task: making a queue on %v: %w", m, err)
		}
		q := &queue{worker: w, native: native}
		q.wake.L = &rt.mu
		w.queues = append(w.queues, q)
		rt.goroutines.Go(q.serve)
	}
	for range rt.config.Queues {
		rt.goroutines.Go(func() { w.serve(false) })
	}
	return nil
}

// closeLocked ends w's goroutines, once the runtime is closed.
func (w *worker) closeLocked() {
	w.idle.wake.Broadcast()
	for _, q := range w.queues {
		q.wake.Signal()
	}
	if w.idle.timer != nil {
		w.idle.timer.Stop()
	}
}

// release frees what w made on its device, once no goroutine is left.
func (w *worker) release() (err error) {
	for _, q := range w.queues {
		err = errors.Join(err, q.native.Close())
	}
	for _, b := range w.builds {
		if b.err == nil {
			err = errors.Join(err, b.program.Close())
		}
	}
	return err
}

// wakeRunnerLocked wakes one runner if there may be work for it. That runner wakes the
// next, so a burst of tasks costs one signal.
func (w *worker) wakeRunnerLocked() {
	w.rt.assertLocked()
	if w.idle.count > 0 && !w.idle.signalled && (w.mayHaveWorkLocked() || w.mayPrefetchLocked()) {
		w.idle.signalled = true
		w.idle.wake.Signal()
	}
}

func (w *worker) wakeAfterLocked(d time.Duration) {
	if w.idle.timer != nil {
		w.idle.timer.Reset(d)
		return
	}
	w.idle.timer = time.AfterFunc(d, func() {
		w.rt.mu.Lock()
		defer w.rt.mu.Unlock()
		w.wakeRunnerLocked()
	})
}
