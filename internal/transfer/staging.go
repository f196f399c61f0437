package transfer

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/hostmem"
	"github.com/residency/residency/internal/signal"
)

// A driver copies ordinary memory through one small pinned buffer, on one thread,
// at a fraction of the link's speed. Staging does the same in parallel. A stage is a
// pinned buffer with its own queue, which a goroutine borrows for some pieces of a copy.

const stageSize int64 = 4 << 20

// retryAfter spaces out attempts to pin after the driver has refused.
const retryAfter = time.Second

type stage struct {
	bytes  []byte
	mapped []byte        // the mapping that holds bytes; nil if they are in the Go heap
	pinned device.Pinned // nil in a stage of ordinary memory
	queue  device.Queue
	lentTo direction // of a pinned stage; guarded by staging.mu
}

// staging makes, lends and frees the pinned stages of one link.
type staging struct {
	// Immutable.
	dev      device.Device
	config   Config
	size     int64 // of one stage; zero if there is no staging
	most     int64 // stages, if the budget allows
	mirrored bool  // the driver takes device memory for a stage, so the budget is charged

	reserved atomic.Int64 // bytes charged to the budget

	mu sync.Mutex
	// Guarded by mu.
	idle     []*stage
	count    int           // stages that exist or are being made
	freeing  int           // calls of freeAll under way; meanwhile no stage is lent
	refused  time.Time     // when the driver last failed to make a stage
	changed  signal.Signal // fires when a stage comes back or goes
	up, down borrowers
}

// borrowers are those of one direction. The directions share the stages evenly while both
// want more, whatever their turns: a write-back is often what an upload waits for.
type borrowers struct {
	held int
	line line[*stage] // a waiter that is handed nil goes without
}

func (st *staging) borrowers(d direction) *borrowers {
	if d == up {
		return &st.up
	}
	return &st.down
}

func (st *staging) init(dev device.Device, c Config, s sizes) {
	st.dev, st.config, st.size, st.most = dev, c, s.pinned, s.pinnedCount
	st.mirrored = st.size > 0 && dev.Info().Pinning == device.PinMirrored
}

// limit returns how many stages there may be.
func (st *staging) limit() int {
	if st.mirrored {
		return int(min(st.most, st.config.Budget.Limit()/st.size))
	}
	return int(st.most)
}

// takeIdleLocked returns nil if no stage is idle.
func (st *staging) takeIdleLocked() *stage {
	assertLocked(&st.mu)
	n := len(st.idle)
	if n == 0 {
		return nil
	}
	s := st.idle[n-1]
	st.idle[n-1], st.idle = nil, st.idle[:n-1]
	return s
}

// lendLocked counts s, which may be nil, as lent to d, and returns it.
func (st *staging) lendLocked(s *stage, d direction) *stage {
	assertLocked(&st.mu)
	if s != nil {
		s.lentTo = d
		st.borrowers(d).held++
	}
	return s
}

// get borrows a stage, making one if it may and else waiting for one. It returns nil if
// there is none to wait for, or if the other direction keeps them all for a long time.
func (st *staging) get(c call, cancel <-chan struct{}) *stage {
	limit := st.limit()
	if limit == 0 {
		return nil
	}
	var s *stage
	st.mu.Lock()
	if st.freeing == 0 && len(st.idle) == 0 && st.count < limit && time.Since(st.refused) > retryAfter {
		st.count++
		st.mu.Unlock()
		s = st.grow()
		st.mu.Lock()
	}
	if s == nil && st.freeing == 0 {
		s = st.takeIdleLocked()
	}
	if s != nil || st.freeing > 0 || st.count == 0 {
		defer st.mu.Unlock()
		return st.lendLocked(s, c.direction)
	}
	b := st.borrowers(c.direction)
	w := b.line.join(c.rank)
	st.mu.Unlock()
	s, _ = b.line.wait(w, &st.mu, cancel, func() bool { return b.held == 0 })
	return s
}

func (st *staging) wanted(c call, ties bool) bool {
	st.mu.Lock()
	defer st.mu.Unlock()
	own, other := st.borrowers(c.direction), st.borrowers(!c.direction)
	return st.freeing > 0 || own.line.ahead(c.rank, ties) || !other.line.empty() && other.held+1 < own.held
}

// dismissLocked tells all who wait for a stage that none will come.
func (st *staging) dismissLocked() {
	assertLocked(&st.mu)
	for _, b := range []*borrowers{&st.up, &st.down} {
		for !b.line.empty() {
			b.line.next().handed <- nil
		}
	}
}

