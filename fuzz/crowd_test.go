package fuzz

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime/pprof"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/residency/residency/internal/engine"

	"github.com/residency/residency/device"
	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/internal/disk/disktest"
	"github.com/residency/residency/internal/testdev"
	"github.com/residency/residency/share"
	"github.com/residency/residency/tracker"
)

// A crowd is goroutines that share a tracker. Nothing but their leases guards the
// model, so a lapse in exclusion shows as wrong bytes or as a data race.
//
// A set takes at most three buffers' size, and one more is all that is ever held
// or locked. With a budget of four, only a Try may be short of room.
type crowd struct {
	t         *testing.T
	cfg       config
	faulty    bool // copies and allocations fail now and then
	pinning   bool // buffers are pinned much more often
	spanning  bool // sets often take most of every budget
	size      int  // of each buffer
	tr        *tracker.Tracker
	mems      []atomic.Pointer[memory]
	bufs      []atomic.Pointer[buffer]
	disk      disktest.Faulty
	diskFault atomic.Bool // the next call to the disk fails

	ctx           context.Context // ends at the first failure
	abandon       func()
	fixing        *sync.Mutex  // one at a time holds memory
	ending        sync.RWMutex // shared by teardowns
	steps, serial atomic.Int64
}

func newCrowd(t *testing.T, cfg config, devs []device.Device, buffers, size int) *crowd {
	cfg.Budget, cfg.Devices = 4*int64(size), len(devs)
	c := &crowd{
		t: t, cfg: cfg, size: size, tr: cfg.tracker(), fixing: new(sync.Mutex),
		mems: make([]atomic.Pointer[memory], 1+len(devs)), bufs: make([]atomic.Pointer[buffer], buffers),
	}
	c.ctx, c.abandon = context.WithCancel(t.Context())
	c.disk.Before = func(disktest.Call) error {
		if c.diskFault.Swap(false) {
			return sim.ErrInjected
		}
		return nil
	}
	c.mems[0].Store(&memory{Memory: c.tr.Host()})
	for i, dev := range devs {
		c.attach(i+1, testdev.Must(newUser(dev))(t))
	}
	for i := range c.bufs {
		c.register(i)
	}
	return c
}

// did reports whether err is nil, and fails the test unless it is that or allowed.
func (c *crowd) did(what any, err error, allowed ...error) bool {
	excused := c.faulty && errors.Is(err, sim.ErrInjected) && !errors.Is(err, tracker.ErrLost)
	if err != nil && !excused && !c.cfg.excuses(err) && !c.cutByAFixedBlock(err) && !isAny(err, allowed...) && c.ctx.Err() == nil {
		c.t.Errorf("%v: %v\nwith %+v", what, err, c.cfg)
		c.abandon()
	}
	return err == nil
}

// cutByAFixedBlock reports whether err may be for a set that is larger than Room. A held block can lie
// amid a shared allocation, which cuts the rest of the budget into three pieces. One has at least a third.
func (c *crowd) cutByAFixedBlock(err error) bool {
	var full *tracker.OutOfMemoryError
	if c.cfg.Sim.Granularity <= 1 || !errors.As(err, &full) || full.Device == "host" {
		return false
	}
	fixed := full.Held + full.Locked
	return fixed > 0 && full.Asked > (full.Budget-fixed)/3
}

func (c *crowd) attach(i int, u user) {
	opts := c.cfg.options()
	if c.cfg.SharedBudget {
		q := &sharedBudget{crowd: c, dev: u.sim, choose: seeded(uint64(c.serial.Add(1)))}
		opts[0] = tracker.MemoryOption(engine.WithBudget(q)) // in place of the budget
	}
	attach := c.tr.Attach
	if c.cfg.BudgetDir != "" {
		attach = c.join
	}
	m, err := attach(u.dev, opts...)
	for c.cfg.HostRoom > 0 && errors.Is(err, tracker.ErrOutOfMemory) && c.ctx.Err() == nil {
		if c.cfg.locksPages() { // they may have taken the room of its staging for good
			return
		}
		time.Sleep(time.Millisecond) // it waits for no lease
		m, err = attach(u.dev, opts...)
	}
	if c.did("Attach", err) {
		c.mems[i].Store(&memory{Memory: m, user: u, index: i})
	}
}

// join attaches dev under the budget that has its name, which other crowds share.
func (c *crowd) join(dev device.Device, opts ...tracker.MemoryOption) (*tracker.Memory, error) {
	return share.Attach(c.ctx, c.tr, dev, dev.Info().Name, c.cfg.Budget, share.Dir(c.cfg.BudgetDir), share.MemoryOptions(opts[1:]...))
}

func (c *crowd) register(i int) {
	b := &buffer{model: make(model, c.size), lossy: i%4 == 3}
	var err error
	switch {
	case i%3 == 2:
		b.Buffer, err = tracker.Allocate[byte](c.tr, c.size)
	case c.cfg.Dir != "" && i%6 != 1:
		serial := c.serial.Add(1)
		b.write(b.all(), stamp(b.all(), int(serial)), onHost, sound)
		err = b.registerFile(c.tr, seeded(uint64(serial)), c.cfg.Dir)
	case c.cfg.OnDevice:
		err = c.registerOnDevice(b)
	default:
		b.xs = stamp(b.all(), int(c.serial.Add(1)))
		b.write(b.all(), b.xs, onHost, sound)
		var opts []tracker.BufferOption
		if c.cfg.Guarded {
			g := &guard{crowd: c, b: b, choose: seeded(uint64(c.serial.Add(1)))}
			opts = append(opts, tracker.BufferOption(engine.WithGuard(g)))
		}
		b.Buffer, err = tracker.Register(c.tr, b.xs, opts...)
	}
	if c.did("Register", err) {
		b.watchStore(&c.disk)
		c.bufs[i].Store(b)
	}
}

