package task

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/residency/residency/device"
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
	queues []*queue

	callers hostCallers  // it has its own lock
	leasing atomic.Int32 // runners and flights that hold leases, or are taking them without waiting

	// Guarded by Runtime.mu.
	free      readyHeap // the ready tasks whose predecessors have ended
	following readyHeap // the other ready tasks
	calls     hostCalls
	wake      sync.Cond
	sleeping  int         // runners that wait on wake
	signalled bool        // one of them has been signalled, and has yet to look
	timer     *time.Timer // wakes one; nil until needed
	queued    int         // unfinished tasks
	need      int64       // the sum of their need
	hintUntil int64       // hints are on until Runtime.seq reaches this
	builds    map[*Program]*build
	kernels   map[Kernel]*builtKernel
	sought    map[Kernel]bool // those that were looked for because a task could move here

	// Also guarded by Runtime.mu, and used for launches only.
	launching       bool    // a runner has the turn to launch
	full            bool    // a task found no room beside the flights, and none has landed since
	flights         int     // those launched, and those that runners are preparing
	lastLaunched    *node   // for comparing only, as it may have been recycled
	noSeriesUntil   int64   // the seq of the first task that may start a series
	fetching        int64   // the bytes that were missing for its flights
	lastHelper      *worker // the last that a ready task moved to
	loads           [stages]load
	added           [nearStage + 1]time.Duration // all the time that has ever joined each load
	busySince       instant                      // when a flight last landed, or one found none before it
	lastFetched     instant                      // when a flight was last seen to get its bytes
	unbalancedSince instant                      // zero unless the policy wishes to move a task away
}

func (rt *Runtime) addWorker(m *tracker.Memory) error {
	w := &worker{
		rt: rt, index: len(rt.workers), memory: m, device: m.Device(),
		builds: map[*Program]*build{}, kernels: map[Kernel]*builtKernel{}, sought: map[Kernel]bool{},
	}
	w.wake.L, w.following.indexed = &rt.mu, true
	rt.workers = append(rt.workers, w)
	if w.device != nil {
		w.info = w.device.Info()
	}
	for i := 0; w.device != nil && i < rt.config.Queues; i++ {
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
		rt.goroutines.Go((&runner{worker: w}).serve)
	}
	return nil
}

// closeLocked ends w's goroutines, once the runtime is closed.
func (w *worker) closeLocked() {
	w.wake.Broadcast()
	for _, q := range w.queues {
		q.wake.Signal()
	}
	if w.timer != nil {
		w.timer.Stop()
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
	if w.sleeping > 0 && !w.signalled && w.mayHaveWorkLocked() {
		w.signalled = true
		w.wake.Signal()
	}
}

func (w *worker) wakeAfterLocked(d time.Duration) {
	if w.timer != nil {
		w.timer.Reset(d)
		return
	}
	w.timer = time.AfterFunc(d, func() {
		w.rt.mu.Lock()
		defer w.rt.mu.Unlock()
		w.wakeRunnerLocked()
	})
}

// nextTaskLocked waits for a task to start, or returns nil once the runtime is closed.
// The caller passes the time, which it has just read, and gets it back.
func (w *worker) nextTaskLocked(at instant) (*node, instant) {
	w.rt.assertLocked()
	for !w.rt.closed {
		n := w.pickLocked(at)
		if n == nil {
			w.sleeping++
			w.wake.Wait()
			w.sleeping--
			w.signalled, at = false, w.rt.now()
			continue
		}
		if w.takeLocked(n, at) {
			return n, at
		}
	}
	return nil, at
}

// takeLocked gives n, which is ready, to the calling runner, unless it has failed.
func (w *worker) takeLocked(n *node, at instant) bool {
	if w.unreadyLocked(n); n.err != nil {
		n.phase = waiting
		w.rt.advanceLocked(n, at, w)
		return false
	}
	n.phase = taken
	n.setStateLocked(Fetching, at)
	return true
}
