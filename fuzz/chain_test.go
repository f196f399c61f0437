package fuzz

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"

	"github.com/residency/residency/device"
	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/internal/testdev"
	"github.com/residency/residency/task"
	"github.com/residency/residency/tracker"
)

// A chain is short tasks on the same bytes, which the runtime launches in batches.
// A handle does not show that its kernel ran when it should not have, so they count.
type chain struct {
	*testing.T
	ctx    context.Context
	tr     *tracker.Tracker
	rt     *task.Runtime
	kernel task.Kernel
	ran    atomic.Int64
}

func newChain(t *testing.T) *chain {
	ctx, stop := context.WithTimeout(context.Background(), patience)
	c := &chain{T: t, ctx: ctx, tr: tracker.New()}
	testdev.Must(c.tr.Attach(sim.New(sim.Config{})))(t)
	c.rt = testdev.Must(task.New(c.tr, task.Config{}))(t)
	c.kernel = task.NewProgram(device.Source{Go: map[string]device.Func{"count": func(call *device.Call) error {
		if c.ran.Add(1); device.Scalar[int32](call, 1) != 0 {
			return errKernel
		}
		return nil
	}}}).Kernel("count")
	t.Cleanup(func() {
		defer stop()
		testdev.OK(t, errors.Join(c.rt.Close(ctx), c.tr.Close(ctx)))
	})
	return c
}

// blocked returns an access whose tasks wait for the lease.
func (c *chain) blocked() (tracker.Access, *tracker.Lease) {
	buf := testdev.Must(tracker.Register(c.tr, make([]byte, 4)))(c)
	return buf.ReadWrite(0, 4), testdev.Must(c.tr.Host().Acquire(c.ctx, buf.Read(0, 4)))(c)
}

func (c *chain) add(n int, a tracker.Access, fails int32, after ...*task.Handle) (last *task.Handle) {
	for range n {
		args := []task.Arg{task.Data(a), task.Value(fails)}
		last = testdev.Must(c.rt.Submit(c.ctx, task.Task{Kernel: c.kernel, Global: [3]int{1}, Args: args, After: after}))(c)
	}
	return last
}

func (c *chain) wantRan(n int64) {
	c.Helper()
	if got := c.ran.Load(); got != n {
		c.Errorf("%d kernels have run, want %d", got, n)
	}
}

func TestChainsKeepTheirOrder(t *testing.T) {
	t.Run("nothing runs after a failure", func(t *testing.T) {
		c := newChain(t)
		a, l := c.blocked()
		c.add(50, a, 0)
		c.add(1, a, 1)
		c.add(50, a, 0)
		l.Release()
		testdev.Is(t, "Wait", c.rt.Wait(c.ctx), errKernel)
		c.wantRan(51)
		testdev.Is(t, "Close", c.tr.Close(c.ctx), tracker.ErrLost)
	})
	t.Run("a link waits for its other predecessor", func(t *testing.T) {
		c := newChain(t)
		a, l := c.blocked()
		b, other := c.blocked()
		first := c.add(50, a, 0)
		c.add(1, a, 0, c.add(1, b, 0))
		l.Release()
		testdev.OK(t, first.Wait(c.ctx))
		c.wantRan(50)
		other.Release()
		testdev.OK(t, c.rt.Wait(c.ctx))
		c.wantRan(52)
	})
}