// run gives each of n goroutines so many steps, and fails if they stop advancing.
func (c *crowd) run(seed uint64, n, steps int) {
	var wg sync.WaitGroup
	for i := range n {
		wg.Go(func() {
			a := &actor{crowd: c, choose: seeded(seed<<16 | uint64(i))}
			for k := 0; k < steps && c.ctx.Err() == nil; k++ {
				a.step()
				c.steps.Add(1)
			}
			a.finishJobs()
		})
	}
	done := make(chan struct{})
	go func() { wg.Wait(); close(done) }()
	for seen := int64(-1); ; {
		select {
		case <-done:
			return
		case <-time.After(patience / 2):
		}
		if now := c.steps.Load(); now != seen {
			seen = now
			continue
		}
		_ = pprof.Lookup("goroutine").WriteTo(os.Stderr, 1)
		for _, m := range append(c.tr.Memories(), c.tr.Host()) {
			c.t.Logf("%v: %+v", m, m.Stats())
		}
		c.abandon()
		c.t.Errorf("no goroutine has advanced for %v, with %+v", patience/2, c.cfg)
		return
	}
}

func (c *crowd) close() {
	c.closeTracker()
	c.checkDevices()
}

func (c *crowd) closeTracker() {
	if c.t.Failed() {
		return
	}
	ctx, stop := context.WithTimeout(c.ctx, patience)
	defer stop()
	for i := range c.mems {
		if d := c.mems[i].Load().sim; d != nil {
			d.Heal()
		}
	}
	c.faulty = false
	c.diskFault.Store(false)
	c.did("Close", c.tr.Close(ctx))
	if c.cfg.HostRoom > 0 {
		c.did("Close", checkHost(c.tr, c.cfg.hostBudget(), true))
	}
	for i := range c.bufs {
		c.checkSlice(c.bufs[i].Load())
	}
}

func (c *crowd) checkDevices() {
	for i := range c.mems {
		if d := c.mems[i].Load().sim; d != nil && !c.t.Failed() {
			c.did("Close", leftOn(d))
			if peak := d.Counters().Peak; peak > c.cfg.Budget && (i != 1 || !c.cfg.OnDevice) {
				c.t.Errorf("a peak of %d B under a budget of %d", peak, c.cfg.Budget)
			}
		}
	}
}

func (c *crowd) checkSlice(b *buffer) {
	stored, err := b.stored()
	if c.did("the end of a file", errors.Join(err, b.closeFile())) && stored != nil && !b.lossy {
		c.did(fmt.Sprintf("the home of b%d", b.ID()), differ(stored, b.values(b.all()), b.all()))
	}
}

// chooseCrowdConfig leaves out the limits under which a crowd's sets might not fit.
func chooseCrowdConfig(c chooser) config {
	cfg := chooseConfig(c)
	cfg.Sim.MaxAlloc, cfg.Sim.Capacity = 0, 0
	return cfg
}

func TestStress(t *testing.T) {
	t.Run("sim", func(t *testing.T) {
		eachSeed(t, 8, func(t *testing.T, seed uint64) {
			choose := seeded(seed)
			cfg := chooseCrowdConfig(choose)
			c := newCrowd(t, cfg, cfg.sims(), pick(choose, 12, 4), 512)
			c.faulty = seed%2 == 0
			c.run(seed, pick(choose, 16, 4, 32), 200)
			c.close()
		})
	})
	t.Run("patterns", func(t *testing.T) {
		eachSeed(t, 6, func(t *testing.T, seed uint64) {
			choose := seeded(seed)
			cfg := chooseCrowdConfig(choose)
			cfg.Patterns = true
			c := newCrowd(t, cfg, cfg.sims(), pick(choose, 8, 4), 1024)
			c.faulty = seed%2 == 0
			c.run(seed, pick(choose, 8, 16), 30)
			c.close()
		})
	})
	// Pins take room here, so they queue for it among the writers that they keep out.
	t.Run("mirrored", func(t *testing.T) {
		eachSeed(t, 3, func(t *testing.T, seed uint64) {
			cfg := config{Devices: 1, Sim: sim.Config{Pinning: device.PinMirrored}}
			c := newCrowd(t, cfg, cfg.sims(), 12, 512)
			c.pinning = true
			c.run(seed, 64, 50)
			c.close()
		})
	})
	t.Run("shared", func(t *testing.T) {
		eachSeed(t, 6, func(t *testing.T, seed uint64) {
			choose := seeded(seed)
			cfg := chooseCrowdConfig(choose)
			cfg.Guarded, cfg.SharedBudget = seed%3 != 0, seed%3 != 1
			c := newCrowd(t, cfg, cfg.sims(), pick(choose, 12, 4), 512)
			c.run(seed, pick(choose, 16, 4), 100)
			c.close()
		})
	})
	t.Run("homes on a device", func(t *testing.T) {
		eachSeed(t, 6, func(t *testing.T, seed uint64) {
			choose := seeded(seed)
			cfg := chooseCrowdConfig(choose)
			cfg.OnDevice = true
			c := newCrowd(t, cfg, cfg.sims(), pick(choose, 12, 4), 512)
			c.run(seed, pick(choose, 16, 4), 100)
			c.close()
		})
	})
	t.Run("opencl", func(t *testing.T) {
		c := newCrowd(t, config{}, testdev.OpenCL(t, 2), 12, 512)
		c.run(*seed, 16, 200**scale)
		c.close()
	})
}