// grow makes a stage that the caller has counted, or takes it off the count and returns nil.
func (st *staging) grow() *stage {
	s, err := st.make()
	if err != nil {
		st.config.Log.Warn("staging is unavailable; copies go on without it", "device", st.dev.Info().Name, "error", err)
	}
	st.mu.Lock()
	defer st.mu.Unlock()
	if err != nil {
		st.refused = time.Now()
	}
	if s == nil {
		if st.count--; st.count == 0 {
			st.dismissLocked()
		}
		st.changed.Fire()
	}
	return s
}

// make returns nil and no error if the budget has no room.
func (st *staging) make() (*stage, error) {
	if st.mirrored {
		st.reserved.Add(st.size) // first, so that whoever lacks these bytes knows to call Shed
		if !st.config.Budget.Reserve(st.size) {
			st.reserved.Add(-st.size)
			return nil, nil
		}
	}
	s := new(stage)
	if err := st.open(s); err != nil {
		return nil, errors.Join(err, st.free(s))
	}
	return s, nil
}

func (st *staging) open(s *stage) (err error) {
	// A stage in the Go heap would outlast its use until a collection, beside the one that replaces it.
	if st.config.HostBytes == 0 {
		s.bytes = hostmem.Resident(int(st.size))
	} else if s.bytes, s.mapped, err = hostmem.MapResident(int(st.size)); err != nil {
		return err
	}
	pinned, err := st.dev.Pin(device.Pin{Host: s.bytes})
	if err != nil {
		return err
	}
	s.pinned = pinned
	queue, err := st.dev.NewQueue(device.QueueConfig{Label: "stage"})
	if err == nil {
		s.queue = queue
	}
	return err
}

// free undoes make, however far that came.
func (st *staging) free(s *stage) (err error) {
	defer st.refund()
	if s.queue != nil {
		err = s.queue.Close()
	}
	if s.pinned != nil {
		if unpin := s.pinned.Unpin(); unpin != nil {
			// The driver may still take these addresses for pinned, so nothing else may get them.
			hostmem.Release(s.mapped)
			return errors.Join(err, unpin)
		}
	}
	return errors.Join(err, hostmem.Unmap(s.mapped))
}

func (st *staging) refund() {
	if st.mirrored {
		st.config.Budget.Unreserve(st.size)
		st.reserved.Add(-st.size)
	}
}

func (st *staging) put(s *stage) {
	st.mu.Lock()
	st.borrowers(s.lentTo).held--
	st.offerLocked(s, !s.lentTo)
	st.mu.Unlock()
}

// offerLocked hands s to a waiter of the direction that holds fewer stages, or of d if they
// hold as many. With no waiter, s becomes idle.
func (st *staging) offerLocked(s *stage, d direction) {
	assertLocked(&st.mu)
	if b, other := st.borrowers(d), st.borrowers(!d); b.line.empty() || !other.line.empty() && other.held < b.held {
		d = !d
	}
	if b := st.borrowers(d); !b.line.empty() {
		b.line.next().handed <- st.lendLocked(s, d)
		return
	}
	st.idle = append(st.idle, s)
	st.changed.Fire()
}

// freeAll frees every stage, waiting for those in use. Driver failures are logged.
func (st *staging) freeAll(ctx context.Context) error {
	st.mu.Lock()
	defer st.mu.Unlock()
	st.freeing++
	defer func() { st.freeing-- }()
	st.dismissLocked()
	for st.count > 0 {
		s := st.takeIdleLocked()
		if s == nil {
			if err := st.changed.Wait(ctx, &st.mu); err != nil {
				return err
			}
			continue
		}
		st.mu.Unlock()
		if err := st.free(s); err != nil {
			st.config.Log.Warn("freeing staging failed", "device", st.dev.Info().Name, "error", err)
		}
		st.mu.Lock()
		st.count--
		st.changed.Fire()
	}
	return nil
}

// Warm makes up to the given bytes of staging now. Pinning it takes as long as
// copying half a gibibyte, which the first large copy would otherwise pay.
func (l *Link) Warm(bytes int64) {
	st := &l.staging
	if st.size == 0 {
		return
	}
	n := min(st.limit(), int(bytes/st.size))
	st.mu.Lock()
	defer st.mu.Unlock()
	for st.count < n && st.freeing == 0 {
		st.count++
		st.mu.Unlock()
		made := st.grow()
		st.mu.Lock()
		if made == nil {
			return
		}
		st.offerLocked(made, up)
	}
}

// Reserved returns the bytes of the budget that staging takes.
func (l *Link) Reserved() int64 { return l.staging.reserved.Load() + l.dock.reserved.Load() }

// Shed frees the staging and the dock, waiting for the copies in it while ctx lasts. It comes
// back when it is next needed.
func (l *Link) Shed(ctx context.Context) error {
	if err := l.dock.shed(ctx); err != nil {
		return err
	}
	return l.staging.freeAll(ctx)
}
